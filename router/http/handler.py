"""Takes a POST request through its steps, from its body to its last byte. The steps are the same in every dialect."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from common_engine.frontend.multimodal.urls import fetch_urls
from common_engine.protocol.params import SEED_BITS
from common_engine.support.errors import RequestError
from router.api.interface import (
    ConversationNotLoaded,
    ConversionRoute,
    Json,
    MediaNotFetched,
    ModelNotReady,
    NotPrepared,
    Prepared,
    VersionNotChosen,
)
from router.api.lazy_json import json_parts
from router.api.served_models import Fetched, ServedModels
from router.http.access import RequestContext
from router.http.errors import CLIENT_LEFT, as_request_error, drop_frames, error_response
from router.http.memory import Reservation
from router.http.request_io import (
    MAX_BODY_BYTES,
    MAX_MEDIA_BODY_BYTES,
    WRITE_BYTES,
    ResponseWriter,
    read_body,
    run_until_disconnect,
)
from router.models.context import ServedModelContext
from router.services import Services

T = TypeVar("T")

# The objects that serve one request take this much: its connection, tasks and bookkeeping.
_BYTES_PER_REQUEST = 20 << 10
# A body can hold a token for each byte, and a prepared token takes four.
_PREPARED_BYTES_PER_BYTE = 4


class Handler(ABC):
    """Reads a body within the memory budget, stops working when the client leaves, and reports any error."""

    def __init__(self, services: Services, request: Request, send: Send) -> None:
        self._services = services
        self._request = request
        self._send = send
        self._context = RequestContext.of(request.scope)
        self._context.status = CLIENT_LEFT  # Every other ending sets its own status.
        self._key = self._context.key
        self._tenant = self._key.tenant
        self._memory = Reservation(services.memory, self._tenant)
        self._in_thread = partial(services.workers.in_thread, self._tenant)
        self._writer = ResponseWriter(
            send=send, try_write=self._context.try_write_chunk, clock=services.clock, in_thread=self._in_thread
        )
        self._body = b""
        self._has_chosen_version = False
        self._model: ServedModelContext | None = None

    def _check_admission(self) -> None:  # noqa: B027
        """Raises a `RequestError`, at the cost of a few comparisons, if the body is not worth reading."""

    @abstractmethod
    async def _respond(self) -> None: ...

    async def _abort(self) -> None:  # noqa: B027
        """Stops whatever `_respond` left running."""

    def _response_headers(self) -> dict[str, str]:
        return {}

    async def run(self) -> None:
        request = self._request
        try:
            self._check_admission()
            header_bytes = sum(len(name) + len(value) for name, value in request.headers.raw)
            self._memory.grow(_BYTES_PER_REQUEST + header_bytes)
            await self._read_and_respond()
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

    @property
    def _max_body_bytes(self) -> int:
        return MAX_MEDIA_BODY_BYTES if self._services.models.takes_media else MAX_BODY_BYTES

    async def _read_and_respond(self) -> None:
        self._body = await self._read_body(self._max_body_bytes)
        await run_until_disconnect(self._respond(), self._request)

    async def _read_body(self, max_bytes: int) -> bytes:
        services = self._services
        return await read_body(self._request, self._memory, services.clock, services.pacer, self._tenant, max_bytes)

    async def _fail(self, error: Exception) -> RequestError:
        """Records the error and stops the work. Returns what to tell the client."""
        request_error = as_request_error(error)
        self._context.record_error(request_error)
        if request_error.model_id in self._services.models:
            self._note_model(self._services.models[request_error.model_id])
        drop_frames(error)
        await self._abort()
        return request_error

    def _check_before_work(self) -> None:  # noqa: B027
        """Raises a `RequestError` if the body is no longer worth parsing, now that a worker is free."""

    async def _run_route(self, run: Callable[[bytes, str, ServedModels], T | NotPrepared]) -> T:
        """Runs a route on the body until it has all that it needs. The request is then charged for the result alone."""
        fetched = Fetched(seed=self._services.seeds.getrandbits(SEED_BITS))
        while True:
            result, result_bytes = await self._run_in_worker(run, fetched)
            if isinstance(result, ModelNotReady | Prepared) and result.model_id not in self._services.models:
                continue  # Other weights have taken the model's place meanwhile.
            if isinstance(result, ModelNotReady):
                self._note_model(self._services.models[result.model_id])
                await self._services.models.wait_until_ready(result.model_id)
            elif isinstance(result, VersionNotChosen):
                fetched.model_id = await self._choose_version(result)
            elif isinstance(result, MediaNotFetched):
                fetched.media |= await fetch_urls(result.urls, self._services.settings, self._memory.grow)
            elif isinstance(result, ConversationNotLoaded):
                fetched.conversation = await self._load_conversation(result.response_id)
            else:
                break
        self._memory.is_prepared = True
        self._memory.shrink(len(self._body) + fetched.num_bytes)
        self._body = b""
        self._memory.grow(result_bytes)
        return result

    def _note_model(self, model: ServedModelContext) -> None:
        """From here on, the metrics and the log have the request's model."""
        self._model = model
        self._context.metrics = model.metrics
        self._context.log_fields["model"] = model.name
        if model.version:
            self._context.log_fields["version"] = model.version
        if model.system_fingerprint:
            self._context.log_fields["fingerprint"] = model.system_fingerprint

    async def _choose_version(self, request: VersionNotChosen) -> str:
        if key := self._request.headers.get("x-baton-conversation"):
            request = replace(request, conversation=request.conversation._replace(key=key))
        self._has_chosen_version = True
        model = await self._services.versions.choose(request, self._tenant)
        return model.id

    async def _load_conversation(self, response_id: str) -> bytes:
        state = self._services.state_of(self._tenant)
        newest_first = state.responses.turns(response_id)
        turns = []
        num_bytes = 0
        # Each turn is a call of its own, since one slow call would count as an outage for every key.
        while turn := await state.call(next, newest_first, b""):
            num_bytes += len(turn) + 1
            if num_bytes > self._max_body_bytes:
                message = f"The conversation is above the limit of {self._max_body_bytes >> 20} MiB."
                raise RequestError(message, "previous_response_id", status=413, code="request_too_large")
            self._memory.grow(len(turn) + 1)
            turns.append(turn)
        return b"\n".join(reversed(turns))

    async def _run_in_worker(self, run: Callable[[bytes, str, ServedModels], T], fetched: Fetched) -> tuple[T, int]:
        # A stored conversation costs as much to parse and tokenise as it would in the body.
        all_json = self._body + fetched.conversation if fetched.conversation else self._body
        expected_bytes = min(len(all_json) * _PREPARED_BYTES_PER_BYTE, self._memory.budget.total // 4)
        content_type = self._request.headers.get("content-type", "")

        def begin() -> Callable[[], T]:
            # Reserving for the result now means that a lack of memory refuses the request before the work is done.
            self._memory.grow(expected_bytes)
            self._check_before_work()
            # This runs only once a worker is free, so the route sees the models as they are by then.
            return partial(run, self._body, content_type, self._services.models.snapshot(self._key, fetched))

        await self._services.pacer.wait(self._tenant)
        result = await self._services.workers.prepare(self._tenant, all_json, begin)
        self._memory.shrink(expected_bytes)
        return result

    async def _send_json(self, build: Callable[[], Json]) -> None:
        def parts() -> Iterator[bytes]:
            # As a generator, this does all its work in the thread that reads it.
            yield from json_parts(build())

        await self._send_body(parts())

    async def _send_bytes(self, body: bytes) -> None:
        await self._send_body(body[start : start + WRITE_BYTES] for start in range(0, len(body), WRITE_BYTES))

    async def _send_body(self, parts: Iterator[bytes], content_type: str = "application/json") -> None:
        headers = {"content-type": content_type, **self._response_headers()}
        if self._request.scope["http_version"] == "1.0":  # nginx speaks it by default, and it has no chunks.
            await self._writer.send_buffered(headers, parts, self._memory)
        else:
            await self._writer.send_chunked(headers, parts)
        self._context.status = 200


class ConversionHandler(Handler):
    """Handles a request that needs no node, such as one to tokenise a text."""

    def __init__(self, services: Services, route: ConversionRoute[Any], request: Request, send: Send) -> None:
        super().__init__(services, request, send)
        self._route = route

    async def _respond(self) -> None:
        reply: bytes = await self._run_route(self._route.run)
        await self._send_bytes(reply)
