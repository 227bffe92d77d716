"""`baton up`: a router and its nodes on this machine."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import shlex
import signal
import socket
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import httpx

from baton.config import UpSettings
from baton.launcher.supervisor import Child
from common_engine.checkpoint.commit_agreement import pin_adapters, pin_model
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import NodeSettings
from common_engine.distributed.device_selection import VISIBLE_GPUS, find_gpus, share_gpus, with_device
from common_engine.executor.preflight import Preflight
from common_engine.frontend.input_processor import InputProcessor
from common_engine.protocol.fingerprint import weights_digest
from common_engine.protocol.membership import Directory
from common_engine.support.digests import file_digest
from common_engine.support.errors import StartupError
from common_engine.support.logs import configure_logging
from common_engine.support.network import join_address, listen, local_host
from common_engine.support.no_torch import hide_torch
from common_engine.support.resources import usable_cores, usable_memory
from common_engine.worker.memory_plan import check_swap
from kv_store.connectors.nixl_agent import nixl_package
from kv_store.directory.factory import open_directory
from kv_store.stores.factory import open_store
from router.config import RouterSettings

_ROUTER_BYTES = 250 << 20
_STOP_SECONDS = 3.0
_DRAIN_SECONDS = 300.0


def up(settings: UpSettings) -> None:
    configure_logging("up", settings)
    hide_torch()
    # The launcher holds the port, so that connections wait rather than fail while a router restarts.
    with listen(settings.host, settings.port) as listener, contextlib.ExitStack() as cleanup:
        _check_transfers(settings)
        if settings.directory is not None:
            directory, _ = open_directory(settings)
            settings = pin_adapters(pin_model(settings, directory), directory)
        settings, has_chat = _prepare_model(settings)
        if settings.directory is None:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="baton-"))
            settings = dataclasses.replace(settings, directory=Path(folder).as_uri())
        directory, cluster_token = open_directory(settings)
        token = cluster_token()
        settings = dataclasses.replace(settings, cluster_token=None if settings.cluster_token_file else token)
        url = f"http://{join_address(local_host(settings.host), listener.getsockname()[1])}"
        nodes = _nodes(settings, _listed_ids(directory))
        asyncio.run(_run(_router(settings, listener), nodes, url, _greeting(settings, url, has_chat)))


def _check_transfers(settings: UpSettings) -> None:
    open_store(settings, settings.cluster_name)
    if settings.connector == "nixl":
        nixl_package()


def _prepare_model(settings: UpSettings) -> tuple[UpSettings, bool]:
    """Checks all that can be checked before the weights download, and does once what every node would do."""
    checkpoint = Checkpoint.open(settings)
    survey = Preflight.of(settings, checkpoint)
    settings = _pin_commits(settings, checkpoint, survey)
    has_chat = InputProcessor(checkpoint, settings.chat_template).has_chat_template
    settings = with_device(settings)
    memory = max(0, usable_memory() - _ROUTER_BYTES) // (settings.prefill + settings.decode)
    if settings.device == "cpu":
        survey.sizing.blocks_in_host_memory(memory, settings.swap_bytes)
    check_swap(settings.swap_bytes, memory)
    survey = survey.with_weights(settings, checkpoint)
    if settings.device == "cpu":  # on a GPU, each node profiles its own
        num_blocks = survey.sizing.blocks_in_host_memory(memory, settings.swap_bytes)
        settings = dataclasses.replace(settings, kv_cache_size=num_blocks * survey.sizing.block_bytes)
    if survey.files:
        # A router that is restarted then keeps to these weights, even if the folder has changed meanwhile.
        digest = weights_digest([file_digest(path) for path in survey.files])
        if settings.weights_digest not in (None, digest):
            raise StartupError(f"The weights of {settings.model} have the digest {digest}. Check --weights-digest.")
        settings = dataclasses.replace(settings, weights_digest=digest)
    return settings, has_chat


def _pin_commits(settings: UpSettings, checkpoint: Checkpoint, survey: Preflight) -> UpSettings:
    """Gives every child, and every restart of one, the same files wherever the hub's branches move."""
    draft_model = survey.drafter.checkpoint
    return dataclasses.replace(
        settings,
        revision=checkpoint.commit,
        speculative_model=draft_model.pinned_name if draft_model else None,
        lora_modules=[f"{adapter.name}={adapter.source}" for adapter in survey.adapters] or None,
    )


