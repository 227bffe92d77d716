"""Presents a simulation's results, as text, as a plot and in the JSON of `baton bench serve`."""

import collections
from functools import partial

import numpy as np

from baton import results as bench_results
from baton.files import draw_distribution, save_plot
from baton.report import Table, latency_row
from baton.simulation.load import rate_of
from baton.simulation.setup import Setup
from baton.simulation.world import Outcome, RequestResult
from router.slo import Slo

_LATENCY_TITLES = {"ttft": "Time to first token", "tpot": "Time per output token"}


def goodput(results: list[RequestResult]) -> float:
    """Returns the requests per second that met the SLO.

    The time runs until the last request ends, so that a backlog which outlasts the arrivals lowers the figure.
    """
    end = max(result.ended_at for result in results)
    return _num_good(results) / (end - results[0].arrival.seconds)


def summary(setup: Setup, results: list[RequestResult]) -> str:
    attainment = _num_good(results) / len(results)
    verdict = "were served" if setup.slo == Slo() else "met the SLO"
    plans = collections.Counter(result.plan for result in results)
    num_prompt_tokens = sum(result.arrival.prompt_tokens for result in results if result.ttft is not None)
    num_cached_tokens = sum(result.cached_tokens for result in results)
    rows = {
        "Goodput": f"{goodput(results):.3g} requests a second ({attainment:.1%} {verdict})",
        "Plans": ", ".join(f"{plan} {count / len(results):.1%}" for plan, count in plans.most_common()),
        "Cached prompt tokens": f"{num_cached_tokens / max(num_prompt_tokens, 1):.1%}",
    }
    for name, title in _LATENCY_TITLES.items():
        if seconds := _latencies(results, name):
            rows[title] = ", ".join(f"p{p} {np.percentile(seconds, p) * 1e3:,.1f}" for p in (50, 90, 99)) + " ms"
    return "\n".join([heading(setup, results), *(f"{label:<24}{text}" for label, text in rows.items())])


def heading(setup: Setup, results: list[RequestResult]) -> str:
    if setup.max_concurrency:
        pace = f", {setup.max_concurrency:,} at a time"
    else:
        pace = f" at {rate_of([result.arrival for result in results]):.3g} a second"
    gpus = f" ({setup.num_gpus} GPUs)" if setup.num_gpus > setup.prefill + setup.decode else ""
    pools = f"{setup.prefill} prefill and {setup.decode} decode nodes{gpus}"
    roles = ", whose roles then follow the load" if setup.role == "auto" else ""
    return f"Simulated {len(results):,} requests{pace}, on {pools}{roles}."


def tables(setup: Setup, outcome: Outcome) -> list[Table]:
    """Returns the tables that `baton bench serve` would give for these results."""
    results = list(map(_as_benchmarked, outcome.results))
    itl_row = latency_row("gap", list(outcome.itl_counts), list(outcome.itl_counts.values()))
    rows = [itl_row if row["latency"] == "gap" else row for row in bench_results.latencies(results).rows]
    return [Table("totals", [bench_results.totals(results, setup.slo)]), Table("latencies", rows)]


def plot(setup: Setup, results: list[RequestResult], path: str) -> None:
    """Saves a plot of the latencies' distributions."""
    slos = {"ttft": setup.slo.base_ttft, "tpot": setup.slo.tpot}
    panels = []
    for name, title in _LATENCY_TITLES.items():
        seconds = _latencies(results, name)
        panels.append(partial(draw_distribution, title=title, seconds=seconds, requests=len(results), limit=slos[name]))
    save_plot(path, f"Simulated: {setup.prefill} prefill and {setup.decode} decode nodes", panels)


def _as_benchmarked(result: RequestResult) -> bench_results.RequestResult:
    arrival = result.arrival
    benchmarked = bench_results.RequestResult(arrival.prompt_tokens, arrival.seconds, end_time=result.ended_at)
    if result.ttft is None:
        benchmarked.failure = result.plan
    else:
        benchmarked.chunk_times = [arrival.seconds + result.ttft, result.ended_at]
        benchmarked.num_output_tokens = arrival.output_tokens
    return benchmarked


def _num_good(results: list[RequestResult]) -> int:
    return sum(1 for result in results if result.met_slo)


def _latencies(results: list[RequestResult], name: str) -> list[float]:
    values = (getattr(result, name) for result in results)
    return [value for value in values if value is not None]
