"""Random weights, as the kernels take them."""

import torch

from common_engine.kernels.quantization import QuantizedWeight

# Each entry has the last arguments of `random_weight`: a dtype, a group size, and whether the inputs are out of order.
QUANTIZED = [("int4", 32), ("int4", 48, True), ("int4", 10**6), ("int8", 128), ("int8", 10**6), ("float8", 16)]


def random_weight(output_size, input_size, dtype=None, group_size=0, reordered=False):
    if dtype is None:
        return torch.randn(output_size, input_size) / input_size**0.5
    group_indices = (torch.randperm(input_size) if reordered else torch.arange(input_size)) // group_size
    values = torch.randint(256, (output_size, input_size), dtype=torch.uint8)
    if dtype == "int4":
        values &= 15
    elif dtype == "float8":
        values[values & 127 == 127] = 0  # These bytes would be NaNs.
    scale_shape = (output_size, int(group_indices.max()) + 1)
    scales = (torch.rand(scale_shape) / input_size**0.5 / (4 if dtype == "int4" else 64)).bfloat16()
    zeros = torch.randint(16, scale_shape, dtype=torch.uint8) if dtype == "int4" else None
    return QuantizedWeight.of(dtype, values, scales, zeros, group_indices)
