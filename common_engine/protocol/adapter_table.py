"""The LoRA adapters that operators have loaded and unloaded while a model runs.

Every router and node of the model has a copy. Routers exchange theirs with the nodes, and each name's latest entry
wins, so the copies converge in any order and the table outlives any process as long as another is left.
"""

from collections.abc import Iterable

from common_engine.protocol import node_pb2 as pb
from common_engine.support.digests import digest_of

# The entry of an unloaded adapter keeps an older copy of the table from bringing it back. This many are remembered.
MAX_UNLOADED = 256


class AdapterTable:
    def __init__(self) -> None:
        self.entries: dict[str, pb.AdapterEntry] = {}
        self.loaded: dict[str, str] = {}  # This maps each name that requests may use to its digest.
        self.digest = digest_of([])

    def merge(self, entries: Iterable[pb.AdapterEntry]) -> None:
        # The sort puts each name's latest entry last, so that one stays in the dict.
        latest = {entry.name: entry for entry in sorted([*self.entries.values(), *entries], key=_order)}
        unloaded = sorted((entry for entry in latest.values() if entry.is_unloaded), key=_order)
        for entry in unloaded[:-MAX_UNLOADED]:
            del latest[entry.name]
        self.entries = latest
        self.loaded = {name: entry.digest for name, entry in latest.items() if not entry.is_unloaded}
        self.digest = digest_of(sorted(map(_order, latest.values())))

    def message(self) -> pb.AdapterTable:
        return pb.AdapterTable(entries=self.entries.values())


def _order(entry: pb.AdapterEntry) -> tuple[float, str, bool, str, str]:
    return entry.changed_at, entry.name, entry.is_unloaded, entry.digest, entry.source
