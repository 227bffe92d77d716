"""`baton bench latency` and `throughput`: measure an engine in this process, with no HTTP and no tokeniser."""

import itertools
import random
import time
from collections.abc import Callable
from functools import partial

from rich.progress import Progress

from baton.bench.config import LatencySettings, ThroughputSettings
from baton.files import draw_distribution
from baton.report import Report, Row, Table, publish
from baton.results import RequestResult, latencies
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.engine import Engine
from common_engine.engine_builder import load_engine
from common_engine.loading.model_config import read_config
from common_engine.protocol.events import Event, Failure, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError, StartupError


class Driver:
    """Runs batches of requests on an engine, and records their timings as the load generator does."""

    def __init__(self, settings: EngineSettings, seed: int) -> None:
        checkpoint = Checkpoint.open(settings)
        read_config(checkpoint, settings).require_decoder("baton bench")
        self.engine: Engine = load_engine(settings, checkpoint, owns_process=True)
        self.label = f"{settings.model} in {self.engine.fingerprint['dtype']}, {self.engine.kernels} kernels"
        self._rng = random.Random(seed)
        self._request_ids = itertools.count()

    def run(
        self, lengths: list[tuple[int, int]], on_finish: Callable[[], object] = lambda: None
    ) -> list[RequestResult]:
        """Submits a request for each pair of prompt and output lengths, all at once, and runs them to the end.

        The prompts are random token ids, so that the prefix cache cannot help.
        """
        requests = {next(self._request_ids): self._random_request(*pair) for pair in lengths}
        start_time = time.perf_counter()
        results = {
            request_id: RequestResult(len(request.prompt), start_time) for request_id, request in requests.items()
        }

        def record(events: list[Event]) -> None:
            for event in events:
                if isinstance(event, Failure):
                    raise StartupError(event.message)
                assert isinstance(event, Token)
                result = results[event.request_id]
                result.chunk_times.append(time.perf_counter())
                result.num_output_tokens += 1
                if event.finish_reason:
                    on_finish()

        for request_id, request in requests.items():
            self.engine.add_request(request_id, request)
        while self.engine.step(record):
            pass
        return list(results.values())

    def draft_tables(self) -> list[Table]:
        """Returns the table of draft tokens, or nothing if speculative decoding is off."""
        if not self.engine.config.num_lookahead_tokens:
            return []
        stats = self.engine.stats()
        num_drafts = stats.num_draft_tokens
        num_accepted = stats.num_accepted_draft_tokens
        percent_accepted = 100 * num_accepted / num_drafts if num_drafts else None
        row: Row = {"tried": num_drafts, "accepted": num_accepted, "percent_accepted": percent_accepted}
        return [Table("drafts", [row])]

    def _random_request(self, num_prompt_tokens: int, num_output_tokens: int) -> Request:
        try:
            self.engine.limits.check_length(num_prompt_tokens, num_output_tokens)
        except RequestError as error:
            raise StartupError(f"{error} Lower --input-len or --output-len.") from None
        prompt = self._rng.choices(range(self.engine.limits.vocab_size), k=num_prompt_tokens)
        return Request(prompt, SamplingParams(temperature=0, seed=0, max_tokens=num_output_tokens))


def latency(settings: LatencySettings) -> None:
    publish(settings, partial(_measure_latency, settings))


def throughput(settings: ThroughputSettings) -> None:
    publish(settings, partial(_measure_throughput, settings))


def _measure_latency(settings: LatencySettings, progress: Progress) -> Report:
    driver = Driver(settings, settings.seed)
    lengths = [(settings.input_len, settings.output_len)] * settings.batch_size
    batches = [driver.run(lengths) for _ in progress.track(range(settings.num_iters + 1), description="Batches")]
    # The first batch only warms the engine up.
    results = [result for batch in batches[1:] for result in batch]
    title = f"Latency of {settings.batch_size} x ({settings.input_len} in, {settings.output_len} out): {driver.label}"
    return _report(title, results, driver.draft_tables())


def _measure_throughput(settings: ThroughputSettings, progress: Progress) -> Report:
    driver = Driver(settings, settings.seed)
    lengths = _random_lengths(settings)
    driver.run([(1, 1)])  # This request only warms the engine up.
    task = progress.add_task("Requests", total=len(lengths))
    results = driver.run(lengths, on_finish=partial(progress.advance, task))
    seconds = max(result.chunk_times[-1] for result in results) - results[0].scheduled_time
    num_prompt_tokens = sum(prompt_len for prompt_len, _ in lengths)
    num_output_tokens = sum(output_len for _, output_len in lengths)
    row = {
        "seconds": seconds,
        "requests_per_s": len(results) / seconds,
        "output_tokens_per_s": num_output_tokens / seconds,
        "total_tokens_per_s": (num_prompt_tokens + num_output_tokens) / seconds,
        "preemptions": driver.engine.stats().num_preemptions,
    }
    title = f"Throughput of {len(results)} requests: {driver.label}"
    return _report(title, results, [Table("throughput", [row]), *driver.draft_tables()])


def _random_lengths(settings: ThroughputSettings) -> list[tuple[int, int]]:
    rng = random.Random(settings.seed)
    ratio = settings.random_range_ratio

    def vary(length: int) -> int:
        return max(round(length * rng.uniform(1 - ratio, 1 + ratio)), 1)

    return [(vary(settings.input_len), vary(settings.output_len)) for _ in range(settings.num_prompts)]


def _report(title: str, results: list[RequestResult], tables: list[Table]) -> Report:
    distribution = partial(draw_distribution, requests=len(results))
    panels = [
        partial(distribution, title="Time to first token", seconds=[result.ttft for result in results]),
        partial(distribution, title="End to end", seconds=[result.end_to_end for result in results]),
    ]
    return Report(title, [*tables, latencies(results)], panels)
