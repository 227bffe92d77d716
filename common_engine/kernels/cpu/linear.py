"""Linear and mixture-of-experts layers, on weights in the packed layout of the C++ kernels."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import torch

from common_engine.kernels.cpu import _native
from common_engine.kernels.cpu.context import (
    CpuContext,
    checked_ptr,
    native_activation,
    native_dtype,
    native_view,
    norm_arguments,
    optional_ptr,
)
from common_engine.kernels.cpu.weight_cache import CachedWeights
from common_engine.kernels.interface import Activation, ExpertWeights, LoRAShape, LoRAWeights, MoERouting, RMSNormParams
from common_engine.kernels.quantization import QuantizedWeight, Weight, parts_of
from common_engine.kernels.reference.moe import permute


class _PackedWeight:
    """Packs a weight, and keeps alive all the tensors that `native` points to."""

    def __init__(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        activation: Activation | None,
        dtype: torch.dtype,
        device: _native.Device,
        allocate: Callable[[int], torch.Tensor],
        cached_weights: CachedWeights | None = None,
    ) -> None:
        gated = activation is not None and activation.is_gated
        self.output_size = weight.shape[0] // 2 if gated else weight.shape[0]
        self.input_size = weight.shape[1]
        self._bias = None if bias is None else bias.to(torch.float32, copy=True).contiguous()
        if isinstance(weight, QuantizedWeight):
            weight_dtype = _native.Dtype.w4a8 if weight.is_w4a8 else _native.Dtype[weight.kind]
            self._perm = weight.perm
            self._row_scales = None if weight.row_scales is None else weight.row_scales.clone()
            num_columns = weight.num_columns
            group_size = weight.group_size
        else:
            weight_dtype = native_dtype(dtype)
            self._perm = None
            self._row_scales = None
            num_columns = self.input_size
            group_size = 0

        def describe(data_ptr: int) -> _native.Matrix:
            return _native.Matrix(
                data_ptr,
                optional_ptr(self._bias),
                weight_dtype,
                self.output_size,
                self.input_size,
                gated,
                native_activation(activation),
                num_columns,
                group_size,
                optional_ptr(self._perm),
                optional_ptr(self._row_scales),
            )

        def pack(data_ptr: int) -> None:
            _pack(weight, dtype, describe(data_ptr), device)

        size = device.packed_bytes(describe(data_ptr=0))
        data = cached_weights.next_matrix(size, pack) if cached_weights else None
        if data is None:
            data = allocate(size).numpy()
            pack(data.ctypes.data)
        self._data = data
        self.native = describe(data.ctypes.data)

    def tensors(self) -> list[torch.Tensor]:
        """The weight must not be in the weight cache, which is read-only."""
        others = (self._bias, self._perm, self._row_scales)
        return [torch.from_numpy(self._data), *(tensor for tensor in others if tensor is not None)]


def _pack(weight: Weight, dtype: torch.dtype, matrix: _native.Matrix, device: _native.Device) -> None:
    """This is the only place that reads a weight's values, so those of a cached one are never read or rounded."""
    if isinstance(weight, QuantizedWeight):
        parts = [weight.values]
        scales = weight.scales
    else:
        parts = [part.to(dtype).contiguous() for part in parts_of(weight)]
        scales = None
    row_ptrs = torch.cat([_row_ptrs(part) for part in parts])
    device.pack(matrix, row_ptrs.data_ptr(), optional_ptr(scales))


def _row_ptrs(matrix: torch.Tensor) -> torch.Tensor:
    """Returns the address of each row, as int64."""
    return matrix.data_ptr() + torch.arange(len(matrix)) * matrix.stride(0) * matrix.element_size()


def _pack_model_weight(
    context: CpuContext, weight: Weight, bias: torch.Tensor | None = None, activation: Activation | None = None
) -> _PackedWeight:
    return _PackedWeight(
        weight, bias, activation, context.dtype, context.device, context.weight_arena.allocate, context.cached_weights
    )


