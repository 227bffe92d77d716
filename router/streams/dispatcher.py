"""Puts streams on nodes, and moves them when a node dies, freezes or drains."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import cast

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import TRY_ELSEWHERE, Failure, Token
from common_engine.protocol.request import Limits
from common_engine.protocol.wire import encode_request
from common_engine.support.errors import RequestError
from router.cluster.cluster import Cluster, unavailable
from router.cluster.decode_link import NodeLost
from router.cluster.remote_node import RemoteNode
from router.config import RouterSettings
from router.fair_queue import LoopPacer
from router.http.responses import as_refusal
from router.metrics.router_metrics import Metrics
from router.placement.admission import MAX_SEQUENCES_PER_NODE, QUEUE_FULL, Overloaded
from router.placement.placer import Placer
from router.placement.policy import Placement, PlacementRequest
from router.placement.reservation import LoadReservation
from router.slo import Slo
from router.streams.stream import Stream

_ALL_TENANTS = ""


class _Assignment:
    """A stream's time on one decode node."""

    def __init__(self, booking: LoadReservation[RemoteNode], now: float) -> None:
        self.booking = booking
        self.decode = booking.plan.decode
        self.begun = now
        self.wire_id = -1

    def end(self) -> None:
        if self.booking.choices:
            self.booking.end_choices(self.booking.choices)
            self.decode.link.cancel(self.wire_id)
        self.decode.link.release(self.wire_id)


