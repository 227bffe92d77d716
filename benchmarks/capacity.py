"""Simulated capacity of 64 H200s under each placement policy, for three models, two traces and two TPOT SLOs."""

import argparse
import functools
import json
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from baton.simulation.config import CostSettings
from baton.simulation.costs import SimulatedCosts, as_pair, derive_costs, read_model
from baton.simulation.load import Arrival, quick_block_size, rounded_to_blocks
from baton.simulation.search import interpolate_capacity, warm_attainment
from baton.simulation.setup import Setup
from baton.simulation.traces import read_trace
from common_engine.support.no_torch import hide_torch
from common_engine.support.resources import usable_cores
from router.slo import Slo

LLAMA = "Llama-3.1-70B-Instruct-FP8"
QWEN = "Qwen3-235B-A22B-FP8"
DEEPSEEK = "DeepSeek-R1"
# Qwen3 reaches this length with YaRN, which its config leaves off. Mooncake's longest prompts need it.
QWEN_CONTEXT = 131072
TTFT_SECONDS = 2
TTFT_SECONDS_PER_TOKEN = 0.0002
NUM_ROUTERS = 4
# The slightest change of rate moves a run's attainment by a point or two. So the closest comparison takes two runs.
NEARBY_RATES = (1, 1.002)


class Trace(NamedTuple):
    name: str
    file: str
    num_requests: int  # The whole traces would take over an hour.
    thresholds: tuple[int, ...]


AZURE = Trace("Azure", "azure_conversation.csv", 8000, (256, 512))
MOONCAKE = Trace("Mooncake", "mooncake_conversation.jsonl", 4000, (1024, 4096))


class Pool(NamedTuple):
    num_nodes: int
    tp: int = 1
    pp: int = 1
    dp: int = 1
    token_budget: int = 1024

    def __str__(self) -> str:
        sizes = [f"{name.upper()}{size}" for name in ("tp", "pp", "dp") if (size := getattr(self, name)) > 1]
        return f"{self.num_nodes} x {' '.join(sizes) or '1 GPU'}"


class Case(NamedTuple):
    model: str
    trace: Trace
    tpot_ms: int
    prefill: Pool
    decode: Pool
    aggregated: Pool
    guesses: tuple[float, float]  # The searches for two pools and for one begin at these rates.


# These are the best pair of pools and the best single pool that `baton plan` finds.
CASES = (
    Case(LLAMA, AZURE, 30, Pool(42, token_budget=2048), Pool(22), Pool(64), (282, 298)),
    Case(LLAMA, AZURE, 100, Pool(46, token_budget=2048), Pool(9, tp=2), Pool(64), (340, 400)),
    Case(LLAMA, MOONCAKE, 30, Pool(48, token_budget=2048), Pool(4, tp=4), Pool(32, tp=2), (32, 33)),
    Case(LLAMA, MOONCAKE, 100, Pool(48, token_budget=2048), Pool(4, tp=4), Pool(64), (37, 44)),
    Case(QWEN, AZURE, 30, Pool(16, pp=2, token_budget=4096), Pool(4, dp=8), Pool(8, dp=8), (425, 213)),
    Case(QWEN, AZURE, 100, Pool(20, pp=2, token_budget=4096), Pool(3, dp=8), Pool(16, dp=4), (700, 620)),
    Case(QWEN, MOONCAKE, 30, Pool(10, dp=4, token_budget=4096), Pool(3, dp=8), Pool(8, tp=4, dp=2), (39, 15)),
    Case(QWEN, MOONCAKE, 100, Pool(12, dp=4, token_budget=4096), Pool(2, tp=4, dp=2), Pool(16, dp=4), (41, 58)),
    Case(DEEPSEEK, AZURE, 30, Pool(4, tp=2, dp=4, token_budget=8192), Pool(2, dp=16), Pool(2, tp=2, dp=16), (163, 77)),
    Case(DEEPSEEK, AZURE, 100, Pool(6, dp=8, token_budget=4096), Pool(2, dp=8), Pool(8, dp=8), (290, 310)),
    Case(DEEPSEEK, MOONCAKE, 30, Pool(6, tp=2, dp=4, token_budget=8192), Pool(1, dp=16), Pool(2, tp=8, dp=4), (20, 6)),
    Case(
        DEEPSEEK,
        MOONCAKE,
        100,
        Pool(6, tp=2, dp=4, token_budget=8192),
        Pool(1, tp=4, dp=4),
        Pool(8, tp=2, dp=4),
        (22, 28),
    ),
)
COLUMNS = (
    *("Model", "Trace", "TPOT", "Prefill + decode", "`auto`", "Best fixed policy", "`auto` over it"),
    *("`auto` over round-robin", f"{NUM_ROUTERS} routers", "One pool", "Two pools gain"),
)