def _pack_lora_weight(context: CpuContext, weight: torch.Tensor, activation: Activation | None = None) -> _PackedWeight:
    """An adapter can be unloaded, so it stays out of the arena, which never frees."""

    def allocate(size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8)

    return _PackedWeight(weight, None, activation, context.dtype, context.background_device, allocate)


class CpuLinear:
    def __init__(
        self,
        context: CpuContext,
        weight: Weight,
        bias: torch.Tensor | None,
        activation: Activation | None,
        lora: LoRAShape | None,
    ) -> None:
        self._context = context
        self._device = context.device
        self._empty = context.outputs.empty
        self._weight = _pack_model_weight(context, weight, bias, activation)
        self._activation = activation
        self._lora_weights: dict[int, tuple[_PackedWeight, _PackedWeight]] = {}
        self._lora_slots = None
        if lora:
            output_starts = [0, *itertools.accumulate(lora.output_sizes[:-1])]
            self._lora_slots = _native.LoRASlots(lora.num_slots + 1, native_dtype(context.dtype), output_starts)

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        lora_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        weight = self._weight
        num_tokens = x.shape[0]
        out = self._empty(num_tokens, weight.output_size) if residual is None else residual
        x_ptr = checked_ptr(x, weight.input_size)
        out_ptr = checked_ptr(out, weight.output_size)
        norm_ptr, eps = norm_arguments(norm)
        add_to_out = residual is not None
        if self._lora_slots is None or lora_indices is None:
            self._device.linear(weight.native, x_ptr, out_ptr, num_tokens, norm_ptr, eps, add_to_out)
        else:
            assert lora_indices.dtype is torch.int32
            assert lora_indices.shape == (num_tokens,)
            self._device.lora_linear(
                weight.native,
                x_ptr,
                out_ptr,
                num_tokens,
                norm_ptr,
                eps,
                add_to_out,
                self._lora_slots,
                lora_indices.data_ptr(),
            )
        return out

    def embed(self, indices: torch.Tensor) -> torch.Tensor:
        assert indices.dtype is torch.int32
        out = self._empty(len(indices), self._weight.input_size)
        self._device.embed(self._weight.native, indices.data_ptr(), len(indices), out.data_ptr())
        return out

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        assert self._lora_slots
        self._lora_slots.clear(slot)
        self._lora_weights.pop(slot, None)
        if adapter:
            lora_a = _pack_lora_weight(self._context, adapter.lora_a)
            lora_b = _pack_lora_weight(self._context, adapter.lora_b, self._activation)
            self._lora_weights[slot] = (lora_a, lora_b)
            self._lora_slots.fill(slot, lora_a.native, lora_b.native)


class CpuBatchedLinear:
    def __init__(self, context: CpuContext, weights: Sequence[torch.Tensor]) -> None:
        self._device = context.device
        self._empty = context.outputs.empty
        self._weights = [_pack_model_weight(context, weight) for weight in weights]
        self._matrices = _native.MatrixList([weight.native for weight in self._weights])
        self._input_size = sum(weight.input_size for weight in self._weights)
        self._output_size = sum(weight.output_size for weight in self._weights)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        out = self._empty(x.shape[0], self._output_size)
        self._device.batched_linear(self._matrices, native_view(x, self._input_size), out.data_ptr())
        return out


