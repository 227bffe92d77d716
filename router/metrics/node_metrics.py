"""The nodes' statistics as Prometheus metrics.

They come from each node's last status. So every router exports the same values, and only while the node is reachable.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from common_engine.protocol.wire import STEP_SECONDS_EDGES
from router.cluster.remote_node import RemoteNode
from router.models.context import ServedModelContext

_MODEL_LABELS = ["cluster", "model_name", "model_version"]
_LABELS = [*_MODEL_LABELS, "role", "node"]
_GAUGES = {
    "running": "Sequences that are running.",
    "waiting": "Sequences that are waiting.",
    "blocks_total": "Blocks in the KV cache.",
    "blocks_held": "KV blocks in use.",
    "blocks_cached": "KV blocks that only the prefix cache holds.",
    "blocks_swapped": "KV blocks in host memory.",
    "blocks_quarantined": "KV blocks that a transfer may still write to.",
}
_COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens computed.",
    "preemptions": "Sequences preempted.",
    "kv_bytes_received": "Bytes of KV fetched from other nodes and the store.",
    "kv_bytes_sent": "Bytes of KV sent to other nodes.",
    "kv_fetch_failures": "KV fetches that failed.",
    "draft_tokens": "Draft tokens that were verified.",
    "draft_tokens_accepted": "Draft tokens that were accepted.",
    "adapter_loads": "LoRA adapters loaded on demand.",
    "media_encoded": "Images and windows of audio that were encoded.",
    "media_from_cache": "Images and windows of audio whose embeddings were in the encoder cache.",
    "media_from_peer": "Images and windows of audio whose embeddings came from another node.",
    "media_fetch_failures": "Fetches of embeddings that failed.",
}
_NodesByLabels = dict[tuple[str, ...], RemoteNode]
_TIERS = ("pool", "swap", "peer", "store", "prefill")


def collect_node_metrics(model: ServedModelContext) -> Iterator[Metric]:
    yield _model_info(model)
    yield count_nodes(model.metrics.labels, model.cluster.snapshot.reachable)
    # A draining node may share its id with the one that replaces it. The new one sorts last, so it wins.
    reachable = sorted(model.cluster.snapshot.reachable, key=lambda node: not node.draining)
    all_nodes = {(*model.metrics.labels.values(), str(node.role), node.member.id): node for node in reachable}
    yield _exclusions(all_nodes)
    nodes = {labels: node for labels, node in all_nodes.items() if not node.exclusion}
    for kind, descriptions in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, description in descriptions.items():
            family = kind(f"baton_node_{name}", description, labels=_LABELS)
            for labels, node in nodes.items():
                family.add_metric(labels, getattr(node.status.load, name))
            yield family
    hits = CounterMetricFamily(
        "baton_node_cache_hit_blocks",
        "KV blocks that were reused, by where they came from.",
        labels=[*_LABELS, "tier"],
    )
    for labels, node in nodes.items():
        for tier in _TIERS:
            hits.add_metric([*labels, tier], getattr(node.status.load, f"blocks_from_{tier}"))
    yield hits
    yield from _expert_metrics({labels: node for labels, node in nodes.items() if node.status.HasField("experts")})
    yield from _step_metrics({labels: node for labels, node in nodes.items() if node.status.steps.counts})


def _model_info(model: ServedModelContext) -> Metric:
    labels = [*_MODEL_LABELS, "system_fingerprint"]
    family = GaugeMetricFamily("baton_model_info", "1 for the weights that serve a model's version.", labels=labels)
    if model.system_fingerprint:
        family.add_metric([*model.metrics.labels.values(), model.system_fingerprint], 1)
    return family


def count_nodes(model_labels: Mapping[str, str], nodes: Iterable[RemoteNode]) -> Metric:
    family = GaugeMetricFamily(
        "baton_nodes", "Nodes that this router can reach.", labels=[*_MODEL_LABELS, "role", "state"]
    )
    counts = Counter((str(node.role), node.state) for node in nodes)
    has_encode_pool = any(role == "encode" for role, _ in counts)
    roles = ("encode", "prefill", "decode") if has_encode_pool else ("prefill", "decode")
    for role, state in itertools.product(roles, ("starting", "ready", "draining", "excluded")):
        family.add_metric([*model_labels.values(), role, state], counts[role, state])
    return family


def _exclusions(nodes: _NodesByLabels) -> Metric:
    family = GaugeMetricFamily(
        "baton_node_excluded", "1 for a node that does not run the router's model.", labels=[*_LABELS, "reason"]
    )
    for labels, node in nodes.items():
        if node.exclusion and node.state == "excluded":
            family.add_metric([*labels, node.exclusion.kind], 1)
    return family


def _expert_metrics(nodes: _NodesByLabels) -> list[Metric]:
    imbalance = GaugeMetricFamily(
        "baton_node_expert_imbalance", "The busiest expert-parallel worker's tokens over the mean.", labels=_LABELS
    )
    moved = CounterMetricFamily("baton_node_experts_moved", "Experts copied into the workers' slots.", labels=_LABELS)
    for labels, node in nodes.items():
        imbalance.add_metric(labels, node.status.experts.imbalance)
        moved.add_metric(labels, node.status.experts.moved)
    return [imbalance, moved]


def _step_metrics(nodes: _NodesByLabels) -> list[Metric]:
    durations = HistogramMetricFamily("baton_node_step_seconds", "The duration of a step.", labels=_LABELS)
    tokens = CounterMetricFamily("baton_node_step_tokens", "Tokens computed in all steps.", labels=_LABELS)
    saturation = GaugeMetricFamily(
        "baton_node_saturation_tokens", "The number of tokens from which a step is compute-bound.", labels=_LABELS
    )
    edges = [*map(str, STEP_SECONDS_EDGES), "+Inf"]
    for labels, node in nodes.items():
        steps = node.status.steps
        buckets = list(zip(edges, itertools.accumulate(steps.counts), strict=False))
        durations.add_metric(labels, buckets, steps.total_seconds)
        tokens.add_metric(labels, steps.total_tokens)
        saturation_tokens = node.reported_step_time.saturation_tokens
        saturation.add_metric(labels, min(saturation_tokens, node.capacity.max_num_batched_tokens))
    return [durations, tokens, saturation]
