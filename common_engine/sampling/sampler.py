"""The device's side of sampling. It reads no value back, so on a GPU it only queues work."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from common_engine.kernels.interface import Kernels
from common_engine.sampling.metadata import Penalties, SamplingMetadata
from common_engine.scheduler.output import PromptLogprobsRange

# A row of logits is large, so prompt logprobs are computed this many rows at a time.
_PROMPT_LOGPROBS_ROWS = 48


class LogprobsTensors(NamedTuple):
    """The logprobs of one token in each row, and of each row's top tokens."""

    logprobs: torch.Tensor
    ranks: torch.Tensor
    top_token_ids: torch.Tensor
    top_logprobs: torch.Tensor


class Sampler:
    def __init__(
        self,
        kernels: Kernels,
        compute_logits: Callable[[torch.Tensor], torch.Tensor],
        vocab_size: int,
        max_num_seqs: int,
    ) -> None:
        self._kernels = kernels
        self._compute_logits = compute_logits
        self._upload = kernels.device.upload
        self._bit_values = self._upload(1 << np.arange(8, dtype=np.uint8))
        # A slot is cleared when a sequence takes it, so host memory stays untouched until penalties are used.
        self._token_counts = torch.empty(
            max_num_seqs, vocab_size, dtype=torch.int32, device=kernels.device.torch_device
        )

    def sample(self, metadata: SamplingMetadata, hidden_states: torch.Tensor) -> list[torch.Tensor]:
        """Returns the tensors of a `SamplerOutput`. The rows to sample come before those for prompt logprobs."""
        row = len(metadata.rows)
        if row:
            output = self._sample_tokens(metadata, self._compute_logits(hidden_states[:row]))
        else:
            output = [hidden_states.new_empty(0, dtype=torch.int32)]
        for wanted in metadata.prompt_logprobs:
            num_rows = len(wanted.target_token_ids)
            output += self._prompt_logprobs(hidden_states[row : row + num_rows], wanted)
            row += num_rows
        return output

    def _sample_tokens(self, metadata: SamplingMetadata, logits: torch.Tensor) -> list[torch.Tensor]:
        # Rows go together only if they want as many top tokens, since that number decides a tie for the last place.
        groups = {num_top: self._upload(np.array(rows)) for num_top, rows in metadata.logprob_rows.items()}
        # Logprobs are the model's own, so they are taken before any logits processor runs.
        logprobs = {
            num_top: self._kernels.log_softmax(logits.index_select(0, rows)) for num_top, rows in groups.items()
        }
        if metadata.logit_bias:
            indices, values = metadata.logit_bias
            logits.view(-1).index_add_(0, self._upload(indices), self._upload(values))
        if metadata.penalties:
            self._apply_penalties(logits, metadata.penalties)
        if metadata.bitmasks:
            self._apply_bitmasks(logits, metadata)
        token_ids = self._kernels.sample(logits, metadata.rows)
        output = [token_ids]
        for num_top, rows in groups.items():
            # A row that could not be sampled holds -1, and its logprobs are thrown away.
            group_token_ids = token_ids.index_select(0, rows).clamp(min=0).long()
            output += _gather_logprobs(logprobs[num_top], group_token_ids, num_top)
        return output

    def _apply_penalties(self, logits: torch.Tensor, penalties: Penalties) -> None:
        update = penalties.update
        if len(update.cleared_slots):
            self._token_counts.index_fill_(0, self._upload(update.cleared_slots), 0)
        self._token_counts.view(-1).index_add_(0, self._upload(update.indices), self._upload(update.increments))
        self._kernels.apply_penalties(logits, self._token_counts, penalties.rows)

    def _apply_bitmasks(self, logits: torch.Tensor, metadata: SamplingMetadata) -> None:
        rows = self._upload(np.array(list(metadata.bitmasks)))
        bitmasks = self._upload(np.stack(list(metadata.bitmasks.values())))
        is_forbidden = (bitmasks[:, :, None] & self._bit_values).flatten(1)[:, : logits.shape[1]] == 0
        logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(is_forbidden, -torch.inf))

    def _prompt_logprobs(self, hidden_states: torch.Tensor, wanted: PromptLogprobsRange) -> list[torch.Tensor]:
        targets = self._upload(np.array(wanted.target_token_ids, np.int64))
        parts = []
        for start in range(0, len(targets), _PROMPT_LOGPROBS_ROWS):
            rows = slice(start, start + _PROMPT_LOGPROBS_ROWS)
            logprobs = self._kernels.log_softmax(self._compute_logits(hidden_states[rows]))
            parts.append(_gather_logprobs(logprobs, targets[rows], wanted.num_top_logprobs))
        return [torch.cat(column) for column in zip(*parts, strict=True)]


def _gather_logprobs(logprobs: torch.Tensor, token_ids: torch.Tensor, num_top: int) -> LogprobsTensors:
    token_logprobs = logprobs.gather(1, token_ids[:, None])
    ranks = (logprobs > token_logprobs).sum(1, dtype=torch.int32) + 1
    top = logprobs.topk(min(num_top, logprobs.shape[1]))
    return LogprobsTensors(token_logprobs[:, 0], ranks, top.indices, top.values)
