"""Puts a decode node together."""

from common_engine.config import NodeSettings
from common_engine.loading.parsed_checkpoint import ParsedCheckpoint
from common_engine.node.server import Node
from decode_node.service import DecodeService
from kv_store.directory.factory import open_directory
from kv_store.services import make_kv_services


def build_node(settings: NodeSettings, parsed: ParsedCheckpoint | None = None) -> Node:
    directory, token = open_directory(settings)
    kv = make_kv_services(settings, token)
    return Node(settings, "decode", [*kv, DecodeService(kv.fetcher)], directory, token, parsed)
