"""Builds the services through which a node sends and receives KV, and the embeddings of images and audio."""

from dataclasses import replace
from typing import NamedTuple

from common_engine.config import NodeSettings
from common_engine.protocol.membership import ClusterToken
from kv_store.connectors.factory import make_connector
from kv_store.connectors.interface import KVConnector
from kv_store.stores.client import StoreClient
from kv_store.stores.interface import open_store
from kv_store.transfer.consumer import KVConsumer
from kv_store.transfer.encoder_cache_service import EncoderCacheService
from kv_store.transfer.fetcher import KVFetcher
from kv_store.transfer.producer import KVProducer
from kv_store.transfer.tiers import CacheTiers


class KVServices(NamedTuple):
    tiers: CacheTiers
    producer: KVProducer
    fetcher: KVFetcher
    encoder_cache: EncoderCacheService


def make_kv_services(settings: NodeSettings, token: ClusterToken, *, encodes_for_others: bool) -> KVServices:
    store_client = open_store_client(settings)
    connector = make_connector(settings, store_client)
    tiers = CacheTiers(settings.swap_bytes, store_client, settings.store_bytes)
    encoder_cache = make_encoder_cache_service(settings, store_client, token, encodes_for_others=encodes_for_others)
    fetcher = KVFetcher(tiers, KVConsumer(connector, token), settings.connector, encoder_cache)
    return KVServices(tiers, KVProducer(connector, settings.connector), fetcher, encoder_cache)


def open_store_client(settings: NodeSettings) -> StoreClient | None:
    store = open_store(settings, settings.cluster_name)
    return StoreClient(store) if store else None


def make_encoder_cache_service(
    settings: NodeSettings, store_client: StoreClient | None, token: ClusterToken, *, encodes_for_others: bool
) -> EncoderCacheService:
    # The encoder cache lies in the node's own process, and its connector takes the port after those of the workers.
    port = settings.kv_port + settings.world_size_across_dp if settings.kv_port else 0

    def make_own_connector() -> KVConnector:
        unsharded = replace(settings.unsharded(), kv_port=port)
        return make_connector(unsharded, store_client)

    return EncoderCacheService(
        settings, make_own_connector, settings.connector, token, encodes_for_others=encodes_for_others
    )
