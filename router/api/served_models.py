"""The served models as one request finds them, and which of them its `model` field and its API key select."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from common_engine.frontend.input_processor import InputProcessor
from common_engine.protocol.request import Limits
from common_engine.support.errors import RequestError, brief
from router.placement.admission import QUEUE_FULL


@dataclass
class Fetched:
    """What a request refers to, as far as it has been fetched. A worker does no I/O, so it asks the event loop."""

    media: dict[str, bytes] = field(default_factory=dict)  # by URL
    conversation: bytes | None = None
    model_id: str = ""  # the version that has been chosen, if the model has several
    seed: int | None = None  # The request gets this seed if it has none.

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
    default_seed: int | None = None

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

    @property
    def allowed(self) -> list[ServedModel]:
        """The base models that the request's key may use."""
        return [model for model in self.all if self._allows(model, model.name)]

    def find(self, name: str | None) -> ServedModel:
        return self.find_versions(name)[0]

    def find_versions(self, name: str | None) -> list[ServedModel]:
        """Returns the versions of the model that has this name, or else those that have an adapter of this name."""
        allowed = self.allowed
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
        if not name:
            return RequestError(f"Set model to one of these: {known}.", "model")
        subject = f"The model {brief(name, 200)} does not exist"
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
