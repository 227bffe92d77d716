"""Where each of a model's layers keeps its cache in the blocks of the one pool.

A block is [slice][page], with pages of one size. Tensor parallelism divides the slices, and pipeline parallelism the
pages. In most models a slice is a KV head, and a page is that head in one layer. If the layers differ in shape, a slice
is an equal share of every layer's heads, and a layer takes as many pages as its share needs.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from common_engine.config.model_config import AttentionConfig, ModelConfig
from common_engine.kv_cache.page_layout import CompressedLayout, LatentLayout, PageLayout, StateLayout, state_bytes
from common_engine.kv_cache.shard import KVShard
from common_engine.kv_cache.spec import (
    ChunkedLocalAttentionSpec,
    FullAttentionSpec,
    KVCacheGroup,
    KVCacheSpec,
    RecurrentSpec,
    SlidingWindowSpec,
    group_layers,
)
from common_engine.support.math import cdiv

# Without attention, the block size is raised until a layer's checkpoints take at most this many bytes a token.
_CHECKPOINT_BYTES_PER_TOKEN = 4096


class LayerPlace(NamedTuple):
    group_index: int
    index_in_shard: int  # among the layers of its group that are in its pipeline stage


class CacheRegion(NamedTuple):
    """Where a layer has one of its caches, in a model whose blocks have a single slice."""

    group_index: int
    byte_range: slice  # of a worker's shard of a block


class BlockLayout:
    def __init__(
        self,
        config: ModelConfig,
        block_size: int,
        *,
        tp_size: int = 1,
        stages: Sequence[range] = (),
        is_single_group: bool = False,
    ) -> None:
        """`stages` has the layers of each pipeline stage. With `is_single_group`, no layer frees its older blocks."""
        self._config = config
        self._stages = list(stages) or [range(config.num_layers)]
        self._attention = {
            index: layer for index, layer in enumerate(config.attention) if layer and layer.kv_source is None
        }
        self._num_natural_slices = self._count_natural_slices()
        # Neighbouring workers can hold copies of a slice only if it is one KV head in every layer.
        can_copy_slices = self.is_uniform or config.compressed_attention
        self.num_slices = self._num_natural_slices if can_copy_slices else max(self._num_natural_slices, tp_size)
        self.block_size = self._fit_block_size(block_size)
        self._cache_bytes: dict[KVCacheSpec, dict[int, int]] = {}  # in one slice, by the spec and then by the layer
        for index in range(config.num_layers):
            for spec, size in self._caches_of(index).items():
                self._cache_bytes.setdefault(FullAttentionSpec() if is_single_group else spec, {})[index] = size
        self.page_bytes = math.gcd(*(size for sizes in self._cache_bytes.values() for size in sizes.values()))
        self._pages = {
            spec: {index: size // self.page_bytes for index, size in sizes.items()}
            for spec, sizes in self._cache_bytes.items()
        }
        self.groups = group_layers(self._pages)
        stage_sizes = [self._count_stage_pages(stage) for stage in self._stages]
        self._stage_starts = [0, *itertools.accumulate(stage_sizes)]

    @property
    def is_uniform(self) -> bool:
        """Whether all the layers with a cache keep keys and values of one shape."""
        shapes = {(layer.num_kv_heads, layer.head_dim) for layer in self._attention.values()}
        return len(shapes) == 1 and not (self._config.recurrent or self._config.compressed_attention)

    @property
    def whole_block(self) -> KVShard:
        return KVShard(0, self.num_slices, 0, self._stage_starts[-1])

    @property
    def block_bytes(self) -> int:
        return self.whole_block.num_pages * self.page_bytes

    @property
    def bytes_per_token(self) -> int:
        """What a token adds to the cache of a sequence that is still within every window, without padding."""
        kinds = (sizes for spec, sizes in self._cache_bytes.items() if not isinstance(spec, RecurrentSpec))
        return self.num_slices * sum(sum(sizes.values()) for sizes in kinds) // self.block_size

    @property
    def parallel_variant(self) -> str:
        """This is empty if the blocks are those of a node with no parallelism, so that the two can exchange them."""
        pages = [self.first_pages(group) for group in self.groups]
        all_layers = range(self._config.num_layers)
        unpadded_pages = [self._page_offsets(group, all_layers)[:-1] for group in self.groups]
        is_unpadded = self._stage_starts[-1] == self._count_stage_pages(all_layers)
        if self.num_slices == self._num_natural_slices and pages == unpadded_pages and is_unpadded:
            return ""
        return f";slices:{self.num_slices};stages:{self._stage_starts};pages:{pages}"

    def shard(self, slices: range, pp_rank: int) -> KVShard:
        first_page = self._stage_starts[pp_rank]
        return KVShard(slices.start, len(slices), first_page, self._stage_starts[pp_rank + 1] - first_page)

    def place_of(self, layer_index: int) -> LayerPlace:
        group_index = next(index for index, group in enumerate(self.groups) if layer_index in group.layers)
        stage = next(stage for stage in self._stages if layer_index in stage)
        layers = [layer for layer in self.groups[group_index].layers if layer in stage]
        return LayerPlace(group_index, layers.index(layer_index))

    def region_of(self, layer_index: int, spec: KVCacheSpec) -> CacheRegion:
        """This is `place_of` for a layer that has several caches, beside layers whose caches have other sizes."""
        group = next(group for group in self.groups if group.spec == spec and layer_index in group.layers)
        stage = next(stage for stage in self._stages if layer_index in stage)
        start = self._page_offsets(group, range(stage.start, layer_index))[-1] * self.page_bytes
        return CacheRegion(self.groups.index(group), slice(start, start + self._cache_bytes[spec][layer_index]))

    def first_pages(self, group: KVCacheGroup) -> list[int]:
        """Returns the page of a slice at which each of the group's layers starts."""
        pages = []
        for stage, start in zip(self._stages, self._stage_starts, strict=False):
            pages += [start + offset for offset in self._page_offsets(group, stage)[:-1]]
        return pages

    def page_layout(self, layer: AttentionConfig, shard: KVShard) -> PageLayout:
        heads_per_slice = self._heads_per_slice(layer)
        slice_bytes = shard.pages_per_slice * self.page_bytes
        return PageLayout(
            dtype=self._config.kv_cache_dtype,
            num_layers=slice_bytes // self._layer_bytes(layer, self.block_size),
            num_kv_heads=shard.num_slices * heads_per_slice,
            head_dim=layer.head_dim,
            block_size=self.block_size,
            heads_per_slice=heads_per_slice,
            padded_slice_bytes=slice_bytes,
        )

    def latent_layout(self, shard: KVShard) -> LatentLayout:
        return self._latent_layout(shard.pages_per_slice, self.block_size)

    def compressed_layout(self, layer_index: int) -> CompressedLayout:
        attention = self._config.compressed_attention
        assert attention
        window = LatentLayout(self._config.kv_cache_dtype, 1, self._config.head_dim, 0, 0, self.block_size)
        entries = None
        if ratio := attention.compress_ratios[layer_index]:
            entries = dataclasses.replace(window, index_dim=attention.index_dim(layer_index), compress_ratio=ratio)
        return CompressedLayout(window, entries, attention.groups_per_entry(layer_index))

    def state_layout(self, shard: KVShard) -> StateLayout:
        recurrent = self._config.recurrent
        assert recurrent
        return StateLayout(
            num_heads=recurrent.num_heads // self.num_slices,
            num_groups=recurrent.num_groups // self.num_slices,
            state_size=recurrent.state_size,
            head_dim=recurrent.head_dim,
            num_channels=recurrent.num_conv_channels // self.num_slices,
            conv_kernel_size=recurrent.conv_kernel_size,
            num_slices=shard.num_slices,
            num_layers=shard.pages_per_slice,
            page_bytes=self.page_bytes,
        )

    def _count_natural_slices(self) -> int:
        head_counts = [layer.num_kv_heads for layer in self._attention.values()]
        if self._config.recurrent:
            head_counts.append(self._config.recurrent.num_groups)
        return math.gcd(*head_counts)

    def _fit_block_size(self, block_size: int) -> int:
        """Returns the least multiple of the block size that suits the model's states or its compressed entries."""
        if compressed := self._config.compressed_attention:
            return math.lcm(block_size, *filter(None, compressed.compress_ratios))
        if self._config.recurrent is None:
            return block_size
        num_state_bytes = state_bytes(self._config.recurrent)
        if not self._attention:
            return block_size * cdiv(num_state_bytes, block_size * _CHECKPOINT_BYTES_PER_TOKEN)
        return block_size * cdiv(num_state_bytes // self.num_slices, self._attention_page_bytes(block_size))

    def _attention_page_bytes(self, block_size: int) -> int:
        return math.gcd(*(self._layer_bytes(layer, block_size) for layer in self._attention.values()))

    def _heads_per_slice(self, layer: AttentionConfig) -> int:
        return max(layer.num_kv_heads // self.num_slices, 1)

    def _layer_bytes(self, layer: AttentionConfig, num_tokens: int) -> int:
        """Returns what this many tokens of an attention layer take in one slice."""
        if self._config.mla:
            return self._latent_layout(1, num_tokens).page_bytes
        num_heads = self._heads_per_slice(layer)
        return PageLayout(self._config.kv_cache_dtype, 1, num_heads, layer.head_dim, num_tokens).block_bytes

    def _latent_layout(self, num_layers: int, block_size: int) -> LatentLayout:
        mla = self._config.mla
        assert mla
        index_dim = mla.indexer.head_dim if mla.indexer else 0
        dtype = self._config.kv_cache_dtype
        return LatentLayout(dtype, num_layers, mla.kv_lora_rank, mla.qk_rope_head_dim, index_dim, block_size)

    def _caches_of(self, layer_index: int) -> dict[KVCacheSpec, int]:
        """Returns the kinds of cache that a layer has, with the bytes that each takes in one slice of a block."""
        recurrent = self._config.recurrent
        if recurrent and layer_index in recurrent.layers:
            # Beside attention layers, a state is padded to one of their pages.
            size = self._attention_page_bytes(self.block_size) or state_bytes(recurrent) // self.num_slices
            return {RecurrentSpec(): size}
        layer = self._attention.get(layer_index)
        if layer is None:
            return {}
        if not self._config.compressed_attention:
            return {_attention_spec(layer): self._layer_bytes(layer, self.block_size)}
        layout = self.compressed_layout(layer_index)
        caches = {_attention_spec(layer): layout.window.block_bytes}
        if layout.entries:
            caches[FullAttentionSpec()] = layout.entries.block_bytes
            caches[RecurrentSpec()] = layout.state_bytes
        return caches

    def _page_offsets(self, group: KVCacheGroup, layers: range) -> list[int]:
        """Returns where each of the group's layers among these starts, from the first on, and where the last ends."""
        sizes = (self._pages[group.spec][layer] for layer in group.layers if layer in layers)
        return list(itertools.accumulate(sizes, initial=0))

    def _count_stage_pages(self, stage: range) -> int:
        """A stage holds the same pages of every block, so it needs as many as its largest part of any group."""
        return max(*(self._page_offsets(group, stage)[-1] for group in self.groups), 1)


def _attention_spec(layer: AttentionConfig) -> KVCacheSpec:
    if not layer.window:
        return FullAttentionSpec()
    return ChunkedLocalAttentionSpec(layer.window) if layer.is_chunked else SlidingWindowSpec(layer.window)
