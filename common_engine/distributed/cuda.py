"""The `Device` for a CUDA GPU.

Each thread has its own current GPU, which starts as GPU 0. Triton launches on that one, and pinning memory or polling
an event creates a context on it. So every method with which a thread can begin its work selects the right GPU first.
"""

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
from common_engine.support.garbage_collection import garbage_collection_paused
from common_engine.support.sizes import format_size

log = logging.getLogger("baton.engine")

_MAX_WAIT_SECONDS = 30.0
_POLL_SECONDS = 0.00005
# torch's memory counters miss the CUDA context, the loaded kernels and NCCL's buffers.
_UNCOUNTED_BYTES = 1 << 30
# Steps of other shapes than the profiled ones fragment the allocator's cache.
_SLACK_BYTES = 256 << 20


class CudaDevice(Device):
    def __init__(self) -> None:
        """Opens the calling thread's current GPU."""
        try:
            self._index = torch.cuda.current_device()
            gpu = torch.cuda.get_device_properties(self._index)
        except RuntimeError as error:
            raise StartupError(f"CUDA cannot start ({first_line(error)}). Fix it, or add --device cpu.") from None
        super().__init__(f"cuda:{self._index}")
        self.name = gpu.name
        self.capability = (gpu.major, gpu.minor)
        self.num_sms = gpu.multi_processor_count
        self.shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self._transfer_stream = torch.cuda.Stream(priority=-1)
        self._capture_stream = torch.cuda.Stream()
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def select(self) -> None:
        # The previous GPU is not restored afterwards, because that would create a context on it.
        torch.cuda.set_device(self._index)

    def upload(self, array: npt.NDArray[Any]) -> torch.Tensor:
        self.select()
        # torch keeps a pinned buffer from reuse until the copy out of it has run.
        return torch.from_numpy(array).pin_memory().to(self.torch_device, non_blocking=True)

    def upload_into(self, target: torch.Tensor, array: npt.NDArray[Any]) -> None:
        self.select()
        target.copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)

    def download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[npt.NDArray[Any]]]:
        copies = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
        for copy, tensor in zip(copies, tensors, strict=True):
            copy.copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream().record_event()

        def wait_for_arrays() -> list[npt.NDArray[Any]]:
            self._wait_for(copied)
            return [copy.numpy() for copy in copies]

        return wait_for_arrays

    def allocate_pinned(self, size: int) -> torch.Tensor:
        self.select()
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    @contextlib.contextmanager
    def transfer_stream(self) -> Iterator[None]:
        self.select()
        # The streams need not wait for each other. A block is offered for transfer only after its step has ended,
        # and a step uses a transferred block only after this context has ended.
        with torch.cuda.stream(self._transfer_stream):
            yield
        self._wait_for(self._transfer_stream.record_event())

    def start_transfer(self, queue_work: Callable[[], None]) -> Callable[[], None]:
        self.select()
        with torch.cuda.stream(self._transfer_stream):
            queue_work()
        done = self._transfer_stream.record_event()
        return lambda: self._wait_for(done)

    def capture(self, step: Step) -> Step:
        """Freeing a graph frees the cuBLAS workspace that all of them share, so none may be replayed after that."""
        # Triton compiles, and cuBLAS and NCCL set themselves up, in a run that is not captured.
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            step()
        # Graphs can share their memory, because each result is read before the next graph is replayed.
        # A memory pool is freed with its last graph, so another is kept alive until this one has joined its pool.
        other_graph = next(iter(self._graphs), None)
        memory_pool = other_graph.pool() if other_graph else None
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes calls that a stricter capture would forbid.
        capturing = torch.cuda.graph(graph, memory_pool, self._capture_stream, capture_error_mode="thread_local")
        # A collection could free an earlier graph, which CUDA forbids during a capture.
        with garbage_collection_paused(), capturing:
            result = step()
        self._graphs.add(graph)

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay

    def synchronize(self) -> None:
        try:
            self.select()
            queued = torch.cuda.current_stream().record_event()
        except RuntimeError as error:
            raise _gpu_failure(error) from None
        self._wait_for(queued)

    def begin_profile(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def available_kv_cache_bytes(self, gpu_memory_utilization: float) -> int:
        """Returns what that share of the GPU leaves beside this process's peak use since `begin_profile`."""
        peak = torch.cuda.max_memory_reserved() + _SLACK_BYTES
        self.begin_profile()
        free, total = torch.cuda.mem_get_info()
        allowed = int(gpu_memory_utilization * total) - peak - _UNCOUNTED_BYTES
        # `free` already excludes the CUDA context, but the graphs have yet to be captured again.
        left = free + torch.cuda.memory_reserved() - peak - _UNCOUNTED_BYTES // 2
        if left < 0.9 * allowed:
            log.warning(f"Other processes use this GPU, and leave only {format_size(max(left, 0))} for KV.")
        return min(allowed, left)

    def _wait_for(self, event: torch.cuda.Event) -> None:
        """Polls, because CUDA's own wait has no deadline. Frequent polls also show the watchdogs a busy process."""
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        try:
            self.select()
            while not event.query():
                if time.monotonic() >= deadline:
                    raise EngineLost(f"The GPU has not responded for {_MAX_WAIT_SECONDS:.0f} s.")
                time.sleep(_POLL_SECONDS)
        except RuntimeError as error:
            raise _gpu_failure(error) from None


def open_device(name: str) -> Device:
    return CudaDevice() if name == "cuda" else Device()


def _gpu_failure(error: RuntimeError) -> EngineLost:
    return EngineLost(f"The GPU has failed ({first_line(error)}).")
