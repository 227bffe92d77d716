"""The timings of each benchmarked request, and the latency and throughput metrics that follow from them."""

import itertools
import statistics
from dataclasses import dataclass, field

from baton.report import Row, Table, latency_row
from router.slo import Slo


@dataclass
class RequestResult:
    """What happened to one request. All times are readings of `time.perf_counter`."""

    num_prompt_tokens: int
    # Latency counts from when the request should have been sent, so that a late sender does not hide a queue.
    scheduled_time: float
    # A chunk may hold several tokens.
    chunk_times: list[float] = field(default_factory=list)
    num_output_tokens: int = 0
    # This says why the request failed, and is empty if it did not.
    failure: str = ""
    end_time: float = 0
    # If the server sent no usage, each chunk counts as one token.
    has_usage: bool = False

    @property
    def ttft(self) -> float:
        return self.chunk_times[0] - self.scheduled_time

    @property
    def tpot(self) -> float | None:
        if self.num_output_tokens <= 1:
            return None
        return (self.chunk_times[-1] - self.chunk_times[0]) / (self.num_output_tokens - 1)

    @property
    def end_to_end(self) -> float:
        return self.chunk_times[-1] - self.scheduled_time

    @property
    def itls(self) -> list[float]:
        """The inter-token latencies, measured between chunks."""
        return [later - earlier for earlier, later in itertools.pairwise(self.chunk_times)]

    def meets(self, slo: Slo) -> bool:
        return not self.failure and slo.is_met(self.num_prompt_tokens, self.ttft, self.tpot)


def successful(results: list[RequestResult]) -> list[RequestResult]:
    return [result for result in results if not result.failure]


def latencies(results: list[RequestResult]) -> Table:
    served = successful(results)
    rows = [
        latency_row("ttft", [result.ttft for result in served]),
        latency_row("tpot", [result.tpot for result in served if result.tpot is not None]),
        # The JSON output is a public format, in which the ITL is called `gap`.
        latency_row("gap", [itl for result in served for itl in result.itls]),
        latency_row("end_to_end", [result.end_to_end for result in served]),
    ]
    return Table("latencies", rows)


def totals(results: list[RequestResult], slo: Slo) -> Row:
    served = successful(results)
    seconds = max(result.end_time for result in results) - min(result.scheduled_time for result in results)
    row = {
        "requests": len(results),
        "failed": len(results) - len(served),
        "seconds": seconds,
        "requests_per_s": len(served) / seconds,
        "prompt_tokens_per_s": sum(result.num_prompt_tokens for result in served) / seconds,
        "output_tokens_per_s": sum(result.num_output_tokens for result in served) / seconds,
    }
    if slo != Slo():
        num_within_slo = count_within_slo(results, slo)
        row["goodput_per_s"] = num_within_slo / seconds
        row["percent_in_slo"] = 100 * num_within_slo / len(results)
    return row


def count_within_slo(results: list[RequestResult], slo: Slo) -> int:
    return sum(1 for result in results if result.meets(slo))


def ttft_growth(results: list[RequestResult]) -> float:
    """Returns by how many seconds the TTFT grew per second, from the first quarter of the requests to the last."""
    served = successful(results)
    if len(served) < 2:
        return 0
    quarter = max(len(served) // 4, 1)
    ttfts = [result.ttft for result in served]
    times = [result.scheduled_time for result in served]
    growth = statistics.median(ttfts[-quarter:]) - statistics.median(ttfts[:quarter])
    elapsed = statistics.median(times[-quarter:]) - statistics.median(times[:quarter])
    return growth / max(elapsed, 1e-9)
