"""The Generate service: takes a router's requests, and sends back each step's tokens in one message."""

import asyncio
import contextlib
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
from common_engine.protocol.events import Event, Failure, Token
from common_engine.protocol.request import Request
from common_engine.protocol.wire import add_token, decode_request
from common_engine.scheduler.scheduler import Scheduler
from common_engine.support.errors import RequestError
from common_engine.support.tracing import Span
from kv_store.transfer.fetcher import KVFetcher

# A router reads one message in several turns of its event loop. Steps that are quicker than this share a message, or
# a busy router would fall ever further behind, and every request's tokens with it.
_MIN_MESSAGE_SECONDS = 0.004


class _RouterCall:
    """Outputs gather here while the last message is on its way, so the engine never waits for a router."""

    def __init__(self) -> None:
        self.jobs: dict[int, _Job] = {}  # by the router's id
        self._outputs = pb.Outputs()
        self._has_outputs = asyncio.Event()

    def add_token(self, wire_id: int, token: Token) -> None:
        add_token(self._outputs, wire_id, token)
        self._has_outputs.set()

    def add_failure(self, wire_id: int, message: str, status: int) -> None:
        self._outputs.failures.add(id=wire_id, message=message, status=status)
        self._has_outputs.set()

    async def send_outputs(self, context: Any) -> None:
        while await self._has_outputs.wait():
            self._has_outputs.clear()
            outputs, self._outputs = self._outputs, pb.Outputs()
            started = time.monotonic()
            await context.write(outputs)
            await asyncio.sleep(started + _MIN_MESSAGE_SECONDS - time.monotonic())


@dataclass
class _Job:
    request_id: int
    call: _RouterCall
    wire_id: int
    request: Request
    open_choices: set[int]
    may_fetch: bool
    span: Span
    arrived: float = field(default_factory=time.monotonic)
    compiling: asyncio.Future[list[GrammarMatcher]] | None = None


class DecodeService(Service):
    _engine: EngineClient

    def __init__(self, fetcher: KVFetcher) -> None:
        self._fetcher = fetcher
        self._started = False
        self._jobs: dict[int, _Job] = {}
        self._compilers = ThreadPoolExecutor(2, "grammar")

    @property
    def idle(self) -> bool:
        return not self._jobs

    def register(self, server: grpc.aio.Server) -> None:
        pb_grpc.add_DecodeServicer_to_server(self, server)

    async def start(self, engine: EngineClient, address: str) -> None:
        with contextlib.suppress(RequestError):  # each request with a grammar is told
            await asyncio.to_thread(engine.engine.grammar_compiler.vocabulary)
        self._engine, self._started = engine, True

    async def Generate(self, commands: AsyncIterator[pb.Command], context: Any) -> None:
        if not self._started:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is still starting")
        # This tells the router that its requests have reached a live node.
        await context.send_initial_metadata([("x-baton-accepted", "1")])
        call = _RouterCall()
        sender = asyncio.create_task(call.send_outputs(context))
        try:
            async for command in commands:
                if command.HasField("submit"):
                    self._submit(call, command.id, command.submit)
                elif command.HasField("cancel") and (job := call.jobs.get(command.id)):
                    self._cancel(job, command.cancel.choice if command.cancel.HasField("choice") else None)
        finally:
            for job in list(call.jobs.values()):
                self._cancel(job)
            sender.cancel()
            await asyncio.gather(sender, return_exceptions=True)

    def on_events(self, events: list[Event]) -> None:
        for event in events:
            job = self._jobs.get(event.request_id)
            if job and isinstance(event, Token):
                job.call.add_token(job.wire_id, self._fetcher.timed(event) if event.queue_seconds else event)
                if event.finish_reason:
                    self._close_choices(job, event.choice)
            elif job and isinstance(event, Failure):
                job.call.add_failure(job.wire_id, event.message, event.status)
                self._close_choices(job)

    def _submit(self, call: _RouterCall, wire_id: int, submit: pb.Submit) -> None:
        try:
            request = decode_request(submit.request)
            if request.params is None or wire_id in call.jobs:
                raise RequestError("The request has no parameters, or its id is taken.")
            self._engine.engine.limits.check(request)
        except RequestError as error:
            call.add_failure(wire_id, str(error), error.status)
            return
        request_id, span = self._engine.new_id(), Span("decode", request.hints.traceparent)
        request = replace(request, hints=replace(request.hints, traceparent=span.traceparent))
        may_fetch = self._fetcher.expect(request_id, request, list(submit.peers), submit.prefill_address)
        job = _Job(request_id, call, wire_id, request, set(request.choices), may_fetch, span)
        self._jobs[job.request_id] = call.jobs[wire_id] = job
        if request.grammar:
            compile_guides = partial(
                self._engine.engine.grammar_compiler.guides, request.grammar, len(job.open_choices)
            )
            job.compiling = asyncio.get_running_loop().run_in_executor(self._compilers, compile_guides)
            job.compiling.add_done_callback(partial(self._on_compiled, job))
        else:
            self._add(job, [])

    def _on_compiled(self, job: _Job, guides: asyncio.Future[list[GrammarMatcher]]) -> None:
        if guides.cancelled():
            return
        if (error := guides.exception()) and job.open_choices:
            job.call.add_failure(job.wire_id, f"The grammar cannot be used: {error}", 400)
            self._close_choices(job)
        elif job.open_choices:
            self._add(job, guides.result())

    def _add(self, job: _Job, guides: list[GrammarMatcher]) -> None:
        add = partial(
            Scheduler.add,
            request_id=job.request_id,
            request=job.request,
            guides=guides,
            fetch=job.may_fetch,
            now=job.arrived,
        )
        self._engine.send(add)
        for choice in job.request.choices.keys() - job.open_choices:  # cancelled while its grammar compiled
            self._engine.send(partial(Scheduler.abort, request_id=job.request_id, choice=choice))

    def _cancel(self, job: _Job, choice: int | None = None) -> None:
        self._engine.send(lambda scheduler: scheduler.abort(job.request_id, choice))
        self._close_choices(job, choice)

    def _close_choices(self, job: _Job, choice: int | None = None) -> None:
        job.open_choices = set() if choice is None else job.open_choices - {choice}
        self._fetcher.cancel(job.request_id, choice if job.open_choices else None)
        if not job.open_choices:
            del self._jobs[job.request_id], job.call.jobs[job.wire_id]
            job.span.end(prompt_tokens=len(job.request.prompt), resumed=job.request.resumed)
            if job.compiling:
                job.compiling.cancel()
