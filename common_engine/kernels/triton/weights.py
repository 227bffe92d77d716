"""Weights in the form that the matmul kernels take."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch

from common_engine.config.quantization import QuantizedDtype
from common_engine.kernels.quantization import QuantizedWeight, Weight, copy_weight
from common_engine.kernels.triton.launch_context import LaunchContext
from common_engine.support.errors import StartupError


@dataclass(frozen=True)
class StackedWeights:
    """Matrices of one shape, such as a layer's experts or its LoRA slots. A plain linear layer is a stack of one.

    The fields are those of `QuantizedWeight`, with a further leading axis. `kind` is None if they are not quantised,
    and "int4pack" in the layout that `Int4PackMatmul` describes.
    """

    kind: QuantizedDtype | Literal["int4pack"] | None
    values: torch.Tensor
    scales: torch.Tensor | None = None
    perm: torch.Tensor | None = None
    row_scales: torch.Tensor | None = None
    group_size: int = 0
    input_size: int = 0

    @classmethod
    def of(cls, weight: Weight, context: LaunchContext) -> "StackedWeights":
        """Copies one weight to the device."""
        device = context.device.torch_device
        if not isinstance(weight, QuantizedWeight):
            return cls(None, copy_weight(weight, context.dtype, device)[None], input_size=weight.shape[1])
        values = weight.values.to(device, copy=True)[None]
        if weight.kind == "float8":
            values = context.view_float8(values)
        scales = weight.scales.to(device, copy=True)[None]
        perm = None if weight.perm is None else weight.perm.to(device)[None]
        row_scales = None if weight.row_scales is None else weight.row_scales.to(device, copy=True)[None]
        return cls(weight.kind, values, scales, perm, row_scales, weight.group_size, weight.input_size)

    @classmethod
    def concat(cls, stacks: Sequence["StackedWeights"]) -> "StackedWeights":
        first = stacks[0]
        if any(stack.constants != first.constants or stack.values.shape != first.values.shape for stack in stacks):
            raise StartupError(
                "A layer's experts have different quantisation groups, in the checkpoint or once they are sharded. "
                "Add --enable-expert-parallel."
            )
        values, scales, perms, row_scales = zip(*(stack.tensors for stack in stacks), strict=True)
        return cls(
            first.kind,
            torch.cat(values),
            scales=torch.cat(scales) if first.kind else None,
            perm=None if first.perm is None else torch.cat(perms),
            row_scales=None if first.row_scales is None else torch.cat(row_scales),
            group_size=first.group_size,
            input_size=first.input_size,
        )

    @property
    def num_matrices(self) -> int:
        return self.values.shape[0]

    @property
    def output_size(self) -> int:
        return self.values.shape[1]

    @property
    def num_columns(self) -> int:
        """The number of stored columns, which exceeds `input_size` if groups were padded."""
        return self.input_size if self.perm is None else self.perm.shape[1]

    @property
    def has_one_group(self) -> bool:
        """Whether a quantised row has a single scale."""
        return self.group_size >= self.num_columns

    @cached_property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """The tensors as the kernels take them. An absent one is empty, as a kernel needs a pointer anyway."""
        optional = (self.scales, self.perm, self.row_scales)
        return self.values, *(self.values[:0] if tensor is None else tensor for tensor in optional)

    @cached_property
    def constants(self) -> dict[str, Any]:
        """The compile-time constants that describe these weights to a kernel."""
        return {
            "N": self.output_size,
            "K": self.num_columns,
            "QUANT": self.kind,
            "GROUP_SIZE": self.group_size,
            "HAS_PERM": self.perm is not None,
        }

    def embed(self, indices: torch.Tensor) -> torch.Tensor:
        """Looks up rows of the first matrix."""
        if self.kind is None or self.scales is None:
            return self.values[0].index_select(0, indices).float()
        assert self.kind != "int4pack"
        weight = QuantizedWeight(self.kind, self.values[0], self.scales[0], self.group_size, self.input_size)
        return weight.dequantize(indices)
