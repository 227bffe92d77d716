"""Allocates, caches and frees sequences' blocks in every KV cache group, so that the scheduler need know no groups."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from common_engine.kv_cache.block_pool import BlockPool, BlockWriter
from common_engine.kv_cache.spec import FullAttentionSpec, KVCacheConfig, longest_common_hit
from common_engine.support.math import cdiv

# This fills the start of a block table whose window lies further on. No kernel reads those entries.
_UNUSED_BLOCK_ID = 0


@dataclass(slots=True)
class KVCacheBlocks:
    """One sequence's blocks. Its tables are equally long, and are replaced when they grow, as steps still use them."""

    tables: tuple[list[int], ...]
    # For each group, the number of leading entries that lie behind its window. Those blocks are not the sequence's.
    num_skipped: list[int]
    # The prefix groups' blocks before this index come from the prefix cache, so they must not be written to.
    num_shared: int = 0
    state_slots: tuple[list[int], ...] = ()  # for each recurrent group, once the sequence has been admitted

    @property
    def length(self) -> int:
        return len(self.tables[0])

    def held_block_ids(self) -> list[int]:
        pairs = zip(self.tables, self.num_skipped, strict=True)
        block_ids = [block_id for table, num_skipped in pairs for block_id in table[num_skipped:]]
        return block_ids + [block_id for slots in self.state_slots for block_id in slots]


