"""Activations, norms and RoPE in plain torch."""

from collections.abc import Callable, Iterator

import torch
from torch.nn import functional

from common_engine.kernels.interface import Activation, AttentionMetadata, RMSNormParams

_FUNCTIONS: dict[str, Callable[[torch.Tensor, Activation], torch.Tensor]] = {
    "silu": lambda x, _: functional.silu(x),
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "sigmoid": lambda x, _: x.sigmoid(),
    "relu": lambda x, _: x.relu(),
    "relu2": lambda x, _: x.relu().square(),
    "swiglu_oai": lambda x, activation: x * (activation.alpha * x).sigmoid(),
    "clamped_silu": lambda x, _: functional.silu(x),
    "soft_cap": lambda x, activation: activation.limit * (x / activation.limit).tanh(),
    "scale": lambda x, activation: activation.alpha * x,
}


def activate(
    x: torch.Tensor, activation: Activation, *, up: torch.Tensor | None = None, residual: torch.Tensor | None = None
) -> torch.Tensor:
    if activation.function in ("swiglu_oai", "clamped_silu"):
        assert up is not None
        x = x.clamp(max=activation.limit)
        up = up.clamp(-activation.limit, activation.limit)
        if activation.function == "swiglu_oai":
            up = up + 1
    out = _FUNCTIONS[activation.function](x, activation)
    if up is not None:
        out = out * up
    return out if residual is None else residual.add_(out)


def normalize(
    x: torch.Tensor,
    norm: RMSNormParams,
    *,
    group_size: int = 0,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    add_to_out: bool = False,
) -> torch.Tensor:
    groups = x.unflatten(1, (-1, group_size or x.shape[1]))
    if bias is None:
        result = functional.rms_norm(groups, groups.shape[-1:], eps=norm.eps).flatten(1) * norm.weight
    else:
        result = functional.layer_norm(groups, groups.shape[-1:], eps=norm.eps).flatten(1) * norm.weight + bias
    if out is None:
        return result
    return out.add_(result) if add_to_out else out.copy_(result)


def rotate(
    x: torch.Tensor,
    head_dim: int,
    metadata: AttentionMetadata,
    cos_sin_cache: torch.Tensor,
    *,
    position_step: int = 1,
    inverse: bool = False,
) -> None:
    for rows, positions, _ in each_span(metadata):
        cos_sin = cos_sin_cache[positions - positions % position_step]
        if inverse:
            cos_sin[:, cos_sin.shape[1] // 2 :] *= -1
        rotate_heads(x[rows].unflatten(1, (-1, head_dim)), cos_sin)


def rotate_heads(heads: torch.Tensor, cos_sin: torch.Tensor) -> None:
    """Rotates [num_tokens, num_heads, head_dim] in place, given each token's row of the RoPE table."""
    rotated = heads[..., : cos_sin.shape[1]]
    x1, x2 = rotated.tensor_split(2, dim=-1)
    cos, sin = cos_sin[:, None].tensor_split(2, dim=-1)
    rotated.copy_(torch.cat((x1 * cos - x2 * sin, x2 * cos + x1 * sin), dim=-1))


def each_span(metadata: AttentionMetadata) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """Yields each span's rows, their positions, and the tables from its own on."""
    for first_row, num_rows, first_position, table_offset in metadata.spans.tolist():
        positions = torch.arange(first_position, first_position + num_rows, device=metadata.spans.device)
        yield slice(first_row, first_row + num_rows), positions, metadata.block_tables[table_offset:].long()
