"""Places a request: chooses its nodes, applies admission control, and reserves its load on those nodes.

The router and the simulator both use it, so it does no I/O and reads no clock.
"""

import random
from collections.abc import Sequence

from router.placement.admission import Admission
from router.placement.policy import NodeT, PlacementPolicy, PlacementRequest
from router.placement.prefix_index import StoreIndex
from router.placement.reservation import LoadReservation

_INITIAL_OUTPUT_TOKENS = 256
_OUTPUT_LENGTH_WINDOW = 100


class Placer:
    def __init__(self, store: StoreIndex | None = None, seed: int | None = None) -> None:
        self.answer_length = OutputLengthEstimator()
        self.policy = PlacementPolicy(store, seed)
        self.admission = Admission()
        self._rng = random.Random(seed)

    def place(
        self,
        request: PlacementRequest,
        decode_nodes: Sequence[NodeT],
        prefill_nodes: Sequence[NodeT],
        cache_only_nodes: Sequence[NodeT],
        now: float,
    ) -> "LoadReservation[NodeT]":
        """Raises `Overloaded` if the request is shed. `cache_only_nodes` take no work, but can send cached blocks."""
        request = self.admission.set_margins(request, len(decode_nodes), len(prefill_nodes), now)
        placement = self.policy.choose(request, decode_nodes, prefill_nodes, cache_only_nodes, now)
        if not request.is_resumed:
            self.admission.check(request, placement, len(decode_nodes), now)
        return LoadReservation(request, placement, self.admission, reservation_id=self._rng.getrandbits(63), now=now)

    def learn_ttft(self, tenant: str, seconds: float, limit: float, now: float) -> None:
        """Reports an admitted request's real TTFT and its SLO, from which admission control adjusts its margin."""
        self.admission.observe_ttft(tenant, seconds, limit, now)


class OutputLengthEstimator:
    """Predicts output lengths by a moving average, since `max_tokens` is usually far above what is generated."""

    def __init__(self) -> None:
        self._mean = float(_INITIAL_OUTPUT_TOKENS)
        self._num_samples = 1

    def expect(self, at_least: int, at_most: int) -> float:
        return min(max(self._mean, at_least), at_most)

    def learn(self, num_tokens: int) -> None:
        self._num_samples = min(self._num_samples + 1, _OUTPUT_LENGTH_WINDOW)
        self._mean += (num_tokens - self._mean) / self._num_samples
