"""Nemotron-H: each layer is just one of Mamba-2, attention without RoPE, an MLP and a mixture of experts."""

import torch

from common_engine.config.model_config import MoEConfig
from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import RMSNormParams
from common_engine.layers.activation import ReLUSquaredActivation, SiluAndMul
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.expert_weights import ExpertFormat
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.fused_moe import FusedMoE
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear, replicated_with_lora
from common_engine.layers.recurrent import RecurrentCore, channels_by_group
from common_engine.layers.weights import LinearShard
from common_engine.models.deepseek_v3 import grouped_routing
from common_engine.models.llama import DecoderLayer, LlamaAttention, LlamaForCausalLM, PreNormDecoderLayer, Sublayer
from common_engine.models.mixtral import SparseMoeBlock


class Mamba2Mixer:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        options = ctx.config.hf_config
        recurrent = ctx.config.recurrent
        assert recurrent
        hidden_size = ctx.config.hidden_size
        value_rows = ctx.parallel.tp_slice(recurrent.num_heads, recurrent.head_dim)
        heads = ctx.parallel.tp_range(recurrent.num_heads)
        value_size = value_rows.full_size
        # The convolution's channels are x, B and C, which are the values, the keys and the queries.
        first_query = value_size + recurrent.num_groups * recurrent.state_size
        channels = channels_by_group(ctx, first_query=first_query, first_key=value_size, first_value=0)
        # The projection gives the gate, then those channels, and then a time step for each head.
        first_dt = value_size + recurrent.num_conv_channels
        rows = value_rows.indices + [value_size + channel for channel in channels] + [first_dt + head for head in heads]
        outputs = {f"{prefix}.in_proj": ShardSlice(first_dt + recurrent.num_heads, rows)}
        self.kernels = ctx.kernels
        self.sizes = (value_rows.local_size, len(channels), len(heads))
        self.in_proj = LinearBase(ctx, LinearShard(outputs, ShardSlice.whole(hidden_size)), bias=options["use_bias"])
        dt_min, dt_max = options["time_step_limit"]
        self.core = RecurrentCore(
            ctx,
            prefix,
            layer_index,
            channels=channels,
            has_conv_bias=options["use_conv_bias"],
            has_skip=True,
            dt_limit=(float(dt_min), float(dt_max)),
        )
        norm_weight = ctx.read_parameter(f"{prefix}.norm.weight", value_size)[value_rows.local]
        self.norm = RMSNormParams(norm_weight, options["layer_norm_epsilon"])
        self.norm_group_size = value_size // recurrent.num_groups
        self.out_proj = RowParallelLinear(ctx, f"{prefix}.out_proj", value_size, hidden_size, bias=options["use_bias"])

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        gate, xbc, dt = self.in_proj(x, batch, norm=norm).split(self.sizes, dim=1)
        output = self.kernels.activate(gate, SiluAndMul(), up=self.core(xbc, dt, batch))
        output = self.kernels.normalize(output, self.norm, group_size=self.norm_group_size)
        return self.out_proj(output, batch, residual=residual)


class NemotronHAttention(LlamaAttention):
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        super().__init__(ctx, prefix, layer_index, attn=Attention(ctx, layer_index, rotary_emb=None))

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        output = self.attn(self.qkv_proj(x, batch, norm=norm), batch)
        return self.o_proj(output, batch, residual=residual)


class NemotronHMLP:
    def __init__(self, ctx: ModelContext, prefix: str, intermediate_size: int) -> None:
        hidden_size = ctx.config.hidden_size
        bias = ctx.config.hf_config["mlp_bias"]
        self.up_proj = ColumnParallelLinear(
            ctx, f"{prefix}.up_proj", hidden_size, intermediate_size, bias=bias, activation=ReLUSquaredActivation()
        )
        self.down_proj = RowParallelLinear(ctx, f"{prefix}.down_proj", intermediate_size, hidden_size, bias=bias)

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        return self.down_proj(self.up_proj(x, batch, norm=norm), batch, residual=residual)


class NemotronHMoE(SparseMoeBlock):
    def __init__(self, ctx: ModelContext, prefix: str, moe: MoEConfig) -> None:
        experts = FusedMoE(
            ctx,
            f"{prefix}.experts",
            routing=grouped_routing(ctx, prefix, moe),
            activation=ReLUSquaredActivation(),
            stored_as=ExpertFormat(projection_names=("up_proj", "down_proj")),
        )
        shared_expert = NemotronHMLP(ctx, f"{prefix}.shared_experts", moe.shared_intermediate_size)
        super().__init__(ctx, prefix, experts, shared_expert=shared_expert)


class NemotronHLatentMoE(NemotronHMoE):
    """The routed experts work on a projection of the hidden states to a smaller size."""

    def __init__(self, ctx: ModelContext, prefix: str, moe: MoEConfig) -> None:
        super().__init__(ctx, prefix, moe)
        hidden_size = ctx.config.hidden_size
        bias = ctx.config.hf_config["mlp_bias"]
        self.fc1 = replicated_with_lora(ctx, f"{prefix}.fc1_latent_proj", hidden_size, moe.latent_size, bias=bias)
        self.fc2 = replicated_with_lora(ctx, f"{prefix}.fc2_latent_proj", moe.latent_size, hidden_size, bias=bias)

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        assert self.shared_expert
        latent_output = self.experts(self.fc1(x, batch, norm=norm), self.gate(x, norm=norm))
        output = self.shared_expert.forward(x, batch, norm=norm, residual=residual)
        return self.fc2(latent_output, batch, residual=output)


class NemotronHForCausalLM(LlamaForCausalLM):
    def build_layer(self, ctx: ModelContext, prefix: str, layer_index: int) -> DecoderLayer:
        mixer = self.build_mixer(ctx, f"{prefix}.mixer", layer_index)
        return PreNormDecoderLayer((self.build_norm(ctx, f"{prefix}.norm"), mixer))

    def build_mixer(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        config = ctx.config
        if config.attention[layer_index]:
            return NemotronHAttention(ctx, prefix, layer_index)
        if layer_index in config.dense_layers:
            return NemotronHMLP(ctx, prefix, config.intermediate_size)
        if config.moe and layer_index in config.moe.layers:
            moe_class = NemotronHLatentMoE if config.moe.latent_size else NemotronHMoE
            return moe_class(ctx, prefix, config.moe)
        return Mamba2Mixer(ctx, prefix, layer_index)

    def build_norm(self, ctx: ModelContext, prefix: str) -> RMSNorm:
        return RMSNorm(ctx, prefix, ctx.config.hidden_size, eps=ctx.config.hf_config["layer_norm_epsilon"])
