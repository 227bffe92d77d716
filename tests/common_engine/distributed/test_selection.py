import shutil
from types import SimpleNamespace

import pytest
import torch

from baton.config import UpSettings
from baton.launcher import nodes as launcher
from common_engine.config import EngineSettings
from common_engine.distributed import device_selection as selection
from common_engine.support.errors import StartupError


def gpu(name, gibibytes, major, minor=0):
    return SimpleNamespace(name=name, total_memory=int(gibibytes * 2**30), major=major, minor=minor)


H100 = gpu("NVIDIA H100 80GB HBM3", 79.2, 9)
A100 = gpu("NVIDIA A100-SXM4-80GB", 79.2, 8)
L4 = gpu("NVIDIA L4", 22, 8, 9)
T4 = gpu("Tesla T4", 14.6, 7, 5)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Stands in for the driver, its device files, and what torch says of them."""

    def pretend(*gpus, driver=(13, 0), torch_cuda="13.0", has_device_file=False, shared_memory=1 << 30, **environment):
        def start_cuda():
            if not gpus:
                raise RuntimeError("No CUDA GPUs are available")

        for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES", "IMAGE_DEVICE"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        if has_device_file:
            (tmp_path / "nvidia0").touch()
        monkeypatch.setattr(selection, "_DEVICE_FOLDER", tmp_path)
        monkeypatch.setattr(selection, "_driver_cuda_version", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "init", start_cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=shared_memory))

    return pretend


@pytest.mark.parametrize(
    ("gpus", "settings", "expected"),
    [
        ([], {}, ("cpu", 128, 512)),
        ([H100], {"device": "cpu"}, ("cpu", 128, 512)),
        ([H100], {"kernels": "portable"}, ("cpu", 128, 512)),
        ([H100], {}, ("cuda", 1024, 8192)),
        ([A100], {}, ("cuda", 256, 2048)),
        ([L4], {}, ("cuda", 256, 2048)),
        ([H100, T4], {}, ("cuda", 1024, 8192)),
        ([H100, L4], {"tensor_parallel_size": 2}, ("cuda", 256, 2048)),
        ([H100], {"max_num_seqs": 128}, ("cuda", 128, 8192)),
        ([H100], {"max_num_batched_tokens": 512}, ("cuda", 1024, 512)),
    ],
)
def test_auto_takes_a_gpu_if_there_is_one_and_the_batch_limits_follow(machine, gpus, settings, expected):
    machine(*gpus)
    settled = selection.with_device(EngineSettings(**settings))
    assert (settled.device, settled.max_num_seqs, settled.max_num_batched_tokens) == expected


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        ([], {"device": "cuda"}, r"cannot run, as CUDA cannot start \(No CUDA GPUs"),
        ([], {"attention_backend": "TRITON_ATTN"}, "is for a GPU"),
        ([T4], {}, r"GPU 0 \(Tesla T4\) has compute capability 7.5, .* --device cpu"),
        ([H100], {"device": "cuda", "kernels": "avx2"}, "is for a CPU"),
        ([H100] * 3, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, "put 4 workers on this host.* sees 3"),
        ([H100] * 3, {"tensor_parallel_size": 3}, "/dev/shm has 64 MiB, and 3 GPUs need 384 MiB"),
    ],
)
def test_what_a_device_cannot_do_is_refused(machine, gpus, settings, message):
    machine(*gpus, shared_memory=64 << 20)
    with pytest.raises(StartupError, match=message):
        selection.with_device(EngineSettings(**settings))


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"driver": None, "has_device_file": True}, "has .*nvidia0, .* libcuda.so.1, is not installed or not on"),
        ({"driver": (12, 4), "has_device_file": True}, "only CUDA 12.4, .* CUDA 13.0, which needs driver 580 or later"),
        ({"has_device_file": True}, "CUDA cannot start"),
        ({"CUDA_VISIBLE_DEVICES": "7"}, "CUDA_VISIBLE_DEVICES is 7, .* CUDA cannot start"),
        ({"torch_cuda": None, "NVIDIA_VISIBLE_DEVICES": "all"}, "NVIDIA_VISIBLE_DEVICES is all, .* without CUDA"),
        ({"driver": None, "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}, "CUDA image, .* --gpus"),
        ({"driver": None, "IMAGE_DEVICE": "cuda"}, "CUDA image, .* --gpus"),
    ],
)
def test_auto_refuses_the_cpu_where_a_gpu_was_meant(machine, state, message):
    machine(**state)
    with pytest.raises(StartupError, match=f"{message}.* add --device cpu"):
        selection.with_device(EngineSettings())
    assert selection.with_device(EngineSettings(device="cpu")).device == "cpu"


@pytest.mark.parametrize(
    ("state", "warning"),
    [
        ({"torch_cuda": None, "has_device_file": True}, "torch is built without CUDA"),
        ({"torch_cuda": None, "driver": None, "has_device_file": True}, "torch is built without CUDA"),
        ({}, "CUDA cannot start (No CUDA GPUs are available)"),
        ({"driver": None}, None),
        ({"driver": None, "NVIDIA_VISIBLE_DEVICES": "void"}, None),
        ({"has_device_file": True, "CUDA_VISIBLE_DEVICES": ""}, None),
        ({"has_device_file": True, "CUDA_VISIBLE_DEVICES": "-1"}, None),
    ],
)
def test_auto_takes_the_cpu_elsewhere_and_warns_if_that_could_surprise(machine, monkeypatch, state, warning):
    machine(**state)
    warnings = []
    monkeypatch.setattr(selection.log, "warning", warnings.append)
    assert selection.with_device(EngineSettings()).device == "cpu"
    assert warnings == ([f"Running on the CPU, as {warning}. --device cpu confirms that."] if warning else [])


@pytest.mark.parametrize(
    ("count", "settings", "expected"),
    [
        (1, {}, [("decode-0", "G0", 0.9)]),
        (2, {}, [("prefill-0", "G0", 0.9), ("decode-0", "G1", 0.9)]),
        (2, {"decode": 2}, [("decode-0", "G0", 0.9), ("decode-1", "G1", 0.9)]),
        (3, {"tensor_parallel_size": 2}, [("decode-0", "G0,G1", 0.9)]),
        (1, {"prefill": 1}, [("prefill-0", "G0", 0.45), ("decode-0", "G0", 0.45)]),
        (1, {"placement": "remote"}, [("prefill-0", "G0", 0.45), ("decode-0", "G0", 0.45)]),
        (
            5,
            {"prefill": 1, "decode": 2, "tensor_parallel_size": 2},
            [("prefill-0", "G0,G1", 0.45), ("decode-0", "G2,G3", 0.9), ("decode-1", "G0,G1", 0.45)],
        ),
    ],
)
def test_up_gives_each_node_its_own_gpus_and_shares_them_only_if_asked(machine, count, settings, expected):
    machine(*[H100] * count, CUDA_VISIBLE_DEVICES=",".join(f"G{index}" for index in range(count)))
    ((settings, gpus),) = launcher.choose_devices([UpSettings(**settings)])
    nodes = launcher.plan_nodes(settings, gpus, launcher.plan_model_cores([settings])[0])
    shares = [
        (node.name, node.environment["CUDA_VISIBLE_DEVICES"], node.settings.gpu_memory_utilization) for node in nodes
    ]
    assert shares == expected
