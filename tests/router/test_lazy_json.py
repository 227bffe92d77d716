import json
from array import array

from router.api.lazy_json import RawJson, json_parts


def test_iterators_become_arrays_at_any_depth():
    rows = ({"text": "\0" * size, "ids": array("I", range(size)), "more": iter(range(size))} for size in range(3))
    written = b"".join(json_parts({"rows": rows, "raw": RawJson(f"[{2**70}]"), "none": iter(())}))
    expected = [{"text": "\0" * size, "ids": list(range(size)), "more": list(range(size))} for size in range(3)]
    assert json.loads(written) == {"rows": expected, "raw": [2**70], "none": []}


def test_an_item_is_made_only_when_it_is_written():
    numbers = iter(range(1000))
    parts = json_parts({"numbers": numbers})
    assert b"".join(next(parts) for _ in range(3)) == b'{"numbers":[0'
    assert next(numbers) == 1
