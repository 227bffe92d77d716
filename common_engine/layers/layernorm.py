"""Normalisation layers."""

import torch

from common_engine.kernels.interface import RMSNormParams
from common_engine.layers.context import ModelContext


class RMSNorm(RMSNormParams):
    """Call it, or pass it as a linear layer's `norm=` to run it inside that layer's kernel."""

    def __init__(
        self,
        ctx: ModelContext,
        prefix: str | None,
        size: int,
        *,
        eps: float | None = None,
        weight_offset: float = 0,
        num_heads: int = 1,
    ) -> None:
        """With no `prefix` it has no weight. `weight_offset` is added to the stored weight, as in Gemma.

        `eps` defaults to the config's `rms_norm_eps`. With `num_heads`, a row has that many heads of `size` values,
        each of which is normalised by itself. Such a norm cannot be passed as `norm=`.
        """
        weight = ctx.read_parameter(f"{prefix}.weight", size) if prefix else torch.ones(size, device=ctx.device)
        if weight_offset:
            weight += weight_offset
        super().__init__(weight.repeat(num_heads), float(ctx.config.hf_config["rms_norm_eps"] if eps is None else eps))
        self._kernels = ctx.kernels
        self._size = size

    def __call__(self, x: torch.Tensor, *, residual: torch.Tensor | None = None) -> torch.Tensor:
        """With a `residual`, it adds its output to the residual in place and returns that."""
        return self._kernels.normalize(x, self, group_size=self._size, out=residual, add_to_out=residual is not None)

    def in_place(self, x: torch.Tensor) -> None:
        self._kernels.normalize(x, self, group_size=self._size, out=x)


class LayerNorm:
    def __init__(self, ctx: ModelContext, prefix: str, size: int, *, eps: float) -> None:
        self._kernels = ctx.kernels
        self._params = RMSNormParams(ctx.read_parameter(f"{prefix}.weight", size), float(eps))
        self._bias = ctx.read_parameter(f"{prefix}.bias", size)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._kernels.normalize(x, self._params, bias=self._bias)

    def in_place(self, x: torch.Tensor) -> torch.Tensor:
        return self._kernels.normalize(x, self._params, bias=self._bias, out=x)


class RMSNormAcrossHeads:
    """One norm over all the heads of a projection, which tensor parallelism spreads over the workers."""

    def __init__(self, ctx: ModelContext, prefix: str, num_heads: int, head_dim: int) -> None:
        self._norm = RMSNorm(ctx, prefix, num_heads * head_dim)
        self._columns = ctx.parallel.tp_slice(num_heads, head_dim).local
        self._tp_group = ctx.process_group if ctx.parallel.tp_size > 1 else None
        self._workers_per_head = max(ctx.parallel.tp_size // num_heads, 1)

    def in_place(self, x: torch.Tensor) -> None:
        """Takes this worker's heads."""
        if self._tp_group is None:
            self._norm.in_place(x)
            return
        distinct_parts = self._tp_group.all_gather(x.contiguous())[:: self._workers_per_head]
        all_heads = distinct_parts.transpose(0, 1).flatten(1)
        x.copy_(self._norm(all_heads)[:, self._columns])
