"""Plans the nodes of `baton up`: gives each its name, and its share of the GPUs and the cores."""

import dataclasses
import itertools
import logging
import random
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from baton.config import UpSettings
from baton.launcher.cores import NodeCores, plan_cores
from common_engine.config import NodeSettings
from common_engine.config.parallel import UP_WEIGHT_CACHE_SIZE
from common_engine.distributed.device_selection import VISIBLE_GPUS, Gpu, select_gpus, share_gpus, with_device
from common_engine.support.resources import numa_nodes, usable_cores

log = logging.getLogger("baton.up")


class NodePlan(NamedTuple):
    name: str
    role: str
    settings: NodeSettings
    cpus: list[int] | None
    environment: dict[str, str]


def choose_devices(models: Sequence[UpSettings]) -> list[tuple[UpSettings, list[Gpu]]]:
    """Settles each model's device and number of prefill nodes, and returns the GPUs that its nodes will use."""
    num_workers = sum(model.num_nodes * model.world_size_across_dp for model in models)
    # Each model's settings are checked against the GPUs, and all of them find the same ones.
    gpus, *_ = (select_gpus(model, num_workers) for model in models)
    if not gpus:
        return [(_on_cpu(model), []) for model in models]
    if len(gpus) < sum(model.world_size_across_dp for model in models):
        log.info("There are too few GPUs for each model to have its own, so the models share their memory.")
        return [(_on_gpus(_with_share_of_memory(model, len(models)), gpus), gpus) for model in models]
    counts = _divide_gpus(models, len(gpus))
    shares = [gpus[end - count : end] for count, end in zip(counts, itertools.accumulate(counts), strict=True)]
    return [(_on_gpus(model, share), share) for model, share in zip(models, shares, strict=True)]


def _divide_gpus(models: Sequence[UpSettings], num_gpus: int) -> list[int]:
    """The models take turns to get the GPUs of one more node."""
    counts = [0] * len(models)
    for node in range(max(model.num_nodes for model in models)):
        for index, model in enumerate(models):
            if node < model.num_nodes and sum(counts) + model.world_size_across_dp <= num_gpus:
                counts[index] += model.world_size_across_dp
    return counts


def _with_share_of_memory(settings: UpSettings, num_models: int) -> UpSettings:
    fraction = settings.gpu_memory_utilization or settings.gpu_memory_fraction / num_models
    return dataclasses.replace(settings, gpu_memory_utilization=fraction)


def _on_cpu(settings: UpSettings) -> UpSettings:
    if settings.weight_cache_size is None:
        settings = dataclasses.replace(settings, weight_cache_size=UP_WEIGHT_CACHE_SIZE)
    return with_device(dataclasses.replace(settings, device="cpu"))


def _on_gpus(settings: UpSettings, gpus: list[Gpu]) -> UpSettings:
    # Two nodes on one GPU would each hold the weights, and would take turns rather than run at once.
    has_gpus_for_all = len(gpus) >= settings.num_engine_nodes * settings.world_size_across_dp
    if settings.prefill is None and settings.placement != "remote" and not has_gpus_for_all:
        log.info("No GPU is left for a prefill node, so decode nodes run prefill too. --prefill 1 would share a GPU.")
        settings = dataclasses.replace(settings, prefill=0)
    # The batch limits stay unset, so that each node takes the defaults of its own GPUs.
    return dataclasses.replace(settings, device="cuda")


def plan_model_cores(models: Sequence[UpSettings]) -> list[list[NodeCores]]:
    """Returns the cores of each model's nodes."""
    plan = iter(_plan_all_cores(models))
    shares = [list(itertools.islice(plan, model.num_nodes)) for model in models]
    return [
        [NodeCores(model.threads, cpus=None, group=None)] * model.num_nodes if model.threads else share
        for model, share in zip(models, shares, strict=True)
    ]


def _plan_all_cores(models: Sequence[UpSettings]) -> list[NodeCores]:
    if all(model.threads for model in models):
        return []
    # The workers of a sharded model may need several NUMA nodes, and a GPU's host does little.
    numa_cpus = list(numa_nodes().values()) if all(model.is_unsharded_on_cpu for model in models) else []
    num_cores = usable_cores()
    if num_cores < sum(map(len, numa_cpus)):
        random.shuffle(numa_cpus)  # Otherwise every container on this machine would take the first one.
    plan = plan_cores(sum(model.num_nodes for model in models), num_cores, numa_cpus)
    if (num_used_cores := sum(node.threads for node in plan)) < num_cores and len(numa_cpus) > len(plan):
        log.warning(
            f"Only {num_used_cores} of {num_cores} cores are used, because each node stays on one NUMA node. "
            "Raise --decode, or give --threads to spread a node over several."
        )
    return plan


def shares_cores_by_default(models: Sequence[UpSettings]) -> bool:
    has_core_settings = any(model.threads or model.shared_cores for model in models)
    has_several_nodes = sum(model.num_nodes for model in models) > 1
    return all(model.is_unsharded_on_cpu for model in models) and has_several_nodes and not has_core_settings


def id_prefix(settings: UpSettings) -> str:
    """Beside other models, a node's id begins with its model's name and version."""
    title = f"{settings.served_names[0].rstrip('/').rpartition('/')[2]} {settings.model_version or ''}"
    return "".join(f"{word}-" for word in re.findall(r"[a-z0-9]+", title.lower()[-80:]))


def plan_nodes(
    settings: UpSettings, gpus: list[Gpu], cores: list[NodeCores], taken_ids: Collection[str] = (), prefix: str = ""
) -> list[NodePlan]:
    """Gives each node its share of the cores and the GPUs."""
    roles = ["prefill"] * settings.num_prefill_nodes + ["decode"] * settings.decode + ["encode"] * settings.encode
    taken_ids = set(taken_ids)
    shares = share_gpus(gpus, len(roles), settings.world_size_across_dp) if gpus else None
    plans = []
    for index, role in enumerate(roles):
        # A node that can change its role is not named after one.
        name = _free_id(prefix + ("node" if settings.role == "auto" and role != "encode" else role), taken_ids)
        taken_ids.add(name)
        # Only the router's port is opened to --host.
        overrides: dict[str, Any] = {
            "node_id": name,
            "host": "127.0.0.1",
            "port": 0,
            "threads": cores[index].threads,
        }
        if settings.shared_cores and cores[index].cpus:
            group = cores[index].group
            overrides["shared_cores"] = None if group is None else f"{settings.shared_cores}-{group}"
        environment = {}
        if shares:
            overrides["gpu_memory_utilization"] = settings.gpu_memory_fraction * shares[index].fraction
            environment[VISIBLE_GPUS] = ",".join(gpu.id for gpu in shares[index].gpus)
        node_settings = NodeSettings(**settings.shared_with(NodeSettings) | overrides)
        plans.append(NodePlan(name, role, node_settings, cores[index].cpus, environment))
    return plans


def _free_id(prefix: str, taken_ids: Collection[str]) -> str:
    candidates = (f"{prefix}-{number}" for number in itertools.count())
    return next(name for name in candidates if name not in taken_ids)
