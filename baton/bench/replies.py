"""When each request's tokens came, and the figures that follow."""

import itertools
import statistics
from dataclasses import dataclass, field
from operator import attrgetter

from baton.bench.report import Row, Table, spread
from router.slo import Slo


@dataclass
class Reply:
    prompt_tokens: int
    due: float  # when it should have been sent; a late sender must not hide a queue
    arrivals: list[float] = field(default_factory=list)  # of each chunk, which may hold several tokens
    tokens: int = 0
    failure: str = ""
    ended: float = 0
    has_usage: bool = False  # if not, each chunk counts as one token

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.due

    @property
    def tpot(self) -> float | None:
        return (self.arrivals[-1] - self.arrivals[0]) / (self.tokens - 1) if self.tokens > 1 else None

    @property
    def end_to_end(self) -> float:
        return self.arrivals[-1] - self.due

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]

    def meets(self, slo: Slo) -> bool:
        return not self.failure and slo.is_met(self.prompt_tokens, self.ttft, self.tpot)


def latencies(replies: list[Reply]) -> Table:
    served = [reply for reply in replies if not reply.failure]
    parts = {
        "ttft": [reply.ttft for reply in served],
        "tpot": [reply.tpot for reply in served if reply.tpot is not None],
        "gap": [gap for reply in served for gap in reply.gaps],
        "end_to_end": [reply.end_to_end for reply in served],
    }
    return Table("latencies", [spread(name, seconds) for name, seconds in parts.items()])


def totals(replies: list[Reply], slo: Slo) -> Row:
    served, good = [reply for reply in replies if not reply.failure], sum(reply.meets(slo) for reply in replies)
    seconds = max(reply.ended for reply in replies) - min(reply.due for reply in replies)
    figures = {
        "requests": len(replies),
        "failed": len(replies) - len(served),
        "seconds": seconds,
        "requests_per_s": len(served) / seconds,
        "prompt_tokens_per_s": sum(reply.prompt_tokens for reply in served) / seconds,
        "output_tokens_per_s": sum(reply.tokens for reply in served) / seconds,
    }
    return figures | (
        {"goodput_per_s": good / seconds, "percent_in_slo": 100 * good / len(replies)} if slo != Slo() else {}
    )


def backlog_growth(replies: list[Reply]) -> float:
    """The seconds by which the wait for a first token grew in each second, from the first quarter to the last."""
    served = [reply for reply in replies if not reply.failure]
    if len(served) < 2:
        return 0
    count = max(len(served) // 4, 1)
    waited, passed = (
        statistics.median(map(part, served[-count:])) - statistics.median(map(part, served[:count]))
        for part in (attrgetter("ttft"), attrgetter("due"))
    )
    return float(waited / max(passed, 1e-9))
