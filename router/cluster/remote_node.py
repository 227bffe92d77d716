"""One node, as a router knows it. Only direct contact decides whether it is alive."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

import grpc

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.membership import ClusterToken, Member
from common_engine.protocol.rpc import credentials, describe, open_channel
from common_engine.protocol.wire import decode_limits, fields_of
from common_engine.scheduler.backlog import Backlog, QueuedPrefill
from common_engine.scheduler.step_time import StepTime
from common_engine.support.digests import digest_of
from router.clock import RunningClock
from router.cluster.decode_link import DecodeLink
from router.cluster.model_binding import Exclusion
from router.placement.node_view import Capacity, NodeView
from router.placement.prefix_index import StoreIndex

log = logging.getLogger("baton.router")

# A node that is silent for this long, while the router is running, counts as frozen, and its streams move on.
_STATUS_DEADLINE_SECONDS = 2.5
# Loading a model can hold a node's event loop for longer, and it has no streams to lose.
_STARTING_DEADLINE_SECONDS = 15.0
_RETRY_SECONDS = 0.1
_PROVEN_SECONDS = 10.0
# The parts of a fingerprint that decide the tokens.
_MODEL_PARTS = ("weights", "dtype", "rope", "shape")


class RemoteNode(NodeView):
    def __init__(
        self,
        member: Member,
        token: ClusterToken,
        find_exclusion: Callable[[pb.NodeStatus], Exclusion | None],
        clock: RunningClock,
        store: StoreIndex,
        on_status: Callable[[bool], None],
    ) -> None:
        """`on_status` is told whether the node has come, gone or changed its state."""
        super().__init__()
        self.own_step_time = self.step_time  # before it is levelled with its equals'
        self._store = store
        self.member = member
        self.status = pb.NodeStatus()
        self.limits = decode_limits(self.status.limits, member.role)
        self.fingerprint: dict[str, str] = {}
        self.kv_identity = ""  # the fingerprint in its block keys
        self.model_identity = ""  # nodes that share it can take over each other's streams
        self.answers = False
        self.exclusion: Exclusion | None = None
        self.is_needed = False  # the router has no other decode node that is ready
        self._find_exclusion = find_exclusion
        self._clock = clock
        self._on_status = on_status
        self._token = token
        self._channel = open_channel(member.address)
        self._stub = pb_grpc.NodeStub(self._channel)
        self._probe: asyncio.Task[None] | None = None
        self._condition = ""
        self.link = DecodeLink(self._channel, token, member.start_id, self._on_link_broken)

    @property
    def ready(self) -> bool:
        return self.answers and self.state == "ready"

    @property
    def state(self) -> str:
        """As /cluster and the metrics show it."""
        if not self.exclusion:
            return self.status.state
        return "starting" if self.exclusion.kind == "unverified" else "excluded"

    @property
    def is_unknown(self) -> bool:
        """Whether its first status request is still under way."""
        return not self._condition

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
        member = self.member
        status = self.status
        identity = {"id": member.id, "role": member.role, "state": self.state, "address": member.address}
        model = {"commit": status.commit or None, "weights_digest": self.fingerprint.get("weights")}
        model["reason"] = self.exclusion.reason if self.exclusion else None
        process = {"pid": status.pid, "workers": list(status.workers), "model": status.model, "kernels": status.kernels}
        process |= {name: getattr(status, name) for name in ("tensor_parallel_size", "pipeline_parallel_size")}
        process["adapters"] = [
            name for name, digest in sorted(self.limits.adapters.items()) if digest in status.adapters.resident
        ]
        costs: dict[str, Any] = {"step_time": fields_of(status.step_time), "capacity": fields_of(status.capacity)}
        costs |= {"max_model_len": status.limits.max_model_len}
        return identity | model | process | {"transport": status.transport} | fields_of(status.load) | costs

    async def close(self) -> None:
        self.answers = False
        self.link.drop()
        if self._probe:
            self._probe.cancel()
        await self._channel.close()

    async def _ask_status(self) -> None:
        try:
            status = await self._fetch_status()
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            return self._lose(describe(error))
        if status.start_id != self.member.start_id:
            return self._lose("another node has taken its address")
        before = self._standing()
        self._take(status)
        return self._on_status(self._standing() != before)

    async def _fetch_status(self) -> pb.NodeStatus:
        """The call has no gRPC deadline, which would go on running while the router is frozen."""
        seconds = _STARTING_DEADLINE_SECONDS if self.status.state == "starting" else _STATUS_DEADLINE_SECONDS
        deadline = self._clock.now() + seconds
        while True:
            request = pb.StatusRequest(cache_events_seen=self.cache.last_event, verdict=self._verdict())
            reply = asyncio.ensure_future(self._stub.Status(request, metadata=credentials(self._token())))
            try:
                if not await self._clock.wait(reply, deadline):
                    raise TimeoutError(f"it has been silent for {seconds:g} s")
                status: pb.NodeStatus = reply.result()
                return status
            except grpc.aio.AioRpcError:
                # After a stall, the call may have used a connection that was closed because of it.
                if not self._clock.stalled_recently or self._clock.now() >= deadline:
                    raise
            finally:
                reply.cancel()
            await asyncio.sleep(_RETRY_SECONDS)

    def _verdict(self) -> pb.Verdict:
        if self.exclusion:
            return pb.VERDICT_EXCLUDED
        if not self.fingerprint:
            return pb.VERDICT_UNDECIDED
        return pb.VERDICT_NEEDED if self.is_needed else pb.VERDICT_ACCEPTED

    def _standing(self) -> tuple[object, ...]:
        """All that its place in the roster depends on."""
        return self.answers, self.state, self.status.state, self.status.in_use, self.status.serves_while_draining

    def _take(self, status: pb.NodeStatus) -> None:
        self.cache.apply(status.cache, time.monotonic())
        if status.store_blocks:
            self._store.add(status.cache.keys, status.store_blocks)
        status.ClearField("cache")
        if status.HasField("backlog"):
            self._take_forecast(status)
        if status.fingerprint and not self.fingerprint:
            self.limits = decode_limits(status.limits, self.member.role)
            self.fingerprint = dict(status.fingerprint)
            self.kv_identity = digest_of(self.fingerprint)
            self.exchange_group = f"{self.kv_identity} {status.connector}"
            self.step_time = self.own_step_time
            self.cache.is_disabled = status.caching_is_off
            self.model_identity = digest_of([self.fingerprint.get(part) for part in _MODEL_PARTS])
        self.adapters.observe(status.adapters, time.monotonic())
        self.status = status
        self.answers = True
        self.exclusion = self._find_exclusion(status)
        if self.exclusion and self.state == "excluded":
            self._note(f"is excluded, as {self.exclusion.reason}", logging.WARNING)
        else:
            self._note(f"is {self.state}", logging.DEBUG if self.state == "starting" else logging.INFO)

    def _take_forecast(self, status: pb.NodeStatus) -> None:
        self.own_step_time = StepTime(**fields_of(status.step_time))
        self.capacity = Capacity(**fields_of(status.capacity))
        self.is_proven = status.steps.total_seconds > _PROVEN_SECONDS
        seen = status.backlog
        queue = [QueuedPrefill(**fields_of(entry)) for entry in seen.queue]
        self.ledger.observe(Backlog(seen.sequences, seen.context, seen.tpot, queue), time.monotonic(), seen.step_age)

    async def _on_link_broken(self, reason: str) -> None:
        if not self._clock.stalled_recently:
            self._lose(reason)
            return
        # A node's keep-alives end the call of a router that is frozen, so this says nothing about the node yet.
        await asyncio.wait([self.probe()])
        if self.answers:
            log.info(f"The call to {self.member.id} ended while this router was stalled. Its streams go on.")
        self.link.drop(is_alive=self.answers)
        self._on_status(False)  # wakes the dispatcher, which places the streams again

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
