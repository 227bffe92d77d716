"""Normalisation layers."""

import torch
from torch.nn import functional

from common_engine.kernels.interface import RMSNormParams
from common_engine.layers.context import ModelContext


class RMSNorm(RMSNormParams):
    """Pass it as a linear layer's `norm=` to run it inside that layer's kernel. Calling it runs it in plain torch."""

    def __init__(
        self, ctx: ModelContext, prefix: str, size: int, *, eps: float | None = None, weight_offset: float = 0
    ) -> None:
        """`eps` defaults to the config's `rms_norm_eps`. `weight_offset` is added to the stored weight, as in Gemma."""
        weight = ctx.read_parameter(f"{prefix}.weight", size)
        if weight_offset:
            weight += weight_offset
        super().__init__(weight, float(ctx.config.hf_config["rms_norm_eps"] if eps is None else eps))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)
