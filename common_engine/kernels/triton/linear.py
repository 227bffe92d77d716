"""A linear layer on the GPU: an RMS norm, the matmul with its bias and residual, LoRA, and an activation."""

import torch

from common_engine.kernels.interface import Activation, LoRAShape, LoRAWeights, RMSNormParams
from common_engine.kernels.triton.dense_matmuls import DenseMatmul
from common_engine.kernels.triton.elementwise import activate_matmul_output, matmul_input
from common_engine.kernels.triton.launch_context import LaunchContext
from common_engine.kernels.triton.matmul_kernels import dense_matmul
from common_engine.kernels.triton.weights import StackedWeights


class _LoRASlots:
    """The LoRA weights of one layer. Each slot has room for the largest rank, at a fixed address for CUDA graphs."""

    def __init__(self, lora: LoRAShape, input_size: int, context: LaunchContext) -> None:
        self._output_sizes = lora.output_sizes
        self._max_rank = lora.max_rank
        self._context = context
        total_rank = len(lora.output_sizes) * lora.max_rank
        lora_a = torch.zeros(
            lora.num_slots, total_rank, input_size, dtype=context.dtype, device=context.device.torch_device
        )
        lora_b = lora_a.new_zeros(lora.num_slots, sum(lora.output_sizes), total_rank)
        self._lora_a = StackedWeights(None, lora_a, input_size=input_size)
        self._lora_b = StackedWeights(None, lora_b, input_size=total_rank)

    def add(self, x: torch.Tensor, lora_indices: torch.Tensor, out: torch.Tensor) -> None:
        shrunk = x.new_empty(len(x), self._lora_a.output_size)
        dense_matmul(x, self._lora_a, self._context, out=shrunk, lora_indices=lora_indices)
        dense_matmul(shrunk, self._lora_b, self._context, out=out, add_to_out=True, lora_indices=lora_indices)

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
        with self._context.device.transfer_stream():
            slot_a.copy_(padded_a)
            slot_b.copy_(padded_b)


class TritonLinear:
    def __init__(
        self,
        matmul: DenseMatmul,
        bias: torch.Tensor | None,
        activation: Activation | None,
        lora: LoRAShape | None,
        context: LaunchContext,
        *,
        narrow_output: bool,
    ) -> None:
        self.matmul = matmul
        self._dtype = context.dtype
        # An activation's output goes straight into another matmul, which would cast it to the model's dtype anyway.
        self._out_dtype = context.dtype if narrow_output or activation else torch.float32
        self._bias = None if bias is None else bias.to(context.device.torch_device, self._out_dtype, copy=True)
        self._activation = activation
        self._lora_slots = _LoRASlots(lora, matmul.weights.input_size, context) if lora else None
        self.embed = matmul.weights.embed

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        lora_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        fused_residual = None if self._activation else residual
        if not len(x):
            # Some library kernels fail on an empty input.
            out = x.new_empty(0, self.matmul.weights.output_size, dtype=self._out_dtype)
        elif self._lora_slots and lora_indices is not None:
            x = matmul_input(x, norm, self._dtype)
            out = self.matmul(x, None, self._bias, fused_residual, self._out_dtype)
            self._lora_slots.add(x, lora_indices, out)
        else:
            out = self.matmul(x, norm, self._bias, fused_residual, self._out_dtype)
        if self._activation:
            return activate_matmul_output(out, self._activation, residual)
        return out if residual is None else residual

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        assert self._lora_slots
        self._lora_slots.set_lora(slot, adapter)
