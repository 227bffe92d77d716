"""A stand-in for a GPU whose tensors have no data and whose kernels do nothing, so that only the host's work is left.

Its tensors are on torch's meta device, where reading a value back raises. Triton's interpreter must be off.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from triton.runtime.jit import JITFunction

from common_engine.distributed import cuda, device_selection
from common_engine.distributed.device import Device, Step
from common_engine.worker import worker


class DatalessGpu(cuda.CudaDevice):
    """It describes itself as an H100."""

    name = "no data"
    capability = (9, 0)
    num_sms = 132
    shared_memory = 227 << 10
    num_replays = 0
    num_waits = 0

    def __init__(self, *_: Any) -> None:
        Device.__init__(self, "meta")

    def upload(self, array: npt.NDArray[Any]) -> torch.Tensor:
        # The copy stands for the one into pinned memory.
        return torch.from_numpy(array).clone().to("meta")

    def upload_into(self, target: torch.Tensor, array: npt.NDArray[Any]) -> None:
        assert target.shape == torch.from_numpy(array).clone().shape

    def download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[npt.NDArray[Any]]]:
        def wait_for_zeros() -> list[npt.NDArray[Any]]:
            DatalessGpu.num_waits += 1
            return [torch.zeros(tensor.shape, dtype=tensor.dtype).numpy() for tensor in tensors]

        return wait_for_zeros

    def allocate_pinned(self, size: int) -> torch.Tensor:
        buffer = torch.empty(size, dtype=torch.uint8, device="meta")
        buffer.numpy = lambda: np.zeros(size, np.uint8)
        return buffer

    def capture(self, step: Step) -> Step:
        result = step()

        def replay() -> torch.Tensor:
            DatalessGpu.num_replays += 1
            return result

        return replay

    def available_kv_cache_bytes(self, gpu_memory_utilization: float) -> int:
        """This is more than an H100 has, so that the largest batch fits with long contexts."""
        return 256 << 30

    begin_profile = Device.begin_profile
    transfer_stream = Device.transfer_stream
    start_transfer = Device.start_transfer
    synchronize = Device.synchronize


def install(launch: Callable[..., None]) -> None:
    """Makes this process's engines take the stand-in for their GPU. `launch` replaces `JITFunction.run`."""
    JITFunction.run = launch
    gpu = device_selection.Gpu("0", "NVIDIA H100", 80 << 30, DatalessGpu.capability)
    device_selection.find_gpus = lambda: ([gpu], "")
    cuda.CudaDevice = DatalessGpu
    # This check compares values, and there are none.
    worker.check_attention = lambda *_: None
