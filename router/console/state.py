"""Gathers what the console shows: each model with its SLO and its nodes, and the recent requests."""

from collections.abc import Sequence

import numpy as np

from router.api.interface import Json
from router.cluster.remote_node import RemoteNode
from router.console.recent_requests import MAX_SHOWN, WINDOW_SECONDS, Sample
from router.models.context import ServedModelContext
from router.services import Services

_LOAD_FIELDS = (
    *("running", "waiting", "blocks_total", "blocks_held", "blocks_cached"),
    *("kv_bytes_sent", "kv_bytes_received", "kv_fetch_failures"),
)


async def collect_state(services: Services) -> Json:
    """It takes each node's last status, so any number of open pages add no load to the nodes."""
    reports = [services.recent_requests.report()]
    if services.siblings:
        reports += await services.siblings.collect_recent_requests()
    requests = sorted((each for report in reports for each in report["requests"]), key=lambda each: -each["arrived_at"])
    return {
        "cluster": services.settings.cluster_name,
        "window_seconds": WINDOW_SECONDS,
        "models": [_describe_model(model, reports) for model in services.models],
        "requests": requests[:MAX_SHOWN],
    }


def _describe_model(model: ServedModelContext, reports: Sequence[Json]) -> Json:
    samples = []
    goodput = 0.0
    for report in reports:
        own = [sample for sample in map(Sample._make, report["samples"]) if sample.model == model.title]
        goodput += sum(sample.met_slo for sample in own) / max(report["seconds"], 1)
        samples += own
    return {
        "title": model.title,
        "is_ready": model.cluster.healthy,
        "can_generate": "generate" in model.input_processor.tasks,
        "has_chat_template": model.input_processor.has_chat_template,
        "slo_ttft_ms": model.policy.slo_ttft_ms,
        "slo_ttft_ms_per_1k_tokens": model.policy.slo_ttft_ms_per_1k_tokens,
        "slo_tpot_ms": model.policy.slo_tpot_ms,
        "goodput": goodput,
        "attainment": sum(sample.met_slo for sample in samples) / len(samples) if samples else None,
        "ttft_ms": _percentiles([sample.ttft for sample in samples if sample.ttft is not None]),
        "tpot_ms": _percentiles([sample.tpot for sample in samples if sample.tpot is not None]),
        "nodes": [_describe_node(node) for node in model.cluster.known_nodes],
    }


def _percentiles(seconds: Sequence[float]) -> Json | None:
    if not seconds:
        return None
    median, p90 = np.percentile(seconds, [50, 90]).tolist()
    return {"p50": 1e3 * median, "p90": 1e3 * p90}


def _describe_node(node: RemoteNode) -> Json:
    return {
        "start_id": node.member.start_id,
        "id": node.member.id,
        "role": node.role,
        "state": node.state if node.is_reachable else "unreachable",
        "reason": node.exclusion.reason if node.exclusion else None,
        **{name: getattr(node.status.load, name) for name in _LOAD_FIELDS},
    }
