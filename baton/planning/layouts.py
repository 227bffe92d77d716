"""The ways in which one node can run a model: its parallel sizes and its batch limits."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from baton.planning.config import PlanSettings
from baton.simulation.config import CostSettings
from baton.simulation.costs import SimulatedCosts, derive_costs
from common_engine.config.model_config import ModelConfig
from common_engine.support.errors import StartupError

_TP_SIZES = (1, 2, 4, 8, 16)
_PP_SIZES = (1, 2, 3, 4, 8)
_DP_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)
# A pipeline is a way to make a model fit. No run of one has been measured, so it is not tried for any smaller gain.
_MIN_KV_SHARE_WITHOUT_PIPELINE = 0.25
_MAX_NODE_GPUS = 64
_TOKEN_BUDGETS = (1024, 2048, 4096, 8192, 16384)
_SEQUENCE_LIMITS = (128, 256, 512, 1024)


# Layouts are compared by identity, which makes them cheap keys.
@dataclass(frozen=True, eq=False)
class Layout:
    sharding: dict[str, Any]  # the settings that differ from a single GPU's
    costs: SimulatedCosts

    @property
    def flags(self) -> dict[str, Any]:
        capacity = self.costs.capacity
        limits = {"max_num_seqs": capacity.max_num_seqs, "max_num_batched_tokens": capacity.max_num_batched_tokens}
        return self.sharding | limits

    def __str__(self) -> str:
        sizes = {"TP": "tensor_parallel_size", "PP": "pipeline_parallel_size", "DP": "data_parallel_size"}
        words = [f"{word}{self.sharding[name]}" for word, name in sizes.items() if name in self.sharding]
        if "enable_expert_parallel" in self.sharding:
            words.append("EP")
        return " ".join(words) or "1 GPU"

    def with_batch_limits(self, settings: PlanSettings) -> list["Layout"]:
        """Returns this sharding under each pair of limits that the settings leave open, the smallest first."""
        sequence_limits = [settings.max_num_seqs] if settings.max_num_seqs else _SEQUENCE_LIMITS
        token_budgets = [settings.max_num_batched_tokens] if settings.max_num_batched_tokens else _TOKEN_BUDGETS
        pairs = itertools.product(sequence_limits, token_budgets)
        return [Layout(self.sharding, self.costs.with_limits(*limits)) for limits in pairs]


def find_layouts(config: ModelConfig, settings: PlanSettings, block_size: int | None) -> list[Layout]:
    """Returns each sharding that a real node would start with. Raises a StartupError if there is none."""
    common = settings.shared_with(CostSettings)
    common["block_size"] = block_size
    layouts: list[Layout] = []
    errors = []
    for sizes in _parallel_sizes(config, settings):
        if "pipeline_parallel_size" in sizes and any(_makes_a_pipeline_needless(other, sizes) for other in layouts):
            continue
        for sharding in _with_expert_options(config, sizes):
            try:
                layouts.append(Layout(sharding, derive_costs(config, CostSettings(**common, **sharding))))
                break
            except StartupError as error:
                errors.append(error)
    if not layouts:
        largest = min(settings.num_gpus or _MAX_NODE_GPUS, _MAX_NODE_GPUS)
        raise StartupError(f"No node of up to {largest} GPUs can run this model. On one GPU: {errors[0]}")
    return layouts


def _parallel_sizes(config: ModelConfig, settings: PlanSettings) -> Iterator[dict[str, int]]:
    """A node has part of one host, or whole hosts."""
    gpus_per_host = settings.gpu_spec.gpus_per_host
    for pp_size, dp_size, tp_size in itertools.product(_PP_SIZES, _DP_SIZES if config.moe else (1,), _TP_SIZES):
        num_gpus = pp_size * dp_size * tp_size
        fills_hosts = gpus_per_host % num_gpus == 0 or num_gpus % gpus_per_host == 0
        is_allowed = num_gpus <= min(settings.num_gpus or num_gpus, _MAX_NODE_GPUS) and 1 in (pp_size, dp_size)
        if fills_hosts and is_allowed:
            sizes = {"tensor_parallel_size": tp_size, "pipeline_parallel_size": pp_size, "data_parallel_size": dp_size}
            yield {name: size for name, size in sizes.items() if size > 1}


def _with_expert_options(config: ModelConfig, sizes: dict[str, int]) -> Iterator[dict[str, Any]]:
    """Yields the options in order of preference. The costs are those of balanced experts, so balancing comes first."""
    if config.moe and "data_parallel_size" in sizes:
        yield sizes | {"enable_expert_parallel": True, "enable_eplb": True}
    if config.moe and sizes.keys() - {"pipeline_parallel_size"}:
        yield sizes | {"enable_expert_parallel": True}
    if "data_parallel_size" not in sizes:
        yield sizes


def _makes_a_pipeline_needless(layout: Layout, sizes: dict[str, int]) -> bool:
    """Whether this has no more GPUs, and leaves ample room for KV."""
    is_no_larger = layout.costs.num_gpus <= math.prod(sizes.values())
    return is_no_larger and layout.costs.memory_share_for_kv >= _MIN_KV_SHARE_WITHOUT_PIPELINE
