"""Where each of a model's layers keeps its cache in the blocks of the one pool.

A block is [slice][page], with pages of one size. Tensor parallelism divides the slices, and pipeline parallelism the
pages. In most models a slice is a KV head, and a page is that head in one layer. If the layers differ in shape, a slice
is an equal share of every layer's heads, and a layer takes as many pages as its share needs.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from common_engine.config.model_config import AttentionConfig, ModelConfig
from common_engine.kv_cache.page_layout import LatentLayout, PageLayout, StateLayout, state_bytes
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


class LayerPlace(NamedTuple):
    group_index: int
    index_in_shard: int  # among the layers of its group that are in its pipeline stage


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
        self.num_slices = self._num_natural_slices if self.is_uniform else max(self._num_natural_slices, tp_size)
        self.block_size = self._fit_state(block_size)
        self.page_bytes = math.gcd(*(self._layer_bytes(layer, self.block_size) for layer in self._attention.values()))
        specs = [self._spec_of(index) for index in range(config.num_layers)]
        if is_single_group:
            specs = [FullAttentionSpec()] * config.num_layers
        self._pages_per_layer = {spec: self._count_pages(index) for index, spec in enumerate(specs) if spec}
        self.groups = group_layers(specs, self._pages_per_layer)
        stage_sizes = [self._count_stage_pages(stage) for stage in self._stages]
        self._stage_starts = [0, *itertools.accumulate(stage_sizes)]

    @property
    def is_uniform(self) -> bool:
        """Whether all the layers with a cache keep keys and values of one shape."""
        shapes = {(layer.num_kv_heads, layer.head_dim) for layer in self._attention.values()}
        return len(shapes) == 1 and not self._config.recurrent

    @property
    def whole_block(self) -> KVShard:
        return KVShard(0, self.num_slices, 0, self._stage_starts[-1])

    @property
    def block_bytes(self) -> int:
        return self.whole_block.num_pages * self.page_bytes

    @property
    def bytes_per_token(self) -> int:
        """What a token adds to the cache of a sequence that is still within every window, without padding."""
        return self.num_slices * sum(self._layer_bytes(layer, 1) for layer in self._attention.values())

    @property
    def parallel_variant(self) -> str:
        """This is empty if the blocks are those of a node with no parallelism, so that the two can exchange them."""
        pages = [self.first_pages(group) for group in self.groups]
        unpadded_pages = [
            [index * self._pages_per_layer[group.spec] for index in range(len(group.layers))] for group in self.groups
        ]
        is_unpadded = self._stage_starts[-1] == self._count_stage_pages(range(self._config.num_layers))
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

    def first_pages(self, group: KVCacheGroup) -> list[int]:
        """Returns the page of a slice at which each of the group's layers starts."""
        pages = []
        for stage, start in zip(self._stages, self._stage_starts, strict=False):
            num_layers = sum(layer in stage for layer in group.layers)
            pages += [start + index * self._pages_per_layer[group.spec] for index in range(num_layers)]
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

    def state_layout(self, shard: KVShard) -> StateLayout:
        recurrent = self._config.recurrent
        assert recurrent
        return StateLayout(
            num_heads=recurrent.num_heads // self.num_slices,
            num_groups=recurrent.num_groups // self.num_slices,
            state_size=recurrent.state_size,
            head_dim=recurrent.head_dim,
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

    def _fit_state(self, block_size: int) -> int:
        """Returns the least multiple of the block size at which a page of keys and values is as large as a state."""
        if self._config.recurrent is None:
            return block_size
        page_bytes = math.gcd(*(self._layer_bytes(layer, block_size) for layer in self._attention.values()))
        return block_size * cdiv(state_bytes(self._config.recurrent) // self.num_slices, page_bytes)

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

    def _spec_of(self, layer_index: int) -> KVCacheSpec | None:
        recurrent = self._config.recurrent
        if recurrent and layer_index in recurrent.layers:
            return RecurrentSpec()
        layer = self._attention.get(layer_index)
        if layer is None:
            return None
        if not layer.window:
            return FullAttentionSpec()
        return ChunkedLocalAttentionSpec(layer.window) if layer.is_chunked else SlidingWindowSpec(layer.window)

    def _count_pages(self, layer_index: int) -> int:
        layer = self._attention.get(layer_index)
        return self._layer_bytes(layer, self.block_size) // self.page_bytes if layer else 1

    def _count_stage_pages(self, stage: range) -> int:
        """A stage holds the same pages of every block, so it needs as many as its largest part of any group."""
        sizes = [
            sum(layer in stage for layer in group.layers) * self._pages_per_layer[group.spec] for group in self.groups
        ]
        return max(*sizes, 1)
