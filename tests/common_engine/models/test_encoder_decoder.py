"""T5 and Whisper against transformers, and promise 1 with an encoder."""

import numpy as np
import pytest
import torch
import transformers

from baton import LLM, SamplingParams
from common_engine.support.errors import RequestError, StartupError
from tests.support.encoders import save_t5
from tests.support.models import random_prompt
from tests.support.real_model import FLAN_T5, WHISPER, fetch
from tests.support.results import exact, generate
from tests.support.speech import speak

SMALL = {"kv_cache_size": "4MiB"}
SCORED = {"temperature": 0, "max_tokens": 40, "ignore_eos": True, "logprobs": 5}


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return save_t5(tmp_path_factory.mktemp("t5"))


def largest_error(model, result, decoder_prompt, **encoder_inputs):
    output = result.outputs[0]
    with torch.no_grad():
        logits = model(
            **encoder_inputs, decoder_input_ids=torch.tensor([decoder_prompt + output.token_ids[:-1]])
        ).logits
    steps = zip(output.logprobs, logits[0, len(decoder_prompt) - 1 :].log_softmax(-1), strict=True)
    return max(abs(entry.logprob - row[token]) for step, row in steps for token, entry in step.items())


def t5_error(folder, result):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32)
    return largest_error(model, result, [0], input_ids=torch.tensor([result.prompt_token_ids]))


@pytest.mark.parametrize("options", [{}, {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}])
def test_t5_matches_transformers(tmp_path, options):
    llm = LLM(save_t5(tmp_path, **options), **SMALL)
    for length in (1, 16, 150):
        assert t5_error(tmp_path, generate(llm, random_prompt(length), **SCORED)) < 1e-4


@pytest.mark.parametrize("settings", [{"tensor_parallel_size": 2}, {"kernels": "reference"}])
def test_t5_matches_transformers_on_other_kernels_and_in_shards(t5, settings):
    result = generate(LLM(t5, **SMALL, **settings), random_prompt(37), **SCORED | {"max_tokens": 4})
    assert t5_error(t5, result) < 1e-4


def test_flan_t5_matches_transformers():
    llm = LLM(FLAN_T5, dtype="float32", kv_cache_size="64MiB")
    result = generate(llm, "What is the capital of France?", **SCORED | {"ignore_eos": False})
    assert result.outputs[0].finish_reason == "stop"
    assert t5_error(fetch(FLAN_T5), result) < 1e-3


def test_whisper_matches_transformers():
    samples = speak("The quick brown fox jumps over the lazy dog.")
    processor = transformers.WhisperProcessor.from_pretrained(fetch(WHISPER))
    prompt = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    llm = LLM(WHISPER, dtype="float32", kv_cache_size="64MiB")
    audio = {"prompt": prompt, "multi_modal_data": {"audio": (samples, 16000)}}
    result = generate(llm, audio, **SCORED | {"ignore_eos": False})
    assert "quick brown fox" in result.outputs[0].text
    model = transformers.WhisperForConditionalGeneration.from_pretrained(fetch(WHISPER), dtype=torch.float32)
    features = processor(samples, sampling_rate=16000, return_tensors="pt")
    assert largest_error(model, result, processor.tokenizer.encode(prompt, add_special_tokens=False), **features) < 1e-3
    with pytest.raises(RequestError, match="up to 30 s"):
        generate(llm, audio | {"multi_modal_data": {"audio": (np.zeros(31 * 8000), 8000)}})


def test_batches_chunks_preemption_and_cache_hits_change_no_bit(t5):
    prompts = [random_prompt(length) for length in (3, 16, 17, 90, 31, 64)]
    params = SamplingParams(**SCORED | {"temperature": 1, "seed": 1, "n": 2})
    alone = LLM(t5, threads=1, **SMALL)
    expected = [exact(alone.generate([prompt], params, use_tqdm=False)[0]) for prompt in prompts]
    again = alone.generate(prompts, params, use_tqdm=False)
    assert list(map(exact, again)) == expected
    assert [result.num_cached_tokens for result in again] == list(map(len, prompts))
    cramped = LLM(t5, threads=2, kv_cache_size="1MiB", max_model_len=96, max_num_batched_tokens=16, max_num_seqs=16)
    assert list(map(exact, cramped.generate(prompts, params, use_tqdm=False))) == expected
    assert cramped._engine.stats().num_preemptions > 0


def test_inputs_that_start_alike_share_no_block(t5):
    llm = LLM(t5, **SMALL)
    start = random_prompt(64)
    generate(llm, start, max_tokens=1)
    assert generate(llm, start + random_prompt(1), max_tokens=1).num_cached_tokens == 0


def test_what_an_encoder_cannot_do_is_refused(t5):
    llm = LLM(t5, **SMALL)
    with pytest.raises(RequestError, match="512"):
        generate(llm, random_prompt(513))
    with pytest.raises(RequestError, match="does not predict its input"):
        generate(llm, "Hello", prompt_logprobs=0)
    with pytest.raises(StartupError, match="--speculative"):
        LLM(t5, speculative="ngram")
