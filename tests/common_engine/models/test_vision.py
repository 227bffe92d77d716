"""Vision models against transformers, and promise 1 with images."""

import collections
import random
import shutil
from unittest import mock

import numpy as np
import pytest
import transformers

from baton import LLM, SamplingParams
from common_engine.protocol.events import EncodeMedia
from common_engine.support.errors import StartupError
from tests.support.drafters import draft_regardless
from tests.support.real_model import VISION_MODEL, fetch
from tests.support.results import exact
from tests.support.vision import VISION_FAMILIES, logprobs_in_transformers, picture, save_vision_model, user_message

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


@pytest.mark.parametrize("settings", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}], ids=str)
@pytest.mark.parametrize("family", ["Qwen3VL", "Gemma3"])
def test_a_sharded_model_matches_transformers(vision_model, in_references, family, settings):
    result = chat(LLM(vision_model(family), kv_cache_size="4MiB", **settings), conversation())
    assert largest_error(in_references, vision_model(family), conversation(), result) < 1e-3


@pytest.mark.parametrize(
    ("family", "options", "num_image_tokens"),
    [
        ("Idefics3", {"do_image_splitting": False}, 4),
        ("SmolVLM", {"size": {"longest_edge": 32}}, 5 * 4),
        ("Qwen3VL", {"max_pixels": 32 * 32}, 16),
        ("Gemma4", {"max_soft_tokens": 140}, 11 * 11),
        ("Llama4", {"max_patches": 1}, 4),
        ("Kimi_K25", {"max_patches": 16}, 4),
    ],
)
def test_processor_options_set_the_number_of_tokens(vision_model, family, options, num_image_tokens):
    llm = LLM(vision_model(family), kv_cache_size="4MiB", mm_processor_kwargs=options)
    placeholder_id = transformers.AutoConfig.from_pretrained(vision_model(family)).image_token_id
    assert chat(llm, [user_message(picture(96, 96))]).prompt_token_ids.count(placeholder_id) == num_image_tokens


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("Qwen3VL", {"patch_size": 8}, 'like those in {"min_pixels"'),
        ("Qwen3VL", {"max_pixels": 0}, "cannot set max_pixels to 0"),
        ("Idefics3", {"size": 512}, '"size": {"longest_edge"'),
        ("Idefics3", {"do_image_splitting": "false"}, "cannot set do_image_splitting"),
        ("Gemma4", {"max_soft_tokens": 7}, "Fix --mm-processor-kwargs"),
    ],
)
def test_a_wrong_processor_option_is_refused_at_the_start(vision_model, family, options, cause):
    with pytest.raises(StartupError, match=cause):
        LLM(vision_model(family), mm_processor_kwargs=options)


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["Gemma3", "Qwen3VL", "Qwen3_5"])
def test_late_embeddings_aborts_and_preemption_change_no_token_and_leak_no_block(vision_model, family):
    rng = random.Random(0)
    params = SamplingParams(seed=1, n=2, max_tokens=40, ignore_eos=True)
    chats = [[user_message("Hello " * rng.randrange(9), picture(40, 48, rng.randrange(3)), "?")] for _ in range(12)]
    roomy = LLM(vision_model(family), kv_cache_size="8MiB")
    with mock.patch.object(roomy._engine, "add_request", wraps=roomy._engine.add_request) as add_request:
        expected = roomy.chat(chats, params, use_tqdm=False)
    cache_size = {"Gemma3": "112KiB", "Qwen3VL": "192KiB", "Qwen3_5": "900KiB"}[family]
    engine = LLM(vision_model(family), kv_cache_size=cache_size, max_num_batched_tokens=24, max_num_seqs=8)._engine
    unanswered = []
    outputs = collections.defaultdict(list)

    def on_events(events):
        for event in events:
            if isinstance(event, EncodeMedia):
                unanswered.append(event)
            else:
                outputs[event.request_id, event.choice].append(event.token)

    for request_id, call in enumerate(add_request.call_args_list):
        engine.add_request(request_id, call.args[1])
    aborted = set()
    while engine.step(on_events) or unanswered:
        if unanswered and rng.random() < 0.1:
            event = unanswered.pop(rng.randrange(len(unanswered)))
            if event.request_id % 4 == 3:
                aborted.add(event.request_id)
                engine.abort_request(event.request_id)
            engine.finish_encoding(event, {item.digest: engine.media_encoder.encode(item) for item in event.items})
    for request_id in set(range(len(chats))) - aborted:
        assert [outputs[request_id, 0], outputs[request_id, 1]] == [
            each.token_ids for each in expected[request_id].outputs
        ]
    assert aborted
    assert engine.stats().num_preemptions > 0
    assert engine.stats().num_held_blocks == 0


def test_a_tower_is_not_loaded_from_weights_that_changed_since_the_start(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("Idefics3"), tmp_path / "model")
    llm = LLM(folder, kv_cache_size="4MiB")
    (folder / "model.safetensors").unlink()
    save_vision_model(folder, "Idefics3", "bfloat16")
    with pytest.raises(StartupError, match="have changed"):
        chat(llm, conversation())


@pytest.mark.parametrize("family", ["Idefics3", "SmolVLM"])
def test_tiles_are_counted_for_an_edge_that_is_not_a_whole_number_of_them(vision_model, family):
    llm = LLM(vision_model(family), kv_cache_size="4MiB", mm_processor_kwargs={"size": {"longest_edge": 24}})
    # It is resized to 24 x 14, and then stretched to two tiles by two.
    result = chat(llm, [user_message(picture(192, 108))])
    placeholder_id = transformers.AutoConfig.from_pretrained(vision_model(family)).image_token_id
    assert result.prompt_token_ids.count(placeholder_id) == (2 * 2 + 1) * 4


def test_drafts_change_no_bit(vision_model, monkeypatch):
    draft_regardless(monkeypatch.setattr)
    params = SamplingParams(logit_bias={7: 100, 8: 100}, seed=1, max_tokens=60, logprobs=2)
    plain, speculating = (
        LLM(vision_model("Qwen3VL"), kv_cache_size="4MiB", speculative=each) for each in (None, "ngram")
    )
    assert exact(chat(speculating, conversation(), params)) == exact(chat(plain, conversation(), params))
    assert speculating._engine.stats().num_accepted_draft_tokens > 0


def test_llm_takes_pillow_images_in_a_chat_and_beside_a_prompt(vision_model):
    llm = LLM(vision_model("Idefics3"), kv_cache_size="4MiB")
    image = picture(30, 20)
    expected = chat(llm, [user_message(image)])
    assert exact(chat(llm, [{"role": "user", "content": [{"type": "image_pil", "image_pil": image}]}])) == exact(
        expected
    )
    [result] = llm.generate({"prompt": expected.prompt, "multi_modal_data": {"image": image}}, SCORED, use_tqdm=False)
    assert exact(result) == exact(expected)


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["Qwen3VL", "Idefics3", "Gemma3", "Gemma4", "Llama4", "Kimi_K25"])
def test_random_weights_need_no_weight_file(vision_model, tmp_path, family):
    folder = shutil.copytree(vision_model(family), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    llm = LLM(folder, load_format="dummy", dtype="bfloat16", kv_cache_size="4MiB")
    assert np.isfinite(chat(llm, conversation()).outputs[0].cumulative_logprob)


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
