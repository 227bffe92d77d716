"""The router's Prometheus metrics. No label takes its values from what a client sends."""

import asyncio
import bisect
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from router.cluster.cluster import Cluster
from router.config import RouterSettings
from router.http.errors import CLIENT_LEFT
from router.http.memory import MemoryBudget
from router.metrics.node_metrics import NodeMetrics
from router.placement.estimates import Placement, PlacementRequest
from router.streams.stats import Timeline, Usage

_LONG_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
_SHORT_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_RATIO_BUCKETS = (0.02, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2)
_SHED_REASONS = ("ttft_slo", "tpot_slo", "others_slo", "queue_full", "memory_full", "clients_time_out")
_SLO_OUTCOMES = ("met", "missed", "shed", "failed")
_PREFIXED_LABELS = ("cluster", "node")
_LAG_PROBE_SECONDS = 0.5


class Metrics:
    def __init__(self, cluster: Cluster, settings: RouterSettings, memory: MemoryBudget) -> None:
        self._cluster_name = settings.cluster_name
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._node_metrics = NodeMetrics(cluster, settings.cluster_name)
        self._add_counters()
        self._add_histograms(settings)
        self._add_gauges(settings, memory)

    def count_request(self, status: int, error_code: str | None, key_name: str) -> None:
        if key_name:
            self._key_requests.labels(self._cluster_name, key_name, status).inc()
        self._requests.labels(self._cluster_name, status).inc()
        if error_code in self._sheds:
            self._sheds[error_code].inc()

    def count_usage(self, usage: Usage, key_name: str) -> None:
        self._prompt_tokens.inc(usage.prompt_tokens)
        self._cached_tokens.inc(usage.cached_tokens)
        self._generated_tokens.inc(usage.completion_tokens)
        if not key_name:
            return
        counts = {"prompt": usage.prompt_tokens, "cached": usage.cached_tokens, "completion": usage.completion_tokens}
        for kind, count in counts.items():
            self._key_tokens.labels(self._cluster_name, key_name, kind).inc(count)

    def count_offer(self, request: PlacementRequest, placement: Placement[Any]) -> None:
        """Adds a new request, admitted or shed, to the offered load that the autoscaler reads."""
        num_cached_tokens = placement.prefill_estimate.num_cached_tokens
        self._offered_prompts.inc()
        self._offered_cached_tokens.inc(num_cached_tokens)
        self._offered_uncached_tokens.inc(request.num_tokens - num_cached_tokens)
        self._offered_sequences.inc(request.num_choices)
        self._offered_output_tokens.inc(request.num_choices * request.expected_output_tokens)

    def record_latency(self, status: int, usage: Usage, timelines: list[Timeline], seconds: float) -> None:
        """Records a live request that has ended. It has one timeline for each of its prompts."""
        for timeline in timelines:
            if timeline.ttft is not None:
                self._ttft.observe(timeline.ttft)
                self._queue_time.observe(timeline.queue_seconds)
                self._transfer_time.observe(timeline.transfer_seconds)
            if timeline.tpot is not None:
                self._tpot.observe(timeline.tpot)
        if status == 200:
            self._e2e_latency.observe(seconds)
            if all(timeline.met_slo for timeline in timelines):
                self._slo_outcomes["met"].inc()
                self._goodput_tokens.inc(usage.completion_tokens)
            else:
                self._slo_outcomes["missed"].inc()
        elif status == CLIENT_LEFT and any(timeline.is_late(seconds) for timeline in timelines):
            self._slo_outcomes["missed"].inc()
        elif status == 429:
            self._slo_outcomes["shed"].inc()
        elif status >= 500:
            self._slo_outcomes["failed"].inc()

    async def watch_lag(self) -> NoReturn:
        while True:
            due = time.monotonic() + _LAG_PROBE_SECONDS
            await asyncio.sleep(_LAG_PROBE_SECONDS)
            self._lag.observe(max(time.monotonic() - due, 0))

    def collect(self) -> list[Metric]:
        """Returns this process's own series, without the nodes'."""
        return list(self._registry.collect())

    def render(self, router_families: Iterable[Metric]) -> bytes:
        """Returns the body of /metrics, which adds the nodes' series to these."""
        return generate_latest(WithPrefixedLabels([*router_families, *self._node_metrics.collect()]))

    def _add_counters(self) -> None:
        counter = self._counter
        counters = self._counters_by_label
        self._requests = Counter(
            "baton_requests", "Requests, by HTTP status.", ["cluster", "status"], registry=self._registry
        )
        self._key_requests = Counter(
            "baton_key_requests", "Requests, by API key.", ["cluster", "key", "status"], registry=self._registry
        )
        self._key_tokens = Counter(
            "baton_key_tokens", "Tokens, by API key.", ["cluster", "key", "kind"], registry=self._registry
        )
        self.failovers = counters("failovers", "Streams that left a node.", "cause", ("loss", "drain", "role"))
        self.placements = counters("placements", "Prompts placed.", "plan", ("local", "remote", "peer", "store"))
        self._sheds = counters("sheds", "Requests shed with status 429.", "reason", _SHED_REASONS)
        self._slo_outcomes = counters(
            "slo_requests", "Valid requests. Those that met their SLO are the goodput.", "outcome", _SLO_OUTCOMES
        )
        self._offered_prompts = counter("offered_prompts", "Prompts that arrived, shed ones included.")
        self._offered_cached_tokens = counter("offered_cached_tokens", "Offered prompt tokens predicted as cached.")
        self._offered_uncached_tokens = counter("offered_uncached_tokens", "Offered prompt tokens to be computed.")
        self._offered_sequences = counter("offered_answers", "Offered sequences: n for each prompt.")
        self._offered_output_tokens = counter("offered_answer_tokens", "Offered output tokens, as predicted.")
        self._goodput_tokens = counter("goodput_tokens", "Tokens generated for requests that met their SLO.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of the requests that were placed.")
        self._cached_tokens = counter("cached_prompt_tokens", "Prompt tokens that no node had to compute.")
        self._generated_tokens = counter("generation_tokens", "Tokens generated.")

    def _add_histograms(self, settings: RouterSettings) -> None:
        histogram = self._histogram
        ttft_buckets = _with_slo_edge(_LONG_BUCKETS, settings.slo_ttft_ms)
        tpot_buckets = _with_slo_edge(_SHORT_BUCKETS, settings.slo_tpot_ms)
        self._ttft = histogram("time_to_first_token_seconds", "Time from arrival to the first token.", ttft_buckets)
        self._tpot = histogram("time_per_output_token_seconds", "A request's mean inter-token latency.", tpot_buckets)
        self.inter_token_latency = histogram("inter_token_latency_seconds", "Time between two tokens.", tpot_buckets)
        self._e2e_latency = histogram("e2e_request_latency_seconds", "Time from arrival to the end.", _LONG_BUCKETS)
        self._queue_time = histogram("request_queue_time_seconds", "A prompt's time in nodes' queues.", _LONG_BUCKETS)
        self._transfer_time = histogram("kv_transfer_seconds", "Time that KV transfer added to TTFT.", _SHORT_BUCKETS)
        self.prediction_errors = histogram("ttft_prediction_error_ratio", "|predicted - real| / real.", _RATIO_BUCKETS)
        self._lag = histogram("event_loop_lag_seconds", "How late the event loop runs a timer.", _SHORT_BUCKETS)

    def _add_gauges(self, settings: RouterSettings, memory: MemoryBudget) -> None:
        memory_ratio = Gauge(
            "baton_request_memory_ratio",
            "The share of the memory budget that requests hold.",
            ["cluster"],
            registry=self._registry,
        )
        memory_ratio.labels(self._cluster_name).set_function(lambda: memory.used / memory.total)
        slos = Gauge("baton_slo_seconds", "The SLO that the flags set.", ["cluster", "limit"], registry=self._registry)
        for name, milliseconds in (("ttft", settings.slo_ttft_ms), ("tpot", settings.slo_tpot_ms)):
            if milliseconds:
                slos.labels(self._cluster_name, name).set(milliseconds / 1e3)

    def _counter(self, name: str, description: str) -> Counter:
        return Counter(f"baton_{name}", description, ["cluster"], registry=self._registry).labels(self._cluster_name)

    def _counters_by_label(self, name: str, description: str, label: str, values: Iterable[str]) -> dict[str, Counter]:
        counter = Counter(f"baton_{name}", description, ["cluster", label], registry=self._registry)
        return {value: counter.labels(self._cluster_name, value) for value in values}

    def _histogram(self, name: str, description: str, buckets: Sequence[float]) -> "QuickHistogram":
        histogram = QuickHistogram(f"baton_{name}", description, buckets, self._cluster_name)
        self._registry.register(histogram)
        return histogram


