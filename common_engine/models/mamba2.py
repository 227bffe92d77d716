"""Mamba-2: Mamba with heads, each of which has one time step and one rate of decay."""

import torch

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import RMSNormParams
from common_engine.layers.activation import SiluAndMul
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import LinearBase, RowParallelLinear
from common_engine.layers.recurrent import RecurrentCore, channels_by_group
from common_engine.layers.weights import LinearShard
from common_engine.models.llama import Sublayer
from common_engine.models.mamba import MambaForCausalLM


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


class Mamba2ForCausalLM(MambaForCausalLM):
    def build_mixer(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        return Mamba2Mixer(ctx, prefix, layer_index)
