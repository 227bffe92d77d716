"""A node's use of its store. The I/O runs on threads of its own, and a broken store is left alone for a while."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from common_engine.kv_cache.memory import BlockMemory, WritableBlocks, batch_size
from kv_store.connectors.interface import TransferError
from kv_store.stores.block_format import BadBlock, decode_block, encode_block
from kv_store.stores.interface import Store

log = logging.getLogger("baton.store")
T = TypeVar("T")

# Past this, blocks go unsaved rather than pile up behind a slow store.
_MOST_QUEUED_BYTES = 128 << 20
_DEADLINE_SECONDS = 5.0
_REST_SECONDS = 2.0


class _Lane:
    """Threads for reads or for writes. They fail apart, as a full disk can still be read."""

    def __init__(self, name: str, threads: int) -> None:
        self.threads: Executor = ThreadPoolExecutor(threads, f"store-{name}")
        self._name = name
        self._failed_at: float | None = None

    @property
    def resting(self) -> bool:
        return self._failed_at is not None and time.monotonic() - self._failed_at < _REST_SECONDS

    def attempt(self, work: Callable[[], T]) -> T:
        if self.resting:
            raise TransferError(f"the store cannot {self._name}")
        try:
            result = work()
        except OSError as error:
            raise self._fail(str(error)) from None
        if self._failed_at is not None:
            self._failed_at = None
            log.info(f"The store can {self._name} again.")
        return result

    async def run(self, work: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(_DEADLINE_SECONDS):
                return await asyncio.get_running_loop().run_in_executor(self.threads, self.attempt, work)
        except TimeoutError:
            raise self._fail(f"no answer in {_DEADLINE_SECONDS:.0f} s") from None

    def _fail(self, reason: str) -> TransferError:
        if self._failed_at is None:
            log.warning(f"The store cannot {self._name} ({reason}). Serving goes on without it.")
        self._failed_at = time.monotonic()
        return TransferError(f"the store cannot {self._name}: {reason}")


class StoreClient:
    """Threads work on copies, never on the pool, so a cancelled call leaves nothing that could touch a reused block."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._reads = _Lane("read", 4)
        self._writes = _Lane("write", 1)  # one, so that `ensure` comes after the saves before it
        self._queued_bytes = 0
        self._lock = threading.Lock()

    @property
    def readable(self) -> bool:
        return not self._reads.resting

    @property
    def takes_more(self) -> bool:
        return not self._writes.resting and self._queued_bytes <= _MOST_QUEUED_BYTES

    def save(self, key: bytes, block: memoryview, *, replace: bool) -> None:
        """Returns at once, on any thread."""
        if self.takes_more:
            self._in_background(partial(self._write, key, bytes(block), replace), len(block))

    def refresh(self, keys: Sequence[bytes]) -> None:
        if keys and self.takes_more:
            self._in_background(partial(self._store.touch, keys), sum(map(len, keys)))

    async def ensure(self, keys: Sequence[bytes], blocks: Sequence[int], memory: BlockMemory) -> None:
        """Returns once these blocks, which the caller keeps pinned, are in the store."""
        present = await self._writes.run(partial(self._store.touch, keys))
        for key, block, is_present in zip(keys, blocks, present, strict=True):
            if not is_present:
                await self._writes.run(partial(self._write, key, bytes(memory.read([block])[0]), True))

    async def read(self, keys: Sequence[bytes], blocks: Sequence[int], memory: WritableBlocks) -> AsyncIterator[int]:
        """Fills the leading blocks that the store has, and yields how many each batch adds."""
        size = batch_size(memory.block_bytes)
        for start in range(0, len(keys), size):
            batch = keys[start : start + size]
            payloads, fault = await self._reads.run(partial(self._read, batch, memory.block_bytes))
            if payloads:
                memory.write(blocks[start : start + len(payloads)], payloads)
            yield len(payloads)
            if fault:
                raise TransferError(fault)
            if len(payloads) < len(batch):
                return

    async def close(self) -> None:
        with contextlib.suppress(TransferError):
            await self._writes.run(lambda: None)  # what is queued should outlive the node

    def _in_background(self, work: Callable[[], object], size: int) -> None:
        def run() -> None:
            with contextlib.suppress(TransferError):
                self._writes.attempt(work)
            with self._lock:
                self._queued_bytes -= size

        with self._lock:
            self._queued_bytes += size
        self._writes.threads.submit(run)

    def _write(self, key: bytes, payload: bytes, replace: bool) -> None:
        if replace or not self._store.touch([key])[0]:
            self._store.put(key, encode_block(key, payload))

    def _read(self, keys: Sequence[bytes], size: int) -> tuple[list[memoryview], str]:
        payloads = []
        for key, data in zip(keys, self._store.get(keys), strict=False):
            try:
                payloads.append(decode_block(key, data, size))
            except BadBlock as error:
                self._in_background(partial(self._store.delete, key), 0)
                return payloads, f"the stored block {key.hex()[:16]} is bad, as {error}"
        return payloads, ""
