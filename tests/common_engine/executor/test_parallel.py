"""A model split over real worker processes."""

import gc
import os
import signal

import psutil
import pytest
import torch

from baton import LLM, SamplingParams
from common_engine.executor.multiproc import worker_group as group
from common_engine.support.errors import EngineLost, StartupError
from tests.support.cluster import wait_until
from tests.support.models import edit_json, random_prompt, save_tiny_model
from tests.support.results import exact, generate
from tests.support.same_tokens import PARAMS, PROMPTS, outcome, together

TEXT = (
    "In a relay race, four runners each cover one leg of the course, and pass a baton from hand to hand "
    "inside a marked zone. A team with slower runners often wins, because it loses less time at each exchange. "
) * 2


def logprobs_of(result):
    """Of the prompt's tokens, and then of the answer's."""
    tokens, steps = (
        result.prompt_token_ids + result.outputs[0].token_ids,
        result.prompt_logprobs + result.outputs[0].logprobs,
    )
    return torch.tensor([step[token].logprob for token, step in zip(tokens[1:], steps[1:], strict=True)])


def error_against(whole, split, prompt, answer_tokens):
    ours = generate(
        split, prompt, temperature=0, max_tokens=answer_tokens, logprobs=0, prompt_logprobs=0, ignore_eos=True
    )
    tokens = ours.prompt_token_ids + ours.outputs[0].token_ids
    return (
        logprobs_of(ours) - logprobs_of(generate(whole, tokens, max_tokens=1, logprobs=0, prompt_logprobs=0))[:-1]
    ).abs()


@pytest.mark.parametrize("split", [{"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}], ids=str)
def test_the_real_model_matches_one_process(real_model, split):
    whole, parts = (LLM(real_model, kv_cache_size="16MiB", max_model_len=256, **each) for each in ({}, split))
    errors = error_against(whole, parts, TEXT, 16)
    print(f"mean error {errors.mean():.4f}, largest {errors.max():.4f}")
    assert errors.mean() < 0.06
    assert os.getpid() not in parts._engine.workers.pids


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({"attention_bias": True, "mlp_bias": True, "vocab_size": 521}, {"tensor_parallel_size": 4}),
        (
            {"tie_word_embeddings": True},
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "kernels": "reference"},
        ),
    ],
    ids=["replicated heads, biases and an odd vocabulary", "both ways at once, with a tied head"],
)
def test_a_tiny_model_matches_in_fp32(tmp_path, model, settings):
    save_tiny_model(tmp_path, dtype="float32", **model)
    whole, parts = (LLM(tmp_path, kv_cache_size="1MiB", max_num_batched_tokens=30, **each) for each in ({}, settings))
    assert error_against(whole, parts, random_prompt(70), 5).max() < 1e-4


def test_a_pipeline_changes_no_bit(tiny_model, llm):
    piped = LLM(tiny_model, kv_cache_size="1MiB", pipeline_parallel_size=2, max_num_batched_tokens=37)
    assert list(map(outcome, together(piped))) == [outcome(each) for each in together(llm)]


def test_with_tensor_parallelism_the_batch_changes_no_bit(tiny_model):
    llm = LLM(tiny_model, kv_cache_size="1MiB", tensor_parallel_size=4, enable_prefix_caching=False)
    params = [SamplingParams(**vars(each) | {"max_tokens": 4}) for each in PARAMS]
    alone = [outcome(llm.generate([p], s, use_tqdm=False)[0]) for p, s in zip(PROMPTS, params, strict=True)]
    assert list(map(outcome, llm.generate(PROMPTS, params, use_tqdm=False))) == alone


def test_random_weights_need_no_files_and_do_not_depend_on_the_split(tmp_path):
    save_tiny_model(tmp_path).joinpath("model.safetensors").unlink()
    whole, parts = (LLM(tmp_path, load_format="dummy", kv_cache_size="1MiB", pipeline_parallel_size=n) for n in (1, 2))
    assert exact(generate(parts, [5], seed=1, logprobs=2)) == exact(generate(whole, [5], seed=1, logprobs=2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 2}, "9 heads, 3 KV heads and MLP of 1536. Choose one of: 1, 3."),
        ({"pipeline_parallel_size": 4}, "30 layers. Choose one of: 1, 2, 3, 5, 6, 10, 15, 30."),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(real_model, settings, message):
    with pytest.raises(StartupError, match=message):
        LLM(real_model, **settings)


def test_an_error_in_loading_is_one_line_and_leaves_no_worker(tmp_path):
    edit_json(save_tiny_model(tmp_path) / "config.json", intermediate_size=128)
    before = set(psutil.Process().children())
    with pytest.raises(StartupError, match=r"^model.layers.\d.mlp.gate_proj.weight in .* belong together.$"):
        LLM(tmp_path, kv_cache_size="1MiB", pipeline_parallel_size=2)
    assert set(psutil.Process().children()) <= before


def test_workers_outlive_an_interrupt_and_end_with_their_llm(tiny_model, llm, monkeypatch):
    piped = LLM(tiny_model, kv_cache_size="1MiB", pipeline_parallel_size=2, max_num_batched_tokens=8)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(piped._engine._executor, "_sample", lambda *_: signal.raise_signal(signal.SIGINT))
        generate(piped, random_prompt(30))
    assert exact(generate(piped, [5, 6], seed=1, logprobs=1)) == exact(generate(llm, [5, 6], seed=1, logprobs=1))
    pids = piped._engine.workers.pids
    del piped, patch
    gc.collect()
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), 5)


def test_a_dead_worker_is_an_error_and_not_a_hang(tiny_model):
    llm = LLM(tiny_model, kv_cache_size="1MiB", tensor_parallel_size=2)
    os.kill(llm._engine.workers.pids[1], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(EngineLost, match=r"Worker 1 .* was ended by SIGKILL"):
            generate(llm, [5, 6])


def test_a_worker_that_freezes_as_it_starts_is_given_up(tiny_model, monkeypatch):
    def start_frozen(worker, rank, *rest):
        start(worker, rank, *rest)
        worker.process.send_signal(signal.SIGSTOP)

    start = group._Worker.__init__
    monkeypatch.setattr(group._Worker, "__init__", start_frozen)
    monkeypatch.setattr(group, "_HUNG_AT_START_SECONDS", 1)
    with pytest.raises(EngineLost, match="has not answered for 1 s"):
        LLM(tiny_model, kv_cache_size="1MiB", pipeline_parallel_size=2)
