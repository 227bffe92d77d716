"""Takes a POST request through its steps, from its body to its last byte. The steps are the same in every dialect."""

import time
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.support.errors import RequestError
from common_engine.support.tracing import Span
from router.api.interface import ConversionRoute, GenerationRoute, ModelNotReady, PreparedRequest, Reply, Route
from router.api.lazy_json import json_parts
from router.config import PlacementMode
from router.http.access import RequestContext
from router.http.errors import CLIENT_LEFT, as_request_error, drop_frames, error_response
from router.http.memory import PackedList, Reservation, packed_token_bytes
from router.http.request_io import WRITE_BYTES, ResponseWriter, read_body, run_until_disconnect
from router.model_context import ServedModelContext
from router.placement.admission import Arrival, Overloaded
from router.services import Services
from router.slo import Slo
from router.streams.beam_search import BeamSearchRunner
from router.streams.dispatcher import Dispatcher
from router.streams.generation import Generation, RoutingHints, Stream, StreamedDelta, build_streams
from router.streams.stats import Usage

T = TypeVar("T")

_PLACEMENT_MODES = typing.get_args(PlacementMode)
_EVENT_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
# Clients ignore this comment line, and it keeps proxies from closing a silent stream.
_KEEP_ALIVE_COMMENT = b": waiting\n\n"

# The objects that serve one request take this much: its connection, tasks and bookkeeping.
_BYTES_PER_REQUEST = 20 << 10
# A body can hold a token for each byte, and a prepared token takes four.
_PREPARED_BYTES_PER_BYTE = 4
_BYTES_PER_PROMPT = 1 << 10
_BYTES_PER_CHOICE = 4 << 10
# A prompt token has a share of a block key, and a copy in the message to its node.
_BYTES_PER_PROMPT_TOKEN = 2
# Each of a prompt's logprobs is a bytes object in a list, which takes this much beside its content.
_BYTES_PER_PROMPT_LOGPROB = 48


@dataclass(frozen=True)
class RouteApp:
    """The ASGI application of one POST route."""

    services: Services
    route: Route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        RequestContext.of(scope).route = self.route.path
        request = Request(scope, receive)
        if isinstance(self.route, GenerationRoute):
            await GenerationHandler(self.services, self.route, request, send).run()
        else:
            await ConversionHandler(self.services, self.route, request, send).run()


