"""The benchmarks use Baton's internals and CI never runs them in full, so these tests run a small case of each."""

import asyncio
import itertools
import json
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import benchmarks
from baton import LLM, SamplingParams
from baton.simulation.config import CostSettings
from benchmarks import (
    adapters,
    attention,
    capacity,
    chat_templates,
    full_size,
    gpu_costs,
    precision,
    relay,
    roles,
    scheduling,
    speculation,
    static_batches,
)
from benchmarks.gpu_report.workloads import REHEARSAL
from benchmarks.mock_node import MockDecodeNode
from common_engine.config import NodeSettings
from common_engine.protocol.request import Request
from tests.support import templates
from tests.support.cluster import Cluster
from tests.support.models import save_tiny_model


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_each_benchmark_finds_what_it_imports_and_runs_nothing_on_import(name, capsys):
    runpy.run_module(f"benchmarks.{name}")
    assert capsys.readouterr().out == ""


def test_the_scheduler_benchmark_times_only_decode_steps_and_frees_its_blocks(monkeypatch):
    step = scheduling.step
    tokens_per_step = []

    def counted_step(scheduler):
        tokens_per_step.append(step(scheduler))
        return tokens_per_step[-1]

    monkeypatch.setattr(scheduling, "step", counted_step)
    # On this clock each output token takes a second.
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(perf_counter=lambda: sum(tokens_per_step)))
    scheduler = scheduling.full_scheduler(200)
    assert scheduling.seconds_per_step(scheduler, 3) == 3
    assert scheduler.kv_cache.block_pool.num_held == 0


def test_the_fit_of_the_gpu_costs_recovers_the_constants_behind_simulated_runs(pytestconfig):
    truth = gpu_costs.FIRST_GUESS._replace(memory_share=0.6, matmul_share=0.4)
    settings = CostSettings(model=str(pytestconfig.rootpath / "benchmarks/llama-8b"), gpu="H100", block_size=64)
    runs = []
    for concurrency, input_len in itertools.product((1, 4, 16), (128, 4096)):
        run = gpu_costs.Run("llama", "", None, gpu_costs.Pool(settings, 1), concurrency, input_len, 64, ttft=0, tpot=0)
        runs.append(run._replace(**gpu_costs.replay(run, truth)._asdict()))
    fitted = gpu_costs.fit(runs)
    assert (fitted.memory_share, fitted.matmul_share) == pytest.approx((0.6, 0.4), rel=0.2)


def test_the_placement_policies_are_compared_at_one_layout(pytestconfig, tmp_path):
    rows = [f"{index / 10},{2000 + 7 * index},{20 + index % 50}" for index in range(300)]
    (tmp_path / "trace.csv").write_text("\n".join(["timestamp,input_length,output_length", *rows]))
    pools = (capacity.Pool(1), capacity.Pool(1), capacity.Pool(2))
    case = capacity.Case("llama-8b", capacity.Trace("test", "trace.csv", 300, (3000,)), 30, *pools, (25, 25))
    cells = capacity.measure(case, pytestconfig.rootpath / "benchmarks", tmp_path)
    row = dict(zip(capacity.COLUMNS, cells, strict=True))
    # Only `auto` also prefills on the decode node, which has little else to do.
    assert float(row["`auto` over round-robin"].removesuffix(" x")) > 1.2


def test_auto_roles_are_compared_with_each_fixed_ratio(pytestconfig, capsys):
    load = roles.swinging_load(rate=2, phase_seconds=5)
    assert [arrival.prompt_tokens > 1000 for arrival in load] == ([True] * 10 + [False] * 10) * 2
    roles.compare(pytestconfig.rootpath / "benchmarks/llama-8b", capacity.Pool(2), 0.05, load)
    assert capsys.readouterr().out.count("100.0% met the SLO") == 3


def test_attention_is_compared_with_torchs(capsys):
    attention.print_comparison(REHEARSAL)
    rows = [line.replace("|", " ").replace(",", "").split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:3] for row in rows] == [["2", "1", "20"], ["1", "20", "20"]]
    for *_, triton_time, torch_time, torch_kernel, ratio in rows:
        assert float(ratio) == pytest.approx(float(triton_time) / float(torch_time), rel=0.05, abs=0.01)
        assert torch_kernel == "flash_attention"


def test_speculative_decoding_is_compared_with_plain_decoding(tiny_model, llm, capsys):
    workload = [[Request([7, 7], SamplingParams(temperature=0, max_tokens=40, logit_bias={7: 100}))]] * 2
    speculation.compare(llm, LLM(tiny_model, kv_cache_size="1MiB", speculative="ngram"), "sevens", workload)
    row = re.fullmatch(r"sevens +(\S+) -> +(\S+) tokens/s, (\S+) x, (\d+) of (\d+) accepted\n", capsys.readouterr().out)
    plain_rate, speculative_rate, speedup, num_accepted, num_drafted = map(float, row.groups())
    assert speedup == pytest.approx(speculative_rate / plain_rate, rel=0.05, abs=0.01)
    # Every token is a 7, so no draft is wrong.
    assert num_accepted == num_drafted


