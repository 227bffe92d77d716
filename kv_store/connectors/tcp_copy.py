"""Copies blocks between a KV cache and a TCP connection, on a thread, with one system call for each batch.

A GPU gathers the next batch while this one is sent, and scatters the previous batch while this one is received. So a
thread holds at most two batches of pinned memory, and the number of threads bounds that memory.

A copy holds a thread only while bytes are moving, and for one time slice at most. Otherwise it waits on the event loop
with no thread and no pinned memory, so a stalled or slow peer keeps no other transfer waiting.
"""

import asyncio
import contextlib
import os
import socket
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

from common_engine.kv_cache.memory import KVCacheBuffer, in_batches
from common_engine.kv_cache.shard import KVShard
from kv_store.connectors.interface import STALL_SECONDS
from kv_store.threads import run_to_completion

_TIME_SLICE_SECONDS = 0.1
# A system call returns after this long. If it has moved nothing by then, the copy gives up its thread.
_IDLE_SECONDS = 0.025
_MAX_VIEWS_PER_CALL = os.sysconf("SC_IOV_MAX")


def configure(connection: socket.socket) -> None:
    """Prepares a connection for the event loop and for copies."""
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Python's own timeout would return after each socket buffer's worth of bytes, and take the GIL each time.
    timeval = struct.pack("ll", *divmod(round(_IDLE_SECONDS * 1e6), 1_000_000))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)


def shut_down(connection: socket.socket) -> None:
    """Once this returns, no further byte enters the connection, even from a thread that is in the middle of a call."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


class _BlockCopy(ABC):
    def __init__(
        self, connection: socket.socket, kv_cache: KVCacheBuffer, block_ids: Sequence[int], part: KVShard
    ) -> None:
        self._connection = connection
        self._kv_cache = kv_cache
        self._block_ids = block_ids
        self._part = part
        self._part_bytes = part.num_pages * kv_cache.page_bytes
        self._num_bytes_moved = 0
        self._slice_ends_at = 0.0

    async def run(self, threads: Executor) -> None:
        """However this ends, neither a thread nor the GPU uses the blocks or the connection afterwards."""
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(STALL_SECONDS) as deadline:
            while (num_blocks_before := self._num_blocks_moved) < len(self._block_ids):
                await self._until_ready(loop)
                await run_to_completion(threads, self._run_time_slice, lambda: shut_down(self._connection))
                if self._num_blocks_moved > num_blocks_before:
                    deadline.reschedule(loop.time() + STALL_SECONDS)

    @abstractmethod
    def _watch(self, loop: asyncio.AbstractEventLoop, on_ready: Callable[[], None]) -> Callable[[], object]:
        """Has the loop call `on_ready` when the connection can move bytes. Returns a call that stops this."""

    @abstractmethod
    def _copy(self, batches: list[Sequence[int]]) -> None:
        """Copies these batches, up to the first that `_move` does not finish. The first block may be partly moved."""

    @abstractmethod
    def _system_call(self, views: list[memoryview]) -> int:
        """Moves the leading bytes of these views, and returns their number."""

    @property
    def _num_blocks_moved(self) -> int:
        return self._num_bytes_moved // self._part_bytes

    async def _until_ready(self, loop: asyncio.AbstractEventLoop) -> None:
        ready = asyncio.Event()
        stop_watching = self._watch(loop, ready.set)
        try:
            await ready.wait()
        finally:
            stop_watching()

    def _run_time_slice(self) -> None:
        self._slice_ends_at = time.monotonic() + _TIME_SLICE_SECONDS
        self._connection.setblocking(True)
        try:
            self._copy(list(in_batches(self._block_ids[self._num_blocks_moved :], self._kv_cache.block_bytes)))
        finally:
            self._connection.setblocking(False)

    def _move(self, views: list[memoryview]) -> bool:
        """Moves what is left of one batch. Returns whether the copy may keep its thread for the next."""
        views = _skip(views, self._num_bytes_moved % self._part_bytes)
        while views:
            try:
                num_bytes = self._system_call(views[:_MAX_VIEWS_PER_CALL])
            except BlockingIOError:
                return False
            self._num_bytes_moved += num_bytes
            if time.monotonic() >= self._slice_ends_at:
                return False
            views = _skip(views, num_bytes)
        return True


class BlockSender(_BlockCopy):
    """What it has gathered but not sent when it gives up its thread, it gathers again later."""

    def _watch(self, loop: asyncio.AbstractEventLoop, on_ready: Callable[[], None]) -> Callable[[], object]:
        loop.add_writer(self._connection, on_ready)
        return lambda: loop.remove_writer(self._connection)

    def _copy(self, batches: list[Sequence[int]]) -> None:
        wait_for_views = self._kv_cache.start_read(batches[0], self._part)
        try:
            for next_batch in batches[1:]:
                views = wait_for_views()
                wait_for_views = self._kv_cache.start_read(next_batch, self._part)
                if not self._move(views):
                    return
        finally:
            views = wait_for_views()
        self._move(views)

    def _system_call(self, views: list[memoryview]) -> int:
        return self._connection.sendmsg(views)


class BlockReceiver(_BlockCopy):
    # Only whole blocks are committed, so this carries the start of an unfinished one to the next time slice.
    _unfinished_block = b""

    def _watch(self, loop: asyncio.AbstractEventLoop, on_ready: Callable[[], None]) -> Callable[[], object]:
        loop.add_reader(self._connection, on_ready)
        return lambda: loop.remove_reader(self._connection)

    def _copy(self, batches: list[Sequence[int]]) -> None:
        wait_for_commit = None
        try:
            for batch in batches:
                first_block = self._num_blocks_moved
                write = self._kv_cache.prepare_write(batch, self._part)
                _fill(write.views, self._unfinished_block)
                may_go_on = self._move(write.views)
                num_blocks = self._num_blocks_moved - first_block
                unfinished_views = _skip(write.views, num_blocks * self._part_bytes)
                self._unfinished_block = _leading_bytes(unfinished_views, self._num_bytes_moved % self._part_bytes)
                if wait_for_commit:
                    wait_for_commit()
                if num_blocks:
                    wait_for_commit = write.commit(num_blocks)
                if not may_go_on:
                    return
        finally:
            if wait_for_commit:
                wait_for_commit()

    def _system_call(self, views: list[memoryview]) -> int:
        num_bytes, *_ = self._connection.recvmsg_into(views, 0, socket.MSG_WAITALL)
        if num_bytes == 0:
            raise ConnectionResetError("the connection closed in mid-transfer")
        return num_bytes


def _skip(views: list[memoryview], num_bytes: int) -> list[memoryview]:
    """Returns what follows the first `num_bytes` of the views."""
    for index, view in enumerate(views):
        if num_bytes < len(view):
            return [view[num_bytes:], *views[index + 1 :]]
        num_bytes -= len(view)
    return []


def _leading_bytes(views: list[memoryview], num_bytes: int) -> bytes:
    pieces = []
    for view in views:
        if not num_bytes:
            break
        pieces.append(view[:num_bytes])
        num_bytes -= len(pieces[-1])
    return b"".join(pieces)


def _fill(views: list[memoryview], data: bytes) -> None:
    """Copies `data` to the start of the views."""
    rest = memoryview(data)
    for view in views:
        if not rest:
            break
        view[: len(rest)] = rest[: len(view)]
        rest = rest[len(view) :]
