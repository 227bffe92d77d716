"""One fetch in progress."""

from functools import partial
from typing import Literal

from common_engine.node.engine_client import EngineClient
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import Fetch
from common_engine.scheduler.scheduler import Scheduler
from kv_store.connectors.interface import AbandonedTransfer
from kv_store.transfer.timing import FetchTimes


class FetchProgress:
    """Blocks land in order, and each source goes on from where the last one stopped."""

    def __init__(self, engine: EngineClient, fetch: Fetch, counters: pb.Load, times: FetchTimes) -> None:
        self.times = times
        self._counters = counters
        self.fetch = fetch
        self.landed = 0
        self.unsettled: AbandonedTransfer | None = None
        self._engine = engine

    @property
    def position(self) -> int:
        """The number, in the sequence, of the first block that is still missing."""
        return self.fetch.first + self.landed

    @property
    def blocks(self) -> list[int]:
        return self.fetch.blocks[self.landed :]

    @property
    def keys(self) -> list[bytes]:
        return self.fetch.keys[self.position :]

    @property
    def over(self) -> bool:
        return self.landed == len(self.fetch.blocks) or self.unsettled is not None

    def land(
        self, count: int, source: Literal["swap", "peer", "store", "prefill"], cached_tokens: int | None = None
    ) -> None:
        """`cached_tokens` is how many of the sequence's tokens nobody had to compute. The default is all so far."""
        if count:
            self.landed += count
            received = 0 if source == "swap" else count * self._engine.engine.memory.block_bytes
            self._counters.kv_bytes_received += received
            setattr(self._counters, f"blocks_from_{source}", getattr(self._counters, f"blocks_from_{source}") + count)
            self._engine.send(
                partial(Scheduler.advance_fetch, fetch=self.fetch, landed=self.landed, cached_tokens=cached_tokens)
            )

    def finish(self) -> None:
        doubtful = self.unsettled.blocks if self.unsettled else []
        self._engine.send(partial(Scheduler.finish_fetch, fetch=self.fetch, doubtful=doubtful))
        if self.unsettled:
            self.unsettled.ended.add_done_callback(
                lambda _: self._engine.send(lambda s: s.pool.end_quarantine(doubtful))
            )
