"""One generating request over HTTP, from its body to its last byte."""

import dataclasses
import time
import typing
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.output.message import OutputStructure
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError
from common_engine.support.tracing import Span
from router.api.endpoint import Caller, Endpoint, Job, Reply
from router.api.lazy_json import json_parts
from router.config import PlacementMode
from router.http.post import PostHandler
from router.http.responses import CLIENT_LEFT, as_refusal, drop_frames
from router.placement.abandonment import Arrival
from router.services import Services
from router.slo import Slo
from router.streams.beam_search import search_beams
from router.streams.generation import Generation
from router.streams.packed_list import PackedList, packed_bytes
from router.streams.stream import RoutingHints, Stream
from router.streams.usage import Usage

_SIGN_OF_LIFE = b": waiting\n\n"  # a comment, which keeps proxies from closing the stream
_PLACEMENTS = typing.get_args(PlacementMode)
# Streams are made in batches of about this many prompt tokens, so that a client that has left stops the work.
_TOKENS_PER_BATCH = 1 << 17
_BYTES_PER_PROMPT = 1 << 10
_BYTES_PER_CHOICE = 4 << 10
# A prompt token has a share of a block key, and a copy in the message to its node.
_BYTES_PER_PROMPT_TOKEN = 2
# Each of a prompt's logprobs is a bytes object in a list, which takes this much beside its content.
_BYTES_PER_PROMPT_LOGPROB = 48


