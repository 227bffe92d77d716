"""What the router measures of a request, for its reply, its log line and the metrics: token counts and latencies."""

from collections.abc import Collection
from dataclasses import dataclass

from common_engine.frontend.output.choice import ChoiceDelta
from router.slo import Slo

_MAX_FAILOVERS_KEPT = 8


@dataclass(slots=True)
class Usage:
    """The fields have the names that they have in OpenAI's API and in the log."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def count(self, delta: ChoiceDelta) -> None:
        self.completion_tokens += 1
        if delta.is_reasoning:
            self.reasoning_tokens += 1
        # A prompt's choices share it, so its cached tokens are counted only once.
        if delta.token.choice == 0:
            self.cached_tokens += delta.token.cached_tokens

    def add(self, other: "Usage") -> None:
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.completion_tokens += other.completion_tokens
        self.reasoning_tokens += other.reasoning_tokens

    def copy(self) -> "Usage":
        return Usage(self.prompt_tokens, self.cached_tokens, self.completion_tokens, self.reasoning_tokens)


@dataclass(slots=True)
class ChoiceTimes:
    first_token: float
    last_token: float
    num_intervals: int = 0
    finish_reason: str | None = None

    @property
    def num_tokens(self) -> int:
        return self.num_intervals + 1


@dataclass(slots=True)
class Failover:
    """A stream's move from one decode node to another."""

    left_at: float
    source: str
    cause: str  # This is `loss`, `drain` or `role`.
    target: str | None = None  # It is None while the stream waits for a node.


class Timeline:
    """Records when a stream's tokens came. Times are in seconds, on any one clock."""

    def __init__(self, arrival_time: float, slo: Slo, num_prompt_tokens: int) -> None:
        self.arrival_time = arrival_time
        self.ttft_limit = slo.ttft(num_prompt_tokens)
        self.tpot_limit = slo.tpot
        self.ttft: float | None = None
        # The node reports these two parts of the TTFT with the first token.
        self.queue_seconds = 0.0
        self.transfer_seconds = 0.0
        self.failovers: list[Failover] = []  # These are the last few.
        self._slo = slo
        self.num_prompt_tokens = num_prompt_tokens
        self._choices: dict[int, ChoiceTimes] = {}

    @property
    def choices(self) -> Collection[ChoiceTimes]:
        """The choices that have had a token."""
        return self._choices.values()

    @property
    def tpot(self) -> float | None:
        """The mean time between two tokens of the slowest choice."""
        timed = (times for times in self._choices.values() if times.num_intervals)
        return max(((times.last_token - times.first_token) / times.num_intervals for times in timed), default=None)

    @property
    def met_slo(self) -> bool:
        return self.ttft is not None and self._slo.is_met(self.num_prompt_tokens, self.ttft, self.tpot)

    def is_late(self, seconds: float) -> bool:
        """Returns whether the stream has already missed its SLO, this long after its arrival."""
        return seconds > self.ttft_limit if self.ttft is None else not self.met_slo

    def add_token(self, choice: int, now: float) -> float | None:
        """Returns the inter-token latency, or None for a choice's first token."""
        times = self._choices.get(choice)
        if times is None:
            self._choices[choice] = ChoiceTimes(first_token=now, last_token=now)
            if self.ttft is None:
                self.ttft = now - self.arrival_time
            return None
        latency = now - times.last_token
        times.last_token = now
        times.num_intervals += 1
        return latency

    def finish_choice(self, choice: int, finish_reason: str) -> None:
        self._choices[choice].finish_reason = finish_reason

    def add_failover(self, failover: Failover) -> None:
        self.failovers = [*self.failovers, failover][-_MAX_FAILOVERS_KEPT:]
