"""Puts together the services through which a node of either pool gets and gives KV."""

from typing import NamedTuple

from common_engine.config import NodeSettings
from common_engine.protocol.membership import ClusterToken
from kv_store.borrower import Borrower
from kv_store.connectors.factory import make_connector
from kv_store.fetcher import Fetcher
from kv_store.lender import Lender
from kv_store.stores.client import StoreClient
from kv_store.stores.factory import open_store
from kv_store.tiers import Tiers


class KvServices(NamedTuple):
    tiers: Tiers
    lender: Lender
    fetcher: Fetcher


def make_kv_services(settings: NodeSettings, token: ClusterToken) -> KvServices:
    store = open_store(settings, settings.cluster_name)
    client = StoreClient(store) if store else None
    connector, tiers = make_connector(settings, client), Tiers(settings.swap_bytes, client, settings.store_bytes)
    fetcher = Fetcher(tiers, Borrower(connector, token), settings.connector)
    return KvServices(tiers, Lender(connector, settings.connector), fetcher)
