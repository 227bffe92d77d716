"""What the generating routes have in common: a body becomes engine requests and a writer of the reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import orjson

from common_engine.errors import RequestError, brief
from common_engine.protocol.events import Logprobs
from common_engine.protocol.request import Limits, Request
from common_engine.text.answer import AnswerShape
from common_engine.text.beams import BeamSearch
from common_engine.text.choice import Piece
from common_engine.text.frontend import Frontend
from common_engine.text.grammar import Grammar
from common_engine.text.tokenizer import Tokenizer

Json = dict[str, Any]


@dataclass(frozen=True)
class ServedModel:
    names: list[str]
    frontend: Frontend
    adapters: Callable[[], Mapping[str, str]] = dict  # the digests of those that the nodes have now, by name

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def all_names(self) -> list[str]:
        return list(dict.fromkeys([*self.names, *sorted(self.adapters())]))

    def adapter_for(self, name: str | None) -> str:
        """Its digest, which is empty for the base model."""
        if not name or name in self.names:
            return ""
        if (digest := self.adapters().get(name)) is None:
            known = ", ".join(map(repr, self.all_names[:10]))
            message = f"The model {brief(name, 200)} does not exist. This server has {known}."
            raise RequestError(message, "model", status=404, code="model_not_found")
        return digest

    def name_in_reply(self, asked: str | None) -> str:
        return asked if asked and asked not in self.names else self.name


@dataclass(frozen=True)
class Caller:
    """What a request is read against."""

    model: ServedModel
    limits: Limits
    tenant: str


class Reply(Protocol):
    """A response in one API's shape, streamed or whole. A piece comes with its choice's index."""

    model: str  # the name in it: the base model's or an adapter's

    def start_stream(self) -> bytes: ...

    def stream(self, index: int, piece: Piece) -> bytes: ...

    def relay(self, write: Callable[[bytes], bool], index: int, piece: Piece) -> bool:
        """A quicker `stream`, for plain pieces. If it or `write` returns False, nothing has changed."""

    def end_stream(self) -> bytes: ...

    def fail_stream(self, error: RequestError) -> bytes: ...

    def whole(self, pieces: list[tuple[int, Piece]]) -> Json: ...


@dataclass(frozen=True)
class Job:
    requests: list[Request]
    shape: AnswerShape
    grammar: Grammar | None
    reply: Reply
    streamed: bool
    searches: Sequence[BeamSearch] = ()  # one for each request, if it asks for beams


# It runs off the event loop.
Endpoint = Callable[[bytes, Caller], Job]


def event(data: Json) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


def error_body(error: RequestError) -> Json:
    kind = "rate_limit_error" if error.status == 429 else "invalid_request_error"
    kind = "server_error" if error.status >= 500 else kind
    return {"error": {"message": _valid(str(error)), "type": kind, "param": _valid(error.param), "code": error.code}}


def _valid(text: str | None) -> str | None:
    return text and text.encode(errors="replace").decode()


def token_logprobs(entry: Logprobs, tokenizer: Tokenizer) -> Json:
    """As chat and responses give them."""

    def described(token: int, logprob: float) -> Json:
        return {"token": tokenizer.token_text(token), "logprob": logprob, "bytes": list(tokenizer.token_bytes(token))}

    return described(entry.token, entry.logprob) | {"top_logprobs": [described(*other) for other in entry.top]}
