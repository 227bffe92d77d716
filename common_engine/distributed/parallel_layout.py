"""How tensor, pipeline, data and expert parallelism divide a model among a node's workers. It needs no torch."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from common_engine.config import MAX_PARALLEL_SIZE, EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.distributed.expert_placement import initial_placement
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.kv_cache.shard import KVShard
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv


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
    """One worker's place among `pp_size` pipeline stages, each of which has `tp_size` tensor-parallel workers.

    With data parallelism there are `dp_size` such sets of workers, which share only their experts.
    """

    tp_size: int = 1
    pp_size: int = 1
    rank: int = 0  # among the workers of its data-parallel rank
    expert_parallel: bool = False  # Each worker holds whole experts, and not a slice of every expert.
    dp_size: int = 1
    dp_rank: int = 0
    enable_eplb: bool = False
    num_redundant_experts: int = 0  # the slots of each layer that hold further copies of experts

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
            dp_size=settings.data_parallel_size,
            enable_eplb=settings.enable_eplb,
            num_redundant_experts=_num_redundant_experts(settings, config),
        )

    @property
    def ranks(self) -> list["ParallelLayout"]:
        """The layouts of all the workers of this data-parallel rank."""
        return [replace(self, rank=rank) for rank in range(self.tp_size * self.pp_size)]

    @property
    def num_workers(self) -> int:
        """The number of workers in all the data-parallel ranks."""
        return self.dp_size * self.pp_size * self.tp_size

    @property
    def global_rank(self) -> int:
        return self.dp_rank * self.pp_size * self.tp_size + self.rank

    def at_global_rank(self, global_rank: int) -> "ParallelLayout":
        dp_rank, rank = divmod(global_rank, self.pp_size * self.tp_size)
        return replace(self, dp_rank=dp_rank, rank=rank)

    def ranks_of_stage(self, pp_rank: int) -> list[int]:
        """The global ranks of a pipeline stage's workers, in the order of their `ep_rank`."""
        return [rank for rank in range(self.num_workers) if self.at_global_rank(rank).pp_rank == pp_rank]

    @property
    def ep_size(self) -> int:
        """The number of workers over which a layer's whole experts are spread."""
        return self.dp_size * self.tp_size if self.expert_parallel else 1

    @property
    def ep_rank(self) -> int:
        return self.dp_rank * self.tp_size + self.tp_rank if self.expert_parallel else 0

    def local_experts(self, num_experts: int) -> list[int]:
        """The experts that this worker loads, whole or in part."""
        placement = initial_placement(num_experts, num_experts + self.num_redundant_experts)
        experts: list[int] = placement.reshape(self.ep_size, -1)[self.ep_rank].tolist()
        return experts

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
        """This worker's share of `count` heads. If they are too few, neighbouring workers hold the same."""
        first = count * self.tp_rank // self.tp_size
        return range(first, first + max(count // self.tp_size, 1))

    def tp_slice(self, count: int, unit_size: int = 1) -> ShardSlice:
        """This worker's slice of a dimension that consists of `count` indivisible units, such as heads."""
        units = self.tp_range(count)
        return ShardSlice(count * unit_size, slice(units.start * unit_size, units.stop * unit_size))

    def padded_tp_slice(self, size: int) -> ShardSlice:
        """This worker's slice of a dimension of any size. The last index pads it, for an all-gather."""
        share = cdiv(size, self.tp_size)
        first = self.tp_rank * share
        if first + share <= size:
            return ShardSlice(size, slice(first, first + share))
        return ShardSlice(size, [min(index, size - 1) for index in range(first, first + share)])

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
    if config.moe and settings.enable_expert_parallel and not settings.enable_eplb:
        sizes[f"{config.moe.num_experts} experts"] = config.moe.num_experts
    elif config.moe and not settings.enable_expert_parallel:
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


def _num_redundant_experts(settings: EngineSettings, config: ModelConfig) -> int:
    """Every expert-parallel worker must get as many slots."""
    if not config.moe or not settings.enable_expert_parallel:
        return 0
    num_experts = config.moe.num_experts
    ep_size = settings.expert_parallel_size
    num_to_fill_up = -num_experts % ep_size
    if not settings.enable_eplb:
        if num_to_fill_up:
            raise StartupError(
                f"--data-parallel-size times --tensor-parallel-size is {ep_size}, which does not divide this model's "
                f"{num_experts} experts. Change one, or add --enable-eplb, which fills the slots up with copies."
            )
        return 0
    if settings.num_redundant_experts is None:
        return num_to_fill_up + ep_size
    most = num_experts * (ep_size - 1)
    if settings.num_redundant_experts not in range(num_to_fill_up, most + 1, ep_size):
        choices = f"{num_to_fill_up} plus a multiple" if num_to_fill_up else "a multiple"
        raise StartupError(
            f"--num-redundant-experts is {settings.num_redundant_experts}, but {ep_size} workers must share those and "
            f"{num_experts} experts evenly. Choose {choices} of {ep_size}, up to {most}."
        )
    return settings.num_redundant_experts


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
