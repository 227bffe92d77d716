"""The Prefill service: computes a prompt for a decode node, and offers its blocks as they fill."""

import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import grpc

from common_engine.node.engine_client import EngineClient
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.wire import decode_request
from common_engine.support.tracing import Span
from kv_store.transfer.fetcher import KVFetcher
from kv_store.transfer.producer import KVProducer


class PrefillService(Service):
    def __init__(self, producer: KVProducer, fetcher: KVFetcher) -> None:
        self._producer = producer
        self._fetcher = fetcher

    def register(self, server: grpc.aio.Server) -> None:
        pb_grpc.add_PrefillServicer_to_server(self, server)

    async def Prefill(self, commands: AsyncIterator[pb.LeaseCommand], context: Any) -> None:
        await self._producer.serve_lease(commands, context, self._compute_prompt)

    @contextlib.contextmanager
    def _compute_prompt(self, engine: EngineClient, request_id: int, start: pb.LeaseStart) -> Iterator[None]:
        request = decode_request(start.request)
        engine.limits.check(request)
        self._fetcher.add_request(request_id, request, list(start.peers))
        max_fetch_blocks = self._fetcher.max_fetch_blocks(request_id)
        span = Span("prefill", request.hints.traceparent)
        engine.add_request(request_id, request, max_fetch_blocks=max_fetch_blocks, arrival_time=time.monotonic())
        try:
            yield
        finally:
            self._fetcher.cancel(request_id)
            span.end(prompt_tokens=request.num_prompt_tokens)
