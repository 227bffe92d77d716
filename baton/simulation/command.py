"""`baton simulate`: runs a workload on a simulated cluster, or searches for its capacity or its pool sizes."""

import math

from rich.console import Console

from baton.files import check_file, check_plot
from baton.report import Report, write_json
from baton.simulation import report
from baton.simulation.config import SimulateSettings
from baton.simulation.costs import costs_by_role
from baton.simulation.load import Arrival, at_rate, rate_of
from baton.simulation.search import MAX_NODES, SLO_TARGET, find_capacity, find_pools
from baton.simulation.setup import Setup
from baton.simulation.sources import STEADY_STATE_TTFTS, num_requests_for_steady_state, read_load
from baton.simulation.world import simulate_with_itls
from common_engine.support.errors import StartupError
from common_engine.support.no_torch import hide_torch
from router.slo import Slo

_DEFAULT_THRESHOLD_TOKENS = 1024
# In a closed loop, each client sends this many requests by default, as in most published benchmarks.
CLOSED_LOOP_ROUNDS = 10


def run(settings: SimulateSettings) -> None:
    hide_torch()
    check_file(settings.output_json, "--output-json")
    check_plot(settings.plot)
    slo = Slo.of(settings, {})
    load = _read_load(settings, settings.request_rate, slo)
    threshold = _DEFAULT_THRESHOLD_TOKENS if settings.threshold_tokens is None else settings.threshold_tokens
    setup = Setup(
        costs=costs_by_role(settings),
        slo=slo,
        policy=settings.placement,
        prefill=settings.prefill,
        decode=settings.decode,
        threshold_tokens=threshold,
        max_concurrency=settings.max_concurrency,
        role=settings.role,
        num_routers=settings.routers,
    )
    with Console(stderr=True).status("Simulating"):
        setup, load, headline = _search(settings, setup, load)
        # A capacity is known only after the search, and may show that the load was too short.
        while settings.find == "capacity" and _is_too_short(load, slo):
            longer = _read_load(settings, rate_of(load), slo)
            if len(longer) <= len(load):
                break
            setup, load, headline = _search(settings, setup, at_rate(longer, rate_of(load)))
        outcome = simulate_with_itls(setup, load)
    print(headline + report.summary(setup, outcome.results))
    if settings.find and _is_too_short(load, slo):
        seconds = load[-1].seconds - load[0].seconds
        print(f"\nThe load lasts only {seconds:.3g} s, so queues absorb much of it. Give it more with --num-prompts.")
    if settings.output_json:
        notes = [headline.strip()] if headline else []
        title = report.heading(setup, outcome.results)
        write_json(Report(title, report.tables(setup, outcome), panels=[], notes=notes), settings)
    if settings.plot:
        report.plot(setup, outcome.results, settings.plot)


def _read_load(settings: SimulateSettings, rate: float | None, slo: Slo) -> list[Arrival]:
    if settings.max_concurrency:
        num_requests = CLOSED_LOOP_ROUNDS * settings.max_concurrency
    else:
        num_requests = num_requests_for_steady_state(minimum=1000, rate=rate, slo=slo)
    return read_load(settings, num_requests=num_requests, num_prompt_tokens=1024, num_output_tokens=128)


def _is_too_short(load: list[Arrival], slo: Slo) -> bool:
    if slo.base_ttft == math.inf:
        return False
    return load[-1].seconds - load[0].seconds < STEADY_STATE_TTFTS * slo.base_ttft


def _search(settings: SimulateSettings, setup: Setup, load: list[Arrival]) -> tuple[Setup, list[Arrival], str]:
    """Applies --find. Returns the setup and the load that it found, and a headline for the report."""
    goal = f"{SLO_TARGET:.0%} of the requests meet the SLO"
    fraction_too_long = sum(arrival.prompt_tokens + arrival.output_tokens > setup.context for arrival in load) / len(
        load
    )
    if settings.find and fraction_too_long > 1 - SLO_TARGET:
        raise StartupError(
            f"{fraction_too_long:.0%} of the requests exceed the {setup.context:,} tokens that a node can hold."
        )
    if settings.find == "capacity":
        rate = find_capacity(setup, load, rate_of(load))
        if not rate:
            raise StartupError(f"At no rate do {goal}. Loosen it, or choose faster nodes.")
        if rate == math.inf:
            raise StartupError(f"Even if all {len(load)} arrive at once, {goal}. Give it more with --num-prompts.")
        return setup, at_rate(load, rate), f"Capacity: {goal} at up to {rate:.3g} a second.\n\n"
    if settings.find == "pools":
        found = find_pools(setup, load)
        if not found:
            raise StartupError(f"Not even on {MAX_NODES} nodes do {goal}. Loosen it, or choose faster nodes.")
        return found, load, f"You need {found.prefill} prefill and {found.decode} decode: then {goal}.\n\n"
    return setup, load, ""
