"""DeepSeek-V4's attention, over a sliding window of single tokens and one compressed entry for each group of tokens.

A layer has three caches: the window, the entries, and a recurrent state that holds the entries still unfinished.
"""

import torch

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import Kernels, LatentAttention, PartialAttention, RMSNormParams
from common_engine.kv_cache.spec import FullAttentionSpec, RecurrentSpec, SlidingWindowSpec
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.linear import LinearBase
from common_engine.layers.rotary_embedding import RotaryEmbedding, deinterleave
from common_engine.layers.weights import LinearShard


def rope_first(heads: range, head_dim: int, rope_dim: int) -> list[int]:
    """Lists these heads' values in the order that the kernels rotate. The checkpoint rotates pairs at a head's end."""
    order = [*range(head_dim - rope_dim, head_dim), *range(head_dim - rope_dim)]
    return deinterleave([head * head_dim + index for head in heads for index in order], head_dim, rope_dim)


class CompressedAttention:
    """One vector is the key and the value of all the heads, so every tensor-parallel worker holds a copy of the caches.

    Its inputs and its output have each head's values in the order of `rope_first`.
    """

    _window: LatentAttention
    _entries: LatentAttention

    def __init__(
        self, ctx: ModelContext, layer_index: int, *, rotary_emb: RotaryEmbedding, sinks: torch.Tensor
    ) -> None:
        """`sinks` has a score for each of the model's heads, which joins its softmax."""
        assert ctx.config.compressed_attention
        heads = ctx.parallel.tp_slice(ctx.config.num_heads)
        self._kernels = ctx.kernels
        self._num_heads = heads.local_size
        self._sinks = sinks[None, heads.local].clone()
        self._head_dim = ctx.config.head_dim
        self._indexer = ctx.config.compressed_attention.indexer
        self._sliding_window = ctx.config.attention_of(layer_index).window
        self._rotary_emb = ctx.share_rotary_embedding(rotary_emb)
        self._layout = ctx.block_layout.compressed_layout(layer_index)
        self._window_region = ctx.block_layout.region_of(layer_index, SlidingWindowSpec(self._sliding_window))
        if self._layout.entries:
            self._entries_region = ctx.block_layout.region_of(layer_index, FullAttentionSpec())
        ctx.cache_layers.append(self)

    def bind_kv_cache(self, kernels: Kernels, kv_cache: torch.Tensor, max_model_len: int) -> None:
        window = kv_cache[:, self._window_region.byte_range]
        self._window = kernels.create_latent_attention(self._layout.window, self._num_heads, window, max_model_len)
        if layout := self._layout.entries:
            entries = kv_cache[:, self._entries_region.byte_range]
            self._entries = kernels.create_latent_attention(layout, self._num_heads, entries, max_model_len)

    def store_entries(self, entries: torch.Tensor, batch: ForwardBatch, *, is_index_key: bool = False) -> None:
        """Takes a `Compressor`'s output. It is rotated in place, to the first position of its group, and stored."""
        assert self._layout.entries
        metadata = batch.attn_metadata[self._entries_region.group_index]
        ratio = self._layout.entries.compress_ratio
        self._kernels.rotate(entries, entries.shape[1], metadata, self._rotary_emb.cos_sin_cache, position_step=ratio)
        self._entries.store(entries, 0, metadata, first_column=self._head_dim if is_index_key else 0)

    def select_entries(self, queries: torch.Tensor, weights: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Rotates the indexer's queries in place, and returns the indices of the entries that score highest."""
        metadata = batch.attn_metadata[self._entries_region.group_index]
        self._kernels.rotate(queries, self._indexer.head_dim, metadata, self._rotary_emb.cos_sin_cache)
        return self._entries.select_positions(queries, weights, 0, metadata, self._indexer.top_k)

    def __call__(
        self, q: torch.Tensor, kv: torch.Tensor, batch: ForwardBatch, selected: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns [num_tokens, num_heads * head_dim], over the window and the `selected` entries, or else all."""
        metadata = batch.attn_metadata[self._window_region.group_index]
        cos_sin_cache = self._rotary_emb.cos_sin_cache
        scale = self._head_dim**-0.5
        self._kernels.rotate(q, self._head_dim, metadata, cos_sin_cache)
        self._kernels.rotate(kv, self._head_dim, metadata, cos_sin_cache)
        self._window.store(kv, 0, metadata)
        result = PartialAttention(output=None, lse=self._sinks.expand(q.shape[0], -1))
        result = self._window.attend_and_merge(q, 0, metadata, scale, result, sliding_window=self._sliding_window)
        if self._layout.entries:
            entries_metadata = batch.attn_metadata[self._entries_region.group_index]
            result = self._entries.attend_and_merge(q, 0, entries_metadata, scale, result, positions=selected)
        assert result.output is not None
        # The values were rotated, being the keys. Rotating the output back leaves only their relative positions in it.
        self._kernels.rotate(result.output, self._head_dim, metadata, cos_sin_cache, inverse=True)
        return result.output


class Compressor:
    """Pools the hidden states of each group of tokens into one entry, for attention or for its indexer."""

    _states: torch.Tensor

    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int, *, is_index_key: bool = False) -> None:
        config = ctx.config
        attention = config.compressed_attention
        assert attention
        self._kernels = ctx.kernels
        self._head_dim = attention.indexer.head_dim if is_index_key else config.head_dim
        # The projections have one head's worth of outputs for each group that a token counts towards.
        order = rope_first(range(attention.groups_per_entry(layer_index)), self._head_dim, attention.rope_dim)
        outputs = dict.fromkeys((f"{prefix}.kv_proj", f"{prefix}.gate_proj"), ShardSlice(len(order), order))
        self._kv_gate_proj = LinearBase(ctx, LinearShard(outputs, ShardSlice.whole(config.hidden_size)))
        ratio = attention.compress_ratios[layer_index]
        self._position_bias = ctx.read_parameter(f"{prefix}.position_bias", ratio, len(order))[:, order].contiguous()
        norm_weight = ctx.read_parameter(f"{prefix}.kv_norm.weight", self._head_dim)[order[: self._head_dim]]
        self._norm = RMSNormParams(norm_weight, config.hf_config["rms_norm_eps"])
        layout = ctx.block_layout.compressed_layout(layer_index)
        self._region = ctx.block_layout.region_of(layer_index, RecurrentSpec())
        self._first_state_value = layout.num_state_values(config.head_dim) if is_index_key else 0
        self._num_state_values = layout.num_state_values(self._head_dim)
        ctx.cache_layers.append(self)

    def bind_kv_cache(self, kernels: Kernels, kv_cache: torch.Tensor, max_model_len: int) -> None:
        states = kv_cache[:, self._region.byte_range].view(torch.float32)
        self._states = states.narrow(1, self._first_state_value, self._num_state_values)

    def __call__(self, x: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """Returns [num_tokens, head_dim]. Only the row of a group's last token is a finished entry."""
        metadata = batch.attn_metadata[self._region.group_index]
        kv_gate = self._kv_gate_proj(x, batch)
        entries = self._kernels.compress(kv_gate, self._position_bias, self._head_dim, self._states, metadata)
        return self._kernels.normalize(entries, self._norm, out=entries)
