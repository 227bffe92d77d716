"""Finds out whether a forward pass can be captured in a CUDA graph, by watching the operations of a trial run.

A capture that fails leaves CUDA's stream and allocator in an unknown state, so trying one is no way to find out.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common_engine.support.errors import first_line

aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


def find_capture_obstacle(forward: Callable[[], object], device: torch.device) -> str | None:
    """Runs `forward`, and describes the first thing that it does which a graph could not replay."""
    watcher = _ObstacleWatcher(device)
    try:
        with _synchronizing_raises(device), watcher:
            forward()
    except Exception as error:
        return watcher.obstacle or f"a trial run failed ({first_line(error)})"
    return watcher.obstacle


@contextlib.contextmanager
def _synchronizing_raises(device: torch.device) -> Iterator[None]:
    """This catches an operation that waits for the GPU inside its own code, where the watcher cannot see."""
    if device.type != "cuda":
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


class _ObstacleWatcher(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.obstacle: str | None = None
        self._device_type = device.type

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, a composite operation such as `bool(x)` arrives whole, and only its parts have tags.
        with self:
            result = operation.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if not self.obstacle and (problem := self._problem_with(operation, args, kwargs)):
            self.obstacle = f"{operation.overloadpacket} {problem}"
        return operation(*args, **kwargs)

    def _problem_with(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_host = [tensor for tensor in tensors if tensor.device.type != self._device_type]
        if operation.overloadpacket is aten._to_copy and kwargs.get("device") not in (None, args[0].device):
            return "copies between the host and the GPU"
        if len(on_host) == len(tensors):
            return None
        # A kernel takes a scalar on the host as an argument, with no copy.
        takes_scalars = torch.Tag.pointwise in operation.tags or operation.overloadpacket is aten.fill_
        if any(tensor.dim() or not takes_scalars for tensor in on_host) or operation.overloadpacket is aten.lift_fresh:
            return "copies between the host and the GPU"
        if torch.Tag.data_dependent_output in operation.tags:
            return "reads a tensor's value on the host"
        if operation.overloadpacket is aten._grouped_mm and args[0].dtype != torch.bfloat16:
            return "reads the sizes of its groups on the host"
        if operation.overloadpacket in _INDEXING:
            has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
            return "selects with a mask, whose count the host must read" if has_mask else None
        if torch.Tag.dynamic_output_shape in operation.tags and kwargs.get("output_size") is None:
            return "returns a shape that depends on a tensor's values"
        return None
