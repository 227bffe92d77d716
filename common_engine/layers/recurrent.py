"""The recurrent core that gated delta-net and Mamba-2 layers share: a short convolution, and then a state update."""

import math

import torch

from common_engine.kernels.interface import Kernels, RecurrentKernel, ScanParams
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch


def channels_by_group(ctx: ModelContext, *, first_query: int, first_key: int, first_value: int) -> list[int]:
    """Lists this worker's channels in the order that the kernels take: each group's query, key and values together.

    The arguments say where all the queries, all the keys and all the values start in the checkpoint's order.
    """
    recurrent = ctx.config.recurrent
    assert recurrent
    values_per_group = recurrent.num_heads // recurrent.num_groups * recurrent.head_dim
    parts = [(first_query, recurrent.state_size), (first_key, recurrent.state_size), (first_value, values_per_group)]
    channels: list[int] = []
    for group in ctx.parallel.tp_range(recurrent.num_groups):
        for start, size in parts:
            channels += range(start + group * size, start + (group + 1) * size)
    return channels


class RecurrentCore:
    """It reads `conv1d`, `A_log` and `dt_bias` under its prefix, and keeps its state in the KV cache."""

    _kernel: RecurrentKernel

    def __init__(
        self,
        ctx: ModelContext,
        prefix: str,
        layer_index: int,
        *,
        channels: list[int],
        has_conv_bias: bool = False,
        has_skip: bool = False,
        dt_limit: tuple[float, float] = (0.0, math.inf),
    ) -> None:
        """`channels` comes from `channels_by_group`. With `has_skip`, it reads Mamba's `D` too."""
        recurrent = ctx.config.recurrent
        assert recurrent
        self._group_index, self._page_index = ctx.block_layout.place_of(layer_index)
        self._layout = ctx.block_layout.state_layout(ctx.kv_shard)
        num_channels = recurrent.num_conv_channels
        conv_weight = ctx.read_parameter(f"{prefix}.conv1d.weight", num_channels, 1, recurrent.conv_kernel_size)
        self._conv_weight = conv_weight[channels, 0].T.contiguous()
        self._conv_bias = conv_weight.new_zeros(len(channels))
        if has_conv_bias:
            self._conv_bias = ctx.read_parameter(f"{prefix}.conv1d.bias", num_channels)[channels]

        def read_heads(name: str) -> torch.Tensor:
            heads = ctx.parallel.tp_slice(recurrent.num_heads)
            return ctx.read_parameter(f"{prefix}.{name}", heads.full_size)[heads.local].clone()

        # The exponential is computed in float64, so that every machine rounds it to the same values.
        decay_rates = -read_heads("A_log").double().exp().float()
        skips = read_heads("D") if has_skip else torch.zeros_like(decay_rates)
        self._params = ScanParams(decay_rates, read_heads("dt_bias"), skips, dt_limit)
        ctx.cache_layers.append(self)

    def bind_kv_cache(self, kernels: Kernels, kv_cache: torch.Tensor, max_model_len: int) -> None:
        self._kernel = kernels.create_recurrent(self._layout, kv_cache)

    def __call__(
        self, qkv: torch.Tensor, dt: torch.Tensor, batch: ForwardBatch, *, beta: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns [num_tokens, num_heads * head_dim]. With `beta` the update is the delta rule, and else Mamba-2's."""
        metadata = batch.attn_metadata[self._group_index]
        qkv = self._kernel.conv(qkv, self._conv_weight, self._conv_bias, self._page_index, metadata)
        return self._kernel.scan(qkv, dt, beta, self._params, self._page_index, metadata)
