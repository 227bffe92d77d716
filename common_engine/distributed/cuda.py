"""A CUDA GPU. It is always this process's first, so that no thread has to select it."""

import contextlib
import gc
import logging
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy.typing as npt
import torch

from common_engine.distributed.device import Device, Step
from common_engine.support.errors import EngineLost, StartupError, first_line
from common_engine.support.sizes import format_size

log = logging.getLogger("baton.engine")

_LONGEST_WAIT_SECONDS = 30.0
_POLL_SECONDS = 0.00005
# Beside torch's own count: the context, loaded kernels and NCCL's buffers.
_UNCOUNTED_BYTES = 1 << 30
# Steps of other shapes than the profiled ones fragment the allocator's cache.
_SLACK_BYTES = 256 << 20


class CudaDevice(Device):
    def __init__(self) -> None:
        super().__init__("cuda:0")
        try:
            gpu = torch.cuda.get_device_properties(0)
        except RuntimeError as error:
            raise StartupError(f"CUDA cannot start ({first_line(error)}). Fix it, or add --device cpu.") from None
        if gpu.major < 8:
            raise StartupError(
                f"This GPU has compute capability {gpu.major}.{gpu.minor}, and Baton needs 8.0. Add --device cpu."
            )
        self.shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self._transfer_stream = torch.cuda.Stream(priority=-1)
        self._capture_stream = torch.cuda.Stream()
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def upload(self, array: npt.NDArray[Any]) -> torch.Tensor:
        # torch keeps a pinned buffer from reuse until the copy out of it has run.
        return torch.from_numpy(array).pin_memory().to(self.torch_device, non_blocking=True)

    def upload_into(self, target: torch.Tensor, array: npt.NDArray[Any]) -> None:
        target.copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)

    def download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[npt.NDArray[Any]]]:
        copies = [torch.empty(each.shape, dtype=each.dtype, pin_memory=True) for each in tensors]
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def arrays() -> list[npt.NDArray[Any]]:
            _wait_for(copied)
            return [copy.numpy() for copy in copies]

        return arrays

    def allocate_pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    @contextlib.contextmanager
    def transfer_stream(self) -> Iterator[None]:
        # A block is offered only after its step's event, and is used only after this one.
        with torch.cuda.stream(self._transfer_stream):
            yield
        _wait_for(self._transfer_stream.record_event())

    def capture(self, step: Step) -> Step:
        # Triton compiles, and cuBLAS and NCCL set themselves up, in a run that is not captured.
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            step()
        # Graphs share their memory, since a result is read before the next is replayed. A pool dies with its graphs.
        graph, pool = torch.cuda.CUDAGraph(), next((other.pool() for other in self._graphs), None)
        # NCCL's watchdog thread makes calls that a stricter capture would forbid.
        with torch.cuda.graph(graph, pool, self._capture_stream, capture_error_mode="thread_local"):
            result = step()
        self._graphs.add(graph)

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay

    def synchronize(self) -> None:
        try:
            queued = torch.cuda.current_stream().record_event()
        except RuntimeError as error:
            raise _lost(error) from None
        _wait_for(queued)

    def begin_profile(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def room(self, share: float) -> int:
        """What `share` of the GPU leaves beside the most that this process has used since `begin_profile`."""
        peak = torch.cuda.max_memory_reserved() + _SLACK_BYTES
        self.begin_profile()
        free, total = torch.cuda.mem_get_info()
        allowed = int(share * total) - peak - _UNCOUNTED_BYTES
        # The context is there by now, but the graphs are yet to be recorded again.
        left = free + torch.cuda.memory_reserved() - peak - _UNCOUNTED_BYTES // 2
        if left < 0.9 * allowed:
            log.warning(f"Other processes use this GPU, and leave only {format_size(max(left, 0))} for KV.")
        return min(allowed, left)


def open_device(name: str) -> Device:
    return CudaDevice() if name == "cuda" else Device()


def _wait_for(event: torch.cuda.Event) -> None:
    """It polls, since CUDA's own wait has no deadline. To the watchdogs, polling this fast counts as work."""
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    try:
        while not (is_done := event.query()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    except RuntimeError as error:
        raise _lost(error) from None
    if not is_done:
        raise EngineLost(f"The GPU has not answered for {_LONGEST_WAIT_SECONDS:.0f} s.")


def _lost(error: RuntimeError) -> EngineLost:
    return EngineLost(f"The GPU has failed ({first_line(error)}).")