class Dispatcher:
    def __init__(self, cluster: Cluster, settings: RouterSettings, metrics: Metrics) -> None:
        self._cluster = cluster
        self._settings = settings
        self._metrics = metrics
        self._placer = Placer(cluster.store)
        self._usual_tpot = Slo.of(settings, {}).tpot
        self._pacer = LoopPacer()
        self._stays: dict[Stream, _Assignment] = {}
        self._paused: dict[Stream, float] = {}  # in order of arrival, with their deadlines on the cluster's clock

    async def limits(self) -> Limits:
        """While the last decode node may still come back, a new request waits for it as the streams do."""
        while not self._cluster.healthy and self._cluster.outage_seconds < self._settings.failover_timeout:
            await self._cluster.next_change()
        return self._cluster.limits()

    async def wait_for_nodes(self, streams: list[Stream]) -> None:
        """Waits until every new stream has a node that could take it. A long one may need a node that was lost."""
        seconds = self._settings.failover_timeout
        deadline = self._cluster.clock.now() + seconds
        await self.limits()
        while not all(self._candidates(stream) for stream in streams):
            if self._cluster.clock.now() >= deadline:
                message = f"No decode node that can take this request came within {seconds:g} s (--failover-timeout)."
                raise RequestError(message, status=503, code="failover_timeout")
            await self._cluster.next_change()

    def queue_room(self, tenant: str) -> int:
        """At most how many more sequences this tenant could have. Raises a refusal if that is none."""
        decoders = self._cluster.roster.decoders
        if not decoders:  # The request will wait for a node, and be judged then.
            return MAX_SEQUENCES_PER_NODE
        room = self._placer.admission.queue_room(tenant, decoders)
        if room <= 0:
            raise RequestError(QUEUE_FULL, status=429, code="queue_full")
        return room

    def start(self, stream: Stream) -> Placement[RemoteNode]:
        if not (plan := self._place(stream)):
            raise unavailable()
        return plan

    def go_on_with(self, stream: Stream) -> None:
        """Places a stream that was admitted before. If no node can take it, it waits for one."""
        self._pause(stream)
        self._resume(stream)

    def stop(self, stream: Stream) -> None:
        self._paused.pop(stream, None)
        if stay := self._stays.pop(stream, None):
            stay.end()

    async def run(self) -> None:
        """A lost node may have had thousands of streams, so they move in slices and the others go on meanwhile."""
        while True:
            await self._cluster.next_change()
            async for stream in self._pacer.each(list(self._paused), _ALL_TENANTS):
                if stream in self._paused:
                    self._resume(stream)
            if any(node.ledger.own_sequences for node in self._cluster.roster.draining):
                async for stream in self._pacer.each(list(self._stays), _ALL_TENANTS):
                    self._leave_if_draining(stream)

    def _leave_if_draining(self, stream: Stream) -> None:
        """A stream that no other node could take stays, and its node waits for it."""
        stay = self._stays.get(stream)
        if stay and stay.decode.draining and any(node.ready for node in self._candidates(stream)):
            _expect_cached(stream, stay.decode)
            self._move(stream, "drain")
            self._resume(stream)

    def _candidates(self, stream: Stream) -> list[RemoteNode]:
        nodes = self._cluster.roster.decoders
        if stream.model_identity:
            nodes = [node for node in nodes if node.model_identity == stream.model_identity]
        nodes = [stream.wishes.home] if stream.wishes.home and stream.wishes.home in nodes else nodes
        nodes = [node for node in nodes if node.limits.admits(stream.request)]
        now = time.monotonic()
        return [node for node in nodes if not node.adapters.has_failed(stream.request.adapter, now)] or nodes

    def _place(self, stream: Stream) -> Placement[RemoteNode] | None:
        if not (decoders := self._candidates(stream)):
            return None
        now = time.monotonic()
        roster = self._cluster.roster
        demand = self._demand(stream, now)
        prefillers = [
            node
            for node in roster.prefillers
            if node.limits.context >= demand.tokens and node.limits.has_adapter(demand.adapter)
        ]
        try:
            booking = self._placer.place(demand, decoders, prefillers, roster.draining, now)
        except Overloaded as refusal:
            self._metrics.count_offer(demand, refusal.plan)
            raise
        plan = booking.plan
        if stream.is_new:
            self._metrics.count_offer(demand, plan)
            self._metrics.placements[plan.kind].inc()
        stay = self._stays[stream] = _Assignment(booking, now)
        stream.node = plan.decode
        stream.model_identity = plan.decode.model_identity
        hints = replace(booking.hints, traceparent=stream.wishes.traceparent)
        submit = pb.Submit(
            request=encode_request(replace(stream.remainder(), hints=hints)),
            prefill_address=plan.prefill.member.address if plan.prefill else "",
            peers=[pb.Peer(address=plan.peer[0].member.address, blocks=plan.peer[1])] if plan.peer else [],
        )
        stay.wire_id = plan.decode.link.submit(submit, partial(self._receive, stream, stay))
        return plan

    def _demand(self, stream: Stream, now: float) -> PlacementRequest:
        request = stream.request
        timeline = stream.timeline
        answer = max(stream.answers.values(), key=len)
        params = stream.stands_for if stream.is_new else request.params
        assert params and params.max_tokens  # noqa: PT018
        length = self._placer.answer_length.expect(
            params.min_tokens if params.stop_token_ids else params.max_tokens, params.max_tokens
        )
        return PlacementRequest(
            tokens=len(request.prompt) + len(answer),
            keys=lambda node: stream.keys(cast(RemoteNode, node), answer),
            answer_tokens=max(length - len(answer), 1),
            choices=params.n if stream.is_new else len(stream.answers),
            priority=request.priority,
            adapter=request.adapter,
            tenant=stream.wishes.tenant,
            is_resumed=not stream.is_new,
            waited=now - timeline.arrived,
            ttft=timeline.ttft_limit,
            tpot=timeline.tpot_limit if params.max_tokens > 1 else math.inf,
            sets_tpot=timeline.tpot_limit < self._usual_tpot,
            mode=stream.wishes.mode,
            # Prompt logprobs need every position's logits, which only computing the prompt can give.
            uses_caches=params.prompt_logprobs is None or 0 not in stream.answers or bool(stream.answers[0]),
        )

    def _receive(self, stream: Stream, stay: _Assignment, event: Token | Failure | NodeLost) -> None:
        if isinstance(event, Token):
            try:
                self._take_token(stream, stay, event)
            except Exception as error:  # it must not break the call that the node's other streams share
                self._fail(stream, as_refusal(error))
        elif isinstance(event, Failure):
            if not (event.status == TRY_ELSEWHERE and self._try_elsewhere(stream, stay.decode)):
                self._fail(stream, RequestError(event.message, status=event.status))
        elif event.is_alive:
            _expect_cached(stream, stay.decode)
            self._take_off_node(stream)
        else:
            if event.had_requests and not stay.decode.draining:
                stream.deaths.add(stay.decode.member.start_id)
            if not stream.has_begun:  # it has no tokens yet, so a node of another precision may take it
                stream.model_identity = ""
            if len(stream.deaths) < self._settings.max_failovers:
                self._move(stream, "loss")
            else:
                message = (
                    f"{len(stream.deaths)} decode nodes died under this request, which is the limit of --max-failovers."
                )
                self._fail(stream, RequestError(message, status=500, code="too_many_failovers"))

    def _try_elsewhere(self, stream: Stream, node: RemoteNode) -> bool:
        """The node cannot load its adapter. Returns whether it has moved."""
        now = time.monotonic()
        adapter = stream.request.adapter
        node.adapters.note_failure(adapter, now)
        stream.deaths.add(node.member.start_id)
        has_hope = any(not other.adapters.has_failed(adapter, now) for other in self._candidates(stream))
        if moves := has_hope and len(stream.deaths) < self._settings.max_failovers:
            self._move(stream, "loss")
            self._resume(stream)
        return moves

    def _take_token(self, stream: Stream, stay: _Assignment, token: Token) -> None:
        if not (piece := stream.read(token)):
            return
        stay.booking.add_tokens(1)
        self._time_token(stream, stay, token)
        if piece.finish_reason:
            answer = stream.answers.pop(token.choice)
            if stream.stands_for is stream.request.params and not stream.wishes.home:
                self._placer.answer_length.learn(len(answer))
            # Hashing every choice of a large `n` would hold up the loop, and the node soon reports their blocks itself.
            if not stream.answers:
                # The last token has no KV yet.
                stay.decode.cache.expect(stream.keys(stay.decode, answer[:-1]), time.monotonic())
            stay.booking.end_choices(1)
            if not token.finish_reason:
                stay.decode.link.cancel(stay.wire_id, token.choice)
            if not stream.answers:
                self.stop(stream)
        stream.audience.hear(stream, piece)

    def _time_token(self, stream: Stream, stay: _Assignment, token: Token) -> None:
        timeline = stream.timeline
        now = time.monotonic()
        if timeline.ttft is None:
            timeline.queue_seconds = token.queue_seconds
            timeline.transfer_seconds = token.transfer_seconds
            if stream.is_new:
                self._placer.learn_ttft(stream.wishes.tenant, now - timeline.arrived, timeline.ttft_limit, now)
            if not stream.wishes.home:
                self._metrics.prediction_errors.observe(abs(stay.booking.plan.ttft / (now - stay.begun) - 1))
        if (gap := timeline.add_token(token.choice, now)) is not None:
            self._metrics.token_gaps.observe(gap)

    def _move(self, stream: Stream, cause: str) -> None:
        self._metrics.failovers[cause].inc()
        self._take_off_node(stream)

    def _take_off_node(self, stream: Stream) -> None:
        """The stream is then paused, until `_resume` finds it a node."""
        self.stop(stream)
        stream.moves += 1
        self._pause(stream)

    def _pause(self, stream: Stream) -> None:
        self._paused[stream] = self._cluster.clock.now() + self._settings.failover_timeout
        stream.pause()

    def _resume(self, stream: Stream) -> None:
        if self._place(stream):
            stream.paused_at = None
            del self._paused[stream]
        elif self._cluster.clock.now() >= self._paused[stream]:
            seconds = self._settings.failover_timeout
            message = (
                f"Its decode node was lost, and no other of that model came within {seconds:g} s (--failover-timeout)."
            )
            self._fail(stream, RequestError(message, status=503, code="failover_timeout"))

    def _fail(self, stream: Stream, error: RequestError) -> None:
        self.stop(stream)
        stream.audience.fail(error)


def _expect_cached(stream: Stream, node: RemoteNode) -> None:
    """Notes that the node has the KV of the stream's tokens so far, but for the last."""
    for answer in stream.answers.values():
        node.cache.expect(stream.keys(node, answer[:-1]), time.monotonic())
