"""`baton up`: starts a router and its nodes on this machine, and supervises them."""

import contextlib
import dataclasses
import itertools
import logging
import random
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from baton.config import UpSettings
from baton.launcher.child import Launch, StartMethod, start_fork_server_for_nodes
from baton.launcher.cores import NodeCores, plan_cores
from baton.launcher.examples import Example
from baton.launcher.processes import run_decode, run_encode, run_prefill, set_library_defaults
from baton.launcher.routers import local_url, router_children
from baton.launcher.supervisor import Child, supervise, wait_for_success
from common_engine.checkpoint.commit_agreement import pin_adapters, pin_model
from common_engine.config import NodeSettings
from common_engine.config.parallel import UP_WEIGHT_CACHE_SIZE
from common_engine.distributed.device_selection import (
    VISIBLE_GPUS,
    Gpu,
    select_gpus,
    share_gpus,
    torch_cuda_version,
    with_device,
)
from common_engine.protocol.membership import Directory
from common_engine.support.garbage_collection import garbage_collection_paused
from common_engine.support.logs import configure_logging
from common_engine.support.network import listen
from common_engine.support.no_torch import call_with_torch, hide_torch
from common_engine.support.resources import numa_nodes, usable_cores, usable_memory
from kv_store.connectors.nixl_agent import nixl_package, nixl_package_for_gpu
from kv_store.directory.factory import open_directory
from kv_store.stores.interface import open_store

if TYPE_CHECKING:
    from common_engine.loading.parsed_checkpoint import ParsedCheckpoint

log = logging.getLogger("baton.up")


class _NodePlan(NamedTuple):
    name: str
    role: str
    settings: NodeSettings
    cpus: list[int] | None
    environment: dict[str, str]


def up(settings: UpSettings) -> None:
    run_cluster(settings)


def run_cluster(settings: UpSettings, job: Callable[[str], Awaitable[None]] | None = None) -> None:
    """Serves until a signal comes, or until the job has ended. The job is given the router's URL once that is ready."""
    configure_logging("up", settings)
    # Until the supervisor handles it, SIGTERM would end the launcher with its temporary folders left behind.
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
    set_library_defaults()
    hide_torch()
    memory_bytes = usable_memory()
    # The launcher holds the port, so that connections wait rather than fail while a router restarts.
    with listen(settings.host, settings.port) as listener, contextlib.ExitStack() as cleanup:
        settings, gpus = _choose_devices(settings)
        node_start_method = start_fork_server_for_nodes() if settings.is_unsharded_on_cpu else "spawn"
        # This slow import comes after the fork server starts, so that the two overlap.
        from baton.launcher.preparation import choose_pools, prepare_model

        _check_transfers(settings)
        if settings.directory is not None:
            directory, _ = open_directory(settings)
            settings = pin_model(settings, directory)
            settings = pin_adapters(settings, directory)
        settings = choose_pools(settings)
        cores = _plan_cores(settings)
        with garbage_collection_paused():
            settings, parsed, example = prepare_model(settings, cores, memory_bytes)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="baton-")))
        if settings.directory is None:
            settings = dataclasses.replace(settings, directory=(folder / "directory").as_uri())
        if settings.state_store is None:
            settings = dataclasses.replace(settings, state_store=folder.as_uri())
        if _shares_cores_by_default(settings):
            settings = dataclasses.replace(settings, shared_cores=str(folder / "cores"))
        directory, read_token = open_directory(settings)
        token = read_token()
        settings = dataclasses.replace(settings, cluster_token=None if settings.cluster_token_file else token)
        url = local_url(settings, listener)
        plans = _plan_nodes(settings, gpus, cores, _registered_ids(directory))
        nodes = [_node_child(plan, node_start_method, parsed) for plan in plans]
        banner = _banner(settings, url, example)
        # To a router, each data-parallel rank is a node.
        num_expected = settings.encode + settings.num_engine_nodes * settings.data_parallel_size
        routers = cleanup.enter_context(router_children(settings, listener, num_expected))
        if job:
            supervise(listener, routers, nodes, partial(wait_for_success, f"{url}/health"), partial(job, url))
        else:
            supervise(listener, routers, nodes, partial(_print_when_ready, url, banner))


def _choose_devices(settings: UpSettings) -> tuple[UpSettings, list[Gpu]]:
    """Settles the device and the number of prefill nodes, and returns the GPUs that the nodes will use."""
    gpus = select_gpus(settings, settings.num_nodes)
    if not gpus:
        if settings.weight_cache_size is None:
            settings = dataclasses.replace(settings, weight_cache_size=UP_WEIGHT_CACHE_SIZE)
        return with_device(dataclasses.replace(settings, device="cpu")), []
    # Two nodes on one GPU would each hold the weights, and would take turns rather than run at once.
    has_gpus_for_all = len(gpus) >= settings.num_engine_nodes * settings.world_size_across_dp
    if settings.prefill is None and settings.placement != "remote" and not has_gpus_for_all:
        log.info("No GPU is left for a prefill node, so decode nodes run prefill too. --prefill 1 would share a GPU.")
        settings = dataclasses.replace(settings, prefill=0)
    # The batch limits stay unset, so that each node takes the defaults of its own GPUs.
    return dataclasses.replace(settings, device="cuda"), gpus


