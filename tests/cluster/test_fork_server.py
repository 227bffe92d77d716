"""The fork server only saves time, so nothing else would notice if the tests stopped using it."""

import os
import signal

import psutil
import pytest

from tests.support import fork_server


@pytest.mark.skipif(not fork_server.is_enabled(), reason="every process starts cold here")
def test_a_node_is_forked_unless_it_needs_a_new_interpreter(cluster):
    forked = cluster.start("decode", "forked", {"BATON_MAX_NUM_SEQS": "0"})
    assert isinstance(forked.popen, fork_server.ForkedProcess)
    assert forked.wait() == 1
    assert "BATON_MAX_NUM_SEQS" in forked.log or "--max-num-seqs" in forked.log

    killed = cluster.start("decode", "killed")
    killed.kill()
    assert killed.wait() == -signal.SIGKILL
    assert not psutil.pid_exists(killed.pid)

    cold = cluster.start("decode", "cold", {"PYTHONHASHSEED": "1"})
    assert psutil.Process(cold.pid).ppid() == os.getpid()
