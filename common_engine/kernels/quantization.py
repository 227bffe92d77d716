"""Weights as int8, with a scale for each output and each group of inputs."""

from typing import NamedTuple

import torch
from torch.nn import functional

from common_engine.config import INT8_GROUP

# So that no float32 copy of a whole embedding is made.
_ROWS_AT_ONCE = 4096


class Quantized(NamedTuple):
    values: torch.Tensor  # int8 [outputs, inputs]
    scales: torch.Tensor  # float32 [outputs, groups]

    @classmethod
    def of(cls, weight: torch.Tensor) -> "Quantized":
        """Each step is exactly rounded, so every machine gets the same bytes."""
        (outputs, inputs), groups = weight.shape, -(-weight.shape[1] // INT8_GROUP)
        values, scales = torch.empty((outputs, inputs), dtype=torch.int8), torch.empty((outputs, groups))
        for rows in (slice(first, first + _ROWS_AT_ONCE) for first in range(0, outputs, _ROWS_AT_ONCE)):
            grouped = functional.pad(weight[rows].float(), (0, -inputs % INT8_GROUP)).unflatten(1, (groups, -1))
            scales[rows] = grouped.abs().amax(2) / 127
            values[rows] = (grouped / scales[rows, :, None].clamp(min=1e-37)).round().flatten(1)[:, :inputs]
        return cls(values, scales)

    def restore(self, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        return self.values[rows] * self.scales[rows].repeat_interleave(INT8_GROUP, 1)[:, : self.values.shape[1]]
