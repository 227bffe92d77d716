"""`baton bench serve`: runs one load, the standard presets or a search for the capacity against a server."""

import asyncio
import collections
import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from rich.progress import Progress

from baton.bench import presets
from baton.bench.client import UNREACHABLE, Client, connect
from baton.bench.config import ServeSettings
from baton.cli.client import without_credentials
from baton.files import draw_distribution
from baton.report import Panel, Report, Row, Table, column, publish
from baton.results import RequestResult, count_within_slo, latencies, successful, totals, ttft_growth
from baton.simulation.load import Arrival, at_rate, rate_of
from baton.simulation.search import SLO_TARGET, highest_rate
from baton.simulation.sources import read_load
from common_engine.support.errors import StartupError, brief
from common_engine.support.resources import allow_many_connections
from router.slo import Slo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_NUM_RUNS = 3
# A server may add this many tokens to a text prompt, such as BOS.
_NUM_SPECIAL_TOKENS = 2
_SEARCH_PRECISION = 0.1
# Each run takes real time, so a search goes no further from its first rate than this factor.
_SEARCH_RANGE = 30
# A short run can meet any SLO while its queue grows, so a rate fails if the TTFT grows by more seconds per second.
_MAX_TTFT_GROWTH = 0.1
_MAX_FAILURE_NOTES = 5


def run(settings: ServeSettings) -> None:
    preset_names = _preset_names(settings)
    load = [] if preset_names else read_load(settings, num_requests=100, num_prompt_tokens=256, num_output_tokens=64)
    allow_many_connections()

    async def measure(progress: Progress) -> Report:
        async with connect(settings) as client:
            await _probe(client, with_text=bool(load and load[0].text))
            benchmark = _ServeBenchmark(settings, client, progress)
            if preset_names:
                return await benchmark.run_presets(preset_names)
            if settings.find:
                return await benchmark.find_capacity(load)
            return await benchmark.run_load(load)

    publish(settings, lambda progress: asyncio.run(measure(progress)))


def _preset_names(settings: ServeSettings) -> Sequence[str]:
    if settings.preset == ["all"]:
        return presets.PRESETS
    names = settings.preset or []
    for name in names:
        if name not in presets.PRESETS:
            raise StartupError(f"--preset must be all, or one of {', '.join(presets.PRESETS)}, not {brief(name)}.")
    return names


async def _probe(client: Client, *, with_text: bool) -> None:
    """Sends one small request, so that a wrong model name or vocabulary size fails before the benchmark starts."""
    request = Arrival(seconds=0, prompt_tokens=16, output_tokens=4, text="Hello" if with_text else None)
    (result,) = await client.run_closed_loop([request], concurrency=1)
    if result.failure:
        is_server_fault = result.failure.startswith(("status 5", "status 429"))
        advice = "" if is_server_fault else " Check --model and --vocab-size."
        raise StartupError(f"A first small request failed ({result.failure.rstrip('.')}).{advice}")
    client.num_short_completions = 0


