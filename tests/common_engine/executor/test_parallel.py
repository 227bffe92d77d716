"""Tensor and pipeline parallelism, over real worker processes."""

import gc
import os
import signal

import psutil
import pytest
import torch

from baton import LLM, SamplingParams
from common_engine.executor.multiproc import worker_group
from common_engine.executor.multiproc.local_transport import LocalTransport
from common_engine.support.errors import EngineLost, StartupError
from tests.support.cluster import wait_until
from tests.support.models import edit_json, random_prompt, save_tiny_model
from tests.support.results import exact, generate
from tests.support.same_tokens import PARAMS, PROMPTS, outcome, together

TEXT = (
    "In a relay race, four runners each cover one leg of the course, and pass a baton from hand to hand "
    "inside a marked zone. A team with slower runners often wins, because it loses less time at each exchange. "
) * 2


def token_logprobs(result):
    """The logprob of every prompt and output token but the first, which has none."""
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    logprobs = result.prompt_logprobs + result.outputs[0].logprobs
    return torch.tensor([by_token[token].logprob for token, by_token in zip(tokens[1:], logprobs[1:], strict=True)])


def logprob_errors(single, parallel, prompt, max_tokens):
    """Generates with `parallel`, and has `single` score the same tokens."""
    generated = generate(
        parallel, prompt, temperature=0, max_tokens=max_tokens, logprobs=0, prompt_logprobs=0, ignore_eos=True
    )
    tokens = generated.prompt_token_ids + generated.outputs[0].token_ids
    scored = generate(single, tokens, max_tokens=1, logprobs=0, prompt_logprobs=0)
    return (token_logprobs(generated) - token_logprobs(scored)[:-1]).abs()


@pytest.mark.parametrize("settings", [{"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}], ids=str)
def test_the_real_model_matches_a_single_process(real_model, settings):
    single = LLM(real_model, kv_cache_size="16MiB", max_model_len=256)
    parallel = LLM(real_model, kv_cache_size="16MiB", max_model_len=256, **settings)
    errors = logprob_errors(single, parallel, TEXT, max_tokens=16)
    print(f"mean error {errors.mean():.4f}, largest {errors.max():.4f}")
    assert errors.mean() < 0.06
    assert os.getpid() not in parallel._engine.workers.pids


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ({"attention_bias": True, "mlp_bias": True, "vocab_size": 521}, {"tensor_parallel_size": 4}),
        (
            {"tie_word_embeddings": True},
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "kernels": "reference"},
        ),
    ],
    ids=["replicated heads, biases and an odd vocabulary", "tensor and pipeline parallel, with a tied head"],
)
def test_a_tiny_model_matches_a_single_process_in_fp32(tmp_path, model, settings):
    save_tiny_model(tmp_path, dtype="float32", **model)
    single = LLM(tmp_path, kv_cache_size="1MiB", max_num_batched_tokens=30)
    parallel = LLM(tmp_path, kv_cache_size="1MiB", max_num_batched_tokens=30, **settings)
    assert logprob_errors(single, parallel, random_prompt(70), max_tokens=5).max() < 1e-4


def test_pipeline_parallelism_is_bit_identical_to_a_single_process(tiny_model, llm):
    parallel = LLM(tiny_model, kv_cache_size="1MiB", pipeline_parallel_size=2, max_num_batched_tokens=37)
    assert list(map(outcome, together(parallel))) == list(map(outcome, together(llm)))


def test_tensor_parallelism_is_batch_invariant(tiny_model):
    llm = LLM(tiny_model, kv_cache_size="1MiB", tensor_parallel_size=4, enable_prefix_caching=False)
    all_params = [SamplingParams(**vars(params) | {"max_tokens": 4}) for params in PARAMS]
    alone = []
    for prompt, params in zip(PROMPTS, all_params, strict=True):
        alone += llm.generate([prompt], params, use_tqdm=False)
    batched = llm.generate(PROMPTS, all_params, use_tqdm=False)
    assert list(map(outcome, batched)) == list(map(outcome, alone))


def test_dummy_weights_need_no_files_and_do_not_depend_on_the_parallel_size(tmp_path):
    save_tiny_model(tmp_path).joinpath("model.safetensors").unlink()
    single = LLM(tmp_path, load_format="dummy", kv_cache_size="1MiB")
    parallel = LLM(tmp_path, load_format="dummy", kv_cache_size="1MiB", pipeline_parallel_size=2)
    assert exact(generate(parallel, [5], seed=1, logprobs=2)) == exact(generate(single, [5], seed=1, logprobs=2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 2}, "9 heads, 3 KV heads and MLP of 1536. Choose one of: 1, 3."),
        ({"pipeline_parallel_size": 31}, "30 layers. Choose one of: 1, 2, 3, 4, .* 30."),
    ],
)
def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(real_model, settings, message):
    with pytest.raises(StartupError, match=message):
        LLM(real_model, **settings)


def test_an_error_in_loading_is_one_line_and_leaves_no_worker(tmp_path):
    edit_json(save_tiny_model(tmp_path) / "config.json", intermediate_size=128)
    children_before = set(psutil.Process().children())
    with pytest.raises(StartupError, match=r"^model.layers.\d.mlp.gate_proj.weight in .* belong together.$"):
        LLM(tmp_path, kv_cache_size="1MiB", pipeline_parallel_size=2)
    assert set(psutil.Process().children()) <= children_before


def test_workers_outlive_an_interrupt_and_end_with_their_llm(tiny_model, llm, monkeypatch):
    parallel = LLM(tiny_model, kv_cache_size="1MiB", pipeline_parallel_size=2, max_num_batched_tokens=8)
    with monkeypatch.context() as patch:
        # The interrupt comes after the workers have been sent a forward pass, and before they are asked to sample.
        patch.setattr(worker_group.WorkerClient, "notify", interrupting(worker_group.WorkerClient.notify))
        with pytest.raises(KeyboardInterrupt):
            generate(parallel, random_prompt(30))
    assert exact(generate(parallel, [5, 6], seed=1, logprobs=1)) == exact(generate(llm, [5, 6], seed=1, logprobs=1))
    pids = parallel._engine.workers.pids
    del parallel
    gc.collect()
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))


def interrupting(function):
    def call_and_interrupt(*args):
        function(*args)
        signal.raise_signal(signal.SIGINT)

    return call_and_interrupt


def test_a_dead_worker_is_an_error_and_not_a_hang(tiny_model):
    llm = LLM(tiny_model, kv_cache_size="1MiB", tensor_parallel_size=2)
    os.kill(llm._engine.workers.pids[1], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(EngineLost, match=r"Worker 1 .* was ended by SIGKILL"):
            generate(llm, [5, 6])


def test_a_worker_that_freezes_as_it_starts_is_given_up(tiny_model, monkeypatch):
    start = LocalTransport.__init__

    def start_frozen(transport, *args):
        start(transport, *args)
        for pid in transport.pids:
            os.kill(pid, signal.SIGSTOP)

    monkeypatch.setattr(LocalTransport, "__init__", start_frozen)
    monkeypatch.setattr(worker_group, "_STARTUP_HANG_SECONDS", 1)
    with pytest.raises(EngineLost, match="has not answered for 1 s"):
        LLM(tiny_model, kv_cache_size="1MiB", pipeline_parallel_size=2)
