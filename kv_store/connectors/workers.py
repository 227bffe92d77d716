"""The connector of a node whose model is split. Each worker has one of its own, and moves its own heads and layers."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from common_engine.executor.multiproc.memory import WorkerMemory
from common_engine.kv_cache.memory import BlockMemory, KVCacheBuffer
from common_engine.support.errors import EngineLost
from kv_store.connectors.interface import AbandonedTransfer, Connector, Lease, Pull, TransferError


class WorkersConnector:
    memory: WorkerMemory

    def __init__(self, name: str, make_for_rank: Callable[[int], Connector]) -> None:
        self.transport = name
        self._make_for_rank = make_for_rank
        self._ids = itertools.count()

    async def start(self, memory: BlockMemory) -> None:
        assert isinstance(memory, WorkerMemory)
        self.memory = memory
        await _from_all(memory.host(_InWorker, self._make_for_rank))
        await _from_all(memory.ask_guests("start"))

    @contextlib.contextmanager
    def lease(self) -> Iterator["_WorkersLease"]:
        number = next(self._ids)
        try:
            yield _WorkersLease(self.memory, number)
        finally:
            self.memory.ask_guests("end_lease", number)

    def pull(self) -> contextlib.closing["_WorkersPull"]:
        return contextlib.closing(_WorkersPull(self, next(self._ids)))

    async def close(self) -> None:
        """The connectors end with their workers."""


class _WorkersLease:
    def __init__(self, memory: WorkerMemory, number: int) -> None:
        self._memory, self._number = memory, number

    async def offer(self, blocks: list[int], keys: list[bytes]) -> bytes:
        try:
            return b"".join(await _from_all(self._memory.ask_guests("offer", self._number, blocks)))
        except EngineLost as error:
            raise TransferError(str(error)) from None


class _Report(NamedTuple):
    fault: str
    is_settled: bool
    transport: str


class _WorkersPull:
    def __init__(self, connector: WorkersConnector, number: int) -> None:
        self.unsettled: AbandonedTransfer | None = None
        self._connector, self._number = connector, number

    async def read(self, ticket: bytes, first: int, into: list[int]) -> None:
        memory, reports = self._connector.memory, list[_Report]()
        try:
            reports = await _from_all(memory.ask_guests("read", self._number, ticket, first, into))
        finally:
            # If this was cancelled, the workers write on until they hear of it.
            if not (reports and all(report.is_settled for report in reports)):
                self.unsettled = AbandonedTransfer(
                    into, asyncio.create_task(_ended(memory.ask_guests("end_pull", self._number)))
                )
        self._connector.transport = reports[0].transport
        if fault := next((report.fault for report in reports if report.fault), None):
            raise TransferError(fault)

    def close(self) -> None:
        if not self.unsettled:
            self._connector.memory.ask_guests("end_pull", self._number)


async def _from_all(replies: list[Future[Any]]) -> list[Any]:
    results = await asyncio.gather(*map(asyncio.wrap_future, replies), return_exceptions=True)
    if error := next((result for result in results if isinstance(result, BaseException)), None):
        raise error
    return results


async def _ended(replies: list[Future[None]]) -> None:
    with contextlib.suppress(EngineLost):
        await _from_all(replies)


class _InWorker:
    """One worker's connector, with the leases and pulls that its node has open, by number."""

    def __init__(self, pool: KVCacheBuffer, rank: int, make_for_rank: Callable[[int], Connector]) -> None:
        self._pool, self._connector = pool, make_for_rank(rank)
        self._leases: dict[int, Lease] = {}
        self._pulls: dict[int, Pull] = {}
        self._reads: dict[int, asyncio.Task[None]] = {}
        self._exits: dict[int, contextlib.ExitStack] = {}

    async def start(self) -> None:
        await self._connector.start(self._pool)

    async def offer(self, number: int, blocks: list[int]) -> bytes:
        if number not in self._leases:
            self._leases[number] = self._enter(number, self._connector.lease())
        return await self._leases[number].offer(blocks, [])

    async def end_lease(self, number: int) -> None:
        if self._leases.pop(number, None):
            self._exits.pop(number).close()

    async def read(self, number: int, ticket: bytes, first: int, into: list[int]) -> _Report:
        if number not in self._pulls:
            self._pulls[number] = self._enter(number, self._connector.pull())
        pull = self._pulls[number]
        read = self._reads[number] = asyncio.create_task(pull.read(ticket, first, into))
        await asyncio.wait([read])
        if isinstance(error := asyncio.CancelledError() if read.cancelled() else read.exception(), EngineLost):
            raise error
        fault = str(error) or type(error).__name__ if error else ""
        return _Report(fault, pull.unsettled is None, self._connector.transport)

    async def end_pull(self, number: int) -> None:
        """Returns once nothing more can land."""
        if pull := self._pulls.pop(number, None):
            read = self._reads.pop(number)
            read.cancel()
            await asyncio.wait([read])
            self._exits.pop(number).close()
            if pull.unsettled:
                await asyncio.wait([pull.unsettled.ended])

    def _enter(self, number: int, context: contextlib.AbstractContextManager[Any]) -> Any:
        self._exits[number] = contextlib.ExitStack()
        return self._exits[number].enter_context(context)
