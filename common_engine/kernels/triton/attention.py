"""Launches the attention kernels. No grid depends on a value on the GPU, so a step can be captured in a CUDA graph."""

from typing import NamedTuple

import torch
import triton.language as tl
from triton import next_power_of_2

from common_engine.kernels.interface import AttentionMetadata, RMSNormParams
from common_engine.kernels.triton import attention_kernels
from common_engine.kernels.triton.common import count_tiles
from common_engine.kernels.triton.kv_cache import rotate_and_store, shape_constants
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.support.math import cdiv

# Tensor cores take no tile with a shorter side.
_MIN_TILE = 16
# A tile of outputs that had more values than this would not fit in the registers.
_MAX_OUTPUT_TILE = 64 * 256
# Split-KV aims at this many programs, which is four for each SM of an H100.
_TARGET_NUM_PROGRAMS = 528
_MAX_SPLITS = 32
# Even in a large batch a long context can have this many splits, or the whole batch would wait for it.
_MIN_SPLITS = 8
# Loading the block table uses up some pipeline stages, so with fewer than this no load of keys overlaps the matmuls.
_PIPELINED_STAGES = 5


class _TileConfig(NamedTuple):
    BLOCK_M: int  # query rows
    BLOCK_N: int  # KV positions
    num_warps: int
    num_stages: int


class _Options(NamedTuple):
    sliding_window: int
    is_chunked: bool
    logits_soft_cap: float
    sinks: torch.Tensor | None


