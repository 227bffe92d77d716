"""Kinds of KV cache, and how a model's layers are grouped by kind.

Each layer has a `KVCacheSpec`, or several. Layers with equal specs form groups of one size, and a block holds
`block_size` positions of one group's layers. So all blocks are equally large and come from one pool, and a sequence has
a block table for each group. Most models have a single group.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from common_engine.protocol.block_keys import group_key, group_key_mask
from common_engine.support.digests import digest_of
from common_engine.support.math import cdiv

_MAX_PADDING_FACTOR = 1.3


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
class ChunkedLocalAttentionSpec(KVCacheSpec):
    attention_chunk_size: int  # A token attends only to the positions since the last multiple of this.

    @property
    def name(self) -> str:
        return f"chunk-{self.attention_chunk_size}"

    def first_needed_block(self, num_computed_tokens: int, block_size: int) -> int:
        return (num_computed_tokens - num_computed_tokens % self.attention_chunk_size) // block_size


@dataclass(frozen=True)
class RecurrentSpec(KVCacheSpec):
    """A block holds a checkpoint of the state after its last token. `StateSlots` hold the states in between."""

    @property
    def name(self) -> str:
        return "recurrent"

    def first_needed_block(self, num_computed_tokens: int, block_size: int) -> int:
        # The latest checkpoint is kept even after its next token, so that a preempted sequence can go on from there.
        return max(num_computed_tokens // block_size - 1, 0)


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
    Recurrent groups are the last of those, and their window is one checkpoint.
    """

    num_blocks: int
    block_size: int
    groups: tuple[KVCacheGroup, ...] = (KVCacheGroup(FullAttentionSpec()),)
    num_state_slots: int = 0  # the blocks that a running sequence holds in each recurrent group, beside its table
    # This describes any padding or replication that the node's parallel sizes force on its blocks.
    parallel_variant: str = ""

    @functools.cached_property
    def num_prefix_groups(self) -> int:
        return max(sum(isinstance(group.spec, FullAttentionSpec) for group in self.groups), 1)

    @functools.cached_property
    def window_groups(self) -> range:
        return range(self.num_prefix_groups, len(self.groups))

    @functools.cached_property
    def num_recurrent_groups(self) -> int:
        return count_recurrent_groups(self.groups)

    @property
    def state_blocks_per_sequence(self) -> int:
        """What a sequence's recurrent state takes beside its tokens, counted as `num_blocks_per_group` is."""
        # Beside its slots, it holds the latest checkpoint and the block for the next.
        return cdiv(self.num_recurrent_groups * (self.num_state_slots + 2), len(self.groups))

    @functools.cached_property
    def distinct_window_specs(self) -> dict[int, KVCacheSpec]:
        """One window group's index for each spec. Groups with equal specs cache the same positions."""
        index_by_spec = {self.groups[index].spec: index for index in self.window_groups}
        return {index: spec for spec, index in index_by_spec.items()}

    @property
    def num_blocks_per_group(self) -> int:
        """The capacity as routers count it. A prompt needs one block in each group for every `block_size` tokens."""
        return self.num_blocks // len(self.groups)

    @functools.cached_property
    def grouping(self) -> str:
        """Describes what each group's blocks hold. It is empty for a single group, whose blocks hold every layer."""
        if len(self.groups) == 1:
            return ""
        descriptions = [f"{group.spec.name}:{','.join(map(str, group.layers))}" for group in self.groups]
        return ";".join(descriptions) + self.parallel_variant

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


def group_layers(pages_by_spec: Mapping[KVCacheSpec, Mapping[int, int]]) -> tuple[KVCacheGroup, ...]:
    """Groups a model's layers, given the layers of each spec and the pages that each takes. Short groups are padded."""
    specs = sorted(pages_by_spec, key=_group_order)
    group_pages = _pages_per_group([list(pages_by_spec[spec].values()) for spec in specs])
    groups = []
    for spec in specs:
        layers = list(pages_by_spec[spec])
        num_groups = _count_groups(list(pages_by_spec[spec].values()), group_pages)
        # Dealing the layers out in rotation gives each pipeline stage a like part of every group.
        groups += [KVCacheGroup(spec, tuple(layers[first::num_groups])) for first in range(num_groups)]
    return tuple(groups)


def count_recurrent_groups(groups: Sequence[KVCacheGroup]) -> int:
    return sum(isinstance(group.spec, RecurrentSpec) for group in groups)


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


def _group_order(spec: KVCacheSpec) -> tuple[bool, bool]:
    return isinstance(spec, RecurrentSpec), not isinstance(spec, FullAttentionSpec)


def _largest_group(layer_pages: list[int], num_groups: int) -> int:
    """Returns the pages of the largest group, if layers of these sizes are dealt out in rotation."""
    return max(sum(layer_pages[first::num_groups]) for first in range(num_groups))


def _count_groups(layer_pages: list[int], group_pages: int) -> int:
    return next(count for count in itertools.count(1) if _largest_group(layer_pages, count) <= group_pages)


def _pages_per_group(kinds: list[list[int]]) -> int:
    """Returns the largest size that needs little padding, since every further group costs a block table.

    `kinds` has the pages of each layer of each kind. The first kind is not padded if that can be helped, because it
    holds most of a long sequence's KV.
    """
    prefix_kind = kinds[0]
    largest_layer = max(map(max, kinds))
    num_pages = sum(map(sum, kinds))
    for num_prefix_groups in range(1, len(prefix_kind) + 1):
        size = _largest_group(prefix_kind, num_prefix_groups)
        if len(prefix_kind) % num_prefix_groups or size < largest_layer:
            continue
        if size * sum(_count_groups(kind, size) for kind in kinds) <= _MAX_PADDING_FACTOR * num_pages:
            return size
    return largest_layer
