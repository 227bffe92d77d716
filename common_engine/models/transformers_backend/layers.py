"""Baton's linear layers and attention, wrapped so that transformers' modules can call them.

Under torch.compile they are opaque custom ops, each of which finds its layer in the `ForwardContext`.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from common_engine.config.model_config import ModelConfig
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.linear import ReplicatedLinear
from common_engine.models.transformers_backend.inspection import SEE_DOCS, UnsupportedModel

ATTENTION_IMPLEMENTATION = "baton"


@dataclass
class ForwardContext:
    """The state of one forward pass through transformers' module."""

    config: ModelConfig
    batch: ForwardBatch
    attention_layers: list[Attention]
    linear_modules: "list[LinearModule]"  # They are in the order of their indices.
    # A dry run gets zeros in place of Baton's kernels, so that all its operations are transformers' own.
    is_dry_run: bool = False
    num_layers_done: int = 0


# This is a context variable because not all of transformers' modules pass an extra argument on to their layers.
forward_context = ContextVar[ForwardContext | None]("forward_context", default=None)


class LinearModule(torch.nn.Module):
    def __init__(self, ctx: ModelContext, layer: ReplicatedLinear, index: int, output_size: int) -> None:
        """`index` numbers the model's linear layers from 0."""
        super().__init__()
        self.index = index
        self._layer = layer
        self._output_size = output_size
        self._kernel_dtype = getattr(torch, ctx.config.dtype)
        self.weight = torch.empty(0, device=ctx.device)  # Some modules ask for its dtype or device.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self._output_size)
        rows = x.reshape(-1, x.shape[-1])
        if torch.compiler.is_compiling():
            # The kernel would cast its input anyway, and here the cast fuses with the operation before it.
            output: torch.Tensor = _linear_op(rows.to(self._kernel_dtype), self.index, self._output_size)
        else:
            output = self.run_kernel(rows.float())
        return output.view(*x.shape[:-1], -1)

    def run_kernel(self, rows: torch.Tensor) -> torch.Tensor:
        context = forward_context.get()
        if context and context.is_dry_run:
            return rows.new_zeros(len(rows), self._output_size)
        return self._layer(rows.contiguous(), context.batch if context else None).float()


@torch.library.custom_op("baton::linear", mutates_args=())
def _linear_op(rows: torch.Tensor, index: int, output_size: int) -> torch.Tensor:
    return _current_context().linear_modules[index].run_kernel(rows).contiguous()


@_linear_op.register_fake
def _linear_output(rows: torch.Tensor, index: int, output_size: int) -> torch.Tensor:
    return rows.new_empty(rows.shape[0], output_size, dtype=torch.float32)


def _paged_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *_others: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The inputs are [1, num_heads, num_tokens, head_dim], and transformers has already applied RoPE to them."""
    _, num_heads, num_tokens, head_dim = query.shape
    # A model is compiled only once it has passed these checks eagerly.
    if not torch.compiler.is_compiling():
        context = _current_context()
        _check_is_plain_attention(module, attention_mask, options)
        _check_shapes(context.config, context.num_layers_done, [(x.shape[1], x.shape[3]) for x in (query, key, value)])
        _check_window(context.config, context.num_layers_done, options.get("sliding_window"))
    scaling = options.get("scaling")
    if scaling is not None:
        query = query * (scaling * head_dim**0.5)  # The kernels divide by that root.
    qkv = torch.cat([x[0].transpose(0, 1).float() for x in (query, key, value)], dim=1).flatten(1).contiguous()
    soft_cap = float(options.get("softcap") or 0)
    if torch.compiler.is_compiling():
        output = _attention_op(qkv, soft_cap, num_heads * head_dim)
    else:
        output = _run_next_attention(qkv, soft_cap, num_heads * head_dim)
    return output.view(1, num_tokens, num_heads, head_dim), None


def _run_next_attention(qkv: torch.Tensor, soft_cap: float, output_size: int) -> torch.Tensor:
    context = _current_context()
    attention = context.attention_layers[context.num_layers_done]
    context.num_layers_done += 1
    # A dry run sets this too, so that the worker's check of the attention kernels includes it.
    attention.logits_soft_cap = soft_cap
    if context.is_dry_run:
        return qkv.new_zeros(len(qkv), output_size)
    return attention(qkv.contiguous(), context.batch).float().contiguous()


# Each layer's input depends on the previous layer's output, so the compiler keeps these calls in order.
_attention_op = torch.library.custom_op("baton::attention", _run_next_attention, mutates_args=["qkv"])


@_attention_op.register_fake
def _attention_output(qkv: torch.Tensor, soft_cap: float, output_size: int) -> torch.Tensor:
    return qkv.new_empty(qkv.shape[0], output_size)


def _current_context() -> ForwardContext:
    context = forward_context.get()
    assert context
    return context


def _check_is_plain_attention(module: torch.nn.Module, mask: torch.Tensor | None, options: dict[str, Any]) -> None:
    if options.get("s_aux") is not None:
        raise UnsupportedModel(f"it needs attention sinks. {SEE_DOCS}")
    if not getattr(module, "is_causal", True):
        raise UnsupportedModel(f"it is an encoder, whose tokens see later ones. {SEE_DOCS}")
    if mask is not None and mask.dim() == 4 and mask.shape[1] > 1:
        raise UnsupportedModel(f"it needs a mask or bias of its own for each attention head. {SEE_DOCS}")


def _check_shapes(config: ModelConfig, layer_index: int, shapes: list[tuple[int, int]]) -> None:
    """`shapes` has the number of heads and the head size of the queries, the keys and the values."""
    if layer_index >= config.num_layers:
        raise UnsupportedModel(f"it attends more than once in each of its {config.num_layers} layers. {SEE_DOCS}")
    expected = [(heads, config.head_dim) for heads in (config.num_heads, config.num_kv_heads, config.num_kv_heads)]
    if shapes != expected:
        raise UnsupportedModel(
            f"its layer {layer_index} has query, key and value heads of {_format_shapes(shapes)}, "
            f"but its config.json implies {_format_shapes(expected)}. {SEE_DOCS}"
        )


def _check_window(config: ModelConfig, layer_index: int, sliding_window: int | None) -> None:
    expected = config.sliding_windows[layer_index]
    if sliding_window not in (None, expected):
        raise UnsupportedModel(
            f"its layer {layer_index} has a window of {sliding_window}, "
            f"but its config.json implies {expected or 'none'}. {SEE_DOCS}"
        )


def _format_shapes(shapes: list[tuple[int, int]]) -> str:
    return ", ".join(f"{num_heads}x{head_dim}" for num_heads, head_dim in shapes)


transformers.AttentionInterface.register(ATTENTION_IMPLEMENTATION, _paged_attention)
