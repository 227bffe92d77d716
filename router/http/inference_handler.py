"""Handles the requests that run the model: admits them, starts their streams, and writes their output."""

import asyncio
import contextlib
import time
import typing
from collections.abc import Awaitable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from common_engine.frontend.output.choice import PLAIN_TEXT, ChoiceDelta
from common_engine.frontend.output.parser import OutputStructure
from common_engine.protocol.request import Request as EngineRequest
from common_engine.support.errors import RequestError
from common_engine.support.tracing import Span
from router.api.interface import (
    InferenceRoute,
    Json,
    Prepared,
    PreparedPooling,
    PreparedRequest,
    PreparedTranscription,
    Reply,
    StorableReply,
)
from router.cluster.remote_node import RemoteNode
from router.config import PlacementMode, PolicySettings
from router.console.recent_requests import Sample
from router.console.request_summary import describe_request
from router.http.errors import CLIENT_LEFT
from router.http.handler import Handler
from router.http.memory import PackedList, packed_token_bytes
from router.keys.rate_limits import Charge
from router.metrics.model_metrics import slo_outcome
from router.models.context import ServedModelContext
from router.placement.admission import Arrival, Overloaded
from router.services import Services
from router.slo import Slo
from router.streams.beam_search import BeamSearchRunner
from router.streams.dispatcher import Dispatcher
from router.streams.generation import KEEP_ALIVE_SECONDS, Generation, RoutingHints, Stream, StreamedDelta, build_streams
from router.streams.stats import Timeline, Usage
from router.streams.transcription import TranscriptionRunner

T = TypeVar("T")

_PLACEMENT_MODES = typing.get_args(PlacementMode)
_EVENT_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
# Clients ignore this comment line, and it keeps proxies from closing a silent stream.
_KEEP_ALIVE_COMMENT = b": waiting\n\n"

_BYTES_PER_PROMPT = 1 << 10
_BYTES_PER_CHOICE = 4 << 10
# A prompt token has a share of a block key, and a copy in the message to its node.
_BYTES_PER_PROMPT_TOKEN = 2
# Each of a prompt's logprobs is a bytes object in a list, which takes this much beside its content.
_BYTES_PER_PROMPT_LOGPROB = 48


