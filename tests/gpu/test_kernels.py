"""Compares the Triton kernels with the torch reference."""

import itertools
import random

import numpy as np
import pytest
import torch

from common_engine.distributed.cuda import open_device
from common_engine.kernels.interface import AttentionMetadata, RMSNormParams
from common_engine.kernels.memory import host_bytes
from common_engine.kernels.sampling_row import SamplingRow
from common_engine.kernels.selection import select_kernels
from common_engine.kernels.triton import attention, sampling
from common_engine.kernels.triton.staged_buffer import StagedKVCacheBuffer
from common_engine.kv_cache.memory import HostKVCacheBuffer
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.kv_cache.shard import KVShard
from common_engine.layers.rotary_embedding import compute_cos_sin_cache
from common_engine.support.math import cdiv
from common_engine.worker.input_batch import split_short_spans
from tests.support.device import DEVICE, needs_gpu

TOLERANCES = {"bfloat16": 6e-2, "float16": 6e-3, "float32": 1e-4}
LAYER = 1
# A shape is (num_heads, num_kv_heads, head_dim, block_size).
SHAPES = [(6, 2, 64, 16), (2, 2, 24, 32), (20, 1, 6, 16), (2, 1, 256, 48)]


def triton_kernels(dtype, deterministic=False):
    return select_kernels("triton", dtype, 1, device=open_device(DEVICE), deterministic=deterministic)


def sample(kernels, logits, sampling_rows):
    return kernels.sample(logits.to(kernels.device.torch_device, copy=True), sampling_rows).tolist()


def empty_kv_cache(kernels, num_blocks, block_bytes):
    """On the CPU only the pages that are touched take memory, so the KV cache can be huge."""
    if kernels.device.torch_device.type == "cpu":
        return host_bytes(num_blocks * block_bytes).view(num_blocks, -1)
    return torch.empty(num_blocks, block_bytes, dtype=torch.uint8, device=kernels.device.torch_device)


class PagedSequences:
    """Several sequences, on scattered blocks of a KV cache that starts out full of NaNs."""

    def __init__(
        self, kernels, dtype, shape, lengths, first_block=0, sliding_window=0, logits_soft_cap=0, qk_norm=False
    ):
        num_heads, num_kv_heads, head_dim, block_size = shape
        layout = PageLayout(dtype, 2, num_kv_heads, head_dim, block_size)
        generator = torch.Generator().manual_seed(1)
        self._device = kernels.device.torch_device
        self._block_size = block_size
        self._blocks_per_seq = cdiv(max(lengths), block_size)
        num_blocks = self._blocks_per_seq * len(lengths)
        self._kv_cache = empty_kv_cache(kernels, first_block + num_blocks, layout.block_bytes)
        self._kv_cache[first_block:] = 0xFF
        self._block_tables = first_block + torch.randperm(num_blocks, generator=generator).int()
        self._attention = kernels.create_attention(layout, num_heads, self._kv_cache, max(lengths))
        rope = {"rope_type": "default", "rope_theta": 1e4}
        self._cos_sin_cache = torch.from_numpy(compute_cos_sin_cache(rope, head_dim, max(lengths))).to(self._device)
        self._sliding_window = sliding_window
        self._logits_soft_cap = logits_soft_cap
        self._qk_norm = None
        if qk_norm:
            self._qk_norm = RMSNormParams(torch.rand(2, head_dim, generator=generator).to(self._device) + 0.5, 0.1)
        qkv_width = (num_heads + 2 * num_kv_heads) * head_dim
        self._qkv = [torch.randn(length, qkv_width, generator=generator) for length in lengths]

    def step(self, *chunks):
        """Each chunk is a sequence's index, and the start and the end of the positions to compute."""
        spans = []
        first_row = 0
        for seq, start, end in chunks:
            table_offset = seq * self._blocks_per_seq
            spans.append((first_row, end - start, start, table_offset))
            first_row += end - start
            if self._sliding_window:
                # Blocks behind the window are freed in a real engine, so they are overwritten with NaNs.
                num_freed = max(start + 1 - self._sliding_window, 0) // self._block_size
                self._kv_cache[self._block_tables[table_offset : table_offset + num_freed].long()] = 0xFF
        metadata = AttentionMetadata(
            torch.tensor(spans, dtype=torch.int32, device=self._device), self._block_tables.to(self._device)
        )
        qkv = torch.cat([self._qkv[seq][start:end] for seq, start, end in chunks]).to(self._device)
        self._attention.rotate_and_store(qkv, LAYER, metadata, self._cos_sin_cache, self._qk_norm)
        return self._attention.attend(qkv, LAYER, metadata, self._sliding_window, self._logits_soft_cap).float().cpu()


