import shutil
from types import SimpleNamespace

import pytest

from baton.config import UpSettings
from baton.launcher import up as launcher
from common_engine.config import EngineSettings
from common_engine.distributed import device_selection as selection
from common_engine.executor.multiproc import executor as multiproc_executor
from common_engine.support.errors import StartupError
from common_engine.worker.interface import WorkerConfig


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count, shared_memory=1 << 30):
        for module in (selection, launcher, multiproc_executor):
            monkeypatch.setattr(module, "find_gpus", lambda: ([f"G{index}" for index in range(count)], "it has none"))
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=shared_memory))

    return pretend


@pytest.mark.parametrize(
    ("count", "settings", "device"),
    [(0, {}, "cpu"), (1, {}, "cuda"), (1, {"device": "cpu"}, "cpu"), (1, {"kernels": "portable"}, "cpu")],
)
def test_auto_takes_a_gpu_if_there_is_one(gpus, count, settings, device):
    gpus(count)
    assert selection.with_device(EngineSettings(**settings)).device == device


@pytest.mark.parametrize(
    ("count", "settings", "message"),
    [
        (0, {"device": "cuda"}, "cannot run, as it has none"),
        (0, {"gpu_memory_utilization": 0.5}, "is for a GPU"),
        (1, {"device": "cuda", "kernels": "avx2"}, "is for a CPU"),
        (3, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, "is 4, .* sees 3"),
        (3, {"tensor_parallel_size": 3}, "/dev/shm has 64 MiB, and 3 GPUs need 384 MiB"),
    ],
)
def test_what_a_device_cannot_do_is_refused(gpus, count, settings, message):
    gpus(count, 64 << 20)
    with pytest.raises(StartupError, match=message):
        selection.with_device(EngineSettings(**settings))


@pytest.mark.parametrize(
    ("count", "workers", "expected"),
    [
        (1, 1, [("G0", 0.3)] * 3),
        (2, 1, [("G0", 0.45), ("G1", 0.9), ("G0", 0.45)]),
        (8, 2, [("G0,G1", 0.9), ("G2,G3", 0.9), ("G4,G5", 0.9)]),
        (5, 2, [("G0,G1", 0.45), ("G2,G3", 0.9), ("G0,G1", 0.45)]),
    ],
)
def test_up_gives_each_node_its_own_gpus_or_a_share(gpus, count, workers, expected):
    gpus(count)
    nodes = launcher._nodes(UpSettings(device="cuda", prefill=1, decode=2, tensor_parallel_size=workers))
    shares = [round(node._launch_spec["settings"]["gpu_memory_utilization"], 3) for node in nodes]
    assert list(zip((node._environment["CUDA_VISIBLE_DEVICES"] for node in nodes), shares, strict=True)) == expected


def test_each_worker_sees_its_own_gpu_first(gpus):
    gpus(4)
    environments = multiproc_executor._environments(
        WorkerConfig(EngineSettings(device="cuda", tensor_parallel_size=3), None, None, None, [])
    )
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == ["G0,G1,G2", "G1,G2,G0", "G2,G0,G1"]
