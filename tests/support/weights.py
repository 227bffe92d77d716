"""Random weights, as the kernels take them."""

import torch

from common_engine.config.quantization import FLOAT4_DTYPES, FOUR_BIT_DTYPES
from common_engine.kernels.interface import ExpertWeights, MoERouting, RMSNormParams
from common_engine.kernels.quantization import MergedWeight, QuantizedWeight, pack_nibbles
from common_engine.layers.activation import GeluAndMul, ReLUSquaredActivation, SiluAndMul, SwigluOAIAndMul
from common_engine.layers.expert_parallel import sort_pairs
from common_engine.layers.online_quantization import OnlineQuantizedWeight

# Each entry has the last arguments of `random_weight`: a dtype, a group size, and whether the inputs are out of order.
QUANTIZED = [("int4", 32), ("int4", 48, True), ("int4", 10**6), ("int8", 128), ("int8", 10**6), ("float8", 16)]
QUANTIZED += [("nvfp4", 16), ("mxfp4", 32), ("mxfp4", 24)]


def random_weight(output_size, input_size, dtype=None, group_size=0, reordered=False):
    if dtype is None:
        return torch.randn(output_size, input_size) / input_size**0.5
    group_indices = (torch.randperm(input_size) if reordered else torch.arange(input_size)) // group_size
    values = torch.randint(256, (output_size, input_size), dtype=torch.uint8)
    if dtype in FOUR_BIT_DTYPES:
        values = pack_nibbles(values & 15)
    elif dtype == "float8":
        values[values & 127 == 127] = 0  # These bytes would be NaNs.
    scale_shape = (output_size, int(group_indices.max()) + 1)
    if dtype in FLOAT4_DTYPES:
        # These bytes are scales from about 1/16 to 2.
        scales = torch.randint(*{"nvfp4": (24, 64), "mxfp4": (123, 129)}[dtype], scale_shape, dtype=torch.uint8)
        return QuantizedWeight.of(
            dtype, values, scales, None, group_indices, torch.rand(output_size) / 3 / input_size**0.5
        )
    scales = (torch.rand(scale_shape) / input_size**0.5 / (4 if dtype == "int4" else 64)).bfloat16().float()
    zeros = torch.randint(16, scale_shape, dtype=torch.uint8) if dtype == "int4" else None
    return QuantizedWeight.of(dtype, values, scales, zeros, group_indices)


def routings(device="cpu"):
    """Returns one routing of each kind, with the activation that goes with it in a published model."""
    bias, scales = torch.rand(2, 24, generator=torch.Generator().manual_seed(0)).to(device)
    sigmoid = MoERouting(24, range(6, 18), 5, True, "sigmoid")
    return {
        "one expert": (MoERouting(1, range(1), 1, True), SiluAndMul()),
        "some experts": (MoERouting(20, range(5, 15), 4, False), SwigluOAIAndMul(1.702, 0.5)),
        "scaled": (MoERouting(24, range(24), 2, True, expert_scales=scales), GeluAndMul()),
        "grouped": (sigmoid._replace(correction_bias=bias, num_groups=6, top_k_groups=2), ReLUSquaredActivation()),
        "weighted input": (sigmoid._replace(renormalize=False, weights_input=True), SiluAndMul()),
    }


def random_experts(routing, activation, hidden_size, intermediate_size, *kind):
    gate_up_size = (1 + activation.is_gated) * intermediate_size
    experts = []
    for _ in routing.local_experts:
        weights = random_weight(gate_up_size, hidden_size, *kind), random_weight(hidden_size, intermediate_size, *kind)
        biases = (torch.randn(gate_up_size), torch.randn(hidden_size)) if activation.function == "swiglu_oai" else ()
        experts.append(ExpertWeights(*weights, *biases))
    return experts


def run_in_stages(moe, routing, x, router_logits, norm, residual):
    """Does what calling `moe` does, as workers that exchange rows do it."""
    topk_weights, topk_ids = moe.route(router_logits, None)
    order, sorted_rows = sort_pairs(topk_ids)
    experts = topk_ids.flatten()[order]
    input_weights = topk_weights.flatten()[order] if routing.weights_input else None
    inner = moe.run_gate_up(moe.permute(x, norm, sorted_rows), experts, input_weights)
    return moe.combine(moe.run_down(inner, experts), sorted_rows, topk_weights, residual)


def assert_stages_match_the_fused_layer(kernels, name, num_tokens):
    device = kernels.device.torch_device
    routing, activation = routings(device)[name]
    routing = routing._replace(local_experts=range(routing.num_experts))
    moe = kernels.create_moe(random_experts(routing, activation, 48, 32), routing, activation)
    x = torch.randn(num_tokens, 48, device=device)
    logits = torch.randn(num_tokens, routing.num_experts, device=device)
    norm = RMSNormParams(torch.rand(48, device=device), 1e-5)
    fused = moe(x, logits, norm=norm, residual=x.clone())
    assert torch.equal(run_in_stages(moe, routing, x, logits, norm, x.clone()), fused)
    assert run_in_stages(moe, routing, x[:0], logits[:0], norm, None).shape == (0, 48)


def online_quantized(weight, method):
    return OnlineQuantizedWeight(MergedWeight((weight,)), method)


def inputs_on_an_int8_grid(num_rows, num_columns):
    """Returns activations that lose nothing when each 32 of them are rounded to int8, with a scale of their own."""
    levels = torch.randint(-127, 128, (num_rows, num_columns))
    levels[:, ::32] = 127
    scales = (torch.rand(num_rows, num_columns // 32 + 1) + 0.1) / 64
    return levels * scales.repeat_interleave(32, 1)[:, :num_columns]


def tolerance(variant, dtype):
    """Only the variants that use bfloat16 instructions round their activations to that type."""
    return 3e-2 if dtype == "bfloat16" and variant in ("amx", "avx512_bf16", "neon_bf16") else 1e-4
