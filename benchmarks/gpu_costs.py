"""Fits the simulator's efficiency constants to measured serving runs on H100s, and checks them on unseen models.

The fit uses a closed-form estimate of each run, which takes microseconds. The check then leaves each model out of the
fit in turn, and replays that model's runs in the simulator itself.
"""

import argparse
import csv
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from baton.simulation.command import CLOSED_LOOP_ROUNDS
from baton.simulation.config import CostSettings
from baton.simulation.costs import SimulatedCosts, as_pair, derive_costs, derive_step_cost, read_model
from baton.simulation.load import synthetic_load, with_varied_lengths
from baton.simulation.setup import Setup
from baton.simulation.step_cost import Efficiency, StepCost
from baton.simulation.world import simulate
from common_engine.config.model_config import ModelConfig
from common_engine.scheduler.step_time import StepTime
from common_engine.scheduler.token_budget import AMPLE_SATURATIONS
from common_engine.support.errors import StartupError
from common_engine.support.no_torch import hide_torch
from router.slo import Slo

# The fit starts from these round figures, and is drawn back to them wherever the runs say little.
FIRST_GUESS = Efficiency(
    memory_share=0.8,
    matmul_share=0.6,
    expert_matmul_share=0.4,
    link_share=0.6,
    layer_seconds=40e-6,
    routing_seconds=40e-6,
    collective_seconds=10e-6,
    request_seconds=20e-3,
)
PRIOR_WEIGHT = 0.02
# Some runs are far off any physical limit, so an error counts less and less beyond this ratio's logarithm.
TYPICAL_ERROR = 0.1
# TTFT depends on each engine's scheduler and each client's habits, and so says less about the GPU than TPOT does.
TTFT_WEIGHT = 0.3
NUM_FIT_ROUNDS = 25
BLOCK_SIZE = 64
# The source's column of provenance shows that these pairs of a model and an engine were measured by InferenceX. That
# benchmark draws each length from 80% to 100% of the one that it names.
INFERENCEX_RUNS = {
    ("Llama-3.1-70B", "vllm"),
    ("MiniMax-M2.5", "vllm"),
    ("gpt-oss-120b", "vllm"),
    ("DeepSeek-V3", "trtllm"),
}
INFERENCEX_MEAN_SHARE = 0.9
# The keys are the runs' `model_path` and whether they were quantised. The values are folders with a config.json.
CONFIGS = {
    ("MiniMaxAI/MiniMax-M2.5", True): "MiniMax-M2.5",
    ("Qwen/Qwen3-235B-A22B-FP8", True): "Qwen3-235B-A22B-FP8",
    ("Qwen/Qwen3-32B", False): "Qwen3-32B",
    ("Qwen/Qwen3-32B", True): "Qwen3-32B-FP8",
    ("deepseek-ai/DeepSeek-R1", True): "DeepSeek-R1",
    ("deepseek-ai/DeepSeek-V3", True): "DeepSeek-R1",
    ("meta-llama/Llama-3.1-70B", True): "Llama-3.1-70B-Instruct-FP8",
    ("meta-llama/Llama-3.1-8B-Instruct", False): "Meta-Llama-3.1-8B",
    ("openai/gpt-oss-120b", True): "gpt-oss-120b",
}


class Pool(NamedTuple):
    settings: CostSettings
    num_nodes: int


class Run(NamedTuple):
    model: str
    backend: str
    prefill: Pool | None
    decode: Pool
    concurrency: int
    input_len: int
    output_len: int
    ttft: float
    tpot: float
    range_ratio: float = 0  # as --random-range-ratio


class Latencies(NamedTuple):
    ttft: float
    tpot: float


@functools.cache
def config_in(folder: str) -> ModelConfig:
    return read_model(CostSettings(model=folder, gpu="H100"))


def read_pool(row: dict[str, str], prefix: str, folder: Path) -> Pool:
    dp_size = int(row[f"{prefix}attention_dp_size"] or 1)
    settings = CostSettings(
        model=str(folder),
        gpu="H100",
        block_size=BLOCK_SIZE,
        tensor_parallel_size=int(row[f"{prefix}tp_size"]),
        pipeline_parallel_size=int(row[f"{prefix}pp_size"]),
        data_parallel_size=dp_size,
        enable_expert_parallel=dp_size > 1 or int(row[f"{prefix}moe_ep_size"]) > 1,
    )
    return Pool(settings, int(row.get(f"{prefix}num_workers", 1)))


