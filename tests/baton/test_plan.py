import json

import pytest
import yaml

from baton.planning import finalists
from baton.planning.config import PlanSettings
from baton.planning.deployments import Deployment, Goal, Pool, layout_pairs, ranked
from baton.planning.finalists import simulated_capacity
from baton.planning.layouts import find_layouts
from baton.planning.screening import Estimate, ThroughputEstimator, Workload
from baton.simulation.costs import read_model
from baton.simulation.load import synthetic_load
from common_engine.support.errors import StartupError
from router.slo import Slo
from tests.support.cluster import run_baton

# transformers' defaults are those of Llama-2-7B and DeepSeek-V3.
LLAMA = {"model_type": "llama", "max_position_embeddings": 8192, "dtype": "bfloat16"}
DEEPSEEK = {"model_type": "deepseek_v3", "dtype": "bfloat16"}
LOAD = synthetic_load(500, 1000, 30, seed=0)
SLO = Slo(1, 0, 0.02)


@pytest.fixture
def settings_for(tmp_path):
    def settings_for(config, **settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        defaults = {"gpu": "H200", "slo_tpot_ms": 20, "num_gpus": 64}
        return PlanSettings(model=str(tmp_path), **defaults | settings)

    return settings_for


def deployments(settings, goal, slo=SLO):
    layouts = find_layouts(read_model(settings), settings, block_size=None)
    estimator = ThroughputEstimator(Workload(LOAD, layouts[0].costs.step_time.window), slo)
    return [deployment for _, deployment in ranked(layout_pairs(layouts, estimator, settings), goal)]


def test_layouts_are_those_that_fit_and_a_pipeline_is_only_for_making_room(settings_for):
    def names(config, **settings):
        settings = settings_for(config, **settings)
        return {str(layout) for layout in find_layouts(read_model(settings), settings, block_size=None)}

    assert names(LLAMA, num_gpus=4) == {"1 GPU", "TP2", "TP4"}
    large = names(DEEPSEEK)
    assert {"TP16 EP", "DP32 EP"} <= large
    assert not {"TP8 EP", "TP8 PP2 EP"} & large
    assert "TP8 PP3 EP" in names(DEEPSEEK, gpu="H100")
    with pytest.raises(StartupError, match=r"No node of up to 8 GPUs can run this model.*does not fit"):
        names(DEEPSEEK, num_gpus=8)


def test_deployments_keep_within_their_gpus_or_reach_their_rate(settings_for):
    settings = settings_for(LLAMA)
    on_gpus = deployments(settings, Goal(13, None))
    assert {bool(each.prefill) for each in on_gpus} == {False, True}
    assert all(each.num_gpus <= 13 for each in on_gpus)
    for_rate = deployments(settings, Goal(None, on_gpus[0].estimated_rate))
    assert all(each.estimated_rate >= on_gpus[0].estimated_rate for each in for_rate)
    assert for_rate[0].num_gpus == on_gpus[0].num_gpus


@pytest.mark.parametrize(
    ("settings", "slo", "limit"),
    [
        ({}, Slo(tpot=0.008), "TPOT"),
        ({}, Slo(0.08), "TTFT"),
        ({"kv_cache_size": "2GiB"}, SLO, "KV cache"),
        ({"max_num_seqs": 2}, SLO, "batch size"),
    ],
)
def test_the_limit_is_named(settings_for, settings, slo, limit):
    (deployment,) = deployments(settings_for(LLAMA, num_gpus=1, **settings), Goal(1, None), slo)
    assert deployment.limit == limit


@pytest.mark.parametrize("is_disaggregated", [False, True])
def test_the_estimate_is_near_the_simulated_capacity(settings_for, is_disaggregated):
    best = next(
        each for each in deployments(settings_for(LLAMA), Goal(4, None)) if bool(each.prefill) == is_disaggregated
    )
    assert 0.9 * simulated_capacity(best, LOAD, SLO) == pytest.approx(best.estimated_rate, rel=0.4)


def test_a_slice_keeps_the_size_of_small_data_parallel_groups(settings_for, monkeypatch):
    settings = settings_for(DEEPSEEK, quantization="fp8")
    layouts = {str(layout): layout for layout in find_layouts(read_model(settings), settings, block_size=None)}
    setups = []
    monkeypatch.setattr(finalists, "warm_attainment", lambda setup, load, rate: setups.append(setup) or 0)
    for name, num_nodes in (("TP4 DP2 EP", 8), ("DP64 EP", 1)):
        simulated_capacity(Deployment(None, Pool(layouts[name], num_nodes, Estimate(1, "", 10))), LOAD, SLO)
    assert [(each.decode, each.costs["decode"].dp_size) for each in (setups[0], setups[-1])] == [(8, 2), (1, 16)]


def test_the_command_prints_a_verdict_and_writes_its_files(settings_for, tmp_path):
    model = settings_for(LLAMA).model
    load = ["--input-len", 1000, "--output-len", 30, "--num-prompts", 300, "--request-rate", 100]
    files = ["--output-values", tmp_path / "v.yaml", "--output-json", tmp_path / "p.json", "--plot", tmp_path / "p.png"]
    result = run_baton("plan", model, "--gpu", "H200", "--slo-tpot-ms", 20, "--kv-cache-dtype", "fp8", *load, *files)
    assert "Two pools" in result.stdout, result.stderr
    assert "300 requests are too few to fill the batches" in result.stdout
    rows = json.loads((tmp_path / "p.json").read_text())["deployments"]
    values = yaml.safe_load((tmp_path / "v.yaml").read_text())
    pools = [values[role] for role in ("prefill", "decode") if values[role]["replicas"]]
    num_gpus = sum(pool["replicas"] * pool["flags"].get("tensor-parallel-size", 1) for pool in pools)
    assert num_gpus == rows[0]["gpus"] == min(row["gpus"] for row in rows)
    assert all(row["capacity_per_s"] >= 100 for row in rows)
    assert (values["flags"], values["slo"]) == ({"device": "cuda", "kv-cache-dtype": "fp8"}, {"tpotMs": 20})
    pool_flags = json.loads((tmp_path / "p.json").read_text())["notes"][2].partition("with: ")[2]
    common = ["--gpu", "H200", "--slo-tpot-ms", 20, "--kv-cache-dtype", "fp8", *load]
    simulated = run_baton("simulate", model, *common, *pool_flags.split())
    assert f"on {values['prefill']['replicas']} prefill and {values['decode']['replicas']} decode" in simulated.stdout
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--num-gpus", 2, "--slo-tpot-ms", 1], "Even alone, a request's TPOT is at best"),
        (["--num-gpus", 2, "--slo-tpot-ms", 50, "--input-len", 9000], "exceed the 8,192 tokens"),
    ],
)
def test_a_goal_that_cannot_be_met_is_explained(settings_for, flags, message):
    result = run_baton("plan", settings_for(LLAMA).model, "--gpu", "H200", *flags)
    assert (result.returncode, message in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpu": None}, "Name the GPU"),
        ({"slo_tpot_ms": None}, "A plan needs an SLO"),
        ({"num_gpus": None}, "Give --num-gpus, --request-rate or a --trace"),
        ({"request_rate": 5}, "Drop one of them"),
        ({"block_size": 100}, "multiple of 16"),
    ],
)
def test_an_incomplete_question_is_refused(settings_for, settings, message):
    with pytest.raises(StartupError, match=message):
        settings_for(LLAMA, **settings)
