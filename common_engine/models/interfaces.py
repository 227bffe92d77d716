"""What the engine asks of a model."""

from typing import Protocol, runtime_checkable

import torch

from common_engine.layers.context import ModelContext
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


class DraftHead(Model, Protocol):
    """A drafter that goes from a position's hidden state and the next token to the next position's hidden state."""

    def combine_hidden_states(self, target_hidden_states: torch.Tensor) -> torch.Tensor:
        """Turns what the target model returns into what `forward` takes."""


@runtime_checkable
class SupportsDraftHeads(Protocol):
    """The layers of a target model that draft heads share."""

    embed_tokens: VocabParallelEmbedding
    norm: RMSNorm
    lm_head: LMHead


@runtime_checkable
class SupportsMTP(Protocol):
    """A model that ships with a layer for multi-token prediction. Its file lists "mtp" in `OPTIONAL_FEATURES`."""

    def build_mtp_head(self, ctx: ModelContext) -> DraftHead:
        """The config in `ctx` is that of a model with only this layer."""
