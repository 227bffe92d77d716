"""Pools each prompt's hidden states into one vector. A prompt's result does not depend on the others."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from common_engine.config.pooler import PoolingMode
from common_engine.distributed.device import Device


def pool(hidden_states: torch.Tensor, lengths: Sequence[int], mode: PoolingMode, device: Device) -> torch.Tensor:
    """`hidden_states` has the pooled tokens of the prompts end to end. With "cls" or "lasttoken", each has just one."""
    if mode in ("cls", "lasttoken"):
        return hidden_states
    # An embedding bag adds up each prompt's rows in order, on every device.
    rows = torch.arange(len(hidden_states), device=hidden_states.device)
    offsets = device.upload(np.cumsum([0, *lengths[:-1]]))
    if mode == "max":
        return functional.embedding_bag(rows, hidden_states, offsets, mode="max")
    weights = device.upload(np.concatenate([_token_weights(length, mode) for length in lengths], dtype=np.float32))
    return functional.embedding_bag(rows, hidden_states, offsets, mode="sum", per_sample_weights=weights)


def _token_weights(length: int, mode: PoolingMode) -> np.ndarray:
    if mode == "weightedmean":
        return np.arange(1, length + 1) / (length * (length + 1) / 2)
    return np.full(length, length**-0.5 if mode == "mean_sqrt_len_tokens" else 1 / length)
