"""Support for recording a step's C++ kernel calls, so that they can be replayed with no Python between them.

A recording holds only those calls, with the addresses that they were given. So their outputs need buffers that stay
in place, and a step that also runs a torch operation must not be recorded at all.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.overrides import TorchFunctionMode, resolve_name

from common_engine.kernels.interface import CaptureRefused

_CACHE_LINE_BYTES = 64
# These read how a tensor is laid out, or make views of it. That is the same in every replay, whatever its contents.
_METADATA_READS = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")),
    *(getattr(torch.Tensor, name) for name in ("__len__", "size", "dim", "numel", "is_contiguous", "data_ptr")),
    *(getattr(torch.Tensor, name) for name in ("stride", "split", "narrow", "expand")),
}


class RefuseTorchOperations(TorchFunctionMode):
    """Raises `CaptureRefused` at the first torch operation, before it runs, since a replay would skip it.

    This is a function mode because a dispatch mode does not see `tolist` and `numpy`, which read a tensor's contents.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _METADATA_READS:
            raise CaptureRefused(f"it calls {resolve_name(func) or func}")
        return func(*args, **(kwargs or {}))


def _aligned_buffer(size: int) -> npt.NDArray[np.float32]:
    """Allocates `size` floats at the start of a cache line. It uses numpy because torch is refused while recording."""
    memory = np.empty(4 * size + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return memory[start : start + 4 * size].view(np.float32)


class OutputAllocator:
    """Allocates the kernels' outputs. While a step is recorded, they come from buffers that are never released."""

    def __init__(self) -> None:
        self._is_recording = False
        self._free: dict[int, list[npt.NDArray[np.float32]]] = collections.defaultdict(list)  # by size

    def empty(self, num_rows: int, num_columns: int, *, is_integer: bool = False) -> torch.Tensor:
        """Returns a float32 tensor, or an int32 one."""
        if not self._is_recording:
            return torch.empty((num_rows, num_columns), dtype=torch.int32 if is_integer else torch.float32)
        # A buffer that the step has dropped is reused, also by other recordings, so that it stays in the CPU's cache.
        size = 1 << (num_rows * num_columns - 1).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else _aligned_buffer(size)
        values = buffer[: num_rows * num_columns].view(np.int32 if is_integer else np.float32)
        view = values.reshape(num_rows, num_columns)
        weakref.finalize(view, free.append, buffer)
        return torch.from_numpy(view)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False
