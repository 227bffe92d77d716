"""What the report makes of its items' results, with made-up ones of a GPU."""

import getpass
import json
import socket
from pathlib import Path

import pytest

from benchmarks.gpu_report import ROOT, ReportError, plan
from benchmarks.gpu_report.files import write_reports
from benchmarks.gpu_report.item import Failed, Item, Result
from benchmarks.gpu_report.parts.profiles import summarize
from benchmarks.gpu_report.parts.serving import LauncherLog, check_kv_moved
from benchmarks.gpu_report.privacy import scrub
from benchmarks.gpu_report.state import State
from benchmarks.gpu_report.targets import judge
from benchmarks.gpu_report.workloads import ON_GPU
from common_engine.kernels.triton.tile_table import TileTable, table_path

H100 = {"gpu": "NVIDIA H100 80GB HBM3", "torch": "2.11.0", "triton": "3.6.0"}


def passed(*rows):
    return Result("passed", rows=list(rows))


def measured(machine=H100, tpots=(5.99, 10.92, 23.09), triton_us=109.0, deterministic_ms=11.9, test="passed"):
    state = State(machine, calls=[{"source": "a"}])
    state.parts["tests"] = {"one": passed(), "two": Result(test), "three": Result("skipped")}
    loads = zip(ON_GPU.serving_loads, tpots, strict=False)
    state.parts["serving"]["x"] = passed(*({"concurrency": load.concurrency, "tpot_mean_ms": ms} for load, ms in loads))
    for name, times in {"triton_attn": (50.0, triton_us), "flash_attn": (60.0, 100.0), "torch": (50.0, 200.0)}.items():
        cases = zip(ON_GPU.attention_cases, times, strict=False)
        state.parts["attention"][name] = passed(*(case._asdict() | {"us": us} for case, us in cases))
    for name, ms in {"default": 10.0, "deterministic": deterministic_ms}.items():
        state.parts["roofline"][name] = passed({"batch": 1, "step_ms": 5.0}, {"batch": 2, "step_ms": ms})
    return state


def verdicts(state):
    return [target["verdict"] for target in judge(state)]


def test_each_target_is_met_up_to_its_bound_and_missed_beyond_it():
    assert verdicts(measured()) == ["met"] * 6
    slow = measured(tpots=(6.0, 10.93, 23.1), triton_us=111.0, deterministic_ms=12.0, test="failed")
    assert verdicts(slow) == ["missed"] * 6


def test_a_target_is_not_met_before_all_that_it_covers_has_run():
    assert verdicts(State(H100)) == ["not run"] * 6
    state = measured(tpots=(5.0,), test="pending")
    state.parts["attention"]["flash_attn"] = Result()
    state.parts["roofline"]["deterministic"] = Result("failed")
    assert verdicts(state) == ["not run", "met", *["not run"] * 4]


def test_the_times_of_a_server_that_logged_a_fault_are_not_judged():
    state = measured()
    state.parts["serving"]["x"].status = "failed"
    assert verdicts(state) == ["met", *["not run"] * 3, "met", "met"]


def test_speed_is_judged_only_on_an_h100_and_nothing_in_a_rehearsal():
    assert verdicts(measured(H100 | {"gpu": "NVIDIA H200"})) == ["met", *["not judged"] * 5]
    assert verdicts(measured(H100 | {"gpu": None})) == ["not judged"] * 6


def test_a_report_resumes_only_on_the_same_kind_of_machine(tmp_path):
    state = measured(test="failed")
    write_reports(state, tmp_path)
    path = tmp_path / "report.json"
    assert State.load(path, H100) == state
    with pytest.raises(ReportError, match="is NVIDIA H100 80GB HBM3, not NVIDIA H200"):
        State.load(path, H100 | {"gpu": "NVIDIA H200"})
    for content, error in {'{"version": 2}': "format version 2", "[]": "not a GPU report"}.items():
        path.write_text(content)
        with pytest.raises(ReportError, match=error):
            State.load(path, H100)


def test_an_item_that_uses_up_two_calls_fails():
    state = State(H100, calls=[{"source": "a"}])
    item = Item("serving", "slow", "")
    state.plan("serving", [item])
    for status in ("pending", "failed"):
        state.record(item, Result("pending"))
        assert state.result_of(item).status == status


def test_the_winners_are_a_table_that_the_kernels_read(tmp_path):
    def trial(rows, block, outcome, speedup):
        launch = {"kernel": "matmul", "shape": {"rows": rows}}
        return launch | {"tiles": {"BLOCK": block}, "outcome": outcome, "us": 1.0, "speedup": speedup}

    state = measured()
    trials = [trial(1, 32, "faster", 1.1), trial(1, 64, "faster", 1.3), trial(1, 128, "no faster", 1.31)]
    state.parts["sweep"] = {"a": passed(*trials), "b": passed(trial(1, 8, "faster", 1.2), trial(2, 8, "no faster", 1))}
    write_reports(state, tmp_path)
    table = TileTable(map(json.loads, (tmp_path / table_path(H100["gpu"]).name).read_text().splitlines()))
    assert [table.choose("matmul", {"rows": rows}, {"BLOCK": 16})["BLOCK"] for rows in (1, 2)] == [64, 16]
    assert len((tmp_path / "sweep.jsonl").read_text().splitlines()) == 5


def test_every_item_has_a_name_of_its_own_and_a_hang_fits_in_a_call(tmp_path):
    items = plan.measurement_items(ON_GPU, tmp_path, tmp_path)
    assert len({(item.part, item.name) for item in items}) == len(items)
    assert all(item.expected_seconds < item.timeout < 500 for item in items)


def test_a_log_keeps_nothing_that_identifies_anyone(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu7.corp.example")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    log = f"{ROOT}/baton/llm.py {Path.home()}/x /home/bob/y pytest-of-ada adapters gpu7.corp.example gpu7:8 10.1.2.3 "
    log += f"127.0.0.1 redis://me:pw@localhost hf_{'a' * 30} Bearer abc"
    assert scrub(log) == (
        "./baton/llm.py ~/x ~/y pytest-of-<user> adapters <host> <host>:8 <address> "
        "127.0.0.1 redis://localhost <token> Bearer <token>"
    )


def test_kernels_that_overlap_count_once_towards_the_busy_time():
    spans = [("a", 170, 30), ("a", 100, 50), ("b", 110, 10)]
    summary = summarize([{"name": name, "ts": start, "dur": length} for name, start, length in spans], num_steps=2)
    assert (summary["step_ms"], summary["percent_idle"]) == (0.05, 20)
    assert summary["kernels"][0] == {"kernel": "a", "calls_per_step": 1, "us_per_step": 40, "percent_of_step": 80}


@pytest.mark.parametrize(("received", "failures"), [(0, 0), (500, 0), (1000, 1)])
def test_a_hand_off_fails_if_the_decode_node_computed_the_prompts(received, failures):
    with pytest.raises(Failed, match="KV"):
        check_kv_moved({"kv_bytes_received": received, "kv_fetch_failures": failures}, prompt_bytes=1000)


def test_serving_fails_if_the_cluster_does_not_start_or_gets_past_a_fault():
    with pytest.raises(Failed, match="before it was ready: baton: error: Too little GPU memory"):
        LauncherLog(["baton: error: Too little GPU memory.\n", "\n"]).wait_for_url()
    log = LauncherLog(["Baton is serving m at http://127.0.0.1:1 (\n", "decode-0  WARNING A step could not start\n"])
    assert log.wait_for_url() == "http://127.0.0.1:1"
    log.wait_for_end()
    with pytest.raises(Failed, match="A step could not start"):
        log.check()
