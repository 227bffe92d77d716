"""The nodes' figures as metrics. A node's series last only as long as it answers, and are the same on its routers."""

import itertools
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from common_engine.protocol.wire import STEP_SECONDS_EDGES
from router.cluster.cluster import Cluster
from router.cluster.remote_node import RemoteNode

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
    "draft_tokens": "Drafts that were tried.",
    "draft_tokens_accepted": "Drafts that were accepted.",
    "adapter_loads": "Adapters loaded on demand.",
}
_TIERS = ("pool", "swap", "peer", "store", "prefill")


class NodeMetrics(Collector):
    def __init__(self, cluster: Cluster, cluster_name: str) -> None:
        self._cluster = cluster
        self._name = cluster_name

    def collect(self) -> Iterator[Metric]:
        yield self._node_counts()
        # A draining node may share its id with the one that replaces it. Then the series are the new node's.
        answering = sorted(self._cluster.roster.answering, key=lambda node: not node.draining)
        everyone = {(self._name, str(node.member.role), node.member.id): node for node in answering}
        yield _exclusions(everyone)
        nodes = {labels: node for labels, node in everyone.items() if not node.exclusion}
        for kind, helps in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, help in helps.items():
                family = kind(f"baton_node_{name}", help, labels=_LABELS)
                for labels, node in nodes.items():
                    family.add_metric(labels, getattr(node.status.load, name))
                yield family
        hits = CounterMetricFamily(
            "baton_node_cache_hit_blocks", "Blocks not computed here.", labels=[*_LABELS, "tier"]
        )
        for labels, node in nodes.items():
            for tier in _TIERS:
                hits.add_metric([*labels, tier], getattr(node.status.load, f"blocks_from_{tier}"))
        yield hits
        yield from _step_metrics({labels: node for labels, node in nodes.items() if node.status.steps.counts})

    def _node_counts(self) -> Metric:
        family = GaugeMetricFamily("baton_nodes", "Nodes that answer this router.", labels=["cluster", "role", "state"])
        counts = Counter((str(node.member.role), node.state) for node in self._cluster.roster.answering)
        for role, state in itertools.product(("prefill", "decode"), ("starting", "ready", "draining", "excluded")):
            family.add_metric([self._name, role, state], counts[role, state])
        return family


def _exclusions(nodes: dict[tuple[str, str, str], RemoteNode]) -> Metric:
    family = GaugeMetricFamily(
        "baton_node_excluded", "1 for a node that does not run the router's model.", labels=[*_LABELS, "reason"]
    )
    for labels, node in nodes.items():
        if node.exclusion and node.state == "excluded":
            family.add_metric([*labels, node.exclusion.kind], 1)
    return family


def _step_metrics(nodes: dict[tuple[str, str, str], RemoteNode]) -> list[Metric]:
    lengths = HistogramMetricFamily("baton_node_step_seconds", "The length of a step.", labels=_LABELS)
    tokens = CounterMetricFamily("baton_node_step_tokens", "Tokens computed in all steps.", labels=_LABELS)
    saturation = GaugeMetricFamily(
        "baton_node_saturation_tokens", "The size from which a step is bound by arithmetic.", labels=_LABELS
    )
    edges = [*map(str, STEP_SECONDS_EDGES), "+Inf"]
    for labels, node in nodes.items():
        steps = node.status.steps
        lengths.add_metric(
            labels, list(zip(edges, itertools.accumulate(steps.counts), strict=False)), steps.total_seconds
        )
        tokens.add_metric(labels, steps.total_tokens)
        saturation.add_metric(labels, min(node.own_step_time.saturation_tokens, node.capacity.max_num_batched_tokens))
    return [lengths, tokens, saturation]
