"""Each item has a real process of its own."""

import multiprocessing
import signal
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_report.item import Item
from benchmarks.gpu_report.runner import Runner
from tests.support.cluster import wait_until

pytestmark = pytest.mark.exhaustive
SPAWN = multiprocessing.get_context("spawn")


def item(function, name=None, seconds=None, **options):
    arguments = {} if seconds is None else {"seconds": seconds}
    return Item("tests", name or function, f"tests.support.report_items:{function}", arguments, **options)


def run(items, jobs=1, **options):
    return {each.name: result for each, result in Runner(SPAWN, **options).run(items, jobs)}


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_crash_a_hang_or_an_error_loses_no_other_item_and_leaves_no_process():
    results = run([item("crashes"), item("hangs", timeout=4), item("raises"), item("skips"), item("works")])
    assert {name: (result.status, result.reason) for name, result in results.items()} == {
        "crashes": ("failed", f"The process ended early ({signal.strsignal(signal.SIGKILL)})."),
        "hangs": ("failed", "It did not end within 4 s."),
        "raises": ("failed", "ValueError: cannot read ~/notes"),
        "skips": ("skipped", "this needs two GPUs"),
        "works": ("passed", ""),
    }
    assert "in raises" in results["raises"].log
    assert str(Path.home()) not in results["raises"].log
    for name in ("crashes", "hangs"):
        wait_until(lambda name=name: has_ended(results[name].rows[0]["child"]), seconds=10)


def test_an_item_that_timed_a_fallback_kernel_fails():
    (result,) = run([item("falls_back")]).values()
    assert (result.status, result.reason[:33]) == ("failed", "The kernel torch.addmm is refused")


def test_only_items_of_one_group_run_together():
    items = [item("works", name, group="tests", seconds=1.5) for name in ("a", "b")]
    items += [
        item("works", name, group=group, seconds=0.2) for name, group in {"c": "sweep", "d": None, "e": None}.items()
    ]
    spans = {name: result.rows[0] for name, result in run(items, jobs=8).items()}
    overlaps = {(x, y) for x in spans for y in spans if spans[x]["start"] < spans[y]["start"] < spans[x]["end"]}
    assert overlaps in ({("a", "b")}, {("b", "a")})
    assert len({span["pid"] for span in spans.values()}) == len(items)


def test_the_deadline_stops_what_runs_and_nothing_starts_that_would_not_fit():
    items = [item("works", "first", expected_seconds=100), item("works", "too long", expected_seconds=100)]
    results = run([*items, item("hangs"), item("works", "too late")], deadline=time.monotonic() + 4)
    assert {name: result.status for name, result in results.items()} == {"first": "passed", "hangs": "pending"}
