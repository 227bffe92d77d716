"""The benchmarks use internals, so they would break unseen."""

import importlib
import pkgutil

import pytest

import benchmarks
from baton import LLM, SamplingParams
from benchmarks import adapters, attention, chat_templates, precision, relay, scheduling, speculation, static_batches
from common_engine.config import NodeSettings
from common_engine.distributed.device import Device
from common_engine.protocol.request import Request
from tests.support import templates
from tests.support.cluster import Cluster


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_each_loads(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__


def test_steps_are_scheduled_in_a_full_pool():
    scheduler = scheduling.full_scheduler(200)
    assert scheduling.seconds_per_step(scheduler, 3) > 0
    assert scheduler.kv_cache.block_pool.num_held == 0


def test_attention_is_set_against_torchs(monkeypatch, capsys):
    for name, value in {"LAYERS": 1, "REPLAYS": 1, "TRIALS": 1, "HEADS": 2, "KV_HEADS": 1}.items():
        monkeypatch.setattr(attention, name, value)
    attention.measure(Device(), [(2, 1, 20), (1, 20, 20)])
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()[1:]] == ["flash_attention"] * 2


def test_speculation_is_set_against_plain_steps(tiny_model, llm, capsys):
    workload = [[Request([7, 7], SamplingParams(temperature=0, max_tokens=40, logit_bias={7: 100}))]] * 2
    speculation.compare(llm, LLM(tiny_model, kv_cache_size="1MiB", speculative="ngram"), "sevens", workload)
    assert capsys.readouterr().out.startswith("sevens")


def test_adapters_are_set_against_the_base_model(tiny_model, capsys):
    adapters.measure(str(tiny_model), 2, [(4, 5, 2, 1)])
    assert "with adapters" in capsys.readouterr().out


def test_perplexity_scores_every_token_but_the_first(llm, monkeypatch):
    monkeypatch.setattr(precision, "CHARACTERS", 1)
    assert precision.logprobs(llm) == []
    monkeypatch.setattr(precision, "CHARACTERS", 40)
    assert max(precision.logprobs(llm)) < 0


def test_chat_templates_are_set_against_transformers(tiny_model, tmp_path):
    unreadable = templates.with_calls("{{ f.name | reverse }}{{ f.arguments | tojson }}")
    for name, source in {"xml": templates.XML, "plain": templates.NO_SYSTEM_ROLE, "unreadable": unreadable}.items():
        (tmp_path / f"{name}.jinja").write_text(source.replace("</s>", "<|im_end|>"))
    counts = chat_templates.measure(tmp_path, str(tiny_model))
    assert counts["prompt, tools offered"] == {"equal": 2, "transformers loses text, Baton keeps all": 1}
    assert counts["calls"] == {"parsed back": 1, "no format": 1, "FAILED": 1}


def test_static_batches_fill_their_memory_once_padded():
    assert static_batches.static_batches([(10, 1), (1, 10), (1, 1)], 40) == [[(10, 1), (1, 10)], [(1, 1)]]


async def test_every_token_of_the_stand_ins_is_relayed(real_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(relay, "_REPORT_SECONDS", 2)
    settings = NodeSettings(model=str(real_model), directory=(tmp_path / "directory").as_uri())
    with Cluster(tmp_path, real_model) as cluster:
        await relay.measure(cluster, settings, streams=20, rate=2000, seconds=2)
    assert int(capsys.readouterr().out.splitlines()[-1].split()[1].replace(",", "")) > 0
