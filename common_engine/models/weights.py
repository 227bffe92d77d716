"""Reads a checkpoint's tensors one at a time, so that loading needs little more memory than the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from common_engine.errors import StartupError, first_line
from common_engine.kernels.interface import Kernels, Linear, Norm


class Weights:
    def __init__(self, files: list[Path], kernels: Kernels) -> None:
        self._kernels = kernels
        self._folder = files[0].parent
        self._files: dict[str, Path] = {}
        for path in files:
            with _opened(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)

    def norm(self, name: str, size: int, epsilon: float) -> Norm:
        weight = self._tensor(f"{name}.weight", size)
        return Norm(weight.to(self._kernels.device, torch.float32, copy=True), epsilon)

    def linear(self, outputs: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False) -> Linear:
        """One product for all the named layers, with their outputs side by side."""
        weights = [self._tensor(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = torch.cat([self._tensor(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None
        return self._kernels.pack(weights[0] if len(weights) == 1 else torch.cat(weights), biases, gated=gated)

    def check_layers(self, count: int) -> None:
        if any(name.startswith(f"model.layers.{count}.") for name in self._files):
            raise StartupError(
                f"The weights in {self._folder} have more than the {count} layers of its config.json. "
                "Check that the two belong together."
            )

    def _tensor(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._files:
            raise StartupError(
                f"The weights in {self._folder} lack {name}. Check that its config.json belongs to them."
            )
        with _opened(self._files[name]) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        if tensor.shape != shape or not tensor.is_floating_point() or tensor.element_size() < 2:
            raise StartupError(
                f"{name} in {self._folder} is {tensor.dtype} {list(tensor.shape)}, but config.json implies floats "
                f"of shape {list(shape)}. Check that the two belong together."
            )
        return tensor


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise StartupError(f"Cannot read {path} ({first_line(error)}). Delete it and fetch it again.") from None
