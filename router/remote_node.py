"""One node, as a router knows it. Only direct contact decides whether it is alive."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

import grpc

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.fingerprint import digest_of
from common_engine.protocol.membership import ClusterToken, Member
from common_engine.protocol.rpc import credentials, describe, open_channel
from common_engine.protocol.wire import decode_limits, fields_of
from common_engine.scheduling.outlook import Outlook, Queued
from common_engine.scheduling.step_time import StepTime
from router.decode_link import DecodeLink
from router.planning.node_cache import StoreIndex
from router.planning.node_view import Capacity, NodeView

log = logging.getLogger("baton.router")

# A node that is silent for this long counts as frozen, and its streams move on.
_STATUS_DEADLINE_SECONDS = 2.5
# Loading a model can hold a node's event loop for longer, and it has no streams to lose.
_STARTING_DEADLINE_SECONDS = 15.0
_PROVEN_SECONDS = 10.0
# The parts of a fingerprint that decide the tokens.
_MODEL_PARTS = ("weights", "dtype", "rope", "shape")


class RemoteNode(NodeView):
    def __init__(
        self,
        member: Member,
        token: ClusterToken,
        tokenizer_digest: str,
        store: StoreIndex,
        on_status: Callable[[bool], None],
    ) -> None:
        """`on_status` is told whether the node has come, gone or changed its state."""
        super().__init__()
        self.own_step_time = self.step_time  # before it is levelled with its equals'
        self._store = store
        self.member = member
        self.status = pb.NodeStatus()
        self.limits = decode_limits(self.status.limits)
        self.fingerprint: dict[str, str] = {}
        self.kv_identity = ""  # the fingerprint in its block keys
        self.model_identity = ""  # nodes that share it can take over each other's streams
        self.answers = False
        self._tokenizer_digest = tokenizer_digest
        self._on_status = on_status
        self._token = token
        self._channel = open_channel(member.address)
        self._stub = pb_grpc.NodeStub(self._channel)
        self._probe: asyncio.Task[None] | None = None
        self._condition = ""
        self.link = DecodeLink(self._channel, token, self._lose)

    @property
    def ready(self) -> bool:
        return self.answers and self.status.state == "ready" and self.status.tokenizer_digest == self._tokenizer_digest

    @property
    def draining(self) -> bool:
        return self.status.state == "draining"

    @property
    def arithmetic(self) -> dict[str, str]:
        """What decides the last bits of its answers, beside its fingerprint."""
        size = str(self.status.tensor_parallel_size) + " by expert" * self.status.expert_parallel
        return {"kernels": self.status.kernels, "tensor-parallel size": size}

    def probe(self) -> asyncio.Task[None]:
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask_status())
        return self._probe

    def describe(self) -> dict[str, Any]:
        member, status = self.member, self.status
        identity = {"id": member.id, "role": member.role, "state": status.state, "address": member.address}
        process = {"pid": status.pid, "workers": list(status.workers), "model": status.model, "kernels": status.kernels}
        process |= {name: getattr(status, name) for name in ("tensor_parallel_size", "pipeline_parallel_size")}
        process["adapters"] = [
            name for name, digest in sorted(self.limits.adapters.items()) if digest in status.adapters.resident
        ]
        costs: dict[str, Any] = {"step_time": fields_of(status.step_time), "capacity": fields_of(status.capacity)}
        costs |= {"max_model_len": status.limits.max_model_len}
        return identity | process | {"transport": status.transport} | fields_of(status.load) | costs

    async def close(self) -> None:
        self.answers = False
        self.link.drop()
        if self._probe:
            self._probe.cancel()
        await self._channel.close()

    async def _ask_status(self) -> None:
        request = pb.StatusRequest(cache_events_seen=self.cache.last_event)
        deadline = _STARTING_DEADLINE_SECONDS if self.status.state == "starting" else _STATUS_DEADLINE_SECONDS
        try:
            status = await self._stub.Status(request, metadata=credentials(self._token()), timeout=deadline)
        except grpc.aio.AioRpcError as error:
            return self._lose(describe(error))
        if status.start_id != self.member.start_id:
            return self._lose("another node has taken its address")
        has_changed = not self.answers or status.state != self.status.state
        self._take(status)
        return self._on_status(has_changed)

    def _take(self, status: pb.NodeStatus) -> None:
        self.cache.apply(status.cache, time.monotonic())
        if status.store_blocks:
            self._store.add(status.cache.keys, status.store_blocks)
        status.ClearField("cache")
        if status.HasField("outlook"):
            self._take_forecast(status)
        if status.fingerprint and not self.fingerprint:
            self.limits, self.fingerprint = decode_limits(status.limits), dict(status.fingerprint)
            self.kv_identity = digest_of(self.fingerprint)
            self.exchange_group = f"{self.kv_identity} {status.connector}"
            self.step_time, self.cache.is_off = self.own_step_time, status.caching_is_off
            self.model_identity = digest_of([self.fingerprint.get(part) for part in _MODEL_PARTS])
        self.adapters.observe(status.adapters, time.monotonic())
        self.status, self.answers = status, True
        if status.tokenizer_digest == self._tokenizer_digest:
            self._note(f"is {status.state}", logging.DEBUG if status.state == "starting" else logging.INFO)
        else:
            self._note(f"gets no requests, as its model ({status.model}) has another tokeniser", logging.WARNING)

    def _take_forecast(self, status: pb.NodeStatus) -> None:
        self.own_step_time, self.capacity = (
            StepTime(**fields_of(status.step_time)),
            Capacity(**fields_of(status.capacity)),
        )
        self.is_proven = status.steps.total_seconds > _PROVEN_SECONDS
        seen, queue = status.outlook, [Queued(**fields_of(entry)) for entry in status.outlook.queue]
        self.ledger.observe(Outlook(seen.sequences, seen.context, seen.tpot, queue), time.monotonic(), seen.step_age)

    def _lose(self, reason: str) -> None:
        if self.answers:
            self.answers = False
            self._on_status(True)
        if self.draining:
            self._note("has left", logging.INFO)
        else:
            # A node that fails to start says why itself.
            is_noise = self.status.state != "ready" and "failed to connect" in reason
            self._note("does not answer", logging.DEBUG if is_noise else logging.WARNING, f": {reason}")
        self.link.drop()

    def _note(self, condition: str, level: int, detail: str = ".") -> None:
        if condition != self._condition:
            log.log(level, f"{self.member.id} {condition}{detail}")
        self._condition = condition