def test_the_speculative_decoding_benchmark_fails_if_a_token_changes(llm, tmp_path):
    other = LLM(save_tiny_model(tmp_path, seed=1), kv_cache_size="1MiB", speculative="ngram")
    workload = [[Request([7, 8, 9], SamplingParams(temperature=0, max_tokens=10))]]
    with pytest.raises(AssertionError, match="changed a token"):
        speculation.compare(llm, other, "unlike", workload)


def test_adapters_are_compared_with_the_base_model(tiny_model, capsys):
    with mock.patch.object(LLM, "generate", autospec=True, side_effect=LLM.generate) as generate:
        adapters.measure(str(tiny_model), 2, [(4, 5, 2, 1)])
    batches = {tuple(call.kwargs.get("lora_request") or ()) for call in generate.call_args_list}
    assert batches == {(), (*adapters.NAMES, None)}
    assert "with adapters" in capsys.readouterr().out


def test_perplexity_scores_every_token_but_the_first(llm, monkeypatch):
    monkeypatch.setattr(precision, "PASSAGE_CHARACTERS", 1)
    assert precision.prompt_logprobs(llm) == []
    monkeypatch.setattr(precision, "PASSAGE_CHARACTERS", 40)
    assert max(precision.prompt_logprobs(llm)) < 0


def test_chat_templates_are_compared_with_transformers(tiny_model, tmp_path):
    unreadable = templates.with_calls("{{ f.name | reverse }}{{ f.arguments | tojson }}")
    for name, source in {"xml": templates.XML, "plain": templates.NO_SYSTEM_ROLE, "unreadable": unreadable}.items():
        (tmp_path / f"{name}.jinja").write_text(source.replace("</s>", "<|im_end|>"))
    counts = chat_templates.measure(tmp_path, str(tiny_model))
    assert counts["prompt, tools offered"] == {"equal": 2, "transformers loses text, Baton keeps all": 1}
    assert counts["calls"] == {"parsed back": 1, "no format": 1, "FAILED": 1}


def test_static_batches_fill_their_memory_once_padded():
    assert static_batches.static_batches([(10, 1), (1, 10), (1, 1)], 40) == [[(10, 1), (1, 10)], [(1, 1)]]


async def test_every_token_of_a_stand_in_node_is_relayed(real_model, tmp_path):
    settings = NodeSettings(model=str(real_model), directory=(tmp_path / "directory").as_uri())
    with Cluster(tmp_path, real_model) as cluster:
        api = cluster.router(load_format="dummy")
        node = asyncio.create_task(MockDecodeNode(settings, "stand-in", 0.002).run())
        try:
            await asyncio.to_thread(api.wait_for_nodes, "stand-in")
            *chunks, done = await asyncio.to_thread(api.events, prompt="Hello", max_tokens=300)
        finally:
            node.cancel()
            await asyncio.wait([node])
    assert len(chunks) == 300
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert done == "[DONE]"


async def test_the_relay_benchmark_reports_a_token_rate(real_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(relay, "_REPORT_SECONDS", 2)
    settings = NodeSettings(model=str(real_model), directory=(tmp_path / "directory").as_uri())
    with Cluster(tmp_path, real_model) as cluster:
        await relay.measure(cluster, settings, streams=20, rate=2000, seconds=2)
    assert int(capsys.readouterr().out.splitlines()[-1].split()[1].replace(",", "")) > 0


@pytest.mark.parametrize(
    ("config", "num_gpus", "gigabytes"),
    [
        # These 4 layers of gpt-oss-120b have 6.8 GB of experts, 0.2 of attention, and 2.3 of embedding and LM head.
        ({"model_type": "gpt_oss", "num_hidden_layers": 4, "quantization_config": {"quant_method": "mxfp4"}}, 1, 9.3),
        ({"model_type": "llama", "num_hidden_layers": 400, "quantization_config": {"quant_method": "fp8"}}, 2, 40.8),
    ],
    ids=["mxfp4", "fp8"],
)
def test_a_full_size_model_takes_the_memory_that_its_format_implies(tmp_path, config, num_gpus, gigabytes):
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    fit = full_size.measure(tmp_path)
    assert fit.settings.world_size == num_gpus
    assert [fit.planned_bytes / 1e9, fit.weight_bytes / 1e9] == pytest.approx([gigabytes] * 2, rel=0.01)


def test_the_host_step_benchmark_runs_whole_batches(pytestconfig):
    settings = {"hf_overrides": '{"num_hidden_layers": 1}', "max_num_seqs": 2, "max_cudagraph_capture_size": 2}
    script = f"from benchmarks import host_step; host_step.main((1, 2), 1, **{settings})"
    env = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], env=env, cwd=pytestconfig.rootpath, text=True)
    assert [line.split()[0] for line in output.splitlines()[2:]] == ["1", "2"]
