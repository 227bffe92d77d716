"""A node of the prefill or the decode pool, which runs an engine."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Awaitable
from functools import partial

from common_engine.checkpoint.files import Checkpoint
from common_engine.checkpoint.pooling_files import read_pooler_config
from common_engine.config import NodeSettings
from common_engine.engine import Engine, EngineStats
from common_engine.executor.multiproc.data_parallel import Phase
from common_engine.frontend.multimodal.families import takes_media
from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.loading.parsed_checkpoint import ParsedCheckpoint
from common_engine.node.engine_client import EngineClient
from common_engine.node.lora_service import LoRAService
from common_engine.node.node_processes import RankProcesses
from common_engine.node.runtime_lora_service import RuntimeLoRAService
from common_engine.node.server import CHECK_SECONDS, Node
from common_engine.node.service import Service
from common_engine.node.status import add_engine_status
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import Event
from common_engine.protocol.membership import ClusterToken, Directory, Role
from common_engine.protocol.wire import TASKS_BY_ROLE, encode_limits
from common_engine.support.daemon_thread import in_daemon_thread
from common_engine.support.errors import StartupError
from common_engine.support.garbage_collection import collect_garbage_when_quiet
from common_engine.support.no_torch import hide_torch

log = logging.getLogger("baton.node")

# With fewer sequences than this, a full garbage collection is short enough to run.
_QUIET_SEQUENCES = 256
# A node whose engine is stuck, or whose blocks are quarantined, exits after this long, so that it is restarted.
_STUCK_SECONDS = 60.0
_QUARANTINE_SECONDS = 5.0


class EngineNode(Node):
    def __init__(
        self,
        settings: NodeSettings,
        role: Role,
        services: list[Service],
        directory: Directory,
        token: ClusterToken,
        processes: RankProcesses,
        parsed: ParsedCheckpoint | None = None,
    ) -> None:
        if settings.num_lora_slots:
            services = [*services, LoRAService(settings.num_lora_slots)]
        if settings.allowed_lora_sources:
            services = [*services, RuntimeLoRAService(settings)]
        super().__init__(settings, role, services, directory, token)
        self._processes = processes
        self._parsed = parsed
        self._engine: EngineClient | None = None

    async def _start(
        self, checkpoint: Checkpoint, address: str, cleanup: contextlib.AsyncExitStack
    ) -> tuple[pb.NodeStatus, list[Awaitable[None]]]:
        loaded = await in_daemon_thread(lambda: self._load(checkpoint))
        cleanup.callback(loaded.workers.close)
        tasks = loaded.limits.tasks & {task for role in self._possible_roles for task in TASKS_BY_ROLE[role]}
        engine = EngineClient(loaded, dataclasses.replace(loaded.limits, tasks=tasks))
        for service in self._services:
            await service.start(engine, address)
        engine.start(self._on_events, self._on_cache_events)
        cleanup.push_async_callback(asyncio.wait, [engine.stopped], timeout=2)
        cleanup.callback(engine.stop)
        collecting = collect_garbage_when_quiet(
            lambda: engine.stats.num_running + engine.stats.num_waiting < _QUIET_SEQUENCES
        )
        cleanup.callback(asyncio.create_task(collecting).cancel)
        self._engine = engine
        self._processes.announce_serving()
        return self._describe(engine), [self._check_health(engine), asyncio.shield(engine.stopped)]

    async def _drain(self) -> None:
        peers = self._processes.peers
        await self._drain_asked.wait()
        peers.publish(phase=Phase.DRAINING)
        await super()._drain()
        peers.publish(phase=Phase.DRAINED)
        # The other data-parallel ranks need this one's experts until all have drained. Then rank 0 stops them.
        while True:
            if peers.dp_rank == 0 and peers.have_all_reached(Phase.DRAINED):
                return
            await asyncio.sleep(CHECK_SECONDS)

    def _add_load(self, status: pb.NodeStatus) -> None:
        assert self._engine
        add_engine_status(status, self._engine)

    def _is_alive(self) -> bool:
        return not (self._engine and self._engine.is_stuck)

    def _load(self, checkpoint: Checkpoint) -> Engine:
        settings = self._settings
        # A sharded model runs in worker processes, so the node itself needs torch only for a drafter or for media.
        if settings.world_size_across_dp > 1 and not settings.has_drafter_weights and not takes_media(checkpoint):
            hide_torch()
        # Importing torch takes seconds, in which the node already shows as starting.
        from common_engine.engine_builder import load_engine

        if "decode" not in self._possible_roles and read_pooler_config(checkpoint):
            raise StartupError(
                f"{settings.model} is a pooling model, which runs on the decode pool alone. "
                "Start no prefill node: in the chart, set prefill.replicas to 0."
            )
        parsed = self._parsed if self._parsed and self._parsed.is_current(checkpoint) else None
        return load_engine(
            settings,
            checkpoint,
            parsed=parsed,
            owns_process=True,
            swap_bytes=settings.swap_bytes,
            time_steps=True,
            start_workers=partial(self._processes.start, self._token),
            memory_bytes=self._processes.memory_bytes,
        )

    def _describe(self, engine: EngineClient) -> pb.NodeStatus:
        settings = self._settings
        data_parallel = pb.DataParallel(
            group=self._processes.group_id, size=settings.data_parallel_size, rank=self._processes.peers.dp_rank
        )
        return pb.NodeStatus(
            workers=engine.workers.pids,
            tensor_parallel_size=settings.tensor_parallel_size,
            pipeline_parallel_size=settings.pipeline_parallel_size,
            expert_parallel=settings.expert_parallel_size > 1,
            data_parallel=data_parallel if settings.data_parallel_size > 1 else None,
            num_hosts=settings.nnodes,
            is_shard_invariant=settings.deterministic or engine.kernels not in ("triton", "reference"),
            kernels=engine.kernels,
            fingerprint=engine.fingerprint,
            limits=encode_limits(engine.limits),
            block_size=engine.config.kv_cache.block_size,
            caching_is_off=not settings.enable_prefix_caching,
        )

    def _on_events(self, events: list[Event]) -> None:
        for service in self._services:
            service.on_events(events)

    def _on_cache_events(self, events: list[KVCacheEvent]) -> None:
        if not events:
            return
        for service in self._services:
            service.on_cache_events(events)

    async def _check_health(self, engine: EngineClient) -> None:
        stuck_for = 0.0
        short_of_blocks_for = 0.0
        while stuck_for < _STUCK_SECONDS:
            await asyncio.sleep(CHECK_SECONDS)
            engine.workers.check()
            if self._processes.is_drain_asked:
                self.drain()
            engine.watchdog.check(CHECK_SECONDS)
            stuck_for = stuck_for + CHECK_SECONDS if engine.is_stuck else 0
            short_of_blocks_for = short_of_blocks_for + CHECK_SECONDS if _is_short_of_blocks(engine.stats) else 0
            if short_of_blocks_for == _QUARANTINE_SECONDS:
                log.error(f"{engine.stats.num_quarantined_blocks} blocks wait for transfers that do not end. Leaving.")
                self.drain()
                # A stream that can neither start here nor move goes on only once this node is restarted.
                await asyncio.sleep(_QUARANTINE_SECONDS)
                return
        raise StartupError(f"The engine has been stuck for {_STUCK_SECONDS:.0f} s. Restart this node.")


def _is_short_of_blocks(stats: EngineStats) -> bool:
    """Returns whether quarantined blocks take a quarter of the KV cache, or keep a request from ever starting."""
    if not stats.num_quarantined_blocks:
        return False
    is_starved = stats.num_waiting > 0 and stats.num_running == 0
    return is_starved or 4 * stats.num_quarantined_blocks > stats.num_blocks
