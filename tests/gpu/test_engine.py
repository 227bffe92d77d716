"""Whole engines on the Triton kernels. The interpreter is slow, so it gets less to do."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import distributed

from baton import LLM, SamplingParams
from common_engine.distributed.cuda import open_device
from common_engine.distributed.device_selection import find_gpus
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.distributed.process_group import ProcessGroup
from common_engine.executor.multiproc import local_workers
from common_engine.executor.multiproc.local_workers import LOOPBACK
from tests.support import faulty_workers
from tests.support.device import DEVICE, ON_GPU, TRITON, needs_gpu
from tests.support.drafters import draft_regardless, train
from tests.support.models import BLOCK_BYTES, FAMILIES, lora_modules, random_prompt, save_tiny_model
from tests.support.results import errors_against, exact, generate, in_transformers
from tests.support.same_tokens import PARAMS, PROMPTS, outcome

SMALL = TRITON | {"max_num_seqs": 8, "max_num_batched_tokens": 512, "max_model_len": 512}
if not ON_GPU:
    PROMPTS = [prompt[-3:] for prompt in PROMPTS[2:5]]
    PARAMS = [SamplingParams(**vars(each) | {"max_tokens": 3, "top_k": 0, "top_p": 1}) for each in PARAMS[2:5]]


def scored(llm, tokens):
    steps = generate(llm, tokens, max_tokens=1, prompt_logprobs=0).prompt_logprobs
    return [step[token].logprob for token, step in zip(tokens[1:], steps[1:], strict=True)]


def assert_near_the_reference(llm, model, bound, **settings):
    reference = LLM(model, kernels="reference", dtype="float32", kv_cache_size="1MiB", **settings)
    for result in llm.generate(PROMPTS, PARAMS, use_tqdm=False):
        for tokens, steps in exact(result):
            wanted = scored(reference, result.prompt_token_ids + tokens)[-len(tokens) :]
            assert [step[token] for token, step in zip(tokens, steps, strict=True)] == pytest.approx(wanted, abs=bound)


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 0.03), ("bfloat16", 0.25)])
def test_logprobs_match_the_reference(tiny_model, dtype, bound):
    assert_near_the_reference(LLM(tiny_model, dtype=dtype, **SMALL), tiny_model, bound)


def test_weights_that_are_rounded_to_int4_match_the_reference(tiny_model):
    llm = LLM(tiny_model, dtype="float16", quantization="int4", **SMALL)
    assert_near_the_reference(llm, tiny_model, 0.03, quantization="int4")


def test_deterministic_answers_ignore_the_batch_the_padding_and_the_graphs(tiny_model):
    settings = SMALL | {"deterministic": True, "dtype": "float16"}
    eager = LLM(tiny_model, enforce_eager=True, enable_prefix_caching=False, **settings)
    alone = [outcome(eager.generate([p], s, use_tqdm=False)[0]) for p, s in zip(PROMPTS, PARAMS, strict=True)]
    crowded = LLM(tiny_model, **settings | {"max_num_batched_tokens": 37, "kv_cache_size": 26 * BLOCK_BYTES})
    assert list(map(outcome, crowded.generate(PROMPTS, PARAMS, use_tqdm=False))) == alone


@pytest.mark.sampled
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_split_model_matches_the_reference(tiny_model, split):
    if ON_GPU and len(find_gpus()[0]) < 2:
        pytest.skip("this needs two GPUs")
    assert_near_the_reference(LLM(tiny_model, dtype="float16", **SMALL | {split: 2}), tiny_model, 0.03)


@pytest.mark.parametrize(
    "experts",
    [{}, {"enable_expert_parallel": True, "enable_eplb": True, "eplb_step_interval": 1}],
    ids=["in slices", "whole and moving"],
)
def test_a_deterministic_split_model_is_bit_identical_to_a_single_process(tmp_path, experts):
    if ON_GPU and len(find_gpus()[0]) < 2:
        pytest.skip("this needs two GPUs")
    save_tiny_model(tmp_path, **FAMILIES["GptOss"] | {"num_hidden_layers": 2 if ON_GPU else 1})
    settings = SMALL | {"deterministic": True, "dtype": "float16"}
    llms = LLM(tmp_path, **settings), LLM(tmp_path, tensor_parallel_size=2, **settings | experts)
    single, split = (exact(generate(llm, [5, 6, 7], seed=1, max_tokens=3, logprobs=3)) for llm in llms)
    assert split == single


def test_workers_connect_anew_after_an_error_in_one_and_give_the_same_tokens(tiny_model, monkeypatch, caplog):
    if ON_GPU and len(find_gpus()[0]) < 2:
        pytest.skip("this needs two GPUs")
    monkeypatch.setattr(local_workers, "_run_worker", faulty_workers.run_worker)
    monkeypatch.setenv("FAULTY_RANK", "1")
    llm = LLM(tiny_model, tensor_parallel_size=2, deterministic=True, dtype="float16", **SMALL)
    before = exact(generate(llm, [5, 6, 7], seed=1, max_tokens=2, logprobs=3))
    with pytest.raises(RuntimeError, match="no room for the test's prompt"):
        generate(llm, [faulty_workers.FAILS_IN_A_WORKER, 5])
    caplog.clear()  # Any further step that fails is a fault.
    assert exact(generate(llm, [5, 6, 7], seed=1, max_tokens=2, logprobs=3)) == before


@pytest.mark.parametrize("family", [*(FAMILIES if ON_GPU else ["Qwen3Moe"]), "Gemma2"])
def test_a_family_matches_transformers_past_its_window(tmp_path, family):
    shape = FAMILIES.get(family, {"family": family, "head_dim": 16, "attn_logit_softcapping": 2.0})
    shape = shape | {"use_sliding_window": True, "sliding_window": 3, "num_hidden_layers": 2}
    model = in_transformers(save_tiny_model(tmp_path, dtype="float32", **shape))
    llm = LLM(tmp_path, **SMALL)
    params = {
        "temperature": 0,
        "max_tokens": 40 if ON_GPU else 2,
        "ignore_eos": True,
        "logprobs": 3,
        "prompt_logprobs": 3,
    }
    assert errors_against(model, generate(llm, random_prompt(300 if ON_GPU else 5), **params)).max() < 1e-4


@needs_gpu
def test_a_recorded_step_sees_a_slot_that_is_refilled_beside_running_steps(tiny_model, adapters):
    settings = SMALL | {"deterministic": True, "lora_modules": lora_modules(adapters), "enable_prefix_caching": False}
    roomy = LLM(tiny_model, enforce_eager=True, **settings)
    tight = LLM(tiny_model, max_loras=2, **settings)

    def answers(llm, name):
        return list(map(outcome, llm.generate(PROMPTS, PARAMS, use_tqdm=False, lora_request=name)))

    wanted = {name: answers(roomy, name) for name in adapters}
    assert {name: answers(tight, name) for name in adapters} == wanted
    slots = tight._engine._scheduler.loras
    digests = tight._engine.limits.adapters
    other = 3 - slots.slot_of(digests["blue"])
    with ThreadPoolExecutor(1) as thread:
        loads = [thread.submit(tight._engine._load_lora, other, digests[name]) for name in [*adapters] * 10]
        assert answers(tight, "blue") == wanted["blue"]
    assert not any(load.exception() for load in loads)


def test_the_exchanges_of_workers_can_be_recorded():
    """With a single worker, so that NCCL runs on a machine with one GPU too."""
    device = open_device(DEVICE)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=LOOPBACK, NCCL_SOCKET_IFNAME=LOOPBACK):
        distributed.init_process_group(
            "nccl" if ON_GPU else "gloo", store=distributed.HashStore(), rank=0, world_size=1
        )
        try:
            x = torch.zeros(3, 8, device=device.torch_device)
            summing = ProcessGroup(ParallelLayout(), torch.bfloat16)
            exact_sum = ProcessGroup(ParallelLayout())
            replay = device.capture(
                lambda: exact_sum.all_reduce(x, residual=summing.all_reduce(x, residual=torch.ones_like(x)))
            )
            x += 2
            assert replay().tolist() == [[5] * 8] * 3
            del replay  # NCCL cannot end while a graph holds its calls
        finally:
            distributed.destroy_process_group()


@pytest.mark.sampled
@pytest.mark.parametrize("kind", ["ngram", "draft", "eagle", "eagle3", "medusa"])
def test_speculation_changes_no_bit(tiny_model, tmp_path, monkeypatch, kind):
    draft_regardless(monkeypatch.setattr)
    # An EAGLE-3 head can draft only the tokens that it was trained on.
    train(tiny_model, [[7, *random_prompt(20)]], 3, tmp_path)
    model = {"ngram": None, "draft": str(tiny_model)}.get(kind, str(tmp_path / kind))
    settings = SMALL | {"deterministic": True, "dtype": "float16", "max_model_len": 512 if ON_GPU else 16}
    engine = LLM(tiny_model, speculative=kind, speculative_model=model, num_speculative_tokens=2, **settings)
    params = {"seed": 1, "logprobs": 1, "logit_bias": {7: 100}, "max_tokens": 100 if ON_GPU else 5}
    assert exact(generate(engine, [7, 7], **params)) == exact(generate(LLM(tiny_model, **settings), [7, 7], **params))
    assert engine._engine.stats().num_accepted_draft_tokens > 0


@needs_gpu
def test_no_step_makes_torch_wait_for_the_gpu(tiny_model):
    llm = LLM(tiny_model, **SMALL)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(result.finished for result in llm.generate(PROMPTS, PARAMS, use_tqdm=False))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.whole_gpu
def test_the_worst_step_fits_in_the_share_of_the_gpu_and_the_pool_takes_the_rest(tmp_path):
    shape = {"vocab_size": 128256, "hidden_size": 1024, "intermediate_size": 8192, "num_attention_heads": 8}
    save_tiny_model(tmp_path, **shape | {"num_key_value_heads": 8, "initializer_range": 0.02})
    llm = LLM(tmp_path, device="cuda", gpu_memory_utilization=0.5, max_num_batched_tokens=4096)
    params = SamplingParams(max_tokens=4, logprobs=20, prompt_logprobs=20, repetition_penalty=1.1, ignore_eos=True)
    llm.generate([random_prompt(length) for length in [4000] + [30] * 127], params, use_tqdm=False)
    share = torch.cuda.mem_get_info()[1] / 2
    assert share - (2 << 30) < torch.cuda.max_memory_reserved() < share
