"""Who holds which KV block, and which blocks can be found again by key."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple


class SchedulingOrder(NamedTuple):
    """A sequence's place in the order of scheduling. The lowest goes first."""

    is_over_share: bool  # its tenant's other sequences use up the tenant's fair share of the node
    priority: int
    sort_time: float
    arrival: int
    choice: int


class KVCacheEvent(NamedTuple):
    kind: Literal["computed", "fetched", "released", "evicted"]
    key: bytes
    block: int


class BlockPool:
    """A block is blank, held (by one reference or more) or merely cached.

    Its key is first promised, while it is being filled, and published once it may be read.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._references = [0] * size
        # A stack, so that memory which was touched before is used before new memory.
        self._blank = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # in order of eviction
        self._keys: dict[int, bytes] = {}
        self._published: dict[bytes, int] = {}
        self._promised: dict[bytes, tuple[int, SchedulingOrder]] = {}
        self._changes: list[KVCacheEvent] = []
        self.quarantined = 0

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    @property
    def held(self) -> int:
        return self.size - self.free - self.quarantined

    @property
    def cached(self) -> int:
        return len(self._cached)

    def lookup(self, keys: Sequence[bytes]) -> list[int]:
        """The blocks of the longest published prefix of `keys`."""
        blocks = []
        for key in keys:
            if (block := self._published.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def promiser(self, key: bytes) -> SchedulingOrder | None:
        """The rank of the sequence that is filling this key's block."""
        return self._promised[key][1] if key in self._promised else None

    def free_beside(self, kept: Sequence[int], released: Iterable[int] = ()) -> int:
        """How many blocks would be free with these retained, and those released."""
        freed = {block for block, count in Counter(released).items() if count == self._references[block]}
        return self.free - sum(block in self._cached for block in kept) + len(freed.difference(kept))

    def allocate(self, count: int) -> list[int]:
        assert count <= self.free, "the pool has no room"
        blocks = [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for block in blocks:
            self._references[block] = 1
        return blocks

    def retain(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            if self._references[block] == 0:
                del self._cached[block]
            self._references[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # A prefix's last block is evicted first, since it is useless without the ones before it.
        for block in reversed(blocks):
            assert self._references[block] > 0, f"block {block} was freed twice"
            self._references[block] -= 1
            if self._references[block] == 0:
                self._withdraw_promise(block)
                if block in self._keys:
                    self._cached[block] = None
                    self._changes.append(KVCacheEvent("released", self._keys[block], block))
                else:
                    self._blank.append(block)

    def refresh(self, keys: Sequence[bytes]) -> None:
        """Releases what is left of a prefix anew, which the other tiers hear of too."""
        self.retain(blocks := self.lookup(keys))
        self.release(blocks)

    def evict_last(self, keys: Sequence[bytes]) -> None:
        """Puts what is left of a prefix at the end of the order of eviction, with its first block last."""
        for block in reversed(self.lookup(keys)):
            if block in self._cached:
                self._cached.move_to_end(block)

    def promise(self, block: int, key: bytes, rank: SchedulingOrder) -> None:
        if key not in self._promised and key not in self._published:
            self._promised[key] = block, rank
            self._keys[block] = key

    def publish(self, block: int, key: bytes, origin: Literal["computed", "fetched"]) -> None:
        """If another block has this key already, this one stays private to its sequence."""
        assert self._references[block] > 0, f"block {block} is not held"
        self._withdraw_promise(block)
        if key not in self._published:
            self._published[key] = block
            self._keys[block] = key
            self._changes.append(KVCacheEvent(origin, key, block))

    def quarantine(self, blocks: Sequence[int]) -> None:
        """Keeps blocks that a transfer may still write to out of use, once their sequence has released them."""
        self.retain(blocks)
        self.quarantined += len(blocks)
        for block in blocks:
            self._withdraw_promise(block)

    def end_quarantine(self, blocks: Sequence[int]) -> None:
        self.release(blocks)
        self.quarantined -= len(blocks)

    def take_changes(self) -> list[KVCacheEvent]:
        changes = self._changes
        self._changes = []
        return changes

    def _withdraw_promise(self, block: int) -> None:
        key = self._keys.get(block)
        if key in self._promised and self._promised[key][0] == block:
            del self._promised[key], self._keys[block]

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        key = self._keys.pop(block)
        del self._published[key]
        self._changes.append(KVCacheEvent("evicted", key, block))
        return block
