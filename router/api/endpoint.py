"""What the generating routes have in common: a body becomes engine requests and a writer of the reply."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from common_engine.frontend.beam_search import BeamSearch
from common_engine.frontend.grammar.builder import Grammar
from common_engine.frontend.input_processor import InputProcessor
from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.output.message import OutputStructure
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.events import Logprobs
from common_engine.protocol.request import Limits, Request
from common_engine.support.errors import RequestError, brief
from router.api.lazy_json import json_parts
from router.streams.packed_list import PackedList
from router.streams.usage import Usage

Json = dict[str, Any]


@dataclass(frozen=True)
class ServedModel:
    names: list[str]
    frontend: InputProcessor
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

    def snapshot(self) -> "ServedModel":
        """The model with the adapters of this moment, which a worker can be given."""
        return replace(self, adapters=dict(self.adapters()).copy)

    def name_in_reply(self, asked: str | None) -> str:
        return asked if asked and asked not in self.names else self.name


@dataclass(frozen=True)
class Caller:
    """What a request is read against."""

    model: ServedModel
    limits: Limits
    tenant: str
    queue_room: int  # a request for more sequences than this would be refused anyway


class Reply(Protocol):
    """A response in one API's shape, streamed or whole. A piece comes with its choice's index.

    It is made in a worker and pickled, and then lives as long as its request, so it must not keep the request's body.
    A stream's methods return parts, which may be made only as they are read.
    """

    model: str  # the name in it: the base model's or an adapter's

    def start_stream(self) -> Iterable[bytes]: ...

    def stream(self, index: int, piece: ChoiceDelta) -> Iterable[bytes]: ...

    def relay(self, write: Callable[[bytes], bool], index: int, piece: ChoiceDelta) -> bool:
        """A quicker `stream`, for plain pieces. If it or `write` returns False, nothing has changed."""

    def end_stream(self) -> Iterable[bytes]: ...

    def fail_stream(self, error: RequestError) -> Iterable[bytes]: ...

    def whole(self, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> Json:
        """The value is for `json_parts`, so its long lists are iterators."""


@dataclass(frozen=True)
class Job:
    requests: list[Request]
    shape: OutputStructure
    grammar: Grammar | None
    reply: Reply
    streamed: bool
    searches: Sequence[BeamSearch] = ()  # one for each request, if it asks for beams
    bytes_kept_per_token: int = 8  # until the request ends, even once the token has been sent


# It runs in a worker, which may be another process.
Endpoint = Callable[[bytes, Caller], Job]


def event(data: Json) -> Iterator[bytes]:
    yield b"data: "
    yield from json_parts(data)
    yield b"\n\n"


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
