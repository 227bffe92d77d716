"""The interface between the router and an API dialect: what a dialect declares, is given, and returns.

A dialect is a folder beside this file, whose `routes.py` defines `DIALECT`. To add a route, write its `Body` and a
function of that body, and list the two in that `Dialect`. The router does the rest: authentication, limits, choosing
the model, placement, streaming, and /openapi.json.
"""

import codecs
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import pydantic
import pydantic_core

from common_engine.frontend.beam_search import BeamSearch
from common_engine.frontend.input_processor import ProcessedInputs
from common_engine.frontend.model_tasks import ModelTask
from common_engine.frontend.multimodal.transcript import SpeechTask, Transcript
from common_engine.frontend.multimodal.urls import UrlsNeeded
from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.pooling import PoolingProcessor, Vector
from common_engine.frontend.validation import explain_validation_error
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.digests import digest_of
from common_engine.support.errors import RequestError
from router.api.conversation import Conversation
from router.api.lazy_json import json_parts
from router.api.served_models import ServedModel, ServedModels
from router.http.memory import PackedList
from router.streams.stats import Usage

Json = dict[str, Any]
# This maps a field that would change the output, and is not supported, to the values with which it has no effect.
UnsupportedFields = Mapping[str, tuple[Any, ...]]

# Parsing holds the GIL, and arrays and objects are what it spends most time on.
MAX_BRACKETS = 1 << 19


class Body(pydantic.BaseModel):
    """A request's body. An unknown field is ignored, unless it is listed as unsupported."""

    model_config = pydantic.ConfigDict(extra="allow")
    content_type: ClassVar[str] = "application/json"
    unsupported: ClassVar[UnsupportedFields] = {}
    # The refusal of an unsupported field ends with this advice, which is found by the first word of the field's name.
    advice: ClassVar[Mapping[str, str]] = {}

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes, content_type: str = "") -> Self:
        value = cls.decode(data, content_type)
        try:
            return cls.model_validate(value)
        except pydantic.ValidationError as error:
            raise explain_validation_error(error, value) from None

    @classmethod
    def decode(cls, data: bytes, content_type: str) -> Any:
        """Reads JSON, whatever content type the client has named."""
        if data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
            raise RequestError(f"The body has more than the limit of {MAX_BRACKETS} brackets.")
        try:
            # Validating the text directly would first build a tree that is four times the size of these objects.
            return pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise RequestError(f"The body must be a JSON object. Invalid JSON: {error}.") from None

    @property
    def client_ids(self) -> list[object]:
        """The fields by which a client tells its users or conversations apart."""
        return [getattr(self, name, None) for name in ("prompt_cache_key", "safety_identifier", "user")]

    def find_conversation(self) -> Conversation:
        return Conversation(digest_of(self.client_ids)) if any(self.client_ids) else Conversation()

    def check_supported(self) -> None:
        for name, harmless_values in self.unsupported.items():
            value = getattr(self, name, None)
            if value is not None and value not in harmless_values:
                advice = self.advice.get(name.partition("_")[0], "")
                raise RequestError(f"{name} is not supported. {advice}".strip(), name, code="unsupported_parameter")


BodyT = TypeVar("BodyT", bound=Body)


