"""The router's metrics under vLLM's names, so that what was made to watch a vLLM server can watch a router.

Each router process reports only its own requests, as each vLLM server does. So the series in this file may be added up.
The counters of each engine are not among them. They come with the nodes' metrics, and every router repeats them.
"""

import time
from collections.abc import Iterable, Iterator

from prometheus_client.core import Metric

from common_engine.node.metrics import gauge, vllm_gauges
from router.models.context import ServedModelContext

# These series of Baton's have vLLM's meaning already.
_VLLM_NAMES = {
    "baton_prompt_tokens": ("vllm:prompt_tokens", "vllm:prefix_cache_queries"),
    "baton_cached_prompt_tokens": ("vllm:prompt_tokens_cached", "vllm:prefix_cache_hits"),
    "baton_generation_tokens": ("vllm:generation_tokens",),
    "baton_time_to_first_token_seconds": ("vllm:time_to_first_token_seconds",),
    "baton_inter_token_latency_seconds": ("vllm:inter_token_latency_seconds",),
    "baton_time_per_output_token_seconds": ("vllm:request_time_per_output_token_seconds",),
    "baton_e2e_request_latency_seconds": ("vllm:e2e_request_latency_seconds",),
    "baton_request_queue_time_seconds": ("vllm:request_queue_time_seconds",),
}


def with_vllm_names(families: Iterable[Metric]) -> Iterator[Metric]:
    """Adds a copy of each family that vLLM has too. vLLM's series all have a model, so those with none are left out."""
    for family in families:
        has_vllm_name = family.name.startswith("vllm:")
        if not has_vllm_name:
            yield family
        for name in [family.name] if has_vllm_name else _VLLM_NAMES.get(family.name, ()):
            copy = Metric(name, family.documentation, family.type)
            for sample in family.samples:
                if sample.labels["model_name"]:
                    copy.add_sample(name + sample.name.removeprefix(family.name), sample.labels, sample.value)
            yield copy


def collect_vllm_gauges(model: ServedModelContext) -> Iterator[Metric]:
    """Each request is on one decode node, also while its prompt is computed elsewhere, so only those are counted."""
    snapshot = model.cluster.snapshot
    num_own = 0
    num_waiting = 0.0
    for node in {*snapshot.decode_nodes, *snapshot.draining}:
        load = node.load
        num_own += load.num_own_sequences
        # A node does not say whose sequences wait, so they are taken to be each router's in proportion.
        own_share = load.num_own_sequences / max(load.num_sequences, 1)
        num_waiting += min(node.status.load.waiting * own_share, load.num_own_sequences)
    yield from vllm_gauges(
        model.metrics.labels,
        [node.status for node in snapshot.decode_nodes],
        num_running=num_own - round(num_waiting),
        num_waiting=round(num_waiting) + model.dispatcher.num_paused_sequences,
    )
    if num_slots := sum(node.status.adapters.slots for node in snapshot.decode_nodes):
        yield _lora_info(model, num_slots)


def _lora_info(model: ServedModelContext, num_slots: int) -> Metric:
    running, waiting = model.dispatcher.adapters_in_use()
    adapters = model.cluster.adapters
    labels = {
        "max_lora": str(num_slots),
        "running_lora_adapters": ",".join(name for name, digest in adapters.items() if digest in running),
        "waiting_lora_adapters": ",".join(name for name, digest in adapters.items() if digest in waiting),
    }
    # As in vLLM, the value is the time, by which a reader finds the newest series.
    description = "The adapters that requests use now."
    return gauge("vllm:lora_requests_info", description, {**model.metrics.labels, **labels}, time.time())
