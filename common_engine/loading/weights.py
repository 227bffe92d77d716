"""The sources of a model's weights: a checkpoint's safetensors files, or random numbers for benchmarks."""

import contextlib
import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from common_engine.config.model_config import LM_HEAD_NAME, ModelConfig, MoEConfig
from common_engine.config.quantization import FLOAT4_DTYPES, FOUR_BIT_DTYPES, QuantizationConfig
from common_engine.kernels.quantization import pack_nibbles
from common_engine.layers.quantization import Matrix, QuantizedMatrix
from common_engine.loading.progress import LoadProgress
from common_engine.loading.quantized.layouts import has_layout_of, is_known_suffix, read_quantized
from common_engine.loading.safetensors_header import StoredTensor, read_header
from common_engine.loading.weight_names import KV_SCALE, expert_names, native_name
from common_engine.support.errors import StartupError, first_line

_RANDOM_STD = 0.02
# For each quantised dtype: the bits of a random byte that make finite values, and the standard deviation of those.
_RANDOM_BYTES = {
    "int4": (0xFF, 4.6),
    "int8": (0xFF, 74.0),
    "float8": (0xBF, 0.6),
    "nvfp4": (0xFF, 2.9),
    "mxfp4": (0xFF, 2.9),
}
_STORED_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_QUANTIZED_STORED_DTYPES = ("F8_E4M3", "F8_E5M2", "U8", "I8")
# These bytes are a scale of 1.
_FLOAT4_UNIT_SCALES = {"nvfp4": 0x38, "mxfp4": 127}


class _Location(NamedTuple):
    stored_name: str
    stored: StoredTensor
    expert: int | None = None  # the index in a tensor that holds all the experts of a layer


class SafetensorsWeights:
    """A tensor is mapped from its file, so only the part that a worker uses is read, and none stays in memory."""

    def __init__(
        self,
        files: Sequence[Path],
        quantization: QuantizationConfig | None = None,
        *,
        is_native: bool = False,
        moe: MoEConfig | None = None,
        progress: LoadProgress | None = None,
    ) -> None:
        """With `is_native`, the tensors go by the names that native models use.

        If `moe` says that its experts are stacked, each expert's part of such a tensor gets a name of its own.
        """
        self._folder = files[0].parent
        self._progress = progress
        self._already_read: set[str] = set()
        # A symmetric format would also fit a layer that has zero points, so it is tried last.
        self._formats = sorted(quantization.formats if quantization else (), key=lambda each: each.symmetric)
        self._has_transposed_experts = moe is not None and moe.is_transposed
        self._locations: dict[str, _Location] = {}
        for path in files:
            for stored_name, stored in read_header(path).items():
                name = native_name(stored_name) if is_native else stored_name
                self._locations[name] = _Location(stored_name, stored)
                for expert, expert_name in enumerate(expert_names(name, moe.num_experts) if moe else ()):
                    self._locations[expert_name] = _Location(stored_name, stored, expert)
        self.names = self._locations.keys()
        self._kv_scale_names = [match for name in self.names if (match := KV_SCALE.fullmatch(name))]
        prefixes = {name.rpartition(".")[0] for name in self.names}
        self.quantized_layers = {
            prefix for prefix in prefixes if any(has_layout_of(self.names, each, prefix) for each in self._formats)
        }
        # AWQ stores these for activations, under the same suffix as the scales of a linear layer.
        self.activation_scales = [
            f"{prefix}.scales"
            for prefix in sorted(prefixes - self.quantized_layers)
            if quantization and f"{prefix}.scales" in self.names and f"{prefix}.qzeros" not in self.names
        ]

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
        # The layers for multi-token prediction follow the model's own.
        num_layers = config.hf_config.get("num_hidden_layers", config.num_layers)
        first_extra_layer = num_layers + (config.hf_config.get("num_nextn_predict_layers") or 0)
        if any(name.startswith(f"model.layers.{first_extra_layer}.") for name in self.names):
            raise StartupError(
                f"The weights in {self._folder} have more than the {num_layers} layers of its config.json. "
                "Check that the two belong together."
            )

    def read_unchecked(self, name: str) -> torch.Tensor:
        """Returns a tensor in whatever shape and dtype it is stored."""
        if name not in self._locations:
            raise StartupError(
                f"The weights in {self._folder} lack {name}. Check that its config.json belongs to them."
            )
        stored_name, stored, expert = self._locations[name]
        tensor = _map_tensor(stored_name, stored)
        if self._progress and stored_name not in self._already_read:
            self._already_read.add(stored_name)
            self._progress.advance(tensor.nbytes)
        # The experts may share a single scale.
        if expert is None or tensor.numel() == 1:
            return tensor
        if expert >= len(tensor):
            raise StartupError(
                f"{stored_name} in {self._folder} lacks expert {expert}. Check that its config.json belongs to it."
            )
        return tensor[expert].T if self._has_transposed_experts and tensor.dim() == 3 else tensor[expert]

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        """With no `dtype`, it accepts any floating-point type of 16 bits or more. Axes of size 1 may differ."""
        tensor = self.read_unchecked(name)
        has_dtype = tensor.dtype == dtype if dtype else tensor.is_floating_point() and tensor.element_size() > 1
        if list(tensor.squeeze().shape) != [size for size in shape if size != 1] or not has_dtype:
            raise StartupError(
                f"{name} in {self._folder} is {tensor.dtype} {list(tensor.shape)}, but config.json implies "
                f"{dtype or 'floats'} of shape {list(shape)}. Check that the two belong together."
            )
        return tensor.reshape(shape)

    def read_indices(self, name: str, *shape: int, limit: int) -> torch.Tensor:
        tensor = self.read_unchecked(name)
        if tensor.shape != shape or tensor.is_floating_point() or tensor.min() < 0 or tensor.max() >= limit:
            raise StartupError(
                f"{name} in {self._folder} does not hold the integers from 0 to {limit - 1} in the shape {list(shape)} "
                "that config.json implies. Check that the two belong together."
            )
        return tensor.int()

    def read_matrix(self, prefix: str, output_size: int, input_size: int) -> Matrix:
        if prefix not in self.quantized_layers:
            self._check_is_plain(f"{prefix}.weight")
            return self.read(f"{prefix}.weight", output_size, input_size)
        *others, last = (each for each in self._formats if has_layout_of(self.names, each, prefix))
        # In a checkpoint of mixed precision, only the types and shapes of a layer's tensors tell some formats apart.
        for weight_format in others:
            with contextlib.suppress(StartupError):
                return read_quantized(self, weight_format, prefix, output_size, input_size)
        return read_quantized(self, last, prefix, output_size, input_size)

    def read_kv_scales(self, layer_index: int) -> tuple[float, float]:
        """A checkpoint that has a scale for each head gets the largest, under which no head saturates."""
        scales = {"k": 1.0, "v": 1.0}
        for match in self._kv_scale_names:
            if int(match["layer"]) != layer_index:
                continue
            scale = float(self.read_unchecked(match[0]).float().max())
            if not 0 < scale < math.inf:
                raise StartupError(
                    f"{match[0]} in {self._folder} is {scale}, which is no scale. Drop --kv-cache-dtype."
                )
            scales |= dict.fromkeys(match["of"] or match["projection"], scale)
        return scales["k"], scales["v"]

    def _check_is_plain(self, name: str) -> None:
        location = self._locations.get(name)
        if location is None or location.stored.dtype not in _QUANTIZED_STORED_DTYPES:
            return
        if self._formats:
            cause = "has no scales of the format that the model's config names"
        else:
            cause = "the model has no quantization_config or hf_quant_config.json"
        raise StartupError(
            f"{name} in {self._folder} is quantised as {location.stored.dtype}, but {cause}. "
            "Check that the config and the weights belong together."
        )


