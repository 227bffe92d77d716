"""Learns the models of a cluster from its nodes, for `--discover-models`.

The nodes that announce one name and version form a group. They may disagree about the weights or the template, as they
do during a rolling update. Each variant then has a context that accepts its nodes, so that those pass their readiness
probes. Only one of the contexts is in the registry, and the others stand by.
"""

import asyncio
import copy
import logging
import math
import tempfile
from dataclasses import dataclass, field
from functools import partial

import grpc

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.membership import Directory, Member, poll_directory
from common_engine.protocol.rpc import describe
from common_engine.support.daemon_thread import in_daemon_thread
from common_engine.support.errors import StartupError, first_line
from router.cluster.cluster import unavailable
from router.config import RouterSettings
from router.http.workers import Workers
from router.models.cards import CardBinding, fetch_card, load_frontend, name_and_version
from router.models.context import ServedModelContext
from router.models.factory import ContextFactory

log = logging.getLogger("baton.router")

_POLL_SECONDS = 0.25
_CARD_RETRY_SECONDS = 1.0
_LOAD_RETRY_SECONDS = 10.0
# A node's drain counts as a sign of a rolling update for this long.
_ROLLOUT_SECONDS = 600.0


@dataclass(eq=False)
class _Variant:
    context: ServedModelContext
    task: asyncio.Task[None]
    folder: tempfile.TemporaryDirectory[str]


@dataclass
class _Group:
    last_seen_at: float
    members: list[Member] = field(default_factory=list)  # These are the nodes that the directory lists.
    variants: list[_Variant] = field(default_factory=list)
    serving: ServedModelContext | None = None
    last_drain_at: float = -math.inf
    loading: asyncio.Task[None] | None = None
    has_tried_to_load: bool = False


