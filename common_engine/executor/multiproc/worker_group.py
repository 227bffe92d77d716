"""The node's side of the RPC to its workers: typed calls, their replies, and a watchdog.

A step needs every worker, so once one has died or hung, all are killed and every call fails with `EngineLost`.
"""

import itertools
import logging
import queue
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from common_engine.executor.multiproc.transport import Call, Crash, Reply, WorkerTransport
from common_engine.support.errors import EngineLost
from common_engine.support.watchdog import LEAST_CPU_SHARE

log = logging.getLogger("baton.workers")

P = ParamSpec("P")
R = TypeVar("R")
API = TypeVar("API", covariant=True)

_CHECK_SECONDS = 0.25
_HANG_SECONDS = 5.0
# Importing torch from a cold disk, or compiling kernels, can keep a healthy worker from replying.
_STARTUP_HANG_SECONDS = 120.0
# When a worker dies, the others fail inside a collective and may report that first. This wait finds the real cause.
_ROOT_CAUSE_SECONDS = 0.2


class WorkerHealthAPI(Protocol):
    """What the watchdog asks of a worker."""

    async def cpu_seconds(self) -> float:
        """Returns the CPU time that the worker has spent on steps."""


class WorkerClient(Generic[API]):
    """Calls methods of `API` on some workers, like vLLM's `collective_rpc`. Any thread may use it.

    The caller passes the method itself, as in `client.call(WorkerAPI.open, num_blocks, max_model_len)`, so mypy
    checks the arguments and the result. A worker runs plain methods one after another on its step thread, where an
    exception is fatal to the whole group. It starts coroutines in order on an event loop beside that thread, and their
    exceptions reach the caller.
    """

    def __init__(self, group: "WorkerGroup", ranks: Sequence[int] | None = None, *, to_extension: bool = False) -> None:
        """By default, calls go to every rank."""
        self._group = group
        self._ranks = range(len(group.pids)) if ranks is None else ranks
        self._to_extension = to_extension

    @overload
    def call(
        self, method: Callable[Concatenate[API, P], Coroutine[Any, Any, R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[R]]: ...

    @overload
    def call(
        self, method: Callable[Concatenate[API, P], Future[R]], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[R]]: ...

    @overload
    def call(
        self, method: Callable[Concatenate[API, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Future[R]]: ...

    def call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Future[Any]]:
        """Returns at once, with a future for each rank. A method that returns a future replies when that is done."""
        call = Call(self._group.new_call_id(), self._to_extension, method.__name__, args, kwargs)
        return self._group.request(call, self._ranks)

    def notify(self, method: Callable[Concatenate[API, P], None], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Like `call`, but the workers send no reply."""
        self._group.notify(Call(None, self._to_extension, method.__name__, args, kwargs), self._ranks)


class WorkerGroup:
    """All the workers of one node. Call them through a `WorkerClient`."""

    def __init__(self, transport: WorkerTransport) -> None:
        self.pids = transport.pids
        self.cpu_seconds = 0.0
        self._transport = transport
        self._call_ids = itertools.count()
        # One thread does all the sending, so that a Ctrl-C cannot leave some workers with a step that others lack.
        self._outbox: queue.SimpleQueue[tuple[Sequence[int], bytes] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._pending: dict[tuple[int, int], Future[Any]] = {}  # The key is a rank and a call id.
        self._failure: EngineLost | None = None
        self._running_steps: set[Future[Any]] = set()
        self._hang_seconds = _STARTUP_HANG_SECONDS
        _start_thread(self._send_loop)
        _start_thread(self._watchdog_loop)
        for rank in range(len(self.pids)):
            _start_thread(partial(self._receive_loop, rank))

    def new_call_id(self) -> int:
        return next(self._call_ids)

    def request(self, call: Call, ranks: Sequence[int]) -> list[Future[Any]]:
        assert call.id is not None
        message = self._transport.encode(call)
        replies = [Future[Any]() for _ in ranks]
        with self._lock:
            for rank, reply in zip(ranks, replies, strict=True):
                # A call cannot be taken back, so its future must refuse to be cancelled.
                reply.set_running_or_notify_cancel()
                if self._failure:
                    reply.set_exception(self._failure)
                else:
                    self._pending[rank, call.id] = reply
        self._outbox.put((ranks, message))
        return replies

    def notify(self, call: Call, ranks: Sequence[int]) -> None:
        self.check()
        self._outbox.put((ranks, self._transport.encode(call)))

    def expect_work_until(self, replies: Sequence[Future[Any]]) -> None:
        """Until these replies arrive a step is running, so workers that use no CPU time have hung."""
        self._running_steps.update(replies)
        for reply in replies:
            reply.add_done_callback(self._running_steps.discard)

    def watch(self) -> None:
        """Marks the end of start-up. From now on, a worker that hangs is given up within seconds."""
        self._hang_seconds = _HANG_SECONDS

    def check(self) -> None:
        """Raises EngineLost if a worker has died or hung."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._fail(EngineLost("The workers have been stopped."))
        self._transport.join()

    def _send_loop(self) -> None:
        for ranks, message in iter(self._outbox.get, None):
            for rank in ranks:
                self._transport.send(rank, message)

    def _receive_loop(self, rank: int) -> None:
        while isinstance(message := self._transport.receive(rank), Reply):
            with self._lock:
                reply = self._pending.pop((rank, message.id), None)
            if reply is None:
                continue
            if message.error is None:
                reply.set_result(message.value)
            else:
                reply.set_exception(message.error)
        if not self._failure:
            time.sleep(_ROOT_CAUSE_SECONDS)
            self._fail(EngineLost(self._root_cause(rank, crash=message)))

    def _root_cause(self, failed_rank: int, crash: Crash | None) -> str:
        for rank in range(len(self.pids)):
            status = self._transport.exit_status(rank)
            if status is None:
                continue
            if status < 0:
                return f"{self._name(rank)} was ended by {signal.Signals(-status).name}."
            return f"{self._name(rank)} has exited."
        name = self._name(failed_rank)
        if crash is None:
            return f"{name} has hung up."
        if not crash.traceback:
            return crash.message
        if not self._failure:
            log.error(f"{name} has failed.\n{crash.traceback}")
        return f"{name} has failed: {crash.message}"

    def _watchdog_loop(self) -> None:
        """Adds up intervals instead of reading a clock, so a node that was frozen with its workers has not hung."""
        workers = WorkerClient[WorkerHealthAPI](self)
        silent_seconds = 0.0
        idle_seconds = 0.0
        replies = workers.call(WorkerHealthAPI.cpu_seconds)
        while max(silent_seconds, idle_seconds) < self._hang_seconds:
            time.sleep(_CHECK_SECONDS)
            silent_ranks = [rank for rank, reply in enumerate(replies) if not reply.done()]
            # The failure is set before any reply fails, so past this check every finished reply holds a value.
            if self._failure:
                return
            if silent_ranks:
                silent_seconds += _CHECK_SECONDS
                continue
            silent_seconds = 0
            cpu_seconds = sum(wait_for_results(replies))
            is_idle = cpu_seconds - self.cpu_seconds < LEAST_CPU_SHARE * _CHECK_SECONDS
            self.cpu_seconds = cpu_seconds
            idle_seconds = idle_seconds + _CHECK_SECONDS if is_idle and self._running_steps else 0
            replies = workers.call(WorkerHealthAPI.cpu_seconds)
        if silent_ranks:
            fault = f"{self._name(silent_ranks[0])} has not answered"
        else:
            fault = "The workers have done nothing on a step"
        self._fail(EngineLost(f"{fault} for {self._hang_seconds:.0f} s."))

    def _fail(self, cause: EngineLost) -> None:
        """Kills every worker and fails every pending call. Only the first cause is kept."""
        with self._lock:
            if self._failure is None:
                self._failure = cause
            replies = list(self._pending.values())
            self._pending.clear()
        self._outbox.put(None)
        self._transport.kill()
        for reply in replies:
            reply.set_exception(self._failure)

    def _name(self, rank: int) -> str:
        return f"Worker {rank} (pid {self.pids[rank]})"


def wait_for_results(replies: Sequence[Future[R]]) -> list[R]:
    return [reply.result() for reply in replies]


def _start_thread(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name="workers", daemon=True).start()
