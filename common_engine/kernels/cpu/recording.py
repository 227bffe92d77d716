"""Where the kernels' results go. A recorded step needs addresses that stay its own."""

import collections
import contextlib
import weakref
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import torch


class Results:
    def __init__(self) -> None:
        self._is_recording = False
        self._free: dict[int, list[npt.NDArray[np.float32]]] = collections.defaultdict(list)  # by size

    def empty(self, rows: int, width: int) -> torch.Tensor:
        if not self._is_recording:
            return torch.empty((rows, width), dtype=torch.float32)
        # What the step has let go of is used again, by it and by other recordings, and stays in the CPU's cache.
        size = 1 << (rows * width - 1).bit_length()
        free = self._free[size]
        buffer = free.pop() if free else torch.empty(size, dtype=torch.float32).numpy()
        view = buffer[: rows * width].reshape(rows, width)
        weakref.finalize(view, free.append, buffer)
        return torch.from_numpy(view)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False
