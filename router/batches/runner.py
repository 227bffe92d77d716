"""Finds the batches that no router is running, and runs them. A lease in the directory decides which router does."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from starlette.types import ASGIApp

from common_engine.support.errors import RequestError
from router.batches.job import BatchJob
from router.batches.rows import Row, RowResponse
from router.http.access import BatchRowContext
from router.http.errors import as_request_error
from router.http.internal_request import post_internally
from router.services import Services
from router.state.batches import QueuedBatch
from router.state.state import State

log = logging.getLogger("baton.router")

_POLL_SECONDS = 1.0
_LEASE_SECONDS = 5.0
_MAX_JOBS = 32
# A key's batches run this many at a time, so that it cannot take all the jobs.
_MAX_JOBS_PER_KEY = 4
_FAILURE_BACKOFF_SECONDS = 30.0


class BatchRunner:
    def __init__(self, services: Services, state: State, app: ASGIApp) -> None:
        self._services = services
        self._state = state
        self._app = app
        self._lease_holder = secrets.token_hex(8)
        self._jobs: dict[QueuedBatch, asyncio.Task[None]] = {}

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as tasks:
            # A slow state store must not delay the renewals.
            tasks.create_task(self._renew_leases())
            while True:
                with contextlib.suppress(OSError):
                    for batch in await self._state.queued_batches():
                        if await self._may_start(batch) and await self._lease(batch):
                            self._jobs[batch] = tasks.create_task(self._run_job(batch))
                await asyncio.sleep(_POLL_SECONDS)

    async def _may_start(self, batch: QueuedBatch) -> bool:
        if batch in self._jobs:
            return False
        num_of_key = sum(other.tenant == batch.tenant for other in self._jobs)
        if num_of_key < _MAX_JOBS_PER_KEY and len(self._jobs) < _MAX_JOBS:
            return True
        # A batch that is cancelled while it waits for its turn has only to be ended.
        state = self._state.of(batch.tenant)
        with contextlib.suppress(RequestError):
            description = await state.call(state.batches.describe, batch.id)
            return bool(description["status"] == "cancelling")
        return False

    async def _renew_leases(self) -> NoReturn:
        """While the directory is down, the jobs go on. If a second router then runs one too, one result is kept."""
        while True:
            self._jobs = {batch: job for batch, job in self._jobs.items() if not job.done()}
            for batch, job in list(self._jobs.items()):
                with contextlib.suppress(OSError):
                    if not await self._lease(batch):
                        job.cancel()
            await asyncio.sleep(_POLL_SECONDS)

    async def _lease(self, batch: QueuedBatch) -> bool:
        lease = partial(self._services.directory.lease, batch.id, self._lease_holder, _LEASE_SECONDS)
        return await self._services.directory_breaker.call(batch.tenant, lease) == self._lease_holder

    async def _run_job(self, batch: QueuedBatch) -> None:
        log.debug("This router runs a batch.", extra={"fields": {"batch": batch.id}})
        try:
            await BatchJob(self._state.of(batch.tenant), batch.id, partial(self._send_row, batch)).run()
        except Exception as error:
            failure = as_request_error(error)
            if failure.status != 503:
                log.error(f"{batch.id} cannot go on for now. {failure}")
                await asyncio.sleep(_FAILURE_BACKOFF_SECONDS)

    async def _send_row(self, batch: QueuedBatch, row: Row, on_placed: Callable[[], None]) -> RowResponse:
        # A key that was removed may come back, or may not have reached this router yet. Its batch waits, and expires.
        while (key := self._services.keys.of_tenant(batch.tenant)) is None:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        return await post_internally(self._app, row.url, row.body, BatchRowContext(batch.id, key, on_placed))
