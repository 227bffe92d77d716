"""Compares the GPU's linear layers and experts with the torch reference."""

import itertools

import pytest
import torch

from common_engine.distributed.cuda import open_device
from common_engine.kernels.interface import LoRAShape, LoRAWeights, RMSNormParams
from common_engine.kernels.selection import select_kernels
from common_engine.layers.activation import SiluAndMul
from tests.support.device import DEVICE
from tests.support.weights import QUANTIZED, random_experts, random_weight, routings

TOLERANCES = {"bfloat16": 6e-2, "float16": 6e-3, "float32": 1e-4}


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
def test_moe_matches_the_reference_and_a_nan_stays_in_its_row(name):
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