class ModelDiscovery:
    """Implements `ModelSource`."""

    _tasks: asyncio.TaskGroup

    def __init__(
        self,
        settings: RouterSettings,
        directory: Directory,
        factory: ContextFactory,
        workers: Workers,
        expected_nodes: int,
    ) -> None:
        """The router does not count as healthy until `expected_nodes` nodes have been ready at the same time."""
        self._settings = settings
        self._directory = directory
        self._factory = factory
        self._registry = factory.registry
        self._clock = factory.clock
        self._workers = workers
        self._num_expected_nodes = expected_nodes
        self._listed: list[Member] | None = None
        self._cards: dict[str, pb.ModelCard] = {}  # The keys of these three are the nodes' start ids.
        self._card_fetches: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[str, str] = {}
        self._groups: dict[tuple[str, str], _Group] = {}
        # Loading a tokeniser takes memory and holds the GIL, so one model is loaded at a time.
        self._load_lock = asyncio.Lock()

    def check_healthy(self) -> None:
        if not (self._registry.is_complete and any(context.cluster.healthy for context in self._registry)):
            raise unavailable()

    def check_ready(self) -> None:
        """One model's outage must not take the router away from the others."""
        if not (self._registry.is_complete and any(context.is_expected for context in self._registry)):
            raise unavailable()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            on_failure = "Serving goes on with the known nodes."
            self._tasks.create_task(poll_directory(self._list_members, lambda: _POLL_SECONDS, on_failure))
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                self._update_members()
                # A name's first version is its default, so every router must load the versions in the same order.
                if self._registry.is_complete or self._has_asked_all():
                    for key, group in sorted(self._groups.items(), key=lambda item: self._started_at(item[1])):
                        self._update_group(key, group)
                self._forget_nodes()
                self._registry.is_complete = self._registry.is_complete or self._has_found_all()

    async def _list_members(self) -> None:
        self._listed = await asyncio.to_thread(self._directory.members)

    def _update_members(self) -> None:
        for group in self._groups.values():
            group.members = []
        for member in self._listed or ():
            fetch = self._card_fetches.get(member.start_id)
            if card := self._cards.get(member.start_id):
                self._groups.setdefault(name_and_version(card), _Group(self._clock.now())).members.append(member)
            elif fetch is None or fetch.done():
                self._card_fetches[member.start_id] = self._tasks.create_task(self._fetch_card(member))

    async def _fetch_card(self, member: Member) -> None:
        try:
            card = await fetch_card(member, self._factory.token)
            name_and_version(card)  # This raises for a card that cannot be read.
            self._cards[member.start_id] = card
        except (grpc.aio.AioRpcError, ValueError, LookupError) as error:
            self._note_failure(member, error)
            await asyncio.sleep(_CARD_RETRY_SECONDS)

    def _started_at(self, group: _Group) -> float:
        return min((self._cards[member.start_id].started_at for member in group.members), default=math.inf)

    def _update_group(self, key: tuple[str, str], group: _Group) -> None:
        now = self._clock.now()
        if group.members or any(variant.context.cluster.snapshot.reachable for variant in group.variants):
            group.last_seen_at = now
        if group.loading is None or group.loading.done():
            member = self._find_unserved_member(group)
            group.loading = self._tasks.create_task(self._add_variant(group, member)) if member else None
        if group.serving and group.serving.cluster.snapshot.draining:
            group.last_drain_at = now
        if group.serving and now - group.last_seen_at > self._settings.failover_timeout:
            log.info(f"{group.serving.title} has no nodes left, and is no longer served.")
            self._registry.remove(group.serving)
            group.serving = None
        for variant in list(group.variants):
            context = variant.context
            if context is group.serving:
                continue
            if context.cluster.healthy and self._should_take_over(context, group):
                self._serve(context, group)
            elif _is_unused(context):
                self._retire(variant, group)
        if not (group.members or group.variants or group.loading):
            del self._groups[key]
            self._factory.metrics.forget_model(*key)

    def _find_unserved_member(self, group: _Group) -> Member | None:
        """Returns a node whose model needs a context. The oldest comes first, so that routers choose alike."""
        candidates = set(group.members)
        for variant in group.variants:
            reachable = variant.context.cluster.snapshot.reachable
            candidates &= {node.member for node in reachable if node.exclusion and node.status.state == "ready"}
        return min(candidates, key=self._precedence, default=None)

    def _precedence(self, member: Member) -> tuple[bool, float]:
        """A node that has failed to give its model must not keep the others from being asked."""
        return member.start_id in self._failures, self._cards[member.start_id].started_at

    async def _add_variant(self, group: _Group, member: Member) -> None:
        async with self._load_lock:
            variant = await self._load_variant(group, member)
        group.has_tried_to_load = True
        if variant is None:
            await asyncio.sleep(_LOAD_RETRY_SECONDS)
        elif group.serving is None:
            self._serve(variant.context, group)

    async def _load_variant(self, group: _Group, member: Member) -> _Variant | None:
        folder = tempfile.TemporaryDirectory(prefix="baton-model-")
        try:
            card = await fetch_card(member, self._factory.token, with_files=True)
            frontend = await in_daemon_thread(partial(load_frontend, card, self._settings, folder))
            input_processors = [each.context.input_processor for each in self._all_variants()]
            await in_daemon_thread(
                partial(self._workers.set_input_processors, [*input_processors, frontend.input_processor])
            )
        except Exception as error:  # One model's files, however broken, must not stop the others.
            self._note_failure(member, error)
            folder.cleanup()
            return None

        # The node's template may have been edited since its first card, and the binding must accept the node.
        card.ClearField("files")
        self._cards[member.start_id] = copy.deepcopy(card)  # Only a copy gives up the files' memory.

        async def list_members() -> list[Member]:
            return group.members

        context = self._factory.make(frontend, CardBinding(card, self._cards.get), list_members, own_adapters={})
        context.cluster.set_standby(is_standby=True)
        variant = _Variant(context, self._tasks.create_task(_run_forever(context)), folder)
        group.variants.append(variant)
        # Until its nodes have answered, the context would seem to have none.
        with context.in_use():
            await context.cluster.find_nodes()
        return variant

    def _should_take_over(self, standby: ServedModelContext, group: _Group) -> bool:
        """A name moves to other weights only in a rolling update, or once its own nodes are no longer waited for."""
        if group.serving is None or not group.serving.is_expected:
            return True
        ours = standby.cluster.snapshot.ready_decode_nodes
        theirs = group.serving.cluster.snapshot.ready_decode_nodes
        if self._clock.now() - group.last_drain_at > _ROLLOUT_SECONDS or len(ours) < max(len(theirs), 1):
            return False
        newest = max([*ours, *theirs], key=lambda node: node.status.started_at)
        return newest in ours

    def _serve(self, context: ServedModelContext, group: _Group) -> None:
        if previous := group.serving:
            log.info(f"{context.title} is now served by its new nodes, as {context.system_fingerprint}.")
            previous.cluster.set_standby(is_standby=True)
            context.cluster.runtime_adapters.table.merge(previous.cluster.runtime_adapters.table.entries.values())
            self._registry.replace(previous, context)
        else:
            log.info(f"Found the model {context.title}.")
            self._registry.add(context)
        context.cluster.set_standby(is_standby=False)
        group.serving = context
        group.last_drain_at = -math.inf

    def _retire(self, variant: _Variant, group: _Group) -> None:
        group.variants.remove(variant)
        variant.task.cancel()
        variant.context.grammar_checker.process.kill()
        variant.folder.cleanup()
        self._tasks.create_task(self._release_input_processors())

    async def _release_input_processors(self) -> None:
        async with self._load_lock:
            input_processors = [variant.context.input_processor for variant in self._all_variants()]
            await in_daemon_thread(partial(self._workers.set_input_processors, input_processors))

    def _all_variants(self) -> list[_Variant]:
        return [variant for group in self._groups.values() for variant in group.variants]

    def _forget_nodes(self) -> None:
        """A node that is reachable keeps its card even if it is not listed, as after a failure of the directory."""
        known = {member.start_id for member in self._listed or ()}
        for variant in self._all_variants():
            known |= {node.member.start_id for node in variant.context.cluster.snapshot.reachable}
        for by_start_id in (self._cards, self._card_fetches, self._failures):
            for start_id in by_start_id.keys() - known:
                del by_start_id[start_id]

    def _has_asked_all(self) -> bool:
        """Whether each node that is listed has given its card, or has failed to."""
        grouped = {member for group in self._groups.values() for member in group.members}
        return self._listed is not None and all(
            member in grouped or member.start_id in self._failures for member in self._listed
        )

    def _has_found_all(self) -> bool:
        """Whether the router has tried to load the model of each node that is listed."""
        if not self._has_asked_all():
            return False
        num_ready = sum(node.ready for context in self._registry for node in context.cluster.snapshot.reachable)
        return all(group.has_tried_to_load for group in self._groups.values()) and num_ready >= self._num_expected_nodes

    def _note_failure(self, member: Member, error: Exception) -> None:
        code = error.code() if isinstance(error, grpc.aio.AioRpcError) else None
        if code == grpc.StatusCode.UNIMPLEMENTED:
            reason = "it runs a release that cannot describe its model"
        else:
            reason = describe(error) if code or isinstance(error, StartupError) else first_line(error)
        if self._failures.get(member.start_id) != reason:
            # A node that was killed stays listed for some seconds.
            level = logging.DEBUG if code == grpc.StatusCode.UNAVAILABLE else logging.ERROR
            log.log(level, f"Cannot learn the model of {member.id}: {reason.rstrip('.')}.")
        self._failures[member.start_id] = reason


async def _run_forever(context: ServedModelContext) -> None:
    """A fault in one model's tasks must not stop the router, which serves the others too."""
    while True:
        try:
            await context.run()
        except Exception:
            log.exception(f"The router's tasks for {context.title} have failed, and start again.")
            await asyncio.sleep(_CARD_RETRY_SECONDS)


def _is_unused(context: ServedModelContext) -> bool:
    return not context.num_requests and all(node.exclusion for node in context.cluster.snapshot.reachable)
