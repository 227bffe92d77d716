"""The router's view of one model's nodes: which exist, which can take requests, and what they can serve together.

The directory (service discovery) supplies only the nodes' addresses. Their health and load come from polling them.
"""

import asyncio
import collections
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, replace

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.fingerprint import differences
from common_engine.protocol.membership import ClusterToken, Member, poll_directory
from common_engine.protocol.request import ROUTED_TASKS, Limits, Task
from common_engine.support.daemon_thread import in_daemon_thread
from common_engine.support.errors import RequestError
from router.clock import RunningClock
from router.cluster.adapter_binding import AdapterBinding, Digests
from router.cluster.model_binding import Binding, Exclusion
from router.cluster.remote_node import RemoteNode
from router.cluster.runtime_adapters import RuntimeAdapters
from router.config import PolicySettings, RouterSettings
from router.placement.node_view import POLL_SECONDS, poll_interval
from router.placement.prefix_index import StoreIndex
from router.placement.roles import RoleBalancer
from router.placement.step_times import placement_step_times, unmeasured_prefill_step_time
from router.slo import Slo

log = logging.getLogger("baton.router")

ListMembers = Callable[[], Awaitable[list[Member]]]

# While `baton up` waits for its nodes, the interval adds to the time that it takes to start.
_STARTING_POLL_SECONDS = 0.1
# /cluster does not wait longer than this for one slow node.
_REFRESH_SECONDS = 0.5
# KV caches that are sized from free memory differ a little, so context lengths within this ratio count as equal.
_SIMILAR_CONTEXT_RATIO = 0.9
# A node that has not been ready for this long is no longer expected back.
_LOST_NODE_TTL_SECONDS = 600.0


class ClusterSnapshot:
    """The nodes, grouped by what they can do now. It is rebuilt whenever a node comes, goes or changes its state.

    A decode node reports one of `ROUTED_TASKS`, a prefill node reports `prefill`, and an encode node only `encode`.
    A node that runs with `--role auto` reports the first two, and so counts as both, whichever role it has now.
    A node that is excluded for running another model appears only in `reachable` and `foreign_decode_nodes`.
    """

    def __init__(self, nodes: Iterable[RemoteNode]) -> None:
        self.reachable = sorted((node for node in nodes if node.is_reachable), key=lambda node: node.member.id)
        self.draining = [node for node in self.reachable if node.draining and not node.exclusion]
        self.prefill_nodes = [node for node in self.reachable if node.ready and Task.PREFILL in node.limits.tasks]
        self.encode_nodes = [node for node in self.reachable if node.ready and node.limits.tasks == {Task.ENCODE}]
        generating = [node for node in self.reachable if ROUTED_TASKS & node.limits.tasks]
        self.ready_decode_nodes = [node for node in generating if node.ready]
        # During a change of model, the old model's last nodes go on serving until their routers have left.
        still_serving = [node for node in generating if node in self.draining and node.status.serves_while_draining]
        self.decode_nodes = self.ready_decode_nodes or still_serving
        # These run another model, for another router.
        self.foreign_decode_nodes = [node for node in generating if node.exclusion and node.status.in_use]
        self.limits = _largest_limits([node.limits for node in self.decode_nodes])

    @property
    def is_outnumbered(self) -> bool:
        """Whether the routers of another model have more decode nodes than this router."""
        staying = [node for node in self.foreign_decode_nodes if not node.draining]
        return len(self.decode_nodes) < len(staying)

    @property
    def is_taking_over(self) -> bool:
        """Whether all decode nodes of another model are leaving. With no spare GPU, ours start only after that."""
        return bool(self.foreign_decode_nodes) and all(node.draining for node in self.foreign_decode_nodes)


