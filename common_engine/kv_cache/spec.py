"""Kinds of KV cache, and how a model's layers are grouped by kind.

Each layer has a `KVCacheSpec`. Layers with equal specs form groups of one size, and a block holds `block_size`
positions of one group's layers. So all blocks are equally large and come from one pool, and a sequence has a block
table for each group. Most models have a single group.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from common_engine.config.model_config import ModelConfig
from common_engine.protocol.block_keys import group_key, group_key_mask
from common_engine.support.digests import digest_of
from common_engine.support.math import cdiv

_MAX_PADDING_FACTOR = 1.25


@dataclass(frozen=True)
class KVCacheSpec(ABC):
    """Says which of a sequence's blocks a layer still needs."""

    @property
    @abstractmethod
    def name(self) -> str:
        """Identifies the spec in block keys, so it is part of the stored format."""

    @abstractmethod
    def first_needed_block(self, num_computed_tokens: int, block_size: int) -> int:
        """Returns the index of the first block that any token after these can read."""


@dataclass(frozen=True)
class FullAttentionSpec(KVCacheSpec):
    @property
    def name(self) -> str:
        return "full"

    def first_needed_block(self, num_computed_tokens: int, block_size: int) -> int:
        return 0


@dataclass(frozen=True)
class SlidingWindowSpec(KVCacheSpec):
    sliding_window: int  # the number of positions that a token attends to, including its own

    @property
    def name(self) -> str:
        return f"window-{self.sliding_window}"

    def first_needed_block(self, num_computed_tokens: int, block_size: int) -> int:
        return max(num_computed_tokens + 1 - self.sliding_window, 0) // block_size


@dataclass(frozen=True)
class KVCacheGroup:
    spec: KVCacheSpec
    layers: tuple[int, ...] = ()  # in the order of their pages within a block


class BlockAddress(NamedTuple):
    """A block of a sequence, by its place in the sequence's block tables."""

    group_index: int
    block_index: int


@dataclass(frozen=True)
class KVCacheConfig:
    """The leading groups are the prefix groups, whose every block is looked up, transferred and stored.

    They are the full-attention groups, or else the first group, because some group must show how long a cached prefix
    is. The others are the window groups, of which only the blocks that the end of a prefix needs ever leave a node.
    """

    num_blocks: int
    block_size: int
    groups: tuple[KVCacheGroup, ...] = (KVCacheGroup(FullAttentionSpec()),)
    num_kv_heads: int = 1

    @functools.cached_property
    def num_prefix_groups(self) -> int:
        return max(sum(isinstance(group.spec, FullAttentionSpec) for group in self.groups), 1)

    @functools.cached_property
    def window_groups(self) -> range:
        return range(self.num_prefix_groups, len(self.groups))

    @functools.cached_property
    def distinct_window_specs(self) -> dict[int, KVCacheSpec]:
        """One window group's index for each spec. Groups with equal specs cache the same positions."""
        index_by_spec = {self.groups[index].spec: index for index in self.window_groups}
        return {index: spec for spec, index in index_by_spec.items()}

    @property
    def num_blocks_per_group(self) -> int:
        """The capacity as routers count it. A prompt needs one block in each group for every `block_size` tokens."""
        return self.num_blocks // len(self.groups)

    @property
    def num_layers_per_block(self) -> int:
        return num_layers_per_block(self.groups)

    @functools.cached_property
    def grouping(self) -> str:
        """Describes what each group's blocks hold. It is empty for a single group, whose blocks hold every layer."""
        if len(self.groups) == 1:
            return ""
        return ";".join(f"{group.spec.name}:{','.join(map(str, group.layers))}" for group in self.groups)

    @functools.cached_property
    def grouping_digest(self) -> str:
        """Two nodes can exchange blocks only if this is the same."""
        return digest_of(self.grouping) if self.grouping else ""

    def key_in_group(self, block_key: bytes, group_index: int) -> bytes:
        """Returns the key under which one group's part of a block is cached and stored."""
        if not self.grouping:
            return block_key
        return group_key(block_key, group_key_mask(self.grouping, group_index))

    def first_needed_block(self, group_index: int, num_computed_tokens: int) -> int:
        return self.groups[group_index].spec.first_needed_block(num_computed_tokens, self.block_size)

    def prefix_blocks(self, start: int, end: int) -> list[BlockAddress]:
        """Lists the prefix groups' blocks from index `start` to `end`, in the order in which they are transferred."""
        group_indices = range(self.num_prefix_groups)
        return [BlockAddress(group_index, index) for index in range(start, end) for group_index in group_indices]

    def window_blocks(self, start: int, end: int) -> list[BlockAddress]:
        """Lists the blocks from index `start` on that the window groups need for a prefix of `end` blocks.

        They are transferred after the prefix groups' blocks. The last comes first, so that a consumer which has the
        start of a window already can simply stop early.
        """
        addresses = [
            BlockAddress(group_index, index)
            for group_index in self.window_groups
            for index in range(max(start, self.first_needed_block(group_index, end * self.block_size)), end)
        ]
        return sorted(addresses, key=lambda address: -address.block_index)


