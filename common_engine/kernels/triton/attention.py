"""Launches the attention kernels. No grid depends on a value on the device, so a step can be a CUDA graph."""

from typing import NamedTuple

import torch
import triton.language as tl
from triton import next_power_of_2

from common_engine.kernels.interface import AttentionMetadata, RMSNormParams
from common_engine.kernels.triton import attention_kernels, pages
from common_engine.kernels.triton.common import count_tiles
from common_engine.kv_cache.page_layout import PageLayout

_SMALLEST_TILE = 16  # of the tensor cores
# Lone tokens are cut into parts until there are about this many programs: four for each processor of an H100.
_PROGRAMS, _MOST_PARTS = 528, 32
# However many they are, a long context among them can be cut into this many, or all would wait for it.
_LEAST_PARTS = 8
# The block table takes some of the stages, so with fewer than this no load of keys overlaps the arithmetic.
_OVERLAPPING_STAGES = 5


class _Tiles(NamedTuple):
    M: int  # rows of queries
    N: int  # positions
    num_warps: int
    num_stages: int


def _choose_tiles(group: int, depth: int, width: int, shared_memory: int, deterministic: bool) -> tuple[_Tiles, _Tiles]:
    """For runs and for lone tokens, with heads of `width` bytes. Larger ones would spill, or not fit."""
    is_wide, is_roomy = width > 256, shared_memory > 200 << 10
    rows = max(64 if is_wide or deterministic else 128, next_power_of_2(group))
    positions = 32 if is_wide or (rows * depth > 64 * 128 and not is_roomy) else 64
    stages = 2 if width > 512 or (is_wide and not is_roomy) else _OVERLAPPING_STAGES
    lone = _Tiles(max(next_power_of_2(group), _SMALLEST_TILE), 64 if width < 256 else 32, 4, stages)
    return _Tiles(rows, positions, 8 if rows * depth >= 64 * 128 else 4, stages), lone


class TritonAttention:
    def __init__(
        self,
        layout: PageLayout,
        heads: int,
        pool: torch.Tensor,
        max_model_len: int,
        dtype: str,
        shared_memory: int,
        *,
        deterministic: bool,
    ) -> None:
        """With `deterministic`, every token goes through one loop of one kernel, and its context is never cut."""
        self._layout, self._heads, self._deterministic = layout, heads, deterministic
        self._dtype, self._kernel_dtype = getattr(torch, dtype), getattr(tl, dtype)
        self._pool = pool if layout.dtype == "float8" else pool.view(self._dtype)
        self._max_model_len = max_model_len
        self._shape = pages.shape_constants(layout, heads)
        self._group = heads // layout.num_kv_heads
        self._depth = max(next_power_of_2(layout.head_dim), _SMALLEST_TILE)
        width = self._depth * self._dtype.itemsize
        self._run_tiles, self._lone_tiles = _choose_tiles(self._group, self._depth, width, shared_memory, deterministic)

    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        cos_sin_cache: torch.Tensor,
        qk_norm: RMSNormParams | None = None,
    ) -> None:
        grid = count_tiles(len(qkv), len(metadata.spans), 1), self._layout.num_kv_heads
        pages.rotate_and_store[grid](
            *(qkv, self._pool, cos_sin_cache, metadata.spans, len(metadata.spans), metadata.block_tables, layer),
            *((qk_norm.weight, qk_norm.eps) if qk_norm else (cos_sin_cache, 0.0)),
            **self._shape,
            NORMED=qk_norm is not None,
            GROUP_TILE=next_power_of_2(self._group),
            HALF_TILE=self._depth // 2,
            num_warps=2,
        )

    def attend(
        self,
        qkv: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        sliding_window: int = 0,
        logits_soft_cap: float = 0,
    ) -> torch.Tensor:
        out = qkv.new_empty(len(qkv), self._heads * self._layout.head_dim, dtype=self._dtype)
        if len(qkv) and (self._deterministic or len(qkv) > len(metadata.spans)):
            self._attend_whole(qkv, out, layer, metadata, sliding_window, logits_soft_cap)
        if len(qkv) and not self._deterministic:
            self._attend_in_parts(qkv, out, layer, metadata, sliding_window, logits_soft_cap)
        return out

    def _attend_whole(
        self,
        qkv: torch.Tensor,
        out: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        sliding_window: int = 0,
        logits_soft_cap: float = 0,
    ) -> None:
        grid = count_tiles(len(qkv), len(metadata.spans), self._run_tiles.M // self._group), self._layout.num_kv_heads
        attention_kernels.attend_whole[grid](
            *(qkv, out, self._pool, metadata.spans, len(metadata.spans), metadata.block_tables, layer),
            **self._shape,
            **self._run_tiles._asdict(),
            D=self._depth,
            WINDOW=sliding_window,
            SOFTCAP=logits_soft_cap,
            EXACT=self._deterministic,
        )

    def _attend_in_parts(
        self,
        qkv: torch.Tensor,
        out: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        sliding_window: int = 0,
        logits_soft_cap: float = 0,
    ) -> None:
        count, kv_heads = len(metadata.spans), self._layout.num_kv_heads
        parts_to_fill = -(-_PROGRAMS // (count * kv_heads))
        cuts = min(
            max(parts_to_fill, _LEAST_PARTS),
            -(-(sliding_window or self._max_model_len) // self._lone_tiles.N),
            _MOST_PARTS,
        )
        parts, log_weights = (qkv.new_empty(count, self._heads, cuts, size) for size in (self._depth, 1))
        attention_kernels.attend_in_parts[count, kv_heads, cuts](
            *(qkv, parts, log_weights, self._pool, metadata.spans, metadata.block_tables, layer, parts_to_fill),
            **self._shape,
            **self._lone_tiles._asdict(),
            D=self._depth,
            WINDOW=sliding_window,
            SOFTCAP=logits_soft_cap,
            DTYPE=self._kernel_dtype,
        )
        attention_kernels.merge_parts[count, self._heads](
            parts, log_weights, out, metadata.spans, cuts, SIZE=self._layout.head_dim, D=self._depth, MOST=_MOST_PARTS
        )
