"""Places one model's streams on its nodes, and moves them when a node dies, freezes, drains or changes its role."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import TRY_ELSEWHERE, Failure, Pooled, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.wire import encode_request
from common_engine.support.errors import RequestError
from router.cluster.cluster import Cluster, unavailable
from router.cluster.decode_link import NodeLost
from router.cluster.remote_node import RemoteNode
from router.config import PolicySettings, RouterSettings
from router.fair_queue import LoopPacer
from router.http.errors import as_request_error
from router.metrics.model_metrics import ModelMetrics
from router.placement.admission import MAX_SEQUENCES_PER_NODE, Overloaded
from router.placement.encoding import MediaPlacement
from router.placement.estimates import PlacementRequest
from router.placement.node_view import POLL_SECONDS, NodeView
from router.placement.placer import LoadReservation, Placer
from router.placement.roles import nodes_to_drain
from router.slo import Slo
from router.streams.batch_streams import BatchStreams
from router.streams.generation import Stream
from router.streams.placement_request import expected_output_tokens, make_placement_request
from router.streams.stats import Failover

_ALL_TENANTS = ""
_SPARE_CAPACITY_POLL_SECONDS = 0.02


class _Assignment:
    """A stream's time on one decode node, and the load that is reserved for it there."""

    def __init__(self, reservation: LoadReservation[RemoteNode], start_time: float) -> None:
        self.reservation = reservation
        self.placement = reservation.placement
        self.node = self.placement.decode
        self.start_time = start_time
        self.wire_id = -1

    def end(self) -> None:
        if self.reservation.num_choices:
            self.reservation.end_choices(self.reservation.num_choices)
            self.node.link.cancel(self.wire_id)
        self.node.link.release(self.wire_id)