class KVCacheManager:
    """A method's `keys` are the block keys of a sequence's full blocks, from its start."""

    def __init__(self, config: KVCacheConfig) -> None:
        self.config = config
        self.block_pool = BlockPool(config.num_blocks)
        self.num_blocks_reused = 0
        self._block_size = config.block_size
        self._group_indices = range(len(config.groups))
        self._skipping_groups = [
            index for index, group in enumerate(config.groups) if not isinstance(group.spec, FullAttentionSpec)
        ]
        self._window_specs = {index: config.groups[index].spec for index in config.window_groups}
        self.has_windows = bool(self._skipping_groups)
        self._pinned: dict[int, list[int]] = {}

    def empty_blocks(self) -> KVCacheBlocks:
        return KVCacheBlocks(tuple([] for _ in self._group_indices), [0] * len(self._group_indices))

    def get_computed_blocks(self, keys: Sequence[bytes]) -> KVCacheBlocks:
        """Returns the longest prefix that every group can serve from the cache. It does not retain the blocks."""

        def is_cached(group_index: int, index: int) -> bool:
            return self.block_pool.is_cached(self.config.key_in_group(keys[index], group_index))

        tables = self._lookup_prefix_groups(keys)
        length = longest_common_hit(self._window_specs, len(tables[0]), self._block_size, is_cached)
        tables = [table[:length] for table in tables]
        num_skipped = [0] * len(tables)
        for group_index in self.config.window_groups:
            first = self.config.first_needed_block(group_index, length * self._block_size)
            window = self.block_pool.lookup(self._keys_in_group(keys[first:length], group_index))
            tables.append([_UNUSED_BLOCK_ID] * first + window)
            num_skipped.append(first)
        return KVCacheBlocks(tuple(tables), num_skipped, num_shared=length)

    def pending_writers(self, keys: Sequence[bytes], start: int, count: int) -> list[BlockWriter]:
        """Looks at the first `count` uncached blocks from index `start` on, and returns who is filling any of them."""
        start += len(self.block_pool.lookup(self._keys_in_group(keys[start:], 0)))
        writers = map(self.block_pool.writer_of, self._keys_in_group(keys[start : start + count], 0))
        return [writer for writer in writers if writer is not None]

    def num_blocks_to_allocate(self, blocks: KVCacheBlocks, num_tokens: int) -> int:
        """Returns how many new blocks it takes for `blocks` to hold this many tokens."""
        return (cdiv(num_tokens, self._block_size) - len(blocks.tables[0])) * len(blocks.tables)

    def has_free_blocks(self, count: int) -> bool:
        return self.block_pool.num_free >= count

    def can_admit(
        self, hit: KVCacheBlocks, num_tokens: int, *, num_peers: int, freed: Iterable[KVCacheBlocks] = ()
    ) -> bool:
        """Returns whether a sequence would fit if `freed` were freed, leaving its peers a block each to grow into."""
        # A recurrent group frees a checkpoint for each that it gains.
        num_growing_groups = len(self._group_indices) - self.config.num_recurrent_groups
        num_needed = self.num_blocks_to_allocate(hit, num_tokens) + num_peers * num_growing_groups
        num_needed += self.config.num_recurrent_groups * self.config.num_state_slots
        released = (block_id for blocks in freed for block_id in blocks.held_block_ids())
        return self.block_pool.num_free_after(hit.held_block_ids(), released) >= num_needed

    def admit(
        self, hit: KVCacheBlocks, num_tokens: int, keys: Sequence[bytes], writer: BlockWriter, *, fetch_length: int = 0
    ) -> KVCacheBlocks:
        """Retains a prefix hit, and allocates blocks for the rest of a sequence.

        The prefix groups may have more cached than the hit, for want of a window. If a fetch is to bring a prefix of
        `fetch_length` blocks, and so its window, the sequence shares those blocks too instead of getting copies.
        """
        shared_tables = self._lookup_prefix_groups(keys[hit.length : fetch_length])
        tables = list(hit.tables)
        for group_index, shared_table in enumerate(shared_tables):
            tables[group_index] = tables[group_index] + shared_table
        blocks = KVCacheBlocks(tuple(tables), hit.num_skipped.copy(), num_shared=len(tables[0]))
        reused_block_ids = blocks.held_block_ids()
        self.block_pool.retain(reused_block_ids)
        self.num_blocks_reused += len(reused_block_ids)
        self.allocate_slots(blocks, num_tokens)
        blocks.state_slots = tuple(
            self.block_pool.allocate(self.config.num_state_slots) for _ in range(self.config.num_recurrent_groups)
        )
        new_keys = self._keys_in_group(keys[blocks.num_shared :], 0)
        for block_id, key in zip(blocks.tables[0][blocks.num_shared :], new_keys, strict=False):
            self.block_pool.mark_pending(block_id, key, writer)
        return blocks

    def allocate_slots(self, blocks: KVCacheBlocks, num_tokens: int) -> None:
        """Grows the block tables to hold this many tokens. The caller has checked that there is room."""
        length = cdiv(num_tokens, self._block_size)
        blocks.tables = tuple(table + self.block_pool.allocate(length - len(table)) for table in blocks.tables)

    def cache_computed_blocks(self, blocks: KVCacheBlocks, keys: Sequence[bytes], start: int, end: int) -> None:
        """Adds the blocks from index `start` to `end` to the prefix cache, once a step has filled them."""
        for group_index, table in enumerate(blocks.tables):
            first_to_offload = 0
            if group_index in self.config.window_groups:
                # A repeat of this prompt computes its last block again, so it needs the window before that one.
                first_to_offload = self.config.first_needed_block(group_index, (len(keys) - 1) * self._block_size)
            for index in range(start, end):
                key = self.config.key_in_group(keys[index], group_index)
                self.block_pool.cache_block(table[index], key, "computed", should_offload=index >= first_to_offload)

    def cache_fetched_blocks(self, blocks: KVCacheBlocks, keys: Sequence[bytes], start: int, end: int) -> None:
        """Adds the blocks with which a transfer has extended a prefix from `start` to `end` blocks."""
        for group_index, index in self.config.prefix_blocks(start, end) + self.config.window_blocks(start, end):
            key = self.config.key_in_group(keys[index], group_index)
            self.block_pool.cache_block(blocks.tables[group_index][index], key, "fetched")

    def remove_skipped_blocks(
        self, blocks: KVCacheBlocks, keys: Sequence[bytes], num_computed_tokens: int, *, is_for_transfer: bool
    ) -> None:
        """Frees the blocks that have fallen behind a window. A sequence for transfer keeps all that will be sent."""
        for group_index in self._skipping_groups:
            is_prefix_group = group_index < self.config.num_prefix_groups
            if is_for_transfer and is_prefix_group:
                continue
            if is_for_transfer:
                num_computed_tokens -= num_computed_tokens % self._block_size
            start = blocks.num_skipped[group_index]
            end = self.config.first_needed_block(group_index, num_computed_tokens)
            if end <= start:
                continue
            self.block_pool.release(blocks.tables[group_index][start:end])
            blocks.num_skipped[group_index] = end
            if is_prefix_group:
                self.block_pool.evict_last(list(self._keys_in_group(keys[:end], group_index)))

    def free(self, blocks: KVCacheBlocks, keys: Sequence[bytes]) -> None:
        self.block_pool.release(blocks.held_block_ids())
        # A prefix group is looked up from its start, so the blocks that it skipped must be the last to be evicted.
        self.block_pool.touch(list(self._keys_in_group(keys[: blocks.num_skipped[0]], 0)))

    def blocks_to_transfer(
        self, blocks: KVCacheBlocks, keys: Sequence[bytes], length: int, *, with_windows: bool
    ) -> tuple[list[int], list[bytes]]:
        """Returns the ids and the keys of the blocks that another node needs for a prefix of `length` blocks."""
        addresses = self.config.prefix_blocks(0, length)
        if with_windows:
            addresses += self.config.window_blocks(0, length)
        block_ids = [blocks.tables[group_index][index] for group_index, index in addresses]
        return block_ids, [self.config.key_in_group(keys[index], group_index) for group_index, index in addresses]

    def pin(self, request_id: int, keys_in_groups: Sequence[bytes]) -> list[int]:
        """Retains the leading blocks that are cached, for another node to read. This needs no free blocks."""
        block_ids = self.block_pool.lookup(keys_in_groups)
        self.block_pool.retain(block_ids)
        self._pinned[request_id] = block_ids
        return block_ids

    def unpin(self, request_id: int) -> None:
        self.block_pool.release(self._pinned.pop(request_id, []))

    def _keys_in_group(self, keys: Sequence[bytes], group_index: int) -> Iterator[bytes]:
        if len(self._group_indices) == 1:
            return iter(keys)
        return (self.config.key_in_group(key, group_index) for key in keys)

    def _lookup_prefix_groups(self, keys: Sequence[bytes]) -> list[list[int]]:
        """Returns each prefix group's blocks, for the leading keys that all of them have cached."""
        group_indices = range(self.config.num_prefix_groups)
        tables = [self.block_pool.lookup(self._keys_in_group(keys, group_index)) for group_index in group_indices]
        length = min(map(len, tables))
        return [table[:length] for table in tables]
