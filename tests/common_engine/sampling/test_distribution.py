"""The sampler against the exact distribution, by Pearson's chi-square test."""

import collections

import pytest
import torch

from baton import SamplingParams
from common_engine.kernels.cpu.variants import native_variants
from common_engine.kernels.selection import select_kernels
from common_engine.sampling.metadata import SamplingMetadataBuilder
from common_engine.sampling.sampler import Sampler
from common_engine.scheduler.output import Chunk, SequenceData, SequenceId

LOGITS = torch.randn(43, generator=torch.Generator().manual_seed(0)) * 1.2
NUM_SAMPLES = 6000


def exact_distribution(params):
    weights = (LOGITS.double() / params.temperature).softmax(0)
    weights[weights < params.min_p * weights.max()] = 0
    ordered, order = weights.sort(descending=True)
    ordered[params.top_k or len(ordered) :] = 0
    ordered[ordered.cumsum(0) - ordered >= params.top_p * ordered.sum()] = 0
    return weights.scatter(0, order, ordered / ordered.sum())


def p_value(tokens, probabilities):
    counts = collections.Counter(tokens)
    assert all(probabilities[token] > 0 for token in counts)
    support = probabilities.nonzero().flatten().tolist()
    expected = probabilities[support] * len(tokens)
    statistic = ((torch.tensor([counts[token] for token in support]) - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(support) - 1) / 2).double(), statistic / 2))


def sequence(params, choice=0, length=1):
    return SequenceData(SequenceId(0, choice), params, [1] * length, num_prompt_tokens=1)


def sample(kernels, sequences):
    chunks = [Chunk(each, [0], 0, (), samples=True) for each in sequences]
    metadata, _ = SamplingMetadataBuilder(len(LOGITS), len(chunks)).build(chunks, {})
    sampler = Sampler(select_kernels(kernels, "float32", 1), lambda logits: logits, len(LOGITS), len(chunks))
    return sampler.sample(metadata, LOGITS.repeat(len(sequences), 1))[0].tolist()


@pytest.mark.parametrize("kernels", [native_variants()[0], "reference"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2},
        {"top_k": 7},
        {"top_p": 0.8},
        {"min_p": 0.1},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
    ],
    ids=str,
)
def test_samples_over_seeds_follow_the_exact_distribution(kernels, settings):
    tokens = sample(kernels, [sequence(SamplingParams(seed=seed, **settings)) for seed in range(NUM_SAMPLES)])
    assert p_value(tokens, exact_distribution(SamplingParams(**settings))) > 0.001


def test_so_do_samples_over_positions_and_choices_and_the_test_can_tell():
    params = SamplingParams(seed=1)
    tokens = sample("auto", [sequence(params, index % 60, 1 + index // 60) for index in range(NUM_SAMPLES)])
    assert p_value(tokens, exact_distribution(params)) > 0.001
    assert p_value(tokens, exact_distribution(SamplingParams(temperature=1.1))) < 0.001
