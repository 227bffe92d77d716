"""Mamba: every layer is a selective state-space model, and there is no attention and no MLP."""

import torch

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.layers.activation import Scale, SiluAndMul
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import ColumnParallelLinear, LinearBase, RowParallelLinear
from common_engine.layers.recurrent import SelectiveScan
from common_engine.layers.weights import LinearShard
from common_engine.models.llama import DecoderLayer, LlamaForCausalLM, PreNormDecoderLayer, Sublayer


class MambaMixer:
    def __init__(
        self,
        ctx: ModelContext,
        prefix: str,
        layer_index: int,
        *,
        bias: bool,
        conv_bias: bool,
        dt_b_c_norms: tuple[RMSNorm, ...] = (),
    ) -> None:
        recurrent = ctx.config.recurrent
        assert recurrent
        hidden_size = ctx.config.hidden_size
        num_channels = recurrent.num_values
        channels = ctx.parallel.tp_slice(num_channels).indices
        # The projection gives all the channels, and then a gate for each.
        rows = ShardSlice(2 * num_channels, channels + [num_channels + channel for channel in channels])
        self.kernels = ctx.kernels
        self.num_local_channels = len(channels)
        self.dt_b_c_sizes = (recurrent.dt_rank, recurrent.state_size, recurrent.state_size)
        self.dt_b_c_norms = dt_b_c_norms
        self.in_proj = LinearBase(
            ctx, LinearShard({f"{prefix}.in_proj": rows}, ShardSlice.whole(hidden_size)), bias=bias
        )
        self.scan = SelectiveScan(ctx, prefix, layer_index, has_conv_bias=conv_bias)
        self.x_proj = RowParallelLinear(ctx, f"{prefix}.x_proj", num_channels, sum(self.dt_b_c_sizes))
        self.dt_proj = ColumnParallelLinear(ctx, f"{prefix}.dt_proj", recurrent.dt_rank, num_channels, bias=True)
        self.out_proj = RowParallelLinear(ctx, f"{prefix}.out_proj", num_channels, hidden_size, bias=bias)

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        x, gate = self.in_proj(x, batch, norm=norm).split(self.num_local_channels, dim=1)
        x = self.scan.conv(x, batch)
        dt_b_c = self.x_proj(x, batch)
        for part_norm, part in zip(self.dt_b_c_norms, dt_b_c.split(self.dt_b_c_sizes, dim=1), strict=False):
            part_norm.in_place(part)
        dt_rank, state_size, _ = self.dt_b_c_sizes
        dt, bc = dt_b_c.split((dt_rank, 2 * state_size), dim=1)
        # A linear layer needs a contiguous input, and a copy by torch would keep the step from being recorded.
        dt = self.dt_proj(self.kernels.activate(dt, Scale(1)), batch)
        output = self.kernels.activate(gate, SiluAndMul(), up=self.scan(x, dt, bc, batch))
        return self.out_proj(output, batch, residual=residual)


class MambaForCausalLM(LlamaForCausalLM):
    def build_layer(self, ctx: ModelContext, prefix: str, layer_index: int) -> DecoderLayer:
        mixer = self.build_mixer(ctx, f"{prefix}.mixer", layer_index)
        return PreNormDecoderLayer((self.build_norm(ctx, f"{prefix}.norm"), mixer))

    def build_mixer(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        options = ctx.config.hf_config
        return MambaMixer(ctx, prefix, layer_index, bias=options["use_bias"], conv_bias=options["use_conv_bias"])

    def build_norm(self, ctx: ModelContext, prefix: str) -> RMSNorm:
        return RMSNorm(ctx, prefix, ctx.config.hidden_size, eps=ctx.config.hf_config["layer_norm_epsilon"])
