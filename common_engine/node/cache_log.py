"""A numbered log of what a node caches, from which each router keeps its prefix index up to date."""

import collections
import itertools
import threading

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier, short_key

_EVENTS_KEPT = 1 << 16


class CacheLog:
    """The engine's thread writes it, and the event loop reads it."""

    def __init__(self, events_kept: int = _EVENTS_KEPT) -> None:
        self._tiers: dict[int, int] = {}  # for each short key, the bits of the tiers that hold its block
        self._changed_keys: collections.deque[int] = collections.deque(maxlen=events_kept)
        self._num_events = 0
        self._lock = threading.Lock()

    def note(self, key: bytes, tier: Tier, is_present: bool) -> None:
        short = short_key(key)
        with self._lock:
            tiers = self._tiers.pop(short, 0)
            tiers = tiers | tier.value if is_present else tiers & ~tier.value
            if tiers:
                self._tiers[short] = tiers
            self._changed_keys.append(short)
            self._num_events += 1

    def write_update(self, update: pb.CacheUpdate, last_event_seen: int) -> None:
        """Writes what has changed since that event, or a snapshot if the log no longer reaches back to it."""
        with self._lock:
            num_unseen = self._num_events - last_event_seen
            update.last_event = self._num_events
            update.is_snapshot = not 0 <= num_unseen <= len(self._changed_keys)
            if update.is_snapshot:
                keys = list(self._tiers)
            else:
                keys = list(itertools.islice(reversed(self._changed_keys), num_unseen))
            tiers = bytes(self._tiers.get(key, 0) for key in keys)
        update.keys.extend(keys)
        update.tiers = tiers
