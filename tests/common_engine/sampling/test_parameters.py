"""Each sampling parameter, through a whole engine."""

import math

import pytest
import torch

from baton import SamplingParams
from common_engine.kernels.selection import select_kernels
from common_engine.sampling.metadata import SamplingMetadataBuilder
from common_engine.sampling.sampler import Sampler
from common_engine.scheduler.output import Chunk, SequenceData, SequenceId
from common_engine.support.errors import RequestError
from tests.support.models import END_TOKEN, random_prompt
from tests.support.results import generate

PROMPT = random_prompt(12, 0)


def tokens(llm, **params):
    return generate(llm, PROMPT, **{"max_tokens": 24, "seed": 1} | params).outputs[0].token_ids


@pytest.mark.parametrize("narrow", [{"temperature": 1e-30}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_the_narrowest_settings_are_greedy(llm, narrow):
    assert tokens(llm, **narrow) == tokens(llm, temperature=0) != tokens(llm)


def test_the_seed_decides_the_output(llm):
    assert tokens(llm, seed=-7) == tokens(llm, seed=-7) != tokens(llm, seed=7)
    assert tokens(llm, seed=None) != tokens(llm, seed=None)


def test_choices_differ_and_the_first_is_the_output_alone(llm):
    outputs = generate(llm, PROMPT, n=3, max_tokens=24, seed=1).outputs
    assert len({tuple(output.token_ids) for output in outputs}) == 3
    assert outputs[0].token_ids == tokens(llm)


def test_top_k_bounds_the_rank(llm):
    output = generate(llm, PROMPT, top_k=3, max_tokens=100, seed=1, logprobs=0, ignore_eos=True).outputs[0]
    assert {step[token].rank for token, step in zip(output.token_ids, output.logprobs, strict=True)} == {1, 2, 3}


def test_the_end_token_stops_unless_it_is_ignored_or_too_early(llm):
    forced = {"logit_bias": {END_TOKEN: 100}, "max_tokens": 8}
    output = generate(llm, PROMPT, **forced).outputs[0]
    assert (output.text, output.token_ids, output.finish_reason, output.stop_reason) == ("", [END_TOKEN], "stop", None)
    assert tokens(llm, ignore_eos=True, **forced) == [END_TOKEN] * 8
    assert tokens(llm, min_tokens=5, **forced).index(END_TOKEN) == 5


def test_a_stop_token_ends_the_output_and_is_named(llm):
    free = tokens(llm)
    output = generate(llm, PROMPT, seed=1, stop_token_ids=[free[4]]).outputs[0]
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (free[:5], "stop", free[4])


def test_logprobs_are_the_models_own(llm):
    plain = generate(llm, PROMPT, max_tokens=1, temperature=0, logprobs=20).outputs[0].logprobs[0]
    bent = generate(llm, PROMPT, max_tokens=1, temperature=3, logit_bias={7: 100}, logprobs=20).outputs[0].logprobs[0]
    assert {token: bent[token] for token in plain} == plain
    assert [entry.rank for entry in plain.values()] == list(range(1, 21))
    assert 0 < sum(math.exp(entry.logprob) for entry in plain.values()) < 1


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"repetition_penalty": 2}, [2, -8, 2, 4]),  # the prompt counts
        ({"presence_penalty": 1}, [4, -5, 3, 4]),
        ({"frequency_penalty": 1}, [4, -5, 2, 4]),
        ({"logit_bias": {0: -1.5, 3: 2}}, [2.5, -4, 4, 6]),
    ],
)
def test_penalties_and_bias(params, expected):
    logits = torch.tensor([[4.0, -4, 4, 4]] * 2)
    sequences = [
        SequenceData(SequenceId(0, 0), SamplingParams(seed=0, **own), [0, 1, 2, 2], num_prompt_tokens=1)
        for own in ({}, params)
    ]
    metadata, _ = SamplingMetadataBuilder(4, 2).build([Chunk(each, [0], 0, (), samples=True) for each in sequences], {})
    Sampler(select_kernels("reference", "float32", 1), lambda rows: rows, 4, 2).sample(metadata, logits)
    assert logits.tolist() == [[4, -4, 4, 4], expected]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", math.nan),
        ("temperature", -1),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("seed", 2**64),
        ("n", 0),
        ("max_tokens", 0),
        ("min_tokens", 17),
        ("logprobs", 21),
        ("repetition_penalty", 0),
        ("logit_bias", {1: 101}),
        ("logit_bias", {-1: 1}),
        ("stop", [""]),
        ("stop_token_ids", [49152]),
    ],
)
def test_a_bad_value_is_refused_by_name(llm, name, value):
    with pytest.raises(RequestError) as refusal:
        generate(llm, PROMPT, **{name: value})
    assert refusal.value.param == name
    assert name in str(refusal.value)
