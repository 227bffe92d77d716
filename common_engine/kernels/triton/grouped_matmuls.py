"""The kernels that can multiply rows that are sorted by expert, each by its expert's matrix.

The library calls were checked against torch's aten/src/ATen/native/cuda/GroupedBlas.cpp at 01023df7, GroupMMCommon.cuh
at 187e65ad, and GroupedMMUtils.h of 2.13.0. They allow experts with no rows, and leave unused rows alone.
"""

from abc import abstractmethod

import torch

from common_engine.kernels.triton.dense_matmuls import (
    MAX_FUSED_DEQUANT_ROWS,
    MatmulKernel,
    RowwiseFloat8Matmul,
    is_scaled_mm_operand,
)
from common_engine.kernels.triton.dequantize import dequantize
from common_engine.kernels.triton.launch_context import LaunchContext
from common_engine.kernels.triton.matmul_kernels import ExpertRows, grouped_matmul
from common_engine.kernels.triton.quantize import quantize_float8
from common_engine.kernels.triton.weights import StackedWeights
from common_engine.support.math import next_power_of_2

# torch prepares the groups in one thread block, with a thread for each.
_MAX_GROUPS = 1023


class GroupedMatmul(MatmulKernel):
    @abstractmethod
    def __call__(self, x: torch.Tensor, rows: ExpertRows) -> torch.Tensor:
        """Takes and returns the model's dtype. Unused rows may hold anything, in both."""


class TritonGroupedMatmul(GroupedMatmul):
    name = "Triton"

    def __call__(self, x: torch.Tensor, rows: ExpertRows) -> torch.Tensor:
        return grouped_matmul(x, self.weights, rows, self._context)


def _has_grouped_mm(weights: StackedWeights, context: LaunchContext) -> bool:
    """With another dtype or GPU, torch reads the offsets on the host. It pads rows that are no multiple of 16 bytes."""
    return (
        context.dtype == torch.bfloat16
        and context.device.capability in ((9, 0), (10, 0))
        and weights.input_size % 8 == weights.output_size % 8 == 0
        and weights.num_matrices <= _MAX_GROUPS
    )


class TorchGroupedMatmul(GroupedMatmul):
    name = "torch._grouped_mm"

    @staticmethod
    def supports(weights: StackedWeights, context: LaunchContext) -> bool:
        return weights.kind is None and _has_grouped_mm(weights, context)

    def __call__(self, x: torch.Tensor, rows: ExpertRows) -> torch.Tensor:
        return torch._grouped_mm(x, self.weights.values.mT, rows.starts[1:])


class DequantizingGroupedMatmul(TritonGroupedMatmul):
    """If the average expert has many rows, it makes a plain copy of quantised weights. The copy lasts for one call."""

    name = "torch._grouped_mm on dequantised weights"
    check_rows = (MAX_FUSED_DEQUANT_ROWS + 1,)

    @staticmethod
    def supports(weights: StackedWeights, context: LaunchContext) -> bool:
        return weights.kind is not None and weights.perm is None and _has_grouped_mm(weights, context)

    def __call__(self, x: torch.Tensor, rows: ExpertRows) -> torch.Tensor:
        # Tiles are chosen by the next power of two as well, and the warm-up runs only those numbers of tokens.
        num_tokens = next_power_of_2(len(x) // rows.top_k)
        if num_tokens * rows.top_k <= MAX_FUSED_DEQUANT_ROWS * rows.num_experts:
            return super().__call__(x, rows)
        return torch._grouped_mm(x, dequantize(self.weights, self._context).mT, rows.starts[1:])


class RowwiseFloat8GroupedMatmul(GroupedMatmul):
    name = "torch._scaled_grouped_mm"
    check_tolerance = RowwiseFloat8Matmul.check_tolerance

    @staticmethod
    def supports(weights: StackedWeights, context: LaunchContext) -> bool:
        return (
            is_scaled_mm_operand(weights, context)
            and weights.has_one_group
            and _has_grouped_mm(weights, context)
            and context.device.capability == (9, 0)
        )

    def __call__(self, x: torch.Tensor, rows: ExpertRows) -> torch.Tensor:
        assert self.weights.scales is not None
        x, x_scales = quantize_float8(x, None)
        return torch._scaled_grouped_mm(
            x,
            self.weights.values.mT,
            x_scales[0],
            self.weights.scales.squeeze(2),
            rows.starts[1:],
            out_dtype=torch.bfloat16,
            use_fast_accum=True,
        )
