"""One generating request over HTTP, from its body to its last byte."""

import asyncio
import logging
import re
import secrets
import time
import typing
from concurrent.futures import Executor
from dataclasses import dataclass

import orjson
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from common_engine.errors import RequestError
from common_engine.text.choice import Piece
from router.api.endpoint import Endpoint, Job, ServedModel, error_body
from router.cluster import Cluster
from router.config import PlacementMode, RouterSettings
from router.generation import Generation
from router.metrics import Metrics
from router.placement import Placer

log = logging.getLogger("baton.requests")

MAX_BODY_BYTES = 32 << 20
_BODY_SECONDS = 60.0
# A client that takes no bytes for this long is cut off.
STALLED_CLIENT_SECONDS = 10.0
# nginx's status for a client that left. It is logged and counted, and never sent.
_CLIENT_LEFT = 499
_PLACEMENTS = typing.get_args(PlacementMode)


@dataclass(frozen=True)
class Services:
    settings: RouterSettings
    model: ServedModel
    cluster: Cluster
    placer: Placer
    metrics: Metrics
    workers: Executor  # for parsing and tokenising, which would stall the event loop


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")


def error_response(error: RequestError, headers: dict[str, str] | None = None) -> Response:
    retry = {"retry-after": "1"} if error.status in (429, 503) else {}
    return json_response(error_body(error), error.status, (headers or {}) | retry)


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if max(len(body), int(request.headers.get("content-length", 0))) > MAX_BODY_BYTES:
                    raise RequestError(f"The body is above the limit of {MAX_BODY_BYTES >> 20} MiB.", status=413)
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {_BODY_SECONDS:.0f} s.", status=408) from None
    return bytes(body)


class Exchange(Response):
    """It does all its work while it is being sent, so that one `finally` covers every way in which it can end."""

    def __init__(self, services: Services, endpoint: Endpoint, request: Request) -> None:
        super().__init__()
        self._services = services
        self._endpoint = endpoint
        self._request = request
        self._generation = Generation(services.model.frontend.tokenizer)
        given_id = request.headers.get("x-request-id", "")
        self._reply_headers = {
            "x-request-id": given_id if re.fullmatch(r"[!-~]{1,200}", given_id) else secrets.token_hex(16)
        }
        self._arrived = time.monotonic()
        self._first_token_seconds: float | None = None
        self._status = _CLIENT_LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await read_body(self._request)
            await _until_disconnect(self._answer(body, send), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = _as_refusal(error)
            self._status = refusal.status
            self._generation.close()
            await error_response(refusal, self._reply_headers)(scope, receive, send)
        finally:
            self._generation.close()
            self._record()

    async def _answer(self, body: bytes, send: Send) -> None:
        services, loop = self._services, asyncio.get_running_loop()
        mode = self._request.headers.get("x-baton-placement", services.settings.placement)
        if mode not in _PLACEMENTS:
            raise RequestError(f"x-baton-placement must be one of {', '.join(_PLACEMENTS)}.", "x-baton-placement")
        job = await loop.run_in_executor(
            services.workers, self._endpoint, body, services.model, services.cluster.limits()
        )
        for request in job.requests:
            nodes = services.cluster.ready("decode"), services.cluster.ready("prefill")
            self._generation.add(request, services.placer.place(request, typing.cast(PlacementMode, mode), *nodes))
        self._name_nodes()
        await (self._stream if job.streamed else self._send_whole)(job, send)

    def _name_nodes(self) -> None:
        for role in ("decode", "prefill"):
            nodes = (getattr(placement, role) for placement in self._generation.placements)
            if names := dict.fromkeys(node.member.id for node in nodes if node):
                self._reply_headers[f"x-baton-{role}-node"] = ",".join(names)

    async def _pieces(self) -> typing.AsyncIterator[list[tuple[int, Piece]]]:
        async for pieces in self._generation:
            self._first_token_seconds = self._first_token_seconds or time.monotonic() - self._arrived
            yield pieces

    async def _send_whole(self, job: Job, send: Send) -> None:
        choices: dict[int, list[Piece]] = {}
        async for pieces in self._pieces():
            for index, piece in pieces:
                choices.setdefault(index, []).append(piece)
        ordered, usage = [choices[index] for index in sorted(choices)], self._generation.usage
        loop = asyncio.get_running_loop()
        body = await loop.run_in_executor(self._services.workers, lambda: orjson.dumps(job.reply.whole(ordered, usage)))
        self._status = 200
        await send(self._start({"content-type": "application/json", "content-length": str(len(body))}))
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, job: Job, send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            try:
                async with asyncio.timeout(STALLED_CLIENT_SECONDS):
                    await send({"type": "http.response.body", "body": data, "more_body": more})
            except TimeoutError:
                raise ClientDisconnect from None

        reply = job.reply
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        await send(self._start({"content-type": "text/event-stream; charset=utf-8", **unbuffered}))
        try:
            await write(reply.start_stream())
            async for pieces in self._pieces():
                await write(b"".join(reply.stream(index, piece) for index, piece in pieces))
            ending, self._status = reply.end_stream(self._generation.usage), 200
        except ClientDisconnect:
            raise
        except Exception as error:
            refusal = _as_refusal(error)
            ending, self._status = reply.fail_stream(refusal), refusal.status
        self._generation.close()
        await write(ending, more=False)

    def _start(self, headers: dict[str, str]) -> Message:
        encoded = [(name.encode(), value.encode()) for name, value in (headers | self._reply_headers).items()]
        return {"type": "http.response.start", "status": 200, "headers": encoded}

    def _record(self) -> None:
        usage, seconds, headers = self._generation.usage, time.monotonic() - self._arrived, self._reply_headers
        self._services.metrics.record(self._status, usage, self._first_token_seconds, seconds)
        log.info(
            f"{self._request.url.path} {self._status} id={headers['x-request-id']} "
            f"prefill={headers.get('x-baton-prefill-node', '-')} decode={headers.get('x-baton-decode-node', '-')} "
            f"prompt_tokens={usage.prompt_tokens} cached_tokens={usage.cached_tokens} "
            f"completion_tokens={usage.completion_tokens} ms={seconds * 1e3:.0f}"
        )


def _as_refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("A request failed in the router.", exc_info=error)
    return RequestError("The router failed on this request. Its log has the cause.", status=500)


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
