"""Where weights come from: a checkpoint's files, or chance."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open

from common_engine.layers.quantization import Matrix, UnpackedWeight
from common_engine.loading.quantized.layouts import is_known_part, marker_of, read_quantized
from common_engine.loading.quantized.scheme import Scheme
from common_engine.support.errors import StartupError, first_line

_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale")
_RANDOM_SPREAD = 0.02
# The bits of a random byte that make a finite value, and how far such values spread.
_RANDOM_BYTES = {"int4": (0x0F, 4.6), "int8": (0xFF, 74.0), "float8": (0xBF, 0.6)}


class Tensors(Protocol):
    def read(self, name: str, *shape: int) -> torch.Tensor: ...

    def matrix(self, layer: str, outputs: int, inputs: int) -> Matrix:
        """A linear layer's weight, which may be quantised."""


class StoredTensors:
    """A tensor is mapped from its file, so only the part that a worker uses is read, and none stays in memory."""

    def __init__(self, files: list[Path], scheme: Scheme | None = None) -> None:
        self._folder = files[0].parent
        self._scheme = scheme
        self._files: dict[str, Path] = {}
        for path in files:
            with _opened(path) as file:
                self._files |= dict.fromkeys(file.keys(), path)
        self.names = self._files.keys()
        marker = f".{marker_of(scheme)}" if scheme else None
        self.quantized_layers = {name.removesuffix(marker) for name in self.names if marker and name.endswith(marker)}
        owners = (name.removesuffix(".scales") for name in self.names if scheme and name.endswith(".scales"))
        self.activation_scales = [f"{owner}.scales" for owner in owners if f"{owner}.qzeros" not in self.names]

    def check(self, layers: int, *, scales_activations: bool) -> None:
        """That it holds nothing which bears on the results and would go unread."""
        split = ((name, *name.rpartition(".")[::2]) for name in self.names)
        unknown = [name for name, layer, part in split if layer in self.quantized_layers and not is_known_part(part)]
        if unread := unknown + ([] if scales_activations else self.activation_scales):
            raise StartupError(
                f"The weights in {self._folder} hold {min(unread)}, of a quantised variant that is not supported. "
                "docs/models.md lists the formats that Baton reads."
            )
        if any(name.startswith(f"model.layers.{layers}.") for name in self._files):
            raise StartupError(
                f"The weights in {self._folder} have more than the {layers} layers of its config.json. "
                "Check that the two belong together."
            )

    def check_fp8_kv(self) -> None:
        """Baton's fp8 KV has no scale, so it cannot hold what a checkpoint's calibration had to scale down."""
        for name in self.names:
            if name.endswith(_KV_SCALES) and (scale := float(self.as_stored(name).float().max())) > 1:
                raise StartupError(
                    f"{name} in {self._folder} is {scale:.3g}, so this model's KV exceeds the 448 at which "
                    "--kv-cache-dtype fp8 saturates. Drop that flag."
                )

    def as_stored(self, name: str) -> torch.Tensor:
        if name not in self._files:
            raise StartupError(
                f"The weights in {self._folder} lack {name}. Check that its config.json belongs to them."
            )
        with _opened(self._files[name]) as file:
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """With no `dtype`, it takes floats of 16 bits or more."""
        tensor = self.as_stored(name)
        fits = tensor.dtype == dtype if dtype else tensor.is_floating_point() and tensor.element_size() > 1
        if (tensor.shape or (1,)) != shape or not fits:
            raise StartupError(
                f"{name} in {self._folder} is {tensor.dtype} {list(tensor.shape)}, but config.json implies "
                f"{dtype or 'floats'} of shape {list(shape)}. Check that the two belong together."
            )
        return tensor

    def matrix(self, layer: str, outputs: int, inputs: int) -> Matrix:
        if self._scheme and layer in self.quantized_layers:
            return read_quantized(self, self._scheme, layer, outputs, inputs)
        return self.read(f"{layer}.weight", outputs, inputs)


class RandomTensors:
    """A tensor is a function of its name, so nodes agree however they split the model."""

    def __init__(self, device: torch.device, dtype: str, scheme: Scheme | None) -> None:
        self._device = device
        self._dtype = getattr(torch, dtype)
        self._scheme = scheme

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        chance = torch.Generator(self._device if tensor.is_cuda else "cpu").manual_seed(zlib.crc32(name.encode()))
        return tensor.normal_(1 if name.endswith("norm.weight") else 0, _RANDOM_SPREAD, generator=chance)

    def matrix(self, layer: str, outputs: int, inputs: int) -> Matrix:
        if not (scheme := self._scheme) or layer == "lm_head":
            return self.read(f"{layer}.weight", outputs, inputs)
        chance = torch.Generator().manual_seed(zlib.crc32(layer.encode()))
        groups = torch.arange(inputs) // (scheme.group or inputs)
        values = torch.randint(256, (outputs, inputs), dtype=torch.uint8, generator=chance)
        shape = (outputs, int(groups[-1]) + 1)
        mask, spread = _RANDOM_BYTES[scheme.kind]
        zeros = torch.full(shape, 8, dtype=torch.uint8) if scheme.kind == "int4" else None
        return UnpackedWeight(scheme.kind, values & mask, torch.full(shape, _RANDOM_SPREAD / spread), zeros, groups)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise StartupError(f"Cannot read {path} ({first_line(error)}). Delete it and fetch it again.") from None
