"""`baton bench tune`: searches the scheduler's limits and the two pools' sizes in the simulator."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml
from rich.progress import Progress

from baton.bench.config import TuneSettings
from baton.files import check_file, write_file
from baton.planning.values import slo_values
from baton.report import Report, Row, Table, publish
from baton.simulation.costs import costs_by_role
from baton.simulation.load import Arrival, at_rate, rate_of
from baton.simulation.report import goodput
from baton.simulation.search import SLO_TARGET, attainment, find_capacity
from baton.simulation.setup import Setup
from baton.simulation.sources import num_requests_for_steady_state, read_load
from baton.simulation.world import simulate
from common_engine.config.fields import flag
from common_engine.support.errors import StartupError
from common_engine.support.no_torch import hide_torch
from router.config import SloSettings
from router.slo import Slo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_NUM_REQUESTS = 500
_TOKEN_BUDGETS = [2**exponent for exponent in range(5, 15)]
_SEQUENCE_LIMITS = [2**exponent for exponent in range(11)]
# SLO attainment varies by about this much by chance, so a smaller gain is no reason to change a setting.
_MIN_GAIN = 0.005


class Candidate(NamedTuple):
    """One combination of the settings that are tuned. The fields are named after their flags."""

    max_num_batched_tokens: int
    max_num_seqs: int
    prefill: int

    def applied_to(self, setup: Setup) -> Setup:
        """`setup` must have all its nodes in the decode pool."""
        costs = {
            role: node_costs.with_limits(self.max_num_seqs, self.max_num_batched_tokens)
            for role, node_costs in setup.costs.items()
        }
        return dataclasses.replace(setup, costs=costs, prefill=self.prefill, decode=setup.decode - self.prefill)


def run(settings: TuneSettings) -> None:
    hide_torch()
    check_file(settings.output_config, "--output-config")
    check_file(settings.output_values, "--output-values")
    publish(settings, functools.partial(_measure, settings))


def _measure(settings: TuneSettings, progress: Progress) -> Report:
    load = _read_load(settings, _DEFAULT_NUM_REQUESTS)
    setup = Setup(costs=costs_by_role(settings), slo=Slo.of(settings, {}), prefill=0, decode=settings.nodes)
    limits = setup.costs["decode"].capacity
    task = progress.add_task("Simulations", total=None)
    first = Candidate(limits.max_num_batched_tokens, limits.max_num_seqs, prefill=0)
    rate = settings.request_rate or _overload_rate(first.applied_to(setup), load)
    num_requests = num_requests_for_steady_state(_DEFAULT_NUM_REQUESTS, rate, setup.slo)
    if num_requests > len(load):
        load = _read_load(settings, num_requests)
    load = at_rate(load, rate)
    attainments: dict[Candidate, float] = {}

    def attainment_of(candidate: Candidate) -> float:
        if candidate not in attainments:
            attainments[candidate] = attainment(candidate.applied_to(setup), load)
            progress.advance(task)
        return attainments[candidate]

    def row(label: str, candidate: Candidate) -> Row:
        return {
            "settings": label,
            **candidate._asdict(),
            "decode": settings.nodes - candidate.prefill,
            "percent_in_slo": 100 * attainment_of(candidate),
            "goodput_per_s": goodput(simulate(candidate.applied_to(setup), load)),
        }

    best = _coordinate_search(first, settings.nodes, attainment_of)
    if not attainment_of(best):
        raise StartupError("Under no setting does any request meet the SLO. Loosen it, or choose faster nodes.")
    _write_settings(settings, best)
    table = Table("results", [row("first", first), row("best", best)])
    panels = [functools.partial(_draw, name=name, best=best, attainments=attainments) for name in Candidate._fields]
    title = f"Simulated: {len(attainments)} settings for {settings.nodes} nodes, at {rate:.3g} requests a second"
    return Report(title, [table], panels, _notes(settings, attainment_of(best)))


def _read_load(settings: TuneSettings, num_requests: int) -> list[Arrival]:
    return read_load(settings, num_requests=num_requests, num_prompt_tokens=1024, num_output_tokens=128)


def _overload_rate(setup: Setup, load: list[Arrival]) -> float:
    """Returns a rate just above the setup's capacity, which is where settings differ most."""
    capacity = find_capacity(setup, load, rate_of(load), precision=0.1)
    if capacity == math.inf:
        raise StartupError(f"Even if all {len(load)} arrive at once, they meet the SLO. Raise --num-prompts.")
    return 1.2 * capacity if capacity else rate_of(load)


def _coordinate_search(first: Candidate, num_nodes: int, score: Callable[[Candidate], float]) -> Candidate:
    """Optimises one setting at a time, until none of them improves the score."""
    prefill_sizes = sorted({min(round(num_nodes * eighths / 8), num_nodes - 1) for eighths in range(8)})
    options = {"max_num_batched_tokens": _TOKEN_BUDGETS, "max_num_seqs": _SEQUENCE_LIMITS, "prefill": prefill_sizes}
    best = first
    previous = None
    while best != previous:
        previous = best
        for name, values in options.items():
            challenger = max((best._replace(**{name: value}) for value in values), key=score)
            if score(challenger) > score(best) + _MIN_GAIN:
                best = challenger
    return best


def _notes(settings: TuneSettings, best_attainment: float) -> list[str]:
    notes = []
    if not settings.request_rate:
        notes.append("That rate is 20% above the capacity of the first settings, where settings differ most.")
    elif best_attainment < SLO_TARGET:
        notes.append(f"Even so, under {SLO_TARGET:.0%} meet the SLO at this rate.")
    if settings.costs:
        notes.append("Each node needs as many cores as the measured one had. `baton up` shares a machine's among them.")
    return notes


def _write_settings(settings: TuneSettings, best: Candidate) -> None:
    limits = {"max-num-batched-tokens": best.max_num_batched_tokens, "max-num-seqs": best.max_num_seqs}
    pool_sizes = {"prefill": best.prefill, "decode": settings.nodes - best.prefill}
    slo = {name: value for name, value in settings.shared_with(SloSettings).items() if value}
    if settings.output_config:
        config = limits | pool_sizes | {name.replace("_", "-"): value for name, value in slo.items()}
        write_file(settings.output_config, yaml.safe_dump(config))
    if settings.output_values:
        values: dict[str, Any] = {role: {"replicas": size} for role, size in pool_sizes.items()}
        values["flags"] = limits
        values["slo"] = slo_values(settings)
        write_file(settings.output_values, yaml.safe_dump(values))


def _draw(axes: "Axes", name: str, best: Candidate, attainments: dict[Candidate, float]) -> None:
    """Plots the SLO attainment against one setting, with the others at their best values."""
    points = []
    for candidate, fraction in attainments.items():
        value = getattr(candidate, name)
        if candidate == best._replace(**{name: value}):
            points.append((value, 100 * fraction))
    points.sort()
    axes.plot([str(value) for value, _ in points], [percent for _, percent in points], marker="o")
    axes.tick_params("x", labelrotation=45)
    axes.set(xlabel=flag(name), ylabel="% of all requests within the SLO", ylim=(0, 101))
