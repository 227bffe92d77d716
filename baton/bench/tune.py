"""`baton bench tune`: searches a node's limits and the pools' split in the simulator."""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml
from rich.progress import Progress

from baton.bench.config import TuneSettings
from baton.bench.report import Report, Row, Table, publish
from baton.files import check_file, write_file
from baton.simulation.costs import costs_by_role
from baton.simulation.load import Arrival, at_rate, rate_of
from baton.simulation.report import goodput
from baton.simulation.search import TARGET, attainment, find_capacity
from baton.simulation.sources import num_requests_for_steady_state, read_load
from baton.simulation.world import Setup, simulate
from common_engine.config.fields import flag
from common_engine.support.errors import StartupError
from common_engine.support.no_torch import hide_torch
from router.slo import Slo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DEFAULT_SHAPE = (500, 1024, 128)  # requests, prompt tokens, output tokens
_BUDGETS = [1 << n for n in range(5, 15)]
_SEQUENCES = [1 << n for n in range(11)]
# Runs differ by about this much by chance, so less is no reason to change a setting.
_GAIN = 0.005


class Choice(NamedTuple):
    max_num_batched_tokens: int
    max_num_seqs: int
    prefill: int

    def applied_to(self, setup: Setup) -> Setup:
        limits = {"max_num_batched_tokens": self.max_num_batched_tokens, "max_num_seqs": self.max_num_seqs}
        costs = {
            role: c._replace(capacity=dataclasses.replace(c.capacity, **limits)) for role, c in setup.costs.items()
        }
        return dataclasses.replace(setup, costs=costs, prefill=self.prefill, decode=setup.decode - self.prefill)


def run(settings: TuneSettings) -> None:
    hide_torch()
    check_file(settings.output_config, "--output-config")
    check_file(settings.output_values, "--output-values")
    publish(settings, functools.partial(_measure, settings))


def _measure(settings: TuneSettings, progress: Progress) -> Report:
    load = read_load(settings, *_DEFAULT_SHAPE)
    setup = Setup(costs=costs_by_role(settings), slo=Slo.of(settings, {}), prefill=0, decode=settings.nodes)
    capacity = setup.costs["decode"].capacity
    task = progress.add_task("Simulations", total=None)
    best = first = Choice(capacity.max_num_batched_tokens, capacity.max_num_seqs, 0)
    # Settings differ most where the pools are just overloaded.
    rate = settings.request_rate or 1.2 * _capacity(first.applied_to(setup), load) or rate_of(load)
    requests, *lengths = _DEFAULT_SHAPE
    if (steady := num_requests_for_steady_state(requests, rate, setup.slo)) > len(load):
        load = read_load(settings, steady, *lengths)
    load = at_rate(load, rate)
    shares: dict[Choice, float] = {}

    def share(choice: Choice) -> float:
        if choice not in shares:
            shares[choice] = attainment(choice.applied_to(setup), load)
            progress.advance(task)
        return shares[choice]

    splits = sorted({min(round(settings.nodes * eighths / 8), settings.nodes - 1) for eighths in range(8)})
    last = None
    while best != last:
        last = best
        for name, options in zip(Choice._fields, (_BUDGETS, _SEQUENCES, splits), strict=True):
            rival = max((best._replace(**{name: option}) for option in options), key=share)
            best = rival if share(rival) > share(best) + _GAIN else best
    if not share(best):
        raise StartupError("Under no setting does any request meet the SLO. Loosen it, or choose faster nodes.")
    _write(settings, best)

    def row(choice: Choice) -> Row:
        figures = {
            "percent_in_slo": 100 * share(choice),
            "goodput_per_s": goodput(simulate(choice.applied_to(setup), load)),
        }
        return {**choice._asdict(), "decode": settings.nodes - choice.prefill, **figures}

    rows = [{"settings": "first", **row(first)}, {"settings": "best", **row(best)}]
    drawings = [functools.partial(_draw, name=name, best=best, shares=shares) for name in Choice._fields]
    notes = []
    if not settings.request_rate:
        notes.append("That rate is 20% above the capacity of the first settings, where settings differ most.")
    elif share(best) < TARGET:
        notes.append(f"Even so, under {TARGET:.0%} meet the SLO at this rate.")
    if settings.costs:
        notes.append("Each node needs as many cores as the measured one had. `baton up` shares a machine's among them.")
    title = f"Simulated: {len(shares)} settings for {settings.nodes} nodes, at {rate:.3g} requests a second"
    return Report(title, [Table("results", rows)], [*drawings], notes)


def _capacity(setup: Setup, load: list[Arrival]) -> float:
    if (rate := find_capacity(setup, load, rate_of(load), precision=0.1)) == math.inf:
        raise StartupError(f"Even if all {len(load)} arrive at once, they meet the SLO. Raise --num-prompts.")
    return rate


def _write(settings: TuneSettings, best: Choice) -> None:
    limits = {"max-num-batched-tokens": best.max_num_batched_tokens, "max-num-seqs": best.max_num_seqs}
    pools = {"prefill": best.prefill, "decode": settings.nodes - best.prefill}
    names = {"slo_ttft_ms": "ttftMs", "slo_ttft_ms_per_1k_tokens": "ttftMsPer1kTokens", "slo_tpot_ms": "tpotMs"}
    slo = {name: value for name in names if (value := getattr(settings, name))}
    config: dict[str, Any] = limits | pools | {flag(name)[2:]: value for name, value in slo.items()}
    values: dict[str, Any] = {"flags": limits, "slo": {names[name]: value for name, value in slo.items()}}
    values |= {role: {"replicas": count} for role, count in pools.items()}
    for path, content in ((settings.output_config, config), (settings.output_values, values)):
        if path:
            write_file(path, yaml.safe_dump(content))


def _draw(axes: "Axes", name: str, best: Choice, shares: dict[Choice, float]) -> None:
    """Along one setting, with the others at their best."""
    line = sorted(
        (getattr(c, name), 100 * s) for c, s in shares.items() if c == best._replace(**{name: getattr(c, name)})
    )
    axes.plot([str(value) for value, _ in line], [percent for _, percent in line], marker="o")
    axes.tick_params("x", labelrotation=45)
    axes.set(xlabel=flag(name), ylabel="% of all requests within the SLO", ylim=(0, 101))