def _with_slo_edge(buckets: Sequence[float], slo_ms: float | None) -> Sequence[float]:
    """Adds a bucket edge at the SLO, so that the share of requests within it can be read exactly."""
    return sorted({*buckets, slo_ms / 1e3}) if slo_ms else buckets


class QuickHistogram(Collector):
    """A histogram for one thread. The library's takes locks, which cost a tenth of the router's time per token."""

    def __init__(self, name: str, description: str, buckets: Sequence[float], cluster_name: str) -> None:
        self._name = name
        self._description = description
        self._cluster_name = cluster_name
        self._edges = [*map(float, buckets), math.inf]
        self._counts = [0] * len(self._edges)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._edges, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._description, labels=["cluster"])
        buckets = zip(map(floatToGoString, self._edges), itertools.accumulate(self._counts), strict=True)
        family.add_metric([self._cluster_name], list(buckets), self._sum)
        yield family


class WithPrefixedLabels(Collector):
    """Repeats the `cluster` and `node` labels of some series as `baton_cluster` and `baton_node`.

    Scrapers often attach a `cluster` or `node` label of their own, and then rename or drop the one that was scraped.
    The dashboards and alerts therefore select by the prefixed labels.
    """

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            family.samples = [sample._replace(labels=_with_prefixed(sample.labels)) for sample in family.samples]
            yield family


def _with_prefixed(labels: dict[str, str]) -> dict[str, str]:
    return labels | {f"baton_{name}": labels[name] for name in _PREFIXED_LABELS if name in labels}
