import pytest
import torch

from common_engine.kernels.interface import AttentionMetadata, RMSNormParams
from common_engine.kernels.selection import select_kernels
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.layers.rotary_embedding import compute_cos_sin_cache

LAYER = 1
# heads, KV heads, head size, block size
SHAPES = [(9, 3, 64, 16), (4, 4, 24, 32), (14, 1, 6, 16), (2, 1, 256, 48)]


class Paged:
    """One sequence, on scattered blocks of a pool that is full of NaNs."""

    def __init__(self, name, dtype, shape, length, threads=2, sliding_window=0, logits_soft_cap=0, qk_norm=None):
        self.heads, kv_heads, size, block_size = shape
        self._sliding_window = sliding_window
        self._logits_soft_cap = logits_soft_cap
        self._qk_norm = qk_norm
        self._block_size = block_size
        layout, blocks = PageLayout(dtype, 2, kv_heads, size, block_size), -(-length // block_size)
        self.pool = torch.full((blocks + 3, layout.block_bytes), 0xFF, dtype=torch.uint8)
        self._table = torch.randperm(blocks + 3, generator=torch.Generator().manual_seed(1)).int()[:blocks]
        self._cos_sin_cache = torch.from_numpy(
            compute_cos_sin_cache({"rope_type": "default", "rope_theta": 1e4}, size, length)
        )
        self._attention = select_kernels(name, dtype.replace("float8", "float32"), threads).create_attention(
            layout, self.heads, self.pool, length
        )

    def run(self, qkv, start=0):
        qkv, runs = (
            qkv.clone(),
            AttentionMetadata(torch.tensor([[0, len(qkv), start, 0]], dtype=torch.int32), self._table),
        )
        if self._sliding_window:  # these blocks have gone to others
            self.pool[self._table[: max(start + 1 - self._sliding_window, 0) // self._block_size]] = 0xFF
        self._attention.rotate_and_store(qkv, LAYER, runs, self._cos_sin_cache, self._qk_norm)
        return self._attention.attend(qkv, LAYER, runs, self._sliding_window, self._logits_soft_cap)


def random_qkv(shape, length):
    heads, kv_heads, size, _ = shape
    return torch.randn(length, (heads + 2 * kv_heads) * size)


@pytest.mark.parametrize("shape", SHAPES)
def test_attention_matches_the_reference(variant, dtype, shape):
    qkv = random_qkv(shape, 531)
    got, wanted = (Paged(name, dtype, shape, 531).run(qkv) for name in (variant, "reference"))
    tolerance = 3e-2 if (variant, dtype) == ("avx512_bf16", "bfloat16") else 1e-4
    torch.testing.assert_close(got, wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_a_position_has_the_same_bits_at_any_chunk_size_on_any_threads(variant, dtype, shape):
    qkv = random_qkv(shape, 531)
    whole = Paged(variant, dtype, shape, 531, threads=1).run(qkv)
    for chunk, threads in ((1, 2), (7, 3), (255, 2)):
        paged = Paged(variant, dtype, shape, 531, threads)
        assert torch.equal(torch.cat([paged.run(qkv[i : i + chunk], i) for i in range(0, 531, chunk)]), whole)


@pytest.mark.parametrize(("window", "cap"), [(1, 0), (16, 0), (45, 1.5), (300, 0)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float8"])
def test_a_window_reads_nothing_behind_it_and_has_the_same_bits_at_any_chunk_size(variant, dtype, window, cap):
    qkv, shape = random_qkv(SHAPES[1], 600), (6, 3, 24, 16)
    whole, wanted = (
        Paged(name, dtype, shape, 600, sliding_window=window, logits_soft_cap=cap).run(qkv)
        for name in (variant, "reference")
    )
    tolerance = 3e-2 if (variant, dtype) == ("avx512_bf16", "bfloat16") else 1e-4
    torch.testing.assert_close(whole, wanted, atol=tolerance, rtol=0)
    for chunk in (1, 7, 255):
        paged = Paged(variant, dtype, shape, 600, sliding_window=window, logits_soft_cap=cap)
        assert torch.equal(torch.cat([paged.run(qkv[i : i + chunk], i) for i in range(0, 600, chunk)]), whole)


def test_queries_and_keys_each_have_their_own_norm(variant):
    qkv, norm = random_qkv(SHAPES[2], 20), RMSNormParams(torch.rand(2, 6) + 0.5, 0.1)
    got, wanted = (Paged(name, "float32", SHAPES[2], 20, qk_norm=norm).run(qkv) for name in (variant, "reference"))
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8"])
def test_native_and_reference_nodes_store_the_same_bytes(variant, dtype):
    qkv = random_qkv(SHAPES[1], 64)
    qkv[0] = (torch.arange(288) - 144) / 1024  # ties and subnormals in float8
    qkv[6] *= 500  # beyond its range
    qkv[5] *= 1e-6  # subnormal in float16
    native, reference = (Paged(name, dtype, SHAPES[1], 64) for name in (variant, "reference"))
    native.run(qkv)
    reference.run(qkv)
    assert torch.equal(native.pool, reference.pool)


def test_huge_scores_do_not_overflow(variant):
    qkv = random_qkv(SHAPES[0], 300) * 30
    got, wanted = (Paged(name, "float32", SHAPES[0], 300).run(qkv) for name in (variant, "reference"))
    torch.testing.assert_close(got, wanted, atol=0.1, rtol=0)
