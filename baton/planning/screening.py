"""Estimates in closed form the rate that a pool can serve, so that only the best deployments need be simulated.

It works on the load's mean lengths.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from baton.simulation.costs import SimulatedCosts
from baton.simulation.load import SEGMENT_TOKENS, Arrival
from baton.simulation.search import SLO_TARGET
from common_engine.scheduler.step_time import AttentionWindow, StepWork
from common_engine.scheduler.token_budget import AMPLE_SATURATIONS, TPOT_SHARE
from router.placement.admission import MAX_SLO_RATIO
from router.slo import Slo

_NUM_BISECTIONS = 12
_NUM_CACHED_PROMPTS = 1000
# A load comes in bursts, so on average a node can be filled only to this share.
_MAX_OCCUPANCY = 0.9
_STEPS_QUEUED_IN_LOCKSTEP = 3


class Estimate(NamedTuple):
    rate: float  # requests a second, for the whole pool
    limit: str  # what keeps the rate from rising
    num_sequences: float = 0  # that each data-parallel rank decodes at once


class Workload:
    """The statistics of a load that decide its cost."""

    def __init__(self, load: list[Arrival], window: AttentionWindow) -> None:
        prompts = [arrival.prompt_tokens for arrival in load]
        outputs = [arrival.output_tokens for arrival in load]
        contexts = [prompt + output / 2 for prompt, output in zip(prompts, outputs, strict=True)]
        cached = _cached_tokens(load)
        uncached = np.subtract(prompts, cached)
        self.prompt_tokens = float(uncached.mean())  # These must be computed.
        self.output_tokens = statistics.fmean(outputs)
        self.squared_variation = float(uncached.var()) / self.prompt_tokens**2
        self.pairs_per_prompt_token = sum(map(window.num_pairs, cached, prompts)) / float(uncached.sum())
        # A request counts towards the mean context for as long as it decodes.
        self.context = statistics.fmean(contexts, weights=outputs)
        self.effective_context = statistics.fmean(map(window.effective_context_len, contexts), weights=outputs)
        # Requests beyond these lengths may miss the SLO, or not fit at all.
        self.long_prompt_tokens = round(np.quantile(prompts, SLO_TARGET))
        self.long_request_tokens = round(np.quantile(np.add(prompts, outputs), SLO_TARGET))


def _cached_tokens(load: list[Arrival]) -> list[int]:
    """Returns each prompt's prefix cache hit, if the caches hold a typical number of the latest prompts."""
    last_use: dict[int, int] = {}  # Maps a segment to the index of a request.
    hits = []
    for index, arrival in enumerate(load):
        is_cached = (index - last_use.get(segment, -math.inf) <= _NUM_CACHED_PROMPTS for segment in arrival.segments)
        num_segments = sum(itertools.takewhile(bool, is_cached))
        hits.append(min(num_segments * SEGMENT_TOKENS, arrival.prompt_tokens - 1))
        last_use |= dict.fromkeys(arrival.segments, index)
    return hits


