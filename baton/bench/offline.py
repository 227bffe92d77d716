"""`baton bench latency` and `throughput`: the engine in this process, with no HTTP and no text."""

import itertools
import random
import time
from collections.abc import Callable
from functools import partial

from rich.progress import Progress

from baton.bench.config import LatencySettings, ThroughputSettings
from baton.bench.replies import Reply, latencies
from baton.bench.report import Report, Row, Table, publish
from baton.files import draw_distribution
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.engine import Engine
from common_engine.engine_builder import load_engine
from common_engine.protocol.events import Event, Failure, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError, StartupError


class Driver:
    def __init__(self, settings: EngineSettings, seed: int) -> None:
        self.engine: Engine = load_engine(settings, Checkpoint.open(settings), owns_process=True)
        self.label = f"{settings.model} in {self.engine.fingerprint['dtype']}, {self.engine.kernels} kernels"
        self._chance, self._ids = random.Random(seed), itertools.count()

    def run(self, lengths: list[tuple[int, int]], on_end: Callable[[], object] = lambda: None) -> list[Reply]:
        """Prompts of random tokens, so that no cache helps. All start at once."""
        requests = {next(self._ids): self._request(*each) for each in lengths}
        begun = time.perf_counter()
        replies = {number: Reply(len(request.prompt), begun) for number, request in requests.items()}

        def receive(events: list[Event]) -> None:
            for event in events:
                if isinstance(event, Failure):
                    raise StartupError(event.message)
                assert isinstance(event, Token)
                replies[event.request_id].arrivals.append(time.perf_counter())
                replies[event.request_id].tokens += 1
                if event.finish_reason:
                    on_end()

        for number, request in requests.items():
            self.engine.add_request(number, request)
        while self.engine.step(receive):
            pass
        return list(replies.values())

    def draft_tables(self) -> list[Table]:
        stats = self.engine.stats()
        tried = stats.num_draft_tokens
        accepted = stats.num_accepted_draft_tokens
        row: Row = {"tried": tried, "accepted": accepted, "percent_accepted": 100 * accepted / tried if tried else None}
        return [Table("drafts", [row])] if self.engine.config.num_lookahead_tokens else []

    def _request(self, prompt_tokens: int, output_tokens: int) -> Request:
        try:
            self.engine.limits.check_length(prompt_tokens, output_tokens)
        except RequestError as error:
            raise StartupError(f"{error} Lower --input-len or --output-len.") from None
        prompt = self._chance.choices(range(self.engine.limits.vocab_size), k=prompt_tokens)
        return Request(prompt, SamplingParams(temperature=0, seed=0, max_tokens=output_tokens))


def latency(settings: LatencySettings) -> None:
    def measure(progress: Progress) -> Report:
        driver, lengths = (
            Driver(settings, settings.seed),
            [(settings.input_len, settings.output_len)] * settings.batch_size,
        )
        _, *runs = (driver.run(lengths) for _ in progress.track(range(settings.num_iters + 1), description="Batches"))
        title = (
            f"Latency of {settings.batch_size} x ({settings.input_len} in, {settings.output_len} out): {driver.label}"
        )
        return _report(title, [reply for run in runs for reply in run], driver.draft_tables())

    publish(settings, measure)


def throughput(settings: ThroughputSettings) -> None:
    def measure(progress: Progress) -> Report:
        driver, lengths = Driver(settings, settings.seed), varied_lengths(settings)
        driver.run([(1, 1)])
        replies = driver.run(lengths, partial(progress.advance, progress.add_task("Requests", total=len(lengths))))
        seconds = max(reply.arrivals[-1] for reply in replies) - replies[0].due
        prompts, answers = map(sum, zip(*lengths, strict=True))
        rates = {
            "seconds": seconds,
            "requests_per_s": len(replies) / seconds,
            "output_tokens_per_s": answers / seconds,
            "total_tokens_per_s": (prompts + answers) / seconds,
            "preemptions": driver.engine.stats().num_preemptions,
        }
        return _report(
            f"Throughput of {len(replies)} requests: {driver.label}",
            replies,
            [Table("throughput", [rates]), *driver.draft_tables()],
        )

    publish(settings, measure)


def varied_lengths(settings: ThroughputSettings) -> list[tuple[int, int]]:
    chance, ratio = random.Random(settings.seed), settings.random_range_ratio

    def vary(length: int) -> int:
        return max(round(length * chance.uniform(1 - ratio, 1 + ratio)), 1)

    return [(vary(settings.input_len), vary(settings.output_len)) for _ in range(settings.num_prompts)]


def _report(title: str, replies: list[Reply], tables: list[Table]) -> Report:
    parts = {"Time to the first token": [r.ttft for r in replies], "End to end": [r.end_to_end for r in replies]}
    drawings = [
        partial(draw_distribution, title=name, seconds=part, requests=len(part)) for name, part in parts.items()
    ]
    return Report(title, [*tables, latencies(replies)], [*drawings])
