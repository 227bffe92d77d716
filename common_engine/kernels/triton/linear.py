"""A linear layer: a product between a fused norm and a fused gate."""

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import Norm
from common_engine.kernels.triton.products import Product

_GATE_TILE = 1024


class TritonLinear:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool, product: Product) -> None:
        self._weight, self._bias, self._gated, self._product = weight, bias, gated, product

    def __call__(
        self, x: torch.Tensor, *, norm: Norm | None = None, add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        dtype = self._weight.dtype
        x = _normalized(x, norm, dtype) if norm else x.to(dtype)
        # A gate's result goes straight into another product, which would narrow it anyway.
        out = self._product(x, self._weight, dtype if self._gated else torch.float32)
        if self._bias is not None:
            out += self._bias
        if self._gated:
            out = _gated(out)
        return out if add_to is None else add_to.add_(out)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return self._weight.index_select(0, indices).float()


def _normalized(x: torch.Tensor, norm: Norm, dtype: torch.dtype) -> torch.Tensor:
    out, tile = torch.empty_like(x, dtype=dtype), triton.next_power_of_2(x.shape[1])
    _normalize[len(x),](
        x, norm.weight, out, norm.epsilon, SIZE=x.shape[1], TILE=tile, num_warps=8 if tile > 2048 else 4
    )
    return out


def _gated(x: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(len(x), size := x.shape[1] // 2)
    _gate[len(x), triton.cdiv(size, _GATE_TILE)](x, out, SIZE=size, TILE=_GATE_TILE)
    return out


@triton.jit
def _normalize(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    start, k = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, TILE)
    row = tl.load(x + start + k, k < SIZE, other=0.0)
    scale = tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon)
    tl.store(out + start + k, row * scale * tl.load(weight + k, k < SIZE), k < SIZE)


@triton.jit
def _gate(x: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    start, k = tl.program_id(0).to(tl.int64) * SIZE, tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(x + 2 * start + k, k < SIZE).to(tl.float32)
    up = tl.load(x + 2 * start + SIZE + k, k < SIZE).to(tl.float32)
    tl.store(out + start + k, gate * tl.sigmoid(gate) * up, k < SIZE)
