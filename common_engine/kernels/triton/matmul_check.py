"""Compares a library's matmul kernel with the reference on the CPU, before any layer relies on it."""

from collections.abc import Iterator

import torch

from common_engine.config.quantization import FLOAT4_DTYPES
from common_engine.kernels.quantization import QuantizedWeight
from common_engine.kernels.triton.dense_matmuls import BatchedMatmul, DenseMatmul, MatmulKernel
from common_engine.kernels.triton.grouped_matmuls import GroupedMatmul
from common_engine.kernels.triton.launch_context import LaunchContext
from common_engine.kernels.triton.matmul_kernels import ExpertRows
from common_engine.kernels.triton.weights import StackedWeights

_OUTPUT_SIZE = 128
_NUM_MATRICES = 3

# Each pair is a kernel's result and the reference's.
Results = Iterator[tuple[torch.Tensor, torch.Tensor]]


def measure_error(kernel_class: type[MatmulKernel], like: StackedWeights, context: LaunchContext) -> float:
    """Returns the largest error of a result, relative to its norm, or NaN.

    The weights are random, in the format of `like`. A model's own may have equal scales, which hide a wrong layout.
    """
    generator = torch.Generator().manual_seed(0)
    num_matrices = 1 if issubclass(kernel_class, DenseMatmul) else _NUM_MATRICES
    weights = [_random_weight(like, generator) for _ in range(num_matrices)]
    kernel = kernel_class(StackedWeights.concat([StackedWeights.of(weight, context) for weight in weights]), context)
    matrices = torch.stack([weight if isinstance(weight, torch.Tensor) else weight.dequantize() for weight in weights])
    errors = []
    for num_rows in kernel_class.check_rows:
        x = torch.randn(num_matrices * num_rows, like.input_size, generator=generator)
        x *= torch.rand(len(x), 1, generator=generator) + 0.5
        on_device = x.to(context.device.torch_device, context.dtype)
        if isinstance(kernel, DenseMatmul):
            results = _run_dense(kernel, on_device, x @ matrices[0].T)
        elif isinstance(kernel, BatchedMatmul):
            results = _run_batched(kernel, on_device, x, matrices)
        else:
            assert isinstance(kernel, GroupedMatmul)
            results = _run_grouped(kernel, on_device, x, matrices)
        errors += [(actual.cpu() - expected).norm() / expected.norm() for actual, expected in results]
    return float(torch.stack(errors).max())


def _run_dense(kernel: DenseMatmul, x: torch.Tensor, expected: torch.Tensor) -> Results:
    """A library may take another path for each dtype of the output, and for a bias and a residual."""
    bias = expected[0]
    for out_dtype in (x.dtype, torch.float32):
        yield kernel(x, None, None, None, out_dtype), expected
        yield kernel(x, None, bias.to(x.device, out_dtype), None, out_dtype), expected + bias
    residual = expected.roll(1, dims=0)
    yield kernel(x, None, None, residual.to(x.device, copy=True), torch.float32), expected + residual


def _run_batched(kernel: BatchedMatmul, on_device: torch.Tensor, x: torch.Tensor, matrices: torch.Tensor) -> Results:
    heads = x.unflatten(0, (-1, _NUM_MATRICES))
    yield kernel(on_device.view(len(heads), -1)), torch.einsum("thi,hoi->tho", heads, matrices).flatten(1)


def _run_grouped(kernel: GroupedMatmul, on_device: torch.Tensor, x: torch.Tensor, matrices: torch.Tensor) -> Results:
    """The first expert has an odd number of rows, the second has none, and the last row is unused."""
    starts = torch.tensor([0, 3, 3, len(x) - 1], dtype=torch.int32, device=on_device.device)
    actual = kernel(on_device, ExpertRows(starts, top_k=1, num_experts=_NUM_MATRICES))
    yield actual[:-1], torch.cat([x[:3] @ matrices[0].T, x[3:-1] @ matrices[2].T])


def _random_weight(like: StackedWeights, generator: torch.Generator) -> torch.Tensor | QuantizedWeight:
    if like.kind is None or like.scales is None:
        return torch.randn(_OUTPUT_SIZE, like.input_size, generator=generator)
    assert like.kind != "int4pack"
    values = torch.randint(256, (_OUTPUT_SIZE, like.values.shape[2]), dtype=torch.uint8, generator=generator)
    if like.kind == "float8":
        values &= 0xBF  # Without the exponent's highest bit, no value is a NaN.
    # The lowest bits of these are random too, and serve as zero points. The range keeps results within float16's.
    scales = (torch.rand(_OUTPUT_SIZE, like.scales.shape[2], generator=generator) + 0.1) / 16
    row_scales = None
    if like.kind in FLOAT4_DTYPES:
        row_scales = scales[:, 0].clone()
        scales = (
            (16 * scales).to(torch.float8_e4m3fn if like.kind == "nvfp4" else torch.float8_e8m0fnu).view(torch.uint8)
        )
    perm = None if like.perm is None else like.perm[0].cpu()
    return QuantizedWeight(like.kind, values, scales, like.group_size, like.input_size, perm, row_scales)
