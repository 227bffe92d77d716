import os
import re
import shutil
import signal
from concurrent import futures

import peft
import pytest
import safetensors.torch
import torch

from baton import LLM, SamplingParams
from common_engine.executor.multiproc.executor import WorkerAPI
from common_engine.executor.multiproc.worker_group import WorkerClient
from common_engine.kernels.cpu.variants import native_variants
from common_engine.protocol.events import LoadAdapter
from common_engine.scheduler.output import Chunk, dummy_sequence
from common_engine.support.errors import EngineLost, RequestError, StartupError
from common_engine.worker.input_batch import build_input_batch
from tests.support.models import FAMILIES, edit_json, lora_modules, random_prompt, save_adapter, save_tiny_model
from tests.support.results import errors_against, exact, in_transformers, scored

PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=1)


def assert_each_matches_peft_run_alone(model, adapters, **settings):
    llm = LLM(model, dtype="float32", kv_cache_size="1MiB", lora_modules=lora_modules(adapters), **settings)
    names = [*adapters, None]
    prompt = random_prompt(40)
    results = llm.generate([prompt] * len(names), SamplingParams(**scored(8)), use_tqdm=False, lora_request=names)
    assert len({str(exact(result)) for result in results}) == len(names)
    for name, result in zip(names, results, strict=True):
        alone = in_transformers(model)
        if name:
            alone = peft.PeftModel.from_pretrained(alone, adapters[name])
        assert errors_against(alone, result).max() < 1e-4, name
    return llm


def run(llm, prompt, adapter):
    return llm.generate([prompt], PARAMS, use_tqdm=False, lora_request=adapter)[0]


@pytest.mark.parametrize("kernels", ["reference", *native_variants()])
def test_three_adapters_and_the_base_model_in_one_batch_each_match_peft(tiny_model, adapters, kernels):
    assert_each_matches_peft_run_alone(tiny_model, adapters, kernels=kernels)


def test_in_a_pipeline_a_load_waits_for_queued_steps_and_a_dead_worker_is_fatal(tiny_model, adapters):
    llm = assert_each_matches_peft_run_alone(tiny_model, adapters, pipeline_parallel_size=2, max_loras=1)
    engine = llm._engine
    load_request = LoadAdapter(0, 1, engine.limits.adapters["red"])
    inputs = build_input_batch([Chunk(dummy_sequence(), [5], 0, ([0],))], [])
    with futures.ThreadPoolExecutor() as threads:
        # The second stage now waits for the first, as it would in a step that was abandoned at Ctrl-C.
        WorkerClient(engine.workers, ranks=[1]).notify(WorkerAPI.forward, inputs)
        load = threads.submit(engine.load_lora, load_request)
        finished_early = futures.wait([load], timeout=0.3).done
        WorkerClient(engine.workers, ranks=[0]).notify(WorkerAPI.forward, inputs)
    assert not finished_early
    assert load.result() is None
    os.kill(engine.workers.pids[0], signal.SIGKILL)
    # A dead worker is no fault of the adapter, so it must end the node and not only the adapter's requests.
    with pytest.raises(EngineLost):
        engine.load_lora(load_request)


