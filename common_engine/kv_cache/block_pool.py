"""Reference counts, prefix caching and eviction for the blocks of the KV cache."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

BlockOrigin = Literal["computed", "fetched"]


class KVCacheEvent(NamedTuple):
    """A change to the prefix cache, which swap, the store and the routers' indexes follow."""

    kind: BlockOrigin | Literal["released", "evicted"]
    key: bytes
    block_id: int
    should_offload: bool = True  # whether the block is worth a place in swap and in the store


class BlockWriter(NamedTuple):
    """The request that is computing or fetching a block."""

    request_id: int
    priority: int


class BlockPool:
    """A block is either empty, held by one or more references, or cached and evictable.

    Its key is pending while the block is being filled, and enters the prefix cache once the block may be read.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.num_quarantined = 0
        self._ref_counts = [0] * num_blocks
        # This is a stack, so that memory which was touched before is used before new memory.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # in order of eviction
        self._keys: dict[int, bytes] = {}
        self._cached: dict[bytes, int] = {}
        self._pending: dict[bytes, tuple[int, BlockWriter]] = {}
        self._not_for_offload: set[int] = set()
        self._events: list[KVCacheEvent] = []

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def num_held(self) -> int:
        return self.num_blocks - self.num_free - self.num_quarantined

    @property
    def num_evictable(self) -> int:
        return len(self._evictable)

    def is_cached(self, key: bytes) -> bool:
        return key in self._cached

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the blocks of the leading keys that are cached."""
        block_ids = []
        for key in keys:
            block_id = self._cached.get(key)
            if block_id is None:
                break
            block_ids.append(block_id)
        return block_ids

    def writer_of(self, key: bytes) -> BlockWriter | None:
        """Returns who is filling the block with this key, if the key is pending."""
        return self._pending[key][1] if key in self._pending else None

    def num_free_after(self, retained: Sequence[int], released: Iterable[int] = ()) -> int:
        """Returns how many blocks would be free if some were retained and others released."""
        freed = {block_id for block_id, count in Counter(released).items() if count == self._ref_counts[block_id]}
        num_taken = sum(block_id in self._evictable for block_id in retained)
        return self.num_free - num_taken + len(freed.difference(retained))

    def allocate(self, count: int) -> list[int]:
        assert count <= self.num_free, "the block pool has no room"
        block_ids = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block_id in block_ids:
            self._ref_counts[block_id] = 1
        return block_ids

    def retain(self, block_ids: Sequence[int]) -> None:
        for block_id in block_ids:
            if self._ref_counts[block_id] == 0:
                del self._evictable[block_id]
            self._ref_counts[block_id] += 1

    def release(self, block_ids: Sequence[int]) -> None:
        # A prefix's last block is evicted first, since it is useless without the ones before it.
        for block_id in reversed(block_ids):
            assert self._ref_counts[block_id] > 0, f"block {block_id} was freed twice"
            self._ref_counts[block_id] -= 1
            if self._ref_counts[block_id] > 0:
                continue
            self._drop_pending_key(block_id)
            if block_id in self._keys:
                self._evictable[block_id] = None
                self._record("released", self._keys[block_id], block_id)
            else:
                self._empty.append(block_id)

    def touch(self, keys: Sequence[bytes]) -> None:
        """Marks the cached part of a prefix as just used, here and in the lower cache tiers."""
        block_ids = self.lookup(keys)
        self.retain(block_ids)
        self.release(block_ids)

    def evict_last(self, keys: Sequence[bytes]) -> None:
        """Moves the cached part of a prefix to the end of the eviction order, with its first block last."""
        for block_id in reversed(self.lookup(keys)):
            if block_id in self._evictable:
                self._evictable.move_to_end(block_id)

    def mark_pending(self, block_id: int, key: bytes, writer: BlockWriter) -> None:
        """Announces that a block is being filled, so that other sequences can wait for it instead of computing it."""
        if key not in self._pending and key not in self._cached:
            self._pending[key] = (block_id, writer)
            self._keys[block_id] = key

    def cache_block(self, block_id: int, key: bytes, origin: BlockOrigin, *, should_offload: bool = True) -> None:
        """Adds a full block to the prefix cache. If another has its key already, it stays private to its sequence."""
        assert self._ref_counts[block_id] > 0, f"block {block_id} is not held"
        self._drop_pending_key(block_id)
        if key in self._cached:
            return
        self._cached[key] = block_id
        self._keys[block_id] = key
        if not should_offload:
            self._not_for_offload.add(block_id)
        self._record(origin, key, block_id)

    def quarantine(self, block_ids: Sequence[int]) -> None:
        """Keeps blocks that a transfer may still write to out of use, even after their sequence has released them."""
        self.retain(block_ids)
        self.num_quarantined += len(block_ids)
        for block_id in block_ids:
            self._drop_pending_key(block_id)

    def end_quarantine(self, block_ids: Sequence[int]) -> None:
        self.release(block_ids)
        self.num_quarantined -= len(block_ids)

    def take_events(self) -> list[KVCacheEvent]:
        events = self._events
        self._events = []
        return events

    def _record(self, kind: BlockOrigin | Literal["released", "evicted"], key: bytes, block_id: int) -> None:
        self._events.append(KVCacheEvent(kind, key, block_id, block_id not in self._not_for_offload))

    def _drop_pending_key(self, block_id: int) -> None:
        key = self._keys.get(block_id)
        if key in self._pending and self._pending[key][0] == block_id:
            del self._pending[key]
            del self._keys[block_id]

    def _evict(self) -> int:
        block_id, _ = self._evictable.popitem(last=False)
        key = self._keys.pop(block_id)
        del self._cached[key]
        self._record("evicted", key, block_id)
        self._not_for_offload.discard(block_id)
        return block_id
