"""The C++ kernels that use a cache: attention, latent attention and recurrent layers."""

import torch

from common_engine.config.model_config import KV_DTYPE_BYTES
from common_engine.kernels.cpu import _native
from common_engine.kernels.cpu.context import (
    CpuContext,
    checked_ptr,
    native_batch,
    native_view,
    norm_arguments,
    optional_ptr,
)
from common_engine.kernels.interface import (
    AttentionMetadata,
    AttentionOptions,
    PagedAttention,
    PartialAttention,
    RopeParams,
    ScanParams,
)
from common_engine.kv_cache.page_layout import LatentLayout, PageLayout, StateLayout


class _CacheKernel:
    def __init__(self, context: CpuContext, kv_cache: torch.Tensor) -> None:
        self._device = context.device
        self._empty = context.outputs.empty
        self._kv_cache = kv_cache  # This keeps it alive for as long as its pointer is in use.


class CpuAttention(_CacheKernel, PagedAttention):
    def __init__(self, context: CpuContext, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor) -> None:
        super().__init__(context, kv_cache)
        self._qkv_width = (num_heads + 2 * layout.num_kv_heads) * layout.head_dim
        self._out_width = num_heads * layout.head_dim
        self._cache = _native.KVCache(
            kv_cache.data_ptr(),
            _native.Dtype[layout.dtype],
            num_heads,
            layout.num_kv_heads,
            layout.head_dim,
            layout.block_size,
            layout.heads_per_slice,
            layout.slice_stride,
        )

    def rotate_and_store(self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata, rope: RopeParams) -> None:
        norm_ptr, eps = norm_arguments(rope.qk_norm)
        self._device.rotate_and_store(
            self._cache,
            native_view(qkv, self._qkv_width),
            native_batch(layer, metadata),
            rope.cos_sin_cache.data_ptr(),
            rope.cos_sin_cache.shape[1],
            norm_ptr,
            eps,
            rope.query_scale,
            optional_ptr(rope.position_scales),
            *rope.kv_factors,
            rope.mrope.positions.data_ptr() if rope.mrope else 0,
            rope.mrope.axes.data_ptr() if rope.mrope else 0,
        )

    def attend(
        self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata, options: AttentionOptions
    ) -> torch.Tensor:
        assert qkv.shape[1] >= self._out_width
        out = self._empty(qkv.shape[0], self._out_width)
        self._device.attend(
            self._cache,
            native_view(qkv),
            native_batch(layer, metadata),
            options.sliding_window,
            options.logits_soft_cap,
            options.is_chunked,
            optional_ptr(options.sinks),
            optional_ptr(options.context_lens),
            optional_ptr(options.relative_bias),
            options.max_distance,
            out.data_ptr(),
        )
        return out


