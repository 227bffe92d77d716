"""Puts a prefill node together."""

from common_engine.config import NodeSettings
from common_engine.loading.parsed_checkpoint import ParsedCheckpoint
from common_engine.node.engine_node import EngineNode
from common_engine.node.node_processes import RankProcesses
from kv_store.directory.factory import open_directory
from kv_store.services import make_kv_services
from prefill_node.service import PrefillService


def build_node(settings: NodeSettings, processes: RankProcesses, parsed: ParsedCheckpoint | None = None) -> EngineNode:
    directory, token = open_directory(settings)
    kv = make_kv_services(settings, token, encodes_for_others=True)
    return EngineNode(
        settings, "prefill", [*kv, PrefillService(kv.producer, kv.fetcher)], directory, token, processes, parsed
    )
