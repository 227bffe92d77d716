"""Mocks of torch.cuda's streams, graphs and memory counters, for testing Baton's host-side logic on a CPU.

The mocks have the real signatures, but they model no concurrency and no memory. The one behaviour that they keep is
that a graph replays the operations that it captured on the same tensors, so a stale or wrongly padded input shows.
"""

import contextlib
from types import SimpleNamespace
from unittest.mock import create_autospec

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from common_engine.distributed import device_selection
from common_engine.distributed.device import Device


class FakeGraph(TorchDispatchMode):
    capturing = None
    num_replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        result = operation(*arguments, **keywords or {})

        def replay_operation():
            fresh = operation(*arguments, **keywords or {})
            if fresh.data_ptr() != result.data_ptr():
                result.copy_(fresh)

        # The parts of a split are views, which follow their tensor by themselves.
        if not (operation.is_view and isinstance(result, list)):
            self.calls.append(replay_operation)
        return result

    def pool(self):
        return 0, 1

    def replay(self):
        FakeGraph.num_replays += 1
        for call in self.calls:
            call()


@contextlib.contextmanager
def _capture(graph, *_, **__):
    FakeGraph.capturing = graph
    with graph:
        yield
    FakeGraph.capturing = None


def install(patch, *, total_bytes=0, free_bytes=0, peak_bytes=0):
    launch = InterpretedFunction.run
    empty = torch.empty
    init_device = Device.__init__

    def launch_or_capture(kernel, *arguments, **keywords):
        if FakeGraph.capturing:
            return FakeGraph.capturing.calls.append(lambda: launch(kernel, *arguments, **keywords))
        with _disable_current_modes():
            return launch(kernel, *arguments, **keywords)

    def mock(name, **behaviour):
        patch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), **behaviour))

    for name in ("Stream", "stream", "set_device", "empty_cache", "reset_peak_memory_stats"):
        mock(name)
    mock("current_device", return_value=0)
    mock("current_stream", return_value=torch.cuda.Stream())
    mock("graph", side_effect=_capture)
    gpu = SimpleNamespace(name="stand-in", major=8, minor=0, multi_processor_count=2, total_memory=total_bytes)
    gpu.shared_memory_per_block_optin = 163 << 10
    mock("get_device_properties", return_value=gpu)
    mock("mem_get_info", return_value=(free_bytes, total_bytes))
    mock("max_memory_reserved", return_value=peak_bytes)
    mock("memory_reserved", return_value=0)
    patch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    patch.setattr(FakeGraph, "num_replays", 0)
    patch.setattr(InterpretedFunction, "run", launch_or_capture)
    patch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    patch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options))
    patch.setattr(Device, "__init__", lambda device, name="cpu": init_device(device))
    patch.setattr(
        device_selection, "find_gpus", lambda: ([device_selection.Gpu("0", "NVIDIA H100", 80 << 30, (9, 0))], "")
    )
