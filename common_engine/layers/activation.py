"""The activations of gated MLPs."""

from collections.abc import Callable

import torch
from torch.nn import functional


class GatedActivation:
    """Computes `function(gate) * up` in plain torch, where the input has the gate in its first half."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._function = function

    def __call__(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self._function(gate) * up


class SiluAndMul(GatedActivation):
    """SwiGLU's activation. The layers that are given one run it inside their fused kernel."""

    def __init__(self) -> None:
        super().__init__(functional.silu)


def is_fused(activation: GatedActivation | None) -> bool:
    """Says whether the kernels have this activation. A subclass may compute anything, so it does not count."""
    return type(activation) is SiluAndMul
