"""`baton up`: starts a router and its nodes on this machine, and supervises them."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import logging
import random
import shlex
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from baton.config import UpSettings
from baton.launcher.cores import NodeCores, plan_cores
from baton.launcher.routers import local_url, router_children
from baton.launcher.supervisor import Child, supervise, wait_for_success
from common_engine.checkpoint.commit_agreement import pin_adapters, pin_model
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import NodeSettings
from common_engine.config.model_config import ModelConfig
from common_engine.config.model_size import ModelSize
from common_engine.config.parallel import UP_WEIGHT_CACHE_SIZE
from common_engine.distributed.device_selection import (
    VISIBLE_GPUS,
    Gpu,
    select_gpus,
    share_gpus,
    torch_cuda_version,
    with_device,
)
from common_engine.executor.preflight import Preflight
from common_engine.frontend.input_processor import InputProcessor
from common_engine.kernels.cpu.weight_cache import WeightCache
from common_engine.protocol.fingerprint import weights_digest
from common_engine.protocol.membership import Directory
from common_engine.support.digests import file_digests
from common_engine.support.errors import StartupError
from common_engine.support.logs import configure_logging
from common_engine.support.network import listen
from common_engine.support.no_torch import call_with_torch, hide_torch
from common_engine.support.resources import numa_nodes, usable_cores, usable_memory
from common_engine.support.sizes import format_size
from common_engine.worker.memory_plan import check_swap
from common_engine.worker.weight_cache_entry import uses_weight_cache
from kv_store.connectors.nixl_agent import nixl_package, nixl_package_for_gpu
from kv_store.directory.factory import open_directory
from kv_store.stores.interface import open_store

log = logging.getLogger("baton.up")

# This much memory is set aside for each router process before the rest is divided among the nodes.
_ROUTER_BYTES = 250 << 20


def up(settings: UpSettings) -> None:
    configure_logging("up", settings)
    hide_torch()
    # The launcher holds the port, so that connections wait rather than fail while a router restarts.
    with listen(settings.host, settings.port) as listener, contextlib.ExitStack() as cleanup:
        settings, gpus = _choose_devices(settings)
        _check_transfers(settings)
        if settings.directory is not None:
            directory, _ = open_directory(settings)
            settings = pin_model(settings, directory)
            settings = pin_adapters(settings, directory)
        cores = _plan_cores(settings)
        settings, has_chat_template = _prepare_model(settings, cores)
        if settings.directory is None:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="baton-"))
            settings = dataclasses.replace(settings, directory=Path(folder).as_uri())
        directory, read_token = open_directory(settings)
        token = read_token()
        settings = dataclasses.replace(settings, cluster_token=None if settings.cluster_token_file else token)
        url = local_url(settings, listener)
        nodes = _nodes(settings, gpus, cores, _registered_ids(directory))
        banner = _banner(settings, url, has_chat_template)
        routers = cleanup.enter_context(router_children(settings, listener, settings.num_nodes))
        asyncio.run(supervise(listener, routers, nodes, started=_print_when_ready(url, banner)))


def _choose_devices(settings: UpSettings) -> tuple[UpSettings, list[Gpu]]:
    """Settles the device and the number of prefill nodes, and returns the GPUs that the nodes will use."""
    gpus = select_gpus(settings, settings.num_nodes)
    if not gpus:
        if settings.weight_cache_size is None:
            settings = dataclasses.replace(settings, weight_cache_size=UP_WEIGHT_CACHE_SIZE)
        return with_device(dataclasses.replace(settings, device="cpu")), []
    # Two nodes on one GPU would each hold the weights, and would take turns rather than run at once.
    has_gpus_for_all = len(gpus) == settings.num_nodes * settings.world_size
    if settings.prefill is None and settings.placement != "remote" and not has_gpus_for_all:
        log.info("No GPU is left for a prefill node, so decode nodes run prefill too. --prefill 1 would share a GPU.")
        settings = dataclasses.replace(settings, prefill=0)
    # The batch limits stay unset, so that each node takes the defaults of its own GPUs.
    return dataclasses.replace(settings, device="cuda"), gpus


def _plan_cores(settings: UpSettings) -> list[NodeCores]:
    if settings.threads:
        return [NodeCores(settings.threads, cpus=None, group=None)] * settings.num_nodes
    # The workers of a sharded model may need several NUMA nodes, and a GPU's host does little.
    numa_cpus = list(numa_nodes().values()) if settings.device == "cpu" and settings.world_size == 1 else []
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


def _check_transfers(settings: UpSettings) -> None:
    open_store(settings, settings.cluster_name)
    if settings.connector == "nixl":
        nixl_package()
        if settings.device == "cuda":
            nixl_package_for_gpu(call_with_torch(torch_cuda_version))


def _prepare_model(settings: UpSettings, cores: list[NodeCores]) -> tuple[UpSettings, bool]:
    """Validates what it can before the weights download, and does once the work that every node would repeat.

    Returns the settings for the children, and whether the model has a chat template.
    """
    checkpoint = Checkpoint.open(settings)
    preflight = Preflight.of(settings, checkpoint)
    settings = _pin_commits(settings, checkpoint, preflight)
    has_chat_template = InputProcessor.of(checkpoint, settings).has_chat_template
    free_bytes = max(0, usable_memory() - _ROUTER_BYTES * settings.api_server_count)
    memory_per_node = _memory_per_node(settings, preflight.config, cores, free_bytes)
    if settings.device == "cpu":
        preflight.memory_plan.blocks_in_host_memory(memory_per_node, settings.swap_bytes)
    check_swap(settings.swap_bytes, memory_per_node)
    preflight = preflight.with_weights(settings, checkpoint)
    settings = _check_weight_cache(settings, preflight.config, cores)
    memory_per_node = _memory_per_node(settings, preflight.config, cores, free_bytes)
    if settings.device == "cpu":  # On a GPU, each node sizes its KV cache by profiling.
        num_blocks = preflight.memory_plan.blocks_in_host_memory(memory_per_node, settings.swap_bytes)
        settings = dataclasses.replace(settings, kv_cache_size=num_blocks * preflight.memory_plan.block_bytes)
    if preflight.files:
        # A router that is restarted then still requires these weights, even if the folder has changed meanwhile.
        digest = weights_digest(file_digests(preflight.files))
        if settings.weights_digest not in (None, digest):
            raise StartupError(f"The weights of {settings.model} have the digest {digest}. Check --weights-digest.")
        settings = dataclasses.replace(settings, weights_digest=digest)
    return settings, has_chat_template


def _count_copies_of_weights(cores: list[NodeCores]) -> int:
    """The weight cache has an entry for each NUMA node."""
    return len({tuple(node.cpus or ()) for node in cores})


def _fits_weight_cache(settings: UpSettings, config: ModelConfig, cores: list[NodeCores]) -> bool:
    total_bytes = _count_copies_of_weights(cores) * ModelSize(config).packed_weight_bytes
    return uses_weight_cache(settings, config) and total_bytes <= WeightCache(settings.weight_cache_bytes).capacity()


def _check_weight_cache(settings: UpSettings, config: ModelConfig, cores: list[NodeCores]) -> UpSettings:
    """Turns the cache off if it is too small, because the nodes would only evict each other's entries."""
    if not uses_weight_cache(settings, config) or _fits_weight_cache(settings, config, cores):
        return settings
    capacity = format_size(WeightCache(settings.weight_cache_bytes).capacity())
    log.warning(
        f"The weights do not fit the weight cache's {capacity}, so each node holds a copy of its own. "
        "Raise --weight-cache-size, or set XDG_CACHE_HOME to a writable folder with more free space."
    )
    return dataclasses.replace(settings, weight_cache_size=0)


