"""How a sampling kernel is told to draw. It needs no torch."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt


class SamplingRow(NamedTuple):
    """Applied in this order, each to what the one before has left."""

    temperature: float  # 0 is greedy
    min_p: float
    top_k: int  # 0 is off
    top_p: float
    noise_key: int  # 64 bits


_PACKED = np.dtype(list(zip(SamplingRow._fields, ("f4", "f4", "i4", "f4", "u8"), strict=True)))


def pack_draws(sampling_rows: list[SamplingRow]) -> npt.NDArray[np.int32]:
    """As kernels read them: `Draw` in variant.h, which is six words."""
    return np.array(sampling_rows, _PACKED).view(np.int32)