class CpuLatentAttention(_CacheKernel):
    def __init__(self, context: CpuContext, layout: LatentLayout, num_heads: int, kv_cache: torch.Tensor) -> None:
        super().__init__(context, kv_cache)
        self._layout = layout
        self._num_heads = num_heads
        self._cache = _native.LatentCache(
            kv_cache.data_ptr(),
            _native.Dtype[layout.dtype],
            kv_cache.stride(0) // KV_DTYPE_BYTES[layout.dtype],
            num_heads,
            layout.latent_dim,
            layout.rope_dim,
            layout.index_dim,
            layout.positions_per_block,
            layout.compress_ratio,
        )

    def store(self, entries: torch.Tensor, layer: int, metadata: AttentionMetadata, first_column: int = 0) -> None:
        assert first_column + entries.shape[1] <= self._layout.width
        self._device.store_latent(self._cache, native_view(entries), native_batch(layer, metadata), first_column)

    def select_positions(
        self, queries: torch.Tensor, weights: torch.Tensor, layer: int, metadata: AttentionMetadata, top_k: int
    ) -> torch.Tensor:
        out = self._empty(queries.shape[0], top_k, is_integer=True)
        self._device.select_positions(
            self._cache,
            native_view(queries, weights.shape[1] * self._layout.index_dim),
            native_view(weights),
            native_batch(layer, metadata),
            out.data_ptr(),
            top_k,
        )
        return out

    def attend(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        scale: float,
        positions: torch.Tensor | None = None,
    ) -> torch.Tensor:
        no_merge = _native.MergeOptions(0, native_view(None), native_view(None), 0)
        return self._attend(q_latent, q_rope, layer, metadata, scale, positions, no_merge)

    def attend_and_merge(
        self,
        q: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        scale: float,
        earlier: PartialAttention,
        *,
        positions: torch.Tensor | None = None,
        sliding_window: int = 0,
    ) -> PartialAttention:
        assert not self._layout.rope_dim
        lse = self._empty(q.shape[0], self._num_heads)
        earlier_output = native_view(earlier.output, q.shape[1])
        earlier_lse = native_view(earlier.lse, self._num_heads)
        merge = _native.MergeOptions(sliding_window, earlier_output, earlier_lse, lse.data_ptr())
        return PartialAttention(self._attend(q, None, layer, metadata, scale, positions, merge), lse)

    def _attend(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor | None,
        layer: int,
        metadata: AttentionMetadata,
        scale: float,
        positions: torch.Tensor | None,
        merge: _native.MergeOptions,
    ) -> torch.Tensor:
        out = self._empty(q_latent.shape[0], q_latent.shape[1])
        self._device.attend_latent(
            self._cache,
            native_view(q_latent, self._num_heads * self._layout.latent_dim),
            native_view(q_rope, self._num_heads * self._layout.rope_dim),
            native_batch(layer, metadata),
            scale,
            optional_ptr(positions),
            0 if positions is None else positions.shape[1],
            merge,
            out.data_ptr(),
        )
        return out


class CpuRecurrent(_CacheKernel):
    def __init__(self, context: CpuContext, layout: StateLayout, kv_cache: torch.Tensor) -> None:
        super().__init__(context, kv_cache)
        self._num_channels = layout.num_slices * layout.num_channels
        self._num_heads = layout.num_slices * layout.num_heads
        self._head_dim = layout.head_dim
        self._cache = _native.StateCache(
            kv_cache.data_ptr(),
            layout.num_heads,
            layout.num_groups,
            layout.state_size,
            layout.head_dim,
            layout.num_channels,
            layout.conv_kernel_size,
            layout.num_slices,
            layout.num_layers,
            layout.page_stride,
        )

    def conv(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, layer: int, metadata: AttentionMetadata
    ) -> torch.Tensor:
        out = self._empty(x.shape[0], self._num_channels)
        self._device.conv(
            self._cache,
            native_view(x, self._num_channels),
            checked_ptr(weight, self._num_channels),
            bias.data_ptr(),
            native_batch(layer, metadata),
            out.data_ptr(),
        )
        return out

    def scan(
        self,
        qkv: torch.Tensor,
        dt: torch.Tensor,
        beta: torch.Tensor | None,
        params: ScanParams,
        layer: int,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        out = self._empty(qkv.shape[0], self._num_heads * self._head_dim)
        self._device.scan(
            self._cache,
            native_view(qkv, self._num_channels),
            native_view(dt, self._num_heads),
            native_view(beta, self._num_heads),
            _native.ScanParams(params.A.data_ptr(), params.dt_bias.data_ptr(), params.D.data_ptr(), *params.dt_limit),
            native_batch(layer, metadata),
            out.data_ptr(),
        )
        return out

    def selective_scan(
        self,
        x: torch.Tensor,
        dt: torch.Tensor,
        bc: torch.Tensor,
        A: torch.Tensor,
        D: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        out = self._empty(x.shape[0], self._num_channels)
        self._device.selective_scan(
            self._cache,
            native_view(x, self._num_channels),
            native_view(dt, self._num_channels),
            native_view(bc, 2 * A.shape[1]),
            A.data_ptr(),
            D.data_ptr(),
            native_batch(layer, metadata),
            out.data_ptr(),
        )
        return out