class Cluster:
    def __init__(
        self,
        settings: RouterSettings,
        model: Binding,
        *,
        list_members: ListMembers,
        own_adapters: Digests,
        token: ClusterToken,
        clock: RunningClock,
        expected_nodes: int = 0,
    ) -> None:
        """The cluster does not count as healthy until `expected_nodes` nodes have been ready at the same time."""
        self.store = StoreIndex()
        self.clock = clock
        self.weights_digest = ""  # It is known once a decode node has been ready.
        self.runtime_adapters = RuntimeAdapters()
        self._list_members = list_members
        self._token = token
        self._model = model
        self._adapters = AdapterBinding(own_adapters)
        self._is_standby = False
        self._failover_timeout = settings.failover_timeout
        self._num_expected_nodes = expected_nodes
        self._served_names = set(settings.served_model_name or ())
        self._shadowed_adapters: set[str] = set()
        self._warned: set[Member] = set()
        self._nodes: dict[Member, RemoteNode] = {}
        self._snapshot: ClusterSnapshot | None = None
        self._last_healthy_at = -math.inf
        self._has_been_healthy = False
        self._has_been_ready = False
        self._recent_limits = _RecentLimits()
        self._roles = RoleBalancer(Slo.of(settings, {}).tpot, settings.placement)
        self._changed = asyncio.Event()

    @property
    def snapshot(self) -> ClusterSnapshot:
        if self._snapshot is None:
            self._snapshot = ClusterSnapshot(self._nodes.values())
        return self._snapshot

    @property
    def known_nodes(self) -> list[RemoteNode]:
        """The reachable nodes, and those that have stopped answering but are still in the directory."""
        return sorted((node for node in self._nodes.values() if node.status.start_id), key=lambda node: node.member.id)

    @property
    def healthy(self) -> bool:
        if self._num_expected_nodes or not self.snapshot.decode_nodes:
            return False
        # Otherwise a new router would answer 404 for the adapters that were loaded before it started.
        return self._has_been_healthy or self.runtime_adapters.is_up_to_date(self.snapshot.decode_nodes)

    @property
    def outage_seconds(self) -> float:
        """The time since the cluster was last healthy, or infinity. The router's own stalls do not count."""
        return self.clock.now() - self._last_healthy_at

    @property
    def adapters(self) -> Mapping[str, str]:
        """The LoRA adapters' digests, by name. One stays listed while a lost node that had it may come back."""
        return {**self.runtime_adapters.table.loaded, **self._adapters.served}

    @property
    def context(self) -> int | None:
        """The longest sequence that the cluster can serve, or None if it is not healthy."""
        return self.limits().context if self.healthy else None

    def limits(self) -> Limits:
        """Returns the largest decode nodes' limits, with the context length of a larger one that may come back."""
        limits = self.snapshot.limits
        if not (self.healthy and limits):
            raise unavailable()
        return replace(self._recent_limits.extend(limits), adapters=self.adapters)

    def check_ready(self) -> None:
        """Raises if a load balancer should send no requests. It should go on while they can wait for a lost node."""
        if not self.healthy and self.outage_seconds >= self._failover_timeout:
            raise unavailable()
        if not self._has_been_ready:
            message = "Fewer decode nodes are ready for this model than for another. See /cluster."
            raise RequestError(message, status=503)

    def set_policy(self, policy: PolicySettings) -> None:
        self._roles.set_policy(Slo.of(policy, {}).tpot, policy.placement)

    def set_standby(self, *, is_standby: bool) -> None:
        """A cluster that stands by gets no new requests, so none of its nodes need stay for it."""
        self._is_standby = is_standby
        self._update_groups()

    async def find_nodes(self) -> None:
        """Returns once each node that is listed has been probed."""
        await self._follow_directory()
        await asyncio.gather(*(asyncio.shield(node.probe()) for node in self._nodes.values()), return_exceptions=True)
        self._update_limits()

    async def refresh(self) -> None:
        if self._nodes:
            await asyncio.wait([node.probe() for node in self._nodes.values()], timeout=_REFRESH_SECONDS)

    async def next_change(self) -> None:
        """Returns when any node's status arrives, and at the latest after one polling interval."""
        await self._changed.wait()

    async def watch(self) -> None:
        """Follows the directory and polls the nodes, in separate tasks so that a hung directory delays no probe."""
        try:
            async with asyncio.TaskGroup() as tasks:
                on_failure = "Serving goes on with the known nodes."
                tasks.create_task(poll_directory(self._follow_directory, self._poll_interval, on_failure))
                tasks.create_task(self._poll_nodes())
                await in_daemon_thread(self._model.find_weights_digest)
        finally:
            self.runtime_adapters.close()
            nodes = self._nodes.values()
            self._nodes = {}
            self._snapshot = None
            await asyncio.gather(*(node.close() for node in nodes))

    def _poll_interval(self) -> float:
        return _STARTING_POLL_SECONDS if self._num_expected_nodes else POLL_SECONDS

    async def _follow_directory(self) -> None:
        listed = set(await self._list_members())
        # A reachable node is kept even if it is not listed, so that a failure of the directory loses no node.
        gone = [member for member, node in self._nodes.items() if member not in listed and not node.is_reachable]
        await asyncio.gather(*[self._nodes.pop(member).close() for member in gone])
        for member in listed - self._nodes.keys():
            node = RemoteNode(member, self._token, self._find_exclusion, self.clock, self.store, self._on_status)
            self._nodes[member] = node
            node.probe()

    async def _poll_nodes(self) -> None:
        for tick in itertools.count():
            nodes = self._nodes.values()
            # An idle cluster is polled half as often, since polling is then all that uses CPU time.
            is_idle = all(node.state in ("ready", "excluded") and not node.load.num_sequences for node in nodes)
            if not is_idle or tick % 2 == 0:
                for node in nodes:
                    node.probe()
            await asyncio.sleep(min(self._poll_interval(), poll_interval(nodes)))
            self._warn_of_mismatches()
            self._update_step_times()
            self._update_limits()
            self._update_roles()
            self.runtime_adapters.sync(self.snapshot.reachable)
            self._on_status()

    def _on_status(self, has_changed: bool = False) -> None:
        if has_changed:
            self._snapshot = None
            self._update_groups()
            self._update_step_times()
            self._update_limits()
        if self._num_expected_nodes:
            ready = [node for node in self._nodes.values() if node.ready]
            if len(ready) >= self._num_expected_nodes:
                self._num_expected_nodes = 0
        self._update_readiness()
        self._changed.set()
        self._changed.clear()

    def _update_groups(self) -> None:
        ranks_by_group = collections.defaultdict(list)
        for node in self.snapshot.reachable:
            ranks_by_group[node.failure_domain].append(node)
        ready_groups = {node.failure_domain for node in self.snapshot.ready_decode_nodes}
        for node in self._nodes.values():
            node.dp_peers = [rank for rank in ranks_by_group[node.failure_domain] if rank is not node]
            node.is_needed = not self._is_standby and ready_groups <= {node.failure_domain}

    def _update_step_times(self) -> None:
        for pool in (self.snapshot.prefill_nodes, self.snapshot.decode_nodes):
            step_times = placement_step_times(pool, [node.busiest_rank.reported_step_time for node in pool])
            for node, step_time in zip(pool, step_times, strict=True):
                node.step_time = step_time
        if not any(node.is_measured for node in self.snapshot.prefill_nodes):
            for node in self.snapshot.prefill_nodes:
                alike = [other for other in self.snapshot.decode_nodes if other.is_configured_like(node)]
                node.step_time = unmeasured_prefill_step_time(node.step_time, alike)

    def _update_roles(self) -> None:
        if self._num_expected_nodes:
            return
        # Every router must have the same order. The nodes that were started for prefill come first.
        nodes = sorted(self.snapshot.decode_nodes, key=lambda node: (node.member.role != "prefill", node.member.id))
        old_roles = [node.role for node in nodes]
        self._roles.update(nodes, self.snapshot.prefill_nodes, time.monotonic())
        for node, old_role in zip(nodes, old_roles, strict=True):
            if node.role != old_role:
                log.info(f"{node.member.id} moves to the {node.role} pool.")

    def _update_readiness(self) -> None:
        if self.healthy:
            self._has_been_healthy = True
            self.weights_digest = self.snapshot.decode_nodes[0].fingerprint["weights"]
        # A router that takes over from those of another model lets requests wait for its first node.
        awaits_first_node = not self._has_been_healthy and self.snapshot.is_taking_over
        if self.healthy or awaits_first_node:
            self._last_healthy_at = self.clock.now()
            # The old model's routers keep the traffic until the new model has at least as many nodes to carry it.
            if not self._has_been_ready and self._has_probed_all():
                self._has_been_ready = not self.snapshot.is_outnumbered

    def _update_limits(self) -> None:
        serving = {node.member.id: node.limits for node in self.snapshot.decode_nodes}
        self._recent_limits.update(serving, self.clock.now())
        self._adapters.learn(self._recent_limits.adapters, has_probed_all=self._has_probed_all())
        for name in (self._served_names & self.adapters.keys()) - self._shadowed_adapters:
            self._shadowed_adapters.add(name)
            log.error(f"The adapter {name} gets no requests, as --served-model-name has its name. Change one.")

    def _has_probed_all(self) -> bool:
        return all(node.has_been_probed for node in self._nodes.values())

    def _find_exclusion(self, status: pb.NodeStatus) -> Exclusion | None:
        return self._model.check(status) or self._adapters.check(status)

    def _warn_of_mismatches(self) -> None:
        """Warns once about each node that is configured differently from the first decode node."""
        self._warned &= self._nodes.keys()
        if not self.snapshot.decode_nodes:
            return
        reference = self.snapshot.decode_nodes[0]
        for node in self._nodes.values():
            if not node.ready or node.member in self._warned:
                continue
            if mismatch := _describe_mismatch(node, reference):
                self._warned.add(node.member)
                log.warning(f"{node.member.id} differs from {reference.member.id} in {mismatch}.")


