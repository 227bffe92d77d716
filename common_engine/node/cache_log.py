"""What a node caches, as numbered events from which each router keeps its picture up to date."""

import collections
import itertools
import threading

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier, short_key

_EVENTS_KEPT = 1 << 16


class CacheLog:
    """The engine's thread writes it, and the event loop reads it."""

    def __init__(self, events_kept: int = _EVENTS_KEPT) -> None:
        self._tiers: dict[int, int] = {}
        self._events: collections.deque[int] = collections.deque(maxlen=events_kept)  # the keys that changed
        self._count = 0
        self._lock = threading.Lock()

    def note(self, key: bytes, tier: Tier, present: bool) -> None:
        short = short_key(key)
        with self._lock:
            tiers = self._tiers.pop(short, 0)
            if tiers := tiers | tier.value if present else tiers & ~tier.value:
                self._tiers[short] = tiers
            self._events.append(short)
            self._count += 1

    def write_update(self, update: pb.CacheUpdate, seen: int) -> None:
        """What has changed since event number `seen`, or a snapshot if that is too long ago."""
        with self._lock:
            update.last_event, update.is_snapshot = self._count, not 0 <= self._count - seen <= len(self._events)
            keys = list(
                self._tiers if update.is_snapshot else itertools.islice(reversed(self._events), self._count - seen)
            )
            tiers = bytes(self._tiers.get(key, 0) for key in keys)
        update.keys.extend(keys)
        update.tiers = tiers
