"""`baton simulate`."""

import math

from rich.console import Console

from baton.files import check_plot
from baton.simulation import report
from baton.simulation.config import SimulateSettings
from baton.simulation.costs import costs_by_role
from baton.simulation.load import Arrival, at_rate, rate_of
from baton.simulation.search import MOST_NODES, TARGET, find_capacity, find_pools
from baton.simulation.sources import STEADY_TTFTS, read_load, steady_requests
from baton.simulation.world import Setup, simulate
from common_engine.support.errors import StartupError
from common_engine.support.no_torch import hide_torch
from router.slo import Slo


def run(settings: SimulateSettings) -> None:
    hide_torch()
    check_plot(settings.plot)
    slo = Slo.of(settings, {})
    load = _read_load(settings, settings.request_rate, slo)
    threshold = 1024 if settings.threshold_tokens is None else settings.threshold_tokens
    pools = {"prefill": settings.prefill, "decode": settings.decode, "threshold_tokens": threshold}
    setup = Setup(costs=costs_by_role(settings), slo=slo, policy=settings.placement, **pools)
    with Console(stderr=True).status("Simulating"):
        setup, load, answer = _search(settings, setup, load)
        # A capacity is known only after the search, and may show that the load was too short.
        while settings.find == "capacity" and _is_short(load, slo):
            longer = _read_load(settings, rate_of(load), slo)
            if len(longer) <= len(load):
                break
            setup, load, answer = _search(settings, setup, at_rate(longer, rate_of(load)))
        outcomes = simulate(setup, load)
    print(answer + report.summary(setup, outcomes))
    if settings.find and _is_short(load, slo):
        seconds = load[-1].seconds - load[0].seconds
        print(f"\nThe load lasts only {seconds:.3g} s, so queues absorb much of it. Give it more with --num-prompts.")
    if settings.plot:
        report.draw(setup, outcomes, settings.plot)


def _read_load(settings: SimulateSettings, rate: float | None, slo: Slo) -> list[Arrival]:
    return read_load(settings, steady_requests(1000, rate, slo), 1024, 128)


def _is_short(load: list[Arrival], slo: Slo) -> bool:
    return load[-1].seconds - load[0].seconds < STEADY_TTFTS * slo.base_ttft < math.inf


def _search(settings: SimulateSettings, setup: Setup, load: list[Arrival]) -> tuple[Setup, list[Arrival], str]:
    goal = f"{TARGET:.0%} of the requests meet the SLO"
    too_long = sum(arrival.prompt_tokens + arrival.output_tokens > setup.context for arrival in load) / len(load)
    if settings.find and too_long > 1 - TARGET:
        raise StartupError(f"{too_long:.0%} of the requests exceed the {setup.context:,} tokens that a node can hold.")
    if settings.find == "capacity":
        if not (rate := find_capacity(setup, load, rate_of(load))):
            raise StartupError(f"At no rate do {goal}. Loosen it, or choose faster nodes.")
        if rate == math.inf:
            raise StartupError(f"Even if all {len(load)} arrive at once, {goal}. Give it more with --num-prompts.")
        return setup, at_rate(load, rate), f"Capacity: {goal} at up to {rate:.3g} a second.\n\n"
    if settings.find == "pools":
        if not (found := find_pools(setup, load)):
            raise StartupError(f"Not even on {MOST_NODES} nodes do {goal}. Loosen it, or choose faster nodes.")
        return found, load, f"You need {found.prefill} prefill and {found.decode} decode: then {goal}.\n\n"
    return setup, load, ""
