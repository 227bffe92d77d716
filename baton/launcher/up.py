"""`baton up`: starts a router and its nodes on this machine, and supervises them."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baton.config import UpSettings
from baton.launcher.child import Launch, StartMethod, start_fork_server_for_nodes
from baton.launcher.examples import banner
from baton.launcher.nodes import (
    NodePlan,
    choose_devices,
    id_prefix,
    plan_model_cores,
    plan_nodes,
    shares_cores_by_default,
)
from baton.launcher.processes import run_decode, run_encode, run_prefill, set_library_defaults
from baton.launcher.routers import local_url, router_children
from baton.launcher.supervisor import Child, exit_on_stop_signals, supervise, wait_for_success
from common_engine.checkpoint.commit_agreement import pin_adapters, pin_model
from common_engine.distributed.device_selection import (
    torch_cuda_version,
)
from common_engine.protocol.membership import Directory
from common_engine.support.errors import StartupError
from common_engine.support.garbage_collection import garbage_collection_paused
from common_engine.support.logs import configure_logging
from common_engine.support.network import listen
from common_engine.support.no_torch import call_with_torch, hide_torch
from common_engine.support.resources import usable_memory
from kv_store.connectors.nixl_agent import nixl_package, nixl_package_for_gpu
from kv_store.directory.factory import open_directory
from kv_store.stores.interface import open_store
from router.config import OWN_MODEL_SETTINGS
from router.http.tls import make_ssl_context

if TYPE_CHECKING:
    from common_engine.loading.parsed_checkpoint import ParsedCheckpoint


def run_cluster(
    settings: UpSettings, models: Sequence[UpSettings] = (), job: Callable[[str], Awaitable[None]] | None = None
) -> None:
    """Serves until a signal comes, or until the job has ended. The job is given the router's URL once that is ready.

    Without `models`, the settings name the one model. With them, the router learns those from their nodes.
    """
    has_own_model = not models
    models = models or [settings]
    if has_own_model and settings.discover_models:
        raise StartupError("--discover-models needs named models here, such as `baton up chat=MODEL`.")
    configure_logging("up", settings)
    exit_on_stop_signals()
    set_library_defaults()
    hide_torch()
    memory_bytes = usable_memory()
    if settings.ssl_certfile:
        make_ssl_context(settings)  # A wrong file is reported before any weights are fetched.
    # The launcher holds the port, so that connections wait rather than fail while a router restarts.
    with listen(settings.host, settings.port) as listener, contextlib.ExitStack() as cleanup:
        models, gpus = zip(*choose_devices(models), strict=True)
        may_fork = all(model.is_unsharded_on_cpu for model in models)
        node_start_method = start_fork_server_for_nodes() if may_fork else "spawn"
        # This slow import comes after the fork server starts, so that the two overlap.
        from baton.launcher.preparation import choose_pools, prepare_models

        for model in models:
            _check_transfers(model)
        models = [choose_pools(_pin_commits(model), is_alone=len(models) == 1) for model in models]
        cores = plan_model_cores(models)
        with garbage_collection_paused():
            prepared = prepare_models(models, cores, memory_bytes)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="baton-")))
        shared, directory = _open_shared_places(settings, models, folder)
        models = [dataclasses.replace(each.settings, **shared) for each in prepared]
        taken_ids = _registered_ids(directory)
        nodes = []
        for model, model_gpus, model_cores, each in zip(models, gpus, cores, prepared, strict=True):
            plans = plan_nodes(model, model_gpus, model_cores, taken_ids, "" if has_own_model else id_prefix(model))
            taken_ids |= {plan.name for plan in plans}
            nodes += [_node_child(plan, node_start_method, each.parsed) for plan in plans]
        router_settings = models[0] if has_own_model else _discovering(dataclasses.replace(settings, **shared))
        # To a router, each data-parallel rank is a node.
        num_expected = sum(model.encode + model.num_engine_nodes * model.data_parallel_size for model in models)
        routers = cleanup.enter_context(router_children(router_settings, listener, num_expected))
        url = local_url(settings, listener)
        if job:
            supervise(listener, routers, nodes, partial(wait_for_success, f"{url}/health"), partial(job, url))
        else:
            text = banner(models, url, prepared[0].example, names_models=not has_own_model)
            supervise(listener, routers, nodes, partial(_print_when_ready, url, text))


def _pin_commits(settings: UpSettings) -> UpSettings:
    if settings.directory is None:
        return settings
    directory, _ = open_directory(settings)
    return pin_adapters(pin_model(settings, directory), directory)


def _open_shared_places(
    settings: UpSettings, models: Sequence[UpSettings], folder: Path
) -> tuple[dict[str, Any], Directory]:
    """Returns the settings that all the processes must agree on. What the user has not placed goes into the folder."""
    shared: dict[str, Any] = {
        "directory": settings.directory or (folder / "directory").as_uri(),
        "state_store": settings.state_store or folder.as_uri(),
    }
    if shares_cores_by_default(models):
        shared["shared_cores"] = str(folder / "cores")
    directory, read_token = open_directory(dataclasses.replace(settings, **shared))
    token = read_token()
    shared["cluster_token"] = None if settings.cluster_token_file else token
    return shared, directory


def _discovering(settings: UpSettings) -> UpSettings:
    """The flags that describe a model go to the nodes alone."""
    defaults = {field.name: field.default for field in dataclasses.fields(settings) if field.name in OWN_MODEL_SETTINGS}
    return dataclasses.replace(settings, discover_models=True, **defaults)  # type: ignore[arg-type]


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


def _node_child(plan: NodePlan, start_method: StartMethod, parsed: "ParsedCheckpoint") -> Child:
    run = {"encode": run_encode, "prefill": run_prefill, "decode": run_decode}[plan.role]
    fresh_start = Launch(partial(run, plan.settings), "spawn", plan.cpus, plan.environment)
    if start_method == "spawn":
        return Child(plan.name, first_start=fresh_start, restart=fresh_start)
    quick_start = fresh_start._replace(run=partial(run, plan.settings, parsed), method=start_method)
    return Child(plan.name, first_start=quick_start, restart=fresh_start)


async def _print_when_ready(url: str, text: str) -> None:
    await wait_for_success(f"{url}/health")
    print(text, flush=True)
