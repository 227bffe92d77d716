"""Baton's linear layers and paged attention, in the shapes that transformers' modules call."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from common_engine.config.model_config import ModelConfig
from common_engine.kernels.interface import LinearKernel, PagedAttention
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.models.transformers_backend.inspection import ADVICE, Unfit

PAGED_ATTENTION = "baton"


@dataclass
class Pass:
    """One run through the layers."""

    config: ModelConfig
    batch: ForwardBatch
    attention: PagedAttention
    rotary: torch.Tensor
    windows: tuple[int, ...]  # the config's, but for the trial at the start
    layers_done: int = 0


# The modules in between are not ours, and not all of them hand on an argument.
current_pass = ContextVar[Pass | None]("current_pass", default=None)


class PluggedLinear(torch.nn.Module):
    def __init__(self, layer: LinearKernel, outputs: int, place: torch.device, *, takes_adapters: bool) -> None:
        super().__init__()
        self._layer, self._outputs, self._takes_adapters = layer, outputs, takes_adapters
        self.weight = torch.empty(0, device=place)  # some modules ask for its type or device

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self._outputs)
        slots = own.batch.slots if self._takes_adapters and (own := current_pass.get()) else None
        return self._layer(x.reshape(-1, x.shape[-1]).float().contiguous(), lora_indices=slots).view(*x.shape[:-1], -1)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *_: Any,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """They are [1, heads, rows, head size], and have their positions in them already."""
    own = current_pass.get()
    assert own
    config, layer, runs = own.config, own.layers_done, own.batch.runs
    _check_kind(module, attention_mask, options)
    _check_sizes(config, layer, [(each.shape[1], each.shape[3]) for each in (query, key, value)], options)
    own.layers_done += 1
    if (scaling := options.get("scaling")) is not None:
        query = query * (scaling * config.head_size**0.5)  # the kernels divide by that root
    qkv = torch.cat([each[0].transpose(0, 1).float() for each in (query, key, value)], dim=1).flatten(1).contiguous()
    own.attention.rotate_and_store(qkv, layer, runs, own.rotary)
    out = own.attention.attend(qkv, layer, runs, own.windows[layer], float(options.get("softcap") or 0))
    return out.float().view(1, len(qkv), config.heads, config.head_size), None


def _check_kind(module: torch.nn.Module, mask: torch.Tensor | None, options: dict[str, Any]) -> None:
    if options.get("s_aux") is not None:
        raise Unfit(f"it needs attention sinks. {ADVICE}")
    if not getattr(module, "is_causal", True):
        raise Unfit(f"it is an encoder, whose tokens see later ones. {ADVICE}")
    if mask is not None and mask.dim() == 4 and mask.shape[1] > 1:
        raise Unfit(f"it needs a mask or bias of its own for each attention head. {ADVICE}")


def _check_sizes(config: ModelConfig, layer: int, shapes: list[tuple[int, int]], options: dict[str, Any]) -> None:
    expected = [(heads, config.head_size) for heads in (config.heads, config.kv_heads, config.kv_heads)]
    if layer >= config.layers:
        fault = f"it attends more than once in each of its {config.layers} layers"
    elif shapes != expected:
        has, implied = (", ".join(f"{heads}x{size}" for heads, size in each) for each in (shapes, expected))
        fault = f"its layer {layer} has query, key and value heads of {has}, but its config.json implies {implied}"
    elif (window := options.get("sliding_window")) not in (None, config.windows[layer]):
        fault = (
            f"its layer {layer} has a window of {window}, but its config.json implies {config.windows[layer] or 'none'}"
        )
    else:
        return
    raise Unfit(f"{fault}. {ADVICE}")


transformers.AttentionInterface.register(PAGED_ATTENTION, _attend)