class Reply(Protocol):
    """Writes a response in one API's shape, streamed or whole. `index` is a choice's index in the response.

    It is made in a worker and pickled, and then lives as long as its request, so it must not keep the request's body.
    The streaming methods return parts of the event stream, which may be made only as they are read.
    """

    model: str  # This is the name that the response gives, which is the base model's or an adapter's.
    bytes_kept_per_token: int  # The request is charged this much until it ends, even for a token that has been sent.

    def start_stream(self, usage: Usage) -> Iterable[bytes]: ...

    def stream(self, index: int, delta: ChoiceDelta, usage: Usage) -> Iterable[bytes]: ...

    def relay(self, try_write: Callable[[bytes], bool], index: int, delta: ChoiceDelta) -> bool:
        """A faster `stream` for plain text. If it returns False, nothing was sent, and `stream` gets the delta."""

    def end_stream(self, usage: Usage) -> Iterable[bytes]: ...

    def fail_stream(self, error: RequestError, usage: Usage) -> Iterable[bytes]: ...

    def whole(self, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> Json:
        """The value is written by `json_parts`, so its long lists should be iterators."""


class StoredTurn(NamedTuple):
    """One response of a conversation. Each of the last three fields is one line of JSON."""

    id: str
    previous_id: str | None
    input_items: bytes
    output_items: bytes
    response: bytes


class StorableReply(Protocol):
    """A reply that is stored before its end is sent, so that the client's next turn finds it on any router."""

    is_stored: bool  # The response reports this. The router clears it if the store fails.

    def turn(self, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> StoredTurn:
        """`choices` is empty if the deltas have been streamed."""


@dataclass(frozen=True, kw_only=True)
class PreparedRequest:
    model_id: str
    inputs: ProcessedInputs
    reply: Reply
    is_streamed: bool
    beam_search: BeamSearch | None = None
    to_store: StorableReply | None = None


class PoolingReply(Protocol):
    """Writes the response of a pooling route. Like a `Reply`, it is made in a worker and pickled."""

    @property
    def model(self) -> str: ...

    def whole(self, pooling: PoolingProcessor, results: Sequence[Vector], usage: Usage) -> Json: ...


@dataclass(frozen=True, kw_only=True)
class PreparedPooling:
    model_id: str
    requests: list[Request]
    reply: PoolingReply


class TranscriptionReply(Protocol):
    """Writes the response of an audio route. Like a `Reply`, it is made in a worker and pickled."""

    @property
    def model(self) -> str: ...

    @property
    def content_type(self) -> str: ...

    def whole(self, transcript: Transcript) -> Iterator[bytes]: ...

    def stream(self, text: str) -> Iterable[bytes]: ...

    def end_stream(self, transcript: Transcript) -> Iterable[bytes]: ...

    def fail_stream(self, error: RequestError) -> Iterable[bytes]: ...


@dataclass(frozen=True, kw_only=True)
class PreparedTranscription:
    model_id: str
    recording: bytes  # the file, which is decoded only as its windows are needed
    task: SpeechTask
    language: str  # If this is empty, it is detected.
    context_token_ids: list[int]
    has_timestamps: bool
    params: SamplingParams
    is_streamed: bool
    reply: TranscriptionReply


Prepared = PreparedRequest | PreparedPooling | PreparedTranscription


@dataclass(frozen=True)
class ModelNotReady:
    """The request must wait for a decode node of this model, whose limits are needed to prepare it."""

    model_id: str


@dataclass(frozen=True)
class MediaNotFetched:
    """The request must be prepared again once the content of these URLs is among its model's `fetched_media`."""

    urls: list[str]


@dataclass(frozen=True)
class ConversationNotLoaded:
    """The request must be prepared again once its model has the `conversation` that ends with this response."""

    response_id: str


@dataclass(frozen=True)
class VersionNotChosen:
    """The request must be prepared again once one of these versions of its model has been chosen for it."""

    model_ids: list[str]
    conversation: Conversation


NotPrepared = ModelNotReady | MediaNotFetched | ConversationNotLoaded | VersionNotChosen


@dataclass(frozen=True)
class InferenceRoute(Generic[BodyT]):
    """A POST route that runs the model. `prepare` may run in another process, so it must be a module's function."""

    path: str
    body_type: type[BodyT]
    prepare: Callable[[BodyT, ServedModel], Prepared | NotPrepared]
    task: ModelTask = "generate"

    def run(self, data: bytes, content_type: str, models: ServedModels) -> Prepared | NotPrepared:
        body = self.body_type.parse(data, content_type)
        try:
            versions = models.find_versions(body.model)
        except RequestError:
            candidates = models.allowed
            if not candidates or any(model.current_limits for model in candidates):
                raise
            # No node is ready, so the name may belong to an adapter that has yet to be reported.
            return ModelNotReady(candidates[0].id)
        model = next((each for each in versions if each.id == models.chosen_id), versions[0])
        has_choice = len(versions) > 1 or model.has_traffic_shares
        if has_choice and model.id != models.chosen_id and not model.is_named_with_version(body.model or ""):
            return VersionNotChosen([each.id for each in versions], body.find_conversation())
        try:
            return self._run_with_model(body, model)
        except RequestError as error:
            error.model_id = model.id
            raise

    def _run_with_model(self, body: BodyT, model: ServedModel) -> Prepared | NotPrepared:
        model.input_processor.check_task(self.task)
        body.check_supported()
        if model.current_limits is None:
            return ModelNotReady(model.id)
        model.check_queue_room(1)
        try:
            return self.prepare(body, model)
        except UrlsNeeded as needed:
            return MediaNotFetched(needed.urls)


@dataclass(frozen=True)
class ConversionRoute(Generic[BodyT]):
    """A POST route that needs no node. `convert` may run in another process, so it must be a module's function."""

    path: str
    body_type: type[BodyT]
    convert: Callable[[BodyT, ServedModel], Json]

    def run(self, data: bytes, content_type: str, models: ServedModels) -> bytes | MediaNotFetched:
        body = self.body_type.parse(data, content_type)
        model = models.find(body.model)
        body.check_supported()
        try:
            return b"".join(json_parts(self.convert(body, model)))
        except UrlsNeeded as needed:
            return MediaNotFetched(needed.urls)


Route = InferenceRoute[Any] | ConversionRoute[Any]


class GetRoute(NamedTuple):
    """`respond` runs on the event loop. It gets the `ServedModels`, and the path's parameters by keyword."""

    path: str
    respond: Callable[..., Json]


class KeyHeader(NamedTuple):
    """A header in which a client may present its API key, after the authentication scheme if there is one."""

    name: str
    scheme: str = ""

    @property
    def example(self) -> str:
        return f"{self.name}: {self.scheme} KEY" if self.scheme else f"{self.name}: KEY"


@dataclass(frozen=True, kw_only=True)
class Dialect:
    key_headers: Sequence[KeyHeader]
    error_body: Callable[[RequestError], Json]
    post_routes: Sequence[Route]
    get_routes: Sequence[GetRoute] = ()
