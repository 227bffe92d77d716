"""The router's picture of one node's cache. It is only a hint: nodes look for themselves."""

import bisect
import collections
import math
from collections.abc import Sequence

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier

# This long after they are due, the node has reported the blocks itself.
_EXPECTED_SECONDS = 2.0
# Prompts that queue behind so many blocks are far off, and expecting them would only cost the router memory.
_MOST_EXPECTED_KEYS = 1 << 16
_MOST_STORED_KEYS = 1 << 20
EVENTUALLY = 1e300
ANY_TIER = (Tier.POOL | Tier.SWAP).value


class PrefixIndex:
    """It holds no more keys than the node has blocks, and those of the prompts that it was just given."""

    def __init__(self) -> None:
        self.last_event = 0
        self.is_off = False
        self._tiers: dict[int, int] = {}
        self._expected: dict[int, float] = {}  # with the time when each is due
        self._awaited: set[float] = set()  # the times of blocks that a second prompt counts on

    def apply(self, update: pb.CacheUpdate, now: float) -> None:
        self.last_event = update.last_event
        if update.is_snapshot:
            self._tiers = {}
        for key, tiers in zip(update.keys, update.tiers, strict=True):
            self._expected.pop(key, None)
            if tiers:
                self._tiers[key] = tiers
            else:
                self._tiers.pop(key, None)
        cutoff = now - _EXPECTED_SECONDS
        if min(self._expected.values(), default=math.inf) <= cutoff:
            self._expected = {key: due for key, due in self._expected.items() if due > cutoff}
        self._awaited = {due for due in self._awaited if due > cutoff}

    def expect(self, keys: Sequence[int], due: float) -> None:
        """Credits the node with blocks that it has not reported yet, as requests for them can come at once."""
        known = self.leading_blocks(keys, by=due)
        if known and keys[known - 1] in self._expected:
            self._awaited.add(self._expected[keys[known - 1]])
        if not self.is_off and len(self._expected) < _MOST_EXPECTED_KEYS:
            self._expected.update(dict.fromkeys(keys[known:], due))

    def retract(self, keys: Sequence[int], due: float) -> None:
        """Undoes `expect`, but not what other prompts have added or count on."""
        for key in () if due in self._awaited else keys:
            if self._expected.get(key) == due:
                del self._expected[key]

    def due(self, key: int, tiers: int = ANY_TIER) -> float:
        """When the node will have this block: infinite if never."""
        return -math.inf if self._tiers.get(key, 0) & tiers else self._expected.get(key, math.inf)

    def leading_blocks(self, keys: Sequence[int], tiers: int = ANY_TIER, by: float = EVENTUALLY) -> int:
        """A prefix is evicted from its end, so the first missing block can be found by bisection."""
        if not keys or self.due(keys[0], tiers) > by:
            return 0
        return bisect.bisect(keys, by, key=lambda key: self.due(key, tiers))


class StoreIndex:
    """What the store is thought to hold: the latest blocks that its nodes have had, as many as fit in it."""

    def __init__(self) -> None:
        self._keys: collections.OrderedDict[int, None] = collections.OrderedDict()

    def add(self, keys: Sequence[int], capacity: int) -> None:
        for key in keys:
            self._keys[key] = None
            self._keys.move_to_end(key)
        for _ in range(len(self._keys) - min(capacity, _MOST_STORED_KEYS)):
            self._keys.popitem(last=False)

    def leading_blocks(self, keys: Sequence[int]) -> int:
        if not keys or keys[0] not in self._keys:
            return 0
        return bisect.bisect(keys, False, key=lambda key: key not in self._keys)
