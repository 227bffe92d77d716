"""One generating request over HTTP, from its body to its last byte."""

import asyncio
import dataclasses
import time
import typing
from functools import partial

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from common_engine.errors import RequestError
from common_engine.text.choice import Piece
from common_engine.tracing import Span
from router.access import Visit
from router.api.endpoint import Caller, Endpoint, Job
from router.beams import search_beams
from router.config import PlacementMode
from router.generation import Generation
from router.http import CLIENT_LEFT, as_refusal, error_response, read_body
from router.outlet import Outlet
from router.services import Services
from router.slo import Slo
from router.stream import Wishes

_SIGN_OF_LIFE = b": waiting\n\n"  # a comment, which keeps proxies from closing the stream
_PLACEMENTS = typing.get_args(PlacementMode)


class Exchange(Response):
    """It does all its work while it is being sent, so that one `finally` covers every way in which it can end."""

    def __init__(self, services: Services, endpoint: Endpoint, request: Request) -> None:
        super().__init__()
        self._services = services
        self._endpoint = endpoint
        self._request = request
        self._visit: Visit = request.state.visit
        self._visit.status = CLIENT_LEFT
        self._generation = Generation(services.dispatcher, services.model.frontend.tokenizer)
        self._arrived = time.monotonic()
        self._span = Span("request", request.headers.get("traceparent", ""))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await read_body(self._request)
            await _until_disconnect(self._answer(body, send), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = as_refusal(error)
            self._visit.status = refusal.status
            self._visit.details |= {"why": refusal.code} if refusal.status == 429 and refusal.code else {}
            self._generation.close()
            await error_response(refusal, self._node_headers())(scope, receive, send)
        finally:
            self._generation.close()
            self._record()

    async def _answer(self, body: bytes, send: Send) -> None:
        services = self._services
        mode = typing.cast(PlacementMode, self._request.headers.get("x-baton-placement", services.settings.placement))
        if mode not in _PLACEMENTS:
            raise RequestError(f"x-baton-placement must be one of {', '.join(_PLACEMENTS)}.", "x-baton-placement")
        slo = Slo.of(services.settings, self._request.headers)
        wishes = Wishes(mode, slo, self._visit.tenant, self._arrived, self._span.traceparent)
        caller = Caller(services.model, await services.dispatcher.limits(), self._visit.tenant)
        job = await services.off_loop(lambda: self._endpoint(body, caller))
        self._visit.details["model"] = job.reply.model
        shape, grammar = (
            (job.grammar.shape, await services.check_grammar(job.grammar)) if job.grammar else (job.shape, "")
        )
        node = next(iter(services.cluster.roster.decoders), None)
        prepare = partial(self._generation.prepare, shape=shape, wishes=wishes, node=node)
        requests = [search.requests()[0] for search in job.searches] or job.requests
        streams = await services.off_loop(lambda: [prepare(dataclasses.replace(r, grammar=grammar)) for r in requests])
        await services.dispatcher.wait_for_nodes(streams)
        for stream, whole in zip(streams, job.requests, strict=True):
            stream.stands_for = whole.params
            self._generation.start(stream)
        if job.streamed:
            await self._stream(job, send)
        elif job.searches:
            await self._send_whole(
                job, await search_beams(services, self._generation, job.searches, wishes, shape), send
            )
        else:
            await self._send_whole(job, [each async for pieces in self._generation for each in pieces], send)

    async def _send_whole(self, job: Job, everything: list[tuple[int, Piece]], send: Send) -> None:
        body = await self._services.off_loop(lambda: orjson.dumps(job.reply.whole(everything)))
        self._visit.status = 200
        await send(self._start({"content-type": "application/json", "content-length": str(len(body))}))
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, job: Job, send: Send) -> None:
        def written(pieces: list[tuple[int, Piece]]) -> bytes:
            return b"".join(reply.stream(index, piece) for index, piece in pieces) if pieces else _SIGN_OF_LIFE

        reply, params, outlet = job.reply, job.requests[0].params, Outlet(self._visit.send_body)
        is_large = params and params.prompt_logprobs is not None
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        await send(self._start({"content-type": "text/event-stream; charset=utf-8", **unbuffered}))
        try:
            await outlet.write(reply.start_stream())
            self._generation.shortcut = partial(reply.relay, outlet.write_at_once)
            async for pieces in self._generation:
                await outlet.write(
                    await self._services.off_loop(partial(written, pieces)) if is_large else written(pieces)
                )
            ending, self._visit.status = reply.end_stream(), 200
        except ClientDisconnect:
            raise
        except Exception as error:
            refusal = as_refusal(error)
            ending, self._visit.status = reply.fail_stream(refusal), refusal.status
        self._generation.close()
        await outlet.write(ending, more=False)

    def _start(self, headers: dict[str, str]) -> Message:
        encoded = [(name.encode(), value.encode()) for name, value in (headers | self._node_headers()).items()]
        return {"type": "http.response.start", "status": 200, "headers": encoded}

    def _node_headers(self) -> dict[str, str]:
        return {f"x-baton-{role}-node": names for role, names in self._generation.node_names().items()}

    def _record(self) -> None:
        usage, visit, now = self._generation.usage, self._visit, time.monotonic()
        status = visit.status or CLIENT_LEFT
        self._services.metrics.record_generation(status, usage, self._generation.timelines, now - self._arrived)
        visit.details |= {
            name: getattr(usage, name) for name in ("prompt_tokens", "cached_tokens", "completion_tokens")
        }
        visit.details |= self._generation.account(now)
        self._span.end(id=visit.id, status=status, **visit.details)


async def _until_disconnect(work: typing.Coroutine[None, None, None], receive: Receive) -> None:
    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        watching.cancel()
