"""Turns nodes' statuses into Prometheus metrics. A node serves its own, and a router those of all its nodes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.wire import STEP_SECONDS_EDGES
from common_engine.scheduler.step_time import StepTime

MODEL_LABELS = ["cluster", "model_name", "model_version"]
NODE_LABELS = [*MODEL_LABELS, "role", "node"]
# The keys are the values of `NODE_LABELS`.
Statuses = Mapping[tuple[str, ...], pb.NodeStatus]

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
_TIERS = ("pool", "swap", "peer", "store", "prefill")
_VLLM_COUNTERS = {
    "vllm:num_preemptions": "preemptions",
    "vllm:spec_decode_num_draft_tokens": "draft_tokens",
    "vllm:spec_decode_num_accepted_tokens": "draft_tokens_accepted",
}


def collect_status_metrics(statuses: Statuses) -> Iterator[Metric]:
    for kind, descriptions in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, description in descriptions.items():
            family = kind(f"baton_node_{name}", description, labels=NODE_LABELS)
            for labels, status in statuses.items():
                family.add_metric(labels, getattr(status.load, name))
            yield family
    hits = CounterMetricFamily(
        "baton_node_cache_hit_blocks",
        "KV blocks that were reused, by where they came from.",
        labels=[*NODE_LABELS, "tier"],
    )
    for labels, status in statuses.items():
        for tier in _TIERS:
            hits.add_metric([*labels, tier], getattr(status.load, f"blocks_from_{tier}"))
    yield hits
    yield from _expert_metrics({labels: status for labels, status in statuses.items() if status.HasField("experts")})
    yield from _step_metrics({labels: status for labels, status in statuses.items() if status.steps.counts})
    for vllm_name, name in _VLLM_COUNTERS.items():
        counter = CounterMetricFamily(vllm_name, _COUNTERS[name], labels=[*MODEL_LABELS, "engine"])
        for (*model_labels, _, node_id), status in statuses.items():
            counter.add_metric([*model_labels, node_id], getattr(status.load, name))
        yield counter


def vllm_gauges(
    labels: Mapping[str, str], statuses: Sequence[pb.NodeStatus], *, num_running: float, num_waiting: float
) -> Iterator[Metric]:
    """These are the gauges by which autoscalers and the Gateway API's endpoint picker judge a vLLM server."""
    num_blocks = sum(status.load.blocks_total for status in statuses)
    num_held_blocks = sum(status.load.blocks_held for status in statuses)
    yield gauge("vllm:num_requests_running", "Sequences that are running.", labels, num_running)
    yield gauge("vllm:num_requests_waiting", "Sequences that wait for a place in a batch.", labels, num_waiting)
    usage = num_held_blocks / num_blocks if num_blocks else 0
    yield gauge("vllm:kv_cache_usage_perc", "The share of the KV cache that is in use, from 0 to 1.", labels, usage)
    if num_blocks:
        config = {"block_size": str(statuses[0].block_size), "num_gpu_blocks": str(num_blocks)}
        yield gauge("vllm:cache_config_info", "The KV cache's size.", {**labels, **config}, 1)


def gauge(name: str, description: str, labels: Mapping[str, str], value: float) -> Metric:
    family = GaugeMetricFamily(name, description, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


def _expert_metrics(statuses: Statuses) -> list[Metric]:
    imbalance = GaugeMetricFamily(
        "baton_node_expert_imbalance", "The busiest expert-parallel worker's tokens over the mean.", labels=NODE_LABELS
    )
    moved = CounterMetricFamily(
        "baton_node_experts_moved", "Experts copied into the workers' slots.", labels=NODE_LABELS
    )
    for labels, status in statuses.items():
        imbalance.add_metric(labels, status.experts.imbalance)
        moved.add_metric(labels, status.experts.moved)
    return [imbalance, moved]


def _step_metrics(statuses: Statuses) -> list[Metric]:
    durations = HistogramMetricFamily("baton_node_step_seconds", "The duration of a step.", labels=NODE_LABELS)
    tokens = CounterMetricFamily("baton_node_step_tokens", "Tokens computed in all steps.", labels=NODE_LABELS)
    saturation = GaugeMetricFamily(
        "baton_node_saturation_tokens", "The number of tokens from which a step is compute-bound.", labels=NODE_LABELS
    )
    edges = [*map(str, STEP_SECONDS_EDGES), "+Inf"]
    for labels, status in statuses.items():
        steps = status.steps
        buckets = list(zip(edges, itertools.accumulate(steps.counts), strict=False))
        durations.add_metric(labels, buckets, steps.total_seconds)
        tokens.add_metric(labels, steps.total_tokens)
        saturation_tokens = StepTime.from_message(status.step_time).saturation_tokens
        saturation.add_metric(labels, min(saturation_tokens, status.capacity.max_num_batched_tokens))
    return [durations, tokens, saturation]
