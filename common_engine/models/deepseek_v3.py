"""DeepSeek-V3, R1 and Kimi K2: latent attention, grouped sigmoid routing with a bias, and a shared expert."""

import torch

from common_engine.config.model_config import MoEConfig
from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.layers.activation import SiluAndMul
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.fused_moe import FusedMoE, TopKRouting
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import LinearBase, ReplicatedLinear, RowParallelLinear
from common_engine.layers.mla import MLAAttention
from common_engine.layers.rotary_embedding import RotaryEmbedding, deinterleave, yarn_mscale
from common_engine.layers.weights import LinearShard
from common_engine.models.llama import DecoderLayer, LlamaForCausalLM, LlamaMLP, PreNormDecoderLayer, Sublayer
from common_engine.models.mixtral import SparseMoeBlock
from common_engine.models.mtp import MTPHead

OPTIONAL_FEATURES = ("mtp",)

# The norms inside attention have this epsilon, whatever the config says.
_LATENT_NORM_EPS = 1e-6


class DeepseekV3Attention:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        config = ctx.config
        options = config.hf_config
        mla = config.mla
        assert mla
        hidden_size = config.hidden_size
        bias = options["attention_bias"]
        self.kv_lora_rank = mla.kv_lora_rank
        self.is_interleaved = self.has_interleaved_rope(ctx)
        self.q_a_proj = None
        if mla.q_lora_rank:
            self.q_a_proj = ReplicatedLinear(ctx, f"{prefix}.q_a_proj", hidden_size, mla.q_lora_rank, bias=bias)
            self.q_a_layernorm = RMSNorm(ctx, f"{prefix}.q_a_layernorm", mla.q_lora_rank, eps=_LATENT_NORM_EPS)
        q_name = f"{prefix}.q_b_proj" if mla.q_lora_rank else f"{prefix}.q_proj"
        q_shard = LinearShard({q_name: self._query_rows(ctx)}, ShardSlice.whole(mla.q_lora_rank or hidden_size))
        self.q_proj = LinearBase(ctx, q_shard)
        kv_size = mla.kv_lora_rank + mla.qk_rope_head_dim
        kv_rows = [*range(mla.kv_lora_rank), *self._rope_rows(range(mla.kv_lora_rank, kv_size))]
        kv_name = f"{prefix}.kv_a_proj_with_mqa"
        self.kv_a_proj = ReplicatedLinear(ctx, kv_name, hidden_size, kv_size, rows=kv_rows, bias=bias)
        self.kv_a_layernorm = RMSNorm(ctx, f"{prefix}.kv_a_layernorm", mla.kv_lora_rank, eps=_LATENT_NORM_EPS)
        rope = options["rope_parameters"]
        scale = (mla.qk_nope_head_dim + mla.qk_rope_head_dim) ** -0.5
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
            scale *= yarn_mscale(rope, rope["mscale_all_dim"]) ** 2
        rotary_emb = RotaryEmbedding(mla.qk_rope_head_dim, rope)
        self.attn = MLAAttention(
            ctx, layer_index, kv_b_prefix=f"{prefix}.kv_b_proj", rotary_emb=rotary_emb, scale=scale
        )
        self.o_proj = RowParallelLinear(
            ctx, f"{prefix}.o_proj", config.num_heads * mla.v_head_dim, hidden_size, bias=bias
        )

    def has_interleaved_rope(self, ctx: ModelContext) -> bool:
        return bool(ctx.config.hf_config["rope_interleave"])

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        if norm:
            x = norm(x)
        q_input = self.q_a_layernorm(self.q_a_proj(x, batch)) if self.q_a_proj else x
        q = self.q_proj(q_input, batch)
        kv = self.kv_a_proj(x, batch)  # [num_tokens, kv_lora_rank + qk_rope_head_dim]
        self.kv_a_layernorm.in_place(kv.narrow(1, 0, self.kv_lora_rank))
        output = self.attn(q, kv, batch, self.select_positions(x, q_input, batch))
        return self.o_proj(output, batch, residual=residual)

    def select_positions(self, x: torch.Tensor, q_input: torch.Tensor, batch: ForwardBatch) -> torch.Tensor | None:
        """Returns the positions that each token attends to, or None for all."""
        return None

    def _query_rows(self, ctx: ModelContext) -> ShardSlice:
        """Orders this worker's rows as `MLAAttention` takes them. The checkpoint has each head's two parts together."""
        mla = ctx.config.mla
        assert mla
        head_dim = mla.qk_nope_head_dim + mla.qk_rope_head_dim
        nope_rows: list[int] = []
        rope_rows: list[int] = []
        for head in ctx.parallel.tp_range(ctx.config.num_heads):
            rows = range(head * head_dim, (head + 1) * head_dim)
            nope_rows += rows[: mla.qk_nope_head_dim]
            rope_rows += self._rope_rows(rows[mla.qk_nope_head_dim :])
        return ShardSlice(ctx.config.num_heads * head_dim, nope_rows + rope_rows)

    def _rope_rows(self, rows: range) -> list[int]:
        return deinterleave(list(rows), len(rows)) if self.is_interleaved else list(rows)


def grouped_routing(ctx: ModelContext, prefix: str, moe: MoEConfig) -> TopKRouting:
    options = ctx.config.hf_config
    return TopKRouting(
        moe.top_k,
        renormalize=bool(options["norm_topk_prob"]),
        scoring="sigmoid",
        correction_bias=ctx.read_parameter(f"{prefix}.gate.e_score_correction_bias", moe.num_experts),
        num_groups=options["n_group"],
        top_k_groups=options["topk_group"],
        scales=options["routed_scaling_factor"],
    )


class DeepseekV3ForCausalLM(LlamaForCausalLM):
    def build_layer(self, ctx: ModelContext, prefix: str, layer_index: int) -> DecoderLayer:
        self_attn = self.build_latent_attention(ctx, f"{prefix}.self_attn", layer_index)
        mlp = self.build_mlp(ctx, f"{prefix}.mlp", layer_index)
        return PreNormDecoderLayer(
            (self.build_norm(ctx, f"{prefix}.input_layernorm"), self_attn),
            (self.build_norm(ctx, f"{prefix}.post_attention_layernorm"), mlp),
        )

    def build_latent_attention(self, ctx: ModelContext, prefix: str, layer_index: int) -> DeepseekV3Attention:
        return DeepseekV3Attention(ctx, prefix, layer_index)

    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        moe = ctx.config.moe
        assert moe
        if layer_index not in moe.layers:
            return LlamaMLP(ctx, prefix)
        experts = FusedMoE(ctx, f"{prefix}.experts", routing=grouped_routing(ctx, prefix, moe), activation=SiluAndMul())
        shared_expert = None
        if moe.shared_intermediate_size:
            shared_expert = LlamaMLP(ctx, f"{prefix}.shared_experts", intermediate_size=moe.shared_intermediate_size)
        return SparseMoeBlock(ctx, prefix, experts, shared_expert=shared_expert)

    def build_mtp_head(self, ctx: ModelContext) -> MTPHead:
        prefix = f"model.layers.{ctx.config.hf_config['num_hidden_layers']}"
        return MTPHead(
            ctx,
            self,
            enorm=f"{prefix}.enorm",
            hnorm=f"{prefix}.hnorm",
            eh_proj=f"{prefix}.eh_proj",
            layer=prefix,
            norm=f"{prefix}.shared_head.norm",
        )
