"""Vision models against transformers, and promise 1 with images."""

import numpy as np
import pytest

from baton import LLM, SamplingParams
from tests.support.real_model import VISION_MODEL, fetch
from tests.support.results import exact
from tests.support.vision import VISION_FAMILIES, logprobs_in_transformers, picture, user_message

SCORED = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=5)


def chat(llm, messages, params=SCORED):
    return llm.chat(messages, params, use_tqdm=False)[0]


def conversation():
    return [
        user_message("Compare ", picture(48, 32, seed=1), " with", picture(16, 16, seed=2)),
        {"role": "assistant", "content": "The first is wider."},
        user_message(picture(16, 32, seed=3), "And this one, in the world?"),
    ]


def largest_error(in_references, folder, messages, result):
    output = result.outputs[0]
    prompt_ids, logprobs = in_references(logprobs_in_transformers, folder, messages, output.token_ids)
    assert result.prompt_token_ids == prompt_ids
    steps = zip(output.logprobs, logprobs, strict=True)
    return np.abs([entry.logprob - row[token] for step, row in steps for token, entry in step.items()]).max()


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_several_images_in_several_turns_match_transformers(vision_model, in_references, family):
    result = chat(LLM(vision_model(family), kv_cache_size="4MiB"), conversation())
    assert largest_error(in_references, vision_model(family), conversation(), result) < 1e-3


def test_smolvlm_matches_transformers(in_references):
    # So narrow a picture has only five tiles.
    messages = [user_message(picture(400, 60), "Describe the colours.")]
    result = chat(LLM(VISION_MODEL, dtype="float32", kv_cache_size="64MiB"), messages)
    assert largest_error(in_references, fetch(VISION_MODEL), messages, result) < 1e-3


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["Qwen3VL", "Qwen3_5", "Idefics3", "Gemma3", "Gemma4", "Llama4", "Kimi_K25"])
def test_batches_chunks_threads_and_cache_hits_change_no_bit(vision_model, family):
    folder = vision_model(family)
    expected = exact(chat(LLM(folder, kv_cache_size="4MiB", threads=1), conversation()))
    llm = LLM(folder, kv_cache_size="4MiB", threads=2, max_num_batched_tokens=13, max_num_seqs=4)
    others = [[user_message("Only text.")], [user_message(picture(30, 50, seed=4))]]
    assert exact(llm.chat([*others, conversation()], SCORED, use_tqdm=False)[-1]) == expected
    again = chat(llm, conversation())
    assert again.num_cached_tokens > 0
    assert exact(again) == expected