def _memory_per_node(settings: UpSettings, config: ModelConfig, cores: list[NodeCores], free_bytes: int) -> int:
    """A node's plan counts the weights as its own, so the copies that sharing saves are added to the free memory."""
    if _fits_weight_cache(settings, config, cores):
        free_bytes += (settings.num_nodes - _count_copies_of_weights(cores)) * ModelSize(config).packed_weight_bytes
    return free_bytes // settings.num_nodes


def _pin_commits(settings: UpSettings, checkpoint: Checkpoint, preflight: Preflight) -> UpSettings:
    """Gives every child, and every restart of one, the same files wherever the hub's branches move."""
    draft_model = preflight.drafter.checkpoint
    return dataclasses.replace(
        settings,
        revision=checkpoint.commit,
        speculative_model=draft_model.pinned_name if draft_model else None,
        lora_modules=[f"{adapter.name}={adapter.source}" for adapter in preflight.adapters] or None,
    )


def _registered_ids(directory: Directory) -> set[str]:
    """Another launcher may share the directory, and a node with an id that is in use would be refused."""
    try:
        return {member.id for member in directory.members()}
    except OSError:
        return set()


def _nodes(
    settings: UpSettings, gpus: list[Gpu], cores: list[NodeCores], taken_ids: Collection[str] = ()
) -> list[Child]:
    """Returns a child for each node, with its share of the cores and the GPUs."""
    nodes = [("prefill", name) for name in _free_ids("prefill", settings.num_prefill_nodes, taken_ids)]
    nodes += [("decode", name) for name in _free_ids("decode", settings.decode, taken_ids)]
    shares = share_gpus(gpus, len(nodes), settings.world_size) if gpus else None
    children = []
    for index, (role, name) in enumerate(nodes):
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
        launch_spec = {"settings": settings.shared_with(NodeSettings) | overrides, "cpus": cores[index].cpus}
        children.append(Child(name=name, role=role, launch_spec=launch_spec, environment=environment))
    return children


def _free_ids(role: str, num_nodes: int, taken_ids: Collection[str]) -> list[str]:
    candidates = (f"{role}-{number}" for number in itertools.count())
    free_ids = (name for name in candidates if name not in taken_ids)
    return list(itertools.islice(free_ids, num_nodes))


async def _print_when_ready(url: str, banner: str) -> None:
    await wait_for_success(f"{url}/health")
    print(banner, flush=True)


def _banner(settings: UpSettings, url: str, has_chat_template: bool) -> str:
    question = "Why is the sky blue? Answer in two sentences."
    route = "completions"
    body = {"prompt": question, "max_tokens": 64, "stream": True}
    if has_chat_template:
        route = "chat/completions"
        body = {
            "messages": [{"role": "user", "content": question}],
            "temperature": 0,
            "max_tokens": 128,
            "stream": True,
        }
    headers = "-H 'Content-Type: application/json'"
    if settings.num_prefill_nodes and settings.placement == "auto":
        # Automatic placement would not disaggregate so short a prompt, and the example should use both pools.
        headers += " -H 'x-baton-placement: remote'"
    if settings.api_key:
        headers += ' -H "Authorization: Bearer ${BATON_API_KEY:-$VLLM_API_KEY}"'
    return (
        f"\nBaton is serving {settings.model} at {url} "
        f"({settings.num_prefill_nodes} prefill, {settings.decode} decode).\n"
        "Try it from another terminal:\n\n"
        f"curl -N {url}/v1/{route} {headers} -d {shlex.quote(json.dumps(body))}\n\n"
        "Ctrl-C stops it.\n"
    )
