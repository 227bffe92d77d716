"""A hand-off on the Triton kernels, in Triton's interpreter."""

import pytest

from baton import LLM, SamplingParams
from tests.support.cluster import baton_up
from tests.support.models import BLOCK_BYTES, FAMILIES, random_prompt, save_adapter, save_tiny_model
from tests.support.results import chosen


def test_a_model_with_everything_generates_through_the_triton_kernels_across_both_pools(tmp_path, quick_interpreter):
    """The hand-off with --deterministic is tested in tests/gpu."""
    model = save_tiny_model(tmp_path / "model", **FAMILIES["Mixtral"] | {"sliding_window": 20, "num_hidden_layers": 1})
    adapter = save_adapter(model, tmp_path / "adapter", target_modules=["k_proj"])
    engine = {"dtype": "float32", "max_model_len": 48, "kv_cache_size": "1MiB", "lora_modules": [f"red={adapter}"]}
    engine |= {"kv_cache_dtype": "fp8", "quantization": "int8"}
    prompt = random_prompt(37)
    params = {"seed": 3, "max_tokens": 3, "ignore_eos": True}
    with baton_up(tmp_path, model, kernels="triton", **engine) as (_, api), api.counting() as rise:
        [(tokens, logprobs)] = api.generate(prompt, placement="remote", model="red", **params)
    assert rise["decode-0"]["kv_bytes_received"] == BLOCK_BYTES // 2
    assert rise["decode-0"]["prompt_tokens_computed"] == 5
    reference = LLM(model, kernels="reference", **engine)
    [(expected_tokens, expected_logprobs)] = chosen(
        reference.generate([prompt], SamplingParams(logprobs=0, **params), lora_request="red")[0]
    )
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=0.02)
