"""A simulation's results, as text and as a plot."""

import collections
from functools import partial

import numpy as np

from baton.files import draw_distribution, save_plot
from baton.simulation.load import rate_of
from baton.simulation.world import Outcome, Setup
from router.slo import Slo

_LATENCIES = {"ttft": "Time to first token", "tpot": "Time per output token"}


def goodput(outcomes: list[Outcome]) -> float:
    """Over the whole run, or a backlog that is worked off after the last arrival would count for nothing."""
    seconds = max(max(o.ended, o.arrival.seconds) for o in outcomes) - outcomes[0].arrival.seconds
    return sum(outcome.met_slo for outcome in outcomes) / seconds


def summary(setup: Setup, outcomes: list[Outcome]) -> str:
    rate, attainment = rate_of([o.arrival for o in outcomes]), sum(o.met_slo for o in outcomes) / len(outcomes)
    verdict = "were served" if setup.slo == Slo() else "met the SLO"
    plans = collections.Counter(outcome.plan for outcome in outcomes).most_common()
    prompt_tokens = sum(outcome.arrival.prompt_tokens for outcome in outcomes if outcome.ttft is not None)
    lines = [
        f"Simulated {len(outcomes):,} requests at {rate:.3g} a second, "
        f"on {setup.prefill} prefill and {setup.decode} decode nodes.",
        f"{'Goodput':<24}{goodput(outcomes):.3g} requests a second ({attainment:.1%} {verdict})",
        f"{'Plans':<24}{', '.join(f'{plan} {count / len(outcomes):.1%}' for plan, count in plans)}",
        f"{'Cached prompt tokens':<24}{sum(o.cached_tokens for o in outcomes) / max(prompt_tokens, 1):.1%}",
    ]
    for name, title in _LATENCIES.items():
        if values := _seconds(outcomes, name):
            percentiles = (f"p{p} {np.percentile(values, p) * 1e3:,.1f}" for p in (50, 90, 99))
            lines.append(f"{title:<24}{', '.join(percentiles)} ms")
    return "\n".join(lines)


def draw(setup: Setup, outcomes: list[Outcome], path: str) -> None:
    limits = {"ttft": setup.slo.base_ttft, "tpot": setup.slo.tpot}
    drawings = [
        partial(
            draw_distribution, title=title, seconds=_seconds(outcomes, name), requests=len(outcomes), limit=limits[name]
        )
        for name, title in _LATENCIES.items()
    ]
    save_plot(path, f"Simulated: {setup.prefill} prefill and {setup.decode} decode nodes", drawings)


def _seconds(outcomes: list[Outcome], name: str) -> list[float]:
    return [value for outcome in outcomes if (value := getattr(outcome, name)) is not None]
