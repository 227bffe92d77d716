"""Launches the matmul, expert and elementwise kernels on meta tensors, for `dataless_gpu.py` to compile."""

import torch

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


def matmul_kernel_names(capability):
    """Returns the kernels that `launch_matmuls` and Llama's linear layers launch. `capability` is like "90"."""
    return {"_dense_matmul", "_lora_matmul", "_grouped_matmul", "_normalize", "_activate", "_route", "_moe_sum"}


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_matmuls(dtype, device):
    kernels = TritonKernels(dtype, device, deterministic=False)
    launch_quantized(kernels)
    if device.capability == (9, 0):
        launch_deepseek(kernels)
        launch_elementwise(kernels)


def launch_quantized(kernels):
    """Launches the kernels for quantised weights, adapters and experts, which Llama alone does not use."""

    def weight(kind, outputs, inputs, order=None):
        values = blank(outputs, inputs // (2 if kind == "int4" else 1), dtype=torch.uint8)
        return QuantizedWeight(kind, values, blank(outputs, inputs // 128), 128, inputs, order)

    x = blank(100, 4096)
    kernels.create_linear(weight("int4", 28672, 4096), None)(x)
    kernels.create_linear(weight("int8", 4096, 4096), None)(x[:5])
    for kind, group_size in (("nvfp4", 16), ("mxfp4", 32)):
        values, scales = (blank(28672, 4096 // size, dtype=torch.uint8) for size in (2, group_size))
        float4 = QuantizedWeight(kind, values, scales, group_size, 4096, row_scales=blank(28672))
        kernels.create_linear(float4, None)(x)
    layer = kernels.create_linear(weight("float8", 6144, 4096), None, lora=LoRAShape(4, 16, (4096, 1024, 1024)))
    layer(x, lora_indices=blank(100, dtype=torch.int32))
    pair = weight("int4", 1536, 4096, blank(4096, dtype=torch.int32)), blank(4096, 768)
    kernels.create_moe([ExpertWeights(*pair)] * 8, MoERouting(128, range(8), 8, True), SiluAndMul())(
        x, blank(100, 128), norm=RMSNormParams(blank(4096), 1e-6), residual=x
    )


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
