"""Carries out a step's orders on the device. It reads no value back, so it only ever queues work."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from common_engine.kernels.interface import Kernels
from common_engine.sampling.metadata import SamplingMetadata
from common_engine.scheduler.output import PromptLogprobsRange

# A row of logits is large, so a prompt is scored this many rows at a time.
_SCORING_ROWS = 48


class Scores(NamedTuple):
    """Of one token in each row."""

    logprobs: torch.Tensor
    ranks: torch.Tensor
    top_tokens: torch.Tensor
    top_logprobs: torch.Tensor


class Sampler:
    def __init__(self, kernels: Kernels, logits_of: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._kernels, self._logits_of, self._upload = kernels, logits_of, kernels.device.upload
        self._bits = self._upload(1 << np.arange(8, dtype=np.uint8))

    def sample(self, orders: SamplingMetadata, hidden: torch.Tensor) -> list[torch.Tensor]:
        """`hidden` has the rows that draw, and then those that score. Returns the tensors of an `Outcome`."""
        row = len(orders.settings)
        outcome = self._draw(orders, self._logits_of(hidden[:row])) if row else [hidden.new_empty(0, dtype=torch.int32)]
        for scoring in orders.scorings:
            outcome += self._score(hidden[row : row + len(scoring.targets)], scoring)
            row += len(scoring.targets)
        return outcome

    def _draw(self, orders: SamplingMetadata, logits: torch.Tensor) -> list[torch.Tensor]:
        # Rows go together only if they want as many top tokens, since that number decides a tie for the last place.
        groups = {top: self._upload(np.array(rows)) for top, rows in orders.logprob_rows.items()}
        unedited = {top: self._kernels.log_softmax(logits.index_select(0, rows)) for top, rows in groups.items()}
        self._edit(orders, logits)
        outcome = [tokens := self._kernels.sample(logits, orders.settings)]
        for top, rows in groups.items():
            outcome += _scores(unedited[top], tokens.index_select(0, rows).clamp(min=0).long(), top)
        return outcome

    def _edit(self, orders: SamplingMetadata, logits: torch.Tensor) -> None:
        for edit in orders.edits:
            flat, places, values = logits.view(-1), self._upload(edit.places), self._upload(edit.values)
            old = flat.index_select(0, places)
            new = torch.where(old > 0, old / values, old * values) if edit.is_penalty else old + values
            flat.index_copy_(0, places, new)
        if orders.masks:
            rows, masks = self._upload(np.array([*orders.masks])), self._upload(np.stack([*orders.masks.values()]))
            is_barred = (masks[:, :, None] & self._bits).flatten(1)[:, : logits.shape[1]] == 0
            logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(is_barred, -torch.inf))

    def _score(self, hidden: torch.Tensor, scoring: PromptLogprobsRange) -> list[torch.Tensor]:
        targets = self._upload(np.array(scoring.targets, np.int64))
        parts = [
            _scores(self._kernels.log_softmax(self._logits_of(rows)), tokens, scoring.top)
            for rows, tokens in zip(hidden.split(_SCORING_ROWS), targets.split(_SCORING_ROWS), strict=True)
        ]
        return [torch.cat(column) for column in zip(*parts, strict=True)]


def _scores(logprobs: torch.Tensor, tokens: torch.Tensor, top: int) -> Scores:
    own, best = logprobs.gather(1, tokens[:, None]), logprobs.topk(min(top, logprobs.shape[1]))
    return Scores(own[:, 0], (logprobs > own).sum(1, dtype=torch.int32) + 1, best.indices, best.values)
