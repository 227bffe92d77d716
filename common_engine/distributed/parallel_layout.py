"""How a model is divided among a node's workers. It needs no torch."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from common_engine.config import MOST_PARALLEL, EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.kv_cache.shard import KVShard
from common_engine.support.errors import StartupError


class ShardSlice(NamedTuple):
    """One worker's part of a weight's outputs or inputs."""

    size: int  # of the whole
    own: slice

    @classmethod
    def whole(cls, size: int) -> "ShardSlice":
        return cls(size, slice(0, size))

    @property
    def own_size(self) -> int:
        return len(range(self.size)[self.own])


@dataclass(frozen=True)
class ParallelLayout:
    """Each stage of the pipeline has consecutive layers, and `width` workers that share out every layer."""

    width: int = 1
    stages: int = 1
    rank: int = 0
    by_expert: bool = False  # the workers hold whole experts, and not a part of each

    @classmethod
    def of(cls, settings: EngineSettings, config: ModelConfig) -> "ParallelLayout":
        experts, by_expert = config.experts, settings.enable_expert_parallel
        if config.hosted and settings.workers > 1:
            raise StartupError(
                f"{config.architecture} runs as transformers' own module, which cannot be split. "
                "Drop --tensor-parallel-size and --pipeline-parallel-size."
            )
        if by_expert and not experts:
            raise StartupError(
                "--enable-expert-parallel is for a native family with experts, such as Mixtral. Drop it."
            )
        shared = {f"MLP of {config.intermediate_size}": config.intermediate_size} if config.dense_layers else {}
        if experts:
            shared |= (
                {f"{experts.count} experts": experts.count}
                if by_expert
                else {f"experts of {experts.size}": experts.size}
            )
        widths = [
            width
            for width in _divisors(math.gcd(config.heads, *shared.values()))
            if config.kv_heads % width == 0 or width % config.kv_heads == 0
        ]
        shape = f"{config.heads} heads, {config.kv_heads} KV heads and {' and '.join(shared)}"
        _check("--tensor-parallel-size", settings.tensor_parallel_size, widths, shape)
        stages, layers = settings.pipeline_parallel_size, config.layers
        _check("--pipeline-parallel-size", stages, _divisors(layers), f"{layers} layers")
        return cls(settings.tensor_parallel_size, stages, by_expert=by_expert)

    @property
    def ranks(self) -> list["ParallelLayout"]:
        return [replace(self, rank=rank) for rank in range(self.width * self.stages)]

    @property
    def stage(self) -> int:
        return self.rank // self.width

    @property
    def index(self) -> int:
        """Within its stage."""
        return self.rank % self.width

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, count: int) -> range:
        return range(count * self.stage // self.stages, count * (self.stage + 1) // self.stages)

    def units(self, count: int) -> range:
        """This worker's heads, or other units. If they are too few, neighbouring workers hold the same one."""
        first = count * self.index // self.width
        return range(first, first + max(count // self.width, 1))

    def cut(self, units: int, unit_size: int = 1) -> ShardSlice:
        own = self.units(units)
        return ShardSlice(units * unit_size, slice(own.start * unit_size, own.stop * unit_size))

    def shard(self, config: ModelConfig) -> KVShard:
        heads, layers = self.units(config.kv_heads), self.layers(config.layers)
        return KVShard(heads.start, len(heads), layers.start, len(layers))


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, min(number, MOST_PARALLEL) + 1) if number % size == 0]


def _check(flag: str, size: int, sizes: list[int], shape: str) -> None:
    if size not in sizes:
        choices = ", ".join(map(str, sizes))
        raise StartupError(f"{flag} {size} does not divide this model's {shape}. Choose one of: {choices}.")
