"""Runs a workload through the real placement policy, admission control and schedulers, on a virtual clock."""

import collections
import dataclasses
import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from baton.simulation.clock import Clock
from baton.simulation.config import Policy
from baton.simulation.costs import SimulatedCosts
from baton.simulation.fetching import Fetching
from baton.simulation.group import SimulatedGroup
from baton.simulation.load import SEGMENT_TOKENS, Arrival
from baton.simulation.node import FINGERPRINT, SimulatedNode
from common_engine.protocol.block_keys import extend_keys, root_key, short_keys
from common_engine.protocol.events import CancelFetch, Event, Fetch, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from router.placement.admission import Overloaded
from router.placement.placer import LoadReservation, Placer
from router.placement.policy import PlacementRequest
from router.slo import Slo

# The nodes report their load and caches as often as a real router polls them.
_POLL_SECONDS = 0.5
_NO_MAX_TOKENS = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The cluster to simulate. `prefill` and `decode` are the pools' sizes, and `costs` is keyed by those names."""

    costs: dict[str, SimulatedCosts]
    slo: Slo
    prefill: int
    decode: int
    policy: Policy = "auto"
    threshold_tokens: int = 0
    max_concurrency: int | None = None  # With this, each request arrives when another has ended.

    @property
    def num_gpus(self) -> int:
        return self.prefill * self.costs["prefill"].num_gpus + self.decode * self.costs["decode"].num_gpus

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its output may have together."""
        costs = self.costs["decode"]
        return min(costs.max_model_len, costs.capacity.blocks * costs.capacity.block_size)


@dataclass
class RequestResult:
    arrival: Arrival
    plan: str = "shed"  # This is `shed`, `too_long`, or the kind of its placement.
    ttft: float | None = None
    tpot: float | None = None
    predicted_ttft: float = 0
    ended_at: float = 0
    cached_tokens: int = 0
    met_slo: bool = False


@dataclass
class _RunningRequest:
    request: Request
    reservation: LoadReservation[SimulatedNode]
    result: RequestResult
    fetch: Fetching | None = None


class Outcome(NamedTuple):
    results: list[RequestResult]
    itl_counts: collections.Counter[float]  # how many output tokens came after each interval


def simulate(setup: Setup, load: list[Arrival], max_misses: float = math.inf) -> list[RequestResult]:
    """Stops early once more than `max_misses` requests have missed their SLO, and counts the rest as shed."""
    return _Simulation(setup, max_misses).run(load).results


def simulate_with_itls(setup: Setup, load: list[Arrival]) -> Outcome:
    return _Simulation(setup, math.inf).run(load)


class _Simulation:
    def __init__(self, setup: Setup, max_misses: float) -> None:
        self._setup = setup
        self._max_misses = max_misses
        self._num_misses = 0
        self._clock = Clock()
        self._itl_counts = collections.Counter[float]()
        self._groups: list[SimulatedGroup] = []
        self._prefill_nodes = self._start_pool(setup.costs["prefill"], setup.prefill)
        self._decode_nodes = self._start_pool(setup.costs["decode"], setup.decode)
        self._nodes = self._prefill_nodes + self._decode_nodes
        self._placer = Placer(seed=0)
        self._segment_tokens: dict[int, int] = {}
        self._unused_tokens = itertools.count(1)
        self._unsent: collections.deque[tuple[int, RequestResult]] = collections.deque()

    def run(self, load: list[Arrival]) -> Outcome:
        results = [RequestResult(arrival) for arrival in load]
        self._unsent.extend(enumerate(results, 1))
        for _ in range(self._setup.max_concurrency or len(load)):
            self._send_next()
        next_poll_at = 0.0
        while self._clock.has_events and self._num_misses <= self._max_misses:
            self._clock.run_next()
            if self._clock.now >= next_poll_at:
                next_poll_at = self._clock.now + _POLL_SECONDS
                for group in self._groups:
                    group.report()
        return Outcome(results, self._itl_counts)

    def _start_pool(self, costs: SimulatedCosts, size: int) -> list[SimulatedNode]:
        groups = [SimulatedGroup(self._clock, costs, self._itl_counts) for _ in range(size)]
        self._groups += groups
        return [rank for group in groups for rank in group.ranks]

    def _send_next(self) -> None:
        if not self._unsent:
            return
        request_id, result = self._unsent.popleft()
        if self._setup.max_concurrency:
            result.arrival = result.arrival._replace(seconds=self._clock.now)
        placed_at = result.arrival.seconds + self._setup.costs["decode"].request_seconds
        self._clock.at(placed_at, partial(self._arrive, request_id, result))

    def _end(self, result: RequestResult) -> None:
        result.ended_at = self._clock.now
        if not result.met_slo:
            self._num_misses += 1
        self._send_next()

    def _arrive(self, request_id: int, result: RequestResult) -> None:
        arrival = result.arrival
        if arrival.prompt_tokens + arrival.output_tokens > self._setup.context:
            result.plan = "too_long"
            self._end(result)
            return
        prompt = self._make_prompt(arrival)
        waited = self._clock.now - arrival.seconds
        try:
            reservation = self._place(self._placement_request(prompt, waited), request_id)
        except Overloaded:
            self._end(result)
            return
        placement = reservation.placement
        result.plan = placement.kind
        result.predicted_ttft = waited + placement.ttft
        request = Request(prompt, SamplingParams(max_tokens=arrival.output_tokens, seed=0), hints=reservation.hints)
        listener = partial(self._on_event, _RunningRequest(request, reservation, result))
        placement.decode.add(request_id, request, listener, fetch=bool(placement.prefill or placement.peer))

    def _make_prompt(self, arrival: Arrival) -> list[int]:
        """Each of a trace's segments becomes a run of one token id, so equal segments give equal prefixes."""
        prompt: list[int] = []
        for segment in arrival.segments:
            token = self._segment_tokens.setdefault(segment, next(self._unused_tokens))
            prompt += [token] * SEGMENT_TOKENS
        unique_suffix = [next(self._unused_tokens)] * (arrival.prompt_tokens - len(prompt))
        return prompt[: arrival.prompt_tokens] + unique_suffix

    def _placement_request(self, prompt: list[int], waited: float) -> PlacementRequest:
        full_keys: list[bytes] = []
        extend_keys(full_keys, root_key(FINGERPRINT, ""), prompt, self._decode_nodes[0].capacity.block_size)
        keys = short_keys(full_keys)
        return PlacementRequest(
            num_tokens=len(prompt),
            keys=lambda _: keys,
            expected_output_tokens=self._expected_output_tokens(),
            ttft=self._setup.slo.ttft(len(prompt)),
            tpot=self._setup.slo.tpot,
            waited=waited,
        )

    def _expected_output_tokens(self) -> float:
        """Like a real router, the simulated one is not told how long an output will be."""
        return self._placer.output_length.estimate(1, _NO_MAX_TOKENS)

    def _place(self, request: PlacementRequest, request_id: int) -> LoadReservation[SimulatedNode]:
        """The two baseline policies are built on the real one, by fixing its mode or narrowing its choice of nodes."""
        mode = self._setup.policy
        decode_nodes = self._decode_nodes
        prefill_nodes = [
            node
            for node in self._prefill_nodes
            if node.capacity.blocks * node.capacity.block_size >= request.num_tokens
        ]
        if mode == "round-robin":
            mode = "remote"
            decode_nodes = [decode_nodes[request_id % len(decode_nodes)]]
            if prefill_nodes:
                prefill_nodes = [prefill_nodes[request_id % len(prefill_nodes)]]
        elif mode == "threshold":
            num_cached_tokens = max(
                node.cache.num_hit_blocks(request.keys(node)) * node.capacity.block_size for node in self._nodes
            )
            mode = "remote" if request.num_tokens - num_cached_tokens > self._setup.threshold_tokens else "local"
        request = dataclasses.replace(request, mode=mode)
        return self._placer.place(request, decode_nodes, prefill_nodes, cache_only_nodes=[], now=self._clock.now)

    def _on_event(self, running: _RunningRequest, event: Event) -> None:
        placement = running.reservation.placement
        if isinstance(event, Token):
            self._on_token(running, event)
        elif isinstance(event, Fetch):
            peers = [placement.peer.node] if placement.peer else []
            running.fetch = Fetching(self._clock, placement.decode, event)
            running.fetch.run(running.request, peers, placement.prefill)
        elif isinstance(event, CancelFetch):
            assert running.fetch is not None
            running.fetch.end()

    def _on_token(self, running: _RunningRequest, token: Token) -> None:
        result = running.result
        arrival = result.arrival
        slo = self._setup.slo
        now = self._clock.now
        if result.ttft is None:
            result.ttft = now - arrival.seconds
            result.cached_tokens = token.cached_tokens
            self._placer.observe_ttft("", result.ttft, slo.ttft(arrival.prompt_tokens), now)
            # A simulated node reports only the first and last tokens, so the mean context is reserved at once.
            running.reservation.add_tokens(max(int(self._expected_output_tokens() / 2), 1))
        if not token.finish_reason:
            return
        del running.reservation.placement.decode.listeners[token.request_id]
        running.reservation.end_choices(1)
        self._placer.output_length.observe(arrival.output_tokens)
        if arrival.output_tokens > 1:
            result.tpot = (now - arrival.seconds - result.ttft) / (arrival.output_tokens - 1)
        result.met_slo = slo.is_met(arrival.prompt_tokens, result.ttft, result.tpot)
        self._end(result)
