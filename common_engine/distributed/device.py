"""Where a model's tensors lie, and how data gets there and back."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy.typing as npt
import torch

# A step runs a forward pass on inputs that are already in place, and returns its output.
Step = Callable[[], torch.Tensor]


class Device:
    """The CPU, on which work has ended once its call returns. A GPU only queues work, and overrides each method."""

    # These describe a GPU. On a CPU, Triton's interpreter takes the same paths as on a small and old one.
    name = "cpu"
    capability = (0, 0)
    num_sms = 2
    shared_memory = 99 << 10  # One program of a kernel can have at least this much on any supported GPU.

    def __init__(self, name: str = "cpu") -> None:
        self.torch_device = torch.device(name)

    def select(self) -> None:
        """Makes this the calling thread's current device."""

    def upload(self, array: npt.NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.torch_device)

    def upload_into(self, target: torch.Tensor, array: npt.NDArray[Any]) -> None:
        target.copy_(torch.from_numpy(array))

    def download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[npt.NDArray[Any]]]:
        """Starts copying to the host. Calling the result waits for these tensors, but for no work queued later."""
        return lambda: [tensor.numpy() for tensor in tensors]

    def allocate_pinned(self, size: int) -> torch.Tensor:
        """Returns host memory that the device can copy to and from without the host's help."""
        return torch.empty(size, dtype=torch.uint8)

    def transfer_stream(self) -> AbstractContextManager[None]:
        """Work in this context runs beside the steps, and has ended when the context does."""
        return contextlib.nullcontext()

    def start_transfer(self, queue_work: Callable[[], None]) -> Callable[[], None]:
        """Queues work on the same stream as `transfer_stream`, but does not wait. Calling the result waits for it."""
        queue_work()
        return lambda: None

    def capture(self, step: Step) -> Step:
        """Returns a call that runs `step` again on the new contents of its inputs."""
        return step

    def synchronize(self) -> None:
        """Waits for the steps that are queued. Raises EngineLost if the device can do no more."""

    def begin_profile(self) -> None:
        """Starts measuring the peak use of the device's memory. Host memory is not profiled."""
