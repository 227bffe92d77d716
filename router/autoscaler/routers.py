"""Reads the offered load from the routers' /metrics, and the nodes' costs from their /cluster."""

import socket
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from common_engine.protocol.membership import Role
from common_engine.support.errors import StartupError, first_line
from router.autoscaler.config import ROLES, PlannerSettings
from router.autoscaler.load import OfferedLoad
from router.config import PROCESS_LABEL
from router.placement.node_costs import NodeCosts

_TIMEOUT_SECONDS = 5

ModelKey = tuple[str, str]  # a name and a version


class Reading(NamedTuple):
    counters: dict[str, OfferedLoad]  # Each router process that responded has an entry.
    ready: dict[Role, list[NodeCosts]]  # by the pool that they were started in
    has_auto_roles: bool = False  # Every ready node runs with `--role auto`.


class Routers:
    """All the routers behind one DNS name, such as a headless Service."""

    def __init__(self, settings: PlannerSettings) -> None:
        try:
            self._url = httpx.URL(settings.url)
        except httpx.InvalidURL as error:
            raise StartupError(f"--url is not valid ({error}).") from None
        self._model = (settings.model_name, settings.model_version or "") if settings.model_name else None
        headers = {"authorization": f"Bearer {settings.api_key[0]}"} if settings.api_key else {}
        self._client = httpx.Client(timeout=_TIMEOUT_SECONDS, trust_env=False, headers=headers)

    def read(self) -> Reading:
        """Raises OSError if no router responds. The load of one that misses a reading is counted in its next."""
        resolved = socket.getaddrinfo(self._url.host, None, type=socket.SOCK_STREAM)
        addresses = {str(socket_address[0]) for *_, socket_address in resolved}
        counters: dict[str, OfferedLoad] = {}
        nodes = None
        failure = "it has no address"
        for address in sorted(addresses):
            try:
                counters |= _parse_metrics(self._get(address, "/metrics").text, address, self._model)
                if not nodes:
                    nodes = _nodes_of(self._get(address, "/cluster").json(), self._model)
            except (httpx.HTTPError, ValueError, KeyError) as error:
                failure = first_line(error)
        if nodes is None:
            raise OSError(f"no router answers at {self._url}: {failure}")
        # A data-parallel group is one replica, for which its first rank stands.
        ready = [node for node in nodes if node["state"] == "ready" and not node.get("data_parallel_rank")]
        # A router of release 0.1.0 gives no `initial_role`.
        costs = {
            role: [NodeCosts.of(node) for node in ready if node.get("initial_role", node["role"]) == role]
            for role in ROLES
        }
        engine_nodes = [node for node in ready if node["role"] in ROLES]
        has_auto_roles = bool(engine_nodes) and all(node.get("has_auto_role") for node in engine_nodes)
        return Reading(counters, costs, has_auto_roles)

    def _get(self, address: str, path: str) -> httpx.Response:
        response = self._client.get(self._url.copy_with(host=address, path=path))
        if response.status_code in (401, 403):
            raise ValueError("it wants an operator's API key, so check --api-key")
        return response.raise_for_status()


def _is_of_model(fields: Mapping[str, Any], model: ModelKey | None) -> bool:
    return model is None or (fields.get("model_name"), fields.get("model_version") or "") == model


def _nodes_of(cluster: dict[str, Any], model: ModelKey | None) -> list[dict[str, Any]]:
    if model is None and len(cluster.get("models", ())) > 1:
        raise ValueError("it has several models, so set --model-name")
    return [node for node in cluster["nodes"] if _is_of_model(node, model)]


def _parse_metrics(text: str, address: str, model: ModelKey | None = None) -> dict[str, OfferedLoad]:
    """Returns the counters of each process behind one address, by an id of the process.

    The id is the time when a counter was created. It keeps a router with several addresses from being counted twice.
    """
    values_by_process: dict[str, dict[str, float]] = defaultdict(dict)
    for family in text_string_to_metric_families(text):
        if family.name.startswith("baton_offered_"):
            for sample in family.samples:
                # A router that discovers its models has series with no model too, which count no offered load.
                if sample.labels.get("model_name") == "" or not _is_of_model(sample.labels, model):
                    continue
                values_by_process[sample.labels.get(PROCESS_LABEL, "")][family.name] = sample.value
    if not values_by_process:
        raise ValueError("it does not serve the model" if model else "its /metrics are not those of a Baton router")
    counters = {}
    for process, values in values_by_process.items():
        process_id = f"{values.get('baton_offered_prompts_created', address)}/{process}"
        counters[process_id] = OfferedLoad(
            prompts=values["baton_offered_prompts"],
            cached_tokens=values["baton_offered_cached_tokens"],
            uncached_tokens=values["baton_offered_uncached_tokens"],
            sequences=values["baton_offered_answers"],
            output_tokens=values["baton_offered_answer_tokens"],
        )
    return counters
