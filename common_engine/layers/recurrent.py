"""The cores of gated delta-net and Mamba layers: a short convolution, and then a state update."""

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


class _ConvolvedState:
    """A layer that keeps a state in the KV cache, with the last inputs of the `conv1d` under its prefix."""

    _kernel: RecurrentKernel

    def __init__(
        self, ctx: ModelContext, prefix: str, layer_index: int, *, channels: list[int], has_conv_bias: bool
    ) -> None:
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
        ctx.cache_layers.append(self)

    def bind_kv_cache(self, kernels: Kernels, kv_cache: torch.Tensor, max_model_len: int) -> None:
        self._kernel = kernels.create_recurrent(self._layout, kv_cache)

    def conv(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        metadata = batch.attn_metadata[self._group_index]
        return self._kernel.conv(x, self._conv_weight, self._conv_bias, self._page_index, metadata)


class RecurrentCore(_ConvolvedState):
    """The core of a gated delta-net or Mamba-2 layer. It reads `A_log` and `dt_bias` under its prefix."""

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
        super().__init__(ctx, prefix, layer_index, channels=channels, has_conv_bias=has_conv_bias)
        assert ctx.config.recurrent
        heads = ctx.parallel.tp_slice(ctx.config.recurrent.num_heads)

        def read_heads(name: str) -> torch.Tensor:
            return ctx.read_parameter(f"{prefix}.{name}", heads.full_size)[heads.local].clone()

        decay_rates = _decay_rates(read_heads("A_log"))
        skips = read_heads("D") if has_skip else torch.zeros_like(decay_rates)
        self._params = ScanParams(decay_rates, read_heads("dt_bias"), skips, dt_limit)

    def __call__(
        self, qkv: torch.Tensor, dt: torch.Tensor, batch: ForwardBatch, *, beta: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns [num_tokens, num_heads * head_dim]. With `beta` the update is the delta rule, and else Mamba-2's."""
        metadata = batch.attn_metadata[self._group_index]
        return self._kernel.scan(self.conv(qkv, batch), dt, beta, self._params, self._page_index, metadata)


class SelectiveScan(_ConvolvedState):
    """The core of a Mamba-1 layer. It reads `A_log` and `D` under its prefix."""

    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int, *, has_conv_bias: bool) -> None:
        recurrent = ctx.config.recurrent
        assert recurrent
        channels = ctx.parallel.tp_slice(recurrent.num_values)
        super().__init__(ctx, prefix, layer_index, channels=channels.indices, has_conv_bias=has_conv_bias)
        a_log = ctx.read_parameter(f"{prefix}.A_log", channels.full_size, recurrent.state_size)[channels.local]
        self._decay_rates = _decay_rates(a_log).unflatten(0, (-1, recurrent.head_dim)).mT.contiguous()
        self._skips = ctx.read_parameter(f"{prefix}.D", channels.full_size)[channels.local].clone()

    def __call__(self, x: torch.Tensor, dt: torch.Tensor, bc: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Takes the output of `conv`, and the time steps, B and C that were computed from it."""
        metadata = batch.attn_metadata[self._group_index]
        return self._kernel.selective_scan(x, dt, bc, self._decay_rates, self._skips, self._page_index, metadata)


def _decay_rates(a_log: torch.Tensor) -> torch.Tensor:
    # The exponential is computed in float64, so that every machine rounds it to the same values.
    return -a_log.double().exp().float()
