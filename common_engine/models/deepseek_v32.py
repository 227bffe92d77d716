"""DeepSeek-V3.2: DeepSeek-V3 with sparse attention, where an indexer chooses the positions that a token sees."""

from dataclasses import dataclass

import torch

from common_engine.kernels.interface import RMSNormParams
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.linear import ReplicatedLinear
from common_engine.layers.mla import MLAAttention
from common_engine.layers.rotary_embedding import deinterleave
from common_engine.models.deepseek_v3 import DeepseekV3Attention, DeepseekV3ForCausalLM

OPTIONAL_FEATURES = ("mtp",)

_KEY_NORM_EPS = 1e-6


@dataclass
class LatestPositions:
    """The positions that the latest indexer has chosen. A layer without an indexer of its own uses them too."""

    value: torch.Tensor | None = None


class Indexer:
    """Every tensor-parallel worker runs all of it, so that they all choose the same positions."""

    def __init__(self, ctx: ModelContext, prefix: str, attn: MLAAttention, *, interleaved_rope: bool) -> None:
        mla = ctx.config.mla
        assert mla
        assert mla.indexer
        hidden_size = ctx.config.hidden_size
        num_heads = mla.indexer.num_heads
        head_dim = mla.indexer.head_dim
        query_rows = list(range(num_heads * head_dim))
        if interleaved_rope:
            query_rows = deinterleave(query_rows, head_dim, mla.qk_rope_head_dim)
        key_rows = query_rows[:head_dim]
        self.kernels = ctx.kernels
        self.attn = attn
        self.wq_b = ReplicatedLinear(ctx, f"{prefix}.wq_b", mla.q_lora_rank, len(query_rows), rows=query_rows)
        self.wk = ReplicatedLinear(ctx, f"{prefix}.wk", hidden_size, head_dim, rows=key_rows)
        self.k_norm = RMSNormParams(ctx.read_parameter(f"{prefix}.k_norm.weight", head_dim)[key_rows], _KEY_NORM_EPS)
        self.k_norm_bias = ctx.read_parameter(f"{prefix}.k_norm.bias", head_dim)[key_rows]
        self.weights_proj = ReplicatedLinear(ctx, f"{prefix}.weights_proj", hidden_size, num_heads)

    def forward(self, x: torch.Tensor, q_input: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Returns each token's positions. The scores' constant factors are left out, since only their order counts."""
        key = self.kernels.normalize(self.wk(x, batch), self.k_norm, bias=self.k_norm_bias)
        return self.attn.select_positions(self.wq_b(q_input, batch), key, self.weights_proj(x, batch), batch)


class DeepseekV32Attention(DeepseekV3Attention):
    def __init__(
        self,
        ctx: ModelContext,
        prefix: str,
        layer_index: int,
        latest: LatestPositions,
        *,
        interleaved_indexer_rope: bool,
    ) -> None:
        super().__init__(ctx, prefix, layer_index)
        assert ctx.config.mla
        assert ctx.config.mla.indexer
        self.latest = latest
        self.indexer = None
        if layer_index in ctx.config.mla.indexer.layers:
            self.indexer = Indexer(ctx, f"{prefix}.indexer", self.attn, interleaved_rope=interleaved_indexer_rope)

    def has_interleaved_rope(self, ctx: ModelContext) -> bool:
        return True

    def select_positions(self, x: torch.Tensor, q_input: torch.Tensor, batch: ForwardBatch) -> torch.Tensor | None:
        if self.indexer:
            self.latest.value = self.indexer.forward(x, q_input, batch)
        return self.latest.value


class DeepseekV32ForCausalLM(DeepseekV3ForCausalLM):
    has_interleaved_indexer_rope = False

    def __init__(self, ctx: ModelContext) -> None:
        self.latest_positions = LatestPositions()
        super().__init__(ctx)

    def build_latent_attention(self, ctx: ModelContext, prefix: str, layer_index: int) -> DeepseekV3Attention:
        return DeepseekV32Attention(
            ctx, prefix, layer_index, self.latest_positions, interleaved_indexer_rope=self.has_interleaved_indexer_rope
        )
