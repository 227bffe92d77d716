"""`--quantization`: rounds plain weights while they load. Every machine gets the same bytes."""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

from common_engine.config import LOAD_QUANT_GROUP_SIZES, LoadQuantization
from common_engine.config.quantization import QuantizedDtype
from common_engine.kernels.quantization import MergedWeight, QuantizedWeight
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv
from common_engine.support.resources import usable_cores

# About this many weights are rounded at a time, so that their float32 copies stay in the CPU's cache.
_CHUNK_SIZE = 1 << 19
_FLOAT8_MAX = 448
# Threads are started for each chunk, which is too small to repay more than this many.
_MAX_THREADS = 8
_KINDS: dict[LoadQuantization, QuantizedDtype] = {"int8": "int8", "int4": "int4", "fp8": "float8"}

# This takes float32 [rows, num_groups, group_size], and returns the values and the scales of a `QuantizedWeight`.
_Round = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class OnlineQuantizedWeight(QuantizedWeight):
    """It is rounded when its values are first read, which never happens if the weight cache has it."""

    _shape: tuple[int, int]
    _parts: list[torch.Tensor]
    _round: _Round

    def __init__(self, plain: MergedWeight, method: LoadQuantization) -> None:
        # The base class is frozen, and its own constructor would want the values.
        vars(self).update(
            kind=_KINDS[method],
            group_size=LOAD_QUANT_GROUP_SIZES[method],
            input_size=plain.shape[1],
            is_w4a8=method == "int4",
            _shape=plain.shape,
            _parts=list(plain.parts),
            _round={"int8": _round_to_int8, "int4": _round_to_int4, "fp8": _round_to_float8}[method],
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def values(self) -> torch.Tensor:
        return self._values_and_scales[0]

    @property
    def scales(self) -> torch.Tensor:
        return self._values_and_scales[1]

    @functools.cached_property
    def _values_and_scales(self) -> tuple[torch.Tensor, torch.Tensor]:
        num_groups = cdiv(self.input_size, self.group_size)
        padding = num_groups * self.group_size - self.input_size
        row_bytes = cdiv(self.input_size, 2) if self.kind == "int4" else self.input_size
        first_part = self._parts[0]
        values = first_part.new_empty(self.shape[0], row_bytes, dtype=torch.uint8)
        scales = first_part.new_empty(self.shape[0], num_groups, dtype=torch.float32)
        rows_per_chunk = cdiv(_CHUNK_SIZE, self.input_size)
        first_row = 0
        for chunk in (chunk for part in self._parts for chunk in part.split(rows_per_chunk)):
            grouped = functional.pad(chunk.float(), (0, padding)).unflatten(1, (num_groups, -1))
            chunk_values, chunk_scales = self._round(grouped)
            rows = slice(first_row, first_row + len(chunk))
            values[rows] = chunk_values[:, :row_bytes]
            scales[rows] = chunk_scales
            first_row = rows.stop
        self._parts.clear()
        return values, scales


def _scale_groups(grouped: torch.Tensor, largest: int) -> tuple[torch.Tensor, torch.Tensor]:
    scales = grouped.abs().amax(2) / largest
    return (grouped / scales[:, :, None].clamp(min=1e-37)).flatten(1), scales


def _round_to_int8(grouped: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scaled, scales = _scale_groups(grouped, 127)
    return scaled.round().to(torch.int8).view(torch.uint8), scales


def _round_to_float8(grouped: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scaled, scales = _scale_groups(grouped, _FLOAT8_MAX)
    return scaled.to(torch.float8_e4m3fn).view(torch.uint8), scales


def _round_to_int4(grouped: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """csrc/round_int4.cpp has the search, which would take minutes in torch."""
    from common_engine.kernels.cpu import _native

    weights = grouped.cpu().flatten(1).contiguous()
    num_rows, num_columns = weights.shape
    values = torch.empty(num_rows, num_columns // 2, dtype=torch.uint8)
    scales = torch.empty(grouped.shape[:2], dtype=torch.float32)
    addresses = values.data_ptr(), scales.data_ptr()
    num_threads = min(usable_cores(), _MAX_THREADS)
    if not _native.round_to_w4a8(weights.data_ptr(), num_rows, num_columns, *addresses, num_threads):
        raise StartupError(
            "A weight is not finite, or too large for --quantization int4. Check the checkpoint, or drop the flag."
        )
    return values, scales
