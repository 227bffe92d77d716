"""The router's index of which KV blocks each node, and the shared store, has cached.

Placement uses it to predict prefix cache hits. It is only a hint, since a node looks in its own cache before it
computes anything.
"""

import bisect
import collections
import math
from collections.abc import Iterable, Sequence

from common_engine.kv_cache.spec import ChunkedLocalAttentionSpec, KVCacheSpec, SlidingWindowSpec, longest_common_hit
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier, short_group_key

# An expected block is forgotten this long after it was due. By then the node has reported it, if it has it.
_EXPECTATION_TTL_SECONDS = 2.0
# A prompt that queues behind this many blocks is far off, and expecting its blocks would only cost memory.
_MAX_EXPECTED_KEYS = 1 << 16
_MAX_STORE_KEYS = 1 << 20
# This is later than any block is due, but earlier than the infinite time of a block that will never come.
EVENTUALLY = 1e300
ANY_TIER = (Tier.POOL | Tier.SWAP).value


class PrefixIndex:
    """The blocks that one node has reported, and those that it is expected to compute soon.

    It holds no more keys than the node has blocks, plus those of the prompts that were just placed on it.
    """

    def __init__(self) -> None:
        self.last_event = 0
        self.is_disabled = False  # The node runs without prefix caching.
        self._block_size = 1
        self._window_specs: dict[int, KVCacheSpec] = {}  # By the index of the KV cache group.
        self._tiers: dict[int, int] = {}  # Maps a reported key to the bits of the tiers that hold it.
        self._expected: dict[int, float] = {}  # Maps an unreported key to the time when it is due.
        self._shared_due_times: set[float] = set()  # A second prompt relies on the blocks that are due at these times.

    def set_window_groups(self, groups: Iterable[pb.WindowGroup], block_size: int) -> None:
        """From now on, a prefix counts as a hit only if these groups have the window at its end."""
        self._block_size = block_size
        self._window_specs = {}
        for group in groups:
            spec_class = ChunkedLocalAttentionSpec if group.is_chunked else SlidingWindowSpec
            self._window_specs[group.index] = spec_class(group.sliding_window)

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
        cutoff = now - _EXPECTATION_TTL_SECONDS
        if min(self._expected.values(), default=math.inf) <= cutoff:
            self._expected = {key: due for key, due in self._expected.items() if due > cutoff}
        self._shared_due_times = {due for due in self._shared_due_times if due > cutoff}

    def expect(self, keys: Sequence[int], due: float) -> None:
        """Adds blocks that the node has not reported yet, because a request with the same prefix may arrive first."""
        num_known = self.num_hit_blocks(keys, by=due)
        if num_known and keys[num_known - 1] in self._expected:
            self._shared_due_times.add(self._expected[keys[num_known - 1]])
        if not self.is_disabled and len(self._expected) < _MAX_EXPECTED_KEYS:
            self._expected.update(dict.fromkeys(keys[num_known:], due))

    def retract(self, keys: Sequence[int], due: float) -> None:
        """Undoes `expect`, except for the blocks that another prompt has added or relies on."""
        if due in self._shared_due_times:
            return
        for key in keys:
            if self._expected.get(key) == due:
                del self._expected[key]

    def available_at(self, key: int, tiers: int = ANY_TIER) -> float:
        """Returns when the node will have this block: minus infinity if it has it now, and infinity if never."""
        if self._tiers.get(key, 0) & tiers:
            return -math.inf
        return self._expected.get(key, math.inf)

    def num_hit_blocks(self, keys: Sequence[int], tiers: int = ANY_TIER, by: float = EVENTUALLY) -> int:
        """Returns the length, in blocks, of the longest prefix of `keys` that the node will have at the time `by`."""
        if not keys or self.available_at(keys[0], tiers) > by:
            return 0
        # A prefix is evicted from its end, so the first missing block can be found by bisection.
        num_blocks = bisect.bisect(keys, by, key=lambda key: self.available_at(key, tiers))

        def is_available(group_index: int, index: int) -> bool:
            if self._expected.get(keys[index], math.inf) <= by:
                return True
            return bool(self._tiers.get(short_group_key(keys[index], group_index), 0) & tiers)

        return longest_common_hit(self._window_specs, num_blocks, self._block_size, is_available)


class StoreIndex:
    """A guess at what the shared store holds: the blocks that its nodes reported last, as many as fit in it."""

    def __init__(self) -> None:
        self._keys: collections.OrderedDict[int, None] = collections.OrderedDict()

    def add(self, keys: Sequence[int], capacity: int) -> None:
        for key in keys:
            self._keys[key] = None
            self._keys.move_to_end(key)
        for _ in range(len(self._keys) - min(capacity, _MAX_STORE_KEYS)):
            self._keys.popitem(last=False)

    def num_hit_blocks(self, keys: Sequence[int]) -> int:
        """Returns the length, in blocks, of the longest prefix of `keys` that the store is thought to hold."""
        if not keys or keys[0] not in self._keys:
            return 0
        return bisect.bisect(keys, False, key=lambda key: key not in self._keys)
