import pytest
import torch

from common_engine.kernels.selection import select_kernels
from tests.support.cache_kernels import (
    run_compressed_attention,
    run_latent_attention,
    run_recurrent,
    run_selective_scan,
)
from tests.support.weights import tolerance


@pytest.mark.parametrize(("num_heads", "top_k"), [(3, 0), (50, 0), (5, 7), (16, 270)])
@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float32", "float8"])
def test_latent_attention_matches_the_reference_and_is_bit_identical_for_any_chunks(
    variant, kv_dtype, num_heads, top_k
):
    def run(name, threads, boundaries):
        return run_latent_attention(select_kernels(name, "float32", threads), kv_dtype, num_heads, top_k, boundaries)

    whole = run(variant, 1, [0, 300])
    allowed_error = tolerance(variant, kv_dtype)
    torch.testing.assert_close(whole, run("reference", 1, [0, 300]), atol=allowed_error, rtol=0)
    assert torch.equal(run(variant, 3, [0, 1, 8, 255, 256, 257, 299, 300]), whole)


@pytest.mark.parametrize("head_dim", [16, 144])
@pytest.mark.parametrize("is_delta_rule", [False, True])
def test_a_recurrent_layer_matches_the_reference_and_is_bit_identical_for_any_chunks(variant, head_dim, is_delta_rule):
    def run(name, threads, boundaries):
        return run_recurrent(select_kernels(name, "float32", threads), head_dim, is_delta_rule, boundaries)

    whole = run(variant, 1, [0, 40])
    torch.testing.assert_close(whole, run("reference", 1, [0, 2, 40]), atol=1e-4, rtol=1e-4)
    assert torch.equal(run(variant, 3, [0, 1, 2, 5, 6, 39, 40]), whole)


def test_a_selective_scan_matches_the_reference_and_is_bit_identical_for_any_chunks(variant):
    def run(name, threads, boundaries):
        return run_selective_scan(select_kernels(name, "float32", threads), boundaries)

    whole = run(variant, 1, [0, 40])
    torch.testing.assert_close(whole, run("reference", 1, [0, 2, 40]), atol=1e-4, rtol=1e-5)
    assert torch.equal(run(variant, 3, [0, 1, 2, 5, 6, 39, 40]), whole)


@pytest.mark.parametrize(("num_heads", "top_k"), [(3, 0), (50, 7)])
@pytest.mark.parametrize("kv_dtype", ["bfloat16", "float32", "float8"])
def test_compressed_attention_matches_the_reference_and_is_bit_identical_for_any_chunks(
    variant, kv_dtype, num_heads, top_k
):
    def run(name, threads, boundaries):
        kernels = select_kernels(name, "float32", threads)
        return run_compressed_attention(kernels, kv_dtype, num_heads, top_k, boundaries)

    whole = run(variant, 1, [0, 530])
    allowed_error = tolerance(variant, kv_dtype)
    torch.testing.assert_close(whole, run("reference", 1, [0, 1, 530]), atol=allowed_error, rtol=0)
    assert torch.equal(run(variant, 3, [0, 1, 8, 11, 511, 512, 513, 515, 530]), whole)