class ThroughputEstimator:
    def __init__(self, workload: Workload, slo: Slo) -> None:
        self._workload = workload
        self._max_step_seconds = TPOT_SHARE * slo.tpot
        self._ttft_budget = MAX_SLO_RATIO * slo.ttft(workload.long_prompt_tokens)

    def aggregated_pool(self, costs: SimulatedCosts, num_nodes: int) -> Estimate:
        return self._largest_batch(costs, functools.partial(self._aggregated_at, costs, num_nodes))

    def decode_pool(self, costs: SimulatedCosts, num_nodes: int) -> Estimate:
        def at_batch_size(batch_size: float) -> Estimate:
            step = costs.step_time.seconds(*self._decodes(costs, batch_size))
            limit = "TPOT" if step > self._max_step_seconds else ""
            return Estimate(self._rate(costs, num_nodes, batch_size, step), limit, batch_size)

        return self._largest_batch(costs, at_batch_size)

    def prefill_pool(self, costs: SimulatedCosts, num_nodes: int) -> Estimate:
        workload = self._workload
        step_time = costs.step_time
        budget = costs.capacity.max_num_batched_tokens
        if costs.capacity.num_tokens < workload.long_prompt_tokens:
            return Estimate(0, "KV cache")
        # Under load, several short prompts share a step.
        step_tokens = min(max(AMPLE_SATURATIONS * step_time.saturation_tokens, workload.prompt_tokens), budget)
        step = step_time.seconds(step_tokens, 0, step_tokens * workload.pairs_per_prompt_token)
        seconds_per_prompt = workload.prompt_tokens / step_tokens * step / costs.pp_size
        num_servers = num_nodes * costs.dp_size
        long_prompt_seconds = step_time.prefill_seconds(0, workload.long_prompt_tokens, budget)
        long_prompt_seconds = max(long_prompt_seconds / costs.pp_size, min(long_prompt_seconds, step))

        def at_utilization(utilization: float) -> Estimate:
            # A prompt also waits for the step that is running. Data-parallel ranks and pipeline stages idle unless
            # their steps are all alike, and that takes a queue of several full ones.
            running_step = step * utilization * (0.5 if costs.num_steps_at_once == 1 else _STEPS_QUEUED_IN_LOCKSTEP)
            wait = running_step + self._queue_seconds(utilization, seconds_per_prompt, num_servers)
            is_late = costs.request_seconds + wait + long_prompt_seconds > self._ttft_budget
            return Estimate(num_servers * utilization / seconds_per_prompt, "TTFT" if is_late else "")

        # While one prompt's blocks are sent, the node is busy only if it has room for others.
        num_prompts_that_fit = costs.capacity.num_tokens / max(workload.long_prompt_tokens, step_tokens)
        by_memory = num_prompts_that_fit / (num_prompts_that_fit + costs.pp_size)
        limit = "KV cache" if by_memory < _MAX_OCCUPANCY**2 else "prefill compute"
        return _highest_feasible(at_utilization, min(by_memory, _MAX_OCCUPANCY), limit)

    def _largest_batch(self, costs: SimulatedCosts, at_batch_size: Callable[[float], Estimate]) -> Estimate:
        capacity = costs.capacity
        if costs.context < self._workload.long_request_tokens:
            return Estimate(0, "KV cache" if costs.max_model_len >= self._workload.long_request_tokens else "context")
        by_memory = capacity.num_sequences_that_fit(self._workload.context)
        limit = "KV cache" if by_memory < capacity.max_num_seqs else "batch size"
        return _highest_feasible(at_batch_size, _MAX_OCCUPANCY * min(by_memory, capacity.max_num_seqs), limit)

    def _aggregated_at(self, costs: SimulatedCosts, num_nodes: int, batch_size: float) -> Estimate:
        workload = self._workload
        step_time = costs.step_time
        decodes = self._decodes(costs, batch_size)
        decode_step = step_time.seconds(*decodes)
        if decode_step > self._max_step_seconds:
            return Estimate(0, "TPOT")
        within_slo = math.inf
        if self._max_step_seconds < math.inf:
            within_slo = step_time.tokens_within(self._max_step_seconds, decodes, workload.pairs_per_prompt_token)
        within_budget = costs.capacity.max_num_batched_tokens - decodes.num_tokens
        largest_chunk = min(within_slo, within_budget)
        # For the batch to stay full, each step must compute this many prompt tokens on average.
        mean_chunk = batch_size / costs.pp_size * workload.prompt_tokens / workload.output_tokens
        if mean_chunk >= _MAX_OCCUPANCY * largest_chunk:
            return Estimate(0, "TPOT" if within_slo < within_budget else "prefill compute")

        def step_with(num_tokens: float) -> float:
            return step_time.seconds(
                *decodes.plus(StepWork(round(num_tokens), 0, num_tokens * workload.pairs_per_prompt_token))
            )

        # A step is long for all the data-parallel ranks if any of them has a chunk.
        usual_chunk = max(min(workload.prompt_tokens, largest_chunk), mean_chunk)
        share_with_chunk = 1 - math.pow(1 - mean_chunk / usual_chunk, costs.dp_size)
        step = decode_step + share_with_chunk * (step_with(usual_chunk) - decode_step)
        seconds_per_token = step_with(largest_chunk) / largest_chunk / costs.pp_size
        wait = self._queue_seconds(
            mean_chunk / largest_chunk, workload.prompt_tokens * seconds_per_token, num_nodes * costs.dp_size
        )
        ttft = costs.request_seconds + 1.5 * step + wait + workload.long_prompt_tokens * seconds_per_token
        rate = self._rate(costs, num_nodes, batch_size, step)
        return Estimate(rate, "TTFT" if ttft > self._ttft_budget else "", batch_size)

    def _decodes(self, costs: SimulatedCosts, batch_size: float) -> StepWork:
        """A pipeline spreads its sequences over its stages."""
        num_decodes = math.ceil(batch_size / costs.pp_size)
        return StepWork(num_decodes, num_decodes, 0, num_decodes * self._workload.effective_context)

    def _rate(self, costs: SimulatedCosts, num_nodes: int, batch_size: float, step_seconds: float) -> float:
        return num_nodes * costs.dp_size * batch_size / (step_seconds * self._workload.output_tokens)

    def _queue_seconds(self, utilization: float, service_seconds: float, num_servers: int) -> float:
        """This is Sakasegawa's approximation of the mean wait in an M/G/c queue."""
        waiting_share = math.pow(utilization, math.sqrt(2 * (num_servers + 1)) - 1)
        variability = (1 + self._workload.squared_variation) / 2
        return variability * service_seconds * waiting_share / (num_servers * (1 - utilization))


def _highest_feasible(estimate_at: Callable[[float], Estimate], maximum: float, limit_at_maximum: str) -> Estimate:
    """`estimate_at` names a limit once its argument is too high. This returns the last estimate before that."""
    infeasible = estimate_at(maximum)
    if not infeasible.limit:
        return infeasible._replace(limit=limit_at_maximum)
    feasible = Estimate(0, "")
    low = 0.0
    high = maximum
    for _ in range(_NUM_BISECTIONS):
        middle = (low + high) / 2
        estimate = estimate_at(middle)
        if estimate.limit:
            high = middle
            infeasible = estimate
        else:
            low = middle
            feasible = estimate
    return feasible._replace(limit=infeasible.limit)
