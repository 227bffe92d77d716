"""Keeps the table of the adapters that operators have loaded the same on every node of a model, later ones too."""

import asyncio
import logging
import math
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import grpc

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.adapter_table import AdapterTable
from common_engine.protocol.rpc import describe, is_invalid_request
from common_engine.support.errors import RequestError
from router.cluster.remote_node import RemoteNode

log = logging.getLogger("baton.router")

MAX_ADAPTERS = 1024
_RETRY_SECONDS = 5.0


@dataclass
class _NodeState:
    table_digest: str = ""  # This was the node's digest at the last exchange.
    errors: dict[str, str] = field(default_factory=dict)
    retry_at: float = math.inf
    task: asyncio.Task[None] | None = None


class RuntimeAdapters:
    def __init__(self) -> None:
        self.table = AdapterTable()
        self._states = weakref.WeakKeyDictionary[RemoteNode, _NodeState]()

    def sync(self, nodes: Iterable[RemoteNode]) -> list[asyncio.Task[None]]:
        """Starts an exchange with each node whose table differs. Returns the exchanges that are under way."""
        tasks = []
        for node in with_lora_service(nodes):
            state = self._states.setdefault(node, _NodeState())
            is_current = state.table_digest == self.table.digest == node.status.adapters.table_digest
            if state.task is None and (not is_current or time.monotonic() >= state.retry_at):
                state.task = asyncio.create_task(self._exchange(node, state))
            if state.task:
                tasks.append(state.task)
        return tasks

    def is_up_to_date(self, nodes: Iterable[RemoteNode]) -> bool:
        """Whether this table has the entries of one of these nodes, or none of them has a table."""
        digests = {node.status.adapters.table_digest for node in with_lora_service(nodes)}
        return not digests or self.table.digest in digests

    async def check(self, node: RemoteNode, name: str, source: str) -> pb.AdapterEntry:
        """Has a node find the adapter and check it against the model."""
        if len(self.table.loaded) >= MAX_ADAPTERS and name not in self.table.loaded:
            raise RequestError(f"The model has its limit of {MAX_ADAPTERS} adapters. Unload one first.")
        try:
            return await node.check_adapter(pb.AdapterEntry(name=name, source=source))
        except grpc.aio.AioRpcError as error:
            if is_invalid_request(error):
                raise RequestError(describe(error), "lora_path") from None
            message = f"{node.member.id} could not check the adapter: {describe(error)}. Try again."
            raise RequestError(message, status=503) from None

    def record(self, entry: pb.AdapterEntry) -> None:
        previous = self.table.entries.get(entry.name, pb.AdapterEntry())
        # The change must win even if another router's clock is ahead of this one's.
        entry.changed_at = max(time.time(), math.nextafter(previous.changed_at, math.inf))
        self.table.merge([entry])

    async def publish(self, name: str, nodes: Sequence[RemoteNode]) -> dict[str, str]:
        """Sends the table to the nodes. Returns the error of each node that has failed to load this adapter."""
        # An exchange that was already under way lacks the change, so a second one may be needed.
        for _ in range(2):
            if tasks := self.sync(nodes):
                await asyncio.wait(tasks)
        errors = {node.member.id: self._states[node].errors.get(name) for node in nodes if node in self._states}
        return {node_id: error for node_id, error in errors.items() if error}

    def close(self) -> None:
        for state in self._states.values():
            if state.task:
                state.task.cancel()

    async def _exchange(self, node: RemoteNode, state: _NodeState) -> None:
        try:
            reply = await node.sync_adapters(self.table.message())
        except grpc.aio.AioRpcError as error:
            log.debug(f"Cannot exchange adapters with {node.member.id}: {describe(error)}.")
            return
        finally:
            state.task = None
        theirs = AdapterTable()
        theirs.merge(reply.entries)
        self.table.merge(reply.entries)
        state.table_digest = theirs.digest
        state.errors = dict(reply.errors)
        # The files may yet appear on that node, or the hub may come back.
        state.retry_at = time.monotonic() + _RETRY_SECONDS if reply.errors else math.inf


def with_lora_service(nodes: Iterable[RemoteNode]) -> list[RemoteNode]:
    return [node for node in nodes if node.status.adapters.table_digest and not node.exclusion]
