"""Where a model's tensors lie, and how data gets there and back."""

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy.typing as npt
import torch

Step = Callable[[], torch.Tensor]


class Device:
    """The CPU, on which work has ended once its call returns. A GPU only queues work, and overrides each method."""

    shared_memory = 99 << 10  # for one program of a kernel: the least that any supported GPU has

    def __init__(self, name: str = "cpu") -> None:
        self.torch_device = torch.device(name)

    def upload(self, array: npt.NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(array).to(self.torch_device)

    def upload_into(self, target: torch.Tensor, array: npt.NDArray[Any]) -> None:
        target.copy_(torch.from_numpy(array))

    def download(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[npt.NDArray[Any]]]:
        """Returns at once. The result waits for these tensors, and for no work that is queued later."""
        return lambda: [tensor.numpy() for tensor in tensors]

    def allocate_pinned(self, size: int) -> torch.Tensor:
        """Host memory that the device can copy to and from without the host's help."""
        return torch.empty(size, dtype=torch.uint8)

    def transfer_stream(self) -> AbstractContextManager[None]:
        """Work in this context runs beside the steps, and has ended when the context does."""
        return contextlib.nullcontext()

    def capture(self, step: Step) -> Step:
        return step

    def synchronize(self) -> None:
        """Waits for the steps that are queued. Raises EngineLost if the device can do no more."""

    def begin_profile(self) -> None:
        """From here on, the most memory that is in use at once is counted. Host memory is not profiled."""