def unavailable() -> RequestError:
    message = "No decode node is ready. Try again shortly; /cluster lists the nodes."
    return RequestError(message, status=503, code="no_decode_node")


def _describe_mismatch(node: RemoteNode, reference: RemoteNode) -> str | None:
    """Says how two nodes differ and what follows from it, or returns None if they match."""
    if node.limits.tasks == {Task.ENCODE}:
        is_alike = node.encoder.transfer_group == reference.encoder.transfer_group
        return None if is_alike else "its dtype or its connector, and cannot encode for it"
    if node.transfer_group != reference.transfer_group:
        settings = differences(node.transfer_settings, reference.transfer_settings)
        if not ROUTED_TASKS & node.limits.tasks:
            return f"{settings}, and cannot prefill for it"
        return f"{settings}, so the two exchange no KV, and their outputs may differ"
    if settings := differences(node.numerics, reference.numerics):
        return f"{settings}, so their outputs may differ too"
    if adapters := differences(node.limits.adapters, reference.limits.adapters):
        return f"the adapters {adapters}"
    return None


@dataclass(frozen=True)
class _ExtendedLimits(Limits):
    """The limits of the nodes that are ready, with the longer context length of one that was lost."""

    ready_context: int = 0

    def default_max_tokens(self, prompt_tokens: int) -> int:
        # A request that sets no limit must not wait for the lost node if one that is ready can serve it.
        context = self.ready_context if prompt_tokens < self.ready_context else self.context
        return context - prompt_tokens


