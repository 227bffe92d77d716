"""The router's picture of the adapters in one node's memory."""

from common_engine.protocol import node_pb2 as pb

# By then the node has reported the adapter itself.
_EXPECTED_SECONDS = 2.0
# Each new attempt costs the node an adapter that works.
_AVOIDED_SECONDS = 60.0


class LoRAIndex:
    def __init__(self) -> None:
        self._resident: set[str] = set()
        self._expected: dict[str, float] = {}  # with the time until which each counts
        self._avoided: dict[str, float] = {}  # likewise
        self._load_seconds = 0.0
        self._all_in_use = False

    def observe(self, report: pb.Adapters, now: float) -> None:
        self._resident, self._load_seconds, self._all_in_use = (
            set(report.resident),
            report.load_seconds,
            report.all_in_use,
        )
        self._expected = {
            adapter: until for adapter, until in self._expected.items() if until > now and adapter not in self._resident
        }

    def expect(self, adapter: str, now: float) -> None:
        """So that the requests which come at once after this one follow it."""
        if not self.holds(adapter):
            self._expected[adapter] = now + _EXPECTED_SECONDS

    def note_failure(self, adapter: str, now: float) -> None:
        self._avoided[adapter] = now + _AVOIDED_SECONDS

    def has_failed(self, adapter: str, now: float) -> bool:
        return adapter in self._avoided and now < self._avoided[adapter]

    def holds(self, adapter: str) -> bool:
        return not adapter or adapter in self._resident or adapter in self._expected

    def wait(self, adapter: str, seconds_to_a_free_slot: float) -> float:
        return 0 if self.holds(adapter) else self._load_seconds + seconds_to_a_free_slot * self._all_in_use
