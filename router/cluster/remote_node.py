"""A real node as the router knows it: polls its status, and decides from that contact alone whether it is alive."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import grpc

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.membership import ClusterToken, Member, Role
from common_engine.protocol.request import Task
from common_engine.protocol.rpc import credentials, describe, open_channel
from common_engine.protocol.wire import decode_limits, fields_of
from common_engine.scheduler.backlog import Backlog, QueuedPrefill
from common_engine.scheduler.step_time import StepTime
from common_engine.support.digests import digest_of
from router.clock import RunningClock
from router.cluster.decode_link import DecodeLink
from router.cluster.model_binding import Exclusion
from router.placement.node_costs import Capacity
from router.placement.node_view import NodeView
from router.placement.prefix_index import StoreIndex

log = logging.getLogger("baton.router")

# A node that is silent for this long, while the router is running, counts as frozen, and its streams fail over.
_STATUS_DEADLINE_SECONDS = 2.5
# Loading a model can block a node's event loop for longer, and a starting node has no streams to lose.
_STARTING_DEADLINE_SECONDS = 15.0
_RETRY_SECONDS = 0.1
# A node may have to download an adapter before it answers.
_ADAPTER_SECONDS = 300.0
# A node's step-time model is trusted once the node has run steps for this long.
_MEASURED_AFTER_SECONDS = 10.0
# These parts of a fingerprint decide which tokens a node generates.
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
        """`on_status` is called after each status, with whether the node has come, gone or changed its state."""
        super().__init__()
        self.member = member
        self.status = pb.NodeStatus()
        self.limits = decode_limits(self.status.limits, member.role)
        self.reported_step_time = self.step_time  # Placement uses `step_time`, which may be a similar node's model.
        self.fingerprint: dict[str, str] = {}
        self.kv_identity = ""  # This digest of the fingerprint goes into the node's block keys.
        self.model_identity = ""  # Nodes that share it can take over each other's streams.
        self.is_reachable = False
        self.exclusion: Exclusion | None = None
        self.is_needed = False  # The router has no other decode node that is ready.
        self._store = store
        self._find_exclusion = find_exclusion
        self._clock = clock
        self._on_status = on_status
        self._token = token
        self._channel = open_channel(member.address)
        self._stub = pb_grpc.NodeStub(self._channel)
        self._lora = pb_grpc.LoRAStub(self._channel)
        self._probe: asyncio.Task[None] | None = None
        self._logged_condition = ""
        self.link = DecodeLink(self._channel, token, member.start_id, self._on_link_broken)

    @property
    def ready(self) -> bool:
        return self.is_reachable and self.state == "ready"

    @property
    def role(self) -> Role:
        """The pool that it is in now."""
        return self.auto_role or self.member.role

    @property
    def state(self) -> str:
        """The state that /cluster and the metrics show."""
        if not self.exclusion:
            return self.status.state
        return "starting" if self.exclusion.kind == "unverified" else "excluded"

    @property
    def has_been_probed(self) -> bool:
        """Whether its first status request has ended, with a reply or without one."""
        return bool(self._logged_condition)

    @property
    def draining(self) -> bool:
        return self.status.state == "draining"

    @property
    def transfer_settings(self) -> dict[str, str]:
        """The settings that must match for two nodes to transfer KV."""
        return self.fingerprint | {"connector": self.status.connector, "kv_cache_groups": self.status.kv_cache_grouping}

    @property
    def failure_domain(self) -> str:
        """The ranks of a data-parallel group share it, because they start and end together."""
        return self.status.data_parallel.group or self.member.start_id

    @property
    def busiest_rank(self) -> "RemoteNode":
        """All the ranks of a group are priced like this one, or one that seemed slower might never get a request."""
        ranks = [rank for rank in (self, *self.dp_peers) if isinstance(rank, RemoteNode)]
        return max(ranks, key=lambda rank: (rank.status.steps.total_tokens, -rank.status.data_parallel.rank))

    @property
    def numerics(self) -> dict[str, str]:
        """The settings, apart from the fingerprint, that change the rounding of its logits."""
        status = self.status
        sharding = "1"
        if not status.is_shard_invariant:
            sharding = f"{status.tensor_parallel_size}{' by expert' if status.expert_parallel else ''}"
        return {"kernels": status.kernels, "tensor-parallel size": sharding}

    def is_configured_like(self, other: "RemoteNode") -> bool:
        """Whether the two would be as fast as each other, given the same hardware."""
        return self.kv_identity == other.kv_identity and self._hardware_use() == other._hardware_use()

    def probe(self) -> asyncio.Task[None]:
        """Requests the node's status, unless a request is already under way."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._poll())
        return self._probe

    def describe(self, adapter_digests: Mapping[str, str]) -> dict[str, Any]:
        """Returns the node's entry in /cluster."""
        status = self.status
        adapters = sorted(name for name, digest in adapter_digests.items() if digest in status.adapters.resident)
        return {
            "id": self.member.id,
            "role": self.role,
            "initial_role": self.member.role,
            "has_auto_role": self.auto_role is not None,
            "tasks": sorted(task.value for task in self.limits.tasks),
            "state": self.state,
            "address": self.member.address,
            "metrics_port": status.metrics_port or None,
            "commit": status.commit or None,
            "weights_digest": self.fingerprint.get("weights"),
            "reason": self.exclusion.reason if self.exclusion else None,
            "pid": status.pid,
            "workers": list(status.workers),
            "model": status.model,
            "kernels": status.kernels,
            "tensor_parallel_size": status.tensor_parallel_size,
            "pipeline_parallel_size": status.pipeline_parallel_size,
            "data_parallel_size": status.data_parallel.size or 1,
            "data_parallel_rank": status.data_parallel.rank,
            "data_parallel_group": status.data_parallel.group or None,
            "nnodes": status.num_hosts or 1,
            "expert_imbalance": status.experts.imbalance or None,
            "experts_moved": status.experts.moved,
            "adapters": adapters,
            "transport": status.transport,
            **fields_of(status.load),
            "step_time": asdict(StepTime.from_message(status.step_time)),
            "capacity": fields_of(status.capacity),
            "max_model_len": status.limits.max_model_len,
        }

    async def check_adapter(self, entry: pb.AdapterEntry) -> pb.AdapterEntry:
        metadata = credentials(self._token(), self.member.start_id)
        checked: pb.AdapterEntry = await self._lora.CheckAdapter(entry, metadata=metadata, timeout=_ADAPTER_SECONDS)
        return checked

    async def sync_adapters(self, table: pb.AdapterTable) -> pb.AdapterTable:
        metadata = credentials(self._token(), self.member.start_id)
        merged: pb.AdapterTable = await self._lora.SyncAdapters(table, metadata=metadata, timeout=_ADAPTER_SECONDS)
        self.limits = dataclasses.replace(self.limits, runtime_adapters=frozenset(merged.servable))
        return merged

    async def close(self) -> None:
        self.is_reachable = False
        self.link.drop()
        if self._probe:
            self._probe.cancel()
        await self._channel.close()

    def _hardware_use(self) -> tuple[object, ...]:
        status = self.status
        sizes = (status.tensor_parallel_size, status.pipeline_parallel_size, status.data_parallel.size)
        return status.kernels, *sizes, status.expert_parallel

    async def _poll(self) -> None:
        try:
            status = await self._fetch_status()
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            self._mark_unreachable(describe(error))
            return
        if status.start_id != self.member.start_id:
            self._mark_unreachable("another node has taken its address")
            return
        before = self._availability()
        self._apply_status(status)
        self._on_status(self._availability() != before)

    async def _fetch_status(self) -> pb.NodeStatus:
        """The deadline is on the router's clock, because a gRPC deadline would run on while the router is stalled."""
        seconds = _STARTING_DEADLINE_SECONDS if self.status.state == "starting" else _STATUS_DEADLINE_SECONDS
        deadline = self._clock.now() + seconds
        while True:
            request = pb.StatusRequest(
                cache_events_seen=self.cache.last_event,
                encoder_cache_events_seen=self.encoder.cache.last_event,
                verdict=self._verdict(),
            )
            reply = asyncio.ensure_future(self._stub.Status(request, metadata=credentials(self._token())))
            try:
                if not await self._clock.wait(reply, deadline):
                    raise TimeoutError(f"it has been silent for {seconds:g} s")
                status: pb.NodeStatus = reply.result()
                return status
            except grpc.aio.AioRpcError:
                # If the router has just stalled, the call may have used a connection that was closed for that reason.
                if not self._clock.stalled_recently or self._clock.now() >= deadline:
                    raise
            finally:
                reply.cancel()
            await asyncio.sleep(_RETRY_SECONDS)

    def _verdict(self) -> pb.Verdict:
        """Tells the node whether this router uses it. The node's readiness and its draining depend on that."""
        if self.exclusion:
            return pb.VERDICT_EXCLUDED
        if not self.fingerprint:
            return pb.VERDICT_UNDECIDED
        return pb.VERDICT_NEEDED if self.is_needed else pb.VERDICT_ACCEPTED

    def _availability(self) -> tuple[object, ...]:
        """Returns everything that decides the node's groups in a `ClusterSnapshot`."""
        status = self.status
        tasks = self.limits.tasks
        return self.is_reachable, self.state, status.state, tasks, status.in_use, status.serves_while_draining

    def _apply_status(self, status: pb.NodeStatus) -> None:
        self.cache.apply(status.cache, time.monotonic())
        if status.store_blocks:
            self._store.add(status.cache.keys, status.store_blocks)
        status.ClearField("cache")
        if status.HasField("encoder"):
            self.encoder.observe(status.encoder, status.connector, time.monotonic())
            status.ClearField("encoder")
        if status.HasField("backlog"):
            self._apply_load(status)
        if status.fingerprint and not self.fingerprint:
            self._apply_identity(status)
        self.adapters.observe(status.adapters, time.monotonic())
        self.status = status
        self.is_reachable = True
        self.exclusion = self._find_exclusion(status)
        if self.exclusion and self.state == "excluded":
            self._log_condition(f"is excluded, as {self.exclusion.reason}", logging.WARNING)
        else:
            self._log_condition(f"is {self.state}", logging.DEBUG if self.state == "starting" else logging.INFO)

    def _apply_load(self, status: pb.NodeStatus) -> None:
        self.reported_step_time = StepTime.from_message(status.step_time)
        busiest = self.busiest_rank
        measured = status.capacity if busiest is self else busiest.status.capacity
        self.capacity = dataclasses.replace(
            Capacity(**fields_of(status.capacity)),
            peer_block_seconds=measured.peer_block_seconds,
            store_block_seconds=measured.store_block_seconds,
        )
        self.has_live_traffic = not status.lacks_live_traffic
        self.is_measured = status.steps.total_seconds > _MEASURED_AFTER_SECONDS
        report = status.backlog
        queue = [QueuedPrefill(**fields_of(entry)) for entry in report.queue]
        backlog = Backlog(
            report.sequences,
            report.context,
            report.tpot,
            queue,
            report.total_prefill_seconds,
            report.total_output_tokens,
        )
        self.load.observe(backlog, time.monotonic(), report.step_age)

    def _apply_identity(self, status: pb.NodeStatus) -> None:
        """Records what the node first reports once its model is loaded, and what never changes after that."""
        self.limits = decode_limits(status.limits, self.member.role)
        if Task.PREFILL in self.limits.tasks and Task.GENERATE in self.limits.tasks:
            self.auto_role = self.member.role
        self.fingerprint = dict(status.fingerprint)
        self.kv_identity = digest_of(self.fingerprint)
        self.transfer_group = f"{self.kv_identity} {status.connector} {status.kv_cache_grouping}"
        self.model_identity = digest_of([self.fingerprint.get(part) for part in _MODEL_PARTS])
        self.step_time = self.reported_step_time
        self.pp_size = status.pipeline_parallel_size or 1
        self.cache.is_disabled = status.caching_is_off
        self.cache.set_window_groups(status.window_groups, status.block_size)

    async def _on_link_broken(self, reason: str) -> None:
        if not self._clock.stalled_recently:
            self._mark_unreachable(reason)
            return
        # A node's keep-alives end the call of a stalled router, so the node may well be alive.
        await asyncio.wait([self.probe()])
        if self.is_reachable:
            log.info(f"The call to {self.member.id} ended while this router was stalled. Its streams go on.")
        self.link.drop(is_alive=self.is_reachable)
        self._on_status(False)  # This wakes the dispatcher, which places the streams again.

    def _mark_unreachable(self, reason: str) -> None:
        if self.is_reachable:
            self.is_reachable = False
            self._on_status(True)
        if self.draining:
            self._log_condition("has left", logging.INFO)
        else:
            # A node that fails to start logs the cause itself.
            never_started = self.status.state != "ready" and "failed to connect" in reason
            self._log_condition("does not answer", logging.DEBUG if never_started else logging.WARNING, f": {reason}")
        self.link.drop()

    def _log_condition(self, condition: str, level: int, detail: str = ".") -> None:
        """Logs the node's condition, unless it is the same as the last time."""
        if condition != self._logged_condition:
            log.log(level, f"{self.member.id} {condition}{detail}")
        self._logged_condition = condition
