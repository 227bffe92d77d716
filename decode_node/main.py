"""Puts a decode node together."""

from common_engine.config import NodeSettings
from common_engine.node.server import Node
from decode_node.fetcher import Fetcher
from decode_node.service import DecodeService
from kv_store.connectors.tcp import TcpReader
from kv_store.directory.factory import open_directory


def build_node(settings: NodeSettings) -> Node:
    directory, token = open_directory(settings)
    return Node(settings, DecodeService(Fetcher(TcpReader(), token)), directory, token)
