"""The Triton kernels against the reference."""

import itertools
import random

import numpy as np
import pytest
import torch

from common_engine.distributed.cuda import open_device
from common_engine.kernels.interface import AttentionMetadata, LoRAShape, LoRAWeights, MoERouting, RMSNormParams
from common_engine.kernels.memory import host_bytes
from common_engine.kernels.sampling_row import SamplingRow
from common_engine.kernels.selection import select_kernels
from common_engine.kernels.triton import attention, sampling
from common_engine.kernels.triton.staged_pool import StagedKVCacheBuffer
from common_engine.kv_cache.memory import HostKVCacheBuffer
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.kv_cache.shard import KVShard
from common_engine.layers.rotary_embedding import compute_cos_sin_cache
from common_engine.worker.input_batch import split_short_spans
from tests.support.device import DEVICE, needs_gpu
from tests.support.weights import QUANTIZED, random_weight

TOLERANCES = {"bfloat16": 6e-2, "float16": 6e-3, "float32": 1e-4}
LAYER = 1
# heads, KV heads, head size, block size
SHAPES = [(6, 2, 64, 16), (2, 2, 24, 32), (20, 1, 6, 16), (2, 1, 256, 48)]


def triton_kernels(dtype, deterministic=False):
    return select_kernels("triton", dtype, 1, device=open_device(DEVICE), deterministic=deterministic)


def sample(kernels, logits, draws):
    return kernels.sample(logits.to(kernels.device.torch_device, copy=True), draws).tolist()


def blank_pool(kernels, blocks, block_bytes):
    """Only the pages that are touched take any of the host's memory."""
    if kernels.device.torch_device.type == "cpu":
        return host_bytes(blocks * block_bytes).view(blocks, -1)
    return torch.empty(blocks, block_bytes, dtype=torch.uint8, device=kernels.device.torch_device)


