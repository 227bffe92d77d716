"""What a node can ask of a worker. Plain methods run in order on the steps' thread, and coroutines beside them."""

import asyncio
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from common_engine.config import LogSettings
from common_engine.execution.inputs import StepInputs
from common_engine.execution.loaded import Blueprint, Traits
from common_engine.execution.rank import Rank
from common_engine.execution.runner import ModelRunner
from common_engine.execution.workers.messages import Inheritance
from common_engine.kernels.pages import PageLayout
from common_engine.logs import configure_logging
from common_engine.memory.blocks import HostPool, Pool
from common_engine.memory.shard import Shard
from common_engine.models.split import Split
from common_engine.sampling.orders import Orders
from common_engine.sampling.results import Outcome


class Server:
    _number: int
    _rank: Rank
    _staging: HostPool
    _runner: ModelRunner
    _pool: Pool
    _guest: Any

    def __init__(self, outcomes: Executor, clock: Callable[[], float]) -> None:
        self._outcomes, self._clock = outcomes, clock
        self._loading = asyncio.Lock()

    def load(self, blueprint: Blueprint, split: Split, shared: Inheritance, logs: tuple[str, LogSettings]) -> Traits:
        settings, config = blueprint.settings, blueprint.config
        configure_logging(f"{logs[0]}/{split.rank}", logs[1])
        _join(split, shared, "nccl" if settings.device == "cuda" else "gloo")
        whole, page_bytes = Split().shard(config), PageLayout.of(config, settings.block_size).page_bytes
        self._staging = HostPool(memoryview(mmap.mmap(shared.staging, shared.staging_bytes)), whole, page_bytes)
        self._number, self._rank = split.rank, Rank.load(blueprint, split, owns_process=True)
        return self._rank.traits

    def open(self, num_blocks: int, context: int) -> None:
        self._runner, self._pool = self._rank.open(num_blocks, context)

    def room(self) -> int:
        del self._runner, self._pool
        return self._rank.room()

    def forward(self, inputs: StepInputs) -> None:
        self._runner.forward(inputs)

    def draw(self, orders: Orders) -> Future[Outcome]:
        return self._outcomes.submit(self._runner.draw(orders))

    def catch_up(self) -> None:
        """Its reply shows that the steps before it have been run."""

    async def load_adapter(self, slot: int, digest: str) -> None:
        async with self._loading:
            await asyncio.to_thread(self._rank.load_adapter, slot, digest)

    async def cpu_seconds(self) -> float:
        return self._clock()

    async def stage(self, blocks: Sequence[int]) -> None:
        """Copies its shard of these blocks to its place in the staging memory."""
        for slot, shard in enumerate(self._pool.read(blocks)):
            for own, staged in self._beside_staging(shard, slot, self._pool.shard):
                staged[:] = own

    async def unstage(self, blocks: Sequence[int]) -> None:
        with self._pool.filling(blocks, self._pool.shard) as shards:
            for slot, shard in enumerate(shards):
                for own, staged in self._beside_staging(shard, slot, self._pool.shard):
                    own[:] = staged

    async def host(self, make: Callable[..., Any], *arguments: Any) -> None:
        """Makes an object that works on this worker's pool, such as a connector."""
        self._guest = make(self._pool, self._number, *arguments)

    async def ask_guest(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._guest, method)(*arguments)

    def _beside_staging(self, data: memoryview, slot: int, shard: Shard) -> list[tuple[memoryview, memoryview]]:
        pieces = self._staging.pieces([slot], shard)
        size = len(pieces[0])
        return [(data[index * size : (index + 1) * size], piece) for index, piece in enumerate(pieces)]


def _join(split: Split, shared: Inheritance, backend: str) -> None:
    is_host, count = split.rank == 0, len(split.ranks)
    if not is_host:
        os.close(shared.rendezvous)
    listener = shared.rendezvous if is_host else None
    store = TCPStore("127.0.0.1", shared.port, count, is_host, master_listen_fd=listener)
    distributed.init_process_group(backend, store=store, rank=split.rank, world_size=count)