class DummyWeights:
    """Each random tensor is seeded by its name, so nodes agree on the weights whatever their parallel sizes."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self._device = device
        self._dtype = getattr(torch, config.dtype)
        self._quantization = config.quantization

    def read(self, name: str, *shape: int) -> torch.Tensor:
        # A model may read a single number's value, so that is kept on the host.
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device if math.prod(shape) > 1 else "cpu")
        generator = torch.Generator(self._device if tensor.is_cuda else "cpu").manual_seed(zlib.crc32(name.encode()))
        mean = 1 if name.lower().endswith("norm.weight") else 0
        return tensor.normal_(mean, _RANDOM_STD, generator=generator)

    def read_indices(self, name: str, *shape: int, limit: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return torch.randint(limit, shape, dtype=torch.int32, generator=generator)

    def read_matrix(self, prefix: str, output_size: int, input_size: int) -> Matrix:
        weight_format = self._quantization.format_of([prefix]) if self._quantization else None
        if weight_format is None or prefix == LM_HEAD_NAME:
            return self.read(f"{prefix}.weight", output_size, input_size)
        dtype = weight_format.dtype
        generator = torch.Generator().manual_seed(zlib.crc32(prefix.encode()))
        group_indices = torch.arange(input_size) // (weight_format.group_size or input_size)
        finite_bits, std = _RANDOM_BYTES[dtype]
        # Quantised weights are packed on the host, unless the model is to have no data at all.
        device = self._device if self._device.type == "meta" else None
        values = torch.randint(256, (output_size, input_size), dtype=torch.uint8, generator=generator, device=device)
        values &= finite_bits
        if dtype in FOUR_BIT_DTYPES:
            values = pack_nibbles(values & 15)
        scales_shape = (output_size, int(group_indices[-1]) + 1)
        if dtype in FLOAT4_DTYPES:
            unit_scales = torch.full(scales_shape, _FLOAT4_UNIT_SCALES[dtype], dtype=torch.uint8, device=device)
            row_scales = torch.full((output_size,), _RANDOM_STD / std)
            return QuantizedMatrix(dtype, values, unit_scales, group_indices, row_scales=row_scales)
        scales = torch.full(scales_shape, _RANDOM_STD / std, device=device)
        zeros = torch.full_like(scales, 8, dtype=torch.uint8) if dtype == "int4" else None
        return QuantizedMatrix(dtype, values, scales, group_indices, zeros)

    def read_kv_scales(self, layer_index: int) -> tuple[float, float]:
        return 1.0, 1.0


def _map_tensor(name: str, stored: StoredTensor) -> torch.Tensor:
    """Each tensor gets a mapping of its own, so that its pages are released with it.

    safetensors would do the same only by parsing the file's header each time, and some have thousands of tensors.
    """
    if stored.dtype not in _STORED_DTYPES:
        raise StartupError(f"{name} in {stored.path} has the type {stored.dtype}, which is not supported.")
    dtype = _STORED_DTYPES[stored.dtype]
    try:
        data = torch.from_file(str(stored.path), size=stored.start + stored.size, dtype=torch.uint8)[stored.start :]
    except RuntimeError as error:
        raise StartupError(f"Cannot read {stored.path} ({first_line(error)}). Delete it and fetch it again.") from None
    aligned = data.clone() if stored.start % dtype.itemsize else data
    return aligned.view(dtype).reshape(stored.shape)
