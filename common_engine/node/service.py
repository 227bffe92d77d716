"""A node is an engine with some services around it."""

import grpc

from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.node.engine_client import EngineClient
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import Event


class Service:
    """A service overrides the hooks that it needs."""

    @property
    def is_idle(self) -> bool:
        """Whether a draining node may exit, as far as this service is concerned."""
        return True

    def register(self, server: grpc.aio.Server) -> None:
        """Adds the service's gRPC methods, before the model is loaded."""

    async def start(self, engine: EngineClient, address: str) -> None:
        """Runs before the engine's first step. Other nodes reach this one at `address`."""

    def on_events(self, events: list[Event]) -> None:
        """Receives all the engine's events on the event loop, including those of other services' requests."""

    def on_cache_events(self, events: list[KVCacheEvent]) -> None:
        """Runs on the engine's thread, while the blocks still hold the KV that the events name."""

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        """Fills in the service's own fields."""

    def check_health(self) -> None:
        """Raises a StartupError if the node can only recover by being restarted."""

    async def close(self) -> None:
        """Releases the service's resources. It is called even if `start` was not."""
