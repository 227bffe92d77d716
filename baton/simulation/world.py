"""Runs a load through the real planner, admission and schedulers, on a virtual clock."""

import dataclasses
import itertools
from dataclasses import dataclass
from functools import partial

from baton.simulation.clock import Clock
from baton.simulation.config import Policy
from baton.simulation.fetching import Fetching
from baton.simulation.load import SEGMENT_TOKENS, Arrival
from baton.simulation.node import FINGERPRINT, SimulatedNode
from common_engine.protocol.block_keys import extend_keys, root_key, short_keys
from common_engine.protocol.events import Event, Fetch, Recall, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from router.placement.admission import Overloaded
from router.placement.node_view import NodeCosts
from router.placement.placer import Placer
from router.placement.policy import PlacementRequest
from router.placement.reservation import LoadReservation
from router.slo import Slo

_POLL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class Setup:
    costs: dict[str, NodeCosts]
    slo: Slo
    prefill: int
    decode: int
    policy: Policy = "auto"
    threshold_tokens: int = 0

    @property
    def context(self) -> int:
        """The most tokens in a prompt and its answer."""
        costs = self.costs["decode"]
        return min(costs.max_model_len, costs.capacity.blocks * costs.capacity.block_size)


@dataclass
class Outcome:
    arrival: Arrival
    plan: str = "shed"  # or too_long, or where it was placed
    ttft: float | None = None
    tpot: float | None = None
    predicted_ttft: float = 0
    ended: float = 0
    cached_tokens: int = 0
    met_slo: bool = False


def simulate(setup: Setup, load: list[Arrival], most_misses: float = float("inf")) -> list[Outcome]:
    """It gives up once more than `most_misses` requests have missed, and counts the rest as shed."""
    return _World(setup, most_misses).run(load)


class _World:
    def __init__(self, setup: Setup, most_misses: float) -> None:
        self._setup = setup
        self._misses_left = most_misses
        self._clock = clock = Clock()
        self._prefillers = [SimulatedNode(clock, setup.costs["prefill"]) for _ in range(setup.prefill)]
        self._decoders = [SimulatedNode(clock, setup.costs["decode"]) for _ in range(setup.decode)]
        self._nodes = self._prefillers + self._decoders
        self._placer = Placer(seed=0)
        self._tokens: dict[int, int] = {}  # the token that stands for each segment
        self._new_tokens = itertools.count(1)
        self._next_poll = 0.0

    def run(self, load: list[Arrival]) -> list[Outcome]:
        outcomes = [Outcome(arrival) for arrival in load]
        for number, outcome in enumerate(outcomes, 1):
            self._clock.at(outcome.arrival.seconds, partial(self._arrive, number, outcome))
        while self._clock.has_events and self._misses_left >= 0:
            self._clock.run_next()
            if self._clock.now >= self._next_poll:
                self._next_poll = self._clock.now + _POLL_SECONDS
                for node in self._nodes:
                    node.report()
        return outcomes

    def _arrive(self, number: int, outcome: Outcome) -> None:
        arrival, capacity = outcome.arrival, self._decoders[0].capacity
        if arrival.prompt_tokens + arrival.output_tokens > self._setup.context:
            outcome.plan, self._misses_left = "too_long", self._misses_left - 1
            return
        prompt, keys = self._prompt(arrival), list[bytes]()
        extend_keys(keys, root_key(FINGERPRINT, ""), prompt, capacity.block_size)
        short, slo = short_keys(keys), self._setup.slo
        # As in life, the router does not know how long the answer will be.
        length = self._placer.answer_length.expect(1, 1 << 30)
        demand = PlacementRequest(
            tokens=len(prompt), keys=lambda _: short, answer_tokens=length, ttft=slo.ttft(len(prompt)), tpot=slo.tpot
        )
        try:
            booking = self._place(demand, number)
        except Overloaded:
            self._misses_left -= 1
            return
        plan = booking.plan
        outcome.plan, outcome.predicted_ttft = plan.kind, plan.ttft
        request = Request(prompt, SamplingParams(max_tokens=arrival.output_tokens, seed=0), hints=booking.hints)
        listener = partial(self._on_event, outcome, request, booking, [])
        plan.decode.add(number, request, listener, fetch=bool(plan.prefill or plan.peer))

    def _place(self, demand: PlacementRequest, number: int) -> LoadReservation[SimulatedNode]:
        policy, decoders = self._setup.policy, self._decoders
        prefillers = [n for n in self._prefillers if n.capacity.blocks * n.capacity.block_size >= demand.tokens]
        if policy == "round-robin":
            decoders, policy = [decoders[number % len(decoders)]], "remote"
            prefillers = prefillers and [prefillers[number % len(prefillers)]]
        if policy == "threshold":
            cached = max(
                node.cache.num_hit_blocks(demand.keys(node)) * node.capacity.block_size for node in self._nodes
            )
            policy = "remote" if demand.tokens - cached > self._setup.threshold_tokens else "local"
        return self._placer.place(dataclasses.replace(demand, mode=policy), decoders, prefillers, [], self._clock.now)

    def _on_event(
        self,
        outcome: Outcome,
        request: Request,
        booking: LoadReservation[SimulatedNode],
        fetches: list[Fetching],
        event: Event,
    ) -> None:
        plan = booking.plan
        if isinstance(event, Token):
            if outcome.ttft is None:
                outcome.ttft, outcome.cached_tokens = self._clock.now - outcome.arrival.seconds, event.cached_tokens
                self._placer.learn_ttft("", outcome.ttft, self._setup.slo.ttft(len(request.prompt)), self._clock.now)
                # Steps are run in batches, so the books take the answer's mean length at once.
                booking.add_tokens(max(int(self._placer.answer_length.expect(1, 1 << 30) / 2), 1))
            if event.finish_reason:
                del plan.decode.listeners[event.request_id]
                booking.end_choices(1)
                self._finish(outcome, outcome.ttft)
        elif isinstance(event, Fetch):
            fetches[:] = [Fetching(self._clock, plan.decode, event)]
            fetches[0].run(request, [plan.peer[0]] if plan.peer else [], plan.prefill)
        elif isinstance(event, Recall):
            fetches[0].end()

    def _finish(self, outcome: Outcome, ttft: float) -> None:
        arrival, slo = outcome.arrival, self._setup.slo
        self._placer.answer_length.learn(arrival.output_tokens)
        outcome.ended = self._clock.now
        if arrival.output_tokens > 1:
            outcome.tpot = (self._clock.now - arrival.seconds - ttft) / (arrival.output_tokens - 1)
        outcome.met_slo = slo.is_met(arrival.prompt_tokens, ttft, outcome.tpot)
        self._misses_left -= not outcome.met_slo

    def _prompt(self, arrival: Arrival) -> list[int]:
        prompt: list[int] = []
        for segment in arrival.segments:
            prompt += [self._tokens.setdefault(segment, next(self._new_tokens))] * SEGMENT_TOKENS
        return prompt[: arrival.prompt_tokens] + [next(self._new_tokens)] * (arrival.prompt_tokens - len(prompt))
