"""A NIXL that cannot start says why."""

import importlib.util
import os
import subprocess
import sys

import pytest

from common_engine.support.errors import StartupError
from kv_store.connectors.nixl_agent import nixl_package_for_gpu

# NIXL and UCX read their variables once, so each start needs a process of its own.
START = """
import asyncio, sys
from baton.launcher.processes import one_line_errors
from common_engine.kv_cache.memory import HostKVCacheBuffer
from common_engine.kv_cache.shard import KVShard
from kv_store.connectors import nixl, nixl_agent

kv_cache = HostKVCacheBuffer(memoryview(bytearray(4096)), KVShard(0, 1, 0, 1), page_bytes=4096)
if sys.argv[1] == "gpu":
    # Host memory that is passed off as a GPU's fails in the same way as a GPU's does when UCX has no CUDA.
    kv_cache.gpu = 0
    kv_cache.cuda_version = nixl_agent.nixl_package().removeprefix("nixl_cu")
with one_line_errors():
    asyncio.run(nixl.NixlConnector("127.0.0.1").start(kv_cache))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux")
@pytest.mark.parametrize(
    ("memory", "environment", "cause"),
    [("gpu", {}, "VRAM memory is detected as host"), ("host", {"UCX_TLS": "nonsense"}, "no usable transports")],
)
def test_the_error_has_the_cause_that_only_the_libraries_logs_give(memory, environment, cause):
    command = [sys.executable, "-c", START, memory]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=60)
    last_line = process.stderr.splitlines()[-1]
    assert last_line.startswith("baton: error: NIXL cannot start")
    assert cause in last_line


def test_a_gpu_needs_the_build_for_the_cuda_of_torch(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "nixl_cu13")
    assert nixl_package_for_gpu("13.0") == "nixl_cu13"
    with pytest.raises(StartupError, match=r"CUDA 12\.8: pip install nixl-cu12"):
        nixl_package_for_gpu("12.8")
    with pytest.raises(StartupError, match="built without CUDA"):
        nixl_package_for_gpu(None)
