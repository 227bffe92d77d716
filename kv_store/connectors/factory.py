"""Makes the connector that the settings name."""

from common_engine.config import NodeSettings
from common_engine.network import reachable_host
from kv_store.connectors.interface import Connector
from kv_store.connectors.nixl import NixlConnector
from kv_store.connectors.store import StoreConnector
from kv_store.connectors.tcp import TcpConnector
from kv_store.locations import is_redis
from kv_store.stores.client import StoreClient


def make_connector(settings: NodeSettings, store: StoreClient | None) -> Connector:
    if settings.connector == "nixl":
        return NixlConnector(settings.host)
    if settings.connector == "store":
        assert store and settings.store  # noqa: PT018
        return StoreConnector(store, "redis" if is_redis(settings.store) else "folder")
    return TcpConnector(settings.host, settings.kv_port, settings.advertise_host or reachable_host(settings.host))
