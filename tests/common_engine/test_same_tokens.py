"""Promise 1: tokens and logprobs are bit-identical, whatever else happens in the engine."""

import pytest

from baton import LLM, SamplingParams
from common_engine.kernels.cpu.variants import native_variants
from tests.support.models import BLOCK_BYTES, FAMILIES, lora_modules, random_prompt
from tests.support.results import exact
from tests.support.same_tokens import PARAMS, PROMPTS, assert_same_tokens, outcome, together, with_async_scheduling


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
    assert llm._engine.stats().num_preemptions > 0


@pytest.mark.parametrize("blocks", [26, 256])
def test_under_async_scheduling(tiny_model, kernels, alone, blocks):
    llm = with_async_scheduling(
        LLM(tiny_model, kernels=kernels, kv_cache_size=blocks * BLOCK_BYTES, max_num_batched_tokens=37)
    )
    assert [outcome(result) for result in together(llm)] == alone


def test_on_the_real_model(real_model):
    params = SamplingParams(seed=5, max_tokens=12, logprobs=5, ignore_eos=True)
    prompts = [random_prompt(length, length) for length in (45, 20, 33)]
    lone = LLM(real_model, kv_cache_size="8MiB", threads=1).generate(prompts[:1], params, use_tqdm=False)
    crowd = LLM(real_model, kv_cache_size="8MiB", max_num_batched_tokens=19).generate(prompts, params, use_tqdm=False)
    assert exact(crowd[0]) == exact(lone[0])


def test_with_int8_weights(tiny_model, kernels, alone):
    assert assert_same_tokens(tiny_model, kernels=kernels, quantization="int8") != alone


def test_with_fp8_kv(tiny_model, kernels, alone):
    assert assert_same_tokens(tiny_model, kernels=kernels, kv_cache_dtype="fp8") != alone


@pytest.mark.sampled
@pytest.mark.parametrize("family", FAMILIES)
def test_in_every_family(family_model, family, kernels):
    assert_same_tokens(family_model(family), kernels=kernels, dtype="bfloat16")


@pytest.mark.parametrize("most", [1, 3])
def test_with_adapters_however_few_fit_at_once(tiny_model, adapters, kernels, alone, most):
    modules = lora_modules(adapters)
    names = ["red", "blue", None, "green", "red", None]
    outcomes = assert_same_tokens(tiny_model, names, kernels=kernels, lora_modules=modules, max_loras=most)
    assert [own == base for own, base in zip(outcomes, alone, strict=True)] == [name is None for name in names]


def test_each_precision_has_kv_of_its_own(tiny_model):
    settings = [{}, {"quantization": "int8"}, {"kv_cache_dtype": "fp8"}]
    assert len({LLM(tiny_model, kv_cache_size="1MiB", **own)._engine.config.fingerprint for own in settings}) == 3
