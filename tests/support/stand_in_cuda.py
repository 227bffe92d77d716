"""torch.cuda's streams, graphs and memory counts, acted out on the CPU with the real signatures.

A graph replays the very operations that it captured, on the very tensors, as a real one does.
"""

import contextlib
from types import SimpleNamespace
from unittest.mock import create_autospec

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from common_engine.distributed import device_selection as selection
from common_engine.distributed.device import Device


class Graph(TorchDispatchMode):
    capturing = None
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert operation is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        result = operation(*arguments, **keywords or {})

        def again():
            fresh = operation(*arguments, **keywords or {})
            if fresh.data_ptr() != result.data_ptr():
                result.copy_(fresh)

        self.calls.append(again)
        return result

    def pool(self):
        return 0, 1

    def replay(self):
        Graph.replays += 1
        for call in self.calls:
            call()


@contextlib.contextmanager
def _capture(graph, *_, **__):
    Graph.capturing = graph
    with graph:
        yield
    Graph.capturing = None


def install(patch, *, total, free, peak):
    launch, empty, set_up = InterpretedFunction.run, torch.empty, Device.__init__

    def launch_or_capture(kernel, *arguments, **keywords):
        if Graph.capturing:
            return Graph.capturing.calls.append(lambda: launch(kernel, *arguments, **keywords))
        with _disable_current_modes():
            return launch(kernel, *arguments, **keywords)

    def mock(name, **behaviour):
        patch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), **behaviour))

    for name in ("Stream", "stream", "empty_cache", "reset_peak_memory_stats"):
        mock(name)
    mock("current_stream", return_value=torch.cuda.Stream())
    mock("graph", side_effect=_capture)
    mock(
        "get_device_properties", return_value=SimpleNamespace(major=9, minor=0, shared_memory_per_block_optin=227 << 10)
    )
    mock("mem_get_info", return_value=(free, total))
    mock("max_memory_reserved", return_value=peak)
    mock("memory_reserved", return_value=0)
    patch.setattr(torch.cuda, "CUDAGraph", Graph)
    patch.setattr(Graph, "replays", 0)
    patch.setattr(InterpretedFunction, "run", launch_or_capture)
    patch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    patch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options))
    patch.setattr(Device, "__init__", lambda device, name="cpu": set_up(device))
    patch.setattr(selection, "find_gpus", lambda: (["0"], ""))
