import random

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.adapter_table import MAX_UNLOADED, AdapterTable


def test_copies_converge_on_each_names_latest_entry_in_any_order():
    rng = random.Random(0)
    entries = [
        pb.AdapterEntry(name=f"a{rng.randrange(8)}", digest=f"d{time}", is_unloaded=rng.random() < 0.4, changed_at=time)
        for time in range(60)
    ]
    latest = {entry.name: entry for entry in entries}
    tables = [AdapterTable() for _ in range(5)]
    for table in tables:
        for entry in rng.choices(entries, k=30) + rng.sample(entries, len(entries)):
            table.merge([entry])
        assert table.loaded == {name: entry.digest for name, entry in latest.items() if not entry.is_unloaded}
    assert len({table.digest for table in tables} | {AdapterTable().digest}) == 2


def test_only_the_latest_unloaded_adapters_are_remembered():
    table = AdapterTable()
    table.merge([pb.AdapterEntry(name="kept", digest="d", changed_at=0)])
    table.merge(pb.AdapterEntry(name=str(time), is_unloaded=True, changed_at=time) for time in range(1, 1000))
    assert table.entries.keys() == {"kept", *map(str, range(1000 - MAX_UNLOADED, 1000))}
