"""Launches the matmul, expert and elementwise kernels on meta tensors, for `dataless_gpu.py` to compile."""

import pytest
import torch

from common_engine.config.quantization import FLOAT4_DTYPES, FOUR_BIT_DTYPES
from common_engine.kernels.interface import ExpertWeights, LoRAShape, MoERouting, RMSNormParams
from common_engine.kernels.quantization import QuantizedWeight
from common_engine.kernels.triton.backend import TritonKernels
from common_engine.layers.activation import (
    GeluAndMul,
    ReLUSquaredActivation,
    SigmoidAndMul,
    SiluAndMul,
    SiluAndMulWithClamp,
    SoftCap,
    SwigluOAIAndMul,
)
from tests.support import stand_in_matmuls


def matmul_kernel_names(capability):
    """Returns the kernels that `launch_matmuls` and Llama's linear layers launch. `capability` is like "90"."""
    names = {"_dense_matmul", "_grouped_matmul", "_dequantize", "_normalize", "_activate"}
    names |= {"_route", "_sort_by_expert", "_moe_permute", "_moe_activate", "_moe_sum"}
    return names if capability == "80" else names | {"_quantize_float8"}


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def quantized(kind, output_size, input_size, group_size, perm=None):
    values = blank(output_size, input_size // (2 if kind in FOUR_BIT_DTYPES else 1), dtype=torch.uint8)
    is_float4 = kind in FLOAT4_DTYPES
    scales = blank(output_size, input_size // group_size, dtype=torch.uint8 if is_float4 else torch.float32)
    return QuantizedWeight(
        kind, values, scales, group_size, input_size, perm, blank(output_size) if is_float4 else None
    )


def launch_matmuls(dtype, device):
    """Each launch that needs another variant of a kernel costs seconds, so each stands for a whole path."""
    kernels = TritonKernels(dtype, device, deterministic=False)
    # The largest tiles are those of a deterministic prefill.
    o_proj = TritonKernels(dtype, device, deterministic=True).create_linear(blank(4096, 4096), None)
    o_proj(blank(2048, 4096), residual=blank(2048, 4096))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.version, "cuda", "13.0")
        # torch's own meta function for this takes only fake tensors.
        patch.setattr(torch, "_weight_int4pack_mm", stand_in_matmuls._weight_int4pack_mm)
        launch_quantized(kernels)
        launch_experts(kernels)
        if device.capability == (9, 0):
            launch_deepseek(kernels)
            launch_elementwise(kernels)


def launch_quantized(kernels):
    """These are the shapes of Llama-3.1-8B, with quantised weights and adapters."""
    x = blank(2048, 4096)
    norm = RMSNormParams(blank(4096), 1e-6)
    int4 = kernels.create_linear(quantized("int4", 28672, 4096, 128), None)
    for num_rows in (5, 200, 2048):
        int4(x[:num_rows])
    kernels.create_linear(quantized("nvfp4", 4096, 4096, 16), blank(4096))(x[:5], residual=blank(5, 4096))
    kernels.create_linear(quantized("float8", 4096, 14336, 14336), None)(blank(5, 14336))
    layer = kernels.create_linear(quantized("float8", 6144, 4096, 128), None, lora=LoRAShape(4, 16, (4096, 1024, 1024)))
    layer(x[:5], norm=norm, lora_indices=blank(5, dtype=torch.int32))


def launch_experts(kernels):
    """These are the shapes of Qwen3-30B-A3B, with a different format in each projection."""
    x = blank(2048, 2048)
    routing = MoERouting(128, range(16), 8, True)
    for num_tokens, gate_up, down in (
        (5, quantized("int4", 1536, 2048, 128, blank(2048, dtype=torch.int32)), blank(2048, 768)),
        (2048, quantized("mxfp4", 1536, 2048, 32), quantized("float8", 2048, 768, 768)),
    ):
        experts = kernels.create_moe(
            [ExpertWeights(gate_up, down, blank(1536), blank(2048))] * 16, routing, SiluAndMul()
        )
        experts(x[:num_tokens], blank(num_tokens, 128), norm=RMSNormParams(blank(2048), 1e-6), residual=x[:num_tokens])


def launch_deepseek(kernels):
    """These are the shapes of DeepSeek-V3.2, and then of DeepSeek-V4-Flash."""
    kernels.create_batched_linear([blank(512, 128)] * 128)(blank(100, 128 * 192)[:, : 128 * 128])
    routing = MoERouting(256, range(8), 8, True, "sigmoid", blank(256), num_groups=8, top_k_groups=4)
    experts = kernels.create_moe([ExpertWeights(blank(4096, 7168), blank(7168, 2048))] * 8, routing, SiluAndMul())
    experts(blank(100, 7168), blank(100, 256), norm=None, residual=None)
    x = blank(100, 4096)
    expert = ExpertWeights(blank(4096, 4096), blank(4096, 2048))
    for choice in ({"correction_bias": blank(256)}, {"expert_table": blank(129280, 6, dtype=torch.int32)}):
        routing = MoERouting(256, range(8), 6, True, "sqrtsoftplus", **choice)
        experts = kernels.create_moe([expert] * 8, routing, SiluAndMulWithClamp(10))
        experts(x, blank(100, 256), norm=None, residual=None, input_ids=blank(100, dtype=torch.int32))


def launch_elementwise(kernels):
    x = blank(100, 4096)
    for activation in (GeluAndMul(), SigmoidAndMul(), SwigluOAIAndMul(1.702, 7), ReLUSquaredActivation(), SoftCap(30)):
        kernels.activate(x, activation, up=x if activation.is_gated else None, residual=x)
    kernels.normalize(x, RMSNormParams(blank(4096), 1e-6), group_size=128, bias=blank(4096), out=x, add_to_out=True)