class _Handler(ABC):
    """Reads a body within the memory budget, stops working when the client leaves, and reports any error."""

    def __init__(self, services: Services, request: Request, send: Send) -> None:
        self._services = services
        self._request = request
        self._send = send
        self._context = RequestContext.of(request.scope)
        self._context.status = CLIENT_LEFT  # Every other ending sets its own status.
        self._tenant = self._context.tenant
        self._memory = Reservation(services.memory, self._tenant)
        self._in_thread = partial(services.workers.in_thread, self._tenant)
        self._writer = ResponseWriter(
            send_head=send, send_body=self._context.send_body, clock=services.clock, in_thread=self._in_thread
        )
        self._body = b""

    def _check_admission(self) -> None:  # noqa: B027
        """Raises a `RequestError`, at the cost of a few comparisons, if the body is not worth reading."""

    @abstractmethod
    async def _respond(self) -> None: ...

    async def _abort(self) -> None:  # noqa: B027
        """Stops whatever `_respond` left running."""

    def _response_headers(self) -> dict[str, str]:
        return {}

    async def run(self) -> None:
        services = self._services
        request = self._request
        try:
            self._check_admission()
            header_bytes = sum(len(name) + len(value) for name, value in request.headers.raw)
            self._memory.grow(_BYTES_PER_REQUEST + header_bytes)
            self._body = await read_body(request, self._memory, services.clock, services.pacer, self._tenant)
            await run_until_disconnect(self._respond(), request)
        except ClientDisconnect as error:
            drop_frames(error)
        except Exception as error:
            request_error = await self._fail(error)
            # If part of a body has been sent, uvicorn closes the connection, which tells the client that it is cut.
            if not self._writer.has_started:
                response = error_response(request_error, self._context.dialect, self._response_headers())
                await response(request.scope, request.receive, self._send)
        finally:
            await self._abort()
            self._memory.close()
            self._body = b""

    async def _fail(self, error: Exception) -> RequestError:
        """Records the error and stops the work. Returns what to tell the client."""
        request_error = as_request_error(error)
        self._context.record_error(request_error)
        drop_frames(error)
        await self._abort()
        return request_error

    async def _run_in_worker(self, make_work: Callable[[], Callable[[], T]]) -> T:
        """Runs work on the body in a worker, and charges the request for the result.

        `make_work` is called only once a worker is free, so it sees the models as they are by then.
        """
        expected_bytes = min(len(self._body) * _PREPARED_BYTES_PER_BYTE, self._memory.budget.total // 4)

        def begin() -> Callable[[], T]:
            # Reserving for the result now means that a lack of memory refuses the request before the work is done.
            self._memory.grow(expected_bytes)
            return make_work()

        await self._services.pacer.wait(self._tenant)
        result, result_bytes = await self._services.workers.prepare(self._tenant, self._body, begin)
        self._memory.shrink(expected_bytes)
        if not isinstance(result, ModelNotReady):  # Otherwise the body is needed again.
            self._memory.is_prepared = True
            self._memory.shrink(len(self._body))
            self._body = b""
            self._memory.grow(result_bytes)
        return result

    async def _send_json(self, parts: Iterator[bytes]) -> None:
        headers = {"content-type": "application/json", **self._response_headers()}
        if self._request.scope["http_version"] == "1.0":  # nginx speaks it by default, and it has no chunks.
            await self._writer.send_buffered(headers, parts, self._memory)
        else:
            await self._writer.send_chunked(headers, parts)
        self._context.status = 200


class ConversionHandler(_Handler):
    """Handles a request that needs no node, such as one to tokenise a text."""

    def __init__(self, services: Services, route: ConversionRoute[Any], request: Request, send: Send) -> None:
        super().__init__(services, request, send)
        self._route = route

    async def _respond(self) -> None:
        models = self._services.models
        reply = await self._run_in_worker(lambda: partial(self._route.run, self._body, models.snapshot(self._tenant)))
        await self._send_json(reply[start : start + WRITE_BYTES] for start in range(0, len(reply), WRITE_BYTES))


class GenerationHandler(_Handler):
    """Handles a request that generates tokens."""

    def __init__(self, services: Services, route: GenerationRoute[Any], request: Request, send: Send) -> None:
        super().__init__(services, request, send)
        self._route = route
        self._span = Span("request", request.headers.get("traceparent", ""))
        self._arrival: Arrival | None = None
        self._was_shed = False
        # These two stay empty until the body has been parsed, which tells the model.
        self._dispatcher: Dispatcher | None = None
        self._generation = Generation(self._memory)

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            self._record()
            self._generation.discard()

    def _check_admission(self) -> None:
        self._services.abandonment.check(self._tenant, self._context.arrival_time, time.monotonic())
        self._services.models.check_queue_room(self._tenant)

    async def _respond(self) -> None:
        hints = self._read_routing_hints()
        self._arrival = self._services.abandonment.arrive(self._tenant, hints.arrival_time, time.monotonic())
        prepared = await self._prepare()
        model = self._services.models[prepared.model_name]
        self._context.log_fields["model"] = prepared.reply.model
        self._reserve_memory(prepared)
        self._dispatcher = model.dispatcher
        self._generation = Generation(
            self._memory, is_streamed=prepared.is_streamed, bytes_kept_per_token=prepared.reply.bytes_kept_per_token
        )
        likely_node = next(iter(model.cluster.snapshot.decode_nodes), None)
        if prepared.beam_search:
            search = BeamSearchRunner(prepared.beam_search, self._services, model, hints, self._memory)
            await self._start_streams(search.first_step_streams(self._generation, likely_node), model)
            await self._send_whole(prepared.reply, await search.run(self._generation, prepared.inputs.structure))
            return
        make_stream = partial(
            Stream,
            hints=hints,
            generation=self._generation,
            tokenizer=model.input_processor.tokenizer,
            structure=prepared.inputs.structure,
            likely_node=likely_node,
        )
        requests = prepared.inputs.with_grammar(await self._check_grammar(prepared, model))
        await self._start_streams(map(make_stream, requests), model)
        if prepared.is_streamed:
            await self._send_events(prepared.reply)
        else:
            await self._send_whole(prepared.reply, await self._generation.wait_for_choices())

    def _read_routing_hints(self) -> RoutingHints:
        headers = self._request.headers
        settings = self._services.settings
        mode = typing.cast(PlacementMode, headers.get("x-baton-placement", settings.placement))
        if mode not in _PLACEMENT_MODES:
            raise RequestError(f"x-baton-placement must be one of {', '.join(_PLACEMENT_MODES)}.", "x-baton-placement")
        return RoutingHints(
            mode=mode,
            slo=Slo.of(settings, headers),
            tenant=self._tenant,
            arrival_time=self._context.arrival_time,
            traceparent=self._span.traceparent,
        )

    async def _prepare(self) -> PreparedRequest:
        """Parses the body, finds its model and tokenises its prompts, all in a worker."""
        models = self._services.models

        def make_work() -> Callable[[], PreparedRequest | ModelNotReady]:
            models.check_queue_room(self._tenant)
            return partial(self._route.run, self._body, models.snapshot(self._tenant))

        while True:
            result = await self._run_in_worker(make_work)
            if isinstance(result, PreparedRequest):
                return result
            await models[result.model_name].dispatcher.wait_until_healthy()

    def _reserve_memory(self, prepared: PreparedRequest) -> None:
        """Reserves what the prompts need. Output is charged as it comes, since most ends long before `max_tokens`."""
        requests = prepared.inputs.requests
        params = requests[0].params
        assert params.max_tokens
        num_choices = len(requests) * params.n
        num_prompt_tokens = sum(len(request.prompt) for request in requests)
        size = len(requests) * _BYTES_PER_PROMPT + num_choices * _BYTES_PER_CHOICE
        size += num_prompt_tokens * _BYTES_PER_PROMPT_TOKEN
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
        await pacer.wait(self._tenant)
        async for stream in pacer.each(streams, self._tenant):
            try:
                await model.dispatcher.add(stream)
            except RequestError as error:
                if isinstance(error, Overloaded):
                    self._was_shed = True
                    self._context.log_fields["shed_prompt_tokens"] = len(stream.request.prompt)
                    self._context.log_fields["predicted_ttft_ms"] = round(error.placement.ttft * 1e3)
                # Aborting before the event loop runs again keeps the earlier prompts from ever reaching their nodes.
                await model.dispatcher.abort(self._generation.streams, pacer, self._tenant)
                raise

    async def _send_events(self, reply: Reply) -> None:
        writer = self._writer
        generation = self._generation
        await writer.start(_EVENT_STREAM_HEADERS | self._response_headers())
        try:
            await writer.write(reply.start_stream(Usage(prompt_tokens=generation.usage.prompt_tokens)))
            generation.fast_path = partial(reply.relay, writer.try_write)
            async for deltas in generation:
                await writer.write(_events(reply, deltas) if deltas else [_KEEP_ALIVE_COMMENT])
                deltas.release()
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
        def parts() -> Iterator[bytes]:
            # As a generator, this does all its work in the thread that reads it.
            yield from json_parts(reply.whole(choices, self._generation.usage))

        await self._send_json(parts())

    async def _abort(self) -> None:
        pacer = self._services.pacer
        if self._arrival and self._context.status == CLIENT_LEFT:  # Thousands of clients can leave at once.
            await pacer.wait(self._tenant)
        if self._dispatcher:
            await self._dispatcher.abort(self._generation.streams, pacer, self._tenant)

    def _response_headers(self) -> dict[str, str]:
        return {f"x-baton-{role}-node": names for role, names in self._generation.node_names().items()}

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
        self._services.metrics.record_generation(status, usage, timelines, now - context.arrival_time)
        context.log_fields["prompt_tokens"] = usage.prompt_tokens
        context.log_fields["cached_tokens"] = usage.cached_tokens
        context.log_fields["completion_tokens"] = usage.completion_tokens
        context.log_fields.update(generation.node_names())
        if not self._was_shed:
            context.log_fields.update(generation.log_fields(now))
        self._span.end(id=context.id, status=status, **context.log_fields)


def _events(reply: Reply, deltas: Iterable[StreamedDelta]) -> Iterator[bytes]:
    for index, delta, usage in deltas:
        yield from reply.stream(index, delta, usage)