class CpuMoE:
    def __init__(
        self, context: CpuContext, weights: Iterable[ExpertWeights], routing: MoERouting, activation: Activation
    ) -> None:
        self._device = context.device
        self._empty = context.outputs.empty
        self._routing = routing  # This keeps its tensors alive for as long as their pointers are in use.
        self._gate_ups = []
        self._downs = []
        for expert in weights:
            self._gate_ups.append(_pack_model_weight(context, expert.gate_up, expert.gate_up_bias, activation))
            self._downs.append(_pack_model_weight(context, expert.down, expert.down_bias))
        self._hidden_size = self._gate_ups[0].input_size
        native_routing = _native.Routing(
            routing.num_experts,
            routing.top_k,
            routing.renormalize,
            _native.Scoring[routing.scoring],
            optional_ptr(routing.correction_bias),
            routing.num_groups,
            routing.top_k_groups,
            optional_ptr(routing.expert_scales),
            routing.weights_input,
            optional_ptr(routing.expert_table),
        )
        gate_ups = [gate_up.native for gate_up in self._gate_ups]
        downs = [down.native for down in self._downs]
        self._native_moe = _native.MoE(gate_ups, downs, routing.local_experts.start, native_routing)
        self._native_gate_ups = _native.MatrixList(gate_ups)
        self._native_downs = _native.MatrixList(downs)

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        norm: RMSNormParams | None,
        residual: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        x_ptr = checked_ptr(x, self._hidden_size)
        out = self._empty(len(x), self._hidden_size) if residual is None else residual
        out_ptr = checked_ptr(out, self._hidden_size)
        logits_ptr = checked_ptr(router_logits, self._routing.num_experts)
        norm_ptr, eps = norm_arguments(norm)
        add_to_out = residual is not None
        assert input_ids is not None or self._routing.expert_table is None
        ids_ptr = optional_ptr(input_ids)
        self._device.fused_moe(self._native_moe, x_ptr, out_ptr, len(x), norm_ptr, eps, add_to_out, logits_ptr, ids_ptr)
        return out

    def route(self, router_logits: torch.Tensor, input_ids: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        assert input_ids is not None or self._routing.expert_table is None
        assert router_logits.is_contiguous()
        logits = native_view(router_logits, self._routing.num_experts)
        weights = self._empty(len(router_logits), self._routing.top_k)
        ids = self._empty(len(router_logits), self._routing.top_k, is_integer=True)
        self._device.moe_route(self._native_moe, logits, optional_ptr(input_ids), weights.data_ptr(), ids.data_ptr())
        return weights, ids

    def permute(self, x: torch.Tensor, norm: RMSNormParams | None, sorted_rows: torch.Tensor) -> torch.Tensor:
        if norm is None:
            return permute(x, sorted_rows)
        normed = self._empty(*x.shape)
        self._device.normalize(
            native_view(x), norm.weight.data_ptr(), 0, norm.eps, self._hidden_size, native_view(normed), False
        )
        return permute(normed, sorted_rows)

    def run_gate_up(self, x: torch.Tensor, experts: torch.Tensor, input_weights: torch.Tensor | None) -> torch.Tensor:
        return self._run_projection(self._native_gate_ups, self._gate_ups[0], x, experts, input_weights)

    def run_down(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        return self._run_projection(self._native_downs, self._downs[0], x, experts, None)

    def combine(
        self,
        expert_outputs: torch.Tensor,
        sorted_rows: torch.Tensor,
        topk_weights: torch.Tensor,
        residual: torch.Tensor | None,
    ) -> torch.Tensor:
        assert sorted_rows.dtype is torch.int32
        out = self._empty(len(sorted_rows), expert_outputs.shape[1]) if residual is None else residual
        self._device.moe_combine(
            self._native_moe,
            native_view(expert_outputs, out.shape[1]),
            sorted_rows.data_ptr(),
            checked_ptr(topk_weights, self._routing.top_k),
            native_view(out),
            residual is not None,
        )
        return out

    def expert_tensors(self, index: int) -> list[torch.Tensor]:
        return self._gate_ups[index].tensors() + self._downs[index].tensors()

    def _run_projection(
        self,
        matrices: _native.MatrixList,
        first: _PackedWeight,
        x: torch.Tensor,
        experts: torch.Tensor,
        input_weights: torch.Tensor | None,
    ) -> torch.Tensor:
        assert experts.dtype is torch.int32
        out = self._empty(len(x), first.output_size)
        x_view = native_view(x, first.input_size)
        self._device.moe_linear(matrices, x_view, experts.data_ptr(), optional_ptr(input_weights), out.data_ptr())
        return out
