"""The router's Prometheus metrics. Every label has a small, fixed set of values."""

from collections import Counter as Tally
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from router.cluster import Cluster
from router.usage import Usage

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    def __init__(self, cluster: Cluster, cluster_name: str) -> None:
        self._name = cluster_name
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_NodeCounts(cluster, cluster_name))

        def counter(name: str, help: str) -> Counter:
            return Counter(name, help, ["cluster"], registry=registry).labels(cluster_name)

        def histogram(name: str, help: str) -> Histogram:
            return Histogram(name, help, ["cluster"], registry=registry, buckets=_SECONDS).labels(cluster_name)

        self._requests = Counter(
            "baton_requests", "Requests, by how they ended.", ["cluster", "status"], registry=registry
        )
        self._failovers = Counter(
            "baton_failovers", "Streams that left a node, by cause.", ["cluster", "cause"], registry=registry
        )
        self._prompt_tokens = counter("baton_prompt_tokens", "Prompt tokens of the requests that were placed.")
        self._cached_tokens = counter("baton_cached_prompt_tokens", "Prompt tokens that no node had to compute.")
        self._generated_tokens = counter("baton_generation_tokens", "Tokens generated.")
        self._first_token = histogram(
            "baton_time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self._latency = histogram("baton_e2e_request_latency_seconds", "From arrival to the end of a whole answer.")

    def count_request(self, status: int) -> None:
        self._requests.labels(self._name, status).inc()

    def count_failover(self, cause: str) -> None:
        self._failovers.labels(self._name, cause).inc()

    def record_generation(self, usage: Usage, first_token_seconds: float | None, seconds: float | None) -> None:
        """A time is None if the answer did not get that far."""
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        self._generated_tokens.inc(usage.completion_tokens)
        if first_token_seconds is not None:
            self._first_token.observe(first_token_seconds)
        if seconds is not None:
            self._latency.observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _NodeCounts(Collector):
    def __init__(self, cluster: Cluster, cluster_name: str) -> None:
        self._cluster = cluster
        self._name = cluster_name

    def collect(self) -> Iterator[GaugeMetricFamily]:
        family = GaugeMetricFamily("baton_nodes", "Nodes that answer this router.", labels=["cluster", "role", "state"])
        counts = Tally((str(node.member.role), node.status.state) for node in self._cluster.nodes)
        for role in ("prefill", "decode"):
            for state in ("starting", "ready", "draining"):
                family.add_metric([self._name, role, state], counts[role, state])
        yield family
