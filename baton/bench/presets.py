"""The five standard workloads of docs/performance.md. Their JSON keys, a public format, call the ITL `gap`."""

import asyncio
import contextlib
import itertools
import statistics
import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from baton.report import Row
from baton.results import RequestResult
from baton.simulation.load import Arrival
from common_engine.support.errors import StartupError

if TYPE_CHECKING:
    from baton.bench.client import Client


class ClosedLoop(NamedTuple):
    clients: int
    requests: int
    prompt_tokens: int
    output_tokens: int


CLOSED_LOOPS = {
    "single": ClosedLoop(clients=1, requests=4, prompt_tokens=128, output_tokens=128),
    "batch": ClosedLoop(clients=32, requests=64, prompt_tokens=256, output_tokens=128),
    "prefill": ClosedLoop(clients=1, requests=4, prompt_tokens=2048, output_tokens=1),
    "long": ClosedLoop(clients=16, requests=16, prompt_tokens=2048, output_tokens=128),
}
PRESETS = (*CLOSED_LOOPS, "mixed")

# The mixed preset measures how much long prefills delay streams that are decoding.
_NUM_STREAMS = 8
_STREAM = Arrival(seconds=0, prompt_tokens=32, output_tokens=3000)
_NUM_WARM_UP_CHUNKS = 8
_LONG_PROMPTS = [Arrival(seconds=0, prompt_tokens=2048, output_tokens=1)] * 4
_SETTLING_SECONDS = 0.2
_CALM_SECONDS = 2.0


async def best_of(client: "Client", name: str, num_runs: int) -> Row:
    """Reports the best run rather than the mean, because other work on the machine can only slow a run down."""
    if name == "mixed":
        runs = [await _run_mixed(client) for _ in range(num_runs)]
        best = min(runs, key=lambda run: run["gap_p99_ms"])
    else:
        runs = [await _run_closed_loop(client, CLOSED_LOOPS[name]) for _ in range(num_runs)]
        best = max(runs, key=lambda run: run["output_tokens_per_s"])
    return {"preset": name, **best}


def num_requests_in(name: str) -> int:
    """Returns how many requests finish in one run of the preset."""
    return CLOSED_LOOPS[name].requests if name in CLOSED_LOOPS else len(_LONG_PROMPTS)


async def _run_closed_loop(client: "Client", workload: ClosedLoop) -> dict[str, float]:
    load = [Arrival(0, workload.prompt_tokens, workload.output_tokens)] * workload.requests
    start_time = time.perf_counter()
    results = await client.run_closed_loop(load, concurrency=workload.clients)
    requests_per_second = workload.requests / (time.perf_counter() - start_time)
    _require_complete(client, results)
    if not all(result.has_usage for result in results):
        raise StartupError("The server sends no usage, so its tokens cannot be counted. A preset needs include_usage.")
    throughput = {
        "prompt_tokens_per_s": requests_per_second * workload.prompt_tokens,
        "output_tokens_per_s": requests_per_second * workload.output_tokens,
    }
    return throughput | _latency_metrics(results, [itl for result in results for itl in result.itls])


async def _run_mixed(client: "Client") -> dict[str, float]:
    """Measures the ITL of steady streams while long prompts are prefilled one by one, and in the calm afterwards."""
    streams = [RequestResult(_STREAM.prompt_tokens, time.perf_counter()) for _ in range(_NUM_STREAMS)]
    tasks = [asyncio.create_task(client.send(_STREAM, stream)) for stream in streams]
    try:
        while _are_warming_up(streams):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        _require_complete(client, streams)
        start_time = time.perf_counter()
        prefills = await client.run_closed_loop(_LONG_PROMPTS, concurrency=1)
        _require_complete(client, prefills)
        settled_time = time.perf_counter() + _SETTLING_SECONDS
        await asyncio.sleep(_CALM_SECONDS)
        _require_complete(client, streams)
        if any(stream.end_time for stream in streams):
            raise StartupError("This server is too fast for the mixed preset: a stream ended before the prompts did.")
    finally:
        for task in tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
    intervals = [interval for stream in streams for interval in itertools.pairwise(stream.chunk_times)]
    disturbed_itls = [end - start for start, end in intervals if end > start_time and start < settled_time]
    calm_itls = [end - start for start, end in intervals if start > settled_time]
    metrics = _latency_metrics(prefills, disturbed_itls)
    if calm_itls:
        metrics["calm_gap_p50_ms"] = 1e3 * statistics.median(calm_itls)
    return metrics


def _are_warming_up(streams: list[RequestResult]) -> bool:
    if any(stream.end_time for stream in streams):
        return False
    return any(len(stream.chunk_times) < _NUM_WARM_UP_CHUNKS for stream in streams)


def _latency_metrics(results: list[RequestResult], itls: list[float]) -> dict[str, float]:
    metrics = {"ttft_p50_ms": 1e3 * statistics.median(result.ttft for result in results)}
    if itls:
        metrics["gap_p50_ms"] = 1e3 * float(np.percentile(itls, 50))
        metrics["gap_p99_ms"] = 1e3 * float(np.percentile(itls, 99))
    return metrics


def _require_complete(client: "Client", results: list[RequestResult]) -> None:
    """Two servers' results for a preset are comparable only if both did all of its work."""
    for result in results:
        if result.failure:
            raise StartupError(f"A request of the preset failed ({result.failure.rstrip('.')}).")
    if client.num_short_completions:
        raise StartupError("The server generated fewer tokens than requested. A preset needs it to honour ignore_eos.")
