"""`baton bench serve`."""

import asyncio
import collections
import math
import re
from functools import partial
from typing import TYPE_CHECKING

from rich.progress import Progress

from baton.bench import presets
from baton.bench.client import Client, connect
from baton.bench.config import ServeSettings
from baton.bench.replies import Reply, latencies, totals
from baton.bench.report import Drawing, Report, Row, Table, publish
from baton.files import draw_distribution
from baton.simulation.load import Arrival, at_rate, rate_of
from baton.simulation.search import TARGET, highest_rate
from baton.simulation.sources import read_load
from common_engine.errors import StartupError, brief
from common_engine.resources import allow_many_connections
from router.slo import Slo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_SHAPE = (100, 256, 64)  # requests, prompt tokens, output tokens
_PRECISION = 0.1
# Each run takes real time, so a search goes no further from its first rate than this factor.
_SEARCH_RANGE = 30
# A run shows a rate that can be kept up only if it lasts this many times as long as a request may.
_SUSTAINED_WAITS = 5


def run(settings: ServeSettings) -> None:
    names = list(presets.PRESETS) if settings.preset == ["all"] else settings.preset or []
    for name in set(names) - set(presets.PRESETS):
        raise StartupError(f"--preset must be all, or one of {', '.join(presets.PRESETS)}, not {brief(name)}.")
    load = [] if names else read_load(settings, *_DEFAULT_SHAPE)
    allow_many_connections()

    async def measure(progress: Progress) -> Report:
        async with connect(settings) as client:
            if failure := (await client.in_a_closed_loop([Arrival(0, 16, 4)], 1))[0].failure:
                raise StartupError(
                    f"A first small request failed ({failure.rstrip('.')}). Check --model and --vocab-size."
                )
            bench = _Bench(settings, client, progress)
            return await (bench.presets(names) if names else bench.search(load) if settings.find else bench.once(load))

    publish(settings, lambda progress: asyncio.run(measure(progress)))


