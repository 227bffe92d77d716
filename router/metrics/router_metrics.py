"""The router's Prometheus metrics. Every label has a small, fixed set of values."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from router.cluster.cluster import Cluster
from router.config import RouterSettings
from router.http.memory import MemoryBudget
from router.http.responses import CLIENT_LEFT
from router.metrics.histogram import QuickHistogram
from router.metrics.labels import WithPrefixedLabels
from router.metrics.node_metrics import NodeMetrics
from router.metrics.offered_load import OfferedLoad
from router.placement.policy import Placement, PlacementRequest
from router.streams.timeline import Timeline
from router.streams.usage import Usage

_LONG = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_SHORT = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_RATIOS = (0.02, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2)
_LAG_PROBE_SECONDS = 0.5


class Metrics:
    def __init__(self, cluster: Cluster, settings: RouterSettings, memory: MemoryBudget) -> None:
        self._cluster_name = settings.cluster_name
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(NodeMetrics(cluster, settings.cluster_name))
        self._requests = Counter(
            "baton_requests", "Requests, by how they ended.", ["cluster", "status"], registry=self._registry
        )
        self._add_counters()
        self._add_histograms(settings)
        held = Gauge(
            "baton_request_memory_ratio",
            "The share of the memory budget that requests hold.",
            ["cluster"],
            registry=self._registry,
        )
        held.labels(self._cluster_name).set_function(lambda: memory.used / memory.total)
        limits = Gauge(
            "baton_slo_seconds", "The SLO that the flags set.", ["cluster", "limit"], registry=self._registry
        )
        for name, milliseconds in (("ttft", settings.slo_ttft_ms), ("tpot", settings.slo_tpot_ms)):
            if milliseconds:
                limits.labels(self._cluster_name, name).set(milliseconds / 1e3)

    def _add_counters(self) -> None:
        counter = self._counter
        split = self._split_counter
        self.failovers = split("failovers", "Streams that left a node.", "cause", ("loss", "drain"))
        self.placements = split("placements", "Prompts placed.", "plan", ("local", "remote", "peer", "store"))
        reasons = ("ttft_slo", "tpot_slo", "others_slo", "queue_full", "memory_full", "clients_time_out")
        self._sheds = split("sheds", "Requests refused with 429.", "reason", reasons)
        outcomes = ("met", "missed", "shed", "failed")
        self._outcomes = split(
            "slo_requests", "Valid requests. Those that met their SLO are the goodput.", "outcome", outcomes
        )
        helps = {
            "prompts": "Prompts asked for, shed ones included.",
            "cached_tokens": "Their tokens that were expected to be cached.",
            "uncached_tokens": "The rest of their tokens.",
            "answers": "Their choices.",
            "answer_tokens": "The tokens that those were expected to have.",
        }
        self._offered = [counter(f"offered_{name}", helps[name]) for name in OfferedLoad._fields]
        self._good_tokens = counter("goodput_tokens", "Tokens generated for requests that met their SLO.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of the requests that were placed.")
        self._cached_tokens = counter("cached_prompt_tokens", "Prompt tokens that no node had to compute.")
        self._generated_tokens = counter("generation_tokens", "Tokens generated.")

    def _add_histograms(self, settings: RouterSettings) -> None:
        histogram = self._histogram
        ttft = settings.slo_ttft_ms
        tpot = settings.slo_tpot_ms
        self._ttft = histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token.", _LONG, ttft
        )
        self._tpot = histogram("time_per_output_token_seconds", "An answer's mean gap between tokens.", _SHORT, tpot)
        self.token_gaps = histogram("inter_token_latency_seconds", "Each gap between two tokens.", _SHORT, tpot)
        self._latency = histogram("e2e_request_latency_seconds", "From arrival to the end of a whole answer.", _LONG)
        self._queue = histogram("request_queue_time_seconds", "A prompt's wait on its nodes.", _LONG)
        self._transfer = histogram("kv_transfer_seconds", "What moving KV added before the first token.", _SHORT)
        self.prediction_errors = histogram("ttft_prediction_error_ratio", "|predicted - real| / real.", _RATIOS)
        self._lag = histogram("event_loop_lag_seconds", "How late the router's event loop runs a timer.", _SHORT)

    def count_request(self, status: int, error_code: str | None) -> None:
        self._requests.labels(self._cluster_name, status).inc()
        if error_code in self._sheds:
            self._sheds[error_code].inc()

    def count_offer(self, demand: PlacementRequest, plan: Placement[Any]) -> None:
        cached = plan.computing.cached_tokens
        answers = demand.choices
        offered = OfferedLoad(1, cached, demand.tokens - cached, answers, answers * demand.answer_tokens)
        for counter, amount in zip(self._offered, offered, strict=True):
            counter.inc(amount)

    def record_generation(self, status: int, usage: Usage, timelines: list[Timeline], seconds: float) -> None:
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        self._generated_tokens.inc(usage.completion_tokens)
        for timeline in timelines:
            if timeline.ttft is not None:
                self._ttft.observe(timeline.ttft)
                self._queue.observe(timeline.queue_seconds)
                self._transfer.observe(timeline.transfer_seconds)
            if timeline.tpot is not None:
                self._tpot.observe(timeline.tpot)
        if status == 200:
            self._latency.observe(seconds)
            met = all(timeline.met_slo for timeline in timelines)
            self._outcomes["met" if met else "missed"].inc()
            self._good_tokens.inc(usage.completion_tokens * met)
        elif status == CLIENT_LEFT and any(timeline.is_late(seconds) for timeline in timelines):
            self._outcomes["missed"].inc()
        elif status == 429 or status >= 500:
            self._outcomes["shed" if status == 429 else "failed"].inc()

    async def watch_lag(self) -> NoReturn:
        while True:
            due = time.monotonic() + _LAG_PROBE_SECONDS
            await asyncio.sleep(_LAG_PROBE_SECONDS)
            self._lag.observe(max(time.monotonic() - due, 0))

    def render(self) -> bytes:
        return generate_latest(WithPrefixedLabels(self._registry))

    def _counter(self, name: str, help: str) -> Counter:
        return Counter(f"baton_{name}", help, ["cluster"], registry=self._registry).labels(self._cluster_name)

    def _split_counter(self, name: str, help: str, label: str, values: Iterable[str]) -> dict[str, Counter]:
        counter = Counter(f"baton_{name}", help, ["cluster", label], registry=self._registry)
        return {value: counter.labels(self._cluster_name, value) for value in values}

    def _histogram(self, name: str, help: str, edges: Sequence[float], slo_ms: float | None = None) -> QuickHistogram:
        buckets = sorted({*edges, slo_ms / 1e3} if slo_ms else edges)
        self._registry.register(histogram := QuickHistogram(f"baton_{name}", help, buckets, self._cluster_name))
        return histogram