class InferenceHandler(Handler):
    def __init__(self, services: Services, route: InferenceRoute[Any], request: Request, send: Send) -> None:
        super().__init__(services, request, send)
        self._route = route
        # The row of a batch takes only spare capacity, so its key's limits and the SLO do not apply to it.
        self._is_online = self._context.batch_row is None
        self._span = Span("request", request.headers.get("traceparent", ""))
        self._arrival: Arrival | None = None
        self._charge: Charge | None = None
        self._was_shed = False
        self._cleanup = contextlib.ExitStack()
        # These two stay empty until the body has been parsed, which tells the model.
        self._dispatcher: Dispatcher | None = None
        self._generation = Generation(self._memory)

    async def run(self) -> None:
        try:
            with self._cleanup:
                # A batch would push every other request out of the console.
                if self._is_online:
                    self._cleanup.enter_context(self._services.recent_requests.track(self._describe))
                await super().run()
        finally:
            self._record()
            self._generation.discard()
            await self._settle_charge()

    def _check_admission(self) -> None:
        if self._is_online:
            self._services.rate_limiter.check(self._key)
            self._services.abandonment.check(self._tenant, self._context.arrival_time, time.monotonic())
        self._services.models.check_queue_room(self._tenant)

    def _check_before_work(self) -> None:
        self._services.models.check_queue_room(self._tenant)

    async def _respond(self) -> None:
        if self._is_online:
            arrival_time = self._context.arrival_time
            self._arrival = self._services.abandonment.arrive(self._tenant, arrival_time, time.monotonic())
        prepared: Prepared = await self._run_route(self._route.run)
        model = self._services.models[prepared.model_id]
        self._cleanup.enter_context(model.in_use())
        self._note_model(model)
        self._context.log_fields["model"] = prepared.reply.model
        if not self._has_chosen_version and len(self._services.models.versions_of(model.name)) == 1:
            model.served_alone_at = time.monotonic()
        self._dispatcher = model.dispatcher
        hints = self._read_routing_hints(model.policy)
        if self._is_online:
            self._charge = await self._services.rate_limiter.charge(self._key, *_count_tokens(prepared, model))
        if isinstance(prepared, PreparedPooling):
            await self._pool(prepared, model, hints)
        elif isinstance(prepared, PreparedTranscription):
            await self._transcribe(prepared, model, hints)
        else:
            await self._generate(prepared, model, hints)

    async def _generate(self, prepared: PreparedRequest, model: ServedModelContext, hints: RoutingHints) -> None:
        self._reserve_memory(prepared)
        self._generation = Generation(
            self._memory, is_streamed=prepared.is_streamed, bytes_kept_per_token=prepared.reply.bytes_kept_per_token
        )
        if prepared.beam_search:
            search = BeamSearchRunner(prepared.beam_search, self._services, model, hints, self._memory)
            await self._start_streams(search.first_step_streams(self._generation, _likely_node(model)), model)
            await self._send_whole(prepared.reply, await search.run(self._generation, prepared.inputs.structure))
            return
        requests = prepared.inputs.with_grammar(await self._check_grammar(prepared, model))
        await self._start_streams(self._make_streams(requests, model, hints, prepared.inputs.structure), model)
        if prepared.is_streamed:
            await self._send_events(prepared.reply, prepared.to_store)
        else:
            choices = await self._generation.wait_for_choices()
            await self._store(prepared.to_store, choices)
            await self._send_whole(prepared.reply, choices)

    async def _pool(self, prepared: PreparedPooling, model: ServedModelContext, hints: RoutingHints) -> None:
        self._memory.grow(_bytes_for_prompts(prepared.requests) + len(prepared.requests) * _BYTES_PER_CHOICE)
        await self._start_streams(self._make_streams(prepared.requests, model, hints, PLAIN_TEXT), model)
        results = await self._generation.wait_for_vectors()
        pooling = model.input_processor.pooling
        await self._send_json(partial(prepared.reply.whole, pooling, results, self._generation.usage))

    async def _transcribe(
        self, prepared: PreparedTranscription, model: ServedModelContext, hints: RoutingHints
    ) -> None:
        reply = prepared.reply
        writer = self._writer
        runner = TranscriptionRunner(prepared, self._services, model, hints, self._generation, self._memory)
        pieces = runner.run()
        if not prepared.is_streamed:
            async for _ in pieces:
                pass
            await self._send_body(reply.whole(runner.transcript), reply.content_type)
            return
        # The first piece is awaited before the stream starts, so that a refusal still has its status.
        text = await anext(pieces, None)
        await writer.start(_EVENT_STREAM_HEADERS | self._response_headers())
        try:
            while text is not None:
                await writer.write(reply.stream(text))
                text = await self._with_keep_alives(anext(pieces, None))
        except ClientDisconnect:
            raise
        except Exception as error:
            await writer.write(reply.fail_stream(await self._fail(error)))
        else:
            await writer.write(reply.end_stream(runner.transcript))
            self._context.status = 200
        await writer.end()

    async def _with_keep_alives(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        try:
            await asyncio.wait([task], timeout=KEEP_ALIVE_SECONDS)
            while not task.done():
                await self._writer.write([_KEEP_ALIVE_COMMENT])
                await asyncio.wait([task], timeout=KEEP_ALIVE_SECONDS)
            return task.result()
        finally:
            # The work must release its memory before the request does.
            task.cancel()
            await asyncio.wait([task])

    def _make_streams(
        self,
        requests: Iterable[EngineRequest],
        model: ServedModelContext,
        hints: RoutingHints,
        structure: OutputStructure,
    ) -> Iterator[Stream]:
        make_stream = partial(
            Stream,
            hints=hints,
            generation=self._generation,
            tokenizer=model.input_processor.tokenizer,
            structure=structure,
            likely_node=_likely_node(model),
        )
        return map(make_stream, requests)

    def _read_routing_hints(self, policy: PolicySettings) -> RoutingHints:
        headers = self._request.headers
        mode = typing.cast(PlacementMode, headers.get("x-baton-placement", policy.placement))
        if mode not in _PLACEMENT_MODES:
            raise RequestError(f"x-baton-placement must be one of {', '.join(_PLACEMENT_MODES)}.", "x-baton-placement")
        slo = Slo.of(policy, headers)
        return RoutingHints(
            mode=mode,
            # With the TPOT SLO, a row keeps its node's steps short enough for a live request to join them soon.
            slo=slo if self._is_online else Slo(tpot=slo.tpot),
            is_batch_request=not self._is_online,
            tenant=self._tenant,
            tenant_weight=self._key.weight,
            arrival_time=self._context.arrival_time,
            traceparent=self._span.traceparent,
        )

    def _reserve_memory(self, prepared: PreparedRequest) -> None:
        """Reserves what the prompts need. Output is charged as it comes, since most ends long before `max_tokens`."""
        requests = prepared.inputs.requests
        params = requests[0].params
        assert params.max_tokens
        num_choices = len(requests) * params.n
        num_prompt_tokens = sum(len(request.prompt) for request in requests)
        size = _bytes_for_prompts(requests) + num_choices * _BYTES_PER_CHOICE
        if prepared.inputs.grammar:
            size += len(requests) * len(prepared.inputs.grammar.source)
        if params.prompt_logprobs is not None:
            size += num_prompt_tokens * (_BYTES_PER_PROMPT_LOGPROB + packed_token_bytes(params.prompt_logprobs))
        if not prepared.is_streamed:
            min_output_tokens = params.max_tokens if params.ignore_eos and not params.stop else params.min_tokens
            self._memory.budget.check_fits(size + num_choices * min_output_tokens * packed_token_bytes(params.logprobs))
        self._memory.grow(size)

    async def _check_grammar(self, prepared: PreparedRequest, model: ServedModelContext) -> str:
        if prepared.inputs.grammar is None:
            return ""
        return await self._services.workers.check_grammar(self._tenant, model.grammar_checker, prepared.inputs.grammar)

    async def _start_streams(self, unbuilt: Iterator[Stream], model: ServedModelContext) -> None:
        pacer = self._services.pacer
        streams = await build_streams(unbuilt, self._in_thread)
        add = model.dispatcher.add if self._is_online else model.dispatcher.add_batch_request
        await pacer.wait(self._tenant)
        async for stream in pacer.each(streams, self._tenant):
            try:
                await add(stream)
            except RequestError as error:
                if isinstance(error, Overloaded):
                    self._was_shed = True
                    self._context.log_fields["shed_prompt_tokens"] = stream.request.num_prompt_tokens
                    self._context.log_fields["predicted_ttft_ms"] = round(error.placement.ttft * 1e3)
                # Aborting before the event loop runs again keeps the earlier prompts from ever reaching their nodes.
                await model.dispatcher.abort(self._generation.streams, pacer, self._tenant)
                raise
        if self._context.batch_row:
            self._context.batch_row.on_placed()

    async def _send_events(self, reply: Reply, to_store: StorableReply | None) -> None:
        writer = self._writer
        generation = self._generation
        await writer.start(_EVENT_STREAM_HEADERS | self._response_headers())
        try:
            await writer.write(reply.start_stream(Usage(prompt_tokens=generation.usage.prompt_tokens)))
            generation.fast_path = partial(reply.relay, writer.try_write)
            async for deltas in generation:
                await writer.write(_events(reply, deltas) if deltas else [_KEEP_ALIVE_COMMENT])
                deltas.release()
            await self._store(to_store)
        except ClientDisconnect:
            raise
        except Exception as error:
            request_error = await self._fail(error)
            await writer.write(reply.fail_stream(request_error, generation.usage))
            await writer.end()
        else:
            await writer.write(reply.end_stream(generation.usage))
            await writer.end()
            self._context.status = 200

    async def _send_whole(self, reply: Reply, choices: Sequence[PackedList[ChoiceDelta]]) -> None:
        await self._send_json(partial(reply.whole, choices, self._generation.usage))

    async def _store(self, reply: StorableReply | None, choices: Sequence[PackedList[ChoiceDelta]] = ()) -> None:
        """The output has been paid for, so the client gets it even if it cannot be stored."""
        if reply is None:
            return
        state = self._services.state_of(self._tenant)
        turn = await self._in_thread(partial(reply.turn, choices, self._generation.usage))
        try:
            reply.is_stored = await state.call(state.responses.save, turn)
        except RequestError:
            reply.is_stored = False

    async def _abort(self) -> None:
        pacer = self._services.pacer
        if self._arrival and self._context.status == CLIENT_LEFT:  # Thousands of clients can leave at once.
            await pacer.wait(self._tenant)
        if self._dispatcher:
            await self._dispatcher.abort(self._generation.streams, pacer, self._tenant)

    def _response_headers(self) -> dict[str, str]:
        headers = {f"x-baton-{role}-node": names for role, names in self._generation.node_names().items()}
        if self._model and self._model.version:
            headers["x-baton-model-version"] = self._model.version
        return headers

    async def _settle_charge(self) -> None:
        if self._charge is None:
            return
        usage = self._generation.usage
        if self._was_shed or not usage.prompt_tokens:
            await self._services.rate_limiter.refund(self._key, self._charge)
        else:
            await self._services.rate_limiter.settle(self._key, self._charge, usage.total_tokens)

    def _record(self) -> None:
        """Reports how the request ended to the abandonment limiter, the metrics, the log and the trace."""
        context = self._context
        generation = self._generation
        usage = generation.usage
        timelines = [stream.timeline for stream in generation.streams]
        now = time.monotonic()
        status = context.status or CLIENT_LEFT
        if self._arrival:
            # A client may leave on purpose once it has seen a token, so then only its time in a queue can be to blame.
            delays = [
                timeline.queue_seconds if generation.is_streamed else timeline.ttft
                for timeline in timelines
                if timeline.ttft is not None
            ]
            self._services.abandonment.leave(
                self._tenant, self._arrival, now, delay=min(delays, default=None), has_hung_up=status == CLIENT_LEFT
            )
        context.metrics.count_usage(usage, self._key.name)
        # A key that is over its own limit says nothing about how well the cluster serves.
        if self._is_online and context.error_code != "rate_limit_exceeded":
            self._record_slo(status, timelines, now - context.arrival_time)
        context.log_fields |= self._generation_fields(now)
        self._span.end(id=context.id, status=status, **context.log_fields)

    def _record_slo(self, status: int, timelines: list[Timeline], seconds: float) -> None:
        self._context.metrics.record_latency(status, self._generation.usage, timelines, seconds)
        outcome = slo_outcome(status, timelines, seconds)
        if outcome and self._model:
            ttft, tpot = (timelines[0].ttft, timelines[0].tpot) if timelines else (None, None)
            sample = Sample(time.time(), self._model.title, outcome == "met", ttft, tpot)
            self._services.recent_requests.add_sample(sample)

    def _generation_fields(self, now: float) -> dict[str, str | int]:
        generation = self._generation
        fields: dict[str, str | int] = {
            "prompt_tokens": generation.usage.prompt_tokens,
            "cached_tokens": generation.usage.cached_tokens,
            "completion_tokens": generation.usage.completion_tokens,
            **generation.node_names(),
        }
        return fields if self._was_shed else fields | generation.log_fields(now)

    def _describe(self) -> Json:
        timelines = [stream.timeline for stream in self._generation.streams]
        return describe_request(self._context, self._generation_fields(time.monotonic()), timelines)


def _count_tokens(prepared: Prepared, model: ServedModelContext) -> tuple[int, int]:
    """Returns the prompt tokens, and the output tokens that are expected. Those of audio are known only afterwards."""
    if isinstance(prepared, PreparedTranscription):
        return 0, 1
    if isinstance(prepared, PreparedPooling):
        return sum(request.num_prompt_tokens for request in prepared.requests), 0
    requests = prepared.inputs.requests
    params = requests[0].params
    output_tokens = len(requests) * params.n * model.dispatcher.expected_output_tokens(params)
    return sum(request.num_prompt_tokens for request in requests), round(output_tokens)


def _likely_node(model: ServedModelContext) -> RemoteNode | None:
    return next(iter(model.cluster.snapshot.decode_nodes), None)


def _bytes_for_prompts(requests: Sequence[EngineRequest]) -> int:
    """The media is counted once more, for its copy in the message to a node."""
    num_tokens = sum(request.num_prompt_tokens for request in requests)
    media_bytes = sum(len(item.data) for request in requests for item in request.media)
    return len(requests) * _BYTES_PER_PROMPT + num_tokens * _BYTES_PER_PROMPT_TOKEN + media_bytes


def _events(reply: Reply, deltas: Iterable[StreamedDelta]) -> Iterator[bytes]:
    for index, delta, usage in deltas:
        yield from reply.stream(index, delta, usage)