def group_layers(specs: Sequence[KVCacheSpec]) -> tuple[KVCacheGroup, ...]:
    """Groups a model's layers, given each layer's spec. Groups with too few layers are padded."""
    layers_by_spec: dict[KVCacheSpec, list[int]] = {}
    for layer, spec in enumerate(specs):
        layers_by_spec.setdefault(spec, []).append(layer)
    num_full_layers = len(layers_by_spec.get(FullAttentionSpec(), layers_by_spec[specs[0]]))
    group_size = _group_size(num_full_layers, [len(layers) for layers in layers_by_spec.values()])
    groups = []
    for spec, layers in layers_by_spec.items():
        num_groups = cdiv(len(layers), group_size)
        # Dealing the layers out in rotation gives each pipeline stage a like part of every group.
        groups += [KVCacheGroup(spec, tuple(layers[first::num_groups])) for first in range(num_groups)]
    return tuple(sorted(groups, key=lambda group: not isinstance(group.spec, FullAttentionSpec)))


def longest_common_hit(
    specs: Mapping[int, KVCacheSpec], max_length: int, block_size: int, is_cached: Callable[[int, int], bool]
) -> int:
    """Returns the length in blocks of the longest prefix for which each group has all the blocks that it needs.

    `specs` is keyed by group index, and `is_cached` takes a group index and a block index.
    """
    length = max_length
    while True:
        previous_length = length
        for group_index, spec in specs.items():
            index = length - 1
            while index >= spec.first_needed_block(length * block_size, block_size):
                if not is_cached(group_index, index):
                    length = index
                index -= 1
        # One group's shorter hit moves the other groups' windows, so they are checked again until all agree.
        if length == previous_length:
            return length


def single_group(config: ModelConfig) -> tuple[KVCacheGroup]:
    """Puts all of a model's layers in one group, which keeps whatever any of them needs."""
    spec = SlidingWindowSpec(max(config.sliding_windows)) if all(config.sliding_windows) else FullAttentionSpec()
    return (KVCacheGroup(spec, tuple(range(config.num_layers))),)


def layer_specs(config: ModelConfig) -> list[KVCacheSpec]:
    return [SlidingWindowSpec(window) if window else FullAttentionSpec() for window in config.sliding_windows]


def model_groups(config: ModelConfig, pp_size: int) -> tuple[KVCacheGroup, ...]:
    """Returns a model's groups. It has several only if full-attention layers are mixed with others."""
    specs = layer_specs(config)
    groups = group_layers(specs)
    if FullAttentionSpec() in specs and _divides_among_stages(groups, config.num_layers, pp_size):
        return groups
    return single_group(config)


def num_layers_per_block(groups: Sequence[KVCacheGroup]) -> int:
    return max(len(group.layers) for group in groups)


def _group_size(num_full_layers: int, layer_counts: list[int]) -> int:
    """Returns the largest size that needs little padding, since every further group costs a block table.

    The full-attention groups are never padded, because they hold most of a long sequence's KV.
    """
    for size in range(num_full_layers, 1, -1):
        num_padded_layers = sum(cdiv(count, size) * size for count in layer_counts)
        if num_full_layers % size == 0 and num_padded_layers <= _MAX_PADDING_FACTOR * sum(layer_counts):
            return size
    return 1


def _divides_among_stages(groups: Sequence[KVCacheGroup], num_layers: int, pp_size: int) -> bool:
    """A pipeline stage holds the same range of pages in every block, whichever group the block belongs to."""
    group_size = num_layers_per_block(groups)
    if group_size % pp_size:
        return False
    return all(
        page_index * pp_size // group_size == layer * pp_size // num_layers
        for group in groups
        for page_index, layer in enumerate(group.layers)
    )
