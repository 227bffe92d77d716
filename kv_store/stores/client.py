"""How a node uses its store. The I/O runs on threads, and a store that fails is left alone for a while."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from common_engine.kv_cache.memory import BlockMemory, WritableBlocks, batch_size, in_batches
from kv_store.stores.block_format import BadBlock, decode_block, encode_block
from kv_store.stores.interface import Store
from kv_store.threads import run_to_completion

log = logging.getLogger("baton.store")
T = TypeVar("T")

# Beyond this backlog, blocks go unsaved rather than pile up in memory behind a slow store.
_MAX_QUEUED_BYTES = 128 << 20
_TIMEOUT_SECONDS = 5.0
_BACKOFF_SECONDS = 2.0


class StoreError(Exception):
    """The store failed, timed out or held a bad block. It is only a cache, so the caller goes on without it."""


class StoreClient:
    """A call that is cancelled cannot later touch a reused block.

    The I/O threads, which a store can hold up for any time, work only on copies of blocks. Another thread copies to and
    from the KV cache, and a cancelled call waits for that one.
    """

    def __init__(self, store: Store) -> None:
        self._max_queued_bytes = _MAX_QUEUED_BYTES
        self._store = store
        # Reads and writes fail separately, because a full disk can still be read.
        self._reads = _IOThreads("read", num_threads=4)
        # A single thread keeps writes in order, so that `ensure` runs after the saves that came before it.
        self._writes = _IOThreads("write", num_threads=1)
        self._copy_thread = ThreadPoolExecutor(1, thread_name_prefix="store-copy")
        self._queued_bytes = 0
        self._lock = threading.Lock()

    @property
    def readable(self) -> bool:
        return not self._reads.is_backing_off

    @property
    def can_save(self) -> bool:
        """Whether `save` would queue a block now, rather than drop it."""
        return not self._writes.is_backing_off and self._queued_bytes <= self._max_queued_bytes

    def allow_bursts_of(self, num_bytes: int) -> None:
        """Lets the queue of writes hold at least this much, which one step may save at once."""
        self._max_queued_bytes = max(_MAX_QUEUED_BYTES, num_bytes)

    def save(self, key: bytes, block: memoryview, *, replace: bool) -> None:
        """Copies the block and queues it for writing. Any thread may call it."""
        if self.can_save:
            self._queue_write(partial(self._write_block, key, bytes(block), replace=replace), num_bytes=len(block))

    def refresh(self, keys: Sequence[bytes]) -> None:
        """Marks the blocks as recently used, in the background. The first of them will be evicted last."""
        if keys and self.can_save:
            self._queue_write(partial(self._store.touch, keys), num_bytes=sum(map(len, keys)))

    async def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """Returns which of these blocks the store has, and marks them as used."""
        return await self._reads.run(partial(self._store.touch, keys))

    async def ensure(self, keys: Sequence[bytes], block_ids: Sequence[int], memory: BlockMemory) -> None:
        """Returns once these blocks are in the store. The caller keeps them pinned until then."""
        present = await self._writes.run(partial(self._store.touch, keys))
        missing = [index for index, is_present in enumerate(present) if not is_present]
        for batch in in_batches(missing, memory.block_bytes):
            copy = partial(_copy_blocks, memory, [block_ids[index] for index in batch])
            payloads = await run_to_completion(self._copy_thread, copy)
            for index, payload in zip(batch, payloads, strict=True):
                await self._writes.run(partial(self._write_block, keys[index], payload, replace=True))

    async def read(self, keys: Sequence[bytes], block_ids: Sequence[int], memory: WritableBlocks) -> AsyncIterator[int]:
        """Loads blocks up to the first that the store lacks. After each batch, it yields how many that added."""
        size = batch_size(memory.block_bytes)
        for start in range(0, len(keys), size):
            batch = keys[start : start + size]
            payloads, error = await self._reads.run(partial(self._read_blocks, batch, memory.block_bytes))
            if payloads:
                write = partial(memory.write, block_ids[start : start + len(payloads)], payloads)
                await run_to_completion(self._copy_thread, write)
            yield len(payloads)
            if error:
                raise error
            if len(payloads) < len(batch):
                return

    async def close(self) -> None:
        """Waits for the queued writes, since those blocks should outlive the node."""
        with contextlib.suppress(StoreError):
            await self._writes.run(lambda: None)

    def _queue_write(self, operation: Callable[[], object], num_bytes: int) -> None:
        def run() -> None:
            with contextlib.suppress(StoreError):
                self._writes.run_on_this_thread(operation)
            with self._lock:
                self._queued_bytes -= num_bytes

        with self._lock:
            self._queued_bytes += num_bytes
        self._writes.executor.submit(run)

    def _write_block(self, key: bytes, payload: bytes, *, replace: bool) -> None:
        if not replace:
            [is_present] = self._store.touch([key])
            if is_present:
                return
        self._store.put(key, encode_block(key, payload))

    def _read_blocks(self, keys: Sequence[bytes], block_bytes: int) -> tuple[list[memoryview], StoreError | None]:
        """A bad block is deleted. Its error is returned rather than raised, as the blocks before it are still good."""
        payloads: list[memoryview] = []
        for key, data in zip(keys, self._store.get(keys), strict=False):
            try:
                payloads.append(decode_block(key, data, block_bytes))
            except BadBlock as error:
                self._queue_write(partial(self._store.delete, key), num_bytes=0)
                return payloads, StoreError(f"the stored block {key.hex()[:16]} is bad, as {error}")
        return payloads, None


def _copy_blocks(memory: BlockMemory, block_ids: Sequence[int]) -> list[bytes]:
    return [bytes(view) for view in memory.read(block_ids)]


class _IOThreads:
    """The threads for reads or for writes. After a failure, they refuse all operations for `_BACKOFF_SECONDS`."""

    def __init__(self, verb: str, num_threads: int) -> None:
        self.executor = ThreadPoolExecutor(num_threads, thread_name_prefix=f"store-{verb}")
        self._verb = verb
        self._failed_at: float | None = None

    @property
    def is_backing_off(self) -> bool:
        failed_at = self._failed_at
        return failed_at is not None and time.monotonic() - failed_at < _BACKOFF_SECONDS

    async def run(self, operation: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return await loop.run_in_executor(self.executor, self.run_on_this_thread, operation)
        except TimeoutError:
            raise self._record_failure(f"no reply in {_TIMEOUT_SECONDS:.0f} s") from None

    def run_on_this_thread(self, operation: Callable[[], T]) -> T:
        if self.is_backing_off:
            raise StoreError(f"the store cannot {self._verb}")
        try:
            result = operation()
        except OSError as error:
            raise self._record_failure(str(error)) from None
        if self._failed_at is not None:
            self._failed_at = None
            log.info(f"The store can {self._verb} again.")
        return result

    def _record_failure(self, reason: str) -> StoreError:
        if self._failed_at is None:
            log.warning(f"The store cannot {self._verb} ({reason}). Serving goes on without it.")
        self._failed_at = time.monotonic()
        return StoreError(f"the store cannot {self._verb}: {reason}")
