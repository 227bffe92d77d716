"""What the generating routes have in common: a body becomes engine requests and a writer of the reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import orjson

from common_engine.errors import RequestError, brief
from common_engine.protocol.request import Limits, Request
from common_engine.text.choice import Piece
from common_engine.text.frontend import Frontend
from router.generation import Usage

Json = dict[str, Any]


@dataclass(frozen=True)
class ServedModel:
    name: str
    frontend: Frontend

    def check_name(self, name: str | None) -> None:
        if name and name != self.name:
            message = f"The model {brief(name, 200)} does not exist. This server has {self.name!r}."
            raise RequestError(message, "model", status=404, code="model_not_found")


class Reply(Protocol):
    """A response in one API's shape. Only one of its two forms is used."""

    def start_stream(self) -> bytes: ...

    def stream(self, index: int, piece: Piece) -> bytes: ...

    def end_stream(self, usage: Usage) -> bytes: ...

    def fail_stream(self, error: RequestError) -> bytes: ...

    def whole(self, choices: list[list[Piece]], usage: Usage) -> Json: ...


@dataclass(frozen=True)
class Job:
    requests: list[Request]
    reply: Reply
    streamed: bool


# It runs off the event loop.
Endpoint = Callable[[bytes, ServedModel, Limits], Job]


def event(data: Json) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


def error_body(error: RequestError) -> Json:
    kind = (
        "server_error"
        if error.status >= 500
        else "rate_limit_error"
        if error.status == 429
        else "invalid_request_error"
    )
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
