import os
import threading
from functools import partial
from pathlib import Path

import pytest

from common_engine.support.errors import RequestError
from common_engine.support.limited_process import LimitedProcess, LimitExceeded, ProcessLimits


def make_handler():
    return lambda expression: str(eval(expression)).encode()


@pytest.fixture
def process(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    # The child cannot import this module by the name that pytest gives it.
    load = partial(eval, "__import__('test_limited_process').make_handler()")
    return LimitedProcess(load, ProcessLimits(cpu_seconds=0.5, memory_bytes=64 << 20))


@pytest.mark.parametrize(("expression", "resource"), [(b"bytes(80 << 20)", "memory"), (b"sum(range(10**12))", "cpu")])
def test_work_past_a_limit_costs_only_its_own_call(process, expression, resource):
    with pytest.raises(LimitExceeded) as exceeded:
        process.call(expression)
    assert exceeded.value.resource == resource
    assert process.call(b"len(bytes(40 << 20))") == b"41943040"


def test_a_call_can_be_stopped_from_another_thread(process):
    first_pid = process.call(b"os.getpid()")
    threading.Timer(0.1, process.kill).start()
    with pytest.raises(RequestError, match="status -9"):
        process.call(b"threading.Event().wait(60)")
    assert process.call(b"os.getpid()") != first_pid
