"""Random weights, as the kernels take them."""

import torch

from common_engine.kernels.quantization import QuantizedWeight

# A kind, its group, and whether the inputs are out of order.
QUANTIZED = [("int4", 32), ("int4", 48, True), ("int4", 10**6), ("int8", 128), ("int8", 10**6), ("float8", 16)]


def random_weight(outputs, inputs, kind=None, group=0, reordered=False):
    if kind is None:
        return torch.randn(outputs, inputs) / inputs**0.5
    groups = (torch.randperm(inputs) if reordered else torch.arange(inputs)) // group
    values, shape = torch.randint(256, (outputs, inputs), dtype=torch.uint8), (outputs, int(groups.max()) + 1)
    values = values & 15 if kind == "int4" else values.where((values & 127 < 127) | (kind == "int8"), 0)  # no NaN
    scales = (torch.rand(shape) / inputs**0.5 / (4 if kind == "int4" else 64)).bfloat16()
    zeros = torch.randint(16, shape, dtype=torch.uint8) if kind == "int4" else None
    return QuantizedWeight.of(kind, values, scales, zeros, groups)