@pytest.mark.parametrize(
    ("model", "config"),
    [
        ({"num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 18, "intermediate_size": 21}, {}),
        (FAMILIES["Qwen3Moe"], {"target_modules": ["q_proj", "o_proj"]}),
        ({"family": "GPT2", "num_key_value_heads": 4}, {"fan_in_fan_out": True}),
    ],
    ids=["odd sizes", "experts", "GPT-2"],
)
def test_an_adapter_matches_peft_in_other_models(tmp_path, model, config):
    folder = save_tiny_model(tmp_path / "model", dtype="float32", **model)
    assert_each_matches_peft_run_alone(folder, {"a": save_adapter(folder, tmp_path / "a", **config)})


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
def test_room_for_adapters_at_run_time_changes_no_token(family_model, family):
    prompt = random_prompt(40)
    results = []
    for allowed in (None, ["acme/*"]):
        llm = LLM(family_model(family), kv_cache_size="16MiB", allowed_lora_sources=allowed)
        results += llm.generate([prompt], PARAMS, use_tqdm=False)
    assert exact(results[0]) == exact(results[1])


def test_kv_is_keyed_by_adapter_content_and_not_by_its_name(tiny_model, adapters, tmp_path, llm):
    edit_json(shutil.copytree(adapters["red"], tmp_path / "louder") / "adapter_config.json", lora_alpha=13)
    named = {"red": adapters["red"], "alias": adapters["red"], "louder": tmp_path / "louder"}
    lora_llm = LLM(tiny_model, kv_cache_size="1MiB", lora_modules=lora_modules(named))
    prompt = random_prompt(40)
    assert [run(lora_llm, prompt, name).num_cached_tokens for name in (*named, None)] == [0, 32, 0, 0]
    for salt in ("red", lora_llm._engine.limits.adapters["red"]):
        salted = run(lora_llm, {"prompt_token_ids": prompt, "cache_salt": salt}, None)
        assert salted.num_cached_tokens == 0
        assert exact(salted) == exact(run(llm, prompt, None))


def test_a_file_that_changes_or_goes_fails_only_its_own_requests(tiny_model, adapters, tmp_path):
    named = {"red": adapters["red"], "late": shutil.copytree(adapters["green"], tmp_path / "late")}
    llm = LLM(tiny_model, kv_cache_size="1MiB", lora_modules=lora_modules(named), max_loras=1)
    prompt = random_prompt(9)
    before = exact(run(llm, prompt, "red"))
    file = "adapter_model.safetensors"
    shutil.copy(adapters["blue"] / file, tmp_path / "late")
    with pytest.raises(RuntimeError, match="has changed since this node found it"):
        run(llm, prompt, "late")
    (tmp_path / "late" / file).unlink()
    with pytest.raises(RuntimeError, match="adapter cannot be loaded"):
        run(llm, prompt, "late")
    assert exact(run(llm, prompt, "red")) == before
    with pytest.raises(RequestError, match=r"'pink' is not a name in lora_modules \(red, late\)"):
        run(llm, prompt, "pink")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"use_dora": True}, "its use_dora is True"),
        ({"modules_to_save": ["lm_head"]}, "its modules_to_save"),
        ({"init_lora_weights": "pissa"}, "its init_lora_weights is 'pissa'"),
        ({"target_modules": ["embed_tokens"]}, "it holds base_model.model.model.embed_tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_variant_of_lora_is_refused_by_name(tiny_model, tmp_path, config, reason):
    with pytest.raises(StartupError, match=f"adapter odd: {reason}"):
        LLM(tiny_model, lora_modules=[f"odd={save_adapter(tiny_model, tmp_path, **config)}"])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ({"intermediate_size": 96}, "has the shape (64, 96), and the model's has (64, 112)"),
        ({"num_hidden_layers": 3}, "it changes model.layers.2"),
    ],
)
def test_an_adapter_for_another_model_is_refused_at_the_start_even_if_it_would_load_later(
    tiny_model, adapters, tmp_path, model, reason
):
    other = save_adapter(save_tiny_model(tmp_path / "model", **model), tmp_path / "other")
    with pytest.raises(StartupError, match=re.escape(reason)):
        LLM(tiny_model, kv_cache_size="1MiB", lora_modules=[f"red={adapters['red']}", f"other={other}"], max_loras=1)


@pytest.mark.parametrize(
    "config", [{"target_modules": ["q_proj", "proj"]}, {"target_modules": ".*q_proj"}, {"exclude_modules": ["up_proj"]}]
)
def test_weights_that_peft_would_drop_are_refused(tiny_model, adapters, tmp_path, config):
    edit_json(shutil.copytree(adapters["red"], tmp_path / "a") / "adapter_config.json", **config)
    with pytest.raises(StartupError, match="target_modules leave out"):
        LLM(tiny_model, lora_modules=[f"a={tmp_path / 'a'}"])


def test_weights_that_are_not_finite_are_refused(tiny_model, adapters, tmp_path):
    path = shutil.copytree(adapters["red"], tmp_path / "a") / "adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    tensors[min(tensors)][0, 0] = torch.nan
    safetensors.torch.save_file(tensors, path)
    with pytest.raises(StartupError, match=f"adapter a: {min(tensors)} is not finite"):
        LLM(tiny_model, kv_cache_size="1MiB", lora_modules=[f"a={path.parent}"])


def test_a_pickled_or_broken_adapter_is_refused(tiny_model, adapters, tmp_path):
    path = shutil.copytree(adapters["red"], tmp_path / "a") / "adapter_model.safetensors"
    torch.save(safetensors.torch.load_file(path), path.with_suffix(".bin"))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(StartupError, match="cannot be read"):
        LLM(tiny_model, lora_modules=[f"a={path.parent}"])
    path.unlink()
    with pytest.raises(StartupError, match="never loads pickled weights"):
        LLM(tiny_model, lora_modules=[f"a={path.parent}"])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"lora_modules": ["./folder"]}, "takes name=path"),
        ({"lora_modules": {"a": "./folder"}}, "takes a list of name=path"),
        ({"lora_modules": ["a=x", "a=y"]}, "'a', which is taken"),
        ({"lora_modules": ["a=./missing"]}, "adapter a: ./missing is not a folder"),
    ],
)
def test_wrong_lora_settings_are_refused(tiny_model, settings, reason):
    with pytest.raises(StartupError, match=reason):
        LLM(tiny_model, **settings)
