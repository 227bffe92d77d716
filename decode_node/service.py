"""The Generate service: takes a router's requests, and sends back each step's tokens in one message."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import grpc

from common_engine.frontend.grammar.matcher import GrammarMatcher
from common_engine.node.engine_client import EngineClient
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.events import Event, Failure, Pooled, Token
from common_engine.protocol.request import BACKGROUND_TENANT, LIVE_TRAFFIC_SECONDS, Request, Task
from common_engine.protocol.wire import add_pooled, add_token, decode_request
from common_engine.support.errors import RequestError
from common_engine.support.tracing import Span
from kv_store.transfer.fetcher import KVFetcher

# A router needs several iterations of its event loop to read one message. Steps that are quicker than this share a
# message, or a busy router would fall ever further behind, and every request's tokens with it.
_MIN_MESSAGE_SECONDS = 0.004
_NUM_GRAMMAR_THREADS = 2


class _RouterCall:
    """Outputs gather here while the previous message is on its way, so the engine never waits for a router."""

    def __init__(self) -> None:
        self.requests: dict[int, _RequestState] = {}  # by the id that the router gave them
        self._outputs = pb.Outputs()
        self._has_outputs = asyncio.Event()

    def add_token(self, wire_id: int, token: Token) -> None:
        add_token(self._outputs, wire_id, token)
        self._has_outputs.set()

    def add_pooled(self, wire_id: int, pooled: Pooled) -> None:
        add_pooled(self._outputs, wire_id, pooled)
        self._has_outputs.set()

    def add_failure(self, wire_id: int, message: str, status: int) -> None:
        self._outputs.failures.add(id=wire_id, message=message, status=status)
        self._has_outputs.set()

    async def send_outputs(self, context: Any) -> None:
        next_message_at = 0.0
        while True:
            await self._has_outputs.wait()
            # Sleeping here and not after the write spares a slower stream one more wake-up for each token.
            if (delay := next_message_at - time.monotonic()) > 0:
                await asyncio.sleep(delay)
            self._has_outputs.clear()
            outputs = self._outputs
            self._outputs = pb.Outputs()
            next_message_at = time.monotonic() + _MIN_MESSAGE_SECONDS
            await context.write(outputs)


@dataclass
class _RequestState:
    request_id: int  # in the engine
    wire_id: int  # in the router's call
    call: _RouterCall
    request: Request
    unfinished_choices: set[int]
    max_fetch_blocks: float
    span: Span
    arrival_time: float = field(default_factory=time.monotonic)
    compilation: asyncio.Future[list[GrammarMatcher]] | None = None


class DecodeService(Service):
    _engine: EngineClient

    def __init__(self, fetcher: KVFetcher) -> None:
        self._fetcher = fetcher
        self._has_started = False
        self._requests: dict[int, _RequestState] = {}
        self._num_live_requests = 0
        self._last_live_request_ended_at = -math.inf
        self._grammar_threads = ThreadPoolExecutor(_NUM_GRAMMAR_THREADS, "grammar")

    @property
    def is_idle(self) -> bool:
        return not self._requests

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        quiet_seconds = 0 if self._num_live_requests else time.monotonic() - self._last_live_request_ended_at
        status.lacks_live_traffic = quiet_seconds >= LIVE_TRAFFIC_SECONDS

    def register(self, server: grpc.aio.Server) -> None:
        pb_grpc.add_DecodeServicer_to_server(self, server)

    async def start(self, engine: EngineClient, address: str) -> None:
        # If the tokeniser does not suit grammars, each request that has one gets the error.
        with contextlib.suppress(RequestError):
            if Task.GENERATE in engine.limits.tasks:
                await asyncio.to_thread(engine.grammar_compiler.vocabulary)
        self._engine = engine
        self._has_started = True

    async def Generate(self, commands: AsyncIterator[pb.Command], context: Any) -> None:
        if not self._has_started:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is still starting")
        # This tells the router that its requests have reached a live node.
        await context.send_initial_metadata([("x-baton-accepted", "1")])
        call = _RouterCall()
        sender = asyncio.create_task(call.send_outputs(context))
        try:
            async for command in commands:
                if command.HasField("submit"):
                    self._submit(call, command.id, command.submit)
                elif command.HasField("cancel") and command.id in call.requests:
                    choice = command.cancel.choice if command.cancel.HasField("choice") else None
                    self._abort(call.requests[command.id], choice)
        finally:
            for state in list(call.requests.values()):
                self._abort(state)
            sender.cancel()
            await asyncio.gather(sender, return_exceptions=True)

    def on_events(self, events: list[Event]) -> None:
        for event in events:
            state = self._requests.get(event.request_id)
            if state is None:
                continue
            if isinstance(event, Token):
                token = self._fetcher.with_transfer_times(event) if event.queue_seconds else event
                state.call.add_token(state.wire_id, token)
                if event.finish_reason:
                    self._finish(state, event.choice)
            elif isinstance(event, Pooled):
                state.call.add_pooled(state.wire_id, event)
                self._finish(state)
            elif isinstance(event, Failure):
                state.call.add_failure(state.wire_id, event.message, event.status)
                self._finish(state)

    def _submit(self, call: _RouterCall, wire_id: int, submit: pb.Submit) -> None:
        try:
            if wire_id in call.requests:
                raise RequestError("The request's id is taken.")
            request = decode_request(submit.request)
            self._engine.limits.check(request)
        except RequestError as error:
            call.add_failure(wire_id, str(error), error.status)
            return
        request_id = self._engine.new_request_id()
        span = Span("decode", request.hints.traceparent)
        request = replace(request, hints=replace(request.hints, traceparent=span.traceparent))
        self._fetcher.add_request(request_id, request, list(submit.peers), submit.prefill_address)
        max_fetch_blocks = self._fetcher.max_fetch_blocks(request_id)
        state = _RequestState(request_id, wire_id, call, request, set(request.choices), max_fetch_blocks, span)
        self._requests[request_id] = state
        call.requests[wire_id] = state
        if request.hints.tenant != BACKGROUND_TENANT:
            self._num_live_requests += 1
        if request.grammar:
            compile_grammar = partial(self._engine.grammar_compiler.matchers, request.grammar, len(request.choices))
            state.compilation = asyncio.get_running_loop().run_in_executor(self._grammar_threads, compile_grammar)
            state.compilation.add_done_callback(partial(self._on_grammar_compiled, state))
        else:
            self._add_to_engine(state, [])

    def _on_grammar_compiled(self, state: _RequestState, compilation: asyncio.Future[list[GrammarMatcher]]) -> None:
        if compilation.cancelled():
            return
        error = compilation.exception()
        if not state.unfinished_choices:
            return
        if error:
            state.call.add_failure(state.wire_id, f"The grammar cannot be used: {error}", 400)
            self._finish(state)
        else:
            self._add_to_engine(state, compilation.result())

    def _add_to_engine(self, state: _RequestState, matchers: list[GrammarMatcher]) -> None:
        self._engine.add_request(
            state.request_id,
            state.request,
            matchers=matchers,
            max_fetch_blocks=state.max_fetch_blocks,
            arrival_time=state.arrival_time,
        )
        # The router may have cancelled some choices while the grammar was compiled.
        for choice in state.request.choices.keys() - state.unfinished_choices:
            self._engine.abort_request(state.request_id, choice)

    def _abort(self, state: _RequestState, choice: int | None = None) -> None:
        self._engine.abort_request(state.request_id, choice)
        self._finish(state, choice)

    def _finish(self, state: _RequestState, choice: int | None = None) -> None:
        """Marks one choice as finished, or all of them."""
        if choice is None:
            state.unfinished_choices.clear()
        else:
            state.unfinished_choices.discard(choice)
        if state.unfinished_choices:
            self._fetcher.cancel(state.request_id, choice)
            return
        self._fetcher.cancel(state.request_id)
        del self._requests[state.request_id]
        del state.call.requests[state.wire_id]
        if state.request.hints.tenant != BACKGROUND_TENANT:
            self._num_live_requests -= 1
            self._last_live_request_ended_at = time.monotonic()
        state.span.end(prompt_tokens=state.request.num_prompt_tokens, resumed=state.request.resumed)
        if state.compilation:
            state.compilation.cancel()
