"""Where adapters go in one worker's part of the model."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import LinearKernel, LoRAShape, LoRAWeights
from common_engine.loading.lora import LoRAAdapter, tensor_name
from common_engine.support.digests import file_digest
from common_engine.support.errors import StartupError

_LAYER_NUMBER = re.compile(r"model\.layers\.(\d+)\.")


class Site(NamedTuple):
    """One product: the layers that are fused into it, and this worker's part of them."""

    outputs: dict[str, ShardSlice]
    inputs: ShardSlice


class Banks:
    def __init__(self, adapters: Sequence[LoRAAdapter], slots: int, dtype: str) -> None:
        self._adapters, self._slots = {adapter.digest: adapter for adapter in adapters}, slots
        self._dtype = getattr(torch, dtype)
        self._layers: list[tuple[Site, LinearKernel]] = []

    def room_at(self, site: Site) -> LoRAShape | None:
        """None if no adapter changes it."""
        rank = max((_rank_at(site, adapter) for adapter in self._adapters.values()), default=0)
        return LoRAShape(self._slots, rank, tuple(cut.own_size for cut in site.outputs.values())) if rank else None

    def attach(self, site: Site, layer: LinearKernel) -> None:
        self._layers.append((site, layer))

    def check(self, layers_elsewhere: set[int]) -> None:
        """That every part of every adapter has found its place, here or in another stage."""
        shapes = {name: (cut.size, site.inputs.size) for site, _ in self._layers for name, cut in site.outputs.items()}
        for adapter in self._adapters.values():
            for name, pair in adapter.pairs.items():
                number = _LAYER_NUMBER.match(name)
                if name in shapes and shapes[name] != (pair.outputs, pair.inputs):
                    fault = f"its {name} has the shape {pair.outputs, pair.inputs}, and the model's has {shapes[name]}"
                elif name not in shapes and not (number and int(number[1]) in layers_elsewhere):
                    fault = f"it changes {name}, which is not among the model's linear layers that take adapters"
                else:
                    continue
                raise StartupError(f"Cannot serve the adapter {adapter.name}: {fault}. Choose one for this model.")

    def load(self, slot: int, digest: str) -> None:
        """Any thread may call it, for a slot that no step uses."""
        adapter = self._adapters[digest]
        _check_unchanged(adapter)
        # One tensor at a time, so that other threads get their turns. A mapped file that shrank would end the process.
        with safe_open(adapter.path, framework="pt", backend="pread") as file:
            for site, layer in self._layers:
                layer.set_lora(slot, self._low_rank(site, adapter, file))
        _check_unchanged(adapter)

    def _low_rank(self, site: Site, adapter: LoRAAdapter, file: Any) -> LoRAWeights | None:
        if not (rank := _rank_at(site, adapter)):
            return None
        down = torch.zeros(len(site.outputs), rank, site.inputs.own_size, dtype=self._dtype)
        ups = [torch.zeros(cut.own_size, rank, dtype=self._dtype) for cut in site.outputs.values()]
        for part, (name, cut) in enumerate(site.outputs.items()):
            if pair := adapter.pairs.get(name):
                down[part, : pair.rank] = _finite(adapter, file, tensor_name(name, "A"))[:, site.inputs.own]
                up = _finite(adapter, file, tensor_name(name, "B"))
                ups[part][:, : pair.rank] = up[cut.own].float() * pair.scale
        return LoRAWeights(down.flatten(0, 1), torch.cat(ups))


def _check_unchanged(adapter: LoRAAdapter) -> None:
    """Its KV is keyed by the content that the node announced."""
    if file_digest(adapter.path) != adapter.file_digest:
        raise StartupError(f"{adapter.path} has changed since this node started. Restart the node to serve it.")


def _finite(adapter: LoRAAdapter, file: Any, name: str) -> torch.Tensor:
    tensor: torch.Tensor = file.get_tensor(name)
    if not tensor.float().sum().isfinite():
        raise StartupError(f"Cannot serve the adapter {adapter.name}: {name} is not finite. Train it again.")
    return tensor


def _rank_at(site: Site, adapter: LoRAAdapter) -> int:
    rank = max((adapter.pairs[name].rank for name in site.outputs if name in adapter.pairs), default=0)
    return rank + rank % 2
