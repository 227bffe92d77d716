"""The Triton kernels that latent attention, recurrent layers, sinks and the other newer layers use."""

import pytest
import torch

from baton import LLM, SamplingParams
from common_engine.distributed.cuda import open_device
from common_engine.kernels.selection import select_kernels
from common_engine.kernels.triton import latent_attention
from tests.support.cache_kernels import (
    run_compressed_attention,
    run_latent_attention,
    run_recurrent,
    run_selective_scan,
)
from tests.support.device import DEVICE
from tests.support.encoders import save_encoder, save_t5
from tests.support.models import random_prompt
from tests.support.results import errors_against, generate, in_transformers, scored
from tests.support.vision import picture, user_message

pytestmark = pytest.mark.usefixtures("quick_interpreter")


def both_backends(dtype="float32"):
    return select_kernels("triton", dtype, 1, device=open_device(DEVICE)), select_kernels("reference", dtype, 1)


@pytest.mark.parametrize(
    ("kv_dtype", "num_heads", "top_k"), [("float32", 18, 0), ("float32", 2, 5), ("float8", 2, 33), ("bfloat16", 2, 0)]
)
def test_latent_attention_matches_the_reference(monkeypatch, kv_dtype, num_heads, top_k):
    monkeypatch.setattr(latent_attention, "_SELECT_TILE", 32)
    monkeypatch.setattr(latent_attention, "_MAX_SCORES", 20 * 36)
    backends = both_backends(kv_dtype.replace("float8", "float32"))
    actual, expected = (run_latent_attention(each, kv_dtype, num_heads, top_k, [0, 35, 36]) for each in backends)
    torch.testing.assert_close(actual, expected, atol=6e-2 if kv_dtype == "bfloat16" else 1e-4, rtol=0)


@pytest.mark.parametrize("is_delta_rule", [False, True])
def test_a_recurrent_layer_matches_the_reference_and_is_bit_identical_for_any_chunks(is_delta_rule):
    triton, reference = both_backends()
    whole = run_recurrent(triton, 80, is_delta_rule, [0, 7])
    torch.testing.assert_close(whole, run_recurrent(reference, 80, is_delta_rule, [0, 7]), atol=1e-4, rtol=1e-4)
    assert torch.equal(run_recurrent(triton, 80, is_delta_rule, [0, 1, 6, 7]), whole)


def test_a_selective_scan_matches_the_reference_and_is_bit_identical_for_any_chunks():
    triton, reference = both_backends()
    whole = run_selective_scan(triton, [0, 7])
    torch.testing.assert_close(whole, run_selective_scan(reference, [0, 7]), atol=1e-4, rtol=1e-5)
    assert torch.equal(run_selective_scan(triton, [0, 1, 6, 7]), whole)


@pytest.mark.parametrize(("kv_dtype", "top_k"), [("float32", 0), ("float8", 5)])
def test_compressed_attention_matches_the_reference_and_is_bit_identical_for_any_chunks(kv_dtype, top_k):
    triton, reference = both_backends()
    whole = run_compressed_attention(triton, kv_dtype, 2, top_k, [0, 16])
    expected = run_compressed_attention(reference, kv_dtype, 2, top_k, [0, 16])
    torch.testing.assert_close(whole, expected, atol=1e-4, rtol=0)
    assert torch.equal(run_compressed_attention(triton, kv_dtype, 2, top_k, [0, 1, 6, 16]), whole)


@pytest.mark.parametrize(
    "family",
    [
        *("GptOss", "MiniMaxM2", "Llama4Text", "Gemma4Text-shared_kv", "Gemma4Text", "GlmMoeDsa", "DeepseekV4"),
        *("Qwen3Next", "NemotronH", "FalconMamba"),
    ],
)
def test_a_model_matches_transformers_past_its_window(family_model, family):
    settings = {"kernels": "triton", "device": DEVICE, "max_model_len": 64, "max_num_seqs": 2}
    llm = LLM(family_model(family), kv_cache_size="1MiB", **settings)
    result = generate(llm, random_prompt(50, 0), **scored(3))
    assert errors_against(in_transformers(family_model(family)), result).max() < 1e-4


def on_triton_and_reference(model, **settings):
    settings |= {"kv_cache_size": "4MiB", "max_num_seqs": 2}
    return LLM(model, kernels="triton", device=DEVICE, **settings), LLM(
        model, kernels="reference", device="cpu", **settings
    )


def logprobs_of(result):
    return [entry.logprob for step in result.outputs[0].logprobs for entry in step.values()]


@pytest.mark.parametrize("family", ["Qwen3VL", "Gemma3"])
def test_a_prompt_with_an_image_matches_the_reference(vision_model, family):
    messages = [user_message(picture(48, 32), "What?")]
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=3)
    llms = on_triton_and_reference(vision_model(family), max_model_len=80)
    actual, expected = (logprobs_of(llm.chat(messages, params, use_tqdm=False)[0]) for llm in llms)
    assert actual == pytest.approx(expected, abs=1e-3)


def test_t5_matches_the_reference(tmp_path):
    llms = on_triton_and_reference(save_t5(tmp_path), max_model_len=64)
    actual, expected = (
        logprobs_of(generate(llm, random_prompt(37, 0), temperature=0, max_tokens=4, logprobs=3)) for llm in llms
    )
    assert actual == pytest.approx(expected, abs=1e-4)


def test_a_reranker_matches_the_reference(tmp_path):
    llms = on_triton_and_reference(save_encoder(tmp_path, num_labels=1))
    actual, expected = (
        [result.outputs.score for result in llm.score("Who runs?", ["A relay team.", "The lazy dog"], use_tqdm=False)]
        for llm in llms
    )
    assert actual == pytest.approx(expected, abs=1e-4)
