"""How a checkpoint's weights are quantised. It needs no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

QuantizedDtype = Literal["int4", "int8", "float8", "nvfp4", "mxfp4"]
FLOAT4_DTYPES = ("nvfp4", "mxfp4")
FOUR_BIT_DTYPES = ("int4", *FLOAT4_DTYPES)
# compressed-tensors stores one value to a byte, several in a 32-bit word, or two FP4 values to a byte.
_COMPRESSED_TENSORS_LAYOUTS = ("bytes", "words", "nibbles")


@dataclass(frozen=True)
class WeightFormat:
    """How one linear layer is stored. The values of its fields are part of the fingerprint."""

    layout: Literal["gptq", "gptq_v2", "awq", "bytes", "words", "nibbles", "fp8", "mxfp4", "modelopt"]
    dtype: QuantizedDtype
    group_size: int  # the number of inputs that share a scale, or 0 for all
    block_size: int = 1  # the number of outputs that share a scale, or 0 for all
    symmetric: bool = False  # whether the checkpoint leaves out the zero points

    @property
    def name(self) -> str:
        method = "ct" if self.layout in _COMPRESSED_TENSORS_LAYOUTS else self.layout.removesuffix("_v2")
        dtype = self.dtype.replace("float", "fp")
        return dtype if method in ("fp8", "mxfp4") else f"{method}-{dtype}"

    @property
    def bytes_per_weight(self) -> float:
        """What a weight takes in memory, with its share of the scales. A zero point takes nothing beside its scale."""
        value_bytes = 0.5 if self.dtype in FOUR_BIT_DTYPES else 1
        scale_bytes = 1 if self.dtype in FLOAT4_DTYPES else 4
        return value_bytes + scale_bytes / self.group_size if self.group_size else value_bytes


@dataclass(frozen=True)
class QuantizationConfig:
    """Says which layers the config gives which format.

    That sizes a model before its weights are there, and shapes random weights. A stored layer's own tensors decide
    whether it is quantised, and in which of `formats`.
    """

    default: WeightFormat | None
    # The first pattern that matches the start of a layer's name decides its format. None leaves it plain.
    rules: tuple[tuple[re.Pattern[str], WeightFormat | None], ...] = ()

    @property
    def formats(self) -> list[WeightFormat]:
        given = (self.default, *(weight_format for _, weight_format in self.rules))
        return list(dict.fromkeys(weight_format for weight_format in given if weight_format))

    @property
    def name(self) -> str:
        return "+".join(dict.fromkeys(weight_format.name for weight_format in self.formats))

    def format_of(self, names: Sequence[str]) -> WeightFormat | None:
        """Takes the names that a layer may go by."""
        for pattern, weight_format in self.rules:
            if any(map(pattern.match, names)):
                return weight_format
        return self.default
