"""Puts a prefill node together."""

from common_engine.network import reachable_host
from common_engine.node.server import Node
from kv_store.connectors.tcp import TcpSource
from kv_store.directory.factory import open_directory
from prefill_node.config import PrefillSettings
from prefill_node.service import PrefillService


def build_node(settings: PrefillSettings) -> Node:
    directory, token = open_directory(settings)
    source = TcpSource(settings.host, settings.kv_port, settings.advertise_host or reachable_host(settings.host))
    return Node(settings, PrefillService(source), directory, token)
