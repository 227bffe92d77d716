import json
import signal

import pytest

from baton import SamplingParams
from tests.support.batches import as_jsonl, row, texts_by_id
from tests.support.cluster import Process, run_baton, wait_until


def test_an_interrupted_run_resumes_and_writes_every_row_in_order(tiny_model, llm, tmp_path):
    rows = [row(number, max_tokens=100) for number in range(200)]
    (tmp_path / "in.jsonl").write_bytes(as_jsonl(rows[:1]) + b"oops\n" + as_jsonl(rows[1:]))
    output = tmp_path / "out.jsonl"
    journal = tmp_path / "out.jsonl.partial"
    command = ["run-batch", tiny_model, "-i", tmp_path / "in.jsonl", "-o", output, "--kv-cache-size", "32MiB"]
    first = Process([*command, "--max-concurrency", 1], tmp_path / "first.log")
    try:
        wait_until(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 3, 180)
        first.signal(signal.SIGINT)
        assert first.wait() == 1
    finally:
        first.close()
    assert "Run it again to resume" in first.log
    assert not output.exists()
    kept = journal.read_bytes().splitlines()[1].split(b" ", 2)[2]
    with journal.open("ab") as file:
        file.write(b"99 1 {half a li")

    second = run_baton(*command)
    assert second.returncode == 0, second.stderr
    assert second.stdout.startswith(f"Wrote 201 rows to {output}, of which 1 failed.\nLine 2: It is not valid JSON")
    assert kept in output.read_bytes()
    assert not journal.exists()
    results = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert results.pop(1)["error"]["line"] == 2
    params = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    expected = llm.generate([each["body"]["prompt"] for each in rows], params, use_tqdm=False)
    assert list(texts_by_id(results).items()) == [(str(n), each.outputs[0].text) for n, each in enumerate(expected)]


@pytest.mark.parametrize(
    ("content", "journal", "cause"),
    [
        (b'[\n{"prompt": "Hi"}\n]', None, "can be run. Line 1: It is not valid JSON"),
        (as_jsonl([row(0)]), b'{"version": 1, "run": "other"}\n', "results of another input or model"),
    ],
    ids=["no valid row", "another run's journal"],
)
def test_a_mistake_is_refused_before_a_model_is_loaded(tmp_path, content, journal, cause):
    (tmp_path / "in.jsonl").write_bytes(content)
    if journal:
        (tmp_path / "out.jsonl.partial").write_bytes(journal)
    files_before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = run_baton("run-batch", "/no/model", "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    assert result.returncode == 1
    assert cause in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files_before
