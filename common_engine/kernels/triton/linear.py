"""A linear layer: a product between a fused norm and a fused gate."""

import torch
import triton
import triton.language as tl

from common_engine.distributed.device import Device
from common_engine.kernels.interface import LoRAShape, LoRAWeights, RMSNormParams
from common_engine.kernels.triton.matrices import Matrices
from common_engine.kernels.triton.products import Products

_GATE_TILE = 1024


class _Adapters:
    """Every slot has room for the largest rank, at an address that a CUDA graph can keep."""

    def __init__(self, lora: LoRAShape, inputs: int, device: Device, dtype: torch.dtype) -> None:
        self._parts, self._rank, self._device, width = (
            lora.output_sizes,
            lora.max_rank,
            device,
            len(lora.output_sizes) * lora.max_rank,
        )
        self._down, self._up = (
            Matrices(
                None, torch.zeros(lora.num_slots, *shape, dtype=dtype, device=device.torch_device), inputs=shape[1]
            )
            for shape in ((width, inputs), (sum(lora.output_sizes), width))
        )

    def add(self, x: torch.Tensor, lora_indices: torch.Tensor, products: Products, out: torch.Tensor) -> None:
        low = products.by_slot(x, self._down, lora_indices, residual=x.new_zeros(len(x), self._down.outputs))
        products.by_slot(low, self._up, lora_indices, residual=out)

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        down, up = (torch.zeros(each.values.shape[1:], dtype=each.values.dtype) for each in (self._down, self._up))
        if adapter:
            rank, first = adapter.lora_b.shape[1], 0
            down.unflatten(0, (-1, self._rank))[:, :rank] = adapter.lora_a.unflatten(0, (-1, rank))
            for part, rows in enumerate(self._parts):
                up[first : first + rows, part * self._rank :][:, :rank] = adapter.lora_b[first : first + rows]
                first += rows
        with self._device.transfer_stream():
            self._down.values[slot - 1].copy_(down)
            self._up.values[slot - 1].copy_(up)


class TritonLinear:
    def __init__(
        self,
        weight: Matrices,
        bias: torch.Tensor | None,
        gated: bool,
        lora: LoRAShape | None,
        products: Products,
        device: Device,
    ) -> None:
        self._weight, self._bias, self._gated, self._products = weight, bias, gated, products
        self._adapters = _Adapters(lora, weight.inputs, device, products.dtype) if lora else None
        self.embed = weight.embed

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        lora_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        dtype = self._products.dtype
        x = normalized(x, norm, dtype) if norm else x.to(dtype)
        # A gate's result goes straight into another product, which would narrow it anyway.
        out = self._products.plain(x, self._weight, dtype if self._gated else torch.float32)
        if self._adapters and lora_indices is not None:
            self._adapters.add(x, lora_indices, self._products, out)
        if self._bias is not None:
            out += self._bias
        if self._gated:
            out = gated(out)
        return out if residual is None else residual.add_(out)

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        assert self._adapters
        self._adapters.set_lora(slot, adapter)


def normalized(x: torch.Tensor, norm: RMSNormParams, dtype: torch.dtype) -> torch.Tensor:
    out, tile = torch.empty_like(x, dtype=dtype), triton.next_power_of_2(x.shape[1])
    _normalize[len(x),](x, norm.weight, out, norm.eps, SIZE=x.shape[1], TILE=tile, num_warps=8 if tile > 2048 else 4)
    return out


def gated(x: torch.Tensor) -> torch.Tensor:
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
