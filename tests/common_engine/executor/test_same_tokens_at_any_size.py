"""Tokens and logprobs are those of a single process, at every tensor, pipeline and expert-parallel size.

Data parallelism needs a router, so tests/cluster/test_data_parallel.py has it.
"""

import itertools

import pytest

from baton import LLM, SamplingParams
from benchmarks.quantize import awq, compressed_float4, fp8, gptq, quantize
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings, ModelSettings
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.loading.model_config import read_config
from common_engine.support.errors import StartupError
from tests.support.cluster import wait_until
from tests.support.experts import save_skewed_deepseek
from tests.support.models import FAMILIES, lora_modules, random_prompt, save_tiny_model
from tests.support.published_formats import save_as_published
from tests.support.same_tokens import outcome

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("forked_workers")]

PROMPTS = [random_prompt(45, 1), random_prompt(1, 2), random_prompt(7, 3)]
PARAMS = SamplingParams(seed=1, max_tokens=4, logprobs=3, prompt_logprobs=1, ignore_eos=True)
SMALL = {"kv_cache_size": "8MiB", "max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 4}
# A balancing after every other step moves the experts even in so short a test.
EPLB = {"enable_expert_parallel": True, "enable_eplb": True, "eplb_step_interval": 2}


def outcomes(model, adapter=None, **settings):
    llm = LLM(model, **SMALL | settings)
    try:
        return list(map(outcome, llm.generate(PROMPTS, PARAMS, use_tqdm=False, lora_request=adapter)))
    finally:
        llm._engine.workers.close()


def allowed_layouts(model):
    """Yields every size of each kind that the model allows, and then the smallest that has them all."""
    config = read_config(Checkpoint.open(ModelSettings(model=str(model))))

    def is_allowed(settings):
        try:
            return ParallelLayout.of(EngineSettings(**settings), config)
        except StartupError:
            return None

    tensor = [{"tensor_parallel_size": size} for size in range(2, 9)]
    expert = [size | kind for size, kind in itertools.product(tensor, [{"enable_expert_parallel": True}, EPLB])]
    pipeline = [{"pipeline_parallel_size": size} for size in range(2, 9)]
    combined = tensor[0] | pipeline[0] | (EPLB if config.moe else {})
    return list(filter(is_allowed, [*tensor, *expert, *pipeline, combined]))


def assert_same_at_every_size(model, layouts, **settings):
    assert layouts
    expected = outcomes(model, **settings)
    assert [layout for layout in layouts if outcomes(model, **settings | layout) != expected] == []


@pytest.mark.parametrize("family", ["Llama", *FAMILIES])
def test_a_family_in_bfloat16(tmp_path, family):
    odd_sizes = {"attention_bias": True, "mlp_bias": True, "vocab_size": 521, "hidden_size": 66, "head_dim": 16}
    odd_sizes |= {"num_attention_heads": 6, "intermediate_size": 120}
    model = save_tiny_model(tmp_path, **FAMILIES.get(family, odd_sizes))
    assert_same_at_every_size(model, allowed_layouts(model))


@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8"])
def test_weights_that_are_quantised_as_they_load(tmp_path, quantization):
    model = save_tiny_model(tmp_path, **FAMILIES["DeepseekV3"])
    assert_same_at_every_size(model, allowed_layouts(model), quantization=quantization)


@pytest.mark.parametrize("name", ["gpt-oss", "DeepSeek-V3.2", "DeepSeek-V4"])
def test_a_published_format(tmp_path, name):
    model, _ = save_as_published(tmp_path, name)
    assert_same_at_every_size(model, allowed_layouts(model), dtype="bfloat16")


@pytest.mark.parametrize(
    "weight_format",
    [gptq(32, reordered=True), awq(32), fp8(48), compressed_float4("nvfp4")],
    ids=["gptq with act-order", "awq", "fp8", "nvfp4"],
)
def test_a_quantised_checkpoint(tmp_path, weight_format):
    plain = save_tiny_model(tmp_path / "plain", dtype="float32", intermediate_size=160)
    model = quantize(plain, weight_format, tmp_path / "packed")
    assert_same_at_every_size(model, [{"tensor_parallel_size": 2}, {"tensor_parallel_size": 4}], dtype="bfloat16")


def test_an_adapter(tiny_model, adapters):
    layouts = [{"tensor_parallel_size": 4}]
    assert_same_at_every_size(tiny_model, layouts, adapter="blue", lora_modules=lora_modules(adapters))


def test_balancing_a_skewed_routing_evens_the_load_and_changes_no_bit(tmp_path):
    model = save_skewed_deepseek(tmp_path)
    settings = {"kv_cache_size": "8MiB", "max_model_len": 512, "enable_prefix_caching": False}
    single = LLM(model, **settings)
    balanced = LLM(model, tensor_parallel_size=4, **settings | EPLB | {"eplb_step_interval": 12})
    workers = balanced._engine.workers
    # A round takes one step for its prompts and 11 for its further tokens, which makes one interval.
    params = SamplingParams(seed=1, max_tokens=12, logprobs=1, ignore_eos=True)
    imbalances = []
    for _ in range(3):
        prompts = [random_prompt(20) for _ in range(24)]
        actual, expected = (llm.generate(prompts, params, use_tqdm=False) for llm in (balanced, single))
        assert list(map(outcome, actual)) == list(map(outcome, expected))
        wait_until(lambda: workers.expert_stats.imbalance not in (0, *imbalances), 10)
        imbalances.append(workers.expert_stats.imbalance)
    print(f"The busiest worker's load over the mean: {imbalances}")
    assert imbalances[0] > 2
    assert max(imbalances[1:]) < 1.2
    assert workers.expert_stats.num_moved > 0
