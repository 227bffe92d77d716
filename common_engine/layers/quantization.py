"""A quantised weight while it loads, in a form that can be cut and stacked as a plain one can."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from common_engine.config import INT8_GROUP
from common_engine.kernels.quantization import QuantizedDtype, QuantizedWeight, Weight
from common_engine.support.errors import StartupError

# So that no float32 copy of a whole embedding is made.
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class UnpackedWeight:
    kind: QuantizedDtype
    values: torch.Tensor  # uint8 [outputs, inputs]
    scales: torch.Tensor  # [outputs, groups]
    zeros: torch.Tensor | None  # uint8 [outputs, groups], for int4
    groups: torch.Tensor  # [inputs]: which each is in

    def __getitem__(self, index: tuple[slice | torch.Tensor, slice]) -> "UnpackedWeight":
        rows, inputs = index
        zeros = None if self.zeros is None else self.zeros[rows]
        return UnpackedWeight(self.kind, self.values[rows, inputs], self.scales[rows], zeros, self.groups[inputs])


Matrix = torch.Tensor | UnpackedWeight


def kind_of(matrix: Matrix) -> QuantizedDtype | None:
    return matrix.kind if isinstance(matrix, UnpackedWeight) else None


def stack_weights(parts: dict[str, Matrix], *, round_to_int8: bool) -> Weight:
    """One above the other, as the kernels take them."""
    if not (own := [part for part in parts.values() if isinstance(part, UnpackedWeight)]):
        plain = [part for part in parts.values() if isinstance(part, torch.Tensor)]
        weight = torch.cat(plain) if plain[1:] else plain[0]
        return quantize_to_int8(weight) if round_to_int8 else weight
    if len(own) < len(parts) or not all(torch.equal(part.groups, own[0].groups) for part in own):
        raise unlike(*parts)
    values, scales = torch.cat([part.values for part in own]), torch.cat([part.scales.float() for part in own])
    zeros = [part.zeros for part in own if part.zeros is not None]
    return QuantizedWeight.of(own[0].kind, values, scales, torch.cat(zeros) if zeros else None, own[0].groups)


def unlike(*names: str) -> StartupError:
    return StartupError(
        f"{' and '.join(names)} run as one product, but are not quantised alike. Choose a model in which they are."
    )


def quantize_to_int8(weight: torch.Tensor) -> QuantizedWeight:
    """Each step is exactly rounded, so every machine gets the same bytes."""
    (outputs, inputs), groups = weight.shape, -(-weight.shape[1] // INT8_GROUP)
    values, scales = (
        torch.empty_like(weight, dtype=torch.int8, memory_format=torch.contiguous_format),
        weight.new_empty(outputs, groups, dtype=torch.float32),
    )
    for rows in (slice(first, first + _ROWS_AT_ONCE) for first in range(0, outputs, _ROWS_AT_ONCE)):
        grouped = functional.pad(weight[rows].float(), (0, -inputs % INT8_GROUP)).unflatten(1, (groups, -1))
        scales[rows] = grouped.abs().amax(2) / 127
        values[rows] = (grouped / scales[rows, :, None].clamp(min=1e-37)).round().flatten(1)[:, :inputs]
    return QuantizedWeight("int8", values.view(torch.uint8), scales, INT8_GROUP, inputs)
