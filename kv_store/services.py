"""Builds the services through which a node of either pool sends and receives KV."""

from typing import NamedTuple

from common_engine.config import NodeSettings
from common_engine.protocol.membership import ClusterToken
from kv_store.connectors.factory import make_connector
from kv_store.stores.client import StoreClient
from kv_store.stores.interface import open_store
from kv_store.transfer.consumer import KVConsumer
from kv_store.transfer.fetcher import KVFetcher
from kv_store.transfer.producer import KVProducer
from kv_store.transfer.tiers import CacheTiers


class KVServices(NamedTuple):
    tiers: CacheTiers
    producer: KVProducer
    fetcher: KVFetcher


def make_kv_services(settings: NodeSettings, token: ClusterToken) -> KVServices:
    store = open_store(settings, settings.cluster_name)
    store_client = StoreClient(store) if store else None
    connector = make_connector(settings, store_client)
    tiers = CacheTiers(settings.swap_bytes, store_client, settings.store_bytes)
    fetcher = KVFetcher(tiers, KVConsumer(connector, token), settings.connector)
    return KVServices(tiers, KVProducer(connector, settings.connector), fetcher)
