"""Compares Triton's sampling kernels with the torch reference."""

import itertools
import random

import numpy as np
import pytest
import torch

from common_engine.kernels.sampling_row import PenaltyRows, SamplingRow, pack_sampling_rows
from common_engine.kernels.selection import select_kernels
from common_engine.kernels.triton import penalties, sampling
from tests.support.device import DEVICE, needs_gpu
from tests.support.triton_kernels import triton_kernels


def sample(kernels, logits, sampling_rows):
    return kernels.sample(logits.to(kernels.device.torch_device, copy=True), pack_sampling_rows(sampling_rows)).tolist()


@pytest.mark.parametrize("vocab_size", [1, 5, 9000])
def test_log_softmax_matches_the_reference(vocab_size):
    logits = torch.randn(3, vocab_size) * 8
    actual = triton_kernels("float32").log_softmax(logits.to(DEVICE)).cpu()
    torch.testing.assert_close(actual, logits.double().log_softmax(-1).float(), atol=1e-5, rtol=1e-6)


def test_sampled_tokens_match_the_reference(monkeypatch):
    monkeypatch.setattr(sampling, "_TILE", 256)
    rng = random.Random(0)
    options = itertools.product((0, 0.3, 5), (0, 0.05), (0, 7, 5000), (1e-9, 0.8, 1))
    sampling_rows = [SamplingRow(*option, rng.getrandbits(64)) for option in rng.sample(list(options), 24)]
    logits = torch.randn(len(sampling_rows), 301) * 3
    logits[:, ::7] = -torch.inf
    logits[::2, 1:40] = 0
    reference = select_kernels("reference", "float32", 1)
    assert sample(triton_kernels("float32"), logits, sampling_rows) == sample(reference, logits, sampling_rows)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_a_nan_or_no_finite_maximum_samples_minus_one(temperature):
    logits = torch.full((4, 37), -torch.inf)
    logits[1, 3] = 1
    logits[1, 36] = torch.nan
    logits[2, 0] = torch.inf
    logits[3, 20] = -1e30
    assert sample(triton_kernels("float32"), logits, [SamplingRow(temperature, 0, 0, 1, 9)] * 4) == [-1, -1, -1, 20]


def test_a_greedy_tie_goes_to_the_lowest_token():
    logits = torch.zeros(1, 9000)
    logits[0, [8200, 4100, 33, 34]] = 1
    assert sample(triton_kernels("float32"), logits, [SamplingRow(0, 0, 0, 1, 0)]) == [33]


@pytest.mark.parametrize("num_tied", [0, 12, 40], ids="{}-tied".format)
def test_top_k_is_right_whether_or_not_its_candidates_fit_in_a_tile(monkeypatch, num_tied):
    monkeypatch.setattr(sampling, "_TILE", 32)
    rng = random.Random(num_tied)
    options = itertools.product((1, 6, 32, 33), (0.7, 1))
    sampling_rows = [SamplingRow(20, 0, top_k, top_p, rng.getrandbits(64)) for top_k, top_p in options]
    logits = torch.randn(len(sampling_rows), 130)
    logits[:, 50 : 50 + num_tied] = 2
    # These share one strided maximum, so the bound that comes from the maxima is loose.
    logits[:, ::32] += 5
    reference = select_kernels("reference", "float32", 1)
    assert sample(triton_kernels("float32"), logits, sampling_rows) == sample(reference, logits, sampling_rows)


@needs_gpu
def test_sampling_matches_the_reference_over_a_real_vocabulary():
    rng = random.Random(0)
    options = itertools.product((0, 0.6, 1.5), (0, 0.01), (0, 1, 50, 4096, 20000), (0.5, 0.9, 1))
    sampling_rows = [SamplingRow(*option, rng.getrandbits(64)) for option in options]
    logits = torch.randn(len(sampling_rows), 128256) * 4
    reference = select_kernels("reference", "float32", 1)
    assert sample(triton_kernels("float32"), logits, sampling_rows) == sample(reference, logits, sampling_rows)


@pytest.mark.parametrize("drafts", [[[], [], []], [[-1, -1], [70, 70], [3, -1]]], ids=["no drafts", "drafts"])
def test_penalties_match_the_reference(monkeypatch, drafts):
    monkeypatch.setattr(penalties, "_TILE", 64)
    logits = torch.randn(4, 100)
    logits[:, 5] = -torch.inf
    token_counts = torch.randint(-4, 7, (3, 100), dtype=torch.int32).clamp(min=0)
    factors = np.array([(1.3, 0, 0), (1, 0.5, -0.25), (0.8, -1, 2)])
    rows = PenaltyRows(np.int32([3, 0, 2]), np.int32([1, 2, 2]), factors, np.int32(drafts))
    actual = logits.to(DEVICE, copy=True)
    triton_kernels("float32").apply_penalties(actual, token_counts.to(DEVICE), rows)
    select_kernels("reference", "float32", 1).apply_penalties(logits, token_counts, rows)
    torch.testing.assert_close(actual.cpu(), logits)
