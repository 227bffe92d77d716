"""Repetition, presence and frequency penalties, from token counts that stay on the GPU."""

import numpy as np
import torch
import triton
import triton.language as tl

from common_engine.distributed.device import Device
from common_engine.kernels.sampling_row import PenaltyRows
from common_engine.support.math import cdiv, next_power_of_2

_TILE = 4096


def apply_penalties(logits: torch.Tensor, token_counts: torch.Tensor, penalties: PenaltyRows, device: Device) -> None:
    vocab_size = logits.shape[1]
    factor_bits = penalties.factors.astype(np.float32).view(np.int32)
    packed = np.column_stack((penalties.rows, penalties.slots, factor_bits, penalties.drafts))
    _apply_penalties[len(packed), cdiv(vocab_size, _TILE)](
        logits,
        token_counts,
        device.upload(packed),
        penalties.drafts.shape[1],
        VOCAB_SIZE=vocab_size,
        TILE=min(next_power_of_2(vocab_size), _TILE),
        num_warps=8,
    )


@triton.jit(do_not_specialize=["max_num_drafts"])
def _apply_penalties(
    logits: tl.tensor,
    token_counts: tl.tensor,
    packed: tl.tensor,  # For each row, this has the fields of `PenaltyRows` side by side.
    max_num_drafts: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    fields = packed + tl.program_id(0) * (5 + max_num_drafts)
    row = tl.load(fields).to(tl.int64)
    slot = tl.load(fields + 1).to(tl.int64)
    repetition = tl.load(fields + 2).to(tl.float32, bitcast=True)
    presence = tl.load(fields + 3).to(tl.float32, bitcast=True)
    frequency = tl.load(fields + 4).to(tl.float32, bitcast=True)
    tokens = tl.program_id(1) * TILE + tl.arange(0, TILE)
    counts = tl.load(token_counts + slot * VOCAB_SIZE + tokens, tokens < VOCAB_SIZE, other=0)
    for draft in range(max_num_drafts):
        counts += tl.where(tokens == tl.load(fields + 5 + draft), 2, 0)
    # Few tokens have occurred, so hardly any logits are read or written.
    pointers = logits + row * VOCAB_SIZE + tokens
    values = tl.load(pointers, counts > 0, other=0.0)
    values = tl.where(values > 0, values / repetition, values * repetition)
    values -= tl.where(counts > 1, presence + frequency * (counts // 2), 0.0)
    # Several threads hold the same element of a small tile, and all must read it before any overwrites it.
    tl.debug_barrier()
    tl.store(pointers, values, counts > 0)
