"""Paged attention in plain torch, over keys and values or over latent vectors."""

import torch
from torch.nn import functional

from common_engine.config import STRIP
from common_engine.kernels.interface import (
    AttentionMetadata,
    AttentionOptions,
    PagedAttention,
    PartialAttention,
    RopeParams,
)
from common_engine.kernels.reference.elementwise import each_span, rotate_heads
from common_engine.kv_cache.page_layout import LatentLayout, PageLayout

_FLOAT8_MAX = 448


class ReferenceAttention(PagedAttention):
    """It reads and writes the page layout of the C++ kernels, so the two backends can exchange blocks."""

    def __init__(self, layout: PageLayout, num_heads: int, kv_cache: torch.Tensor) -> None:
        self._layout = layout
        self._num_heads = num_heads
        dim = layout.padded_head_dim
        pack = layout.pack
        slices = _typed(kv_cache, layout.dtype).view(len(kv_cache), -1, layout.slice_stride)
        shape = torch.Size((layout.num_layers, layout.heads_per_slice, 2, layout.block_size // STRIP, STRIP * dim))
        pages = slices[:, :, : shape.numel()].unflatten(2, shape)
        keys = pages[:, :, :, :, 0].unflatten(-1, (dim // pack, STRIP, pack))
        values = pages[:, :, :, :, 1].unflatten(-1, (STRIP // pack, dim, pack))
        # The keys are [layer, block, strip, slot, slice, KV head, dim / pack, pack].
        self._keys = keys.permute(2, 0, 4, 6, 1, 3, 5, 7)
        # The values are [layer, block, strip, slot / pack, pack, slice, KV head, dim].
        self._values = values.permute(2, 0, 4, 5, 7, 1, 3, 6)

    def rotate_and_store(self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata, rope: RopeParams) -> None:
        layout = self._layout
        pack = layout.pack
        cos_sin_cache, qk_norm, query_scale, position_scales, kv_factors, mrope = rope
        for rows, positions, block_table in each_span(metadata):
            heads = qkv[rows].unflatten(1, (-1, layout.head_dim))
            qk = heads[:, : -layout.num_kv_heads]
            queries, keys = qk.split((self._num_heads, layout.num_kv_heads), dim=1)
            if qk_norm:
                for x, weight in zip((queries, keys), qk_norm.weight, strict=True):
                    x.copy_(functional.rms_norm(x, weight.shape, weight, qk_norm.eps))
            if mrope:
                positions_by_column = mrope.positions[rows][:, mrope.axes.repeat(2)]
                rotate_heads(qk, cos_sin_cache.gather(0, positions_by_column.long()))
            else:
                rotate_heads(qk, cos_sin_cache[positions])
            queries *= query_scale
            if position_scales is not None:
                queries *= position_scales[positions, None, None]
            padded = functional.pad(heads[:, self._num_heads :], (0, layout.padded_head_dim - layout.head_dim))
            padded *= torch.tensor(kv_factors).repeat_interleave(layout.num_kv_heads)[:, None]
            slices = _narrowed(padded, self._keys.dtype).unflatten(1, (-1, layout.heads_per_slice))
            keys, values = slices.chunk(2, dim=1)
            block, strip, slot = self._locate(block_table, positions)
            self._keys[layer][block, strip, slot] = keys.unflatten(-1, (-1, pack))
            self._values[layer][block, strip, slot // pack, slot % pack] = values

    def attend(
        self, qkv: torch.Tensor, layer: int, metadata: AttentionMetadata, options: AttentionOptions
    ) -> torch.Tensor:
        head_dim = self._layout.head_dim
        pack = self._layout.pack
        sliding_window, is_chunked, logits_soft_cap, sinks, context_lens, relative_bias = options
        out = qkv.new_empty(len(qkv), self._num_heads * head_dim)
        for rows, query_positions, block_table in each_span(metadata):
            context_ends = query_positions + 1 if context_lens is None else context_lens[rows]
            seq_len = int(context_ends[-1])
            window = sliding_window or int(query_positions[-1]) + 1
            window_starts = query_positions // window * window if is_chunked else query_positions + 1 - window
            positions = torch.arange(max(int(window_starts[0]), 0), seq_len, device=qkv.device)
            block, strip, slot = self._locate(block_table, positions)
            queries = qkv[rows].unflatten(1, (-1, head_dim))[:, : self._num_heads]
            keys = self._keys[layer][block, strip, slot].flatten(-2).flatten(1, 2)
            values = self._values[layer][block, strip, slot // pack, slot % pack].flatten(1, 2)
            q, k, v = (x[..., :head_dim].transpose(0, 1).float() for x in (queries, keys, values))
            # The scores are [num_kv_heads, queries_per_kv, query_len, num_positions].
            scores = q.unflatten(0, (len(k), -1)) @ k[:, None].mT / head_dim**0.5
            if logits_soft_cap:
                scores = logits_soft_cap * (scores / logits_soft_cap).tanh()
            if relative_bias is not None:
                distances = (positions - query_positions[:, None]).clamp(-options.max_distance, options.max_distance)
                scores += relative_bias[:, options.max_distance + distances].view_as(scores)
            is_masked = (positions >= context_ends[:, None]) | (positions < window_starts[:, None])
            scores.masked_fill_(is_masked, -torch.inf)
            if sinks is not None:
                scores = torch.cat((scores, sinks.view(len(k), -1, 1, 1).expand(*scores.shape[:-1], 1)), dim=-1)
            output = scores.softmax(dim=-1)[..., : len(positions)] @ v[:, None]
            out[rows] = output.permute(2, 0, 1, 3).flatten(1)
        return out

    def _locate(self, block_table: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns each position's block id, its strip within the block, and its slot within the strip."""
        block_size = self._layout.block_size
        return block_table[positions // block_size], positions % block_size // STRIP, positions % STRIP


class ReferenceLatentAttention:
    def __init__(self, layout: LatentLayout, num_heads: int, kv_cache: torch.Tensor) -> None:
        self._layout = layout
        self._num_heads = num_heads
        self._rows = _typed(kv_cache, layout.dtype).unflatten(1, (layout.num_layers, -1, layout.width))

    def store(self, entries: torch.Tensor, layer: int, metadata: AttentionMetadata, first_column: int = 0) -> None:
        ratio = self._layout.compress_ratio
        columns = self._rows[:, layer, :, first_column : first_column + entries.shape[1]]
        for rows, positions, block_table in each_span(metadata):
            ends_group = (positions + 1) % ratio == 0
            stored = _narrowed(entries[rows][ends_group], columns.dtype)
            columns[self._locate(block_table, positions[ends_group] // ratio)] = stored

    def select_positions(
        self, queries: torch.Tensor, weights: torch.Tensor, layer: int, metadata: AttentionMetadata, top_k: int
    ) -> torch.Tensor:
        layout = self._layout
        selected = torch.zeros(len(queries), top_k, dtype=torch.int32)
        for rows, query_positions, block_table in each_span(metadata):
            positions, is_visible = self._context(query_positions)
            keys = self._read(layer, block_table, positions)[:, layout.latent_dim + layout.rope_dim :]
            head_scores = (queries[rows].unflatten(1, (weights.shape[1], -1)) @ keys.T).relu()
            scores = (head_scores * weights[rows, :, None]).sum(dim=1).masked_fill(~is_visible, -torch.inf)
            best = scores.argsort(descending=True, stable=True)[:, :top_k]
            selected[rows, : best.shape[1]] = best.sort().values.int()
        return selected

    def attend(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        scale: float,
        positions: torch.Tensor | None = None,
    ) -> torch.Tensor:
        q = torch.cat([part.unflatten(1, (self._num_heads, -1)) for part in (q_latent, q_rope)], dim=2)
        nothing = PartialAttention(None, q.new_full(q.shape[:2], -torch.inf))
        output = self.attend_and_merge(q.flatten(1), layer, metadata, scale, nothing, positions=positions).output
        assert output is not None
        return output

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
        latent_dim = self._layout.latent_dim
        queries = q.unflatten(1, (self._num_heads, -1))
        out = q.new_empty(len(q), self._num_heads, latent_dim)
        lse = q.new_empty(len(q), self._num_heads)
        for rows, query_positions, block_table in each_span(metadata):
            context, is_visible = self._context(query_positions, sliding_window)
            keys = self._read(layer, block_table, context)[:, : queries.shape[2]]
            if positions is not None and len(context):
                is_visible &= torch.zeros_like(is_visible).scatter_(1, positions[rows].long(), True)
            scores = (queries[rows] @ keys.T * scale).masked_fill(~is_visible[:, None], -torch.inf)
            lse[rows] = scores.logsumexp(dim=2).logaddexp(earlier.lse[rows])
            out[rows] = (scores - lse[rows, :, None]).exp() @ keys[:, :latent_dim]
        if earlier.output is not None:
            out += (earlier.lse - lse).exp()[..., None] * earlier.output.view_as(out)
        return PartialAttention(out.flatten(1), lse)

    def _context(self, query_positions: torch.Tensor, sliding_window: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the cache's positions that any of these tokens sees, and a mask of those that each sees."""
        ends = (query_positions + 1) // self._layout.compress_ratio
        starts = (ends - sliding_window).clamp(min=0) if sliding_window else torch.zeros_like(ends)
        positions = torch.arange(int(starts[0]), int(ends[-1]))
        return positions, (positions >= starts[:, None]) & (positions < ends[:, None])

    def _locate(self, block_table: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns each position's block id, and its row within the block."""
        positions_per_block = self._layout.positions_per_block
        return block_table[positions // positions_per_block], positions % positions_per_block

    def _read(self, layer: int, block_table: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        blocks, rows = self._locate(block_table, positions)
        stored: torch.Tensor = self._rows[blocks, layer, rows]
        return stored.float()


def _typed(kv_cache: torch.Tensor, dtype: str) -> torch.Tensor:
    return kv_cache.view(torch.float8_e4m3fn if dtype == "float8" else getattr(torch, dtype))


def _narrowed(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.float8_e4m3fn:
        values = values.clamp(-_FLOAT8_MAX, _FLOAT8_MAX)
    return values.to(dtype)
