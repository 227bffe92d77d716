"""Promise 1: tokens and logprobs are bit-identical, whatever else happens in the engine."""

import pytest

from baton import LLM, SamplingParams
from common_engine.kernels.selection import native_variants
from tests.support.models import BLOCK_BYTES, random_prompt
from tests.support.results import exact

COMMON = {"max_tokens": 40, "logprobs": 3, "ignore_eos": True}
PARAMS = [
    SamplingParams(temperature=0, **COMMON),
    SamplingParams(seed=1, n=3, **COMMON),
    SamplingParams(seed=2, temperature=0.7, top_k=20, top_p=0.9, min_p=0.01, **COMMON),
    SamplingParams(seed=3, presence_penalty=0.5, frequency_penalty=0.5, repetition_penalty=1.3, **COMMON),
    SamplingParams(seed=4, prompt_logprobs=2, **COMMON),
    SamplingParams(temperature=0, **COMMON),
]
SHARED = random_prompt(70, 0)
PROMPTS = [random_prompt(290, 1), [*SHARED, 9], SHARED[:64], random_prompt(1, 2), SHARED + random_prompt(40, 3), SHARED]


def outcome(result):
    return exact(result), result.prompt_logprobs


def together(llm):
    return llm.generate(PROMPTS, PARAMS, use_tqdm=False)


@pytest.fixture(scope="module", params=native_variants())
def kernels(request):
    return request.param


@pytest.fixture(scope="module")
def alone(tiny_model, kernels):
    llm = LLM(tiny_model, kernels=kernels, kv_cache_size="1MiB", enable_prefix_caching=False, threads=1)
    return [outcome(llm.generate([p], s, use_tqdm=False)[0]) for p, s in zip(PROMPTS, PARAMS, strict=True)]


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_num_batched_tokens": 3}, {"max_num_batched_tokens": 37}, {"threads": 5}, {"block_size": 48}],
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