class GenerationHandler(PostHandler):
    def __init__(self, services: Services, endpoint: Endpoint, request: HttpRequest) -> None:
        super().__init__(services, request)
        self._endpoint = endpoint
        self._generation = Generation(services.dispatcher, services.model.frontend.tokenizer, self._memory)
        self._arrived = self._visit.arrived
        self._arrival: Arrival | None = None
        self._span = Span("request", request.headers.get("traceparent", ""))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._record()
            self._generation.discard()

    def _check_admission(self) -> None:
        self._services.abandonment.check(self._tenant, self._arrived, time.monotonic())
        self._services.dispatcher.queue_room(self._tenant)

    async def _stop_work(self) -> None:
        if self._arrival and self._visit.status == CLIENT_LEFT:  # thousands of clients can leave at once
            await self._services.pacer.wait(self._tenant)
        await self._generation.close_in_slices(self._services.pacer, self._tenant)

    def _response_headers(self) -> dict[str, str]:
        return {f"x-baton-{role}-node": names for role, names in self._generation.node_names().items()}

    async def _answer(self, send: Send) -> None:
        services = self._services
        wishes = self._read_headers()
        self._arrival = services.abandonment.arrive(self._tenant, self._arrived, time.monotonic())
        limits = await services.dispatcher.limits()

        def make_work(body: bytes) -> partial[Job]:
            room = services.dispatcher.queue_room(self._tenant)
            return partial(self._endpoint, body, Caller(services.model.snapshot(), limits, self._tenant, room))

        job = await self._prepare(make_work)
        self._visit.details["model"] = job.reply.model
        self._reserve_memory(job)
        shape = job.grammar.shape if job.grammar else job.shape
        grammar = await services.workers.check_grammar(self._tenant, job.grammar) if job.grammar else ""
        await self._place(job, await self._make_streams(job, shape, grammar, wishes))
        if job.streamed:
            await self._stream(job.reply, send)
            return
        if job.searches:
            choices = await search_beams(services, self._generation, job.searches, wishes, shape, self._memory)
        else:
            choices = await self._generation.choices()
        await self._send_json(send, _whole_reply(job.reply, choices, self._generation.usage))

    def _read_headers(self) -> RoutingHints:
        headers = self._request.headers
        mode = typing.cast(PlacementMode, headers.get("x-baton-placement", self._services.settings.placement))
        if mode not in _PLACEMENTS:
            raise RequestError(f"x-baton-placement must be one of {', '.join(_PLACEMENTS)}.", "x-baton-placement")
        slo = Slo.of(self._services.settings, headers)
        return RoutingHints(mode, slo, self._tenant, self._arrived, self._span.traceparent)

    def _reserve_memory(self, job: Job) -> None:
        """Reserves what the prompts need. Output is charged as it comes, since most end long before `max_tokens`."""
        params = job.requests[0].params
        assert params and params.max_tokens  # noqa: PT018
        choices = len(job.requests) * params.n
        prompt_tokens = sum(len(request.prompt) for request in job.requests)
        size = choices * _BYTES_PER_CHOICE + prompt_tokens * _BYTES_PER_PROMPT_TOKEN
        size += len(job.requests) * (_BYTES_PER_PROMPT + (len(job.grammar.draft) if job.grammar else 0))
        if params.prompt_logprobs is not None:
            size += prompt_tokens * (_BYTES_PER_PROMPT_LOGPROB + packed_bytes(params.prompt_logprobs))
        if not job.streamed:
            certain_tokens = params.max_tokens if params.ignore_eos and not params.stop else params.min_tokens
            self._memory.budget.check_fits(size + choices * certain_tokens * packed_bytes(params.logprobs))
        self._memory.grow(size)

    async def _make_streams(self, job: Job, shape: OutputStructure, grammar: str, wishes: RoutingHints) -> list[Stream]:
        node = next(iter(self._services.cluster.roster.decoders), None)

        def make_batch(requests: Iterator[Request]) -> list[Stream]:
            batch = []
            tokens = 0
            for request in requests:
                batch.append(
                    self._generation.prepare(dataclasses.replace(request, grammar=grammar), shape, wishes, node)
                )
                tokens += len(request.prompt)
                if tokens >= _TOKENS_PER_BATCH:
                    break
            return batch

        remaining = (search.requests()[0] for search in job.searches) if job.searches else iter(job.requests)
        streams: list[Stream] = []
        while len(streams) < len(job.requests):
            streams += await self._services.workers.in_thread(self._tenant, partial(make_batch, remaining))
        return streams

    async def _place(self, job: Job, streams: list[Stream]) -> None:
        pacer = self._services.pacer
        self._generation.is_streamed = job.streamed
        self._generation.bytes_kept_per_token = job.bytes_kept_per_token
        await pacer.wait(self._tenant)
        async for stream, request in pacer.each(zip(streams, job.requests, strict=True), self._tenant):
            stream.stands_for = request.params
            try:
                await self._services.dispatcher.wait_for_nodes([stream])
                self._generation.start(stream)
            except RequestError:
                # Unless the loop turns first, its earlier prompts then never reach their nodes.
                await self._generation.close_in_slices(pacer, self._tenant)
                raise

    async def _stream(self, reply: Reply, send: Send) -> None:
        outlet = self._outlet
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        await self._start_response(send, {"content-type": "text/event-stream; charset=utf-8", **unbuffered})
        try:
            await outlet.write(reply.start_stream())
            self._generation.shortcut = partial(reply.relay, outlet.write_at_once)
            async for pieces in self._generation:
                await outlet.write(_events(reply, pieces) if pieces else [_SIGN_OF_LIFE])
                pieces.release()
        except ClientDisconnect:
            raise
        except Exception as error:
            refusal = as_refusal(error)
            self._visit.note_refusal(refusal)
            drop_frames(error)
            await self._stop_work()
            await outlet.write(reply.fail_stream(refusal))
            await outlet.end()
        else:
            await outlet.write(reply.end_stream())
            await outlet.end()
            self._visit.status = 200

    def _record(self) -> None:
        usage = self._generation.usage
        timelines = self._generation.timelines
        visit = self._visit
        now = time.monotonic()
        status = visit.status or CLIENT_LEFT
        if self._arrival:
            # A client may leave on purpose once it has seen a token, so then only its time in a queue can be to blame.
            is_streamed = self._generation.is_streamed
            started = (line for line in timelines if line.ttft is not None)
            delay = min((line.queue_seconds if is_streamed else line.ttft or 0 for line in started), default=None)
            has_hung_up = status == CLIENT_LEFT
            self._services.abandonment.leave(self._tenant, self._arrival, now, delay=delay, has_hung_up=has_hung_up)
        self._services.metrics.record_generation(status, usage, timelines, now - self._arrived)
        visit.details |= {
            name: getattr(usage, name) for name in ("prompt_tokens", "cached_tokens", "completion_tokens")
        }
        visit.details |= self._generation.account(now)
        self._span.end(id=visit.id, status=status, **visit.details)


def _events(reply: Reply, pieces: Iterable[tuple[int, ChoiceDelta]]) -> Iterator[bytes]:
    for index, piece in pieces:
        yield from reply.stream(index, piece)


def _whole_reply(reply: Reply, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> Iterator[bytes]:
    """It is a generator, so that all its work is done in the thread that reads it."""
    yield from json_parts(reply.whole(choices, usage))