class _Bench:
    def __init__(self, settings: ServeSettings, client: Client, progress: Progress) -> None:
        self._settings, self._client, self._progress = settings, client, progress
        self._slo = Slo.of(settings, {})
        self._title = f"{client.model} at {settings.url}"
        self._notes: list[str] = []

    async def presets(self, names: list[str]) -> Report:
        rows, runs = [], self._settings.repeat or 3
        for name in names:
            self._show(name, runs * presets.requests_in(name))
            rows.append(await presets.best_of(self._client, name, runs))
        drawings: list[Drawing] = [
            partial(_draw_bars, rows=rows, key=key) for key in ("output_tokens_per_s", "ttft_p50_ms")
        ]
        return Report(f"{self._title}, the best of {runs}", [Table("presets", rows)], drawings)

    async def once(self, load: list[Arrival]) -> Report:
        load, clients = self._fitted(load), self._settings.max_concurrency
        self._show("Requests", len(load))
        replies = await (self._client.in_a_closed_loop(load, clients) if clients else self._client.at_their_times(load))
        served = [reply for reply in replies if not reply.failure]
        parts = (
            ("Time to the first token", [reply.ttft for reply in served], self._slo.base_ttft),
            ("Time per output token", [reply.tpot or 0 for reply in served], self._slo.tpot),
        )
        drawings: list[Drawing] = [
            partial(draw_distribution, title=title, seconds=seconds, requests=len(load), limit=limit)
            for title, seconds, limit in parts
        ]
        tables = [Table("totals", [totals(replies, self._slo)]), latencies(replies)]
        return Report(self._title, tables, drawings, self._notes + self._troubles(replies))

    async def search(self, load: list[Arrival]) -> Report:
        load, loop, rows, everyone = self._fitted(load), asyncio.get_running_loop(), list[Row](), list[Reply]()

        def attainment(rate: float) -> float:
            self._show(f"{rate:.3g} a second", len(load))
            replies = asyncio.run_coroutine_threadsafe(self._client.at_their_times(at_rate(load, rate)), loop).result()
            tails = {f"{row['latency']}_p90_ms": row["p90_ms"] for row in latencies(replies).rows[:2]}
            rows.append({"rate": rate, **totals(replies, self._slo), **tails})
            everyone.extend(replies)
            return sum(reply.meets(self._slo) for reply in replies) / len(replies)

        first = rate_of(load)
        bounds = first / _SEARCH_RANGE**0.5, first * _SEARCH_RANGE
        capacity = await asyncio.to_thread(highest_rate, attainment, first, _PRECISION, bounds)
        rows.sort(key=lambda row: row["rate"] or 0)
        if is_found := 0 < capacity < math.inf:
            verdict = f"Capacity: {TARGET:.0%} of the requests meet the SLO at up to {capacity:.3g} a second."
            if (seconds := len(load) / capacity) < _SUSTAINED_WAITS * self._longest_wait(everyone):
                verdict += f" That run took only {seconds:.2g} s, which queues can absorb. Raise --num-prompts."
        elif capacity:
            verdict = "Every rate that was tried met the SLO. Raise --request-rate and --num-prompts."
        else:
            verdict = "No rate that was tried met the SLO. Lower --request-rate, or loosen the SLO."
        tables = [Table("rates", rows), Table("capacity", [{"requests_per_s": capacity if is_found else None}])]
        notes = [*self._notes, *self._troubles(everyone), verdict]
        return Report(self._title, tables, [partial(_draw_sweep, rows=rows)], notes)

    def _longest_wait(self, replies: list[Reply]) -> float:
        return max(reply.end_to_end for reply in replies if reply.meets(self._slo))

    def _fitted(self, load: list[Arrival]) -> list[Arrival]:
        """All lengths shrink alike, so the share of each prompt that is reused stays the same."""
        longest = max(arrival.prompt_tokens + arrival.output_tokens for arrival in load)
        fitting = min((self._client.context or math.inf) / longest, 1) if self._settings.trace else 1
        if (scale := self._settings.scale or fitting) == 1:
            return load
        self._client.segment_tokens *= scale
        self._notes.append(f"The trace's lengths were multiplied by {scale:.3g}.")
        return [
            a._replace(
                prompt_tokens=max(int(a.prompt_tokens * scale), 1), output_tokens=max(int(a.output_tokens * scale), 1)
            )
            for a in load
        ]

    def _show(self, what: str, requests: int) -> None:
        self._client.on_end = partial(self._progress.advance, self._progress.add_task(what, total=requests))

    def _troubles(self, replies: list[Reply]) -> list[str]:
        kinds: dict[str, list[str]] = collections.defaultdict(list)
        for failure in filter(None, (reply.failure for reply in replies)):
            kinds[failure[:10] + re.sub(r"[\d.,]+", "", failure[10:])].append(failure)
        notes = [
            f"{len(same)} failed like this: {same[0]}" for same in sorted(kinds.values(), key=len, reverse=True)[:5]
        ]
        short = self._client.short_answers
        return notes + [f"{short} answers were shorter than asked, so the server does not take ignore_eos."] * bool(
            short
        )


def _draw_bars(axes: "Axes", rows: list[Row], key: str) -> None:
    shown = [row for row in rows if key in row]
    axes.bar([str(row["preset"]) for row in shown], [float(row[key] or 0) for row in shown])
    axes.set(ylabel=key.replace("_", " "))


def _draw_sweep(axes: "Axes", rows: list[Row]) -> None:
    rates, shares = ([float(row[key] or 0) for row in rows] for key in ("rate", "percent_in_slo"))
    axes.plot(rates, shares, marker="o")
    axes.axhline(100 * TARGET, color="tab:red", linestyle="--", label="target")
    axes.set(xlabel="Requests a second", ylabel="% of all requests within the SLO", ylim=(0, 101))
