"""Keeps LoRA adapters in the slots of one worker's linear layers."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from common_engine.kernels.interface import LoRAShape, LoRAWeights
from common_engine.layers.weights import LinearShard
from common_engine.support.errors import StartupError

_LAYER_INDEX = re.compile(r"model\.layers\.(\d+)\.")

# Returns the matrices A and B of the named projection.
LoRAReader = Callable[[str], tuple[torch.Tensor, torch.Tensor]]


class LoRAModule(Protocol):
    """An adapter's change to one projection, which is scale * B @ A."""

    @property
    def output_size(self) -> int: ...

    @property
    def input_size(self) -> int: ...

    @property
    def rank(self) -> int: ...

    @property
    def scale(self) -> float: ...


class LoRASource(Protocol):
    """An adapter whose weights can be read. common_engine/loading has the implementation."""

    name: str
    digest: str
    modules: Mapping[str, LoRAModule]  # by the projection's name

    def open(self) -> AbstractContextManager[LoRAReader]: ...


class LoRATarget(Protocol):
    """Something with slots for adapters. That is usually a `LinearKernel`."""

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None: ...


class LoRAManager:
    """Tells each linear layer how much room to keep for adapters, and later loads adapters into that room."""

    def __init__(self, adapters: Sequence[LoRASource], num_slots: int, dtype: str, runtime_rank: int = 0) -> None:
        """Every layer keeps room for `runtime_rank`, for the adapters that are not among these."""
        self.adapters = {adapter.digest: adapter for adapter in adapters}
        self._runtime_rank = runtime_rank
        self._num_slots = num_slots
        self._dtype = getattr(torch, dtype)
        self._layers: list[tuple[LinearShard, LoRATarget]] = []

    def shape_for(self, shard: LinearShard) -> LoRAShape | None:
        """Returns the room that a layer needs, or None if no adapter changes it."""
        known_ranks = [_padded_rank(shard, adapter) for adapter in self.adapters.values()]
        max_rank = max([self._runtime_rank + self._runtime_rank % 2, *known_ranks])
        if not max_rank:
            return None
        return LoRAShape(self._num_slots, max_rank, tuple(rows.local_size for rows in shard.outputs.values()))

    def register(self, shard: LinearShard, target: LoRATarget) -> None:
        self._layers.append((shard, target))

    def check_fits(self, adapter: LoRASource, layers_of_other_stages: set[int]) -> None:
        """Refuses an adapter with a module that fits no registered layer, unless another pipeline stage has it."""
        shapes = {
            name: (rows.full_size, shard.inputs.full_size)
            for shard, _ in self._layers
            for name, rows in shard.outputs.items()
        }
        for name, module in adapter.modules.items():
            shape = (module.output_size, module.input_size)
            layer_index = _LAYER_INDEX.match(name)
            is_in_another_stage = layer_index and int(layer_index[1]) in layers_of_other_stages
            if adapter.digest not in self.adapters and module.rank > self._runtime_rank:
                raise StartupError(
                    f"Cannot serve the adapter {adapter.name}: its rank is {module.rank}, "
                    f"and --max-lora-rank is {self._runtime_rank}."
                )
            if name in shapes and shapes[name] != shape:
                reason = f"its {name} has the shape {shape}, and the model's has {shapes[name]}"
            elif name not in shapes and not is_in_another_stage:
                reason = f"it changes {name}, which is not among the model's linear layers that take adapters"
            else:
                continue
            raise StartupError(f"Cannot serve the adapter {adapter.name}: {reason}. Choose one for this model.")

    def load(self, slot: int, adapter: LoRASource) -> None:
        """Loads an adapter into a slot that no step uses. Any thread may call it."""
        with adapter.open() as read:
            for shard, target in self._layers:
                target.set_lora(slot, self._merge_weights(shard, adapter, read))

    def _merge_weights(self, shard: LinearShard, adapter: LoRASource, read: LoRAReader) -> LoRAWeights | None:
        """Returns this worker's part of the adapter for one layer, with every projection padded to one rank."""
        rank = _padded_rank(shard, adapter)
        if not rank:
            return None
        merged_a = torch.zeros(len(shard.outputs), rank, shard.inputs.local_size, dtype=self._dtype)
        merged_b = [torch.zeros(rows.local_size, rank, dtype=self._dtype) for rows in shard.outputs.values()]
        for index, (name, rows) in enumerate(shard.outputs.items()):
            if module := adapter.modules.get(name):
                lora_a, lora_b = read(name)
                merged_a[index, : module.rank] = lora_a[:, shard.inputs.local]
                merged_b[index][:, : module.rank] = lora_b[rows.local].float() * module.scale
        return LoRAWeights(merged_a.flatten(0, 1), torch.cat(merged_b))


def _padded_rank(shard: LinearShard, adapter: LoRASource) -> int:
    """Returns the adapter's largest rank in a layer, rounded up to the even number that the kernels need."""
    rank = max((adapter.modules[name].rank for name in shard.outputs if name in adapter.modules), default=0)
    return rank + rank % 2
