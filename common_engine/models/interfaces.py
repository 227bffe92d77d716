"""What the engine asks of a model."""

from typing import Protocol, runtime_checkable

import torch

from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.vocab_parallel_embedding import LMHead, VocabParallelEmbedding


class Model(Protocol):
    """One pipeline stage of a model. A native model's class takes a `ModelContext` as its only argument."""

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        """Writes every token's keys and values to the KV cache, and returns the hidden states.

        The last stage returns only the rows that `batch.output_indices` names.
        """

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor: ...


@runtime_checkable
class SupportsDraftHeads(Protocol):
    """The layers of a target model that EAGLE and Medusa heads share."""

    embed_tokens: VocabParallelEmbedding
    norm: RMSNorm
    lm_head: LMHead
