"""What T5 and Whisper share: a step that runs an encoder and a decoder, and attention from the one to the other.

A sequence's leading blocks belong to its encoder, as scheduler/prompt_layout.py describes. While the encoder runs, each
of its layers keeps its keys and values in the first decoder layer's pages of those blocks. Then every decoder layer
fills its own pages there with the keys and values of its cross-attention.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import RMSNormParams
from common_engine.layers.activation import Scale
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.linear import LinearBase, RowParallelLinear
from common_engine.layers.weights import LinearShard

# The layers of an encoder use the pages of the decoder layer with this index.
ENCODER_PAGE_LAYER = 0


def heads_projection(
    ctx: ModelContext, names: Sequence[str], *, biased: Sequence[str] = (), scale: float = 1
) -> LinearBase:
    """Projections from the hidden states to this worker's heads, side by side. Only those in `biased` have a bias."""
    heads = ctx.parallel.tp_slice(ctx.config.num_heads, ctx.config.head_dim)
    shard = LinearShard(dict.fromkeys(names, heads), ShardSlice.whole(ctx.config.hidden_size))
    shard = shard._replace(unbiased=frozenset(names) - set(biased))
    return LinearBase(ctx, shard, bias=bool(biased), activation=None if scale == 1 else Scale(scale))


class CrossAttention:
    def __init__(
        self, ctx: ModelContext, layer_index: int, *, q_proj: LinearBase, kv_proj: LinearBase, o_proj: RowParallelLinear
    ) -> None:
        self.kernels = ctx.kernels
        self.q_proj = q_proj
        self.kv_proj = kv_proj
        self.o_proj = o_proj
        self.attn = Attention(ctx, layer_index, rotary_emb=None)

    def store_kv(self, encoder_states: torch.Tensor, encoder_batch: ForwardBatch) -> None:
        kv = self.kv_proj(encoder_states, None)
        # The kernel expects queries before the keys, and any values will do for those.
        keys, _ = kv.chunk(2, dim=1)
        self.attn.store_kv(self.kernels.concat([keys, kv]), encoder_batch)

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNormParams | None = None, residual: torch.Tensor
    ) -> torch.Tensor:
        output = self.attn.attend(self.q_proj(x, None, norm=norm), batch)
        return self.o_proj(output, None, residual=residual)


class EncoderDecoderModel(ABC):
    cross_attentions: list[CrossAttention]  # one for each decoder layer

    def __init__(self, ctx: ModelContext) -> None:
        self.hidden_size = ctx.config.hidden_size

    @abstractmethod
    def encode(self, batch: ForwardBatch) -> torch.Tensor:
        """Returns the encoder's output, after its final norm."""

    @abstractmethod
    def decode(self, batch: ForwardBatch, cross_batch: ForwardBatch) -> torch.Tensor: ...

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        parts = batch.encoder_decoder
        if parts is None:
            # This is a dummy step, which has no encoder input. Attending to itself twice takes about as long.
            return batch.select_outputs(self.decode(batch, batch))
        if len(parts.encoder.input_ids):
            encoder_states = self.encode(parts.encoder)
            for cross_attention in self.cross_attentions:
                cross_attention.store_kv(encoder_states, parts.encoder)
        hidden_states = torch.zeros(len(batch.input_ids), self.hidden_size, device=batch.input_ids.device)
        if len(parts.decoder.input_ids):
            hidden_states.index_copy_(0, parts.decoder_rows, self.decode(parts.decoder, parts.cross_attention))
        return batch.select_outputs(hidden_states)
