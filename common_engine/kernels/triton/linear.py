"""A linear layer on the GPU: an optional RMS norm, the matmul, LoRA, the bias, and an optional activation."""

import torch

from common_engine.distributed.device import Device
from common_engine.kernels.interface import Activation, LoRAShape, LoRAWeights, RMSNormParams
from common_engine.kernels.triton.elementwise import activate_matmul_output, matmul_input
from common_engine.kernels.triton.matmul import Matmul
from common_engine.kernels.triton.weights import StackedWeights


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
        activation: Activation | None,
        lora: LoRAShape | None,
        out_dtype: torch.dtype,
        matmul: Matmul,
        device: Device,
    ) -> None:
        self._weight = weight
        self._bias = bias
        self._activation = activation
        self._out_dtype = out_dtype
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
        x = matmul_input(x, norm, self._matmul.dtype)
        out = self._matmul.dense(x, self._weight, self._bias, None if self._activation else residual, self._out_dtype)
        if self._lora_slots and lora_indices is not None:
            self._lora_slots.add(x, lora_indices, self._matmul, out)
        if not self._activation:
            return out
        out = activate_matmul_output(out, self._activation)
        return out if residual is None else residual.add_(out)

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        assert self._lora_slots
        self._lora_slots.set_lora(slot, adapter)


class TritonBatchedLinear:
    """It runs as a grouped matmul, in which each pair of a token and a head is a row, and each head is an expert."""

    def __init__(self, weights: StackedWeights, matmul: Matmul) -> None:
        self._weights = weights
        self._matmul = matmul

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        num_tokens = len(x)
        num_heads = len(self._weights.values)
        pairs = x.to(self._matmul.dtype).contiguous().view(num_tokens * num_heads, -1)
        head_starts = torch.arange(num_heads + 1, dtype=torch.int32, device=x.device) * num_tokens
        rows_by_head = torch.arange(len(pairs), device=x.device).view(num_tokens, num_heads).T.flatten()
        out = self._matmul.grouped(pairs, self._weights, head_starts, rows_by_head, torch.float32)
        return out.view(num_tokens, -1)
