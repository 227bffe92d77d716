"""The sampling parameters of rows of logits, as the kernels take them. This module does not import torch."""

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


_PACKED = np.dtype(list(zip(SamplingRow._fields, ("f4", "f4", "i4", "f4", "u8"), strict=True)))


def pack_sampling_rows(sampling_rows: list[SamplingRow]) -> npt.NDArray[np.int32]:
    """Packs each row into six int32 words, which is the layout of `SamplingRow` in cpu/csrc/variant.h."""
    return np.array(sampling_rows, _PACKED).view(np.int32)
