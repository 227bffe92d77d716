"""Runs a workload through the real placement policy, admission control and schedulers, on a virtual clock."""

import collections
import dataclasses
import itertools
import math
import random
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from baton.simulation.clock import Clock
from baton.simulation.costs import POOLS
from baton.simulation.fetching import Fetching
from baton.simulation.group import SimulatedGroup
from baton.simulation.load import SEGMENT_TOKENS, Arrival
from baton.simulation.router import SimulatedNodeView, SimulatedRouter
from baton.simulation.setup import Setup
from common_engine.protocol.events import CancelFetch, Event, Fetch, Token
from common_engine.protocol.membership import Role
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.garbage_collection import server_thresholds
from router.placement.admission import Overloaded
from router.placement.placer import LoadReservation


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
    router: SimulatedRouter
    reservation: LoadReservation[SimulatedNodeView]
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
        pools = {role: self._start_pool(role) for role in POOLS}
        self._routers = [SimulatedRouter(self._clock, pools, setup, seed=index) for index in range(setup.num_routers)]
        self._load_balancer = random.Random(0)
        self._running: dict[int, _RunningRequest] = {}
        self._segment_tokens: dict[int, int] = {}
        self._unused_tokens = itertools.count(1)
        self._unsent: collections.deque[tuple[int, RequestResult]] = collections.deque()

    def run(self, load: list[Arrival]) -> Outcome:
        results = [RequestResult(arrival) for arrival in load]
        self._unsent.extend(enumerate(results, 1))
        for _ in range(self._setup.max_concurrency or len(load)):
            self._send_next()
        # Each router polls at its own time.
        pollers = itertools.cycle(self._routers)
        next_poll_at = 0.0
        with server_thresholds():
            while self._clock.has_events and self._num_misses <= self._max_misses:
                self._clock.run_next()
                if self._clock.now >= next_poll_at:
                    router = next(pollers)
                    router.poll()
                    next_poll_at = self._clock.now + router.poll_interval / len(self._routers)
                    self._drain_prefill_nodes(router)
        return Outcome(results, self._itl_counts)

    def _start_pool(self, role: Role) -> list[SimulatedGroup]:
        costs = self._setup.costs[role]
        return [SimulatedGroup(self._clock, costs, self._itl_counts) for _ in range(getattr(self._setup, role))]

    def _send_next(self, delay: float = 0) -> None:
        if not self._unsent:
            return
        request_id, result = self._unsent.popleft()
        if self._setup.max_concurrency:
            result.arrival = result.arrival._replace(seconds=self._clock.now + delay)
        placed_at = result.arrival.seconds + self._setup.costs["decode"].request_seconds
        self._clock.at(placed_at, partial(self._arrive, request_id, result))

    def _end(self, result: RequestResult, retry_after: float = 0) -> None:
        """In a closed loop, a client that was shed waits as the router told it to, before its next request."""
        result.ended_at = self._clock.now
        if not result.met_slo:
            self._num_misses += 1
        self._send_next(retry_after)

    def _arrive(self, request_id: int, result: RequestResult) -> None:
        arrival = result.arrival
        if arrival.prompt_tokens + arrival.output_tokens > self._setup.context:
            result.plan = "too_long"
            self._end(result)
            return
        prompt = self._make_prompt(arrival)
        waited = self._clock.now - arrival.seconds
        router = self._load_balancer.choice(self._routers)
        try:
            reservation = router.place(router.make_request(prompt, waited))
        except Overloaded as refusal:
            self._end(result, refusal.retry_after)
            return
        placement = reservation.placement
        result.plan = placement.kind
        result.predicted_ttft = waited + placement.ttft
        request = Request(prompt, SamplingParams(max_tokens=arrival.output_tokens, seed=0), hints=reservation.hints)
        self._submit(request_id, _RunningRequest(request, router, reservation, result))

    def _submit(self, request_id: int, running: _RunningRequest) -> None:
        self._running[request_id] = running
        placement = running.reservation.placement
        num_peer_blocks = placement.peer.num_blocks if placement.peer else 0
        max_fetch_blocks = math.inf if placement.prefill else num_peer_blocks
        placement.decode.node.add(request_id, running.request, partial(self._on_event, running), max_fetch_blocks)

    def _drain_prefill_nodes(self, router: SimulatedRouter) -> None:
        """Moves streams from the nodes that have joined the prefill pool, as a real router's dispatcher does."""
        for view in router.nodes_to_drain:
            on_node = [item for item in self._running.items() if item[1].reservation.placement.decode is view]
            for request_id, running in sorted(on_node, key=lambda item: len(item[1].request.prompt)):
                if not self._move_if_there_is_room(request_id, running):
                    break

    def _move_if_there_is_room(self, request_id: int, running: _RunningRequest) -> bool:
        """Returns False if the decode pool is too full for the stream."""
        router = running.router
        view = running.reservation.placement.decode
        num_output_tokens = view.node.scheduler.output_length_of(request_id)
        if not num_output_tokens:
            return True
        placement_request = router.make_request(list(running.request.prompt), 0, num_output_tokens)
        if not router.decode_pool_has_room(placement_request, view):
            return False
        running.reservation.end_choices(1)
        view.node.abort(request_id)
        view.cache.expect(placement_request.keys(view), self._clock.now)
        reservation = router.place(placement_request)
        request = dataclasses.replace(
            running.request, resumed=True, output_tokens={0: [0] * num_output_tokens}, hints=reservation.hints
        )
        self._submit(request_id, _RunningRequest(request, router, reservation, running.result))
        return True

    def _make_prompt(self, arrival: Arrival) -> list[int]:
        """Each of a trace's segments becomes a run of one token id, so equal segments give equal prefixes."""
        prompt: list[int] = []
        for segment in arrival.segments:
            token = self._segment_tokens.setdefault(segment, next(self._unused_tokens))
            prompt += [token] * SEGMENT_TOKENS
        unique_suffix = [next(self._unused_tokens)] * (arrival.prompt_tokens - len(prompt))
        return prompt[: arrival.prompt_tokens] + unique_suffix

    def _on_event(self, running: _RunningRequest, event: Event) -> None:
        placement = running.reservation.placement
        if isinstance(event, Token):
            self._on_token(running, event)
        elif isinstance(event, Fetch):
            peers = [placement.peer.node.node] if placement.peer else []
            running.fetch = Fetching(self._clock, placement.decode.node, event)
            running.fetch.run(running.request, peers, placement.prefill.node if placement.prefill else None)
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
            running.router.placer.observe_ttft("", result.ttft, slo.ttft(arrival.prompt_tokens), now)
        if not running.reservation.has_output:
            # A simulated node reports only the first and last tokens, so the mean context is reserved at once.
            running.reservation.add_tokens(round(running.router.placer.output_length.mean / 2))
        if not token.finish_reason:
            return
        del running.reservation.placement.decode.node.listeners[token.request_id]
        del self._running[token.request_id]
        running.reservation.end_choices(1)
        running.router.placer.output_length.observe(arrival.output_tokens)
        if arrival.output_tokens > 1:
            result.tpot = (now - arrival.seconds - result.ttft) / (arrival.output_tokens - 1)
        result.met_slo = slo.is_met(arrival.prompt_tokens, result.ttft, result.tpot)
        self._end(result)
