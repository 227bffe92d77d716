"""`baton plan`: screens every deployment of a model in closed form, simulates the best few, and compares them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from rich.progress import Progress

from baton.files import check_file, write_file
from baton.planning.config import MAX_GPUS, PlanSettings
from baton.planning.deployments import Deployment, Goal, LayoutPair, layout_pairs, ranked
from baton.planning.finalists import MAX_REQUESTS, num_requests_needed, simulated_capacity
from baton.planning.layouts import Layout, find_layouts
from baton.planning.screening import ThroughputEstimator, Workload
from baton.planning.values import helm_values, simulate_flags
from baton.report import Report, Row, Table, publish
from baton.simulation.costs import read_model
from baton.simulation.load import Arrival, quick_block_size, rate_of, rounded_to_blocks
from baton.simulation.search import SLO_TARGET
from baton.simulation.sources import read_load
from common_engine.support.errors import StartupError
from common_engine.support.no_torch import hide_torch
from common_engine.support.resources import usable_cores
from router.slo import Slo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# So many aggregated deployments are simulated, and as many disaggregated ones.
_NUM_FINALISTS = 3
# The simulated capacities are no more exact than this. Two pools are more to run, so they must gain more to come first.
_MIN_GAIN = 0.1
_PLOTTED_TPOTS = np.geomspace(0.004, 0.25, 16).tolist()

Ranking = list[tuple[LayoutPair, Deployment]]


class Finalist(NamedTuple):
    deployment: Deployment
    capacity: float  # requests a second

    def goodput_per_gpu(self, goal: Goal) -> float:
        return SLO_TARGET * self.capacity / goal.gpus_counted(self.deployment)


def run(settings: PlanSettings) -> None:
    hide_torch()
    check_file(settings.output_values, "--output-values")
    publish(settings, functools.partial(_plan, settings))


def _plan(settings: PlanSettings, progress: Progress) -> Report:
    slo = Slo.of(settings, {})
    load = read_load(settings, num_requests=MAX_REQUESTS, num_prompt_tokens=1024, num_output_tokens=128)
    if load[0].text is not None and not (settings.num_gpus or settings.request_rate):
        raise StartupError("A ShareGPT file has no arrival times. Give --request-rate or --num-gpus.")
    goal = Goal(settings.num_gpus, None if settings.num_gpus else settings.request_rate or rate_of(load))
    config = read_model(settings)
    block_size = settings.block_size
    # With recurrent layers, the block size decides how much memory their checkpoints take.
    if block_size is None and not config.recurrent:
        block_size = quick_block_size(load)
        load = rounded_to_blocks(load, block_size)
    layouts = find_layouts(config, settings, block_size)
    workload = Workload(load, layouts[0].costs.step_time.window)

    def rank_for(any_slo: Slo) -> Ranking:
        return ranked(layout_pairs(layouts, ThroughputEstimator(workload, any_slo), settings), goal)

    ranking = rank_for(slo)
    shortlist = [pair for is_disaggregated in (False, True) for pair in _best_of_kind(ranking, is_disaggregated)]
    finalists = _simulate(shortlist, goal, load, slo, progress)
    if not finalists:
        raise StartupError(_describe_failure(layouts, workload, goal))
    if settings.output_values:
        write_file(settings.output_values, helm_values(finalists[0].deployment, settings))
    gpu = settings.gpu_spec.name
    aim = f"on {goal.num_gpus} x {gpu}" if goal.num_gpus else f"for {goal.rate:.3g} requests a second on the {gpu}"
    title = f"Simulated: the best {len(finalists)} of {len(ranking)} deployments {aim}"
    notes = [
        _verdict(finalists, goal),
        f"At its capacity, {SLO_TARGET:.0%} of a deployment's requests meet the SLO. The step times are those of a "
        "well-tuned engine, and Baton's own have not been measured on a GPU. They are far less certain for two pools "
        "and for pipelines than for one pool.",
        f"To simulate the first row in full, give `baton simulate` the same model, GPU, load and SLO, with: "
        f"{simulate_flags(finalists[0].deployment)}",
    ]
    num_needed = max(num_requests_needed(deployment) for _, deployment in shortlist)
    if len(load) < num_needed:
        notes.append(
            f"{len(load):,} requests are too few to fill the batches, so these are too high. Give {num_needed:,}."
        )
    panel = functools.partial(_draw, rank_for=rank_for, goal=goal, finalists=finalists, slo=slo)
    return Report(title, [Table("deployments", [_row(each, goal) for each in finalists])], [panel], notes)


def _best_of_kind(ranking: Ranking, is_disaggregated: bool) -> Ranking:
    """Keeps the best for each decode layout, because many differ only in the pool that is not the bottleneck."""
    best_by_layout: dict[Layout, tuple[LayoutPair, Deployment]] = {}
    for layouts, deployment in ranking:
        if bool(deployment.prefill) == is_disaggregated:
            best_by_layout.setdefault(deployment.decode.layout, (layouts, deployment))
    return list(best_by_layout.values())[:_NUM_FINALISTS]


def _simulate(shortlist: Ranking, goal: Goal, load: list[Arrival], slo: Slo, progress: Progress) -> list[Finalist]:
    """Returns those that serve any load, the best first."""
    task = progress.add_task("Simulations", total=len(shortlist))
    with ProcessPoolExecutor(min(usable_cores(), max(len(shortlist), 1))) as processes:
        simulate = functools.partial(simulated_capacity, load=load, slo=slo)
        deployments = [deployment for _, deployment in shortlist]
        capacities = list(progress.track(processes.map(simulate, deployments), len(deployments), task_id=task))
        simulated = dict(zip(deployments, capacities, strict=True))
        sized = [(pair, _resized(pair, deployment, simulated[deployment], goal)) for pair, deployment in shortlist]
        # A correction holds only roughly at another size, so a deployment that was resized is simulated again.
        resized = [each.deployment for _, each in sized if each and each.deployment not in simulated]
        simulated.update(zip(resized, processes.map(simulate, resized), strict=True))
    finalists = []
    for pair, each in sized:
        if each is None:
            continue
        capacity = simulated[each.deployment]
        if goal.rate and capacity < goal.rate:
            finalists.append(_resized(pair, each.deployment, capacity, goal))
        else:
            finalists.append(Finalist(each.deployment, capacity))
    return sorted(filter(None, finalists), key=functools.partial(_sort_key, goal))


def _resized(pair: LayoutPair, deployment: Deployment, capacity: float, goal: Goal) -> Finalist | None:
    """For a given rate, the simulated capacity may show that the deployment must be larger, or can be smaller."""
    if not capacity:
        return None
    correction = capacity / deployment.estimated_rate
    resized = pair.for_rate(goal.rate / correction) if goal.rate else deployment
    return resized and Finalist(resized, correction * resized.estimated_rate)


def _sort_key(goal: Goal, finalist: Finalist) -> tuple[float, float]:
    handicap = 1 + _MIN_GAIN if finalist.deployment.prefill else 1
    return goal.sort_key(finalist.deployment, finalist.capacity / handicap)


def _row(finalist: Finalist, goal: Goal) -> Row:
    deployment = finalist.deployment
    return {
        "prefill": str(deployment.prefill or "none"),
        "decode": str(deployment.decode),
        "gpus": deployment.num_gpus,
        "capacity_per_s": finalist.capacity,
        "goodput_per_s_per_gpu": finalist.goodput_per_gpu(goal),
        "limited_by": deployment.limit,
    }


def _verdict(finalists: list[Finalist], goal: Goal) -> str:
    aggregated = next((each for each in finalists if not each.deployment.prefill), None)
    disaggregated = next((each for each in finalists if each.deployment.prefill), None)
    if disaggregated is None:
        return "Two pools do not pay: no pair of pools fits these GPUs and meets the SLO."
    if aggregated is None:
        return "Two pools pay: no single pool meets the SLO."
    sizes = (disaggregated.deployment.num_gpus, aggregated.deployment.num_gpus)
    if goal.rate and sizes[0] != sizes[1]:
        verdict = "pay" if sizes[0] < sizes[1] else "do not pay"
        return f"Two pools {verdict}: they need {sizes[0]} GPUs, where one pool needs {sizes[1]}."
    gain = disaggregated.capacity / aggregated.capacity - 1
    difference = f"{abs(gain):.0%} {'more' if gain > 0 else 'less'} than the best single pool"
    if goal.rate:
        difference = f"{difference} on the {sizes[0]} GPUs that both need"
    if abs(gain) < _MIN_GAIN:
        return f"Two pools do not clearly pay: they serve {difference}, which is within the simulation's error."
    return f"Two pools {'pay' if gain > 0 else 'do not pay'}: they serve {difference}."


def _describe_failure(layouts: list[Layout], workload: Workload, goal: Goal) -> str:
    all_costs = [layout.costs for layout in layouts]
    context = max(costs.context for costs in all_costs)
    if workload.long_request_tokens > context:
        return f"Over {1 - SLO_TARGET:.0%} of the requests exceed the {context:,} tokens that any node can hold."
    tpot = min(costs.step_time.decode_seconds(1, workload.context) for costs in all_costs)
    num_tokens = workload.long_prompt_tokens
    ttft = min(
        costs.request_seconds + costs.step_time.prefill_seconds(0, num_tokens, num_tokens) for costs in all_costs
    )
    return (
        f"No deployment on up to {goal.num_gpus or MAX_GPUS} GPUs meets the SLO. Even alone, a request's TPOT is at "
        f"best {tpot * 1e3:.1f} ms, and the TTFT of {num_tokens:,} tokens is {ttft * 1e3:,.0f} ms. "
        "Loosen the SLO, or choose a faster GPU."
    )


def _draw(axes: "Axes", rank_for: Callable[[Slo], Ranking], goal: Goal, finalists: list[Finalist], slo: Slo) -> None:
    rankings = [rank_for(dataclasses.replace(slo, tpot=tpot)) for tpot in _PLOTTED_TPOTS]
    for is_disaggregated, name in ((False, "one pool"), (True, "two pools")):
        curve = []
        for ranking in rankings:
            best = [deployment for _, deployment in _best_of_kind(ranking, is_disaggregated)[:1]]
            curve.append(sum(each.estimated_rate / goal.gpus_counted(each) for each in best))
        # Whatever meets a tight SLO meets a looser one, though its nodes may need to be given the tight one.
        (line,) = axes.plot(np.multiply(_PLOTTED_TPOTS, 1e3), np.maximum.accumulate(curve), label=f"{name}, estimated")
        simulated = [
            each.goodput_per_gpu(goal) for each in finalists if bool(each.deployment.prefill) == is_disaggregated
        ]
        if simulated and math.isfinite(slo.tpot):
            axes.plot(slo.tpot * 1e3, max(simulated), "o", color=line.get_color(), label=f"{name}, simulated")
    axes.set(xscale="log", xlabel="TPOT SLO, ms", ylabel="Goodput: requests a second for each GPU", ylim=(0, None))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xticks([5, 10, 20, 50, 100, 200])
