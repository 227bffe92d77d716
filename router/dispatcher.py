"""Puts streams on nodes, and moves them when a node dies, freezes or drains."""

import logging
import time
from functools import partial

from common_engine.errors import RequestError
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import Failure, Token
from common_engine.protocol.request import Limits
from common_engine.protocol.wire import encode_request
from router.cluster import Cluster, unavailable
from router.config import RouterSettings
from router.decode_link import NodeLost
from router.http import as_refusal
from router.metrics import Metrics
from router.placement import Placement, Placer
from router.remote_node import RemoteNode
from router.stream import Stream

log = logging.getLogger("baton.router")


class _Stay:
    """A stream's time on one decode node. It counts as its nodes' load from the moment that it is placed."""

    def __init__(self, placement: Placement, choices: int) -> None:
        self.decode = placement.decode
        self.wire_id = -1
        self._prefill = placement.prefill
        self._choices = choices
        self.decode.placed += choices
        if self._prefill:
            self._prefill.placed += 1

    def leave_prefill(self) -> None:
        if self._prefill:
            self._prefill.placed -= 1
            self._prefill = None

    def end_choice(self) -> None:
        self._choices -= 1
        self.decode.placed -= 1

    def end(self) -> None:
        self.leave_prefill()
        self.decode.placed -= self._choices
        if self._choices:
            self.decode.link.cancel(self.wire_id)
        self.decode.link.release(self.wire_id)


class Dispatcher:
    def __init__(self, cluster: Cluster, settings: RouterSettings, metrics: Metrics) -> None:
        self._cluster = cluster
        self._settings = settings
        self._metrics = metrics
        self._placer = Placer()
        self._stays: dict[Stream, _Stay] = {}
        self._paused: dict[Stream, None] = {}  # in order of arrival

    async def limits(self) -> Limits:
        """While the last decode node may still come back, a new request waits for it as the streams do."""
        while not self._cluster.healthy and self._cluster.outage_seconds < self._settings.failover_timeout:
            await self._cluster.next_change()
        return self._cluster.limits()

    def start(self, stream: Stream) -> Placement:
        if not (placement := self._place(stream)):
            raise unavailable()
        return placement

    def stop(self, stream: Stream) -> None:
        self._paused.pop(stream, None)
        if stay := self._stays.pop(stream, None):
            stay.end()

    async def run(self) -> None:
        while True:
            await self._cluster.next_change()
            for stream in list(self._paused):
                self._resume(stream)
            if any(node.draining and node.placed for node in self._cluster.nodes):
                self._relieve_draining_nodes()

    def _relieve_draining_nodes(self) -> None:
        """A stream that no other node could take stays, and its node waits for it."""
        for stream, stay in list(self._stays.items()):
            if stay.decode.draining and self._candidates(stream):
                for answer in stream.answers.values():
                    stay.decode.cache.expect(stream.keys(stay.decode, answer[:-1]), time.monotonic())
                self._move(stream, "drain")

    def _candidates(self, stream: Stream) -> list[RemoteNode]:
        nodes = self._cluster.running(stream.model_identity) if stream.model_identity else self._cluster.ready("decode")
        return [node for node in nodes if node.limits.admits(stream.request)]

    def _place(self, stream: Stream) -> Placement | None:
        if not (decoders := self._candidates(stream)):
            return None
        placement = self._placer.place(stream, decoders, self._cluster.ready("prefill"), self._cluster.nodes)
        stay = self._stays[stream] = _Stay(placement, len(stream.answers))
        stream.model_identity = placement.decode.model_identity
        submit = pb.Submit(
            request=encode_request(stream.remainder()),
            prefill_address=placement.prefill.member.address if placement.prefill else "",
            peers=[pb.Peer(address=node.member.address, blocks=blocks) for node, blocks in placement.peers],
        )
        stay.wire_id = placement.decode.link.submit(submit, partial(self._receive, stream, stay))
        return placement

    def _receive(self, stream: Stream, stay: _Stay, event: Token | Failure | NodeLost) -> None:
        if isinstance(event, Token):
            try:
                self._take_token(stream, stay, event)
            except Exception as error:  # it must not break the call that the node's other streams share
                self._fail(stream, as_refusal(error))
        elif isinstance(event, Failure):
            self._fail(stream, RequestError(event.message, status=event.status))
        else:
            if event.had_requests and not stay.decode.draining:
                stream.deaths.add(stay.decode.member.start_id)
            if not stream.has_begun:  # rather another model's answer than none
                stream.model_identity = ""
            if len(stream.deaths) < self._settings.max_failovers:
                self._move(stream, "loss")
            else:
                message = (
                    f"{len(stream.deaths)} decode nodes died under this request, which is the limit of --max-failovers."
                )
                self._fail(stream, RequestError(message, status=500, code="too_many_failovers"))

    def _take_token(self, stream: Stream, stay: _Stay, token: Token) -> None:
        stay.leave_prefill()
        if not (piece := stream.read(token)):
            return
        if piece.finish_reason:
            # The last token has no KV yet.
            stay.decode.cache.expect(stream.keys(stay.decode, stream.answers.pop(token.choice)[:-1]), time.monotonic())
            stay.end_choice()
            if not token.finish_reason:
                stay.decode.link.cancel(stay.wire_id, token.choice)
            if not stream.answers:
                self.stop(stream)
        stream.audience.hear(stream, piece)

    def _move(self, stream: Stream, cause: str) -> None:
        self.stop(stream)
        stream.moves += 1
        self._metrics.count_failover(cause)
        self._paused[stream] = None
        stream.pause()
        self._resume(stream)

    def _resume(self, stream: Stream) -> None:
        assert stream.paused_at is not None
        if self._place(stream):
            stream.paused_at = None
            del self._paused[stream]
        elif time.monotonic() - stream.paused_at >= (seconds := self._settings.failover_timeout):
            message = (
                f"Its decode node was lost, and no other of that model came within {seconds:g} s (--failover-timeout)."
            )
            self._fail(stream, RequestError(message, status=503, code="failover_timeout"))

    def _fail(self, stream: Stream, error: RequestError) -> None:
        self.stop(stream)
        stream.audience.fail(error)
