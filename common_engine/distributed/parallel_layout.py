"""How tensor, pipeline and expert parallelism divide a model among a node's workers. It needs no torch."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from common_engine.config import MAX_PARALLEL_SIZE, EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.kv_cache.shard import KVShard
from common_engine.support.errors import StartupError


class ShardSlice(NamedTuple):
    """One worker's part of a weight's outputs or inputs."""

    full_size: int
    local: slice | list[int]  # A list can also reorder or repeat the outputs.

    @classmethod
    def whole(cls, size: int) -> "ShardSlice":
        return cls(size, slice(0, size))

    @property
    def local_size(self) -> int:
        return len(self.indices)

    @property
    def indices(self) -> list[int]:
        return self.local if isinstance(self.local, list) else list(range(self.full_size)[self.local])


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
        _check_pp_size(settings.pipeline_parallel_size, config)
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
        return _stages(num_layers, self.pp_size)[self.pp_rank]

    def tp_range(self, count: int) -> range:
        """This worker's share of `count` heads or experts. If they are too few, neighbouring workers hold the same."""
        first = count * self.tp_rank // self.tp_size
        return range(first, first + max(count // self.tp_size, 1))

    def tp_slice(self, count: int, unit_size: int = 1) -> ShardSlice:
        """This worker's slice of a dimension that consists of `count` indivisible units, such as heads."""
        units = self.tp_range(count)
        return ShardSlice(count * unit_size, slice(units.start * unit_size, units.stop * unit_size))

    def block_layout(self, config: ModelConfig, block_size: int) -> BlockLayout:
        return BlockLayout(config, block_size, tp_size=self.tp_size, stages=_stages(config.num_layers, self.pp_size))

    def shard(self, layout: BlockLayout) -> KVShard:
        """This worker's part of every KV block."""
        return layout.shard(self.tp_range(layout.num_slices), self.pp_rank)


def _stages(num_layers: int, pp_size: int) -> list[range]:
    """Returns each pipeline stage's layers. Their numbers differ by one at most."""
    return [range(num_layers * rank // pp_size, num_layers * (rank + 1) // pp_size) for rank in range(pp_size)]


def _check_tp_size(settings: EngineSettings, config: ModelConfig) -> None:
    sizes = {}  # by their description in the error
    if config.dense_layers:
        sizes[f"MLP of {config.intermediate_size}"] = config.intermediate_size
    if config.moe and settings.enable_expert_parallel:
        sizes[f"{config.moe.num_experts} experts"] = config.moe.num_experts
    elif config.moe:
        sizes[f"experts of {config.moe.intermediate_size}"] = config.moe.intermediate_size
    if config.moe and config.moe.shared_intermediate_size:
        sizes[f"shared expert of {config.moe.shared_intermediate_size}"] = config.moe.shared_intermediate_size
    if recurrent := config.recurrent:
        unit = "Mamba channels" if recurrent.is_mamba1 else "recurrent heads"
        sizes[f"{recurrent.num_groups} groups of {unit}"] = recurrent.num_groups
    if compressed := config.compressed_attention:
        sizes[f"{compressed.o_groups} groups of attention heads"] = compressed.o_groups
    kv_head_counts = sorted({layer.num_kv_heads for layer in config.attention if layer})
    allowed = [
        tp_size
        for tp_size in _divisors(math.gcd(config.num_heads, *sizes.values()))
        if all(count % tp_size == 0 or tp_size % count == 0 for count in kv_head_counts)
    ]
    shape = " and ".join(sizes)
    if kv_head_counts:
        shape = f"{config.num_heads} heads, {' or '.join(map(str, kv_head_counts))} KV heads and {shape}"
    _check_size("--tensor-parallel-size", settings.tensor_parallel_size, allowed=allowed, shape=shape)


def _check_pp_size(pp_size: int, config: ModelConfig) -> None:
    """A layer that uses another's keys and values, or its choice of positions, must be in the same stage."""
    sources = {index: layer.kv_source for index, layer in enumerate(config.attention) if layer}
    if config.mla and config.mla.indexer:
        indexer_layers = config.mla.indexer.layers
        sources = {index: max(layer for layer in indexer_layers if layer <= index) for index in sources}

    def is_self_contained(stage: range) -> bool:
        return all(sources.get(index) in (None, *stage) for index in stage)

    sizes = range(1, min(config.num_layers, MAX_PARALLEL_SIZE) + 1)
    allowed = [size for size in sizes if all(map(is_self_contained, _stages(config.num_layers, size)))]
    shape = f"{config.num_layers} layers"
    if len(allowed) < len(sizes):
        shape += ", some of which must share a stage"
    _check_size("--pipeline-parallel-size", pp_size, allowed=allowed, shape=shape)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, min(number, MAX_PARALLEL_SIZE) + 1) if number % size == 0]


def _check_size(flag: str, size: int, *, allowed: list[int], shape: str) -> None:
    if size not in allowed:
        choices = ", ".join(map(str, allowed))
        raise StartupError(f"{flag} {size} does not divide this model's {shape}. Choose one of: {choices}.")
