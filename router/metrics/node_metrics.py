"""The nodes' statistics as Prometheus metrics.

They come from each node's last status. So every router exports the same values, and only while the node is reachable.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily, Metric

from common_engine.node.metrics import MODEL_LABELS, NODE_LABELS, collect_status_metrics
from router.cluster.remote_node import RemoteNode
from router.models.context import ServedModelContext

_NodesByLabels = dict[tuple[str, ...], RemoteNode]


def collect_node_metrics(model: ServedModelContext) -> Iterator[Metric]:
    yield _model_info(model)
    yield count_nodes(model.metrics.labels, model.cluster.snapshot.reachable)
    # A draining node may share its id with the one that replaces it. The new one sorts last, so it wins.
    reachable = sorted(model.cluster.snapshot.reachable, key=lambda node: not node.draining)
    all_nodes = {(*model.metrics.labels.values(), str(node.role), node.member.id): node for node in reachable}
    yield _exclusions(all_nodes)
    yield from collect_status_metrics({labels: node.status for labels, node in all_nodes.items() if not node.exclusion})


def _model_info(model: ServedModelContext) -> Metric:
    labels = [*MODEL_LABELS, "system_fingerprint"]
    family = GaugeMetricFamily("baton_model_info", "1 for the weights that serve a model's version.", labels=labels)
    if model.system_fingerprint:
        family.add_metric([*model.metrics.labels.values(), model.system_fingerprint], 1)
    return family


def count_nodes(model_labels: Mapping[str, str], nodes: Iterable[RemoteNode]) -> Metric:
    family = GaugeMetricFamily(
        "baton_nodes", "Nodes that this router can reach.", labels=[*MODEL_LABELS, "role", "state"]
    )
    counts = Counter((str(node.role), node.state) for node in nodes)
    has_encode_pool = any(role == "encode" for role, _ in counts)
    roles = ("encode", "prefill", "decode") if has_encode_pool else ("prefill", "decode")
    for role, state in itertools.product(roles, ("starting", "ready", "draining", "excluded")):
        family.add_metric([*model_labels.values(), role, state], counts[role, state])
    return family


def _exclusions(nodes: _NodesByLabels) -> Metric:
    family = GaugeMetricFamily(
        "baton_node_excluded", "1 for a node that does not run the router's model.", labels=[*NODE_LABELS, "reason"]
    )
    for labels, node in nodes.items():
        if node.exclusion and node.state == "excluded":
            family.add_metric([*labels, node.exclusion.kind], 1)
    return family