def _plan_cores(settings: UpSettings) -> list[NodeCores]:
    if settings.threads:
        return [NodeCores(settings.threads, cpus=None, group=None)] * settings.num_nodes
    # The workers of a sharded model may need several NUMA nodes, and a GPU's host does little.
    numa_cpus = list(numa_nodes().values()) if settings.is_unsharded_on_cpu else []
    num_cores = usable_cores()
    if num_cores < sum(map(len, numa_cpus)):
        random.shuffle(numa_cpus)  # Otherwise every container on this machine would take the first one.
    plan = plan_cores(settings.num_nodes, num_cores, numa_cpus)
    if (num_used_cores := sum(node.threads for node in plan)) < num_cores and len(numa_cpus) > len(plan):
        log.warning(
            f"Only {num_used_cores} of {num_cores} cores are used, because each node stays on one NUMA node. "
            "Raise --decode, or give --threads to spread a node over several."
        )
    return plan


def _shares_cores_by_default(settings: UpSettings) -> bool:
    has_core_settings = settings.threads or settings.shared_cores
    return settings.is_unsharded_on_cpu and settings.num_nodes > 1 and not has_core_settings


def _check_transfers(settings: UpSettings) -> None:
    open_store(settings, settings.cluster_name)
    if settings.connector == "nixl":
        nixl_package()
        if settings.device == "cuda":
            nixl_package_for_gpu(call_with_torch(torch_cuda_version))


def _registered_ids(directory: Directory) -> set[str]:
    """Another launcher may share the directory, and a node with an id that is in use would be refused."""
    try:
        return {member.id for member in directory.members()}
    except OSError:
        return set()


def _plan_nodes(
    settings: UpSettings, gpus: list[Gpu], cores: list[NodeCores], taken_ids: Collection[str] = ()
) -> list[_NodePlan]:
    """Gives each node its share of the cores and the GPUs."""
    roles = ["prefill"] * settings.num_prefill_nodes + ["decode"] * settings.decode + ["encode"] * settings.encode
    taken_ids = set(taken_ids)
    shares = share_gpus(gpus, len(roles), settings.world_size_across_dp) if gpus else None
    plans = []
    for index, role in enumerate(roles):
        # A node that can change its role is not named after one.
        name = _free_id("node" if settings.role == "auto" and role != "encode" else role, taken_ids)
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
        plans.append(_NodePlan(name, role, node_settings, cores[index].cpus, environment))
    return plans


def _node_child(plan: _NodePlan, start_method: StartMethod, parsed: "ParsedCheckpoint") -> Child:
    run = {"encode": run_encode, "prefill": run_prefill, "decode": run_decode}[plan.role]
    fresh_start = Launch(partial(run, plan.settings), "spawn", plan.cpus, plan.environment)
    if start_method == "spawn":
        return Child(plan.name, first_start=fresh_start, restart=fresh_start)
    quick_start = fresh_start._replace(run=partial(run, plan.settings, parsed), method=start_method)
    return Child(plan.name, first_start=quick_start, restart=fresh_start)


def _free_id(prefix: str, taken_ids: Collection[str]) -> str:
    candidates = (f"{prefix}-{number}" for number in itertools.count())
    return next(name for name in candidates if name not in taken_ids)


async def _print_when_ready(url: str, banner: str) -> None:
    await wait_for_success(f"{url}/health")
    print(banner, flush=True)


def _banner(settings: UpSettings, url: str, example: Example) -> str:
    headers = ""
    if settings.num_prefill_nodes and settings.placement == "auto":
        # Automatic placement would not disaggregate so short a prompt, and the example should use both pools.
        headers += " -H 'x-baton-placement: remote'"
    if settings.api_key or settings.api_keys_file:
        headers += ' -H "Authorization: Bearer ${BATON_API_KEY:-$VLLM_API_KEY}"'
    pools = f"{settings.num_prefill_nodes} prefill, {settings.decode} decode"
    if settings.role == "auto":
        pools += ", until the load changes that"
    encode_pool = f"{settings.encode} encode, " if settings.encode else ""
    return (
        f"\nBaton is serving {settings.model} at {url} "
        f"({encode_pool}{pools}).\n"
        "Try it from another terminal:\n\n"
        f"{example.command(url, headers)}\n\n"
        "Ctrl-C stops it.\n"
    )
