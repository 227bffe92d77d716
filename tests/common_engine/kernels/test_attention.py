import itertools

import pytest
import torch

from common_engine.kernels.interface import AttentionMetadata, AttentionOptions, MRoPEParams, RMSNormParams, RopeParams
from common_engine.kernels.selection import select_kernels
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.layers.rotary_embedding import compute_cos_sin_cache
from common_engine.support.math import cdiv
from tests.support.weights import tolerance

LAYER = 1
# A shape is (num_heads, num_kv_heads, head_dim, block_size).
SHAPES = [(9, 3, 64, 16), (4, 4, 24, 32), (14, 1, 6, 16), (2, 1, 256, 48)]


class PagedSequence:
    """One sequence, on scattered blocks of a KV cache that starts out full of NaNs."""

    def __init__(self, name, dtype, shape, length, threads=2, sliding_window=0, logits_soft_cap=0, qk_norm=None):
        num_heads, num_kv_heads, head_dim, block_size = shape
        self._sliding_window = sliding_window
        self._logits_soft_cap = logits_soft_cap
        self._qk_norm = qk_norm
        self._block_size = block_size
        layout = PageLayout(dtype, 2, num_kv_heads, head_dim, block_size)
        num_blocks = cdiv(length, block_size)
        self.kv_cache = torch.full((num_blocks + 3, layout.block_bytes), 0xFF, dtype=torch.uint8)
        block_ids = torch.randperm(num_blocks + 3, generator=torch.Generator().manual_seed(1))
        self._block_table = block_ids.int()[:num_blocks]
        rope = {"rope_type": "default", "rope_theta": 1e4}
        self._cos_sin_cache = torch.from_numpy(compute_cos_sin_cache(rope, head_dim, length))
        kernels = select_kernels(name, dtype.replace("float8", "float32"), threads)
        self._attention = kernels.create_attention(layout, num_heads, self.kv_cache, length)

    def run(self, qkv, start=0, mrope=None, **more_options):
        qkv = qkv.clone()
        spans = torch.tensor([[0, len(qkv), start, 0]], dtype=torch.int32)
        metadata = AttentionMetadata(spans, self._block_table, len(qkv))
        if self._sliding_window:
            # Blocks behind the window are freed in a real engine, so they are overwritten with NaNs.
            num_freed = max(start + 1 - self._sliding_window, 0) // self._block_size
            self.kv_cache[self._block_table[:num_freed]] = 0xFF
        rope = RopeParams(self._cos_sin_cache, self._qk_norm, mrope=mrope)
        options = AttentionOptions(self._sliding_window, logits_soft_cap=self._logits_soft_cap, **more_options)
        return self._attention.store_and_attend(qkv, LAYER, metadata, rope, options)


def random_qkv(shape, length):
    num_heads, num_kv_heads, head_dim, _ = shape
    return torch.randn(length, (num_heads + 2 * num_kv_heads) * head_dim)


@pytest.mark.parametrize("shape", SHAPES)
def test_attention_matches_the_reference(variant, dtype, shape):
    qkv = random_qkv(shape, 531)
    actual, expected = (PagedSequence(name, dtype, shape, 531).run(qkv) for name in (variant, "reference"))
    allowed_error = tolerance(variant, dtype)
    torch.testing.assert_close(actual, expected, atol=allowed_error, rtol=0)


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_attention_is_bit_identical_for_any_chunk_size_and_thread_count(variant, dtype, shape):
    qkv = random_qkv(shape, 531)
    whole = PagedSequence(variant, dtype, shape, 531, threads=1).run(qkv)
    for chunk_size, threads in ((1, 2), (7, 3), (255, 2)):
        sequence = PagedSequence(variant, dtype, shape, 531, threads)
        assert torch.equal(
            torch.cat([sequence.run(qkv[i : i + chunk_size], i) for i in range(0, 531, chunk_size)]), whole
        )


