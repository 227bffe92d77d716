"""Linear layers and experts, on weights in the C++ kernels' packed layout."""

import itertools
from collections.abc import Callable, Iterable

import torch

from common_engine.kernels.cpu import _native
from common_engine.kernels.cpu.machine import Machine, address, native_dtype, norm_arguments
from common_engine.kernels.interface import LoRAShape, LoRAWeights, MoERouting, RMSNormParams
from common_engine.kernels.quantization import QuantizedWeight, Weight


class _Matrix:
    """It keeps alive all that `native` points to."""

    def __init__(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        gated: bool,
        dtype: torch.dtype,
        device: _native.Device,
        take: Callable[[int], torch.Tensor],
    ) -> None:
        self.outputs, self.inputs = weight.shape[0] // (2 if gated else 1), weight.shape[1]
        self._bias = None if bias is None else bias.to(torch.float32, copy=True).contiguous()
        if isinstance(weight, QuantizedWeight):
            kind, values, scales, self._order = _native.Dtype[weight.kind], weight.values, weight.scales, weight.order
            columns, group = weight.columns, weight.group
        else:
            kind, values, scales, self._order = native_dtype(dtype), weight.to(dtype).contiguous(), None, None
            columns, group = self.inputs, 0
        shape = (kind, self.outputs, self.inputs, gated, columns, group, _pointer(self._order))
        self._data = take(device.packed_bytes(_native.Matrix(0, 0, *shape)))
        self.native = _native.Matrix(self._data.data_ptr(), _pointer(self._bias), *shape)
        device.pack(self.native, values.data_ptr(), _pointer(scales))


def _lasting(machine: Machine, weight: Weight, bias: torch.Tensor | None, gated: bool) -> _Matrix:
    return _Matrix(weight, bias, gated, machine.dtype, machine.device, machine.arena.take)


def _pointer(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class CpuLinear:
    def __init__(
        self, machine: Machine, weight: Weight, bias: torch.Tensor | None, gated: bool, lora: LoRAShape | None
    ) -> None:
        self._machine, self._device, self._empty = machine, machine.device, machine.results.empty
        self._matrix, self._gated = _lasting(machine, weight, bias, gated), gated
        self._adapters: dict[int, tuple[_Matrix, _Matrix]] = {}
        self._bank = None
        if lora:
            starts = [0, *itertools.accumulate(lora.output_sizes[:-1])]
            self._bank = _native.Bank(lora.num_slots + 1, native_dtype(machine.dtype), starts)

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        lora_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        matrix, rows = self._matrix, x.shape[0]
        out = self._empty(rows, matrix.outputs) if residual is None else residual
        source, target = address(x, matrix.inputs), address(out, matrix.outputs)
        arguments = matrix.native, source, target, rows, *norm_arguments(norm), residual is not None
        if self._bank is None or lora_indices is None:
            self._device.linear(*arguments)
        else:
            assert lora_indices.dtype is torch.int32 and lora_indices.shape == (rows,)  # noqa: PT018
            self._device.adapted_linear(*arguments, self._bank, lora_indices.data_ptr())
        return out

    def embed(self, indices: torch.Tensor) -> torch.Tensor:
        assert indices.dtype is torch.int32
        out = self._empty(len(indices), self._matrix.inputs)
        self._device.embed(self._matrix.native, indices.data_ptr(), len(indices), out.data_ptr())
        return out

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        assert self._bank
        self._bank.clear(slot)
        self._adapters.pop(slot, None)
        if adapter:
            means = self._machine.dtype, self._machine.aside, lambda size: torch.empty(size, dtype=torch.uint8)
            down, up = _Matrix(adapter.lora_a, None, False, *means), _Matrix(adapter.lora_b, None, self._gated, *means)
            self._adapters[slot] = down, up
            self._bank.fill(slot, down.native, up.native)


class CpuExperts:
    def __init__(self, machine: Machine, weights: Iterable[tuple[Weight, Weight]], routing: MoERouting) -> None:
        self._device, self._total = machine.device, routing.num_experts
        self._pairs = [
            (_lasting(machine, up, None, True), _lasting(machine, down, None, False)) for up, down in weights
        ]
        gate_ups, downs = ([pair[side].native for pair in self._pairs] for side in (0, 1))
        self._size = self._pairs[0][0].inputs
        self._mixture = _native.Mixture(
            gate_ups, downs, routing.local_experts.start, routing.num_experts, routing.top_k, routing.renormalize
        )

    def __call__(
        self, x: torch.Tensor, router_logits: torch.Tensor, *, norm: RMSNormParams | None, residual: torch.Tensor
    ) -> torch.Tensor:
        source, target, scores = (
            address(x, self._size),
            address(residual, self._size),
            address(router_logits, self._total),
        )
        self._device.mix(self._mixture, source, target, len(x), *norm_arguments(norm), True, scores)
        return residual
