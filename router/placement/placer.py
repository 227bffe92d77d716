"""Plans, admits and books requests, for a router and for the simulator. It does no I/O and reads no clock."""

import collections
import dataclasses
import math
import random
from collections.abc import Sequence

from router.placement.admission import Admission
from router.placement.output_length import OutputLengthEstimator
from router.placement.policy import N, PlacementPolicy, PlacementRequest
from router.placement.prefix_index import StoreIndex
from router.placement.reservation import LoadReservation
from router.placement.ttft_margin import TtftMargin


class Placer:
    def __init__(self, store: StoreIndex | None = None, seed: int | None = None) -> None:
        self.answer_length = OutputLengthEstimator()
        self.planner = PlacementPolicy(store, seed)
        self.admission = Admission()
        self._cautions = collections.defaultdict[str, TtftMargin](TtftMargin)  # by tenant
        self._tickets = random.Random(seed)

    def place(
        self, demand: PlacementRequest, decoders: Sequence[N], prefillers: Sequence[N], lenders: Sequence[N], now: float
    ) -> LoadReservation[N]:
        """Raises Overloaded for a request that is shed."""
        demand = dataclasses.replace(demand, caution=self._cautions[demand.tenant].share(now))
        demand = self.admission.arrive(demand, len(decoders), len(prefillers), now)
        plan = self.planner.plan(demand, decoders, prefillers, lenders, now)
        if not demand.is_resumed:
            self.admission.check(demand, plan, len(decoders), now)
        return LoadReservation(demand, plan, self.admission, self._tickets.getrandbits(63), now)

    def learn_ttft(self, tenant: str, seconds: float, limit: float, now: float) -> None:
        if limit < math.inf:
            self._cautions[tenant].learn(seconds <= limit, now)
