"""What `baton prefill` and `baton decode` run on a host whose --node-rank is not 0. Routers never see it."""

import asyncio
import contextlib
import dataclasses
import logging
import signal
from collections.abc import Callable

from common_engine.checkpoint.commit_agreement import pin_model_and_adapters
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import NodeSettings
from common_engine.engine_builder import plan_load
from common_engine.executor.multihost.follower import Follower
from common_engine.executor.multihost.protocol import STATUS_SECONDS, describe
from common_engine.executor.multiproc.local_workers import LocalWorkers
from common_engine.executor.multiproc.worker_api import MakeExtension
from common_engine.loading.read_ahead import ReadAhead
from common_engine.protocol.membership import ClusterToken, Directory
from common_engine.protocol.rpc import add_health_checks, new_server
from common_engine.support.daemon_thread import in_daemon_thread
from common_engine.support.network import is_wildcard, join_address, listen
from common_engine.support.no_torch import hide_torch
from common_engine.support.resources import usable_memory

log = logging.getLogger("baton.node")


class WorkerHost:
    def __init__(
        self,
        settings: NodeSettings,
        directory: Directory,
        token: ClusterToken,
        extension_for: Callable[[NodeSettings], MakeExtension],
    ) -> None:
        self._settings = settings
        self._directory = directory
        self._token = token
        self._extension_for = extension_for
        self._follower = Follower(settings, token)

    async def run_until_signalled(self) -> None:
        """SIGTERM drains the whole node, whose streams need this host until they have moved. SIGINT stops at once."""
        task = asyncio.create_task(self._run())
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        loop.add_signal_handler(signal.SIGTERM, self._leave, task)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    async def _run(self) -> None:
        settings = self._settings
        # This port answers only Kubernetes' probes. gRPC does not say why it cannot bind, and a plain socket does.
        listen(settings.host, settings.port).close()
        server = new_server(self._token, start_id="")
        add_health_checks(server, {"": self._is_ready, "readiness": self._is_ready, "liveness": lambda: True})
        server.add_insecure_port(join_address(settings.host, settings.port))
        await server.start()
        try:
            await in_daemon_thread(self._follow)
        finally:
            await server.stop(None)

    def _follow(self) -> None:
        memory_bytes = usable_memory()
        hide_torch()
        settings = pin_model_and_adapters(self._settings, self._directory)
        preflight, worker_config, _ = plan_load(settings, Checkpoint.open(settings), memory_bytes)
        description = describe(settings, worker_config, ReadAhead(preflight.files).digests())

        def make_workers(own_address: str) -> LocalWorkers:
            # A host's name may not resolve on other machines, and this address is known to work.
            default_host = own_address if is_wildcard(settings.host) else settings.host
            advertised = dataclasses.replace(settings, advertise_host=settings.advertise_host or default_host)
            return LocalWorkers(worker_config, preflight.memory_plan.parallel, self._extension_for(advertised))

        self._follower.run(make_workers, description)

    def _is_ready(self) -> bool:
        return self._follower.leader_status.is_serving

    def _leave(self, task: asyncio.Task[None]) -> None:
        log.info("Leaving. If the node has begun to serve, host 0 drains it first.")
        self._follower.wants_drain = True
        # The news that it has begun may still be on its way.
        asyncio.get_running_loop().call_later(3 * STATUS_SECONDS, lambda: self._is_ready() or task.cancel())
