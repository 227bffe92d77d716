"""Compares the GPU's linear layers and experts with the torch reference."""

import itertools

import pytest
import torch

from common_engine.distributed.cuda import open_device
from common_engine.kernels.interface import LoRAShape, LoRAWeights, MoERouting, RMSNormParams
from common_engine.kernels.selection import select_kernels
from common_engine.kernels.triton import moe_routing
from common_engine.kernels.triton.backend import TritonKernels
from common_engine.kernels.triton.tile_table import TileTable
from common_engine.layers.activation import SiluAndMul
from tests.support.device import DEVICE, ON_GPU, needs_gpu
from tests.support.matmuls import ONE_GROUP, assert_near, run_linear, run_moe
from tests.support.weights import (
    QUANTIZED,
    assert_stages_match_the_fused_layer,
    random_experts,
    random_weight,
    routings,
)

TOLERANCES = {"bfloat16": 6e-2, "float16": 6e-3, "float32": 1e-4}
REFERENCE = select_kernels("reference", "float32", 1)
# These are the formats of published checkpoints, and the shapes of Llama-3.1-8B's four matmuls.
PUBLISHED_KINDS = [(), ("float8", ONE_GROUP), ("float8", 128), ("int8", 128), ("int4", 128), ("int4", 128, True)]
PUBLISHED_KINDS += [("nvfp4", 16), ("mxfp4", 32)]
LLAMA_SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]


class FixedTiles(TileTable):
    def __init__(self, **tiles):
        self.tiles = tiles

    def choose(self, kernel, shape, default):
        return default | {name: value for name, value in self.tiles.items() if name in default}


def triton_kernels(dtype, deterministic=False):
    return select_kernels("triton", dtype, 1, device=open_device(DEVICE), deterministic=deterministic)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("gated", "fused"), [(False, False), (True, True), (False, True)])
