"""A linear layer on the GPU: an optional RMS norm, the matmul, LoRA, the bias, and an optional SiLU gate."""

import torch
import triton
import triton.language as tl

from common_engine.distributed.device import Device
from common_engine.kernels.interface import LoRAShape, LoRAWeights, RMSNormParams
from common_engine.kernels.triton.matmul import Matmul
from common_engine.kernels.triton.weights import StackedWeights

_SILU_TILE = 1024


class _LoRASlots:
    """The LoRA weights of one layer. Each slot has room for the largest rank, at a fixed address for CUDA graphs."""

    def __init__(self, lora: LoRAShape, input_size: int, device: Device, dtype: torch.dtype) -> None:
        self._output_sizes = lora.output_sizes
        self._max_rank = lora.max_rank
        self._device = device
        total_rank = len(lora.output_sizes) * lora.max_rank
        lora_a = torch.zeros(lora.num_slots, total_rank, input_size, dtype=dtype, device=device.torch_device)
        lora_b = lora_a.new_zeros(lora.num_slots, sum(lora.output_sizes), total_rank)
        self._lora_a = StackedWeights(None, lora_a, input_size=input_size)
        self._lora_b = StackedWeights(None, lora_b, input_size=total_rank)

    def add(self, x: torch.Tensor, lora_indices: torch.Tensor, matmul: Matmul, out: torch.Tensor) -> None:
        shrunk = x.new_zeros(len(x), self._lora_a.output_size)
        matmul.add_lora(x, self._lora_a, lora_indices, out=shrunk)
        matmul.add_lora(shrunk, self._lora_b, lora_indices, out=out)

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        slot_a = self._lora_a.values[slot - 1]
        slot_b = self._lora_b.values[slot - 1]
        padded_a = torch.zeros(slot_a.shape, dtype=slot_a.dtype)
        padded_b = torch.zeros(slot_b.shape, dtype=slot_b.dtype)
        if adapter:
            rank = adapter.lora_b.shape[1]
            padded_a.unflatten(0, (-1, self._max_rank))[:, :rank] = adapter.lora_a.unflatten(0, (-1, rank))
            # B is block-diagonal, so that one matmul expands all the merged projections.
            first_row = 0
            for projection, output_size in enumerate(self._output_sizes):
                rows = slice(first_row, first_row + output_size)
                first_column = projection * self._max_rank
                padded_b[rows, first_column : first_column + rank] = adapter.lora_b[rows]
                first_row += output_size
        with self._device.transfer_stream():
            slot_a.copy_(padded_a)
            slot_b.copy_(padded_b)


class TritonLinear:
    def __init__(
        self,
        weight: StackedWeights,
        bias: torch.Tensor | None,
        gated: bool,
        lora: LoRAShape | None,
        matmul: Matmul,
        device: Device,
    ) -> None:
        self._weight = weight
        self._bias = bias
        self._gated = gated
        self._matmul = matmul
        self._lora_slots = _LoRASlots(lora, weight.input_size, device, matmul.dtype) if lora else None
        self.embed = weight.embed

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        lora_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        dtype = self._matmul.dtype
        x = rms_norm(x, norm, dtype) if norm else x.to(dtype)
        # A gated layer's output goes straight into another matmul, which would cast it to the model's dtype anyway.
        out = self._matmul.dense(x, self._weight, dtype if self._gated else torch.float32)
        if self._lora_slots and lora_indices is not None:
            self._lora_slots.add(x, lora_indices, self._matmul, out)
        if self._bias is not None:
            out += self._bias
        if self._gated:
            out = silu_and_mul(out)
        return out if residual is None else residual.add_(out)

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        assert self._lora_slots
        self._lora_slots.set_lora(slot, adapter)


def rms_norm(x: torch.Tensor, norm: RMSNormParams, out_dtype: torch.dtype) -> torch.Tensor:
    num_tokens, hidden_size = x.shape
    out = torch.empty_like(x, dtype=out_dtype)
    tile = triton.next_power_of_2(hidden_size)
    num_warps = 8 if tile > 2048 else 4
    _rms_norm[num_tokens,](x, norm.weight, out, norm.eps, HIDDEN_SIZE=hidden_size, TILE=tile, num_warps=num_warps)
    return out


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    output_size = x.shape[1] // 2
    out = x.new_empty(len(x), output_size)
    _silu_and_mul[len(x), triton.cdiv(output_size, _SILU_TILE)](x, out, OUTPUT_SIZE=output_size, TILE=_SILU_TILE)
    return out


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, eps: tl.tensor, HIDDEN_SIZE: tl.constexpr, TILE: tl.constexpr
) -> None:
    row_start = tl.program_id(0).to(tl.int64) * HIDDEN_SIZE
    columns = tl.arange(0, TILE)
    row_pointers = x + row_start + columns
    mask = columns < HIDDEN_SIZE
    row = tl.load(row_pointers, mask, other=0.0)
    scale = tl.rsqrt(tl.sum(row * row, 0) / HIDDEN_SIZE + eps)
    tl.store(out + row_start + columns, row * scale * tl.load(weight + columns, mask), mask)


@triton.jit
def _silu_and_mul(x: tl.tensor, out: tl.tensor, OUTPUT_SIZE: tl.constexpr, TILE: tl.constexpr) -> None:
    row_start = tl.program_id(0).to(tl.int64) * OUTPUT_SIZE
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate_pointers = x + 2 * row_start + columns
    mask = columns < OUTPUT_SIZE
    gate = tl.load(gate_pointers, mask).to(tl.float32)
    up = tl.load(x + 2 * row_start + OUTPUT_SIZE + columns, mask).to(tl.float32)
    tl.store(out + row_start + columns, gate * tl.sigmoid(gate) * up, mask)
