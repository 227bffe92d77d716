"""Launches the attention kernels. No grid depends on a value on the device, so a step can be a CUDA graph."""

import torch
from triton import next_power_of_2

from common_engine.kernels.interface import Runs
from common_engine.kernels.pages import PageLayout
from common_engine.kernels.triton import attention_kernels, pages
from common_engine.kernels.triton.common import count_tiles

_SMALLEST_TILE = 16  # of the tensor cores
# Lone tokens are cut into parts until there are about this many programs: four for each processor of an H100.
_PROGRAMS, _MOST_PARTS = 528, 32


class TritonAttention:
    def __init__(
        self, layout: PageLayout, heads: int, pool: torch.Tensor, rotary: torch.Tensor, *, deterministic: bool
    ) -> None:
        """With `deterministic`, every token goes through one kernel, and its context is never cut."""
        self._layout, self._heads, self._deterministic = layout, heads, deterministic
        self._pool, self._rotary = pool.view(getattr(torch, layout.dtype)), rotary
        self._shape = pages.shape_constants(layout, heads)
        self._group = heads // layout.kv_heads
        self._depth = max(next_power_of_2(layout.head_size), _SMALLEST_TILE)
        # Two stages of keys and values, with the queries, must fit in 99 KiB of shared memory.
        is_wide = self._depth * self._pool.element_size() > 256
        self._positions = 32 if is_wide else 64
        self._rows = max(64 if is_wide or deterministic else 128, next_power_of_2(self._group))

    def rotate_and_store(self, qkv: torch.Tensor, layer: int, runs: Runs) -> None:
        grid = count_tiles(len(qkv), len(runs.spans), 1), self._layout.kv_heads
        pages.rotate_and_store[grid](
            *(qkv, self._pool, self._rotary, runs.spans, len(runs.spans), runs.block_tables, layer),
            **self._shape,
            GROUP_TILE=next_power_of_2(self._group),
            HALF_TILE=self._depth // 2,
            num_warps=2,
        )

    def attend(self, qkv: torch.Tensor, layer: int, runs: Runs) -> torch.Tensor:
        out = qkv.new_empty(len(qkv), self._heads * self._layout.head_size, dtype=self._pool.dtype)
        if len(qkv) and (self._deterministic or len(qkv) > len(runs.spans)):
            self._attend_whole(qkv, out, layer, runs)
        if len(qkv) and not self._deterministic:
            self._attend_in_parts(qkv, out, layer, runs)
        return out

    def _attend_whole(self, qkv: torch.Tensor, out: torch.Tensor, layer: int, runs: Runs) -> None:
        grid = count_tiles(len(qkv), len(runs.spans), self._rows // self._group), self._layout.kv_heads
        attention_kernels.attend_whole[grid](
            *(qkv, out, self._pool, runs.spans, len(runs.spans), runs.block_tables, layer),
            **self._shape,
            M=self._rows,
            N=32 if self._rows * self._depth > 64 * 128 else self._positions,  # more would spill on sm_80
            D=self._depth,
            LEAST_ROWS=1 if self._deterministic else 2,
            num_warps=8 if self._rows * self._depth >= 64 * 128 else 4,
            num_stages=2,
        )

    def _attend_in_parts(self, qkv: torch.Tensor, out: torch.Tensor, layer: int, runs: Runs) -> None:
        count, kv_heads = len(runs.spans), self._layout.kv_heads
        cuts = min(-(-_PROGRAMS // (count * kv_heads)), -(-len(self._rotary) // self._positions), _MOST_PARTS)
        parts, log_weights = (qkv.new_empty(count, self._heads, cuts, size) for size in (self._depth, 1))
        attention_kernels.attend_in_parts[count, kv_heads, cuts](
            *(qkv, parts, log_weights, self._pool, runs.spans, runs.block_tables, layer),
            **self._shape,
            M=max(next_power_of_2(self._group), _SMALLEST_TILE),
            N=self._positions,
            D=self._depth,
            num_stages=2,
        )
        attention_kernels.merge_parts[count, self._heads](
            parts, log_weights, out, runs.spans, cuts, SIZE=self._layout.head_size, D=self._depth, MOST=_MOST_PARTS
        )
