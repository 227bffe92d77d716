"""Repetition, presence and frequency penalties on a CPU. The C++ backend uses these too."""

import numpy as np
import torch

from common_engine.kernels.sampling_row import PenaltyRows


def apply_penalties(logits: torch.Tensor, token_counts: torch.Tensor, penalties: PenaltyRows) -> None:
    """It works on numpy's views of the tensors, whose calls cost less than torch's on such short arrays."""
    all_logits = logits.numpy()
    all_counts = token_counts.numpy()
    for row, slot, (repetition, presence, frequency), drafts in zip(*penalties, strict=True):
        counts = all_counts[slot].copy()
        np.add.at(counts, drafts[drafts >= 0], 2)
        token_ids = np.flatnonzero(counts != 0)
        output_counts = counts[token_ids] // 2
        values = all_logits[row, token_ids]
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            values = np.where(values > 0, values / np.float32(repetition), values * np.float32(repetition))
            values -= np.where(output_counts > 0, presence + frequency * output_counts, 0).astype(np.float32)
        all_logits[row, token_ids] = values