@pytest.mark.parametrize(("window", "soft_cap"), [(1, 0), (16, 0), (45, 1.5), (300, 0)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float8"])
def test_a_sliding_window_reads_no_freed_block_and_is_bit_identical_for_any_chunk_size(
    variant, dtype, window, soft_cap
):
    qkv = random_qkv(SHAPES[1], 600)
    shape = (6, 3, 24, 16)
    whole, expected = (
        PagedSequence(name, dtype, shape, 600, sliding_window=window, logits_soft_cap=soft_cap).run(qkv)
        for name in (variant, "reference")
    )
    allowed_error = tolerance(variant, dtype)
    torch.testing.assert_close(whole, expected, atol=allowed_error, rtol=0)
    for chunk_size in (1, 7, 255):
        sequence = PagedSequence(variant, dtype, shape, 600, sliding_window=window, logits_soft_cap=soft_cap)
        assert torch.equal(
            torch.cat([sequence.run(qkv[i : i + chunk_size], i) for i in range(0, 600, chunk_size)]), whole
        )


@pytest.mark.parametrize("window", [0, 700])
def test_threads_that_share_out_a_long_context_give_the_same_bits(variant, window):
    shape = (8, 1, 16, 16)
    qkv = random_qkv(shape, 1100)
    alone, together = (PagedSequence(variant, "bfloat16", shape, 1100, threads, window) for threads in (1, 16))
    for first, end in ((0, 1020), (1020, 1021), (1021, 1030), (1030, 1100)):
        assert torch.equal(together.run(qkv[first:end], first), alone.run(qkv[first:end], first))


@pytest.mark.parametrize(("window", "has_bias"), [(0, False), (0, True), (45, False)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_bidirectional_ranges_match_the_reference_for_any_cut_between_them(variant, dtype, window, has_bias):
    shape = (6, 3, 24, 16)
    qkv = random_qkv(shape, 600)
    context_lens = torch.arange(1, 601, dtype=torch.int32)
    context_lens[3:20] = 20
    context_lens[50:590] = 590
    bias = torch.randn(6, 2 * 30 + 1) if has_bias else None

    def run(name, cuts, threads):
        sequence = PagedSequence(name, dtype, shape, 600, threads, window)
        outputs = [
            sequence.run(qkv[start:end], start, context_lens=context_lens[start:end], relative_bias=bias)
            for start, end in itertools.pairwise(cuts)
        ]
        return torch.cat(outputs)

    whole = run(variant, [0, 600], threads=1)
    torch.testing.assert_close(whole, run("reference", [0, 600], threads=1), atol=tolerance(variant, dtype), rtol=0)
    assert torch.equal(run(variant, [0, 1, 3, 20, 49, 591, 592, 600], threads=3), whole)


def test_multi_axis_rope_matches_the_reference(variant):
    qkv = random_qkv(SHAPES[1], 40)
    mrope = MRoPEParams(torch.randint(40, (40, 3), dtype=torch.int32), torch.arange(12, dtype=torch.int32) % 3)
    actual, expected = (
        PagedSequence(name, "float32", SHAPES[1], 40).run(qkv, mrope=mrope) for name in (variant, "reference")
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_queries_and_keys_each_have_their_own_norm(variant):
    qkv = random_qkv(SHAPES[2], 20)
    norm = RMSNormParams(torch.rand(2, 6) + 0.5, 0.1)
    actual, expected = (
        PagedSequence(name, "float32", SHAPES[2], 20, qk_norm=norm).run(qkv) for name in (variant, "reference")
    )
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8"])
def test_native_and_reference_nodes_store_the_same_bytes(variant, dtype):
    qkv = random_qkv(SHAPES[1], 64)
    qkv[0] = (torch.arange(288) - 144) / 1024  # These are ties and subnormals in float8.
    qkv[6] *= 500  # These are beyond the range of float8.
    qkv[5] *= 1e-6  # These are subnormal in float16.
    native, reference = (PagedSequence(name, dtype, SHAPES[1], 64) for name in (variant, "reference"))
    native.run(qkv)
    reference.run(qkv)
    assert torch.equal(native.kv_cache, reference.kv_cache)


def test_huge_scores_do_not_overflow(variant):
    qkv = random_qkv(SHAPES[0], 300) * 30
    actual, expected = (PagedSequence(name, "float32", SHAPES[0], 300).run(qkv) for name in (variant, "reference"))
    torch.testing.assert_close(actual, expected, atol=0.1, rtol=0)
