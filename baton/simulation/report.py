"""A simulation's results, as text and as a plot."""

import collections
import math
from pathlib import Path

import numpy as np

from baton.simulation.load import rate_of
from baton.simulation.world import Outcome, Setup
from common_engine.errors import StartupError
from router.slo import Slo

_LATENCIES = {"ttft": "Time to first token", "tpot": "Time per output token"}


def summary(setup: Setup, outcomes: list[Outcome]) -> str:
    rate, attainment = rate_of([o.arrival for o in outcomes]), sum(o.met_slo for o in outcomes) / len(outcomes)
    # Over the whole run, or a backlog that is worked off after the last arrival would count for nothing.
    seconds = max(max(o.ended, o.arrival.seconds) for o in outcomes) - outcomes[0].arrival.seconds
    goodput, verdict = attainment * len(outcomes) / seconds, "were served" if setup.slo == Slo() else "met the SLO"
    plans = collections.Counter(outcome.plan for outcome in outcomes).most_common()
    prompt_tokens = sum(outcome.arrival.prompt_tokens for outcome in outcomes if outcome.ttft is not None)
    lines = [
        f"Simulated {len(outcomes):,} requests at {rate:.3g} a second, "
        f"on {setup.prefill} prefill and {setup.decode} decode nodes.",
        f"{'Goodput':<24}{goodput:.3g} requests a second ({attainment:.1%} {verdict})",
        f"{'Plans':<24}{', '.join(f'{plan} {count / len(outcomes):.1%}' for plan, count in plans)}",
        f"{'Cached prompt tokens':<24}{sum(o.cached_tokens for o in outcomes) / max(prompt_tokens, 1):.1%}",
    ]
    for name, title in _LATENCIES.items():
        if values := _milliseconds(outcomes, name):
            percentiles = (f"p{p} {np.percentile(values, p):,.1f}" for p in (50, 90, 99))
            lines.append(f"{title:<24}{', '.join(percentiles)} ms")
    return "\n".join(lines)


def check_plot(path: Path) -> None:
    """Before the work is done, rather than after."""
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise StartupError("--plot needs an extra. Install it: pip install '.[plot]'.") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise StartupError(f"--plot must be a .png, .svg or .pdf file in a folder that exists, not {path}.")


def draw(setup: Setup, outcomes: list[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"Simulated: {setup.prefill} prefill and {setup.decode} decode nodes")
    limits = {"ttft": setup.slo.base_ttft, "tpot": setup.slo.tpot}
    for axes, (name, title) in zip(figure.subplots(1, 2), _LATENCIES.items(), strict=True):
        values = sorted(_milliseconds(outcomes, name))
        axes.plot(values, 100 * np.arange(1, len(values) + 1) / len(outcomes))
        if math.isfinite(limits[name]):
            axes.axvline(limits[name] * 1e3, color="tab:red", linestyle="--", label="SLO")
            axes.legend(loc="lower right")
        axes.set(xlabel=f"{title}, ms", ylabel="% of all requests, shed ones included", xlim=(0, None), ylim=(0, 101))
        axes.grid(alpha=0.3)
    try:
        figure.savefig(path)
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}. Check --plot.") from None


def _milliseconds(outcomes: list[Outcome], name: str) -> list[float]:
    return [value * 1e3 for outcome in outcomes if (value := getattr(outcome, name)) is not None]