def pool_costs(model: Path, pool: Pool, block_size: int) -> SimulatedCosts:
    settings = CostSettings(
        model=str(model),
        gpu="H200",
        hf_overrides=json.dumps({"max_position_embeddings": QWEN_CONTEXT}) if model.name == QWEN else None,
        block_size=block_size,
        tensor_parallel_size=pool.tp,
        pipeline_parallel_size=pool.pp,
        data_parallel_size=pool.dp,
        enable_expert_parallel=pool.dp > 1,
        max_num_batched_tokens=pool.token_budget,
        max_num_seqs=min(pool.token_budget // 2, 1024),
    )
    return derive_costs(read_model(settings), settings)


def setups(case: Case, models: Path, block_size: int) -> tuple[Setup, Setup]:
    """Returns the case's two pools, and its single pool."""
    pools = (case.prefill, case.decode, case.aggregated)
    prefill, decode, aggregated = (pool_costs(models / case.model, pool, block_size) for pool in pools)
    slo = Slo(TTFT_SECONDS, TTFT_SECONDS_PER_TOKEN, case.tpot_ms / 1000)
    return (
        Setup(costs=as_pair(prefill, decode), slo=slo, prefill=case.prefill.num_nodes, decode=case.decode.num_nodes),
        Setup(costs=as_pair(aggregated, aggregated), slo=slo, prefill=0, decode=case.aggregated.num_nodes),
    )


def read_load(trace: Trace, folder: Path) -> tuple[list[Arrival], int]:
    """Returns the requests, and the block size at which to simulate them."""
    load = read_trace(folder / trace.file)[: trace.num_requests]
    block_size = quick_block_size(load)
    return rounded_to_blocks(load, block_size), block_size


def measure(case: Case, models: Path, traces: Path) -> list[str]:
    """Returns the case's row. The fixed policies are ranked at the first rate, and only the best is searched."""
    load, block_size = read_load(case.trace, traces)
    two_pools, one_pool = setups(case, models, block_size)
    fixed = {"remote": replace(two_pools, policy="remote"), "round-robin": replace(two_pools, policy="round-robin")}
    for num_tokens in case.trace.thresholds:
        fixed[f"threshold {num_tokens}"] = replace(two_pools, policy="threshold", threshold_tokens=num_tokens)
    others = {"auto": two_pools, "routers": replace(two_pools, num_routers=NUM_ROUTERS), "one pool": one_pool}

    @functools.cache
    def attainment(name: str, rate: float) -> float:
        share = warm_attainment((fixed | others)[name], load, rate)
        print(f"{case.model} {case.trace.name} {case.tpot_ms}: {name} at {rate:.1f}: {share:.1%}", file=sys.stderr)
        return share

    def mean_attainment(name: str, rate: float) -> float:
        return statistics.fmean(attainment(name, rate * factor) for factor in NEARBY_RATES)

    rate = case.guesses[0]
    auto = interpolate_capacity(functools.partial(mean_attainment, "auto"), rate)
    best_name = max(fixed, key=lambda name: attainment(name, rate))
    best_fixed = interpolate_capacity(functools.partial(mean_attainment, best_name), rate)
    round_robin = interpolate_capacity(functools.partial(attainment, "round-robin"), rate)
    aggregated = interpolate_capacity(functools.partial(attainment, "one pool"), case.guesses[1])
    return [
        case.model,
        case.trace.name,
        f"{case.tpot_ms} ms",
        f"{case.prefill} + {case.decode}",
        f"{auto:.3g}",
        f"{best_fixed:.3g}, {best_name}",
        f"{auto / best_fixed - 1:+.1%}",
        f"{auto / round_robin:.2f} x" if round_robin else "-",
        f"{100 * (attainment('routers', rate) - mean_attainment('auto', rate)):+.1f}",
        f"{aggregated:.3g}, {case.aggregated}",
        f"{auto / aggregated - 1:+.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, help="has a folder with a config.json for each model")
    parser.add_argument("traces", type=Path, help=f"has {AZURE.file} and {MOONCAKE.file}")
    options = parser.parse_args()
    hide_torch()
    print("|", " | ".join(COLUMNS), "|")
    print("|---" * len(COLUMNS) + "|")
    with ProcessPoolExecutor(usable_cores()) as processes:
        for row in processes.map(functools.partial(measure, models=options.models, traces=options.traces), CASES):
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
