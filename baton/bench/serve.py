"""`baton bench serve`."""

import asyncio
import collections
import contextlib
import math
import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from rich.progress import Progress

from baton.bench import presets
from baton.bench.client import UNREACHABLE, Client, connect
from baton.bench.config import ServeSettings
from baton.bench.replies import Reply, backlog_growth, latencies, totals
from baton.bench.report import Drawing, Report, Row, Table, publish
from baton.cli.client import without_credentials
from baton.files import draw_distribution
from baton.simulation.load import Arrival, at_rate, rate_of
from baton.simulation.search import TARGET, highest_rate
from baton.simulation.sources import read_load
from common_engine.support.errors import StartupError, brief
from common_engine.support.resources import allow_many_connections
from router.slo import Slo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_SHAPE = (100, 256, 64)  # requests, prompt tokens, output tokens
# A server may add this many to a prompt, such as a start token.
_SPECIAL_TOKENS = 2
_PRECISION = 0.1
# Each run takes real time, so a search goes no further from its first rate than this factor.
_SEARCH_RANGE = 30
# A short run can meet any SLO while its queue grows, so a rate fails if waits grow by this many seconds a second.
_MOST_GROWTH = 0.1


def run(settings: ServeSettings) -> None:
    names = list(presets.PRESETS) if settings.preset == ["all"] else settings.preset or []
    for name in set(names) - set(presets.PRESETS):
        raise StartupError(f"--preset must be all, or one of {', '.join(presets.PRESETS)}, not {brief(name)}.")
    load = [] if names else read_load(settings, *_DEFAULT_SHAPE)
    allow_many_connections()

    async def measure(progress: Progress) -> Report:
        async with connect(settings) as client:
            probe = Arrival(0, 16, 4, text="Hello" if load and load[0].text else None)
            if failure := (await client.in_a_closed_loop([probe], 1))[0].failure:
                advice = "" if failure.startswith(("status 5", "status 429")) else " Check --model and --vocab-size."
                raise StartupError(f"A first small request failed ({failure.rstrip('.')}).{advice}")
            client.short_answers = 0
            bench = _Bench(settings, client, progress)
            return await (bench.presets(names) if names else bench.search(load) if settings.find else bench.once(load))

    publish(settings, lambda progress: asyncio.run(measure(progress)))


