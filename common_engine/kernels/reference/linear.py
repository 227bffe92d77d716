"""Linear and mixture-of-experts layers in plain torch."""

import torch
from torch.nn import functional

from common_engine.kernels.interface import Activation, LoRAShape, LoRAWeights, RMSNormParams
from common_engine.kernels.quantization import QuantizedWeight
from common_engine.kernels.reference.elementwise import activate


class ReferenceLinear:
    def __init__(
        self,
        weight: torch.Tensor | QuantizedWeight,
        bias: torch.Tensor | None,
        activation: Activation | None,
        lora: LoRAShape | None,
    ) -> None:
        self._weight = weight
        self._bias = bias
        self._activation = activation
        self._output_sizes = lora.output_sizes if lora else ()
        self._adapters: list[LoRAWeights | None] = [None] * (lora.num_slots + 1 if lora else 0)

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        lora_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if norm:
            x = functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
        weight = self._weight.dequantize() if isinstance(self._weight, QuantizedWeight) else self._weight
        out = functional.linear(x.to(weight.dtype), weight).float()
        for slot, adapter in enumerate(self._adapters):
            if adapter and lora_indices is not None:
                rows = lora_indices == slot
                shrunk = functional.linear(x[rows], adapter.lora_a.float()).chunk(len(self._output_sizes), dim=1)
                lora_bs = adapter.lora_b.float().split(self._output_sizes)
                deltas = [functional.linear(part, lora_b) for part, lora_b in zip(shrunk, lora_bs, strict=True)]
                out[rows] += torch.cat(deltas, dim=1)
        if self._bias is not None:
            out += self._bias
        if self._activation and self._activation.is_gated:
            gate, up = out.chunk(2, dim=-1)
            out = activate(gate, self._activation, up=up)
        elif self._activation:
            out = activate(out, self._activation)
        return out if residual is None else residual.add_(out)

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        self._adapters[slot] = adapter

    def embed(self, indices: torch.Tensor) -> torch.Tensor:
        if isinstance(self._weight, QuantizedWeight):
            return self._weight.dequantize(indices)
        return self._weight.index_select(0, indices).float()


class ReferenceBatchedLinear:
    def __init__(self, weights: torch.Tensor) -> None:
        self._weights = weights  # [num_heads, output_size, input_size]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        heads = x.unflatten(1, (len(self._weights), -1)).to(self._weights.dtype)
        return torch.einsum("thi,hoi->tho", heads, self._weights).flatten(1).float()