def read_runs(path: Path, models: Path) -> list[Run]:
    """Leaves out the rows that do not give their batch size, since nothing can be predicted of those."""
    runs = []
    with path.open() as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        prefix = "decode_" if row["mode"] == "disagg" else ""
        if not row[f"{prefix}batch_size"]:
            continue
        folder = models / CONFIGS[row["model_path"], bool(row["precision"])]
        decode = read_pool(row, prefix, folder)
        run = Run(
            model=row["model_path"].partition("/")[2],
            backend=row["backend"],
            prefill=read_pool(row, "prefill_", folder) if prefix else None,
            decode=decode,
            concurrency=int(row[f"{prefix}batch_size"]) * decode.num_nodes * decode.settings.data_parallel_size,
            input_len=int(row["isl"]),
            output_len=int(row["osl"]),
            ttft=float(row["silicon_ttft_ms"]) / 1e3,
            tpot=float(row["silicon_tpot_ms"]) / 1e3,
        )
        if (run.model, run.backend) in INFERENCEX_RUNS:
            run = run._replace(
                input_len=round(INFERENCEX_MEAN_SHARE * run.input_len),
                output_len=round(INFERENCEX_MEAN_SHARE * run.output_len),
                range_ratio=1 / INFERENCEX_MEAN_SHARE - 1,
            )
        runs.append(run)
    print(f"{len(rows) - len(runs)} of {len(rows)} rows give no batch size, and are left out.")
    return runs


@functools.cache
def first_costs(settings: CostSettings) -> tuple[SimulatedCosts, StepCost]:
    config = config_in(settings.model)
    return derive_costs(config, settings, FIRST_GUESS), derive_step_cost(config, settings, FIRST_GUESS)


def estimate(run: Run, step_time: StepTime, request_seconds: float) -> Latencies:
    """Estimates the mean latencies of a closed loop on a decode node with this step-time model."""
    costs, _ = first_costs(run.decode.settings)
    context = run.input_len + run.output_len / 2
    num_clients = run.concurrency / run.decode.num_nodes / costs.dp_size
    batch_size = min(num_clients, costs.capacity.num_sequences_that_fit(context))
    step = step_time.decode_seconds(batch_size, context)
    if run.prefill:
        # It has no estimate of a prefill pool's queue. Taking the measured TTFT keeps that out of the fit.
        return Latencies(run.ttft, step)
    num_pairs = step_time.window.num_pairs(0, run.input_len)
    mixed_step = step_time.seconds(batch_size + run.input_len, batch_size, num_pairs)
    prefill = mixed_step - step_time.seconds(batch_size, batch_size)
    # Requests of one length that start in one step also end in one, and so keep arriving together.
    tokens_in_step = min(AMPLE_SATURATIONS * step_time.saturation_tokens, costs.capacity.max_num_batched_tokens)
    num_together = min(math.ceil(tokens_in_step / run.input_len), batch_size)
    # They wait for the step that is running. In the first round, they also wait for half of all the others.
    num_ahead = 1 if run.range_ratio else min(1.5 * num_together, batch_size)
    ttft = request_seconds + 2 * step + (num_ahead + batch_size / 2 / CLOSED_LOOP_ROUNDS) * prefill
    tpot = step + (batch_size - num_ahead) * prefill / run.output_len
    return Latencies(ttft + (num_clients / batch_size - 1) * run.output_len * tpot, tpot)


def log_errors(runs: Sequence[Run], efficiency: Efficiency) -> np.ndarray[Any, Any]:
    """Returns a row for each run, with the logarithms of the ratios of its estimated and its measured latencies."""

    @functools.cache
    def step_time(settings: CostSettings) -> StepTime:
        _, step_cost = first_costs(settings)
        return dataclasses.replace(step_cost, efficiency=efficiency).step_time()

    estimates = [estimate(run, step_time(run.decode.settings), efficiency.request_seconds) for run in runs]
    return np.log(np.array(estimates) / [(run.ttft, run.tpot) for run in runs])


