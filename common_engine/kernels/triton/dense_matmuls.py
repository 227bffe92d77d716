"""The kernels that can multiply by a linear layer's weight, or by a matrix for each head.

The comments name the files in torch's aten/src/ATen/native/cuda, and the commits, that the calls were checked against.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import torch

from common_engine.kernels.interface import RMSNormParams
from common_engine.kernels.triton.dequantize import dequantize
from common_engine.kernels.triton.elementwise import matmul_input
from common_engine.kernels.triton.launch_context import LaunchContext
from common_engine.kernels.triton.matmul_kernels import dense_matmul
from common_engine.kernels.triton.quantize import quantize_float8
from common_engine.kernels.triton.weights import StackedWeights
from common_engine.support.math import cdiv

# With more rows than this, a faster matmul should repay the writing and reading of a dequantised copy of the weight.
MAX_FUSED_DEQUANT_ROWS = 256
# torch's INT4 kernel reads the weight again for each tile of this many rows.
_MAX_INT4PACK_ROWS = 16
_FLOAT8_BLOCK_SIZE = 128


class MatmulKernel(ABC):
    """It owns its weights, and may keep them in a layout of its own."""

    name: ClassVar[str]
    # The check at the start multiplies these numbers of rows, and allows this error relative to the result's norm.
    check_rows: ClassVar[tuple[int, ...]] = (5,)
    check_tolerance: ClassVar[float] = 0.02

    def __init__(self, weights: StackedWeights, context: LaunchContext) -> None:
        self.weights = weights
        self._context = context

    @staticmethod
    def supports(weights: StackedWeights, context: LaunchContext) -> bool:
        return True


class DenseMatmul(MatmulKernel):
    @abstractmethod
    def __call__(
        self,
        x: torch.Tensor,
        norm: RMSNormParams | None,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        """Returns norm(x) @ weight.T + bias, added in place to any `residual`. The bias has the `out_dtype`."""


class TritonMatmul(DenseMatmul):
    name = "Triton"

    def __call__(
        self,
        x: torch.Tensor,
        norm: RMSNormParams | None,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        x = matmul_input(x, norm, self._context.dtype)
        out = x.new_empty(len(x), self.weights.output_size, dtype=out_dtype) if residual is None else residual
        return dense_matmul(x, self.weights, self._context, out=out, bias=bias, add_to_out=residual is not None)


class CublasMatmul(DenseMatmul):
    name = "torch.addmm"

    @staticmethod
    def supports(weights: StackedWeights, context: LaunchContext) -> bool:
        return weights.kind is None

    def __call__(
        self,
        x: torch.Tensor,
        norm: RMSNormParams | None,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        return _addmm(matmul_input(x, norm, self._context.dtype), self.weights.values[0], bias, residual, out_dtype)


class DequantizingMatmul(TritonMatmul):
    """For many rows, it makes a plain copy of a quantised weight for cuBLAS. The copy lasts for one call."""

    name = "torch.addmm on a dequantised weight"
    check_rows: ClassVar[tuple[int, ...]] = (MAX_FUSED_DEQUANT_ROWS + 1,)

    @staticmethod
    def supports(weights: StackedWeights, context: LaunchContext) -> bool:
        return weights.kind is not None

    def __call__(
        self,
        x: torch.Tensor,
        norm: RMSNormParams | None,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        if len(x) <= MAX_FUSED_DEQUANT_ROWS:
            return super().__call__(x, norm, bias, residual, out_dtype)
        x = matmul_input(x, norm, self._context.dtype)
        if self.weights.perm is not None:
            x = x.index_select(1, self.weights.perm[0])
        return _addmm(x, dequantize(self.weights, self._context)[0], bias, residual, out_dtype)


class Int4PackMatmul(DequantizingMatmul):
    """Uses torch's INT4 kernel for few rows. Triton reads the same layout for more, so there is one copy of the weight.

    The values are int32 [N / 8, K / 128, 8, 4, 4]. Word [n // 8, k // 128, n % 8, k % 8 // 2, k % 128 // 32] holds a
    value from bit 4 * (k % 32 // 8) + 16 * (k % 2) on. The scales are bfloat16 [num_groups, N, 2], and a weight is
    (value - 8) * the first of its pair + the second. See int4mm.cu at 1088f0d6. torch 2.11.0 packs the same layout
    from uint8, in the order that `_group_quantize_tensor` in the tests of 2.13.0 shows.
    """

    name = "torch._weight_int4pack_mm"
    check_rows = (5, *DequantizingMatmul.check_rows)

    @staticmethod
    def supports(weights: StackedWeights, context: LaunchContext) -> bool:
        return (
            weights.kind == "int4"
            and context.dtype == torch.bfloat16
            and context.device.capability >= (8, 0)
            and weights.perm is None
            and weights.group_size in (32, 64, 128, 256)
            and weights.input_size % max(weights.group_size, 128) == 0
            and weights.output_size % 8 == 0
        )

    def __init__(self, weights: StackedWeights, context: LaunchContext) -> None:
        assert weights.scales is not None
        # torch takes a byte's first value in its high bits.
        swapped = weights.values[0] << 4 | weights.values[0] >> 4
        self._packed = torch._convert_weight_to_int4pack(swapped, 8)
        scale_bits = weights.scales[0].T.view(torch.int32)
        scales = (scale_bits & -16).view(torch.float32)
        offsets = (8 - (scale_bits & 15)) * scales
        self._scales = torch.stack((scales, offsets), dim=2).to(torch.bfloat16).contiguous()
        values = self._packed.view(torch.uint8).view(weights.values.shape)
        super().__init__(replace(weights, kind="int4pack", values=values, scales=self._scales[None]), context)

    def __call__(
        self,
        x: torch.Tensor,
        norm: RMSNormParams | None,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        if len(x) > _MAX_INT4PACK_ROWS:
            return super().__call__(x, norm, bias, residual, out_dtype)
        x = matmul_input(x, norm, torch.bfloat16)
        out = torch._weight_int4pack_mm(x, self._packed, self.weights.group_size, self._scales)
        return _add_bias_and_residual(out, bias, residual, out_dtype)


def is_scaled_mm_operand(weights: StackedWeights, context: LaunchContext) -> bool:
    """These are the conditions of all of torch's FP8 matmuls. See ScaledBlas.cpp at 0174dfab."""
    return (
        weights.kind == "float8"
        and context.dtype != torch.float32
        and weights.perm is None
        and weights.input_size % 16 == weights.output_size % 16 == 0
    )


class RowwiseFloat8Matmul(DenseMatmul):
    """FP8 times FP8, with a scale for each token and for each row of the weight."""

    name = "torch._scaled_mm with row-wise scales"
    # Rounding the input to FP8 makes an error of about 3%.
    check_tolerance = 0.06

    @staticmethod
    def supports(weights: StackedWeights, context: LaunchContext) -> bool:
        return is_scaled_mm_operand(weights, context) and weights.has_one_group and context.device.capability >= (8, 9)

    def __call__(
        self,
        x: torch.Tensor,
        norm: RMSNormParams | None,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        assert self.weights.scales is not None
        x, x_scales = quantize_float8(x, norm)
        out = torch._scaled_mm(
            x,
            self.weights.values[0].T,
            x_scales.view(-1, 1),
            self.weights.scales.view(1, -1),
            out_dtype=self._context.dtype,
            use_fast_accum=True,
        )
        return _add_bias_and_residual(out, bias, residual, out_dtype)


class BlockFloat8Matmul(DenseMatmul):
    """FP8 times FP8, with a scale for each 128 values of a token and of a row of the weight.

    cuBLAS has this only on Hopper, from CUDA 12.9 on. It takes the scales of both with one group's side by side.
    """

    name = "torch._scaled_mm with 1x128 block scales"
    check_tolerance = RowwiseFloat8Matmul.check_tolerance

    @staticmethod
    def supports(weights: StackedWeights, context: LaunchContext) -> bool:
        cuda_version = tuple(map(int, (torch.version.cuda or "0").split(".")))
        return (
            is_scaled_mm_operand(weights, context)
            and weights.group_size == _FLOAT8_BLOCK_SIZE
            and weights.input_size % _FLOAT8_BLOCK_SIZE == 0
            and not weights.has_one_group
            and context.device.capability == (9, 0)
            and cuda_version >= (12, 9)
        )

    def __init__(self, weights: StackedWeights, context: LaunchContext) -> None:
        assert weights.scales is not None
        self._scales = weights.scales[0].T.contiguous()
        super().__init__(replace(weights, scales=self._scales.T[None]), context)

    def __call__(
        self,
        x: torch.Tensor,
        norm: RMSNormParams | None,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        num_tokens = len(x)
        # cuBLAS needs a multiple of 4 rows, so that each group's scales start on a boundary of 16 bytes.
        x, x_scales = quantize_float8(x, norm, group_size=_FLOAT8_BLOCK_SIZE, num_rows=4 * cdiv(num_tokens, 4))
        out = torch._scaled_mm(x, self.weights.values[0].T, x_scales.T, self._scales, out_dtype=self._context.dtype)
        return _add_bias_and_residual(out[:num_tokens], bias, residual, out_dtype)


class BatchedMatmul(MatmulKernel):
    @abstractmethod
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """Takes a view of [num_tokens, num_heads * input_size], and returns float32 with the heads side by side."""

    def _new_output(self, x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(len(x), self.weights.num_matrices * self.weights.output_size, dtype=torch.float32)


class TritonBatchedMatmul(BatchedMatmul):
    name = "Triton"

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return dense_matmul(x.to(self._context.dtype), self.weights, self._context, out=self._new_output(x))


class CublasBatchedMatmul(BatchedMatmul):
    name = "torch.bmm"

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        out = self._new_output(x)
        # cuBLAS reads and writes these views in place, as their last axis is contiguous. See Blas.cpp at 002253ce.
        x_heads, out_heads = (
            tensor.unflatten(1, (self.weights.num_matrices, -1)).transpose(0, 1)
            for tensor in (x.to(self._context.dtype), out)
        )
        _cublas(torch.bmm, x_heads, self.weights.values.mT, out_dtype=torch.float32, out=out_heads)
        return out


def _addmm(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """cuBLAS adds one term to its result, with no further launch.

    torch 2.11.0 lets that term be float32 beside 16-bit operands, and copies nothing if it is also the output.
    """
    if residual is not None:
        if bias is not None:
            residual += bias
        return _cublas(torch.addmm, residual, x, weight.T, out_dtype=residual.dtype, out=residual)
    if bias is not None and bias.dtype == x.dtype:
        return _cublas(torch.addmm, bias, x, weight.T, out_dtype=out_dtype)
    out = _cublas(torch.mm, x, weight.T, out_dtype=out_dtype)
    # cuBLAS cannot add a float32 bias to 16-bit operands, and some versions of torch ask it to.
    return out if bias is None else out.add_(bias)


def _cublas(
    function: Callable[..., torch.Tensor],
    *operands: torch.Tensor,
    out_dtype: torch.dtype,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    if operands[-1].dtype == out_dtype:
        return function(*operands, out=out)
    if operands[-1].is_cpu:
        # On the CPU, where the interpreter runs, torch has no `out_dtype`.
        return function(*(operand.to(out_dtype) for operand in operands), out=out)
    return function(*operands, out_dtype=out_dtype, out=out)


def _add_bias_and_residual(
    out: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor | None, out_dtype: torch.dtype
) -> torch.Tensor:
    out = out.to(out_dtype) if residual is None else residual.add_(out)
    return out if bias is None else out.add_(bias)
