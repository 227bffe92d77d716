import ctypes
import subprocess
import sys
import threading
import time

import pytest
import torch

from common_engine.kernels.cpu import _native, core_share
from common_engine.kernels.selection import select_kernels
from common_engine.support.errors import StartupError
from tests.support.cluster import wait_until


def test_idle_cores_are_divided_among_the_busy_and_given_back():
    table = ctypes.create_string_buffer(_native.CORE_TABLE_BYTES + 64)
    address = ctypes.addressof(table) + -ctypes.addressof(table) % 64
    devices = [_native.Device("portable", _native.CoreShare(address, slot, 2, 7)) for slot in range(3)]

    def settles_at(expected):
        """Asking for its threads also makes a device busy."""
        wait_until(lambda: [each.active_threads() for each in devices[: len(expected)]] == expected, 10, interval=0.001)

    for expected in ([7], [3, 4], [2, 2, 3], [7]):
        settles_at(expected)


def test_results_do_not_change_while_cores_come_and_go(tmp_path, monkeypatch):
    monkeypatch.setattr(core_share, "usable_cores", lambda: 4)
    path = str(tmp_path / "cores")
    weight = torch.randn(512, 256)
    x = torch.randn(50, 256)
    expected = select_kernels("auto", "float32", 1).create_linear(weight, None)(x)
    kernels = select_kernels("auto", "float32", 1, shared_cores=path)
    layer = kernels.create_linear(weight, None)
    table, _ = core_share._join_table(path)
    neighbour = _native.Device(
        "portable", _native.CoreShare(ctypes.addressof(ctypes.c_char.from_buffer(table)), 1, 3, 4)
    )

    def work_in_bursts():
        for _ in range(15):
            neighbour.active_threads()
            time.sleep(0.03)

    thread = threading.Thread(target=work_in_bursts)
    thread.start()
    seen = set()
    while thread.is_alive():
        assert torch.equal(layer(x), expected)
        seen.add(kernels._device.active_threads())
    assert seen == {1, 4}


def test_a_process_holds_its_slot_until_it_ends(tmp_path):
    path = str(tmp_path / "cores")
    code = f"from common_engine.kernels.cpu.core_share import _join_table; print(_join_table({path!r})[1])"
    assert core_share._join_table(path)[1] == 0
    assert [int(subprocess.check_output([sys.executable, "-c", code], timeout=60)) for _ in range(2)] == [1, 1]


def test_a_file_that_holds_something_else_is_refused_and_kept(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(StartupError, match="holds something else"):
        core_share.open_core_share(str(tmp_path / "notes"), 1)
    assert (tmp_path / "notes").read_text() == "mine"
    with pytest.raises(StartupError, match="No such file"):
        core_share.open_core_share(str(tmp_path / "missing" / "cores"), 1)
