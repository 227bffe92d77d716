"""Runs a node's media encoder on a thread beside the engine, one item at a time."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from common_engine.media_encoder.interface import MediaEncoder
from common_engine.protocol.media import Embeddings, MediaItem
from common_engine.support.errors import RequestError, StartupError, first_line

log = logging.getLogger("baton.media")

# An item gets as long as an engine's step does.
_STUCK_SECONDS = 600.0
# Each new measurement of the encoder's speed has this weight in the estimate.
_SPEED_UPDATE = 0.3


@dataclass
class _Job:
    item: MediaItem
    cache_salt: str
    result: asyncio.Future[Embeddings | RequestError]
    num_waiters: int = 0
    started_at: float | None = None


class EncoderRunner:
    """An item is encoded once, however many requests wait for it. Cache salts, and so tenants, take turns."""

    def __init__(
        self,
        encoder: MediaEncoder,
        seconds_per_token: float,
        on_encoded: Callable[[bytes, Embeddings], Awaitable[None]],
    ) -> None:
        """`seconds_per_token` is a first guess. `on_encoded` gets an item's key and embeddings before any waiter."""
        self.encoder = encoder
        self.seconds_per_token = seconds_per_token
        self.num_encoded = 0
        self._on_encoded = on_encoded
        self._jobs: dict[bytes, _Job] = {}  # by key, in the order in which they run
        self._thread = ThreadPoolExecutor(1, "encoder")
        self._working: asyncio.Task[None] | None = None

    def __contains__(self, key: bytes) -> bool:
        return key in self._jobs

    @property
    def num_items(self) -> int:
        return len(self._jobs)

    @property
    def num_tokens(self) -> int:
        return sum(job.item.num_embeddings for job in self._jobs.values())

    async def load(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self.encoder.load))

    def check_health(self) -> None:
        first = next(iter(self._jobs.values()), None)
        if first and first.started_at and time.monotonic() - first.started_at > _STUCK_SECONDS:
            raise StartupError(f"The encoder has been stuck for {_STUCK_SECONDS:.0f} s. Restart this node.")

    async def encode(self, key: bytes, item: MediaItem, cache_salt: str) -> Embeddings:
        if key not in self._jobs:
            self._jobs[key] = _Job(item, cache_salt, asyncio.get_running_loop().create_future())
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        job = self._jobs[key]
        job.num_waiters += 1
        try:
            result = await asyncio.shield(job.result)
        finally:
            job.num_waiters -= 1
            # An item that has started is finished and cached, since its client may well try again.
            if not job.num_waiters and job.started_at is None:
                del self._jobs[key]
        if isinstance(result, RequestError):
            raise result
        return result

    async def _work(self) -> None:
        while self._jobs:
            key, job = next(iter(self._jobs.items()))
            job.started_at = time.monotonic()
            job.result.set_result(await self._run(key, job.item))
            del self._jobs[key]
            # The sort is stable, so it only moves the items of this salt behind those of the others.
            self._jobs = dict(sorted(self._jobs.items(), key=lambda entry: entry[1].cache_salt == job.cache_salt))

    async def _run(self, key: bytes, item: MediaItem) -> Embeddings | RequestError:
        try:
            await self.load()
            start = time.monotonic()
            embeddings = await asyncio.wrap_future(self._thread.submit(self.encoder.encode, item))
            weight = _SPEED_UPDATE if self.num_encoded else 1
            measured = (time.monotonic() - start) / item.num_embeddings
            self.seconds_per_token += weight * (measured - self.seconds_per_token)
            self.num_encoded += 1
            await self._on_encoded(key, embeddings)
        except RequestError as error:
            return error
        except Exception as error:
            log.exception("The encoder failed.")
            return RequestError(f"The encoder failed on this request: {first_line(error)}", status=500)
        return embeddings
