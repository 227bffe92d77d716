"""The sampling parameters of rows of logits, as the kernels take them. This module does not import torch."""

import itertools
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt


class SamplingRow(NamedTuple):
    """Temperature, min-p, top-k and top-p are applied in that order, each to the tokens that remain."""

    temperature: float  # 0 means greedy.
    min_p: float
    top_k: int  # 0 turns it off.
    top_p: float
    noise_key: int  # These 64 bits seed the row's random noise.


class PenaltyRows(NamedTuple):
    """The rows of logits that have penalties. Each array has one entry for each of them.

    A slot of the token counts holds, for each token id, twice its count in a sequence's output, plus 1 if it is in the
    prompt.
    """

    rows: npt.NDArray[np.int32]
    slots: npt.NDArray[np.int32]
    factors: npt.NDArray[np.float64]  # [rows, 3]: the repetition, presence and frequency penalties
    drafts: npt.NDArray[np.int32]  # [rows, any]: further output tokens that the slot has not counted, padded with -1


# This is the layout of `SamplingRow` in cpu/csrc/variant.h.
_PACKED_ROW = struct.Struct("<ffifQ")
PackedSamplingRows = npt.NDArray[np.int32]  # [rows, 6]


def pack_sampling_rows(rows: Iterable[tuple[float, float, int, float, int]]) -> PackedSamplingRows:
    """Takes plain tuples of the fields of `SamplingRow` too, which are quicker to make."""
    packed = bytearray().join(itertools.starmap(_PACKED_ROW.pack, rows))
    return np.frombuffer(packed, np.int32).reshape(-1, _PACKED_ROW.size // 4)


def unpack_sampling_rows(packed: PackedSamplingRows) -> list[SamplingRow]:
    return list(itertools.starmap(SamplingRow, _PACKED_ROW.iter_unpack(packed.tobytes())))
