"""The interface between the router and an API dialect: what a dialect declares, is given, and returns.

A dialect is a folder beside this file, whose `routes.py` defines `DIALECT`. To add a route, write its `Body` and a
function of that body, and list the two in that `Dialect`. The router does the rest: authentication, limits, choosing
the model, placement, streaming, and /openapi.json.
"""

import codecs
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import pydantic
import pydantic_core

from common_engine.frontend.beam_search import BeamSearch
from common_engine.frontend.input_processor import InputProcessor, ProcessedInputs
from common_engine.frontend.model_tasks import ModelTask
from common_engine.frontend.multimodal.transcript import SpeechTask, Transcript
from common_engine.frontend.multimodal.urls import UrlsNeeded
from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.pooling import PoolingProcessor, Vector
from common_engine.frontend.validation import explain_validation_error
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Limits, Request
from common_engine.support.digests import digest_of
from common_engine.support.errors import RequestError, brief
from router.api.conversation import Conversation
from router.api.lazy_json import json_parts
from router.http.memory import PackedList
from router.placement.admission import QUEUE_FULL
from router.streams.stats import Usage

Json = dict[str, Any]
# This maps a field that would change the output, and is not supported, to the values with which it has no effect.
UnsupportedFields = Mapping[str, tuple[Any, ...]]

# Parsing holds the GIL, and arrays and objects are what it spends most time on.
MAX_BRACKETS = 1 << 19


@dataclass
class Fetched:
    """What a request refers to, as far as it has been fetched. A worker does no I/O, so it asks the event loop."""

    media: dict[str, bytes] = field(default_factory=dict)  # by URL
    conversation: bytes | None = None
    model_id: str = ""  # the version that has been chosen, if the model has several

    @property
    def num_bytes(self) -> int:
        return sum(map(len, self.media.values())) + len(self.conversation or b"")


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """A version of a model as one tenant's request finds it. It is a snapshot, which can be sent to a worker."""

    id: str
    names: Sequence[str]  # Replies give the first of these.
    version: str = ""
    root: str  # This is the model's folder, or its name on the hub.
    system_fingerprint: str | None = None
    has_traffic_shares: bool = False
    input_processor: InputProcessor
    adapters: Mapping[str, str]  # This maps each adapter's name to its digest.
    current_limits: Limits | None  # It is None while no decode node is ready.
    tenant: str
    queue_room: int  # A request for more sequences than this would be refused anyway.
    fetched_media: Mapping[str, bytes] = field(default_factory=dict)  # the content of the request's URLs so far
    # Once they are loaded, these are the items up to `previous_response_id`, as lines that each hold a JSON array.
    conversation: bytes | None = None
    stores_responses: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def all_names(self) -> list[str]:
        return list(dict.fromkeys([*self.names, *sorted(self.adapters)]))

    @property
    def limits(self) -> Limits:
        """A generating route may use this, since it is called only for a model that is ready."""
        assert self.current_limits
        return self.current_limits

    @property
    def max_model_len(self) -> int | None:
        return self.current_limits.context if self.current_limits else None

    def adapter_digest(self, requested_name: str | None) -> str:
        """Returns an empty string for the base model."""
        if not requested_name or requested_name in self.names or self.is_named_with_version(requested_name):
            return ""
        return self.adapters[requested_name]

    def is_named_with_version(self, requested_name: str) -> bool:
        name, _, version = requested_name.rpartition("@")
        return bool(version) and version == self.version and name in self.names

    def name_in_reply(self, requested_name: str | None) -> str:
        return requested_name if requested_name and self.adapter_digest(requested_name) else self.name

    def check_queue_room(self, num_sequences: int) -> None:
        if num_sequences > self.queue_room:
            raise queue_full()


def queue_full() -> RequestError:
    return RequestError(QUEUE_FULL, status=429, code="queue_full")


@dataclass(frozen=True)
class ServedModels:
    all: Sequence[ServedModel]  # Among the versions of a name, the one with the largest share comes first.
    allowed_names: Collection[str] | None = None  # If the request's key has a list of models, this is it.
    missing_names: Collection[str] = ()  # The operator has named these, but no node has announced them.
    is_complete: bool = True
    chosen_id: str = ""

    def find(self, name: str | None) -> ServedModel:
        return self.find_versions(name)[0]

    def find_versions(self, name: str | None) -> list[ServedModel]:
        """Returns the versions of the model that has this name, or else those that have an adapter of this name."""
        allowed = [model for model in self.all if self._allows(model, model.name)]
        if name:
            found = (
                [model for model in allowed if name in model.names]
                or [model for model in allowed if model.is_named_with_version(name)]
                or [model for model in self.all if name in model.adapters and self._allows(model, name)]
            )
        else:
            found = allowed if len({model.name for model in allowed}) == 1 else []
        if not found:
            raise self._not_found(name)
        # Two models may share an alias or an adapter's name, and the first of them then has it.
        return [model for model in found if model.name == found[0].name]

    def listed(self) -> list[tuple[ServedModel, str]]:
        """Returns each name that the key may use, with its model."""
        names = dict.fromkeys(name for model in self.all for name in model.all_names if self._allows(model, name))
        return [(self.find(name), name) for name in names]

    def _not_found(self, name: str | None) -> RequestError:
        is_allowed = self.allowed_names is None or name in self.allowed_names
        if not self.all or not self.is_complete or (name in self.missing_names and is_allowed):
            message = "No node has announced this model yet. Try again shortly; /cluster lists the nodes."
            return RequestError(message, status=503, code="no_decode_node")
        # A model that the key may not use is treated as absent, so that a key learns nothing of other teams' models.
        known = ", ".join(repr(known_name) for _, known_name in self.listed()[:10]) or "none"
        subject = f"The model {brief(name, 200)} does not exist" if name else "The request names no model"
        if self.allowed_names is None:
            message = f"{subject}. This server has {known}."
        else:
            message = f"{subject} for this API key, which may use {known}."
        return RequestError(message, "model", status=404, code="model_not_found")

    def _allows(self, model: ServedModel, name: str) -> bool:
        """A base model is allowed under all its names, but each adapter must be listed itself."""
        if self.allowed_names is None:
            return True
        aliases = model.names if name in model.names else [name]
        return any(alias in self.allowed_names for alias in aliases)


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
            if not models.all or any(model.current_limits for model in models.all):
                raise
            # No node is ready, so the name may belong to an adapter that has yet to be reported.
            return ModelNotReady(models.all[0].id)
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
