"""The inputs of one forward pass."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from common_engine.kernels.interface import AttentionMetadata


class MediaEmbeddings(NamedTuple):
    rows: torch.Tensor  # int64: those that hold a placeholder token
    values: torch.Tensor  # float32. The embedding comes first, and may be followed by features for later layers.


class EncoderDecoderBatch(NamedTuple):
    """A step of an encoder-decoder model, divided by where its rows go. Either side may have no rows."""

    encoder: "ForwardBatch"
    decoder: "ForwardBatch"
    cross_attention: "ForwardBatch"  # the decoder's rows, with the tables and the lengths of the encoder's blocks
    decoder_rows: torch.Tensor  # int64: where the decoder's rows lie in the whole step


@dataclass(frozen=True, slots=True, kw_only=True)
class ForwardBatch:
    """The tokens of all the scheduled sequences, end to end. Every activation has one row for each."""

    input_ids: torch.Tensor  # int32 [num_tokens]
    lora_indices: torch.Tensor  # int32 [num_tokens]: the slot of each token's adapter, or 0 for none
    attn_metadata: list[AttentionMetadata]  # There is one for each KV cache group.
    # The int32 indices of the rows whose hidden states the model must return, or None for all the rows.
    output_indices: torch.Tensor | None = None
    output_attn_metadata: list[AttentionMetadata]  # This describes only those rows.
    # [num_tokens, hidden_size], from the previous pipeline stage, or from the target model for an EAGLE head.
    hidden_states: torch.Tensor | None = None

    # The rest are None in a step of plain causal text.
    media: MediaEmbeddings | None = None
    context_lens: torch.Tensor | None = None  # int32 [num_tokens], as `AttentionOptions` describes them
    mrope_positions: torch.Tensor | None = None  # int32 [num_tokens, 3]
    token_type_ids: torch.Tensor | None = None  # int32 [num_tokens]
    encoder_decoder: EncoderDecoderBatch | None = None

    def merge_media(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Replaces the embeddings of placeholder tokens in place."""
        if self.media is None:
            return embeddings
        return embeddings.index_copy_(0, self.media.rows, self.media.values[:, : embeddings.shape[1]])

    def select_outputs(self, x: torch.Tensor) -> torch.Tensor:
        """Returns the rows of `x` that `output_indices` names."""
        return x if self.output_indices is None else x.index_select(0, self.output_indices)

    def outputs_only(self) -> "ForwardBatch":
        """Returns the batch that consists of the rows that `output_indices` names."""
        return replace(
            self,
            input_ids=self.select_outputs(self.input_ids),
            lora_indices=self.select_outputs(self.lora_indices),
            attn_metadata=self.output_attn_metadata,
            output_indices=None,
            hidden_states=None,
            media=None,
            context_lens=None if self.context_lens is None else self.select_outputs(self.context_lens),
            mrope_positions=None if self.mrope_positions is None else self.select_outputs(self.mrope_positions),
        )

    def compute_positions(self) -> torch.Tensor:
        """Returns each token's position in its sequence, as int64. The attention kernels work these out themselves."""
        first_rows = self.attn_metadata[0].spans[:, 0]
        first_positions = self.attn_metadata[0].spans[:, 2]
        rows = torch.arange(len(self.input_ids), device=self.input_ids.device)
        span_indices = torch.searchsorted(first_rows.long().contiguous(), rows, right=True) - 1
        return rows + (first_positions - first_rows).index_select(0, span_indices)
