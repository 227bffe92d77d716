"""Promise 1: tokens and logprobs are bit-identical, whatever else happens in the engine."""

import pytest

from baton import LLM, SamplingParams
from common_engine.kernels.selection import native_variants
from tests.support.models import BLOCK_BYTES, random_prompt
from tests.support.results import exact
from tests.support.same_tokens import PARAMS, PROMPTS, outcome, run_ahead, together


@pytest.fixture(scope="module", params=native_variants())
def kernels(request):
    return request.param


@pytest.fixture(scope="module")
def alone(tiny_model, kernels):
    llm = LLM(tiny_model, kernels=kernels, kv_cache_size="1MiB", enable_prefix_caching=False, threads=1)
    return [outcome(llm.generate([p], s, use_tqdm=False)[0]) for p, s in zip(PROMPTS, PARAMS, strict=True)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 3},
        {"max_num_batched_tokens": 37},
        {"threads": 5},
        {"block_size": 48},
        {"enforce_eager": True},
    ],
    ids=str,
)
def test_in_a_crowd(tiny_model, kernels, alone, settings):
    llm = LLM(tiny_model, kernels=kernels, kv_cache_size="1MiB", **settings)
    assert [outcome(result) for result in together(llm)] == alone


def test_from_the_cache(tiny_model, kernels, alone):
    llm = LLM(tiny_model, kernels=kernels, kv_cache_size="1MiB")
    together(llm)
    results = together(llm)
    assert [result.num_cached_tokens for result in results] == [288, 64, 48, 0, 0, 64]
    assert [outcome(result) for result in results] == alone


def test_preempted(tiny_model, kernels, alone):
    llm = LLM(tiny_model, kernels=kernels, kv_cache_size=26 * BLOCK_BYTES)
    assert [outcome(result) for result in together(llm)] == alone
    assert llm._engine.scheduler.preemptions > 0


@pytest.mark.parametrize("blocks", [26, 256])
def test_with_each_step_started_before_the_last_has_drawn(tiny_model, kernels, alone, blocks):
    llm = run_ahead(LLM(tiny_model, kernels=kernels, kv_cache_size=blocks * BLOCK_BYTES, max_num_batched_tokens=37))
    assert [outcome(result) for result in together(llm)] == alone


def test_on_the_real_model(real_model):
    params = SamplingParams(seed=5, max_tokens=12, logprobs=5, ignore_eos=True)
    prompts = [random_prompt(length, length) for length in (45, 20, 33)]
    lone = LLM(real_model, kv_cache_size="8MiB", threads=1).generate(prompts[:1], params, use_tqdm=False)
    crowd = LLM(real_model, kv_cache_size="8MiB", max_num_batched_tokens=19).generate(prompts, params, use_tqdm=False)
    assert exact(crowd[0]) == exact(lone[0])


def test_with_int8_weights(tiny_model, kernels, alone):
    settings = {"kernels": kernels, "kv_cache_size": "1MiB", "quantization": "int8"}
    lone = LLM(tiny_model, enable_prefix_caching=False, threads=1, **settings)
    wanted = [outcome(lone.generate([p], s, use_tqdm=False)[0]) for p, s in zip(PROMPTS, PARAMS, strict=True)]
    assert (
        [outcome(result) for result in together(LLM(tiny_model, max_num_batched_tokens=37, **settings))]
        == wanted
        != alone
    )
    assert lone._engine.fingerprint != LLM(tiny_model, **settings | {"quantization": None})._engine.fingerprint
