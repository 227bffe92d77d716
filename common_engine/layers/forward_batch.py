"""The inputs of one forward pass."""

from dataclasses import dataclass

import torch

from common_engine.kernels.interface import AttentionMetadata


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    tokens: torch.Tensor  # int32 [rows]
    slots: torch.Tensor  # int32 [rows]: where each row's adapter is, or 0 for none
    runs: AttentionMetadata
    output_rows: torch.Tensor | None  # int32, the rows whose logits are wanted; None for all
    output_runs: AttentionMetadata  # the runs of those rows alone
    hidden: torch.Tensor | None  # [rows, hidden size], from the stage before, or for a drafter's head
