"""Creates the KV connector that `--connector` names."""

from functools import partial

from common_engine.config import NodeSettings
from common_engine.executor.multiproc.worker_api import MakeExtension
from common_engine.support.network import reachable_host
from kv_store.connectors.interface import KVConnector
from kv_store.connectors.multiproc import ConnectorWorker, MultiprocConnector
from kv_store.connectors.nixl import NixlConnector
from kv_store.connectors.nixl_agent import nixl_package
from kv_store.connectors.store import StoreConnector
from kv_store.connectors.tcp import TcpConnector
from kv_store.locations import is_redis
from kv_store.stores.client import StoreClient


def make_connector(settings: NodeSettings, store: StoreClient | None) -> KVConnector:
    if settings.connector == "store":
        assert store is not None
        assert settings.store is not None
        return StoreConnector(store, transport="redis" if is_redis(settings.store) else "folder")
    if settings.connector == "nixl":
        # If NIXL is not installed, say so now rather than after the model has loaded.
        nixl_package()
    if settings.world_size_across_dp == 1:
        return _make_direct_connector(settings, rank=0)
    return MultiprocConnector(settings.connector)


def worker_extension(settings: NodeSettings) -> MakeExtension:
    """Returns what each of this host's workers must be started with, for `MultiprocConnector` to drive."""
    return partial(ConnectorWorker, partial(_make_direct_connector, settings))


def _make_direct_connector(settings: NodeSettings, rank: int) -> KVConnector:
    """Creates a connector that moves one worker's shard straight between two KV caches."""
    if settings.connector == "nixl":
        return NixlConnector(settings.host)
    # Port 0 lets the system choose a port for each worker.
    port = settings.kv_port + rank if settings.kv_port else 0
    advertised_host = settings.advertise_host or reachable_host(settings.host)
    return TcpConnector(settings.host, port, advertised_host)
