"""The router's picture of the nodes. The directory says where they are, and each says itself how it is."""

import asyncio
import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import replace

from common_engine.node.daemon_thread import in_daemon_thread
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.fingerprint import differences
from common_engine.protocol.membership import ClusterToken, Directory, Member, keep_asking
from common_engine.protocol.request import Limits
from common_engine.support.errors import RequestError
from router.clock import RunningClock
from router.cluster.adapter_binding import AdapterBinding, read_own_adapters
from router.cluster.model_binding import Exclusion, ModelBinding
from router.cluster.recent_limits import RecentLimits
from router.cluster.remote_node import RemoteNode
from router.cluster.roster import Roster
from router.config import RouterSettings
from router.placement.node_view import trusted_models
from router.placement.prefix_index import StoreIndex

log = logging.getLogger("baton.router")

_POLL_SECONDS = 0.5
# /cluster does not wait longer than this for one slow node.
_REFRESH_SECONDS = 0.5


class Cluster:
    def __init__(
        self,
        directory: Directory,
        token: ClusterToken,
        settings: RouterSettings,
        model: ModelBinding,
        expected_nodes: int = 0,
    ) -> None:
        """It is not healthy until `expected_nodes` have been ready at once."""
        self.store = StoreIndex()
        self.clock = RunningClock()
        self._directory = directory
        self._token = token
        self._model = model
        self._adapters = AdapterBinding(read_own_adapters(settings, directory))
        self._failover_timeout = settings.failover_timeout
        self._expected_nodes = expected_nodes
        self._served_names = set(settings.served_model_name or ())
        self._shadowed_adapters: set[str] = set()
        self._warned: set[Member] = set()
        self._nodes: dict[Member, RemoteNode] = {}
        self._roster: Roster | None = None
        self._last_healthy = -math.inf
        self._has_been_healthy = False
        self._has_been_ready = False
        self._recent_limits = RecentLimits()
        self._changed = asyncio.Event()

    @property
    def roster(self) -> Roster:
        self._roster = self._roster or Roster(self._nodes.values())
        return self._roster

    @property
    def healthy(self) -> bool:
        return not self._expected_nodes and bool(self.roster.decoders)

    @property
    def outage_seconds(self) -> float:
        """Infinite if it has never been healthy. The router's own stalls do not count."""
        return self.clock.now() - self._last_healthy

    @property
    def adapters(self) -> Mapping[str, str]:
        """Their digests, by name. An adapter stays listed while a lost node that had it may come back."""
        return self._adapters.served

    @property
    def context(self) -> int | None:
        return self.limits().context if self.healthy else None

    def limits(self) -> Limits:
        """Those of the largest decode nodes, with the context of a longer one that has been lost and may be back."""
        limits = self.roster.limits
        if not (self.healthy and limits):
            raise unavailable()
        return replace(self._recent_limits.extend(limits), adapters=self.adapters)

    def check_ready(self) -> None:
        """Raises unless a load balancer should send requests, which it should also while they wait for a node."""
        if not self.healthy and self.outage_seconds >= self._failover_timeout:
            raise unavailable()
        if not self._has_been_ready:
            raise RequestError(
                "Fewer decode nodes are ready for this model than for another. See /cluster.", status=503
            )

    async def refresh(self) -> None:
        if self._nodes:
            await asyncio.wait([node.probe() for node in self._nodes.values()], timeout=_REFRESH_SECONDS)

    async def next_change(self) -> None:
        """Returns after any node's status, and at least at every poll."""
        await self._changed.wait()

    async def watch(self) -> None:
        # Apart, so that a directory that hangs delays no probe.
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(
                    keep_asking(self._follow_directory, _POLL_SECONDS, "Serving goes on with the known nodes.")
                )
                tasks.create_task(self._poll_nodes())
                tasks.create_task(self.clock.run())
                await in_daemon_thread(self._model.find_weights_digest)
        finally:
            await asyncio.gather(*(node.close() for node in self._nodes.values()))

    async def _poll_nodes(self) -> None:
        for tick in itertools.count():
            # An idle cluster is asked half as often, as that is all the CPU time that it uses.
            is_idle = all(
                node.state in ("ready", "excluded") and not node.ledger.sequences for node in self._nodes.values()
            )
            for node in () if is_idle and tick % 2 else self._nodes.values():
                node.probe()
            await asyncio.sleep(_POLL_SECONDS)
            self._warn_of_unlike_nodes()
            self._level()
            self._remember_limits()
            self._on_status()

    async def _follow_directory(self) -> None:
        await self._sync(set(await asyncio.to_thread(self._directory.members)))

    def _level(self) -> None:
        for pool in (self.roster.prefillers, self.roster.decoders):
            for node, model in zip(pool, trusted_models(pool, [node.own_step_time for node in pool]), strict=True):
                node.step_time = model

    def _on_status(self, has_changed: bool = False) -> None:
        if has_changed:
            self._roster = None
            self._level()
            self._remember_limits()
            for node in self._nodes.values():
                node.is_needed = all(other is node for other in self.roster.ready_decoders)
        if self._expected_nodes and sum(node.ready for node in self._nodes.values()) >= self._expected_nodes:
            self._expected_nodes = 0
        self._update_readiness()
        self._changed.set()
        self._changed.clear()

    def _update_readiness(self) -> None:
        self._has_been_healthy = self._has_been_healthy or self.healthy
        # A router that takes over from those of another model lets requests wait for its first node.
        if self.healthy or (not self._has_been_healthy and self.roster.is_taking_over):
            self._last_healthy = self.clock.now()
            # The old model's routers keep the traffic until the new model has at least as many nodes to carry it.
            if not self._has_been_ready and not any(node.is_unknown for node in self._nodes.values()):
                self._has_been_ready = not self.roster.is_outnumbered

    def _remember_limits(self) -> None:
        self._recent_limits.note({node.member.id: node.limits for node in self.roster.decoders}, self.clock.now())
        has_heard_all = not any(node.is_unknown for node in self._nodes.values())
        self._adapters.learn(self._recent_limits.adapters, has_heard_all=has_heard_all)
        for name in (self._served_names & self.adapters.keys()) - self._shadowed_adapters:
            self._shadowed_adapters.add(name)
            log.error(f"The adapter {name} gets no requests, as --served-model-name has its name. Change one.")

    def _find_exclusion(self, status: pb.NodeStatus) -> Exclusion | None:
        return self._model.check(status) or self._adapters.check(status)

    def _warn_of_unlike_nodes(self) -> None:
        used = self.roster.decoders
        self._warned &= self._nodes.keys()
        for node in (node for node in self._nodes.values() if used and node.ready and node.member not in self._warned):
            traits = (each.fingerprint | {"connector": each.status.connector} for each in (node, used[0]))
            if node.exchange_group != used[0].exchange_group:
                self._warned.add(node.member)
                effect = "so the two exchange no KV, and may answer differently"
                effect = "and cannot prefill for it" if node.member.role == "prefill" else effect
                log.warning(f"{node.member.id} differs from {used[0].member.id} in {differences(*traits)}, {effect}.")
            elif unlike := differences(node.arithmetic, used[0].arithmetic):
                self._warned.add(node.member)
                log.warning(
                    f"{node.member.id} differs from {used[0].member.id} in {unlike}, so answers may differ too."
                )
            elif unlike := differences(node.limits.adapters, used[0].limits.adapters):
                self._warned.add(node.member)
                log.warning(f"{node.member.id} differs from {used[0].member.id} in the adapters {unlike}.")

    async def _sync(self, listed: set[Member]) -> None:
        # A node that still answers stays, whatever has happened to the directory.
        for member in [member for member, node in self._nodes.items() if member not in listed and not node.answers]:
            await self._nodes.pop(member).close()
        for member in listed - self._nodes.keys():
            node = RemoteNode(member, self._token, self._find_exclusion, self.clock, self.store, self._on_status)
            self._nodes[member] = node
            node.probe()


def unavailable() -> RequestError:
    message = "No decode node is ready. Try again shortly; /cluster lists the nodes."
    return RequestError(message, status=503, code="no_decode_node")
