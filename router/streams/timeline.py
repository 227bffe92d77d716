"""When a stream's tokens came."""

from router.slo import Slo


class Timeline:
    """Times are in seconds, on any one clock."""

    def __init__(self, arrived: float, slo: Slo, prompt_tokens: int) -> None:
        self.arrived = arrived
        self.ttft_limit, self.tpot_limit = slo.ttft(prompt_tokens), slo.tpot
        self.ttft: float | None = None
        self.queue_seconds = self.transfer_seconds = 0.0  # parts of the time to the first token
        self._slo, self._prompt_tokens = slo, prompt_tokens
        self._choices: dict[int, tuple[float, float, int]] = {}  # first token, last token, gaps

    @property
    def tpot(self) -> float | None:
        """The mean gap between tokens, of the slowest choice."""
        return max(((last - first) / gaps for first, last, gaps in self._choices.values() if gaps), default=None)

    @property
    def met_slo(self) -> bool:
        return self.ttft is not None and self._slo.is_met(self._prompt_tokens, self.ttft, self.tpot)

    def is_late(self, seconds: float) -> bool:
        """Whether it has missed its SLO already, this long after its arrival."""
        return seconds > self.ttft_limit if self.ttft is None else not self.met_slo

    def add_token(self, choice: int, now: float) -> float | None:
        """Returns the gap since the choice's last token."""
        if self.ttft is None:
            self.ttft = now - self.arrived
        first, last, gaps = self._choices.get(choice) or (now, now, -1)
        self._choices[choice] = first, now, gaps + 1
        return now - last if gaps >= 0 else None
