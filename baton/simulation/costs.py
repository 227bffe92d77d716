"""The step times and capacity of a simulated node, as a real node has measured or as a GPU's data sheet implies."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from baton.cli.client import check, connect, without_credentials
from baton.config import ClientSettings
from baton.simulation.config import CostSettings, GpuSettings
from baton.simulation.step_cost import FITTED_EFFICIENCY, Efficiency, StepCost
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.config.model_size import ModelSize
from common_engine.config.scheduler import gpu_batch_limits
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.kv_cache.spec import KVCacheConfig
from common_engine.loading.model_config import read_config
from common_engine.protocol.membership import Role
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv
from common_engine.worker.memory_plan import MemoryPlan
from router.placement.node_costs import Capacity, NodeCosts

POOLS: tuple[Role, ...] = ("prefill", "decode")


@dataclass(frozen=True, kw_only=True)
class SimulatedCosts(NodeCosts):
    """What a router can know of a node, and what else it takes to simulate one."""

    kv_cache: KVCacheConfig
    num_gpus: int = 0  # This is 0 if the costs were measured.
    memory_share_for_kv: float = 0  # the share of a GPU's usable memory that the weights leave
    request_seconds: float = 0  # A request spends this long on its way, before it is placed.
    expert_seconds_per_token: float = 0  # The data-parallel ranks share this part of `step_time.per_token`.

    def with_limits(self, max_num_seqs: int | None, max_num_batched_tokens: int | None) -> "SimulatedCosts":
        capacity = dataclasses.replace(
            self.capacity,
            max_num_seqs=max_num_seqs or self.capacity.max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens or self.capacity.max_num_batched_tokens,
        )
        return dataclasses.replace(self, capacity=capacity)

    def can_exchange_kv_with(self, other: "SimulatedCosts") -> bool:
        is_grouped_alike = self.kv_cache.grouping == other.kv_cache.grouping
        return is_grouped_alike and self.kv_cache.block_size == other.kv_cache.block_size


def costs_by_role(settings: CostSettings) -> dict[str, SimulatedCosts]:
    """Returns the costs of a "prefill" and of a "decode" node."""
    if settings.costs:
        measured = _read_measured_costs(settings.costs, settings.costs_router)
        return {role: _adapt_measured_costs(measured[role], settings.for_pool(role)) for role in POOLS}
    config = read_model(settings)
    decode = _pool_costs(config, settings, "decode")
    prefill = _pool_costs(config, settings, "prefill") if settings.may_have_prefill_nodes else decode
    if not prefill.can_exchange_kv_with(decode):
        raise StartupError(
            "At these parallel sizes the two pools lay out this model's KV blocks differently, and could exchange "
            "none. Give both the same tensor-parallel and pipeline-parallel size."
        )
    return as_pair(prefill, decode)


def as_pair(prefill: SimulatedCosts, decode: SimulatedCosts) -> dict[str, SimulatedCosts]:
    """A transfer between two pools is as slow as the one whose GPUs each hold more of a block."""
    block_seconds = max(prefill.capacity.peer_block_seconds, decode.capacity.peer_block_seconds)
    capacity = dataclasses.replace(decode.capacity, peer_block_seconds=block_seconds)
    return {"prefill": prefill, "decode": dataclasses.replace(decode, capacity=capacity)}


def read_model(settings: GpuSettings) -> ModelConfig:
    config = read_config(Checkpoint.open(settings), settings)
    config.require_decoder("A simulation")
    return config


def derive_costs(
    config: ModelConfig, settings: CostSettings, efficiency: Efficiency = FITTED_EFFICIENCY
) -> SimulatedCosts:
    """Raises a StartupError wherever a real node would: if the model cannot be sharded so, or does not fit."""
    gpu = settings.gpu_spec
    engine_settings = _engine_settings(settings)
    memory = MemoryPlan(engine_settings, config, block_size=settings.block_size)
    parallel = memory.parallel
    layout = memory.layout
    largest_stage_share = cdiv(config.num_layers, parallel.pp_size) / config.num_layers
    weight_bytes = memory.weight_bytes * largest_stage_share / parallel.tp_size
    # A data sheet understates the memory, in GB, by about as much as CUDA and the activations take.
    usable_bytes = gpu.memory_gb * 1e9 * settings.gpu_memory_utilization
    if weight_bytes >= usable_bytes:
        raise StartupError(
            f"{settings.model} does not fit: its weights would take {weight_bytes / 1e9:.0f} GB of each GPU's "
            f"{usable_bytes / 1e9:.0f}. Spread it over more GPUs, or choose a larger one."
        )
    num_blocks = memory.blocks_on_gpus(round(usable_bytes - weight_bytes)) * len(layout.groups)
    kv_cache = KVCacheConfig(
        num_blocks, layout.block_size, layout.groups, memory.num_state_slots, layout.parallel_variant
    )
    shard = parallel.shard(layout)
    # Of a long prompt, nearly all that moves is the blocks of the prefix groups. Each GPU moves its own part.
    transfer_bytes = kv_cache.num_prefix_groups * shard.num_pages * layout.page_bytes
    capacity = Capacity(
        block_size=layout.block_size,
        blocks=kv_cache.num_blocks_per_group,
        max_num_seqs=engine_settings.max_num_seqs,
        max_num_batched_tokens=engine_settings.max_num_batched_tokens,
        peer_block_seconds=transfer_bytes / (settings.link_gb_per_s * 1e9),
        state_blocks=kv_cache.state_blocks_per_sequence,
    )
    step_cost = derive_step_cost(config, settings, efficiency)
    return SimulatedCosts(
        step_time=step_cost.step_time(),
        capacity=capacity,
        max_model_len=memory.max_model_len,
        pp_size=parallel.pp_size,
        dp_size=parallel.dp_size,
        kv_cache=kv_cache,
        num_gpus=parallel.num_workers,
        memory_share_for_kv=1 - weight_bytes / usable_bytes,
        request_seconds=efficiency.request_seconds,
        expert_seconds_per_token=step_cost.expert_seconds_per_token(),
    )


def derive_step_cost(config: ModelConfig, settings: CostSettings, efficiency: Efficiency) -> StepCost:
    engine_settings = _engine_settings(settings)
    parallel = ParallelLayout.of(engine_settings, config)
    layout = parallel.block_layout(config, engine_settings.block_size)
    kv_share = parallel.shard(layout).num_slices / layout.num_slices
    return StepCost(ModelSize(config), parallel, kv_share, settings.gpu_spec, efficiency)


def _pool_costs(config: ModelConfig, settings: CostSettings, role: str) -> SimulatedCosts:
    try:
        return derive_costs(config, settings.for_pool(role))
    except StartupError as error:
        raise StartupError(f"In the {role} pool, {error}" if settings.has_unlike_pools else str(error)) from None


def _engine_settings(settings: CostSettings) -> EngineSettings:
    gpu = settings.gpu_spec
    defaults = gpu_batch_limits(gpu.name, gpu.memory_gb * 1e9)._asdict()
    given = {name: value for name, value in settings.shared_with(EngineSettings).items() if value is not None}
    given.pop("block_size", None)
    return EngineSettings(**defaults | given, device="cuda")


def _read_measured_costs(source: str, router: ClientSettings | None) -> dict[str, NodeCosts]:
    advice = "Give --costs a router's URL, or its /cluster saved while a decode node is ready."
    try:
        listed = json.loads(_read_cluster_json(source, router))["nodes"]
        nodes = {node["role"]: node for node in listed if node["state"] == "ready"}
        chosen = {"decode": nodes["decode"], "prefill": nodes.get("prefill", nodes["decode"])}
        return {role: NodeCosts.of(node) for role, node in chosen.items()}
    except OSError as error:
        raise StartupError(f"Cannot read {source}: {error.strerror}. {advice}") from None
    except (ValueError, KeyError, TypeError):
        raise StartupError(
            f"{without_credentials(source)} lists no ready decode node with its costs. {advice}"
        ) from None


def _read_cluster_json(source: str, router: ClientSettings | None) -> bytes:
    if router is None:
        return Path(source).expanduser().read_bytes()
    with connect(router) as client:
        response = client.get("/cluster")
    check(response)
    return response.content


def _adapt_measured_costs(node: NodeCosts, settings: CostSettings) -> SimulatedCosts:
    """/cluster does not describe the KV cache groups, so the simulated node has one."""
    block_size = settings.block_size or node.capacity.block_size
    scale = block_size / node.capacity.block_size
    capacity = dataclasses.replace(
        node.capacity,
        block_size=block_size,
        blocks=max(int(node.capacity.blocks / scale), 1),
        peer_block_seconds=node.capacity.peer_block_seconds * scale,
    )
    costs = SimulatedCosts(
        step_time=node.step_time,
        capacity=capacity,
        max_model_len=settings.max_model_len or node.max_model_len,
        pp_size=node.pp_size,
        dp_size=node.dp_size,
        kv_cache=KVCacheConfig(capacity.blocks, block_size),
    )
    return costs.with_limits(settings.max_num_seqs, settings.max_num_batched_tokens)