class _Bench:
    def __init__(self, settings: ServeSettings, client: Client, progress: Progress) -> None:
        self._settings = settings
        self._client = client
        self._progress = progress
        self._slo = Slo.of(settings, {})
        self._title = f"{client.model} at {without_credentials(settings.url)}"
        self._notes: list[str] = []
        self._ended: list[Reply] = []
        self._ending: BaseException | None = None

    async def presets(self, names: list[str]) -> Report:
        rows = []
        runs = self._settings.repeat or 3
        with self._keeping_what_is_done():
            for name in names:
                self._show(name, runs * presets.requests_in(name))
                rows.append(await presets.best_of(self._client, name, runs))
        drawings: list[Drawing] = [
            partial(_draw_bars, rows=rows, key=key) for key in ("output_tokens_per_s", "ttft_p50_ms")
        ]
        return self._report([Table("presets", rows)], drawings, f", the best of {runs}")

    async def once(self, load: list[Arrival]) -> Report:
        load = self._fitted(load)
        clients = self._settings.max_concurrency
        replies = self._ended
        self._show("Requests", len(load))
        with self._keeping_what_is_done():
            await (self._client.in_a_closed_loop(load, clients) if clients else self._client.at_their_times(load))
            if all(reply.failure for reply in replies):
                raise StartupError("Every request failed.")
        served = [reply for reply in replies if not reply.failure]
        parts = (
            ("Time to the first token", [reply.ttft for reply in served], self._slo.base_ttft),
            ("Time per output token", [reply.tpot for reply in served if reply.tpot is not None], self._slo.tpot),
        )
        drawings: list[Drawing] = [
            partial(draw_distribution, title=title, seconds=seconds, requests=len(replies), limit=limit)
            for title, seconds, limit in parts
        ]
        return self._report(
            [Table("totals", [totals(replies, self._slo)] if replies else []), latencies(replies)], drawings
        )

    async def search(self, load: list[Arrival]) -> Report:
        load = self._fitted(load)
        loop = asyncio.get_running_loop()
        rows = list[Row]()

        def attainment(rate: float) -> float:
            self._show(f"{rate:.3g} a second", len(load))
            replies = asyncio.run_coroutine_threadsafe(self._client.at_their_times(at_rate(load, rate)), loop).result()
            if replies[-1].failure.startswith(UNREACHABLE):
                raise StartupError(f"The server has gone, in the run at {rate:.3g} a second.")
            keeps_up = backlog_growth(replies) <= _MOST_GROWTH
            tails = {f"{row['latency']}_p90_ms": row["p90_ms"] for row in latencies(replies).rows[:2]}
            rows.append({"rate": rate, **totals(replies, self._slo), **tails, "keeps_up": "yes" if keeps_up else "no"})
            return min(sum(reply.meets(self._slo) for reply in replies) / len(replies), 1 if keeps_up else TARGET - 0.1)

        first = rate_of(load)
        capacity = None
        bounds = first / _SEARCH_RANGE**0.5, first * _SEARCH_RANGE
        with self._keeping_what_is_done():
            rate = await asyncio.to_thread(highest_rate, attainment, first, _PRECISION, bounds)
            self._notes.append(_verdict(rate))
            capacity = rate if 0 < rate < math.inf else None
        rows.sort(key=lambda row: row["rate"] or 0)
        tables = [Table("rates", rows), Table("capacity", [{"capacity_per_s": capacity}])]
        return self._report(tables, [partial(_draw_sweep, rows=rows)])

    @contextlib.contextmanager
    def _keeping_what_is_done(self) -> Iterator[None]:
        try:
            yield
        except StartupError as error:
            self._ending = error
        except asyncio.CancelledError:
            self._ending = KeyboardInterrupt()
            self._notes.append("It was interrupted, so this covers only what had ended.")

    def _report(self, tables: list[Table], drawings: list[Drawing], remark: str = "") -> Report:
        if self._ending and not tables[0].rows:
            raise self._ending
        return Report(self._title + remark, tables, drawings, self._troubles() + self._notes, self._ending)

    def _fitted(self, load: list[Arrival]) -> list[Arrival]:
        """All lengths shrink alike, so the share of each prompt that is reused stays the same."""
        if load[0].text is not None:
            return self._those_that_fit(load)
        longest = max(arrival.prompt_tokens + arrival.output_tokens for arrival in load)
        if not self._settings.trace and longest > (self._client.context or math.inf):
            raise StartupError(f"--input-len and --output-len add up to more than the server's {self._client.context}.")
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

    def _those_that_fit(self, load: list[Arrival]) -> list[Arrival]:
        """Real prompts are sent whole or not at all. The others keep the arrival times, so the rate stays the same."""
        if self._settings.scale:
            raise StartupError("--scale cannot change real prompts. Drop it, or set --output-len.")
        room = (self._client.context or math.inf) - _SPECIAL_TOKENS
        fitting = [arrival for arrival in load if arrival.prompt_tokens + arrival.output_tokens <= room]
        if len(fitting) < 2:
            raise StartupError(f"Fewer than two conversations fit the server's {self._client.context} tokens.")
        if len(fitting) < len(load):
            self._notes.append(
                f"{len(load) - len(fitting)} conversations exceed the server's context, and were left out."
            )
        return [arrival._replace(seconds=slot.seconds) for arrival, slot in zip(fitting, load, strict=False)]

    def _show(self, what: str, requests: int) -> None:
        task = self._progress.add_task(what, total=requests)

        def on_end(reply: Reply) -> None:
            self._ended.append(reply)
            self._progress.advance(task)

        self._client.on_end = on_end

    def _troubles(self) -> list[str]:
        kinds: dict[str, list[str]] = collections.defaultdict(list)
        for failure in filter(None, (reply.failure for reply in self._ended)):
            kinds[failure[:10] + re.sub(r"[\d.,]+", "", failure[10:])].append(failure)
        commonest = sorted(kinds.values(), key=len, reverse=True)[:5]
        notes = [f"{len(same)} failed like this: {same[0]}" for same in commonest]
        if short := self._client.short_answers:
            notes.append(f"{short} answers were shorter than asked, so the server does not take ignore_eos.")
        if any(not (reply.failure or reply.has_usage) for reply in self._ended):
            notes.append("The server sent no usage, so each chunk was counted as one token.")
        return notes


def _verdict(capacity: float) -> str:
    if capacity == math.inf:
        return "Every rate that was tried met the SLO. Raise --request-rate and --num-prompts."
    if not capacity:
        return "No rate that was tried was kept up within the SLO. Lower --request-rate, or loosen the SLO."
    return f"Capacity: it keeps up with {capacity:.3g} requests a second, and {TARGET:.0%} of them meet the SLO."


def _draw_bars(axes: "Axes", rows: list[Row], key: str) -> None:
    shown = [row for row in rows if key in row]
    axes.bar([str(row["preset"]) for row in shown], [float(row[key] or 0) for row in shown])
    axes.set(ylabel=key.replace("_", " "))


def _draw_sweep(axes: "Axes", rows: list[Row]) -> None:
    rates, shares = ([float(row[key] or 0) for row in rows] for key in ("rate", "percent_in_slo"))
    axes.plot(rates, shares, marker="o")
    axes.axhline(100 * TARGET, color="tab:red", linestyle="--", label="target")
    axes.set(xlabel="Requests a second", ylabel="% of all requests within the SLO", ylim=(0, 101))
