"""Nemotron-H: each layer is just one of Mamba-2, attention without RoPE, an MLP and a mixture of experts."""

import torch

from common_engine.config.model_config import MoEConfig
from common_engine.layers.activation import ReLUSquaredActivation
from common_engine.layers.context import ModelContext
from common_engine.layers.expert_weights import ExpertFormat
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.fused_moe import FusedMoE
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear
from common_engine.models.deepseek_v3 import grouped_routing
from common_engine.models.llama import NoPEAttention, Sublayer
from common_engine.models.mamba import MambaForCausalLM
from common_engine.models.mamba2 import Mamba2Mixer
from common_engine.models.mixtral import SparseMoeBlock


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
        self.fc1 = ReplicatedLinear(ctx, f"{prefix}.fc1_latent_proj", hidden_size, moe.latent_size, bias=bias)
        self.fc2 = ReplicatedLinear(ctx, f"{prefix}.fc2_latent_proj", moe.latent_size, hidden_size, bias=bias)

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        assert self.shared_expert
        latent_output = self.experts(self.fc1(x, batch, norm=norm), self.gate(x, norm=norm))
        output = self.shared_expert.forward(x, batch, norm=norm, residual=residual)
        return self.fc2(latent_output, batch, residual=output)


class NemotronHForCausalLM(MambaForCausalLM):
    def build_mixer(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        config = ctx.config
        if config.attention[layer_index]:
            return NoPEAttention(ctx, prefix, layer_index)
        if layer_index in config.dense_layers:
            return NemotronHMLP(ctx, prefix, config.intermediate_size)
        if config.moe and layer_index in config.moe.layers:
            moe_class = NemotronHLatentMoE if config.moe.latent_size else NemotronHMoE
            return moe_class(ctx, prefix, config.moe)
        return Mamba2Mixer(ctx, prefix, layer_index)
