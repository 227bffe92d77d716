import itertools
import random

import pytest
import torch

from common_engine.kernels.cpu.variants import native_variants
from common_engine.kernels.sampling_row import SamplingRow, pack_sampling_rows
from common_engine.kernels.selection import select_kernels


@pytest.mark.parametrize("vocab_size", [1, 5, 1001, 49152])
def test_log_softmax_matches_the_reference_and_is_batch_invariant(variant, vocab_size):
    logits = torch.randn(5, vocab_size) * 8
    actual = select_kernels(variant, "float32", 3).log_softmax(logits)
    torch.testing.assert_close(actual, logits.double().log_softmax(-1).float(), atol=1e-5, rtol=1e-6)
    assert torch.equal(select_kernels(variant, "float32", 1).log_softmax(logits[3:4]), actual[3:4])


def test_sampled_tokens_match_the_reference(variant):
    rng = random.Random(0)
    options = itertools.product((0, 0.3, 1, 5), (0, 0.05), (0, 1, 7, 5000), (1e-9, 0.5, 0.95, 1))
    sampling_rows = [SamplingRow(*option, rng.getrandbits(64)) for option in options]
    logits = torch.randn(len(sampling_rows), 1001) * 3
    logits[:, ::7] = -torch.inf
    actual, expected = (
        select_kernels(name, "float32", 2).sample(logits.clone(), pack_sampling_rows(sampling_rows)).tolist()
        for name in (variant, "reference")
    )
    assert actual == expected


@pytest.mark.parametrize("name", [*native_variants(), "reference"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_a_nan_or_no_finite_maximum_samples_minus_one(name, temperature):
    logits = torch.full((4, 37), -torch.inf)
    logits[1, 3] = 1
    logits[1, 36] = torch.nan
    logits[2, 0] = torch.inf
    logits[3, 20] = -1e30
    sampling_rows = [SamplingRow(temperature, 0, 0, 1, 9)] * 4
    assert select_kernels(name, "float32", 1).sample(logits, pack_sampling_rows(sampling_rows)).tolist() == [
        -1,
        -1,
        -1,
        20,
    ]


def test_a_greedy_tie_goes_to_the_lowest_token(variant):
    logits = torch.zeros(1, 100)
    logits[0, [90, 33, 34]] = 1
    assert select_kernels(variant, "float32", 1).sample(
        logits, pack_sampling_rows([SamplingRow(0, 0, 0, 1, 0)])
    ).tolist() == [33]
