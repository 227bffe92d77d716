"""A node is an engine with some services around it."""

import grpc

from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.node.engine_client import EngineClient
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import Event


class Service:
    """Each overrides the hooks that it needs."""

    @property
    def idle(self) -> bool:
        """Whether a draining node may leave, as far as this service goes."""
        return True

    def register(self, server: grpc.aio.Server) -> None:
        """Adds its gRPC methods, before the model is loaded."""

    async def start(self, engine: EngineClient, address: str) -> None:
        """Runs before the engine's first step. Other nodes reach this one at `address`."""

    def on_events(self, events: list[Event]) -> None:
        """Gets every service's events, on the event loop."""

    def on_cache_changes(self, changes: list[KVCacheEvent]) -> None:
        """Runs on the engine's thread, while the blocks still hold the KV that the changes speak of."""

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        """Fills in its own fields."""

    async def close(self) -> None:
        """May come without `start`."""
