"""The Triton kernels against the reference, in Triton's interpreter."""

import itertools
import random

import pytest
import torch

from common_engine.kernels.interface import DrawSettings, Norm, Runs
from common_engine.kernels.memory import host_bytes
from common_engine.kernels.pages import PageLayout
from common_engine.kernels.selection import select_kernels
from common_engine.kernels.triton import attention, sampling
from common_engine.models.rope import rotary_table

TOLERANCES = {"bfloat16": 6e-2, "float16": 6e-3, "float32": 1e-4}
LAYER = 1
# heads, KV heads, head size, block size
SHAPES = [(6, 2, 64, 16), (2, 2, 24, 32), (20, 1, 6, 16), (2, 1, 256, 48)]


def triton_kernels(dtype, deterministic=False):
    return select_kernels("triton", dtype, 1, deterministic=deterministic)


class Sequences:
    """On scattered blocks of a pool that is full of NaNs."""

    def __init__(self, kernels, dtype, shape, lengths, first_block=0):
        heads, kv_heads, size, block_size = shape
        layout, count = PageLayout(dtype, 2, kv_heads, size, block_size), -(-max(lengths) // block_size)
        chance, blocks = torch.Generator().manual_seed(1), count * len(lengths)
        pool = host_bytes((first_block + blocks) * layout.block_bytes).view(-1, layout.block_bytes)
        pool[first_block:] = 0xFF
        self._tables, self._count = first_block + torch.randperm(blocks, generator=chance).int(), count
        rotary = torch.from_numpy(rotary_table({"rope_type": "default", "rope_theta": 1e4}, size, max(lengths)))
        self._attention = kernels.attention(layout, heads, pool, rotary)
        self._qkv = [torch.randn(n, (heads + 2 * kv_heads) * size, generator=chance) for n in lengths]

    def step(self, *chunks):
        """Each chunk is a sequence, a start and an end."""
        rows = itertools.accumulate((end - start for _, start, end in chunks), initial=0)
        spans = [(row, end - start, start, i * self._count) for row, (i, start, end) in zip(rows, chunks, strict=False)]
        runs = Runs(torch.tensor(spans, dtype=torch.int32), self._tables)
        qkv = torch.cat([self._qkv[i][start:end] for i, start, end in chunks])
        self._attention.rotate_and_store(qkv, LAYER, runs)
        return self._attention.attend(qkv, LAYER, runs).float()


@pytest.fixture(autouse=True)
def _few_parts(monkeypatch):
    monkeypatch.setattr(attention, "_PROGRAMS", 12)


@pytest.mark.parametrize(
    ("dtype", "shape"), [*zip(itertools.cycle(TOLERANCES), SHAPES, strict=False), ("float16", SHAPES[3])]
)
def test_ragged_batches_match_the_reference(dtype, shape):
    got, wanted = (
        Sequences(kernels, dtype, shape, [70, 20, 2, 3])
        for kernels in (triton_kernels(dtype), select_kernels("reference", dtype, 1))
    )
    prompts, mixed = [(0, 0, 68), (1, 0, 17), (2, 0, 1)], [(0, 68, 69), (1, 17, 19), (3, 0, 3), (2, 1, 2)]
    for chunks in (prompts, mixed, [(1, 19, 20), (0, 69, 70)]):
        torch.testing.assert_close(got.step(*chunks), wanted.step(*chunks), atol=TOLERANCES[dtype], rtol=0)


def test_pages_lie_beyond_two_billion_values():
    shape, kernels = (1, 1, 64, 16), triton_kernels("float16")
    near, far = (Sequences(kernels, "float16", shape, [20], first) for first in (0, 2**31 // 4096 + 1))
    for chunk in ((0, 0, 19), (0, 19, 20)):
        assert torch.equal(far.step(chunk), near.step(chunk))


def test_deterministic_attention_has_the_same_bits_in_any_chunks():
    alone, beside = (Sequences(triton_kernels("float16", True), "float16", (3, 1, 32, 16), [80, 9]) for _ in range(2))
    pieces = [beside.step((0, 0, 7)), beside.step((1, 0, 9), (0, 7, 79))[9:], beside.step((0, 79, 80))]
    assert torch.equal(torch.cat(pieces), alone.step((0, 0, 80)))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("gated", "fused"), [(False, False), (True, True), (False, True)])
def test_products_match_the_reference(dtype, gated, fused, deterministic):
    backends = triton_kernels(dtype, deterministic), select_kernels("reference", "float32", 1)
    for outputs, inputs, rows in ((1, 1, 1), (7, 33, 0), (50, 130, 3), (33, 20, 66)):
        weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(getattr(torch, dtype))
        bias, norm = torch.randn(len(weight)) if fused else None, Norm(torch.rand(inputs), 1e-5)
        x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
        layers = (kernels.pack(weight, bias, gated=gated) for kernels in backends)
        got, wanted = (layer(x, norm=norm, add_to=residual.clone()) if fused else layer(x) for layer in layers)
        torch.testing.assert_close(got, wanted, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("vocab", [1, 5, 9000])
def test_log_softmax_matches_the_reference(vocab):
    logits = torch.randn(3, vocab) * 8
    got = triton_kernels("float32").log_softmax(logits)
    torch.testing.assert_close(got, logits.double().log_softmax(-1).float(), atol=1e-5, rtol=1e-6)


def test_draws_match_the_reference(monkeypatch):
    monkeypatch.setattr(sampling, "_TILE", 256)
    chance = random.Random(0)
    options = itertools.product((0, 0.3, 5), (0, 0.05), (0, 7, 5000), (1e-9, 0.8, 1))
    draws = [DrawSettings(*each, chance.getrandbits(64)) for each in chance.sample(list(options), 24)]
    logits = torch.randn(len(draws), 301) * 3
    logits[:, ::7] = -torch.inf
    got, wanted = (select_kernels(name, "float32", 1).sample(logits.clone(), draws) for name in ("triton", "reference"))
    assert got == wanted


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_no_finite_answer_draws_nothing(temperature):
    logits = torch.full((4, 37), -torch.inf)
    logits[1, 3], logits[1, 36], logits[2, 0], logits[3, 20] = 1, torch.nan, torch.inf, -1e30
    assert triton_kernels("float32").sample(logits, [DrawSettings(temperature, 0, 0, 1, 9)] * 4) == [-1, -1, -1, 20]


def test_a_greedy_tie_goes_to_the_lowest_token():
    logits = torch.zeros(1, 9000)
    logits[0, [8200, 4100, 33, 34]] = 1
    assert triton_kernels("float32").sample(logits, [DrawSettings(0, 0, 0, 1, 0)]) == [33]