@pytest.fixture
def few_kv_splits(monkeypatch):
    monkeypatch.setattr(attention, "_TARGET_NUM_PROGRAMS", 12)
    monkeypatch.setattr(attention, "_MIN_SPLITS", 3)


@pytest.mark.parametrize(
    ("dtype", "shape"), [*zip(itertools.cycle(TOLERANCES), SHAPES, strict=False), ("float16", SHAPES[3])]
)
def test_ragged_batches_match_the_reference(few_kv_splits, dtype, shape):
    actual, expected = (
        PagedSequences(kernels, dtype, shape, [70, 20, 2, 3])
        for kernels in (triton_kernels(dtype), select_kernels("reference", dtype, 1))
    )
    prompts = [(0, 0, 66), (1, 0, 18), (2, 0, 1)]
    mixed = [(0, 66, 69), (1, 18, 19), (3, 0, 3), (2, 1, 2)]
    for chunks in (prompts, mixed, [(1, 19, 20), (0, 69, 70)]):
        torch.testing.assert_close(actual.step(*chunks), expected.step(*chunks), atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize(
    ("kv_dtype", "options", "deterministic"),
    [
        ("float32", {"sliding_window": 21, "logits_soft_cap": 1.5, "qk_norm": True}, False),
        ("float32", {"sliding_window": 5}, True),
        ("float8", {"sliding_window": 70}, False),
    ],
    ids=str,
)
def test_sliding_window_soft_cap_qk_norm_and_fp8_match_the_reference(few_kv_splits, kv_dtype, options, deterministic):
    actual, expected = (
        PagedSequences(kernels, kv_dtype, (1, 1, 24, 16), [100, 3], **options)
        for kernels in (triton_kernels("float32", deterministic), select_kernels("reference", "float32", 1))
    )
    for chunks in ([(0, 0, 90), (1, 0, 1)], [(0, 90, 99), (1, 1, 2)], [(1, 2, 3), (0, 99, 100)]):
        # On a GPU, a rounding error in a rotated key can change which FP8 value it becomes.
        tolerance = 3e-2 if kv_dtype == "float8" and DEVICE == "cuda" else 1e-4
        torch.testing.assert_close(actual.step(*chunks), expected.step(*chunks), atol=tolerance, rtol=0)


def test_fp8_is_rounded_as_torch_does():
    values = torch.cat([(torch.arange(128) - 64) / 1024, torch.randn(128) * 300])
    kernels = triton_kernels("float32")
    layout = PageLayout("float8", 1, 1, 256, 16)
    kv_cache = empty_kv_cache(kernels, 1, layout.block_bytes)
    device = kernels.device.torch_device
    spans = torch.tensor([[0, 1, 0, 0]], dtype=torch.int32, device=device)
    metadata = AttentionMetadata(spans, block_tables=spans.new_zeros(1))
    paged_attention = kernels.create_attention(layout, 1, kv_cache, 1)
    cos_sin_cache = torch.from_numpy(compute_cos_sin_cache(None, 256, 1)).to(device)
    qkv = values.repeat(1, 3).to(device)
    paged_attention.rotate_and_store(qkv, 0, metadata, cos_sin_cache)
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(paged_attention.attend(qkv, 0, metadata)[0].cpu(), expected)


def test_short_spans_are_split_into_one_token_spans():
    spans = np.array([(0, 2, 7, 0), (2, 40, 0, 1), (42, 1, 9, 4), (43, 3, 5, 5)], np.int32)
    expected = [[0, 1, 7, 0], [1, 1, 8, 0], [2, 40, 0, 1], [42, 1, 9, 4], [43, 1, 5, 5], [44, 1, 6, 5], [45, 1, 7, 5]]
    assert split_short_spans(spans, 32).tolist() == expected


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(32, 8, 128, 16), (9, 3, 64, 16), (8, 1, 256, 16), (12, 12, 80, 32)], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_long_contexts_match_the_reference(dtype, shape, deterministic):
    actual, expected = (
        PagedSequences(kernels, dtype, shape, [3001, 700, 2])
        for kernels in (triton_kernels(dtype, deterministic), select_kernels("reference", dtype, 1))
    )
    for chunks in ([(0, 0, 2999), (1, 0, 130)], [(0, 2999, 3000), (1, 130, 700), (2, 0, 2)], [(0, 3000, 3001)]):
        torch.testing.assert_close(actual.step(*chunks), expected.step(*chunks), atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("part", [KVShard(2, 3, 4, 4), KVShard(3, 1, 4, 4), KVShard(2, 2, 5, 2)], ids=str)
def test_pages_are_gathered_and_scattered_as_in_host_memory(part):
    kernels = triton_kernels("float16")
    shard = KVShard(2, 3, 4, 4)
    page_bytes = 5 << 10
    host = torch.randint(256, (6, shard.num_pages * page_bytes), dtype=torch.uint8)
    data = host.to(kernels.device.torch_device, copy=True)
    kernels.device.synchronize()
    for buffer in (
        StagedKVCacheBuffer(kernels.device, data, shard, page_bytes),
        HostKVCacheBuffer(host.flatten().numpy().data, shard, page_bytes),
    ):
        with buffer.write_views([0, 3], part) as pieces:
            for piece, source in zip(pieces, buffer.read_views([5, 1], part), strict=True):
                piece[:] = source
    assert torch.equal(data.cpu(), host)
    assert (host[0] == host[5]).float().mean() == pytest.approx(part.num_pages / shard.num_pages, abs=0.01)


def test_blocks_move_beyond_eight_gigabytes():
    kernels = triton_kernels("float16")
    far = 2**33 // 4096 + 1
    payload = memoryview(random.randbytes(4096))
    data = empty_kv_cache(kernels, far + 1, 4096)
    buffer = StagedKVCacheBuffer(kernels.device, data, KVShard(0, 1, 0, 1), 4096)
    buffer.write([far], [payload])
    assert data[far].cpu().numpy().data == buffer.read([far])[0] == payload


def test_attention_addresses_a_kv_cache_beyond_two_billion_elements(few_kv_splits):
    shape = (1, 1, 64, 16)
    kernels = triton_kernels("float16")
    near, far = (PagedSequences(kernels, "float16", shape, [20], first) for first in (0, 2**31 // 4096 + 1))
    for chunk in ((0, 0, 19), (0, 19, 20)):
        assert torch.equal(far.step(chunk), near.step(chunk))


def test_deterministic_attention_is_bit_identical_for_any_chunking():
    alone, batched = (
        PagedSequences(triton_kernels("float16", True), "float16", (3, 1, 32, 16), [80, 9]) for _ in range(2)
    )
    pieces = [batched.step((0, 0, 7)), batched.step((1, 0, 9), (0, 7, 79))[9:], batched.step((0, 79, 80))]
    assert torch.equal(torch.cat(pieces), alone.step((0, 0, 80)))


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
