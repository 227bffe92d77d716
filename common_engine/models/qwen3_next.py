"""Qwen3-Next: gated delta-net layers, with gated attention at intervals, and experts beside a gated shared one."""

import torch

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.layers.activation import SigmoidAndMul, SiluAndMul
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.fused_moe import FusedMoE, TopKRouting
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import LinearBase, ReplicatedLinear, RowParallelLinear
from common_engine.layers.recurrent import RecurrentCore, channels_by_group
from common_engine.layers.rotary_embedding import partial_rotary_embedding
from common_engine.layers.weights import LinearShard
from common_engine.models.llama import DecoderLayer, LlamaForCausalLM, LlamaMLP, PreNormDecoderLayer, Sublayer
from common_engine.models.mixtral import SparseMoeBlock
from common_engine.models.mtp import MTPHead

OPTIONAL_FEATURES = ("partial_rope", "mtp")


class GatedAttention:
    """The query projection also gives each head a gate for its output."""

    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        config = ctx.config
        head_dim = config.head_dim
        bias = config.hf_config["attention_bias"]
        inputs = ShardSlice.whole(config.hidden_size)
        both_rows = ctx.parallel.tp_slice(config.num_heads, 2 * head_dim)
        query_rows = both_rows._replace(local=[row for row in both_rows.indices if row // head_dim % 2 == 0])
        gate_rows = both_rows._replace(local=[row + head_dim for row in query_rows.indices])
        kv_rows = ctx.parallel.tp_slice(config.num_kv_heads, head_dim)
        outputs = {f"{prefix}.q_proj": query_rows, f"{prefix}.k_proj": kv_rows, f"{prefix}.v_proj": kv_rows}
        self.kernels = ctx.kernels
        self.qkv_proj = LinearBase(ctx, LinearShard(outputs, inputs), bias=bias)
        self.gate_proj = LinearBase(ctx, LinearShard({f"{prefix}.q_proj": gate_rows}, inputs), bias=bias)
        q_norm = RMSNorm(ctx, f"{prefix}.q_norm", head_dim, weight_offset=1)
        k_norm = RMSNorm(ctx, f"{prefix}.k_norm", head_dim, weight_offset=1)
        rotary_emb = partial_rotary_embedding(head_dim, config.hf_config["rope_parameters"])
        self.attn = Attention(ctx, layer_index, rotary_emb=rotary_emb, qk_norms=(q_norm, k_norm))
        self.o_proj = RowParallelLinear(
            ctx, f"{prefix}.o_proj", config.num_heads * head_dim, config.hidden_size, bias=bias
        )

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        output = self.attn(self.qkv_proj(x, batch, norm=norm), batch)
        output = self.kernels.activate(self.gate_proj(x, batch, norm=norm), SigmoidAndMul(), up=output)
        return self.o_proj(output, batch, residual=residual)


class GatedDeltaNet:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        recurrent = ctx.config.recurrent
        assert recurrent
        key_size = recurrent.num_groups * recurrent.state_size
        value_rows = ctx.parallel.tp_slice(recurrent.num_heads, recurrent.head_dim)
        channels = channels_by_group(ctx, first_query=0, first_key=key_size, first_value=2 * key_size)
        inputs = ShardSlice.whole(ctx.config.hidden_size)
        qkvz_rows, ba_rows = self.projection_rows(ctx, prefix, channels)
        self.kernels = ctx.kernels
        self.qkvz_sizes = (len(channels), value_rows.local_size)
        self.num_heads = value_rows.local_size // recurrent.head_dim
        self.in_proj_qkvz = LinearBase(ctx, LinearShard(qkvz_rows, inputs))
        self.in_proj_ba = LinearBase(ctx, LinearShard(ba_rows, inputs))
        self.core = RecurrentCore(ctx, prefix, layer_index, channels=channels)
        self.norm = RMSNorm(ctx, f"{prefix}.norm", recurrent.head_dim, num_heads=self.num_heads)
        self.out_proj = RowParallelLinear(ctx, f"{prefix}.out_proj", value_rows.full_size, ctx.config.hidden_size)

    def projection_rows(
        self, ctx: ModelContext, prefix: str, channels: list[int]
    ) -> tuple[dict[str, ShardSlice], dict[str, ShardSlice]]:
        """Returns the rows that give the convolution's channels and then z, and those that give b and then a.

        This checkpoint has the rows of each group together: q, k, v and z in one matrix, and b and a in another.
        """
        recurrent = ctx.config.recurrent
        assert recurrent
        heads_per_group = recurrent.num_heads // recurrent.num_groups
        num_channels = recurrent.num_conv_channels // recurrent.num_groups
        qkvz_rows = _split_groups(ctx, recurrent.num_groups, num_channels, heads_per_group * recurrent.head_dim)
        ba_rows = _split_groups(ctx, recurrent.num_groups, heads_per_group, heads_per_group)
        return {f"{prefix}.in_proj_qkvz": qkvz_rows}, {f"{prefix}.in_proj_ba": ba_rows}

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        qkv, z = self.in_proj_qkvz(x, batch, norm=norm).split(self.qkvz_sizes, dim=1)
        b, a = self.in_proj_ba(x, batch, norm=norm).split(self.num_heads, dim=1)
        output = self.norm(self.core(qkv, a, batch, beta=b))
        output = self.kernels.activate(z, SiluAndMul(), up=output)
        return self.out_proj(output, batch, residual=residual)


def _split_groups(ctx: ModelContext, num_groups: int, first_size: int, second_size: int) -> ShardSlice:
    """Lists the first part of each of this worker's groups of rows, and then the second part of each."""
    group_size = first_size + second_size
    rows = ctx.parallel.tp_slice(num_groups, group_size)
    return rows._replace(local=sorted(rows.indices, key=lambda row: row % group_size >= first_size))


class GatedSharedExpert:
    def __init__(self, ctx: ModelContext, prefix: str, intermediate_size: int) -> None:
        self.kernels = ctx.kernels
        self.mlp = LlamaMLP(ctx, f"{prefix}.shared_expert", intermediate_size=intermediate_size)
        self.gate = ReplicatedLinear(ctx, f"{prefix}.shared_expert_gate", ctx.config.hidden_size, 1)

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        output = self.mlp.forward(x, batch, norm=norm, residual=None)
        return self.kernels.activate(self.gate(x, batch, norm=norm), SigmoidAndMul(), up=output, residual=residual)


class Qwen3NextForCausalLM(LlamaForCausalLM):
    delta_net_class = GatedDeltaNet

    def build_layer(self, ctx: ModelContext, prefix: str, layer_index: int) -> DecoderLayer:
        mixer: Sublayer
        if ctx.config.attention[layer_index]:
            mixer = GatedAttention(ctx, f"{prefix}.self_attn", layer_index)
        else:
            mixer = self.delta_net_class(ctx, f"{prefix}.linear_attn", layer_index)
        mlp = self.build_mlp(ctx, f"{prefix}.mlp", layer_index)
        return PreNormDecoderLayer(
            (self.build_norm(ctx, f"{prefix}.input_layernorm"), mixer),
            (self.build_norm(ctx, f"{prefix}.post_attention_layernorm"), mlp),
        )

    def build_norm(self, ctx: ModelContext, prefix: str) -> RMSNorm:
        return RMSNorm(ctx, prefix, ctx.config.hidden_size, weight_offset=1)

    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        moe = ctx.config.moe
        if moe is None or layer_index not in moe.layers:
            return LlamaMLP(ctx, prefix)
        routing = TopKRouting(moe.top_k, renormalize=self.renormalizes(ctx))
        experts = FusedMoE(ctx, f"{prefix}.experts", routing=routing, activation=SiluAndMul())
        shared_expert = GatedSharedExpert(ctx, prefix, moe.shared_intermediate_size)
        return SparseMoeBlock(ctx, prefix, experts, shared_expert=shared_expert)

    def renormalizes(self, ctx: ModelContext) -> bool:
        return bool(ctx.config.hf_config["norm_topk_prob"])

    def build_mtp_head(self, ctx: ModelContext) -> MTPHead:
        return MTPHead(
            ctx,
            self,
            enorm="mtp.pre_fc_norm_embedding",
            hnorm="mtp.pre_fc_norm_hidden",
            eh_proj="mtp.fc",
            layer="mtp.layers.0",
            norm="mtp.norm",
        )
