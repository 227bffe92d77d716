"""Makes the connector that the settings name."""

from functools import partial

from common_engine.config import NodeSettings
from common_engine.support.network import reachable_host
from kv_store.connectors.interface import Connector
from kv_store.connectors.nixl import NixlConnector
from kv_store.connectors.nixl_agent import nixl_package
from kv_store.connectors.store import StoreConnector
from kv_store.connectors.tcp import TcpConnector
from kv_store.connectors.workers import WorkersConnector
from kv_store.locations import is_redis
from kv_store.stores.client import StoreClient


def make_connector(settings: NodeSettings, store: StoreClient | None) -> Connector:
    if settings.connector == "store":
        assert store and settings.store  # noqa: PT018
        return StoreConnector(store, "redis" if is_redis(settings.store) else "folder")
    if settings.connector == "nixl":
        nixl_package()  # its lack should not wait for the model to load
    if settings.workers == 1:
        return _pool_to_pool(settings, 0)
    return WorkersConnector(settings.connector, partial(_pool_to_pool, settings))


def _pool_to_pool(settings: NodeSettings, rank: int) -> Connector:
    if settings.connector == "nixl":
        return NixlConnector(settings.host)
    port = settings.kv_port and settings.kv_port + rank
    return TcpConnector(settings.host, port, settings.advertise_host or reachable_host(settings.host))
