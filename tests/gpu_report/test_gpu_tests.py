"""The report's verdict on a test is pytest's."""

import multiprocessing
import signal

import pytest

from benchmarks.gpu_report import plan
from benchmarks.gpu_report.item import Item
from benchmarks.gpu_report.runner import Runner

pytestmark = pytest.mark.exhaustive
TESTS = """
import ctypes
import pytest

@pytest.fixture
def spoiled():
    yield
    raise RuntimeError("a step failed")

@pytest.mark.whole_gpu
def test_large():
    pytest.skip("this needs two GPUs")

@pytest.mark.parametrize("name", ["a::b [c]"])
def test_small(name, spoiled):
    pass

def test_crash():
    ctypes.string_at(0)
"""


def test_tests_that_need_the_whole_gpu_go_last_and_a_failed_teardown_counts(tmp_path, monkeypatch, pytestconfig):
    (tmp_path / "test_some.py").write_text(TESTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    runner = Runner(multiprocessing.get_context("spawn"))
    function = "benchmarks.gpu_report.parts.gpu_tests:collect"
    [(_, collected)] = runner.run([Item("tests", "collection", function, {"pytest_arguments": ["."]})])
    results = list(runner.run(plan.items_of_tests(collected.rows)))
    assert [(item.group, result.status, result.reason) for item, result in results] == [
        ("tests", "failed", "RuntimeError: a step failed"),
        ("tests", "failed", f"The process ended early ({signal.strsignal(signal.SIGSEGV)})."),
        (None, "skipped", "this needs two GPUs"),
    ]
    assert any("in test_crash" in line for line in results[1][1].log.splitlines()[-10:])
