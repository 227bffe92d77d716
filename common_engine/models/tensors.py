"""Where weights come from: a checkpoint's files, or chance."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from common_engine.errors import StartupError, first_line

_RANDOM_SPREAD = 0.02


class Tensors(Protocol):
    def read(self, name: str, *shape: int) -> torch.Tensor: ...


class StoredTensors:
    """A tensor is mapped from its file, so only the part that a worker uses is read, and none stays in memory."""

    def __init__(self, files: list[Path]) -> None:
        self._folder = files[0].parent
        self._files: dict[str, Path] = {}
        for path in files:
            with _opened(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self.names = list(self._files)

    def check_layers(self, layers: int) -> None:
        if any(name.startswith(f"model.layers.{layers}.") for name in self._files):
            raise StartupError(
                f"The weights in {self._folder} have more than the {layers} layers of its config.json. "
                "Check that the two belong together."
            )

    def read(self, name: str, *shape: int) -> torch.Tensor:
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


class RandomTensors:
    """A tensor is a function of its name, so nodes agree however they split the model."""

    def __init__(self, device: torch.device, dtype: str) -> None:
        self._device, self._dtype = device, getattr(torch, dtype)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        chance = torch.Generator(self._device if tensor.is_cuda else "cpu").manual_seed(zlib.crc32(name.encode()))
        return tensor.normal_(1 if name.endswith("norm.weight") else 0, _RANDOM_SPREAD, generator=chance)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise StartupError(f"Cannot read {path} ({first_line(error)}). Delete it and fetch it again.") from None
