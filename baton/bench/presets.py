"""The five standard workloads of docs/performance.md."""

import asyncio
import contextlib
import statistics
import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from baton.bench.replies import Reply
from baton.bench.report import Row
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
    "single": ClosedLoop(1, 4, 128, 128),
    "batch": ClosedLoop(32, 64, 256, 128),
    "prefill": ClosedLoop(1, 4, 2048, 1),
    "long": ClosedLoop(16, 16, 2048, 128),
}
PRESETS = (*CLOSED_LOOPS, "mixed")
_STREAMS, _STREAM, _DISTURBANCE = 8, Arrival(0, 32, 3000), [Arrival(0, 2048, 1)] * 4
_SETTLING_SECONDS, _CALM_SECONDS = 0.2, 2.0


async def best_of(client: "Client", name: str, runs: int) -> Row:
    """Neighbours on a machine only ever slow a run down."""
    if name == "mixed":
        return {"preset": name} | min([await _mixed(client) for _ in range(runs)], key=lambda run: run["gap_p99_ms"])
    results = [await _closed_loop(client, CLOSED_LOOPS[name]) for _ in range(runs)]
    return {"preset": name} | max(results, key=lambda run: run["output_tokens_per_s"])


def requests_in(name: str) -> int:
    return CLOSED_LOOPS[name].requests if name in CLOSED_LOOPS else len(_DISTURBANCE)


async def _closed_loop(client: "Client", shape: ClosedLoop) -> dict[str, float]:
    begun, load = time.perf_counter(), [Arrival(0, shape.prompt_tokens, shape.output_tokens)] * shape.requests
    replies = _checked(client, await client.in_a_closed_loop(load, shape.clients))
    if not all(reply.has_usage for reply in replies):
        raise StartupError("The server sends no usage, so its tokens cannot be counted. A preset needs include_usage.")
    rate = shape.requests / (time.perf_counter() - begun)
    rates = {"prompt_tokens_per_s": rate * shape.prompt_tokens, "output_tokens_per_s": rate * shape.output_tokens}
    return rates | _figures(replies, [gap for reply in replies for gap in reply.gaps])


async def _mixed(client: "Client") -> dict[str, float]:
    """The gaps in steady streams while long prompts are read one by one, and in the calm after."""
    streams = [Reply(_STREAM.prompt_tokens, time.perf_counter()) for _ in range(_STREAMS)]
    tasks = [asyncio.create_task(client.send(_STREAM, stream)) for stream in streams]
    try:
        while not any(stream.ended for stream in streams) and min(len(stream.arrivals) for stream in streams) < 8:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        _checked(client, streams)
        begun = time.perf_counter()
        prompts = _checked(client, await client.in_a_closed_loop(_DISTURBANCE, 1))
        settled = time.perf_counter() + _SETTLING_SECONDS
        await asyncio.sleep(_CALM_SECONDS)
        if any(stream.ended for stream in _checked(client, streams)):
            raise StartupError("This server is too fast for the mixed preset: a stream ended before the prompts did.")
    finally:
        for task in tasks:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
    gaps = [(at, gap) for stream in streams for at, gap in zip(stream.arrivals[1:], stream.gaps, strict=True)]
    calm = [gap for at, gap in gaps if at - gap > settled]
    figures = _figures(prompts, [gap for at, gap in gaps if at > begun and at - gap < settled])
    return figures | ({"calm_gap_p50_ms": 1e3 * statistics.median(calm)} if calm else {})


def _figures(replies: list[Reply], gaps: list[float]) -> dict[str, float]:
    figures = {"ttft_p50_ms": 1e3 * statistics.median(reply.ttft for reply in replies)}
    return figures | {f"gap_p{rank}_ms": 1e3 * float(np.percentile(gaps, rank)) for rank in (50, 99) if gaps}


def _checked(client: "Client", replies: list[Reply]) -> list[Reply]:
    """A preset's figures compare only if all its work was done."""
    if failure := next((reply.failure for reply in replies if reply.failure), None):
        raise StartupError(f"A request of the preset failed ({failure.rstrip('.')}).")
    if client.short_answers:
        raise StartupError("The server wrote fewer tokens than were asked for. A preset needs it to take ignore_eos.")
    return replies