class Sequences:
    """On scattered blocks of a pool that is full of NaNs."""

    def __init__(
        self, kernels, dtype, shape, lengths, first_block=0, sliding_window=0, logits_soft_cap=0, normed=False
    ):
        heads, kv_heads, size, block_size = shape
        layout, count = PageLayout(dtype, 2, kv_heads, size, block_size), -(-max(lengths) // block_size)
        chance, blocks = torch.Generator().manual_seed(1), count * len(lengths)
        pool, self._place = blank_pool(kernels, first_block + blocks, layout.block_bytes), kernels.device.torch_device
        pool[first_block:] = 0xFF
        self._tables, self._count = first_block + torch.randperm(blocks, generator=chance).int(), count
        rotary = torch.from_numpy(
            compute_cos_sin_cache({"rope_type": "default", "rope_theta": 1e4}, size, max(lengths))
        )
        self._attention, self._pool, self._block_size = (
            kernels.create_attention(layout, heads, pool, max(lengths)),
            pool,
            block_size,
        )
        self._cos_sin_cache = rotary.to(self._place)
        self._sliding_window = sliding_window
        self._logits_soft_cap = logits_soft_cap
        self._norm = RMSNormParams(torch.rand(2, size, generator=chance).to(self._place) + 0.5, 0.1) if normed else None
        self._qkv = [torch.randn(n, (heads + 2 * kv_heads) * size, generator=chance) for n in lengths]

    def step(self, *chunks):
        """Each chunk is a sequence, a start and an end."""
        rows = itertools.accumulate((end - start for _, start, end in chunks), initial=0)
        spans = [(row, end - start, start, i * self._count) for row, (i, start, end) in zip(rows, chunks, strict=False)]
        runs = AttentionMetadata(
            torch.tensor(spans, dtype=torch.int32, device=self._place), self._tables.to(self._place)
        )
        qkv = torch.cat([self._qkv[i][start:end] for i, start, end in chunks]).to(self._place)
        for i, start, _ in chunks if self._sliding_window else ():  # these blocks have gone to others
            gone = max(start + 1 - self._sliding_window, 0) // self._block_size
            self._pool[self._tables[i * self._count :][:gone].long()] = 0xFF
        self._attention.rotate_and_store(qkv, LAYER, runs, self._cos_sin_cache, self._norm)
        return self._attention.attend(qkv, LAYER, runs, self._sliding_window, self._logits_soft_cap).float().cpu()


@pytest.fixture
def few_parts(monkeypatch):
    monkeypatch.setattr(attention, "_PROGRAMS", 12)
    monkeypatch.setattr(attention, "_LEAST_PARTS", 3)


@pytest.mark.parametrize(
    ("dtype", "shape"), [*zip(itertools.cycle(TOLERANCES), SHAPES, strict=False), ("float16", SHAPES[3])]
)
def test_ragged_batches_match_the_reference(few_parts, dtype, shape):
    got, wanted = (
        Sequences(kernels, dtype, shape, [70, 20, 2, 3])
        for kernels in (triton_kernels(dtype), select_kernels("reference", dtype, 1))
    )
    prompts, mixed = [(0, 0, 66), (1, 0, 18), (2, 0, 1)], [(0, 66, 69), (1, 18, 19), (3, 0, 3), (2, 1, 2)]
    for chunks in (prompts, mixed, [(1, 19, 20), (0, 69, 70)]):
        torch.testing.assert_close(got.step(*chunks), wanted.step(*chunks), atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize(
    ("kv_dtype", "options", "deterministic"),
    [
        ("float32", {"sliding_window": 21, "logits_soft_cap": 1.5, "normed": True}, False),
        ("float32", {"sliding_window": 5}, True),
        ("float8", {"sliding_window": 70}, False),
    ],
    ids=str,
)
def test_windows_caps_norms_and_fp8_match_the_reference(few_parts, kv_dtype, options, deterministic):
    got, wanted = (
        Sequences(kernels, kv_dtype, (1, 1, 24, 16), [100, 3], **options)
        for kernels in (triton_kernels("float32", deterministic), select_kernels("reference", "float32", 1))
    )
    for chunks in ([(0, 0, 90), (1, 0, 1)], [(0, 90, 99), (1, 1, 2)], [(1, 2, 3), (0, 99, 100)]):
        # On a GPU, the last bit of a rotated key can tip its rounding to 8 bits.
        tolerance = 3e-2 if kv_dtype == "float8" and DEVICE == "cuda" else 1e-4
        torch.testing.assert_close(got.step(*chunks), wanted.step(*chunks), atol=tolerance, rtol=0)


def test_fp8_is_rounded_as_torch_does():
    values = torch.cat([(torch.arange(128) - 64) / 1024, torch.randn(128) * 300])
    kernels, layout = triton_kernels("float32"), PageLayout("float8", 1, 1, 256, 16)
    pool, place = blank_pool(kernels, 1, layout.block_bytes), kernels.device.torch_device
    runs = AttentionMetadata(*(torch.tensor(words, dtype=torch.int32, device=place) for words in ([[0, 1, 0, 0]], [0])))
    paged = kernels.create_attention(layout, 1, pool, 1)
    cos_sin_cache = torch.from_numpy(compute_cos_sin_cache(None, 256, 1)).to(place)
    paged.rotate_and_store(qkv := values.repeat(1, 3).to(place), 0, runs, cos_sin_cache)
    wanted = values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(paged.attend(qkv, 0, runs)[0].cpu(), wanted)


@pytest.mark.parametrize(("kind", "dtype"), [*zip(QUANTIZED, itertools.cycle(TOLERANCES), strict=False)], ids=str)
def test_quantised_products_match_the_reference(kind, dtype):
    weight, kernels = random_weight(37, 101, *kind), triton_kernels(dtype)
    for x in (torch.randn(3, 101), torch.randn(20, 101)):
        got = kernels.create_linear(weight, None)(x.to(kernels.device.torch_device)).cpu()
        torch.testing.assert_close(got, x @ weight.dequantize().T, atol=TOLERANCES[dtype], rtol=0)


def test_each_row_gets_its_own_adapter():
    kernels, parts, weight = triton_kernels("float32"), (20, 3, 14), random_weight(37, 50)
    layer, plain = (
        own.create_linear(weight, None, lora=LoRAShape(3, 6, parts))
        for own in (kernels, select_kernels("reference", "float32", 1))
    )
    kernels.device.synchronize()
    for slot, rank in ((1, 6), (1, 2), (2, 6), (2, 0), (3, 6)):
        adapter = LoRAWeights(random_weight(3 * rank, 50), random_weight(37, rank)) if rank else None
        layer.set_lora(slot, adapter)
        plain.set_lora(slot, adapter)
    x, slots, place = torch.randn(70, 50), torch.randint(4, (70,), dtype=torch.int32), kernels.device.torch_device
    torch.testing.assert_close(
        layer(x.to(place), lora_indices=slots.to(place)).cpu(), plain(x, lora_indices=slots), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("routing", "kind"),
    [(MoERouting(2, range(2), 2, True), ()), (MoERouting(6, range(2, 5), 3, False), QUANTIZED[1])],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_experts_match_the_reference_and_a_nan_stays_in_its_row(routing, kind):
    weights = [(random_weight(32, 96, *kind), random_weight(96, 16, *kind)) for _ in routing.local_experts]
    x, logits, scales = torch.randn(18, 96), torch.randn(18, routing.num_experts), torch.rand(96)
    x[0], logits[0], results = torch.nan, torch.nan, []
    for kernels in (triton_kernels("float32"), select_kernels("reference", "float32", 1)):
        own, scores, norm = (each.to(kernels.device.torch_device, copy=True) for each in (x, logits, scales))
        results.append(
            kernels.create_moe(weights, routing)(own, scores, norm=RMSNormParams(norm, 1e-5), residual=own).cpu()[1:]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_short_runs_are_cut_into_lone_tokens():
    spans = np.array([(0, 2, 7, 0), (2, 40, 0, 1), (42, 1, 9, 4), (43, 3, 5, 5)], np.int32)
    cut = [[0, 1, 7, 0], [1, 1, 8, 0], [2, 40, 0, 1], [42, 1, 9, 4], [43, 1, 5, 5], [44, 1, 6, 5], [45, 1, 7, 5]]
    assert split_short_spans(spans, 32).tolist() == cut


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(32, 8, 128, 16), (9, 3, 64, 16), (8, 1, 256, 16), (12, 12, 80, 32)], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_long_contexts_match_the_reference(dtype, shape, deterministic):
    got, wanted = (
        Sequences(kernels, dtype, shape, [3001, 700, 2])
        for kernels in (triton_kernels(dtype, deterministic), select_kernels("reference", dtype, 1))
    )
    for chunks in ([(0, 0, 2999), (1, 0, 130)], [(0, 2999, 3000), (1, 130, 700), (2, 0, 2)], [(0, 3000, 3001)]):
        torch.testing.assert_close(got.step(*chunks), wanted.step(*chunks), atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("part", [KVShard(2, 3, 4, 4), KVShard(3, 1, 4, 4), KVShard(2, 2, 5, 2)], ids=str)
def test_pages_are_gathered_and_scattered_as_in_host_memory(part):
    kernels, shard, page_bytes = triton_kernels("float16"), KVShard(2, 3, 4, 4), 5 << 10
    host = torch.randint(256, (6, shard.num_pages * page_bytes), dtype=torch.uint8)
    data = host.to(kernels.device.torch_device, copy=True)
    kernels.device.synchronize()
    for pool in (
        StagedKVCacheBuffer(kernels.device, data, shard, page_bytes),
        HostKVCacheBuffer(host.flatten().numpy().data, shard, page_bytes),
    ):
        with pool.write_views([0, 3], part) as pieces:
            for piece, source in zip(pieces, pool.read_views([5, 1], part), strict=True):
                piece[:] = source
    assert torch.equal(data.cpu(), host)
    assert (host[0] == host[5]).float().mean() == pytest.approx(part.num_pages / shard.num_pages, abs=0.01)


def test_blocks_move_beyond_eight_gigabytes():
    kernels, far, payload = triton_kernels("float16"), 2**33 // 4096 + 1, memoryview(random.randbytes(4096))
    pool = StagedKVCacheBuffer(kernels.device, data := blank_pool(kernels, far + 1, 4096), KVShard(0, 1, 0, 1), 4096)
    pool.write([far], [payload])
    assert data[far].cpu().numpy().data == pool.read([far])[0] == payload


def test_pages_lie_beyond_two_billion_values(few_parts):
    shape, kernels = (1, 1, 64, 16), triton_kernels("float16")
    near, far = (Sequences(kernels, "float16", shape, [20], first) for first in (0, 2**31 // 4096 + 1))
    for chunk in ((0, 0, 19), (0, 19, 20)):
        assert torch.equal(far.step(chunk), near.step(chunk))


def test_deterministic_attention_has_the_same_bits_in_any_chunks():
    alone, beside = (Sequences(triton_kernels("float16", True), "float16", (3, 1, 32, 16), [80, 9]) for _ in range(2))
    pieces = [beside.step((0, 0, 7)), beside.step((1, 0, 9), (0, 7, 79))[9:], beside.step((0, 79, 80))]
    assert torch.equal(torch.cat(pieces), alone.step((0, 0, 80)))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("gated", "fused"), [(False, False), (True, True), (False, True)])
def test_products_match_the_reference(dtype, gated, fused, deterministic):
    backends = triton_kernels(dtype, deterministic), select_kernels("reference", "float32", 1)
    for outputs, inputs, rows in ((1, 1, 1), (7, 33, 0), (50, 130, 3), (33, 20, 66)):
        weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(getattr(torch, dtype))
        bias, results = torch.randn(len(weight)) if fused else None, []
        tensors = torch.randn(rows, inputs), torch.rand(inputs), torch.randn(rows, outputs)
        for kernels in backends:
            x, scales, residual = (each.to(kernels.device.torch_device, copy=True) for each in tensors)
            layer = kernels.create_linear(weight, bias, gated=gated)
            results.append((layer(x, norm=RMSNormParams(scales, 1e-5), residual=residual) if fused else layer(x)).cpu())
        torch.testing.assert_close(*results, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize("vocab", [1, 5, 9000])
def test_log_softmax_matches_the_reference(vocab):
    logits = torch.randn(3, vocab) * 8
    got = triton_kernels("float32").log_softmax(logits.to(DEVICE)).cpu()
    torch.testing.assert_close(got, logits.double().log_softmax(-1).float(), atol=1e-5, rtol=1e-6)


def test_draws_match_the_reference(monkeypatch):
    monkeypatch.setattr(sampling, "_TILE", 256)
    chance = random.Random(0)
    options = itertools.product((0, 0.3, 5), (0, 0.05), (0, 7, 5000), (1e-9, 0.8, 1))
    draws = [SamplingRow(*each, chance.getrandbits(64)) for each in chance.sample(list(options), 24)]
    logits = torch.randn(len(draws), 301) * 3
    logits[:, ::7], logits[::2, 1:40] = -torch.inf, 0
    reference = select_kernels("reference", "float32", 1)
    assert sample(triton_kernels("float32"), logits, draws) == sample(reference, logits, draws)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_no_finite_answer_draws_nothing(temperature):
    logits = torch.full((4, 37), -torch.inf)
    logits[1, 3], logits[1, 36], logits[2, 0], logits[3, 20] = 1, torch.nan, torch.inf, -1e30
    assert sample(triton_kernels("float32"), logits, [SamplingRow(temperature, 0, 0, 1, 9)] * 4) == [-1, -1, -1, 20]


def test_a_greedy_tie_goes_to_the_lowest_token():
    logits = torch.zeros(1, 9000)
    logits[0, [8200, 4100, 33, 34]] = 1
    assert sample(triton_kernels("float32"), logits, [SamplingRow(0, 0, 0, 1, 0)]) == [33]
