"""Baton's linear layers and attention, wrapped so that transformers' modules can call them."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from common_engine.config.model_config import ModelConfig
from common_engine.layers.attention import Attention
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
    num_layers_done: int = 0


# This is a context variable because not all of transformers' modules pass an extra argument on to their layers.
forward_context = ContextVar[ForwardContext | None]("forward_context", default=None)


class LinearModule(torch.nn.Module):
    def __init__(self, layer: ReplicatedLinear, output_size: int, device: torch.device) -> None:
        super().__init__()
        self._layer = layer
        self._output_size = output_size
        self.weight = torch.empty(0, device=device)  # Some modules ask for its dtype or device.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self._output_size)
        rows = x.reshape(-1, x.shape[-1]).float().contiguous()
        context = forward_context.get()
        output = self._layer(rows, context.batch if context else None)
        return output.view(*x.shape[:-1], -1)


def _paged_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *_: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The inputs are [1, num_heads, num_tokens, head_dim], and transformers has already applied RoPE to them."""
    context = forward_context.get()
    assert context
    config = context.config
    layer_index = context.num_layers_done
    _check_is_plain_attention(module, attention_mask, options)
    _check_shapes(config, layer_index, [(x.shape[1], x.shape[3]) for x in (query, key, value)])
    _check_window(config, layer_index, options.get("sliding_window"))
    context.num_layers_done += 1
    scaling = options.get("scaling")
    if scaling is not None:
        query = query * (scaling * config.head_dim**0.5)  # The kernels divide by that root.
    qkv = torch.cat([x[0].transpose(0, 1).float() for x in (query, key, value)], dim=1).flatten(1).contiguous()
    attention = context.attention_layers[layer_index]
    attention.logits_soft_cap = float(options.get("softcap") or 0)
    output = attention(qkv, context.batch)
    return output.float().view(1, len(qkv), config.num_heads, config.head_dim), None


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
