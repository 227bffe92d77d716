"""Launches the attention kernels. No grid depends on a value on the GPU, so a step can be captured in a CUDA graph."""

from typing import NamedTuple

import torch

from common_engine.kernels.interface import AttentionMetadata, AttentionOptions, PagedAttention, RopeParams
from common_engine.kernels.triton import attention_kernels
from common_engine.kernels.triton.attention_plan import ANY_QUERY_LEN, PlanConfig, plan_attention
from common_engine.kernels.triton.kv_cache import shape_constants
from common_engine.kernels.triton.launch_context import NUM_COUNTERS, LaunchContext
from common_engine.kernels.triton.rope import rope_arguments, rope_constants, rotate_and_store
from common_engine.kernels.triton.tile_table import Tiles
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.support.math import next_power_of_2

# Tensor cores take no tile with a shorter side.
_MIN_TILE = 16
# A tile of outputs that had more values than this would not fit in the registers.
_MAX_OUTPUT_TILE = 64 * 256
# Loading the block table uses up some pipeline stages, so with fewer than this no load of keys overlaps the matmuls.
_PIPELINED_STAGES = 5
# A split has at least this many positions for each row of its tile, or merging it would cost more than it saves.
_MIN_SPLIT_LEN_PER_ROW = 4
# While splits are merged, each warp holds this many of their values.
_MERGED_VALUES_PER_WARP = 1024
_REGISTERS_PER_SM = 65536
_MAX_REGISTERS_PER_THREAD = 255


