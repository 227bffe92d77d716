"""The nodes' figures as metrics. A node's series last only as long as it answers, and every router has the same."""

import itertools
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from common_engine.protocol.wire import STEP_SECONDS_EDGES
from router.cluster import Cluster

_LABELS = ["cluster", "role", "node"]
_GAUGES = {
    "running": "Sequences that run.",
    "waiting": "Sequences that wait.",
    "blocks_total": "KV blocks in the pool.",
    "blocks_held": "KV blocks in use.",
    "blocks_cached": "KV blocks that are merely cached.",
    "blocks_swapped": "KV blocks in host memory.",
    "blocks_quarantined": "KV blocks that a transfer may still write to.",
}
_COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens computed.",
    "preemptions": "Sequences preempted.",
    "kv_bytes_received": "KV fetched from other nodes and the store.",
    "kv_bytes_sent": "KV lent to other nodes.",
    "kv_fetch_failures": "Fetches that failed.",
}
_TIERS = ("pool", "swap", "peer", "store", "prefill")


class NodeMetrics(Collector):
    def __init__(self, cluster: Cluster, cluster_name: str) -> None:
        self._cluster = cluster
        self._name = cluster_name

    def collect(self) -> Iterator[Metric]:
        yield self._node_counts()
        nodes = {
            (self._name, str(node.member.role), node.member.id): node.status for node in self._cluster.roster.answering
        }
        for kind, helps in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, help in helps.items():
                family = kind(f"baton_node_{name}", help, labels=_LABELS)
                for labels, status in nodes.items():
                    family.add_metric(labels, getattr(status.load, name))
                yield family
        hits = CounterMetricFamily(
            "baton_node_cache_hit_blocks", "Blocks not computed here.", labels=[*_LABELS, "tier"]
        )
        steps = HistogramMetricFamily("baton_node_step_seconds", "The length of a step.", labels=_LABELS)
        edges = [*map(str, STEP_SECONDS_EDGES), "+Inf"]
        for labels, status in nodes.items():
            for tier in _TIERS:
                hits.add_metric([*labels, tier], getattr(status.load, f"blocks_from_{tier}"))
            if status.steps.counts:
                buckets = list(zip(edges, itertools.accumulate(status.steps.counts), strict=False))
                steps.add_metric(labels, buckets, status.steps.total_seconds)
        yield from (hits, steps)

    def _node_counts(self) -> Metric:
        family = GaugeMetricFamily("baton_nodes", "Nodes that answer this router.", labels=["cluster", "role", "state"])
        counts = Counter((str(node.member.role), node.status.state) for node in self._cluster.roster.answering)
        for role, state in itertools.product(("prefill", "decode"), ("starting", "ready", "draining")):
            family.add_metric([self._name, role, state], counts[role, state])
        return family