class _ServeBenchmark:
    def __init__(self, settings: ServeSettings, client: Client, progress: Progress) -> None:
        self._settings = settings
        self._client = client
        self._progress = progress
        self._slo = Slo.of(settings, {})
        self._title = f"{client.model} at {without_credentials(settings.url)}"
        self._notes: list[str] = []
        self._finished: list[RequestResult] = []
        self._error: BaseException | None = None

    async def run_presets(self, names: Sequence[str]) -> Report:
        rows = []
        num_runs = self._settings.repeat or _DEFAULT_NUM_RUNS
        with self._keep_partial_results():
            for name in names:
                self._track_progress(name, num_runs * presets.num_requests_in(name))
                rows.append(await presets.best_of(self._client, name, num_runs))
        panels = [partial(_draw_bars, rows=rows, key=key) for key in ("output_tokens_per_s", "ttft_p50_ms")]
        return self._report([Table("presets", rows)], panels, title_suffix=f", the best of {num_runs}")

    async def run_load(self, load: list[Arrival]) -> Report:
        load = self._fit_to_server(load)
        results = self._finished
        self._track_progress("Requests", len(load))
        with self._keep_partial_results():
            if self._settings.max_concurrency:
                await self._client.run_closed_loop(load, self._settings.max_concurrency)
            else:
                await self._client.run_open_loop(load)
            if not successful(results):
                raise StartupError("Every request failed.")
        ttfts = [result.ttft for result in successful(results)]
        tpots = [result.tpot for result in successful(results) if result.tpot is not None]
        distribution = partial(draw_distribution, requests=len(results))
        panels = [
            partial(distribution, title="Time to first token", seconds=ttfts, limit=self._slo.base_ttft),
            partial(distribution, title="Time per output token", seconds=tpots, limit=self._slo.tpot),
        ]
        total_rows = [totals(results, self._slo)] if results else []
        return self._report([Table("totals", total_rows), latencies(results)], panels)

    async def find_capacity(self, load: list[Arrival]) -> Report:
        load = self._fit_to_server(load)
        loop = asyncio.get_running_loop()
        rows: list[Row] = []

        # The search is the simulator's, which is synchronous, so it calls this from another thread.
        def slo_attainment(rate: float) -> float:
            self._track_progress(f"{rate:.3g} a second", len(load))
            results = asyncio.run_coroutine_threadsafe(self._client.run_open_loop(at_rate(load, rate)), loop).result()
            if results[-1].failure.startswith(UNREACHABLE):
                raise StartupError(f"The server has gone, in the run at {rate:.3g} a second.")
            keeps_up = ttft_growth(results) <= _MAX_TTFT_GROWTH
            p90s = {f"{row['latency']}_p90_ms": row["p90_ms"] for row in latencies(results).rows[:2]}
            rows.append({"rate": rate, **totals(results, self._slo), **p90s, "keeps_up": "yes" if keeps_up else "no"})
            attainment = count_within_slo(results, self._slo) / len(results)
            return attainment if keeps_up else min(attainment, SLO_TARGET - 0.1)

        first_rate = rate_of(load)
        bounds = (first_rate / math.sqrt(_SEARCH_RANGE), first_rate * _SEARCH_RANGE)
        capacity = None
        with self._keep_partial_results():
            rate = await asyncio.to_thread(highest_rate, slo_attainment, first_rate, _SEARCH_PRECISION, bounds)
            self._notes.append(_describe_capacity(rate))
            capacity = rate if 0 < rate < math.inf else None
        rows.sort(key=lambda row: row["rate"] or 0)
        tables = [Table("rates", rows), Table("capacity", [{"capacity_per_s": capacity}])]
        return self._report(tables, [partial(_draw_sweep, rows=rows)])

    @contextlib.contextmanager
    def _keep_partial_results(self) -> Iterator[None]:
        """Defers an error or a Ctrl-C until what has been measured is published."""
        try:
            yield
        except StartupError as error:
            self._error = error
        except asyncio.CancelledError:
            self._error = KeyboardInterrupt()
            self._notes.append("The run was interrupted, so this covers only the requests that had finished.")

    def _report(self, tables: list[Table], panels: Sequence[Panel], title_suffix: str = "") -> Report:
        if self._error and not tables[0].rows:
            raise self._error
        return Report(self._title + title_suffix, tables, panels, self._warnings() + self._notes, self._error)

    def _fit_to_server(self, load: list[Arrival]) -> list[Arrival]:
        """Scales all of a trace's lengths by one factor, so that the shared fraction of each prompt stays the same."""
        max_model_len = self._client.max_model_len or math.inf
        if load[0].text is not None:
            return self._drop_long_conversations(load, max_model_len)
        longest = max(arrival.prompt_tokens + arrival.output_tokens for arrival in load)
        if not self._settings.trace and longest > max_model_len:
            raise StartupError(f"--input-len and --output-len add up to more than the server's {max_model_len}.")
        scale = self._settings.scale or min(max_model_len / longest, 1)
        if scale == 1:
            return load
        self._client.tokens_per_segment *= scale
        self._notes.append(f"The trace's lengths were multiplied by {scale:.3g}.")
        return [
            arrival._replace(
                prompt_tokens=max(int(arrival.prompt_tokens * scale), 1),
                output_tokens=max(int(arrival.output_tokens * scale), 1),
            )
            for arrival in load
        ]

    def _drop_long_conversations(self, load: list[Arrival], max_model_len: float) -> list[Arrival]:
        """Real prompts are sent whole or not at all. The rest take the first arrival times, which keeps the rate."""
        if self._settings.scale:
            raise StartupError("--scale cannot change real prompts. Drop it, or set --output-len.")
        max_tokens = max_model_len - _NUM_SPECIAL_TOKENS
        kept = [arrival for arrival in load if arrival.prompt_tokens + arrival.output_tokens <= max_tokens]
        if len(kept) < 2:
            raise StartupError(f"Fewer than two conversations fit the server's {max_model_len} tokens.")
        if len(kept) < len(load):
            self._notes.append(f"{len(load) - len(kept)} conversations exceed the server's context, and were left out.")
        return [arrival._replace(seconds=original.seconds) for arrival, original in zip(kept, load, strict=False)]

    def _track_progress(self, description: str, num_requests: int) -> None:
        task = self._progress.add_task(description, total=num_requests)

        def on_finish(result: RequestResult) -> None:
            self._finished.append(result)
            self._progress.advance(task)

        self._client.on_finish = on_finish

    def _warnings(self) -> list[str]:
        failures_by_kind: dict[str, list[str]] = collections.defaultdict(list)
        for result in self._finished:
            if result.failure:
                failures_by_kind[_failure_kind(result.failure)].append(result.failure)
        most_common = sorted(failures_by_kind.values(), key=len, reverse=True)[:_MAX_FAILURE_NOTES]
        notes = [f"{len(failures)} failed like this: {failures[0]}" for failures in most_common]
        if num_short := self._client.num_short_completions:
            notes.append(f"{num_short} completions were shorter than requested, so the server ignores ignore_eos.")
        if not all(result.has_usage for result in successful(self._finished)):
            notes.append("The server sent no usage, so each chunk was counted as one token.")
        return notes


def _failure_kind(failure: str) -> str:
    """Removes the numbers in which like failures differ, but keeps a leading HTTP status."""
    status_length = len("status 429")
    return failure[:status_length] + re.sub(r"[\d.,]+", "", failure[status_length:])


def _describe_capacity(capacity: float) -> str:
    if capacity == math.inf:
        return "Every rate that was tried met the SLO. Raise --request-rate and --num-prompts."
    if not capacity:
        return "No rate that was tried was kept up within the SLO. Lower --request-rate, or loosen the SLO."
    return f"Capacity: it keeps up with {capacity:.3g} requests a second, and {SLO_TARGET:.0%} of them meet the SLO."


def _draw_bars(axes: "Axes", rows: list[Row], key: str) -> None:
    shown = [row for row in rows if key in row]
    axes.bar([str(row["preset"]) for row in shown], column(shown, key))
    axes.set(ylabel=key.replace("_", " "))


def _draw_sweep(axes: "Axes", rows: list[Row]) -> None:
    axes.plot(column(rows, "rate"), column(rows, "percent_in_slo"), marker="o")
    axes.axhline(100 * SLO_TARGET, color="tab:red", linestyle="--", label="target")
    axes.set(xlabel="Requests per second", ylabel="% of all requests within the SLO", ylim=(0, 101))
