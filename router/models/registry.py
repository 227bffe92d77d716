"""The models that the router serves now, and the operator's settings for each."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Protocol

from router.api.served_models import Fetched, ServedModels, queue_full
from router.cluster.cluster import unavailable
from router.config import RouterSettings
from router.keys.api_keys import ApiKey
from router.models.context import ServedModelContext
from router.models.models_file import ModelEntry, read_models_file
from router.watched_file import WatchedFile

log = logging.getLogger("baton.router")


class ModelSource(Protocol):
    """Fills a `ModelRegistry`, and runs its contexts."""

    async def run(self) -> None: ...

    def check_healthy(self) -> None:
        """Raises a 503 error unless a request could be served at once."""

    def check_ready(self) -> None:
        """Raises a 503 error if a load balancer should send no requests."""


class ModelRegistry:
    def __init__(self, settings: RouterSettings) -> None:
        self.is_complete = not settings.discover_models  # Until then, a name that is unknown may still turn up.
        self._discovers_models = settings.discover_models
        self._contexts: dict[str, ServedModelContext] = {}  # by id, in the order in which they were added
        self._file = None
        if settings.models_file:
            self._file = WatchedFile(settings.models_file, partial(read_models_file, defaults=settings))
        self._entries = self._file.content if self._file else {}
        self._traffic: dict[str, dict[str, float]] = {}  # These are the shares that are in force, by name.

    def __iter__(self) -> Iterator[ServedModelContext]:
        """Each name's versions come together, and the one with the largest share comes first."""
        return iter(sorted(self._contexts.values(), key=lambda each: (each.name, -each.traffic.get(each.version, 0))))

    def __getitem__(self, model_id: str) -> ServedModelContext:
        """Raises a 503 error if the model has gone since a snapshot showed it."""
        if model_id not in self._contexts:
            raise unavailable()
        return self._contexts[model_id]

    def __contains__(self, model_id: str) -> bool:
        return model_id in self._contexts

    def add(self, context: ServedModelContext) -> None:
        self._contexts[context.id] = context
        self._configure_versions(context.name)
        others = [other.title for other in self.versions_of(context.name) if other is not context]
        if others and not context.traffic:
            log.warning(f"{context.title} gets no traffic beside {others[0]} until --models-file gives it a share.")

    def replace(self, old: ServedModelContext, new: ServedModelContext) -> None:
        contexts = [new if context is old else context for context in self._contexts.values()]
        self._contexts = {context.id: context for context in contexts}
        self._configure_versions(new.name)

    def remove(self, context: ServedModelContext) -> None:
        del self._contexts[context.id]
        self._configure_versions(context.name)

    def entry(self, name: str) -> ModelEntry:
        return self._entries.get(name, ModelEntry())

    def versions_of(self, name: str) -> Sequence[ServedModelContext]:
        return [context for context in self._contexts.values() if context.name == name]

    def shares(self, name: str) -> dict[str, float]:
        """Returns each version's share of new conversations. Until the operator sets them, the first has all."""
        return self._traffic[name] or {self.versions_of(name)[0].version: 1}

    async def watch(self) -> None:
        if self._file:
            await self._file.watch(self._apply)

    async def wait_until_ready(self, model_id: str) -> None:
        """Returns early if other weights take the model's place."""
        context = self[model_id]
        with context.in_use():
            while model_id in self and not context.cluster.healthy:
                if not context.is_expected:
                    raise unavailable()
                await context.cluster.next_change()

    def snapshot(self, key: ApiKey, fetched: Fetched | None = None) -> ServedModels:
        """Describes the models as they are now, in a form that can be sent to a worker."""
        fetched = fetched or Fetched()
        return ServedModels(
            [context.snapshot(key.tenant, fetched) for context in self],
            allowed_names=key.models,
            missing_names=self.missing_names,
            is_complete=self.is_complete,
            chosen_id=fetched.model_id,
        )

    @property
    def missing_names(self) -> list[str]:
        """The models that `--models-file` names, and that no node has announced."""
        served = {context.name for context in self._contexts.values()}
        return [name for name in self._entries if name not in served and self._discovers_models]

    @property
    def takes_media(self) -> bool:
        return any(context.input_processor.takes_media for context in self._contexts.values())

    def check_queue_room(self, tenant: str) -> None:
        """Refuses a request that no model has room for, so that its body need not be read to learn its model."""
        if self._contexts and all(each.dispatcher.queue_room(tenant) <= 0 for each in self._contexts.values()):
            raise queue_full()

    def _apply(self, entries: dict[str, ModelEntry]) -> None:
        self._entries = entries
        for name in {context.name for context in self._contexts.values()}:
            self._configure_versions(name)

    def _configure_versions(self, name: str) -> None:
        """A misspelt name or version must not hand a canary all the traffic, so the previous shares then stay."""
        contexts = self.versions_of(name)
        versions = {context.version for context in contexts}
        entry = self.entry(name)
        previous = self._traffic.pop(name, {})
        mismatch = _traffic_mismatch(entry.traffic, versions)
        if mismatch and any(previous.get(version) for version in versions) and previous != entry.traffic:
            log.warning(f"For {name}, --models-file {mismatch}. The earlier shares stay in force while that is so.")
            entry = dataclasses.replace(entry, traffic=previous)
        for context in contexts:
            self._traffic[name] = entry.traffic
            context.configure(entry)


def _traffic_mismatch(traffic: Mapping[str, float], versions: Set[str]) -> str | None:
    if not traffic and len(versions) > 1:
        return "has no traffic, although several versions run"
    absent = sorted(traffic.keys() - versions)
    unlisted = sorted(versions - traffic.keys())
    if absent and unlisted:
        return f"lists the version {absent[0]}, which no node runs, and not {unlisted[0]}, which runs"
    return None
