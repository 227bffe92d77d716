"""Runs linear layers and experts on the same random inputs on any backend."""

import torch

from common_engine.kernels.interface import RMSNormParams

# As a group size, this gives each row of a weight a single scale.
ONE_GROUP = 10**6


def assert_near(actual, expected, tolerance):
    """Bounds each row's error relative to its norm."""
    assert actual.shape == expected.shape
    errors = (actual.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert (errors <= tolerance).all(), errors.max()


def _random_tensors(device, *shapes):
    """A tensor's first rows are the same however many it has."""
    tensors = [torch.empty(shape) for shape in shapes]
    for seed, tensor in enumerate(tensors):
        generator = torch.Generator().manual_seed(seed)
        for row in tensor:
            row.normal_(generator=generator)
    return [tensor.to(device) for tensor in tensors]


def run_linear(layer, weight, device, num_rows, *, is_fused=False):
    """With `is_fused`, it passes a norm and a residual."""
    output_size, input_size = weight.shape
    x, norm_weight, residual = _random_tensors(device, (num_rows, input_size), (1, input_size), (num_rows, output_size))
    return (layer(x, norm=RMSNormParams(norm_weight[0], 1e-5), residual=residual) if is_fused else layer(x)).cpu()


def run_moe(experts, routing, hidden_size, device, num_tokens):
    """It adds a first row of NaNs, as a graph's padding may hold, and returns the other rows."""
    x, norm_weight, logits, residual = _random_tensors(
        device,
        (num_tokens + 1, hidden_size),
        (1, hidden_size),
        (num_tokens + 1, routing.num_experts),
        (num_tokens + 1, hidden_size),
    )
    x[0] = torch.nan
    logits[0] = torch.nan
    # A large residual would hide errors in the rest.
    return experts(x, logits, norm=RMSNormParams(norm_weight[0], 1e-5), residual=residual / 100).cpu()[1:]