def _choose_tiles(
    queries_per_kv: int, block_d: int, dtype: torch.dtype, shared_memory: int, *, deterministic: bool
) -> tuple[_TileConfig, _TileConfig]:
    """Returns the prefill and the decode configuration. Larger tiles would spill registers or exceed shared memory."""
    head_bytes = block_d * dtype.itemsize
    has_large_heads = head_bytes > 256
    has_large_smem = shared_memory > 200 << 10
    block_m = 64 if has_large_heads or deterministic else 128
    block_m = max(min(block_m, _MAX_OUTPUT_TILE // block_d), next_power_of_2(queries_per_kv))
    block_n = 32 if has_large_heads or (block_m * block_d > 64 * 128 and not has_large_smem) else 64
    num_stages = 2 if head_bytes > 512 or (has_large_heads and not has_large_smem) else _PIPELINED_STAGES
    prefill = _TileConfig(block_m, block_n, num_warps=8 if block_m * block_d >= 64 * 128 else 4, num_stages=num_stages)
    decode = _TileConfig(
        BLOCK_M=max(next_power_of_2(queries_per_kv), _MIN_TILE),
        BLOCK_N=64 if head_bytes < 256 else 32,
        num_warps=8 if block_d > 256 else 4,
        num_stages=num_stages,
    )
    return prefill, decode


class TritonAttention:
    def __init__(
        self,
        layout: PageLayout,
        num_heads: int,
        kv_cache: torch.Tensor,
        max_model_len: int,
        dtype: str,
        shared_memory: int,
        *,
        deterministic: bool,
    ) -> None:
        """With `deterministic`, every token goes through the same loop of the prefill kernel, and split-KV is off."""
        self._layout = layout
        self._num_heads = num_heads
        self._deterministic = deterministic
        self._dtype = getattr(torch, dtype)
        self._triton_dtype = getattr(tl, dtype)
        self._kv_cache = kv_cache if layout.dtype == "float8" else kv_cache.view(self._dtype)
        self._max_model_len = max_model_len
        self._shape_constants = shape_constants(layout, num_heads)
        self._queries_per_kv = num_heads // layout.num_kv_heads
        self._block_d = max(next_power_of_2(layout.head_dim), _MIN_TILE)
        self._prefill_tiles, self._decode_tiles = _choose_tiles(
            self._queries_per_kv, self._block_d, self._dtype, shared_memory, deterministic=deterministic
        )

    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        cos_sin_cache: torch.Tensor,
        qk_norm: RMSNormParams | None = None,
        *,
        query_scale: float = 1.0,
        position_scales: torch.Tensor | None = None,
        kv_factors: tuple[float, float] = (1.0, 1.0),
    ) -> None:
        num_spans = len(metadata.spans)
        grid = (count_tiles(len(qkv), num_spans, tile_tokens=1), self._layout.num_kv_heads)
        # Here and below, `qkv` stands in for a tensor that is absent, since a kernel needs a pointer anyway.
        norm_weight = qk_norm.weight if qk_norm else qkv
        eps = qk_norm.eps if qk_norm else 0.0
        rotate_and_store[grid](
            qkv,
            self._kv_cache,
            cos_sin_cache if cos_sin_cache.numel() else qkv,
            metadata.spans,
            num_spans,
            metadata.block_tables,
            layer,
            norm_weight,
            eps,
            query_scale,
            qkv if position_scales is None else position_scales,
            *kv_factors,
            **self._shape_constants,
            HAS_QK_NORM=qk_norm is not None,
            BLOCK_HEADS=next_power_of_2(self._queries_per_kv),
            BLOCK_D=self._block_d,
            ROTARY_DIM=cos_sin_cache.shape[1],
            HAS_POSITION_SCALES=position_scales is not None,
            num_warps=4,
        )

    def attend(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        sliding_window: int = 0,
        logits_soft_cap: float = 0,
        *,
        is_chunked: bool = False,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        num_tokens = len(qkv)
        out = qkv.new_empty(num_tokens, self._num_heads * self._layout.head_dim, dtype=self._dtype)
        if num_tokens == 0:
            return out
        options = _Options(sliding_window, is_chunked, logits_soft_cap, sinks)
        has_prefill = num_tokens > len(metadata.spans)
        if has_prefill or self._deterministic:
            self._launch_prefill(qkv, out, layer, metadata, options)
        if not self._deterministic:
            self._launch_split_kv(qkv, out, layer, metadata, options)
        return out

    def _launch_prefill(
        self, qkv: torch.Tensor, out: torch.Tensor, layer: int, metadata: AttentionMetadata, options: _Options
    ) -> None:
        num_spans = len(metadata.spans)
        tile_tokens = self._prefill_tiles.BLOCK_M // self._queries_per_kv
        grid = (count_tiles(len(qkv), num_spans, tile_tokens), self._layout.num_kv_heads)
        attention_kernels.attend_prefill[grid](
            qkv,
            out,
            self._kv_cache,
            metadata.spans,
            num_spans,
            metadata.block_tables,
            layer,
            qkv if options.sinks is None else options.sinks,
            **self._shape_constants,
            **self._prefill_tiles._asdict(),
            BLOCK_D=self._block_d,
            QKV_STRIDE=qkv.stride(0),
            SLIDING_WINDOW=options.sliding_window,
            IS_CHUNKED=options.is_chunked,
            SOFT_CAP=options.logits_soft_cap,
            HAS_SINKS=options.sinks is not None,
            BATCH_INVARIANT=self._deterministic,
        )

    def _launch_split_kv(
        self, qkv: torch.Tensor, out: torch.Tensor, layer: int, metadata: AttentionMetadata, options: _Options
    ) -> None:
        num_spans = len(metadata.spans)
        num_kv_heads = self._layout.num_kv_heads
        num_splits_to_fill = cdiv(_TARGET_NUM_PROGRAMS, num_spans * num_kv_heads)
        max_kv_tiles = cdiv(options.sliding_window or self._max_model_len, self._decode_tiles.BLOCK_N)
        num_splits = min(max(num_splits_to_fill, _MIN_SPLITS), max_kv_tiles, _MAX_SPLITS)
        split_outputs = qkv.new_empty(num_spans, self._num_heads, num_splits, self._block_d, dtype=torch.float32)
        split_lses = qkv.new_empty(num_spans, self._num_heads, num_splits, 1, dtype=torch.float32)
        attention_kernels.attend_split_kv[num_spans, num_kv_heads, num_splits](
            qkv,
            split_outputs,
            split_lses,
            self._kv_cache,
            metadata.spans,
            metadata.block_tables,
            layer,
            num_splits_to_fill,
            **self._shape_constants,
            **self._decode_tiles._asdict(),
            BLOCK_D=self._block_d,
            QKV_STRIDE=qkv.stride(0),
            SLIDING_WINDOW=options.sliding_window,
            IS_CHUNKED=options.is_chunked,
            SOFT_CAP=options.logits_soft_cap,
            MODEL_DTYPE=self._triton_dtype,
        )
        attention_kernels.merge_kv_splits[num_spans, self._num_heads](
            split_outputs,
            split_lses,
            out,
            metadata.spans,
            num_splits,
            qkv if options.sinks is None else options.sinks,
            HEAD_DIM=self._layout.head_dim,
            BLOCK_D=self._block_d,
            MAX_SPLITS=_MAX_SPLITS,
            HAS_SINKS=options.sinks is not None,
        )
