"""The sources of a model's weights: a checkpoint's safetensors files, or random numbers for benchmarks."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from common_engine.config.model_config import LM_HEAD_NAME, ModelConfig, QuantizationConfig
from common_engine.layers.quantization import Matrix, UnpackedWeight
from common_engine.loading.quantized.layouts import is_known_suffix, marker_suffix, read_quantized
from common_engine.loading.weight_names import native_name
from common_engine.support.errors import StartupError, first_line

_KV_SCALE_SUFFIXES = (".k_scale", ".v_scale", ".kv_scale")
_RANDOM_STD = 0.02
# For each quantised dtype: the bits of a random byte that make a finite value, and the standard deviation of those.
_RANDOM_BYTES = {"int4": (0x0F, 4.6), "int8": (0xFF, 74.0), "float8": (0xBF, 0.6)}


class SafetensorsWeights:
    """A tensor is mapped from its file, so only the part that a worker uses is read, and none stays in memory."""

    def __init__(
        self, files: Sequence[Path], quantization: QuantizationConfig | None = None, *, is_native: bool = False
    ) -> None:
        """With `is_native`, the tensors go by the names that native models use."""
        self._folder = files[0].parent
        self._quantization = quantization
        self._locations: dict[str, tuple[Path, str]] = {}  # each tensor's file, and its name there
        for path in files:
            with _open(path) as file:
                stored_names = file.keys()
            self._locations |= {native_name(name) if is_native else name: (path, name) for name in stored_names}
        self.names = self._locations.keys()
        self.quantized_layers: set[str] = set()
        # AWQ stores these for activations, under the same suffix as the scales of a linear layer.
        self.activation_scales: list[str] = []
        if quantization:
            for name in self.names:
                prefix, _, suffix = name.rpartition(".")
                if suffix == marker_suffix(quantization):
                    self.quantized_layers.add(prefix)
                elif suffix == "scales" and f"{prefix}.qzeros" not in self.names:
                    self.activation_scales.append(name)

    def check_fits(self, config: ModelConfig) -> None:
        """Refuses a checkpoint that holds something which affects the results and would not be used."""
        unused = [] if config.transformers_backend else list(self.activation_scales)
        for name in self.names:
            prefix, _, suffix = name.rpartition(".")
            if prefix in self.quantized_layers and not is_known_suffix(suffix):
                unused.append(name)
        if unused:
            raise StartupError(
                f"The weights in {self._folder} hold {min(unused)}, of a quantised variant that is not supported. "
                "docs/models.md lists the formats that Baton reads."
            )
        # The layers for multi-token prediction follow the model's own, and are not used.
        first_extra_layer = config.num_layers + (config.hf_config.get("num_nextn_predict_layers") or 0)
        if any(name.startswith(f"model.layers.{first_extra_layer}.") for name in self.names):
            raise StartupError(
                f"The weights in {self._folder} have more than the {config.num_layers} layers of its config.json. "
                "Check that the two belong together."
            )
        if config.kv_cache_dtype == "float8":
            self._check_kv_scales()

    def _check_kv_scales(self) -> None:
        """Baton's fp8 KV cache has no scale, so it cannot hold what a checkpoint's calibration had to scale down."""
        for name in self.names:
            if not name.endswith(_KV_SCALE_SUFFIXES):
                continue
            scale = float(self.read_unchecked(name).float().max())
            if scale > 1:
                raise StartupError(
                    f"{name} in {self._folder} is {scale:.3g}, so this model's KV exceeds the 448 at which "
                    "--kv-cache-dtype fp8 saturates. Drop that flag."
                )

    def read_unchecked(self, name: str) -> torch.Tensor:
        """Returns a tensor in whatever shape and dtype it is stored."""
        if name not in self._locations:
            raise StartupError(
                f"The weights in {self._folder} lack {name}. Check that its config.json belongs to them."
            )
        path, stored_name = self._locations[name]
        with _open(path) as file:
            tensor: torch.Tensor = file.get_tensor(stored_name)
        return tensor

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """With no `dtype`, it accepts any floating-point type of 16 bits or more."""
        tensor = self.read_unchecked(name)
        has_dtype = tensor.dtype == dtype if dtype else tensor.is_floating_point() and tensor.element_size() > 1
        if (tensor.shape or (1,)) != shape or not has_dtype:
            raise StartupError(
                f"{name} in {self._folder} is {tensor.dtype} {list(tensor.shape)}, but config.json implies "
                f"{dtype or 'floats'} of shape {list(shape)}. Check that the two belong together."
            )
        return tensor

    def read_indices(self, name: str, *shape: int, limit: int) -> torch.Tensor:
        tensor = self.read_unchecked(name)
        if tensor.shape != shape or tensor.is_floating_point() or tensor.min() < 0 or tensor.max() >= limit:
            raise StartupError(
                f"{name} in {self._folder} does not hold the integers from 0 to {limit - 1} in the shape {list(shape)} "
                "that config.json implies. Check that the two belong together."
            )
        return tensor.int()

    def read_matrix(self, prefix: str, output_size: int, input_size: int) -> Matrix:
        if self._quantization and prefix in self.quantized_layers:
            return read_quantized(self, self._quantization, prefix, output_size, input_size)
        return self.read(f"{prefix}.weight", output_size, input_size)


class DummyWeights:
    """Each random tensor is seeded by its name, so nodes agree on the weights whatever their parallel sizes."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self._device = device
        self._dtype = getattr(torch, config.dtype)
        self._quantization = config.quantization

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        generator = torch.Generator(self._device if tensor.is_cuda else "cpu").manual_seed(zlib.crc32(name.encode()))
        mean = 1 if name.endswith("norm.weight") else 0
        return tensor.normal_(mean, _RANDOM_STD, generator=generator)

    def read_indices(self, name: str, *shape: int, limit: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.randint(limit, shape, dtype=torch.int32, generator=generator)

    def read_matrix(self, prefix: str, output_size: int, input_size: int) -> Matrix:
        quantization = self._quantization
        if quantization is None or prefix == LM_HEAD_NAME:
            return self.read(f"{prefix}.weight", output_size, input_size)
        generator = torch.Generator().manual_seed(zlib.crc32(prefix.encode()))
        group_indices = torch.arange(input_size) // (quantization.group_size or input_size)
        values = torch.randint(256, (output_size, input_size), dtype=torch.uint8, generator=generator)
        finite_bits, std = _RANDOM_BYTES[quantization.dtype]
        scales = torch.full((output_size, int(group_indices[-1]) + 1), _RANDOM_STD / std)
        zeros = torch.full(scales.shape, 8, dtype=torch.uint8) if quantization.dtype == "int4" else None
        return UnpackedWeight(quantization.dtype, values & finite_bits, scales, zeros, group_indices)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise StartupError(f"Cannot read {path} ({first_line(error)}). Delete it and fetch it again.") from None