def test_linear_matches_the_reference(dtype, gated, fused, deterministic):
    backends = triton_kernels(dtype, deterministic), select_kernels("reference", "float32", 1)
    for output_size, input_size, rows in ((1, 1, 1), (7, 33, 0), (50, 130, 3), (33, 20, 66)):
        num_weight_rows = 2 * output_size if gated else output_size
        weight = (torch.randn(num_weight_rows, input_size) / input_size**0.5).to(getattr(torch, dtype))
        bias = torch.randn(len(weight)) if fused else None
        results = []
        tensors = torch.randn(rows, input_size), torch.rand(input_size), torch.randn(rows, output_size)
        for kernels in backends:
            x, scales, residual = (tensor.to(kernels.device.torch_device, copy=True) for tensor in tensors)
            layer = kernels.create_linear(weight, bias, activation=SiluAndMul() if gated else None)
            results.append((layer(x, norm=RMSNormParams(scales, 1e-5), residual=residual) if fused else layer(x)).cpu())
        torch.testing.assert_close(*results, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


@pytest.mark.parametrize(("kind", "dtype"), [*zip(QUANTIZED, itertools.cycle(TOLERANCES), strict=False)], ids=str)
def test_quantised_linear_matches_the_reference(kind, dtype):
    weight = random_weight(37, 101, *kind)
    kernels = triton_kernels(dtype)
    for x in (torch.randn(3, 101), torch.randn(20, 101)):
        actual = kernels.create_linear(weight, None)(x.to(kernels.device.torch_device)).cpu()
        torch.testing.assert_close(actual, x @ weight.dequantize().T, atol=TOLERANCES[dtype], rtol=0)


def test_lora_applies_each_rows_adapter():
    kernels = triton_kernels("float32")
    output_sizes = (20, 3, 14)
    weight = random_weight(37, 50)
    layer, reference_layer = (
        backend.create_linear(weight, None, lora=LoRAShape(3, 6, output_sizes))
        for backend in (kernels, select_kernels("reference", "float32", 1))
    )
    kernels.device.synchronize()
    for slot, rank in ((1, 6), (1, 2), (2, 6), (2, 0), (3, 6)):
        adapter = LoRAWeights(random_weight(3 * rank, 50), random_weight(37, rank)) if rank else None
        layer.set_lora(slot, adapter)
        reference_layer.set_lora(slot, adapter)
    x = torch.randn(70, 50)
    lora_indices = torch.randint(4, (70,), dtype=torch.int32)
    device = kernels.device.torch_device
    torch.testing.assert_close(
        layer(x.to(device), lora_indices=lora_indices.to(device)).cpu(),
        reference_layer(x, lora_indices=lora_indices),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("name", routings())
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_moe_matches_the_reference_and_a_nan_stays_in_its_row(monkeypatch, name):
    monkeypatch.setattr(moe_routing, "_SORT_TILE", 64)
    routing, activation = routings()[name]
    weights = random_experts(routing, activation, 96, 16, *(QUANTIZED[1] if name == "some experts" else ()))
    x = torch.randn(18, 96)
    logits = torch.randn(18, routing.num_experts)
    scales = torch.rand(96)
    x[0] = torch.nan
    logits[0] = torch.nan
    results = []
    for kernels in (triton_kernels("float32"), select_kernels("reference", "float32", 1)):
        hidden, router_logits, norm = (
            tensor.to(kernels.device.torch_device, copy=True) for tensor in (x, logits, scales)
        )
        results.append(
            kernels.create_moe(weights, routings(kernels.device.torch_device)[name][0], activation)(
                hidden, router_logits, norm=RMSNormParams(norm, 1e-5), residual=hidden
            ).cpu()[1:]
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@pytest.mark.parametrize("deterministic", [False, True])
def test_each_head_has_a_matrix_of_its_own(deterministic):
    weights = [random_weight(20, 70) for _ in range(3)]
    x = torch.randn(5, 300)
    actual = triton_kernels("float32", deterministic).create_batched_linear(weights)(x.to(DEVICE)[:, 16:226])
    assert_near(actual, REFERENCE.create_batched_linear(weights)(x[:, 16:226]), 1e-5)


@pytest.mark.parametrize(
    ("kind", "tiles"),
    [
        (("int4", 32), {"SPLIT_K": 3}),
        (("float8", ONE_GROUP), {"SPLIT_K": 8, "BLOCK_N": 32}),
        (("nvfp4", 16), {"SPLIT_K": 0, "BLOCK_M": 16, "BLOCK_K": 256}),
    ],
    ids=str,
)
def test_other_tiles_give_the_same_result(kind, tiles):
    kernels = TritonKernels("float16", open_device(DEVICE), deterministic=False, tile_table=FixedTiles(**tiles))
    weight = random_weight(70, 200, *kind)
    bias = torch.randn(70)
    layer = kernels.create_linear(weight, bias)
    # The second call finds the counters as the first has left them.
    for num_rows in (2, 140 if "BLOCK_M" in tiles else 3):
        expected = run_linear(REFERENCE.create_linear(weight, bias), weight, "cpu", num_rows, is_fused=True)
        assert_near(run_linear(layer, weight, DEVICE, num_rows, is_fused=True), expected, 3e-3)


def test_a_tile_that_spans_two_groups_does_not_compile():
    kernels = TritonKernels("float16", open_device(DEVICE), deterministic=False, tile_table=FixedTiles(BLOCK_K=64))
    layer = kernels.create_linear(random_weight(16, 128, "int8", 32), None)
    with pytest.raises(Exception, match="within one group"):
        layer(torch.zeros(1, 128, device=DEVICE))


def test_adapters_can_split_k():
    kernels = TritonKernels("float32", open_device(DEVICE), deterministic=False, tile_table=FixedTiles(SPLIT_K=2))
    weight = random_weight(20, 130)
    layers = [backend.create_linear(weight, None, lora=LoRAShape(2, 4, (20,))) for backend in (kernels, REFERENCE)]
    kernels.device.synchronize()
    for slot in (1, 2):
        adapter = LoRAWeights(random_weight(4, 130), random_weight(20, 4))
        for layer in layers:
            layer.set_lora(slot, adapter)
    x = torch.randn(4, 130)
    slots = torch.tensor([2, 0, 1, 2], dtype=torch.int32)
    assert_near(layers[0](x.to(DEVICE), lora_indices=slots.to(DEVICE)), layers[1](x, lora_indices=slots), 1e-5)


def published_tolerance(kind):
    """FP8 weights may be multiplied by inputs that are rounded to FP8 too. Experts do that twice, and err by 5%."""
    return 0.09 if "float8" in kind else 0.02


def qwen3_experts(kind):
    """These are Qwen3-30B-A3B's experts. Seven matrices are repeated, as random ones take long to make."""
    routing = MoERouting(128, range(128), 8, True)
    distinct = random_experts(routing._replace(local_experts=range(7)), SiluAndMul(), 2048, 768, *kind)
    return routing, [distinct[expert % 7] for expert in routing.local_experts]


@needs_gpu
@pytest.mark.parametrize("kind", PUBLISHED_KINDS, ids=str)
def test_llamas_matmuls_match_the_reference(kind):
    kernels = triton_kernels("bfloat16")
    row_counts = (1, 7, 48, 200, 600)
    for shape in LLAMA_SHAPES:
        weight = random_weight(*shape, *kind)
        layer = kernels.create_linear(weight, None)
        is_fused = shape[0] == 4096
        expected = run_linear(REFERENCE.create_linear(weight, None), weight, "cpu", max(row_counts), is_fused=is_fused)
        for num_rows in row_counts:
            actual = run_linear(layer, weight, DEVICE, num_rows, is_fused=is_fused)
            assert_near(actual, expected[:num_rows], published_tolerance(kind))


@needs_gpu
@pytest.mark.parametrize("kind", PUBLISHED_KINDS, ids=str)
def test_qwen3s_experts_match_the_reference(kind):
    routing, weights = qwen3_experts(kind)
    experts = triton_kernels("bfloat16").create_moe(weights, routing, SiluAndMul())
    token_counts = (1, 31, 600, 4200)
    expected = run_moe(REFERENCE.create_moe(weights, routing, SiluAndMul()), routing, 2048, "cpu", max(token_counts))
    for num_tokens in token_counts:
        actual = run_moe(experts, routing, 2048, DEVICE, num_tokens)
        assert_near(actual, expected[:num_tokens], published_tolerance(kind))


@pytest.mark.parametrize("kind", [(), ("float8", 128), ("int4", 128), ("mxfp4", 32)], ids=str)
def test_deterministic_matmuls_are_bit_identical_for_any_number_of_rows(kind):
    kernels = triton_kernels("bfloat16", deterministic=True)
    shapes, row_counts = (LLAMA_SHAPES[::3], (2048, 300, 65, 17, 1)) if ON_GPU else ([(130, 256)], (65, 1))
    for shape in shapes:
        weight = random_weight(*shape, *kind)
        layer = kernels.create_linear(weight, torch.randn(shape[0]))
        most, *others = (run_linear(layer, weight, DEVICE, num_rows, is_fused=True) for num_rows in row_counts)
        for result in others:
            assert torch.equal(result, most[: len(result)])


@needs_gpu
@pytest.mark.parametrize("kind", [(), ("float8", 128), ("int4", 128)], ids=str)
def test_deterministic_experts_are_bit_identical_for_any_number_of_tokens(kind):
    routing, weights = qwen3_experts(kind)
    experts = triton_kernels("bfloat16", deterministic=True).create_moe(weights, routing, SiluAndMul())
    most, *others = (run_moe(experts, routing, 2048, DEVICE, num_tokens) for num_tokens in (2047, 40, 1))
    for result in others:
        assert torch.equal(result, most[: len(result)])


@pytest.mark.parametrize("name", ["some experts", "weighted input"])
def test_the_stages_of_deterministic_experts_give_the_bits_of_the_fused_layer(name):
    kernels = triton_kernels("float16", deterministic=True)
    assert_stages_match_the_fused_layer(kernels, name, num_tokens=100 if ON_GPU else 2)
