"""Chooses the version of a model that serves a request.

A new conversation is assigned by a hash of its key, so routers agree without asking each other. For session affinity,
the choice is also recorded in the directory, so that the conversation stays where it is when the shares change.
"""

import collections
import contextlib
import math
import secrets
import time
from collections.abc import Collection, Mapping
from functools import partial

from common_engine.protocol.membership import Directory
from common_engine.support.digests import digest_of
from common_engine.support.errors import RequestError
from router.api.conversation import Conversation, version_tag
from router.api.interface import VersionNotChosen
from router.circuit_breaker import CircuitBreaker
from router.models.context import ServedModelContext
from router.models.registry import ModelRegistry

# A conversation that has been silent for this long is assigned anew.
PIN_SECONDS = 1800.0
# A router pins this many new conversations of one API key in that time, which takes a few megabytes of the directory.
MAX_NEW_PINS = 20_000


class VersionChooser:
    def __init__(self, models: ModelRegistry, directory: Directory, directory_breaker: CircuitBreaker) -> None:
        self._models = models
        self._directory = directory
        self._directory_breaker = directory_breaker
        self._pin_times = collections.defaultdict[str, collections.deque[float]](collections.deque)  # by tenant

    async def choose(self, request: VersionNotChosen, tenant: str) -> ServedModelContext:
        contexts = [self._models[model_id] for model_id in request.model_ids]
        name = contexts[0].name
        conversation = request.conversation
        shares = self._models.shares(name)
        is_adapter_of_some_versions = len(contexts) < len(self._models.versions_of(name))
        if is_adapter_of_some_versions and not any(shares.get(each.version) for each in contexts):
            shares = {each.version: 1 for each in contexts}
        # A version with a share of 0 keeps its conversations. One that has no share at all loses them.
        usable = {each.version: each for each in contexts if each.version in shares and each.is_expected}
        for version, context in usable.items():
            if conversation.version_tag == version_tag(version):
                return context
        open_to_new = {version: shares[version] for version in usable if shares[version]}
        if not open_to_new:
            message = f"No version of {name} that has a share of its traffic is ready. Try again shortly."
            raise RequestError(message, status=503, code="no_decode_node")
        ready = {version: share for version, share in open_to_new.items() if usable[version].cluster.healthy}
        key = digest_of([tenant, name, conversation.key or secrets.token_hex(16)])
        version = _pick_by_hash(key, ready or open_to_new)
        if earlier := _earlier_version(conversation, usable.values()):
            version = earlier.version
        if conversation.key:
            with contextlib.suppress(OSError):  # While the directory is down, the hash alone decides.
                version = await self._directory_breaker.call(tenant, partial(self._pin, tenant, key, version, usable))
        return usable[version]

    def _pin(self, tenant: str, key: str, proposed: str, usable: Collection[str]) -> str:
        """Returns the conversation's version, which is the proposed one unless it has another that is usable."""
        entry = f"conversation-{key[:32]}"
        pinned = self._directory.get(entry)
        if pinned is None:
            now = time.monotonic()
            pin_times = self._pin_times[tenant]
            if len(pin_times) >= MAX_NEW_PINS:
                if now - pin_times[0] < PIN_SECONDS:
                    return proposed
                pin_times.popleft()
            pin_times.append(now)
        version = pinned if pinned is not None and pinned in usable else proposed
        self._directory.put(entry, version, PIN_SECONDS)
        return version


def _earlier_version(conversation: Conversation, contexts: Collection[ServedModelContext]) -> ServedModelContext | None:
    """While a model has one version, nothing is pinned. So a conversation that is under way may have begun on that."""
    last_alone = max(contexts, key=lambda context: context.served_alone_at)
    is_recent = time.monotonic() - last_alone.served_alone_at < PIN_SECONDS
    return last_alone if conversation.has_earlier_turns and is_recent else None


def _pick_by_hash(key: str, shares: Mapping[str, float]) -> str:
    """This is weighted rendezvous hashing. When one share changes, keys move only to or from that version."""

    def score(version: str) -> float:
        uniform = (int(digest_of([key, version])[:12], 16) + 0.5) / 16**12
        return shares[version] / -math.log(uniform)

    return max(shares, key=score)
