"""Puts a prefill or a decode node together. With `--role auto`, it gets the services of both."""

from common_engine.config import NodeSettings
from common_engine.loading.parsed_checkpoint import ParsedCheckpoint
from common_engine.node.engine_node import EngineNode
from common_engine.node.node_processes import RankProcesses
from common_engine.node.service import Service
from common_engine.protocol.membership import Role, possible_roles
from decode_node.service import DecodeService
from kv_store.directory.factory import open_directory
from kv_store.services import make_kv_services
from prefill_node.service import PrefillService


def build_node(
    role: Role, settings: NodeSettings, processes: RankProcesses, parsed: ParsedCheckpoint | None
) -> EngineNode:
    roles = possible_roles(role, settings.role)
    directory, token = open_directory(settings)
    kv = make_kv_services(settings, token, encodes_for_others="prefill" in roles)
    services: list[Service] = list(kv)
    if "prefill" in roles:
        services.append(PrefillService(kv.producer, kv.fetcher))
    if "decode" in roles:
        services.append(DecodeService(kv.fetcher))
    return EngineNode(settings, role, services, directory, token, processes, parsed)
