"""How tensor, pipeline and expert parallelism divide a model among a node's workers. It needs no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from common_engine.config import MAX_PARALLEL_SIZE, EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.kv_cache.shard import KVShard
from common_engine.kv_cache.spec import KVCacheGroup, num_layers_per_block
from common_engine.support.errors import StartupError


class ShardSlice(NamedTuple):
    """One worker's part of a weight's outputs or inputs."""

    full_size: int
    local: slice

    @classmethod
    def whole(cls, size: int) -> "ShardSlice":
        return cls(size, slice(0, size))

    @property
    def local_size(self) -> int:
        return len(range(self.full_size)[self.local])


@dataclass(frozen=True)
class ParallelLayout:
    """One worker's place among `pp_size` pipeline stages, each of which has `tp_size` tensor-parallel workers."""

    tp_size: int = 1
    pp_size: int = 1
    rank: int = 0
    expert_parallel: bool = False  # Each worker holds whole experts, and not a slice of every expert.

    @classmethod
    def of(cls, settings: EngineSettings, config: ModelConfig) -> "ParallelLayout":
        """Returns the layout of rank 0. Raises StartupError if the settings cannot divide this model."""
        if config.transformers_backend and settings.world_size > 1:
            raise StartupError(
                f"{config.architecture} runs on the Transformers backend, which has no tensor or pipeline parallelism. "
                "Drop --tensor-parallel-size and --pipeline-parallel-size."
            )
        if settings.enable_expert_parallel and not config.moe:
            raise StartupError("--enable-expert-parallel is for a native model with experts, such as Mixtral. Drop it.")
        _check_tp_size(settings, config)
        _check_size(
            "--pipeline-parallel-size",
            settings.pipeline_parallel_size,
            allowed=_divisors(config.num_layers),
            shape=f"{config.num_layers} layers",
        )
        return cls(
            tp_size=settings.tensor_parallel_size,
            pp_size=settings.pipeline_parallel_size,
            expert_parallel=settings.enable_expert_parallel,
        )

    @property
    def ranks(self) -> list["ParallelLayout"]:
        """The layouts of all the node's workers."""
        return [replace(self, rank=rank) for rank in range(self.tp_size * self.pp_size)]

    @property
    def pp_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def is_first(self) -> bool:
        """Whether this worker is in the first pipeline stage."""
        return self.pp_rank == 0

    @property
    def is_last(self) -> bool:
        """Whether this worker is in the last pipeline stage."""
        return self.pp_rank == self.pp_size - 1

    def local_layers(self, num_layers: int) -> range:
        """The layers of this worker's pipeline stage."""
        return range(num_layers * self.pp_rank // self.pp_size, num_layers * (self.pp_rank + 1) // self.pp_size)

    def tp_range(self, count: int) -> range:
        """This worker's share of `count` heads or experts. If they are too few, neighbouring workers hold the same."""
        first = count * self.tp_rank // self.tp_size
        return range(first, first + max(count // self.tp_size, 1))

    def tp_slice(self, count: int, unit_size: int = 1) -> ShardSlice:
        """This worker's slice of a dimension that consists of `count` indivisible units, such as heads."""
        units = self.tp_range(count)
        return ShardSlice(count * unit_size, slice(units.start * unit_size, units.stop * unit_size))

    def shard(self, config: ModelConfig, groups: Sequence[KVCacheGroup]) -> KVShard:
        """This worker's part of every KV block."""
        kv_heads = self.tp_range(config.num_kv_heads)
        layers = self.local_layers(num_layers_per_block(groups))
        return KVShard(kv_heads.start, len(kv_heads), layers.start, len(layers))


def _check_tp_size(settings: EngineSettings, config: ModelConfig) -> None:
    mlp_sizes = {}  # by their description in the error
    if config.num_dense_layers:
        mlp_sizes[f"MLP of {config.intermediate_size}"] = config.intermediate_size
    if config.moe and settings.enable_expert_parallel:
        mlp_sizes[f"{config.moe.num_experts} experts"] = config.moe.num_experts
    elif config.moe:
        mlp_sizes[f"experts of {config.moe.intermediate_size}"] = config.moe.intermediate_size
    allowed = [
        tp_size
        for tp_size in _divisors(math.gcd(config.num_heads, *mlp_sizes.values()))
        if config.num_kv_heads % tp_size == 0 or tp_size % config.num_kv_heads == 0
    ]
    shape = f"{config.num_heads} heads, {config.num_kv_heads} KV heads and {' and '.join(mlp_sizes)}"
    _check_size("--tensor-parallel-size", settings.tensor_parallel_size, allowed=allowed, shape=shape)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, min(number, MAX_PARALLEL_SIZE) + 1) if number % size == 0]


def _check_size(flag: str, size: int, *, allowed: list[int], shape: str) -> None:
    if size not in allowed:
        choices = ", ".join(map(str, allowed))
        raise StartupError(f"{flag} {size} does not divide this model's {shape}. Choose one of: {choices}.")
