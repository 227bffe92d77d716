"""Reads the offered load and the nodes' costs from the routers."""

import socket
from typing import NamedTuple

import httpx
from prometheus_client.parser import text_string_to_metric_families

from common_engine.protocol.membership import Role
from common_engine.support.errors import StartupError, first_line
from router.autoscaler.config import ROLES, PlannerSettings
from router.metrics.offered_load import OfferedLoad
from router.placement.node_view import NodeCosts

_SECONDS = 5


class Reading(NamedTuple):
    counters: dict[str, OfferedLoad]  # by router
    ready: dict[Role, list[NodeCosts]]


class Routers:
    def __init__(self, settings: PlannerSettings) -> None:
        try:
            self._url = httpx.URL(settings.url)
        except httpx.InvalidURL as error:
            raise StartupError(f"--url is not valid ({error}).") from None
        headers = {"authorization": f"Bearer {settings.api_key[0]}"} if settings.api_key else {}
        self._client = httpx.Client(timeout=_SECONDS, trust_env=False, headers=headers)

    def read(self) -> Reading:
        """Raises OSError if no router answers. What one that is silent has counted comes with its next reading."""
        found = socket.getaddrinfo(self._url.host, None, type=socket.SOCK_STREAM)
        counters, nodes, failure = {}, None, "it has no address"
        for address in sorted({str(entry[4][0]) for entry in found}):
            try:
                name, offered = _parse(self._get(address, "/metrics").text)
                counters[name or address] = offered
                nodes = nodes or self._get(address, "/cluster").json()["nodes"]
            except (httpx.HTTPError, ValueError, KeyError) as error:
                failure = first_line(error)
        if nodes is None:
            raise OSError(f"no router answers at {self._url}: {failure}")
        ready = [node for node in nodes if node["state"] == "ready"]
        return Reading(counters, {role: [NodeCosts.of(n) for n in ready if n["role"] == role] for role in ROLES})

    def _get(self, address: str, path: str) -> httpx.Response:
        response = self._client.get(self._url.copy_with(host=address, path=path))
        if response.status_code == 401:
            raise ValueError("it wants an API key that it knows, so check --api-key")
        return response.raise_for_status()


def _parse(metrics: str) -> tuple[str, OfferedLoad]:
    """With a name for this run of this router, as one router may have several addresses."""
    families = {family.name: family.samples for family in text_string_to_metric_families(metrics)}
    name = (
        str(families["baton_offered_prompts_created"][0].value) if "baton_offered_prompts_created" in families else ""
    )
    return name, OfferedLoad(*(families[f"baton_offered_{field}"][0].value for field in OfferedLoad._fields))
