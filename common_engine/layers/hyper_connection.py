"""Manifold-constrained hyper-connections, which replace the one residual stream with several."""

import torch
from torch.nn import functional

from common_engine.layers.context import ModelContext
from common_engine.layers.layernorm import RMSNorm


class HyperConnection:
    """Sums the streams into a sublayer's input, and afterwards mixes them with each other and with its output.

    The weights of all three sums are computed from the streams, for each token.
    """

    def __init__(self, ctx: ModelContext, name_prefix: str, *, is_head: bool = False) -> None:
        """It reads `fn`, `base` and `scale` after `name_prefix`. The model's head only ever sums its input."""
        options = ctx.config.hf_config
        num_streams = ctx.config.num_residual_streams
        self._kernels = ctx.kernels
        self._hidden_size = ctx.config.hidden_size
        self._sinkhorn_options = (num_streams, 0 if is_head else options["hc_sinkhorn_iters"], float(options["hc_eps"]))
        self._sizes = (num_streams, num_streams, num_streams**2)
        stored_sizes = self._sizes[:1] if is_head else self._sizes
        num_rows = sum(stored_sizes)
        input_size = num_streams * self._hidden_size
        part_scales = ctx.read_parameter(f"{name_prefix}scale", len(stored_sizes))
        row_scales = torch.cat([scale.expand(size) for scale, size in zip(part_scales, stored_sizes, strict=True)])
        weight = ctx.read_parameter(f"{name_prefix}fn", num_rows, input_size) * row_scales[:, None]
        bias = ctx.read_parameter(f"{name_prefix}base", num_rows)
        # The head is padded, so that the same kernel serves it.
        padding = sum(self._sizes) - num_rows
        self._projection = ctx.kernels.create_linear(
            functional.pad(weight, (0, 0, 0, padding)), functional.pad(bias, (0, padding))
        )
        self._norm = RMSNorm(ctx, None, input_size)

    def weights(self, streams: torch.Tensor) -> torch.Tensor:
        """Takes [num_tokens, num_streams * hidden_size], and returns the weights for `collapse` and `expand`."""
        return self._kernels.hyper_connection_weights(
            self._projection(streams, norm=self._norm), *self._sinkhorn_options
        )

    def collapse(self, streams: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        pre, _, _ = weights.split(self._sizes, dim=1)
        return self._kernels.mix_streams(streams, pre, self._hidden_size)

    def expand(self, output: torch.Tensor, streams: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Returns the new streams, given the sublayer's output."""
        _, post, mixing_matrix = weights.split(self._sizes, dim=1)
        mixed = self._kernels.mix_streams(streams, mixing_matrix, self._hidden_size)
        return self._kernels.mix_streams(output, post, self._hidden_size, residual=mixed)