class _RecentLimits:
    """Remembers the decode nodes' limits, so that a request that only a lost node could take waits for that node."""

    def __init__(self) -> None:
        # The keys are node ids, so a node that restarts with other limits replaces its own entry.
        self._limits: dict[str, Limits] = {}
        self._seen_at: dict[str, float] = {}

    @property
    def adapters(self) -> list[Mapping[str, str]]:
        """Each node's adapter digests, by name."""
        return [limits.adapters for limits in self._limits.values()]

    def update(self, serving: dict[str, Limits], now: float) -> None:
        for node_id, seen_at in list(self._seen_at.items()):
            if now - seen_at >= _LOST_NODE_TTL_SECONDS:
                del self._limits[node_id]
                del self._seen_at[node_id]
        self._limits |= serving
        self._seen_at |= dict.fromkeys(serving, now)

    def extend(self, limits: Limits) -> Limits:
        """Raises the context length of these limits to that of a clearly larger node that served recently."""
        recent = _largest_limits(self._limits.values())
        if not recent or limits.context >= _SIMILAR_CONTEXT_RATIO * recent.context:
            return limits
        longer = replace(limits, max_model_len=recent.max_model_len, kv_cache_tokens=recent.kv_cache_tokens)
        return _ExtendedLimits(**asdict(longer), ready_context=limits.context)


def _largest_limits(all_limits: Iterable[Limits]) -> Limits | None:
    """Among the nodes with about the longest context length, returns the smallest limits, which all of them meet."""
    ordered = sorted(all_limits, key=lambda limits: limits.context)
    return next((limits for limits in ordered if limits.context >= _SIMILAR_CONTEXT_RATIO * ordered[-1].context), None)
