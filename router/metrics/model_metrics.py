"""The metrics of the requests for one version of a model. No label takes its values from what a client sends."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import GaugeMetricFamily, Metric

from router.config import SloSettings
from router.http.errors import CLIENT_LEFT
from router.metrics.series import LONG_BUCKETS, SHORT_BUCKETS, SeriesGroup
from router.placement.estimates import Placement, PlacementRequest
from router.streams.stats import Timeline, Usage

_RATIO_BUCKETS = (0.02, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2)
_TOKEN_BUCKETS = tuple(digit * 10**power for power in range(7) for digit in (1, 2, 5))
_SHED_REASONS = ("ttft_slo", "tpot_slo", "others_slo", "queue_full", "memory_full", "clients_time_out")
_SLO_OUTCOMES = ("met", "missed", "shed", "failed")


class ModelMetrics:
    def __init__(self, labels: Mapping[str, str], slo: SloSettings) -> None:
        self.labels = labels
        self._slo = slo
        self._series = SeriesGroup(labels)
        self._vllm_series = SeriesGroup(labels, prefix="vllm:")
        self._add_vllm_series()
        self._add_counters()
        self._add_histograms(slo)

    def set_slo(self, slo: SloSettings) -> None:
        """The histograms keep their buckets, since a change would break their series."""
        self._slo = slo

    def count_request(self, status: int, error_code: str | None, key_name: str) -> None:
        if key_name:
            self._key_requests(key_name, status).inc()
        self._requests(status).inc()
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
            self._key_tokens(key_name, kind).inc(count)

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
                self._record_choices(timeline, status)
            if timeline.tpot is not None:
                self._tpot.observe(timeline.tpot)
        if status == 200:
            self._e2e_latency.observe(seconds)
        outcome = slo_outcome(status, timelines, seconds)
        if outcome:
            self._slo_outcomes[outcome].inc()
        if outcome == "met":
            self._goodput_tokens.inc(usage.completion_tokens)

    def collect(self) -> Iterator[Metric]:
        yield from self._series.registry.collect()
        yield from self._vllm_series.registry.collect()
        slos = GaugeMetricFamily("baton_slo_seconds", "The model's SLO.", labels=[*self.labels, "limit"])
        for name, milliseconds in (("ttft", self._slo.slo_ttft_ms), ("tpot", self._slo.slo_tpot_ms)):
            if milliseconds:
                slos.add_metric([*self.labels.values(), name], milliseconds / 1e3)
        yield slos

    def _record_choices(self, timeline: Timeline, status: int) -> None:
        """vLLM counts each choice as a request."""
        assert timeline.ttft is not None
        prefill_seconds = max(timeline.ttft - timeline.queue_seconds, 0)
        unfinished_reason = {200: "stop", CLIENT_LEFT: "abort"}.get(status, "error")
        for choice in timeline.choices:
            decode_seconds = choice.last_token - choice.first_token
            reason = choice.finish_reason or unfinished_reason
            self._finish_reasons["stop" if reason == "tool_calls" else reason].inc()
            self._prompt_lengths.observe(timeline.num_prompt_tokens)
            self._output_lengths.observe(choice.num_tokens)
            self._prefill_time.observe(prefill_seconds)
            self._decode_time.observe(decode_seconds)
            self._inference_time.observe(prefill_seconds + decode_seconds)
        self._longest_outputs.observe(max(choice.num_tokens for choice in timeline.choices))

    def _add_vllm_series(self) -> None:
        """These exist only under vLLM's names. router/metrics/vllm_metrics.py has those that Baton has too."""
        histogram = self._vllm_series.histogram
        self._finish_reasons = self._vllm_series.counters(
            "request_success", "Choices that have ended.", "finished_reason", ("stop", "length", "abort", "error")
        )
        self._prompt_lengths = histogram("request_prompt_tokens", "A prompt's tokens.", _TOKEN_BUCKETS)
        self._output_lengths = histogram("request_generation_tokens", "A choice's tokens.", _TOKEN_BUCKETS)
        self._longest_outputs = histogram(
            "request_max_num_generation_tokens", "The tokens of a prompt's longest choice.", _TOKEN_BUCKETS
        )
        self._prefill_time = histogram("request_prefill_time_seconds", "TTFT less the time in queues.", LONG_BUCKETS)
        self._decode_time = histogram("request_decode_time_seconds", "From the first token to the last.", LONG_BUCKETS)
        self._inference_time = histogram("request_inference_time_seconds", "Prefill and decode.", LONG_BUCKETS)

    def _add_counters(self) -> None:
        counter = self._series.counter
        counters = self._series.counters
        self._requests = self._series.counter_family("requests", "Requests, by HTTP status.", "status")
        self._key_requests = self._series.counter_family("key_requests", "Requests, by API key.", "key", "status")
        self._key_tokens = self._series.counter_family("key_tokens", "Tokens, by API key.", "key", "kind")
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

    def _add_histograms(self, slo: SloSettings) -> None:
        histogram = self._series.histogram
        ttft_buckets = _with_slo_edge(LONG_BUCKETS, slo.slo_ttft_ms)
        tpot_buckets = _with_slo_edge(SHORT_BUCKETS, slo.slo_tpot_ms)
        self._ttft = histogram("time_to_first_token_seconds", "Time from arrival to the first token.", ttft_buckets)
        self._tpot = histogram("time_per_output_token_seconds", "A request's mean inter-token latency.", tpot_buckets)
        self.inter_token_latency = histogram("inter_token_latency_seconds", "Time between two tokens.", tpot_buckets)
        self._e2e_latency = histogram("e2e_request_latency_seconds", "Time from arrival to the end.", LONG_BUCKETS)
        self._queue_time = histogram("request_queue_time_seconds", "A prompt's time in nodes' queues.", LONG_BUCKETS)
        self._transfer_time = histogram("kv_transfer_seconds", "Time that KV transfer added to TTFT.", SHORT_BUCKETS)
        self.prediction_errors = histogram("ttft_prediction_error_ratio", "|predicted - real| / real.", _RATIO_BUCKETS)


def slo_outcome(status: int, timelines: Sequence[Timeline], seconds: float) -> str | None:
    """Returns None for a request that says nothing of the SLO: an invalid one, or one whose client left early."""
    if status == 200:
        return "met" if all(timeline.met_slo for timeline in timelines) else "missed"
    if status == CLIENT_LEFT:
        return "missed" if any(timeline.is_late(seconds) for timeline in timelines) else None
    if status == 429:
        return "shed"
    return "failed" if status >= 500 else None


def _with_slo_edge(buckets: Sequence[float], slo_ms: float | None) -> Sequence[float]:
    """Adds a bucket edge at the SLO, so that the share of requests within it can be read exactly."""
    return sorted({*buckets, slo_ms / 1e3}) if slo_ms else buckets
