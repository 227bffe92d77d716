"""Activation functions. A linear layer or an expert that is given an `Activation` runs it inside its kernel."""

from collections.abc import Callable

import torch

from common_engine.kernels.interface import Activation


class SiluAndMul(Activation):
    def __init__(self) -> None:
        super().__init__("silu", is_gated=True)


class GeluAndMul(Activation):
    """GELU with the tanh approximation."""

    def __init__(self) -> None:
        super().__init__("gelu_tanh", is_gated=True)


class SigmoidAndMul(Activation):
    def __init__(self) -> None:
        super().__init__("sigmoid", is_gated=True)


class SwigluOAIAndMul(Activation):
    """The clamped SwiGLU of gpt-oss."""

    def __init__(self, alpha: float, limit: float) -> None:
        super().__init__("swiglu_oai", is_gated=True, alpha=float(alpha), limit=float(limit))


class SiluAndMulWithClamp(Activation):
    def __init__(self, limit: float) -> None:
        super().__init__("clamped_silu", is_gated=True, limit=float(limit))


class GELU(Activation):
    def __init__(self) -> None:
        super().__init__("gelu")


class Tanh(Activation):
    """A soft cap of 1 is tanh, so the kernels need no function of their own for it."""

    def __init__(self) -> None:
        super().__init__("soft_cap", limit=1.0)


class ReLUSquaredActivation(Activation):
    def __init__(self) -> None:
        super().__init__("relu2")


class SoftCap(Activation):
    def __init__(self, limit: float) -> None:
        super().__init__("soft_cap", limit=float(limit))


class Scale(Activation):
    def __init__(self, factor: float) -> None:
        super().__init__("scale", alpha=float(factor))


class GatedActivation:
    """Computes `function(gate) * up` in plain torch, for a function that the kernels lack. The gate comes first."""

    is_gated = True

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._function = function

    def __call__(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self._function(gate) * up
