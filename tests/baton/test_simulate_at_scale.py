"""Simulations of sharded models, of each kind of KV cache, and of closed loops."""

import dataclasses
import json
import statistics

import pytest

from baton.simulation.config import SimulateSettings
from baton.simulation.costs import costs_by_role
from baton.simulation.load import Arrival, at_rate, synthetic_load
from baton.simulation.scheduler import SimulatedScheduler
from baton.simulation.setup import Setup
from baton.simulation.step_cost import FITTED_EFFICIENCY as FITTED
from baton.simulation.world import simulate
from common_engine.support.errors import StartupError
from router.slo import Slo
from tests.support.cluster import run_baton

LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "max_position_embeddings": 8192}
# transformers' defaults for these are Mixtral-8x7B and DeepSeek-V3.
MIXTRAL = {"model_type": "mixtral"}
DEEPSEEK = {"model_type": "deepseek_v3"}
WINDOWED = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 256, "max_window_layers": 8}
WIDE = {"data_parallel_size": 4, "enable_expert_parallel": True}


@pytest.fixture
def folder_of(tmp_path):
    def folder_of(config):
        (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
        return str(tmp_path)

    return folder_of


@pytest.fixture
def costs_of(folder_of):
    def costs_of(config, gpu="H200", **settings):
        return costs_by_role(SimulateSettings(model=folder_of(config), gpu=gpu, block_size=64, **settings))

    return costs_of


def mean(results, name):
    return statistics.mean(getattr(result, name) for result in results)


def test_a_step_reads_only_the_experts_that_its_tokens_choose(costs_of):
    step_time = costs_of(MIXTRAL)["decode"].step_time
    every_expert = 32 * 8 * 3 * 4096 * 14336 * 2 / (FITTED.memory_share * 4800e9)
    assert [step_time.expert_seconds(num_tokens) for num_tokens in (1, 2, 500)] == pytest.approx(
        [every_expert * 2 / 8, every_expert * 7 / 16, every_expert]
    )
    # One token of each of four ranks chooses as many as four tokens do, and each GPU holds a quarter of them.
    assert costs_of(MIXTRAL, **WIDE)["decode"].step_time.expert_seconds(1) == pytest.approx(
        step_time.expert_seconds(4) / 4
    )


def test_tensor_parallelism_divides_the_work_but_pays_for_its_links_and_copies_kv_heads(costs_of):
    one, two, eight, sixteen = (
        costs_of(LLAMA, tensor_parallel_size=size)["decode"].step_time for size in (1, 2, 8, 16)
    )
    assert two.per_token_past_knee == pytest.approx(one.per_token_past_knee / 2)
    assert two.per_token - one.per_token == pytest.approx(64 * 8192 / (FITTED.link_share * 450e9))
    assert eight.per_context == pytest.approx(one.per_context / 8)
    assert sixteen.per_context == pytest.approx(eight.per_context)
    assert sixteen.base > eight.base  # It crosses two hosts.
    assert costs_of(LLAMA, tensor_parallel_size=16, gpus_per_host=16)["decode"].step_time.base < eight.base


def test_data_parallelism_holds_more_latent_kv_than_tensor_parallelism(costs_of):
    by_tensor = costs_of(DEEPSEEK, tensor_parallel_size=16)["decode"]
    by_data = costs_of(DEEPSEEK, **WIDE | {"data_parallel_size": 16})["decode"]
    assert by_data.num_gpus == by_tensor.num_gpus == 16
    assert by_data.dp_size * by_data.capacity.blocks > 3 * by_tensor.capacity.blocks


@pytest.mark.parametrize(("gpu", "speedup"), [("A100", 1), ("L40S", 2), ("H100", 2), ("H200", 2), ("B200", 2)])
def test_fp8_is_multiplied_faster_only_where_the_gpu_has_it(costs_of, gpu, speedup):
    plain, fp8 = (costs_of(LLAMA, gpu, quantization=each)["decode"].step_time for each in (None, "fp8"))
    assert plain.per_token_past_knee == pytest.approx(speedup * fp8.per_token_past_knee)


def test_each_pool_takes_its_own_sizes_and_is_named_in_their_errors(costs_of):
    costs = costs_of(
        MIXTRAL, **WIDE, prefill_data_parallel_size=1, prefill_tensor_parallel_size=2, decode_max_num_seqs=7
    )
    assert [(each.num_gpus, each.dp_size) for each in costs.values()] == [(2, 1), (4, 4)]
    assert [each.capacity.max_num_seqs for each in costs.values()] == [1024, 7]
    with pytest.raises(StartupError, match="In the prefill pool, --tensor-parallel-size 3 does not divide"):
        costs_of(MIXTRAL, prefill_tensor_parallel_size=3)
    with pytest.raises(StartupError, match="its weights would take 93 GB of each GPU's 72"):
        costs_of(MIXTRAL, "H100")
    with pytest.raises(StartupError, match="--prefill-max-num-seqs needs a prefill node"):
        costs_of(MIXTRAL, prefill=0, prefill_max_num_seqs=2)


def test_a_prompt_on_one_data_parallel_rank_holds_up_the_decodes_of_the_others(costs_of):
    def tpot_beside_a_prompt(num_nodes, **sizes):
        setup = Setup(costs=costs_of(MIXTRAL, **sizes), slo=Slo(), prefill=0, decode=num_nodes)
        alone, beside = (
            simulate(setup, [Arrival(0, 16, 100), *more])[0].tpot for more in ([], [Arrival(0.1, 8000, 1)])
        )
        return beside / alone

    assert tpot_beside_a_prompt(4) == pytest.approx(1, rel=0.01)
    assert tpot_beside_a_prompt(1, **WIDE) > 1.2


def test_a_pipeline_is_no_faster_for_one_request_and_nearly_twice_as_fast_for_many(costs_of):
    def seconds(pp_size, load):
        setup = Setup(costs=costs_of(LLAMA, pipeline_parallel_size=pp_size), slo=Slo(), prefill=0, decode=1)
        return max(result.ended_at for result in simulate(setup, load))

    one = [Arrival(0, 100, 100)]
    many = [Arrival(0, 4000, 2)] * 64
    assert seconds(2, one) == pytest.approx(seconds(1, one), rel=0.02)
    assert 1.8 < seconds(1, many) / seconds(2, many) < 2


@pytest.mark.parametrize("policy", ["remote", "local"])
@pytest.mark.parametrize(
    ("config", "settings", "tolerance"),
    [
        (LLAMA, {}, 0.02),
        (LLAMA, {"kv_cache_size": "1GiB"}, 0.05),
        (WINDOWED, {}, 0.02),
        ({"model_type": "mamba2"}, {}, 0.02),
        (MIXTRAL, WIDE, 0.05),
    ],
    ids=["dense", "short of blocks", "windows", "recurrent", "data parallel"],
)
def test_the_shortcut_for_decodes_gives_the_latencies_of_the_whole_scheduler(
    costs_of, monkeypatch, config, settings, tolerance, policy
):
    setup = Setup(costs=costs_of(config, **settings), slo=Slo(tpot=0.03), prefill=1, decode=1, policy=policy)
    load = [arrival._replace(segments=(0, 1, 2)) for arrival in at_rate(synthetic_load(40, 3000, 150, 0), 8)]
    quick = simulate(setup, load)
    monkeypatch.setattr(SimulatedScheduler, "batch_decodes", lambda *_: None)
    whole = simulate(setup, load)
    assert all(result.met_slo for result in quick)
    assert statistics.median(result.cached_tokens for result in quick) >= 1024
    for name in ("ttft", "tpot"):
        assert mean(quick, name) == pytest.approx(mean(whole, name), rel=tolerance)


def test_blocks_behind_a_window_are_freed_for_other_sequences(costs_of):
    def seconds(config):
        setup = Setup(costs=costs_of(config, kv_cache_size="4GiB"), slo=Slo(), prefill=0, decode=1)
        return max(result.ended_at for result in simulate(setup, [Arrival(0, 16, 2000)] * 8))

    assert seconds(WINDOWED) < 0.75 * seconds({"model_type": "qwen2"})


def test_a_closed_loop_keeps_its_number_of_requests_in_flight(costs_of):
    setup = Setup(costs=costs_of(LLAMA), slo=Slo(), prefill=0, decode=2, max_concurrency=3)
    load = [Arrival(0, 100, 10 + 7 * index % 50) for index in range(30)]
    results = simulate(setup, load)
    for result in results:
        now = result.arrival.seconds
        assert sum(other.arrival.seconds <= now < other.ended_at for other in results) == 3
    shedding = simulate(dataclasses.replace(setup, slo=Slo(tpot=1e-4)), load)
    assert all(result.plan == "shed" and result.ended_at for result in shedding)


def test_a_client_that_is_shed_waits_before_its_next_request(costs_of):
    costs = {role: dataclasses.replace(each, request_seconds=0) for role, each in costs_of(LLAMA).items()}
    setup = Setup(costs=costs, slo=Slo(0.3), prefill=0, decode=1, max_concurrency=32)
    results = simulate(setup, synthetic_load(320, 1000, 50, seed=0))
    assert 0 < sum(result.plan == "shed" for result in results) < 100


def test_the_json_has_the_tables_of_bench_serve(folder_of, tmp_path):
    flags = ["--gpu", "B200", "--tensor-parallel-size", 2, "--prefill", 0, "--input-len", 500, "--output-len", 20]
    result = run_baton(
        "simulate", folder_of(LLAMA), *flags, "--max-concurrency", 4, "--output-json", tmp_path / "out.json"
    )
    assert "40 requests, 4 at a time, on 0 prefill and 1 decode nodes (2 GPUs)" in result.stdout, result.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    (totals,) = report["totals"]
    means = {row["latency"]: row["mean_ms"] for row in report["latencies"]}
    assert (report["version"], totals["requests"], totals["failed"]) == (1, 40, 0)
    assert totals["requests_per_s"] == pytest.approx(4 / means["end_to_end"] * 1e3, rel=0.05)
    assert means["end_to_end"] == pytest.approx(means["ttft"] + 19 * means["tpot"])
    assert means["gap"] == pytest.approx(means["tpot"], rel=0.05)