def fit(runs: Sequence[Run]) -> Efficiency:
    """Runs Gauss-Newton on the constants' logarithms. Every model counts alike, however many runs it has."""
    models = [run.model for run in runs]
    weights = np.outer([1 / models.count(model) for model in models], (TTFT_WEIGHT, 1)).ravel()
    first = np.log(FIRST_GUESS)
    upper_bounds = [0 if name.endswith("_share") else math.inf for name in Efficiency._fields]
    identity = np.eye(len(first))

    def errors_at(logs: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        return log_errors(runs, Efficiency(*np.exp(logs).tolist())).ravel()

    logs = first
    for _ in range(NUM_FIT_ROUNDS):
        errors = errors_at(logs)
        slopes = np.stack([(errors_at(logs + 1e-3 * unit) - errors) / 1e-3 for unit in identity], 1)
        robust_weights = weights / (1 + (errors / TYPICAL_ERROR) ** 2) / TYPICAL_ERROR
        curvature = slopes.T @ (robust_weights[:, None] * slopes) + PRIOR_WEIGHT * identity
        gradient = slopes.T @ (robust_weights * errors) + PRIOR_WEIGHT * (logs - first)
        logs = np.minimum(logs - np.clip(np.linalg.solve(curvature, gradient), -0.5, 0.5), upper_bounds)
    return Efficiency(*(float(f"{value:.3g}") for value in np.exp(logs)))


def replay(run: Run, efficiency: Efficiency) -> Latencies:
    """Returns the run's mean latencies as `baton simulate --max-concurrency` gives them."""
    prefill_pool = run.prefill or run.decode._replace(num_nodes=0)
    prefill, decode = (
        derive_costs(config_in(pool.settings.model), pool.settings, efficiency) for pool in (prefill_pool, run.decode)
    )
    setup = Setup(
        costs=as_pair(prefill, decode),
        slo=Slo(),
        prefill=prefill_pool.num_nodes,
        decode=run.decode.num_nodes,
        policy="remote" if run.prefill else "local",
        max_concurrency=run.concurrency,
    )
    load = synthetic_load(CLOSED_LOOP_ROUNDS * run.concurrency, run.input_len, run.output_len, seed=0)
    results = simulate(setup, with_varied_lengths(load, run.range_ratio, seed=0))
    ttft = statistics.fmean(result.ttft for result in results if result.ttft)
    return Latencies(ttft, statistics.fmean(result.tpot for result in results if result.tpot))


def can_run(run: Run) -> bool:
    try:
        for pool in filter(None, (run.prefill, run.decode)):
            first_costs(pool.settings)
    except StartupError as error:
        print(f"A run of {run.model} is left out. {error}")
        return False
    return True


def print_errors(pairs: Iterable[tuple[Run, Latencies]], group_of: Callable[[Run], str]) -> None:
    errors_by_group: dict[str, list[Latencies]] = {}
    for run, predicted in pairs:
        errors = Latencies(predicted.ttft / run.ttft - 1, predicted.tpot / run.tpot - 1)
        errors_by_group.setdefault(group_of(run), []).append(errors)
    for group, errors_of_group in sorted(errors_by_group.items()):
        ttft, tpot = np.median(np.abs(errors_of_group), 0)
        print(f"| {group} | {len(errors_of_group)} | {tpot:.0%} | {ttft:.0%} |")


def mode_of(run: Run) -> str:
    return "disaggregated" if run.prefill else "aggregated"


def family_of(run: Run) -> str:
    """DeepSeek-V3 has the shape of R1, so the two are left out together."""
    return run.model.replace("V3", "R1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the H100 rows of aiconfigurator's silicon_sample.csv")
    parser.add_argument("models", type=Path, help="a folder with a folder for each model's config.json")
    parser.add_argument("--fit-only", action="store_true")
    options = parser.parse_args()
    hide_torch()
    runs = list(filter(can_run, read_runs(options.runs, options.models)))
    print(f"Fitted to all the runs: {fit(runs)}")
    if options.fit_only:
        return
    families = set(map(family_of, runs))
    unseen = {family: fit([run for run in runs if family_of(run) != family]) for family in families}
    with ProcessPoolExecutor() as processes:
        predictions = list(processes.map(replay, runs, [unseen[family_of(run)] for run in runs]))
    pairs = list(zip(runs, predictions, strict=True))
    print("| Runs | Number | Median error in TPOT | In TTFT |\n|---|---|---|---|")
    print_errors(pairs, lambda run: f"{run.model}, {mode_of(run)}")
    print_errors(pairs, lambda run: f"All of {run.backend}")
    print_errors(pairs, lambda run: f"All {mode_of(run)}")
    print_errors(pairs, lambda run: "All")


if __name__ == "__main__":
    main()
