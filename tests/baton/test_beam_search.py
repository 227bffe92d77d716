import pytest
import safetensors.torch
import torch
import transformers

from baton import LLM, BeamSearchParams
from common_engine.support.errors import RequestError
from tests.support.models import BLOCK_BYTES, END_TOKEN, random_prompt, save_tiny_model


def beams_of_transformers(model, prompt, params):
    found = model.generate(
        torch.tensor([prompt]),
        num_beams=params.beam_width,
        num_return_sequences=params.beam_width,
        max_new_tokens=params.max_tokens,
        length_penalty=params.length_penalty,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
    )
    lengths = (found.beam_indices >= 0).sum(1) + len(prompt)
    return [row[:length].tolist() for row, length in zip(found.sequences, lengths, strict=True)], found.sequences_scores


def assert_as_transformers(llm, folder, prompts, params):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    results = llm.beam_search(prompts, params)
    for prompt, result in zip(prompts, results, strict=True):
        beams, scores = beams_of_transformers(model, prompt, params)
        assert [beam.tokens for beam in result.sequences] == beams
        ours = [beam.cum_logprob / len(beam.logprobs) ** params.length_penalty for beam in result.sequences]
        assert ours == pytest.approx(scores.tolist(), rel=1e-4)
    return [beam for result in results for beam in result.sequences]


@pytest.fixture(scope="module")
def quick_to_end(tmp_path_factory):
    """A tiny model that often samples its end token."""
    folder = save_tiny_model(tmp_path_factory.mktemp("ending"), dtype="float32")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["lm_head.weight"][END_TOKEN] *= 2.5
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(("width", "length_penalty"), [(2, 1.0), (4, 1.0), (4, 0.0), (3, 2.0), (5, -0.5)])
def test_the_beams_are_those_of_transformers(quick_to_end, width, length_penalty):
    params = BeamSearchParams(beam_width=width, max_tokens=14, length_penalty=length_penalty)
    llm = LLM(quick_to_end, kv_cache_size=60 * BLOCK_BYTES)
    prompts = [random_prompt(3 + 5 * n, n) for n in range(8)]
    beams = assert_as_transformers(llm, quick_to_end, prompts, params)
    assert {beam.finish_reason for beam in beams} == {"stop", "length"}


def test_the_beams_of_the_real_model_are_those_of_transformers(real_model):
    llm = LLM(real_model, dtype="float32", kv_cache_size="16MiB")
    params = BeamSearchParams(3, 8)
    prompt = llm._input_processor.tokenizer.encode("The capital of France is")
    beams = assert_as_transformers(llm, real_model, [prompt], params)
    assert beams[0].text.startswith("The capital of France is Paris")


def test_beams_share_the_prompts_blocks(tiny_model, monkeypatch):
    def most_held_and_computed(width):
        llm = LLM(tiny_model, kv_cache_size="4MiB")
        held = []
        engine = llm._engine
        finish_step = engine.finish_step

        def count_held_blocks_and_finish(*callbacks):
            held.append(engine.stats().num_held_blocks)
            finish_step(*callbacks)

        monkeypatch.setattr(engine, "finish_step", count_held_blocks_and_finish)
        llm.beam_search([random_prompt(1000, 0)], BeamSearchParams(beam_width=width, max_tokens=32, ignore_eos=True))
        return max(held), engine.stats().num_prompt_tokens_computed

    one, _ = most_held_and_computed(1)
    four, computed = most_held_and_computed(4)
    assert one < four < 1.3 * one
    assert computed < 1000 + 4 * 32 * 16


def test_what_cannot_be_searched_is_refused(llm, tiny_model):
    for fields in ({"beam_width": 0}, {"beam_width": 20}, {"temperature": 0.7}, {"length_penalty": float("nan")}):
        with pytest.raises(RequestError, match=next(iter(fields))):
            llm.beam_search("a", BeamSearchParams(**{"beam_width": 2, "max_tokens": 2} | fields))
    uncached = LLM(tiny_model, kv_cache_size="1MiB", enable_prefix_caching=False)
    with pytest.raises(RequestError, match="needs prefix caching"):
        uncached.beam_search("a", BeamSearchParams(beam_width=2, max_tokens=2))
