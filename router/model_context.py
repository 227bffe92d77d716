"""What the router keeps for each model that it serves. A request gets its context once its `model` has been parsed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from common_engine.frontend.grammar.checker import GrammarChecker
from common_engine.frontend.input_processor import InputProcessor
from router.api.interface import Fetched, ServedModel, ServedModels, queue_full
from router.cluster.cluster import Cluster
from router.keys.api_keys import ApiKey
from router.streams.dispatcher import Dispatcher


@dataclass(frozen=True, kw_only=True)
class ServedModelContext:
    names: Sequence[str]  # Replies give the first of these.
    root: str  # This is the model's folder, or its name on the hub.
    input_processor: InputProcessor
    grammar_checker: GrammarChecker
    cluster: Cluster  # These are the nodes that run the model.
    dispatcher: Dispatcher
    stores_responses: bool

    def snapshot(self, tenant: str, fetched: Fetched) -> ServedModel:
        return ServedModel(
            names=self.names,
            root=self.root,
            input_processor=self.input_processor,
            adapters=dict(self.cluster.adapters),
            current_limits=self.cluster.limits() if self.cluster.healthy else None,
            tenant=tenant,
            queue_room=self.dispatcher.queue_room(tenant),
            fetched_media=fetched.media,
            conversation=fetched.conversation,
            stores_responses=self.stores_responses,
        )


class ModelRegistry:
    """The first model is the default, which serves the requests that name none."""

    def __init__(self, contexts: Sequence[ServedModelContext]) -> None:
        self.default = contexts[0]
        self._contexts = {context.names[0]: context for context in contexts}

    def __getitem__(self, name: str) -> ServedModelContext:
        """Looks a model up by its `ServedModel.name`."""
        return self._contexts[name]

    def __iter__(self) -> Iterator[ServedModelContext]:
        return iter(self._contexts.values())

    def snapshot(self, key: ApiKey, fetched: Fetched | None = None) -> ServedModels:
        """Describes the models as they are now, in a form that can be sent to a worker."""
        return ServedModels([context.snapshot(key.tenant, fetched or Fetched()) for context in self], key.models)

    @property
    def takes_media(self) -> bool:
        return any(context.input_processor.takes_media for context in self)

    def check_queue_room(self, tenant: str) -> None:
        """Refuses a request that no model has room for, so that its body need not be read to learn its model."""
        if all(context.dispatcher.queue_room(tenant) <= 0 for context in self):
            raise queue_full()
