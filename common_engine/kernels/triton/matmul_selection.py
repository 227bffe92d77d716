"""Chooses the matmul kernel for each weight: the first library kernel that supports it, or else Triton."""

import logging
from collections.abc import Sequence
from typing import TypeVar

from common_engine.kernels.triton.dense_matmuls import (
    BatchedMatmul,
    BlockFloat8Matmul,
    CublasBatchedMatmul,
    CublasMatmul,
    DenseMatmul,
    DequantizingMatmul,
    Int4PackMatmul,
    MatmulKernel,
    RowwiseFloat8Matmul,
    TritonBatchedMatmul,
    TritonMatmul,
)
from common_engine.kernels.triton.grouped_matmuls import (
    DequantizingGroupedMatmul,
    GroupedMatmul,
    RowwiseFloat8GroupedMatmul,
    TorchGroupedMatmul,
    TritonGroupedMatmul,
)
from common_engine.kernels.triton.launch_context import LaunchContext
from common_engine.kernels.triton.matmul_check import measure_error
from common_engine.kernels.triton.weights import StackedWeights
from common_engine.support.errors import first_line

log = logging.getLogger("baton.kernels")

Kernel = TypeVar("Kernel", bound=MatmulKernel)

_DENSE: list[type[DenseMatmul]] = [
    CublasMatmul,
    RowwiseFloat8Matmul,
    BlockFloat8Matmul,
    Int4PackMatmul,
    DequantizingMatmul,
]
_BATCHED: list[type[BatchedMatmul]] = [CublasBatchedMatmul]
_GROUPED: list[type[GroupedMatmul]] = [TorchGroupedMatmul, RowwiseFloat8GroupedMatmul, DequantizingGroupedMatmul]


class MatmulSelector:
    def __init__(self, context: LaunchContext) -> None:
        self._context = context
        self._has_passed: dict[tuple[type[MatmulKernel], str | None], bool] = {}

    def dense(self, weights: StackedWeights) -> DenseMatmul:
        return self._create_library_kernel(_DENSE, weights) or TritonMatmul(weights, self._context)

    def batched(self, weights: StackedWeights) -> BatchedMatmul:
        return self._create_library_kernel(_BATCHED, weights) or TritonBatchedMatmul(weights, self._context)

    def grouped(self, weights: StackedWeights) -> GroupedMatmul:
        return self._create_library_kernel(_GROUPED, weights) or TritonGroupedMatmul(weights, self._context)

    def _create_library_kernel(self, candidates: Sequence[type[Kernel]], weights: StackedWeights) -> Kernel | None:
        if self._context.deterministic:
            # A library's order of adding depends on the number of rows.
            return None
        for candidate in candidates:
            if not candidate.supports(weights, self._context):
                continue
            key = (candidate, weights.kind)
            if key not in self._has_passed:
                # Meta tensors have no values to compare.
                self._has_passed[key] = weights.values.is_meta or self._check(candidate, weights)
            if self._has_passed[key]:
                return candidate(weights, self._context)
        return None

    def _check(self, candidate: type[MatmulKernel], weights: StackedWeights) -> bool:
        try:
            error = measure_error(candidate, weights, self._context)
        except Exception as failure:  # The type depends on the operation and on torch's version.
            # This raises after a fault that leaves CUDA unusable, as Triton could not take over then.
            self._context.device.synchronize()
            reason = f"it failed ({first_line(failure)})"
        else:
            if error <= candidate.check_tolerance:
                return True
            reason = f"it differs from the reference by {error:.0%}"
        log.warning(
            f"The kernel {candidate.name} is refused for {weights.kind or self._context.dtype_name} weights, "
            f"as {reason}. Triton takes over, which may be slower."
        )
        return False
