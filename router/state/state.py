"""What a router keeps between requests, by API key: responses, files and batches."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import NoReturn, TypeVar

from common_engine.support.daemon_thread import in_daemon_thread
from common_engine.support.errors import RequestError
from router.circuit_breaker import CircuitBreaker
from router.clock import RunningClock
from router.config import RouterSettings
from router.state.batches import QueuedBatch, StoredBatches, queued_batches
from router.state.files import StoredFiles
from router.state.records import Records
from router.state.responses import StoredResponses
from router.state.stores import StateStore

T = TypeVar("T")

_TIMEOUT_SECONDS = 10.0
_CLEAN_UP_SECONDS = 3600.0


def no_state_store() -> RequestError:
    message = "This server stores no responses, files or batches. Its operator can give it a --state-store."
    return RequestError(message, code="no_state_store")


class KeyState:
    """One key's state. A request is given only its own key's, and so can reach no other."""

    def __init__(self, store: StateStore, breaker: CircuitBreaker, settings: RouterSettings, tenant: str) -> None:
        owner = tenant or "anonymous"
        # The two have separate limits, so that conversations never push a file out, nor files a conversation.
        response_records = Records(store, f"{owner}-responses", settings.state_bytes)
        file_records = Records(store, f"{owner}-files", settings.state_bytes)
        self.responses = StoredResponses(response_records)
        self.files = StoredFiles(file_records, settings.state_seconds)
        self.batches = StoredBatches(store, file_records, tenant, settings.state_seconds)
        self._breaker = breaker
        self._tenant = tenant

    async def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Runs one of the blocking methods of `responses`, `files` or `batches`."""
        try:
            return await self._breaker.call(self._tenant, lambda: function(*arguments))
        except OSError:
            message = "The state store is unavailable. Try again shortly."
            raise RequestError(message, status=503, code="state_store_unavailable") from None


class State:
    def __init__(self, store: StateStore, settings: RouterSettings, clock: RunningClock) -> None:
        self._store = store
        self._settings = settings
        self._breaker = CircuitBreaker(
            clock,
            timeout_seconds=_TIMEOUT_SECONDS,
            subject="The state store",
            consequence="New responses are not stored, and batches wait.",
        )
        self._by_tenant: dict[str, KeyState] = {}

    def of(self, tenant: str) -> KeyState:
        if tenant not in self._by_tenant:
            self._by_tenant[tenant] = KeyState(self._store, self._breaker, self._settings, tenant)
        return self._by_tenant[tenant]

    async def queued_batches(self) -> list[QueuedBatch]:
        """Raises OSError during an outage."""
        return await self._breaker.call("", lambda: queued_batches(self._store))

    async def remove_expired(self) -> NoReturn:
        while True:
            with contextlib.suppress(OSError):
                await in_daemon_thread(self._store.remove_expired)
            await asyncio.sleep(min(_CLEAN_UP_SECONDS, self._settings.state_seconds))

    def close(self) -> None:
        self._breaker.close()