class _Tiles(NamedTuple):
    BLOCK_M: int  # query rows
    BLOCK_N: int  # KV positions
    num_warps: int
    num_stages: int
    programs_per_sm: int  # Contexts are split until there are about this many programs. With 0, none is split.

    @property
    def registers_per_thread(self) -> int:
        """Left to itself, the compiler spills registers to make room for more programs than there are."""
        num_threads = 32 * self.num_warps * max(self.programs_per_sm, 1)
        return min(_REGISTERS_PER_SM // num_threads, _MAX_REGISTERS_PER_THREAD)


def _default_prefill_tiles(queries_per_kv: int, block_d: int, context: LaunchContext) -> _Tiles:
    """Larger tiles would spill registers or exceed shared memory."""
    if context.dtype == torch.float32:
        return _float32_tiles(queries_per_kv, block_d)
    has_large_heads = block_d > 128
    has_large_smem = context.device.shared_memory > 200 << 10
    block_m = 64 if has_large_heads or context.deterministic else 128
    block_m = max(min(block_m, _MAX_OUTPUT_TILE // block_d), next_power_of_2(queries_per_kv))
    return _Tiles(
        BLOCK_M=block_m,
        BLOCK_N=32 if has_large_heads or (block_m * block_d > 64 * 128 and not has_large_smem) else 64,
        num_warps=8 if block_m * block_d >= 64 * 128 else 4,
        num_stages=2 if block_d > 256 or (has_large_heads and not has_large_smem) else _PIPELINED_STAGES,
        programs_per_sm=1,
    )


def _default_decode_tiles(queries_per_kv: int, block_d: int, context: LaunchContext) -> _Tiles:
    if context.dtype == torch.float32:
        return _float32_tiles(queries_per_kv, block_d)
    block_m = max(next_power_of_2(queries_per_kv), _MIN_TILE)
    num_warps = 8 if block_d > 256 else 4
    # This many warps can share an SM's registers.
    warps_per_sm = 16 if block_m * block_d <= 16 * 128 else 8
    return _Tiles(
        BLOCK_M=block_m,
        BLOCK_N=64 if block_d < 128 else 32,
        num_warps=num_warps,
        num_stages=_default_prefill_tiles(queries_per_kv, block_d, context).num_stages,
        programs_per_sm=warps_per_sm // num_warps,
    )


def _float32_tiles(queries_per_kv: int, block_d: int) -> _Tiles:
    """Exact float32 cannot use tensor cores, and each thread then holds whole rows of both operands."""
    block_m = max(next_power_of_2(queries_per_kv), _MIN_TILE)
    return _Tiles(block_m, BLOCK_N=32 if block_d <= 32 else _MIN_TILE, num_warps=8, num_stages=1, programs_per_sm=1)


class TritonAttention(PagedAttention):
    """Spans that fit one decode tile, such as a token and its drafts, take that. Longer ones take the prefill tiles.

    In deterministic mode every token goes through the same loop, with the prefill tiles, and no context is split.
    """

    def __init__(self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor, context: LaunchContext) -> None:
        self._layout = layout
        self._num_heads = num_heads
        self._context = context
        self._kv_cache = context.view_float8(kv_cache) if layout.dtype == "float8" else kv_cache.view(context.dtype)
        self._shape_constants = shape_constants(layout, num_heads)
        self._queries_per_kv = num_heads // layout.num_kv_heads
        self._block_d = max(next_power_of_2(layout.head_dim), _MIN_TILE)
        self._default_prefill_tiles = _default_prefill_tiles(self._queries_per_kv, self._block_d, context)
        self._default_decode_tiles = _default_decode_tiles(self._queries_per_kv, self._block_d, context)
        self._no_rope = RopeParams(cos_sin_cache=torch.empty(0, 0))

    def rotate_and_store(self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata, rope: RopeParams) -> None:
        items = plan_attention(metadata, len(qkv), PlanConfig(tile_tokens=1))
        rotate_and_store[len(items), self._layout.num_kv_heads](
            qkv,
            self._kv_cache,
            items,
            metadata.block_tables,
            layer,
            *rope_arguments(rope, absent=qkv),
            **rope_constants(rope),
            **self._shape_constants,
            BLOCK_HEADS=next_power_of_2(self._queries_per_kv),
            BLOCK_D=self._block_d,
            num_warps=2,
        )

    def attend(
        self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata, options: AttentionOptions
    ) -> torch.Tensor:
        out = self._new_output(qkv)
        if len(qkv) == 0:
            return out
        if self._context.deterministic:
            tiles = self._default_prefill_tiles._replace(programs_per_sm=0)
            self._launch(qkv, out, layer, metadata, options, tiles, query_lens=(1, ANY_QUERY_LEN))
            return out
        decode_tiles = self._choose_tiles("decode_attention", self._default_decode_tiles)
        max_decode_len = decode_tiles.BLOCK_M // self._queries_per_kv
        if metadata.max_query_len > max_decode_len:
            tiles = self._choose_tiles("prefill_attention", self._default_prefill_tiles)
            self._launch(qkv, out, layer, metadata, options, tiles, query_lens=(max_decode_len + 1, ANY_QUERY_LEN))
        self._launch(qkv, out, layer, metadata, options, decode_tiles, query_lens=(1, max_decode_len))
        return out

    def store_and_attend(
        self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata, rope: RopeParams, options: AttentionOptions
    ) -> torch.Tensor:
        # A later token of a span needs the KV of an earlier one. And RoPE may round differently in another kernel.
        if metadata.max_query_len > 1 or self._context.deterministic:
            return super().store_and_attend(qkv, layer, metadata, rope, options)
        out = self._new_output(qkv)
        tiles = self._choose_tiles("decode_attention", self._default_decode_tiles)
        self._launch(qkv, out, layer, metadata, options, tiles, query_lens=(1, 1), rope=rope)
        return out

    def _new_output(self, qkv: torch.Tensor) -> torch.Tensor:
        return qkv.new_empty(len(qkv), self._num_heads * self._layout.head_dim, dtype=self._context.dtype)

    def _choose_tiles(self, kernel: str, default: _Tiles) -> _Tiles:
        layout = self._layout
        shape: dict[str, int | str] = {
            "num_heads": self._num_heads,
            "num_kv_heads": layout.num_kv_heads,
            "head_dim": layout.head_dim,
            "dtype": self._context.dtype_name,
            "kv_dtype": layout.dtype,
        }
        chosen: Tiles = self._context.tile_table.choose(kernel, shape, default._asdict())
        # A tile must hold all the query heads of at least one token.
        return _Tiles(**chosen)._replace(BLOCK_M=max(chosen["BLOCK_M"], next_power_of_2(self._queries_per_kv)))

    def _launch(
        self,
        qkv: torch.Tensor,
        out: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        options: AttentionOptions,
        tiles: _Tiles,
        *,
        query_lens: tuple[int, int],
        rope: RopeParams | None = None,
    ) -> None:
        """Attends for the spans whose lengths lie within `query_lens`. With `rope`, it stores their KV too."""
        context = self._context
        num_kv_heads = self._layout.num_kv_heads
        num_programs = min(tiles.programs_per_sm * context.device.num_sms, NUM_COUNTERS // 2)
        plan = PlanConfig(
            tiles.BLOCK_M // self._queries_per_kv,
            *query_lens,
            sliding_window=options.sliding_window,
            target_num_items=max(num_programs // num_kv_heads, 1),
            min_split_len=_MIN_SPLIT_LEN_PER_ROW * tiles.BLOCK_M,
        )
        items = plan_attention(metadata, len(qkv), plan)
        partial_lses = qkv.new_empty(num_kv_heads, plan.max_num_partials, tiles.BLOCK_M, dtype=torch.float32)
        partial_outputs = partial_lses.new_empty(*partial_lses.shape, self._block_d)
        is_prefill = plan.min_query_len > 1
        # A decode has few rows and many splits, and a prefill the opposite.
        merge_rows = min(tiles.BLOCK_M, 16) if is_prefill else 4
        merge_splits = max(_MERGED_VALUES_PER_WARP * tiles.num_warps // (merge_rows * self._block_d), 1)
        attention_kernels.attend[len(items) * num_kv_heads,](
            qkv,
            out,
            self._kv_cache,
            items,
            metadata.block_tables,
            layer,
            # The kernel needs a pointer even for what is absent.
            partial_lses if options.sinks is None else options.sinks,
            partial_lses if options.context_lens is None else options.context_lens,
            partial_lses if options.relative_bias is None else options.relative_bias,
            partial_outputs,
            partial_lses,
            context.counters,
            plan.max_num_partials,
            *rope_arguments(rope or self._no_rope, absent=qkv),
            **rope_constants(rope or self._no_rope),
            **self._shape_constants,
            BLOCK_M=tiles.BLOCK_M,
            BLOCK_N=tiles.BLOCK_N,
            BLOCK_D=self._block_d,
            QKV_STRIDE=qkv.stride(0),
            SLIDING_WINDOW=options.sliding_window,
            IS_CHUNKED=options.is_chunked,
            SOFT_CAP=options.logits_soft_cap,
            HAS_SINKS=options.sinks is not None,
            HAS_CONTEXT_LENS=options.context_lens is not None,
            MAX_DISTANCE=options.max_distance,
            HAS_UNMASKED_LOOP=is_prefill and not options.sliding_window,
            MERGE_ROWS=merge_rows,
            MERGE_SPLITS=merge_splits if tiles.programs_per_sm else 0,
            STORES_KV=rope is not None,
            num_warps=tiles.num_warps,
            num_stages=tiles.num_stages,
            maxnreg=tiles.registers_per_thread,
        )