def _router(settings: UpSettings, listener: socket.socket) -> Child:
    orders = {"listener": listener.fileno(), "expected_nodes": settings.prefill + settings.decode}
    return Child("router", "router", orders | {"settings": settings.shared_with(RouterSettings)}, [listener.fileno()])


def _listed_ids(directory: Directory) -> set[str]:
    """Another launcher may share the directory, and a node with an id that is in use would be refused."""
    try:
        return {member.id for member in directory.members()}
    except OSError:
        return set()


def _nodes(settings: UpSettings, taken_ids: Collection[str] = ()) -> list[Child]:
    names: list[tuple[str, str]] = []
    for role in ("prefill", "decode"):
        free_ids = (name for number in itertools.count() if (name := f"{role}-{number}") not in taken_ids)
        names += [(role, name) for name in itertools.islice(free_ids, getattr(settings, role))]
    children = []
    cores = share_cores(usable_cores(), len(names))
    shares = share_gpus(find_gpus()[0], len(names), settings.workers) if settings.device == "cuda" else None
    for index, (role, name) in enumerate(names):
        # Only the router's port is opened to --host.
        own: dict[str, Any] = {
            "node_id": name,
            "host": "127.0.0.1",
            "port": 0,
            "threads": settings.threads or cores[index],
        }
        environment = {}
        if shares:
            own["gpu_memory_utilization"] = settings.gpu_share * shares[index].fraction
            environment[VISIBLE_GPUS] = ",".join(shares[index].gpus)
        children.append(Child(name, role, {"settings": settings.shared_with(NodeSettings) | own}, (), environment))
    return children


def share_cores(cores: int, nodes: int) -> list[int]:
    return [max(1, (cores + index) // nodes) for index in range(nodes)]


async def _run(router: Child, nodes: list[Child], url: str, greeting: str) -> None:
    loop = asyncio.get_running_loop()
    serving = asyncio.Event()
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # nohup
            loop.add_signal_handler(signum, signals.put_nowait, signum)
    supervisors = [asyncio.create_task(child.supervise(serving)) for child in (router, *nodes)]
    greeter = asyncio.create_task(_greet(url, greeting, serving))
    signalled = asyncio.create_task(signals.get())
    try:
        done, _ = await asyncio.wait([signalled, *supervisors], return_when=asyncio.FIRST_COMPLETED)
        if done.pop().result() == signal.SIGTERM and serving.is_set():
            # The router finishes its streams first, unless another signal comes.
            waits = [router.stop(signal.SIGTERM, _DRAIN_SECONDS), signals.get()]
            await asyncio.wait(map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED)
    finally:
        greeter.cancel()
        # The router goes first, or it would report its nodes as lost.
        await router.stop(signal.SIGINT, _STOP_SECONDS)
        await asyncio.gather(*(node.stop(signal.SIGINT, _STOP_SECONDS) for node in nodes))
        await asyncio.wait(supervisors, timeout=1)
        for supervisor in supervisors:
            supervisor.cancel()
        await asyncio.gather(*supervisors, return_exceptions=True)


async def _greet(url: str, greeting: str, serving: asyncio.Event) -> None:
    async with httpx.AsyncClient(trust_env=False) as client:
        while not serving.is_set():
            await asyncio.sleep(0.05)
            with contextlib.suppress(httpx.TransportError):
                if (await client.get(f"{url}/health")).is_success:
                    serving.set()
    print(greeting, flush=True)


def _greeting(settings: UpSettings, url: str, has_chat: bool) -> str:
    question = "Why is the sky blue? Answer in two sentences."
    route = "completions"
    body = {"prompt": question, "max_tokens": 64, "stream": True}
    if has_chat:
        route = "chat/completions"
        body = {
            "messages": [{"role": "user", "content": question}],
            "temperature": 0,
            "max_tokens": 128,
            "stream": True,
        }
    headers = "-H 'Content-Type: application/json'"
    if settings.prefill and settings.placement == "auto":  # which would not split so short a prompt
        headers += " -H 'x-baton-placement: remote'"
    if settings.api_key:
        headers += ' -H "Authorization: Bearer ${BATON_API_KEY:-$VLLM_API_KEY}"'
    return (
        f"\nBaton is serving {settings.model} at {url} ({settings.prefill} prefill, {settings.decode} decode).\n"
        "Try it from another terminal:\n\n"
        f"curl -N {url}/v1/{route} {headers} -d {shlex.quote(json.dumps(body))}\n\n"
        "Ctrl-C stops it.\n"
    )