class Dispatcher:
    def __init__(self, cluster: Cluster, settings: RouterSettings, metrics: ModelMetrics) -> None:
        self._cluster = cluster
        self._settings = settings
        self._metrics = metrics
        self._placer = Placer(cluster.store)
        self._default_tpot = Slo.of(settings, {}).tpot
        self._pacer = LoopPacer()
        self._assignments: dict[Stream, _Assignment] = {}
        self._batch_streams = BatchStreams(self._default_tpot, suspend=self._suspend)
        self._next_drain_at = 0.0
        # These streams wait for a node, in order of arrival. Each has a deadline on the cluster's clock.
        self._paused: dict[Stream, float] = {}

    def set_policy(self, policy: PolicySettings) -> None:
        self._default_tpot = Slo.of(policy, {}).tpot
        self._batch_streams.spare_capacity.tpot = self._default_tpot

    async def wait_until_healthy(self) -> None:
        """While the last decode node may still come back, a new request waits for it as the running streams do."""
        while not self._cluster.healthy:
            if self._cluster.outage_seconds >= self._settings.failover_timeout:
                raise unavailable()
            await self._cluster.next_change()

    @property
    def num_paused_sequences(self) -> int:
        return sum(len(stream.output_token_ids) for stream in self._paused)

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        """Returns the digests of the adapters of the streams that are generating, and of those that wait."""
        running = {stream.request.adapter for stream in self._assignments if stream.has_output}
        waiting = {stream.request.adapter for stream in self._assignments if not stream.has_output}
        return running, waiting | {stream.request.adapter for stream in self._paused}

    def queue_room(self, tenant: str) -> int:
        """Returns an upper bound on the number of further sequences that this tenant could be admitted with."""
        decode_nodes = self._cluster.snapshot.decode_nodes
        if not decode_nodes:  # The request will wait for a node, and admission will judge it then.
            return MAX_SEQUENCES_PER_NODE
        return self._placer.admission.queue_room(tenant, decode_nodes)

    def expected_output_tokens(self, params: SamplingParams) -> float:
        return expected_output_tokens(params, self._placer.output_length)

    async def add(self, stream: Stream) -> None:
        """Admits and places a new stream. A long one may first have to wait for a node that was lost."""
        timeout = self._settings.failover_timeout
        deadline = self._cluster.clock.now() + timeout
        await self.wait_until_healthy()
        while not self._try_to_place(stream):
            if self._cluster.clock.now() >= deadline:
                message = f"No decode node that can take this request came within {timeout:g} s (--failover-timeout)."
                raise RequestError(message, status=503, code="failover_timeout")
            await self._cluster.next_change()
        stream.generation.add_stream(stream)

    async def add_batch_request(self, stream: Stream) -> None:
        """Places a batch's row once there is spare capacity, and no row that was suspended is waiting for it."""
        await self.wait_until_healthy()
        while any(other.hints.is_batch_request for other in self._paused) or not self._try_to_place(stream):
            await asyncio.sleep(_SPARE_CAPACITY_POLL_SECONDS)
            await self.wait_until_healthy()
        stream.generation.add_stream(stream)

    def add_admitted(self, stream: Stream) -> None:
        """Places a stream that continues an admitted request. If no node can take it, it is paused until one can."""
        stream.generation.add_stream(stream)
        self._pause(stream)
        self._resume(stream)

    async def abort(self, streams: Sequence[Stream], pacer: LoopPacer, tenant: str) -> None:
        """A request may have a thousand streams, so they are stopped in slices. The first slice runs at once."""
        async for stream in pacer.each(streams, tenant):
            self._stop(stream)

    async def run(self) -> None:
        """A lost node may have had thousands of streams, so they move in slices while the other streams continue."""
        while True:
            await self._cluster.next_change()
            self._batch_streams.yield_to_live_traffic(time.monotonic())
            async for stream in self._pacer.each(list(self._paused), _ALL_TENANTS):
                if stream in self._paused:
                    self._resume(stream)
            if any(node.load.num_own_sequences for node in self._cluster.snapshot.draining):
                async for stream in self._pacer.each(list(self._assignments), _ALL_TENANTS):
                    self._move_if_draining(stream)
            await self._drain_prefill_nodes()

    def _candidate_nodes(self, stream: Stream) -> list[RemoteNode]:
        nodes = self._cluster.snapshot.decode_nodes
        if stream.model_identity:
            nodes = [node for node in nodes if node.model_identity == stream.model_identity]
        previous_node = stream.hints.previous_node
        if previous_node and previous_node in nodes:
            nodes = [previous_node]
        nodes = [node for node in nodes if node.limits.admits(stream.request)]
        # The other ranks of a lost data-parallel rank may still answer for a moment, but they can run no step.
        nodes = [node for node in nodes if not (node.dp_peers and node.failure_domain in stream.failed_nodes)] or nodes
        now = time.monotonic()
        with_adapter = [node for node in nodes if not node.adapters.has_failed(stream.request.adapter, now)]
        return with_adapter if with_adapter else nodes

    def _try_to_place(self, stream: Stream) -> bool:
        """Returns False if no node can take the stream. Raises `Overloaded` if the stream is new and is shed."""
        now = time.monotonic()
        decode_nodes = self._candidate_nodes(stream)
        if stream.hints.is_batch_request:
            decode_nodes = self._batch_streams.nodes_with_room(stream, decode_nodes, now)
        else:
            self._batch_streams.note_live_request(now)
        if not decode_nodes:
            return False
        placement_request = self._make_placement_request(stream, decode_nodes[0], now)
        try:
            reservation = self._reserve(stream, placement_request, decode_nodes, now)
        except Overloaded as refusal:
            self._metrics.count_offer(placement_request, refusal.placement)
            raise
        assignment = _Assignment(reservation, now)
        if stream.is_new:
            stream.first_placement = assignment.placement
            self._metrics.placements[assignment.placement.kind].inc()
        if stream.hints.is_batch_request:
            self._batch_streams.add(stream, assignment.placement, now)
        elif stream.is_new:
            self._metrics.count_offer(placement_request, assignment.placement)
        self._submit(stream, assignment, placement_request.media)
        return True

    def _reserve(
        self, stream: Stream, request: PlacementRequest, decode_nodes: Sequence[RemoteNode], now: float
    ) -> LoadReservation[RemoteNode]:
        """A request is shed only if it would be even without the batches' rows on its best nodes."""
        snapshot = self._cluster.snapshot
        num_output_tokens = max(map(len, stream.output_token_ids.values()))
        prefill_nodes = [
            node for node in snapshot.prefill_nodes if node.limits.can_compute(stream.request, num_output_tokens)
        ]
        try:
            return self._placer.place(request, decode_nodes, prefill_nodes, snapshot.draining, now)
        except Overloaded as refusal:
            if not self._batch_streams.preempt_for(refusal.placement):
                raise
        return self._placer.place(request, decode_nodes, prefill_nodes, snapshot.draining, now)

    def _make_placement_request(self, stream: Stream, decode_node: RemoteNode, now: float) -> PlacementRequest:
        snapshot = self._cluster.snapshot
        output_length = self._placer.output_length
        return make_placement_request(
            stream, decode_node, snapshot, output_length, default_tpot=self._default_tpot, now=now
        )

    def _submit(self, stream: Stream, assignment: _Assignment, media: Sequence[MediaPlacement]) -> None:
        placement = assignment.placement
        self._assignments[stream] = assignment
        stream.node = assignment.node
        if stream.timeline.failovers and stream.timeline.failovers[-1].target is None:
            stream.timeline.failovers[-1].target = assignment.node.member.id
        stream.model_identity = assignment.node.model_identity
        media_sources = tuple(cast(RemoteNode, item.source).member.address if item.source else "" for item in media)
        scheduling_hints = replace(
            assignment.reservation.hints, traceparent=stream.hints.traceparent, media_sources=media_sources
        )
        submit = pb.Submit(request=encode_request(replace(stream.remaining_request(), hints=scheduling_hints)))
        if placement.prefill:
            submit.prefill_address = placement.prefill.member.address
        if placement.peer:
            peer, num_blocks = placement.peer
            submit.peers.append(pb.Peer(address=peer.member.address, blocks=num_blocks))
        assignment.wire_id = assignment.node.link.submit(submit, partial(self._on_event, stream, assignment))

    def _on_event(self, stream: Stream, assignment: _Assignment, event: Token | Pooled | Failure | NodeLost) -> None:
        if isinstance(event, Token):
            try:
                self._on_token(stream, assignment, event)
            except Exception as error:  # One stream's error must not break the call that the node's streams share.
                self._fail(stream, as_request_error(error))
        elif isinstance(event, Pooled):
            try:
                self._on_pooled(stream, assignment, event)
            except Exception as error:
                self._fail(stream, as_request_error(error))
        elif isinstance(event, Failure):
            self._on_failure(stream, assignment.node, event)
        else:
            self._on_node_lost(stream, assignment.node, event)

    def _on_pooled(self, stream: Stream, assignment: _Assignment, pooled: Pooled) -> None:
        now = time.monotonic()
        assignment.reservation.add_tokens(0)
        stream.timeline.queue_seconds = pooled.queue_seconds
        self._record_first_output(stream, assignment, now)
        stream.timeline.add_token(0, now)
        assignment.reservation.end_choices(1)
        self._stop(stream)
        stream.generation.put_pooled(stream.first_choice_index, pooled)

    def _on_token(self, stream: Stream, assignment: _Assignment, token: Token) -> None:
        if token.choice not in stream.output_token_ids:
            return  # The choice ran on past a stop string before the cancellation reached its node.
        now = time.monotonic()
        assignment.reservation.add_tokens(1)
        if stream.timeline.ttft is None:
            stream.timeline.queue_seconds = token.queue_seconds
            stream.timeline.transfer_seconds = token.transfer_seconds
            self._record_first_output(stream, assignment, now)
        inter_token_latency = stream.timeline.add_token(token.choice, now)
        if inter_token_latency is not None and not stream.hints.is_batch_request:
            self._metrics.inter_token_latency.observe(inter_token_latency)
        delta = stream.add_token(token)
        if delta.finish_reason:
            stream.timeline.finish_choice(token.choice, delta.finish_reason)
            self._finish_choice(stream, assignment, token)

    def _record_first_output(self, stream: Stream, assignment: _Assignment, now: float) -> None:
        timeline = stream.timeline
        if stream.is_new:
            self._placer.observe_ttft(stream.hints.tenant, now - timeline.arrival_time, timeline.ttft_limit, now)
        if not stream.hints.is_admitted and not stream.hints.is_batch_request:
            predicted_ratio = assignment.placement.ttft / (now - assignment.start_time)
            self._metrics.prediction_errors.observe(abs(predicted_ratio - 1))

    def _finish_choice(self, stream: Stream, assignment: _Assignment, last_token: Token) -> None:
        output_token_ids = stream.output_token_ids.pop(last_token.choice)
        # A step of a beam search, or the detection of a language, says nothing of how long outputs are.
        is_single_step = stream.hints.admission_params or stream.hints.previous_node
        if not is_single_step:
            self._placer.output_length.observe(len(output_token_ids))
        assignment.reservation.end_choices(1)
        if not last_token.finish_reason:  # The node does not know of stop strings, so it would go on.
            assignment.node.link.cancel(assignment.wire_id, last_token.choice)
        if not stream.output_token_ids:
            # Hashing every choice of a large `n` would hold up the event loop, so only the last one is hashed. The node
            # soon reports the blocks of the others itself.
            _expect_cached(stream, assignment.node, output_token_ids)
            self._stop(stream)

    def _on_failure(self, stream: Stream, node: RemoteNode, failure: Failure) -> None:
        if failure.status == TRY_ELSEWHERE:  # The node cannot load the stream's adapter.
            now = time.monotonic()
            adapter = stream.request.adapter
            node.adapters.note_failure(adapter, now)
            stream.failed_nodes.add(node.failure_domain)
            has_other_node = any(not other.adapters.has_failed(adapter, now) for other in self._candidate_nodes(stream))
            if has_other_node and len(stream.failed_nodes) < self._settings.max_failovers:
                self._fail_over(stream, cause="loss")
                self._resume(stream)
                return
        self._fail(stream, RequestError(failure.message, status=failure.status))

    def _on_node_lost(self, stream: Stream, node: RemoteNode, loss: NodeLost) -> None:
        if loss.is_alive:
            self._suspend(stream, node)
            return
        if loss.had_requests and not node.draining:
            stream.failed_nodes.add(node.failure_domain)
        if not stream.has_output:  # With no tokens yet, it may move to a node of another precision.
            stream.model_identity = ""
        num_failures = len(stream.failed_nodes)
        if num_failures < self._settings.max_failovers:
            self._fail_over(stream, cause="loss")
        else:
            message = f"{num_failures} decode nodes died under this request, which is the limit of --max-failovers."
            self._fail(stream, RequestError(message, status=500, code="too_many_failovers"))

    def _move_if_draining(self, stream: Stream) -> None:
        """A stream that no other node could take stays, and its draining node waits for it."""
        assignment = self._assignments.get(stream)
        if assignment and assignment.node.draining and any(node.ready for node in self._candidate_nodes(stream)):
            self._move(stream, assignment.node, cause="drain")

    async def _drain_prefill_nodes(self) -> None:
        """Moves streams from the nodes that have joined the prefill pool, for as long as the decode pool has room."""
        now = time.monotonic()
        nodes = nodes_to_drain(self._cluster.snapshot.prefill_nodes)
        if not nodes or now < self._next_drain_at:
            return
        self._next_drain_at = now + POLL_SECONDS
        streams_by_node: dict[NodeView, list[Stream]] = {node: [] for node in nodes}
        for stream, assignment in self._assignments.items():
            if assignment.node in streams_by_node:
                streams_by_node[assignment.node].append(stream)
        for streams in streams_by_node.values():
            # If a short stream finds no room, a longer one would not either.
            streams.sort(key=lambda stream: len(stream.request.prompt))
            async for stream in self._pacer.each(streams, _ALL_TENANTS):
                if not self._move_if_there_is_room(stream):
                    break

    def _move_if_there_is_room(self, stream: Stream) -> bool:
        """Moves a stream from a node of the prefill pool. Returns False if the decode pool is too full for it."""
        assignment = self._assignments.get(stream)
        if not (assignment and assignment.node.auto_role == "prefill" and assignment.reservation.has_output):
            return True
        candidates = [node for node in self._candidate_nodes(stream) if node.auto_role != "prefill"]
        if not candidates:
            return True
        now = time.monotonic()
        request = replace(self._make_placement_request(stream, assignment.node, now), is_resumed=True)
        has_room = self._placer.has_room(request, candidates, assignment.node, now)
        if has_room:
            self._move(stream, assignment.node, cause="role")
        return has_room

    def _move(self, stream: Stream, node: RemoteNode, cause: str) -> None:
        self._count_failover(stream, cause)
        self._suspend(stream, node)
        self._resume(stream)

    def _suspend(self, stream: Stream, node: RemoteNode) -> None:
        """The node is alive, so wherever the stream goes on, it can get its KV from there."""
        for output_token_ids in stream.output_token_ids.values():
            _expect_cached(stream, node, output_token_ids)
        self._take_off_node(stream)

    def _fail_over(self, stream: Stream, cause: str) -> None:
        self._count_failover(stream, cause)
        self._take_off_node(stream)

    def _count_failover(self, stream: Stream, cause: str) -> None:
        assert stream.node
        self._metrics.failovers[cause].inc()
        stream.timeline.add_failover(Failover(time.monotonic(), stream.node.member.id, cause))

    def _take_off_node(self, stream: Stream) -> None:
        self._stop(stream)
        stream.num_moves += 1
        self._pause(stream)

    def _pause(self, stream: Stream) -> None:
        """The stream stays paused until `_resume` finds it a node."""
        self._paused[stream] = self._cluster.clock.now() + self._settings.failover_timeout
        stream.is_paused = True
        stream.generation.wake_reader()

    def _resume(self, stream: Stream) -> None:
        if self._try_to_place(stream):
            stream.is_paused = False
            del self._paused[stream]
        elif stream.hints.is_batch_request and self._candidate_nodes(stream):
            # It lacks only spare capacity, for which it waits as long as its batch does.
            self._paused[stream] = self._cluster.clock.now() + self._settings.failover_timeout
        elif self._cluster.clock.now() >= self._paused[stream]:
            timeout = f"{self._settings.failover_timeout:g} s (--failover-timeout)"
            message = f"Its decode node was lost, and no other of that model came within {timeout}."
            self._fail(stream, RequestError(message, status=503, code="failover_timeout"))

    def _stop(self, stream: Stream) -> None:
        self._paused.pop(stream, None)
        if assignment := self._assignments.pop(stream, None):
            assignment.end()
            self._batch_streams.discard(stream, assignment.node)

    def _fail(self, stream: Stream, error: RequestError) -> None:
        self._stop(stream)
        stream.generation.fail(error)


def _expect_cached(stream: Stream, node: RemoteNode, output_token_ids: Sequence[int]) -> None:
    """Notes that the node has cached the prompt and this output, but for the last token, which has no KV yet."""
    node.cache.expect(stream.block_keys(node, output_token_ids[:-1]), time.monotonic())
