"""The node's side of the RPC to its workers: typed calls, their replies, and a watchdog.

A step needs every worker, so once one has died or hung, all are killed and every call fails with `EngineLost`.
"""

import inspect
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from common_engine.executor.multiproc.channel import Channel
from common_engine.executor.multiproc.local_workers import WorkerProcesses
from common_engine.executor.multiproc.messages import Call, Crash, Reply, StepFailure, encode
from common_engine.executor.multiproc.worker_api import WorkerAPI, WorkerStats
from common_engine.support.errors import EngineLost
from common_engine.support.watchdog import LEAST_CPU_SHARE
from common_engine.worker.interface import ExpertStats

log = logging.getLogger("baton.workers")

P = ParamSpec("P")
R = TypeVar("R")
API = TypeVar("API", covariant=True)

_CHECK_SECONDS = 0.25
HANG_SECONDS = 5.0
# Importing torch from a cold disk, or compiling kernels, can keep a healthy worker from replying.
STARTUP_HANG_SECONDS = 120.0
# When a worker dies, the others fail inside a collective and may report that first. This wait finds the real cause.
_ROOT_CAUSE_SECONDS = 0.2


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
        return self._group.request(call, self._ranks, is_coroutine=inspect.iscoroutinefunction(method))

    def notify(self, method: Callable[Concatenate[API, P], object], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Like `call`, but the workers send no reply."""
        call = Call(None, self._to_extension, method.__name__, args, kwargs)
        self._group.notify(call, self._ranks, is_coroutine=inspect.iscoroutinefunction(method))


class _Outbox:
    """One thread does all the sending, so that a Ctrl-C cannot leave some workers with a step that others lack."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels
        self._queue: queue.SimpleQueue[tuple[Sequence[int], bytes] | None] = queue.SimpleQueue()
        _start_thread(self._send_loop)

    def put(self, ranks: Sequence[int], message: bytes) -> None:
        self._queue.put((ranks, message))

    def close(self) -> None:
        self._queue.put(None)
        for channel in self._channels:
            channel.shut_down()

    def _send_loop(self) -> None:
        for ranks, message in iter(self._queue.get, None):
            for rank in ranks:
                self._channels[rank].send_bytes(message)


class WorkerGroup:
    """All the workers of one node. Call them through a `WorkerClient`."""

    def __init__(self, processes: WorkerProcesses) -> None:
        links = processes.links
        self.pids = [link.pid for link in links]
        # This includes the other data-parallel ranks' workers, since these wait while those compute.
        self.cpu_seconds = 0.0
        self.expert_stats = ExpertStats()
        # This is called before any later reply of that worker is seen.
        self.on_step_failure: Callable[[StepFailure], None] = lambda failure: None
        self._processes = processes
        self._call_ids = itertools.count()
        self._steps = _Outbox([link.channels.steps for link in links])
        self._transfers = _Outbox([link.channels.transfers for link in links])
        self._lock = threading.Lock()
        self._pending: dict[tuple[int, int], Future[Any]] = {}  # The key is a rank and a call id.
        self._failure: EngineLost | None = None
        self._running_steps: set[Future[Any]] = set()
        self._hang_seconds = STARTUP_HANG_SECONDS
        _start_thread(self._watchdog_loop)
        for rank, link in enumerate(links):
            for channel in link.channels:
                _start_thread(partial(self._receive_loop, rank, channel))

    def new_call_id(self) -> int:
        return next(self._call_ids)

    def request(self, call: Call, ranks: Sequence[int], *, is_coroutine: bool) -> list[Future[Any]]:
        assert call.id is not None
        message = encode(call)
        replies = [Future[Any]() for _ in ranks]
        with self._lock:
            for rank, reply in zip(ranks, replies, strict=True):
                # A call cannot be taken back, so its future must refuse to be cancelled.
                reply.set_running_or_notify_cancel()
                if self._failure:
                    reply.set_exception(self._failure)
                else:
                    self._pending[rank, call.id] = reply
        (self._transfers if is_coroutine else self._steps).put(ranks, message)
        return replies

    def notify(self, call: Call, ranks: Sequence[int], *, is_coroutine: bool) -> None:
        self.check()
        (self._transfers if is_coroutine else self._steps).put(ranks, encode(call))

    def expect_work_until(self, replies: Sequence[Future[Any]]) -> None:
        """Until these replies arrive a step is running, so workers that use no CPU time have hung."""
        self._running_steps.update(replies)
        for reply in replies:
            reply.add_done_callback(self._running_steps.discard)

    def watch(self) -> None:
        """Marks the end of start-up. From now on, a worker that hangs is given up within seconds."""
        self._hang_seconds = HANG_SECONDS

    def check(self) -> None:
        """Raises EngineLost if a worker has died or hung."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._fail(None)
        self._processes.join()

    def _receive_loop(self, rank: int, channel: Channel) -> None:
        while isinstance(message := channel.receive(), Reply | StepFailure):
            if isinstance(message, StepFailure):
                self.on_step_failure(message)
                continue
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
            self._fail(self._processes.describe_loss() or self._describe_crash(rank, message))

    def _describe_crash(self, rank: int, crash: Crash | None) -> str:
        name = self._processes.links[rank].name
        if crash is None:
            return f"{name} has hung up."
        if not crash.traceback:
            return crash.message
        if not self._failure:
            log.error(f"{name} has failed.\n{crash.traceback}")
        return f"{name} has failed: {crash.message}"

    def _watchdog_loop(self) -> None:
        """Adds up intervals instead of reading a clock, so a node that was frozen with its workers has not hung."""
        workers = WorkerClient[WorkerAPI](self)
        silent_seconds = 0.0
        idle_seconds = 0.0
        replies = workers.call(WorkerAPI.stats)
        while max(silent_seconds, idle_seconds) < self._hang_seconds:
            time.sleep(_CHECK_SECONDS)
            if loss := self._processes.describe_loss():
                time.sleep(_ROOT_CAUSE_SECONDS)
                self._fail(self._processes.describe_loss() or loss)
            silent_ranks = [rank for rank, reply in enumerate(replies) if not reply.done()]
            # The failure is set before any reply fails, so past this check every finished reply holds a value.
            if self._failure:
                return
            if silent_ranks:
                silent_seconds += _CHECK_SECONDS
                continue
            silent_seconds = 0
            earlier_cpu_seconds = self.cpu_seconds
            self._note_stats(wait_for_results(replies))
            is_idle = self.cpu_seconds - earlier_cpu_seconds < LEAST_CPU_SHARE * _CHECK_SECONDS
            idle_seconds = idle_seconds + _CHECK_SECONDS if is_idle and self._running_steps else 0
            replies = workers.call(WorkerAPI.stats)
        if silent_ranks:
            fault = f"{self._processes.links[silent_ranks[0]].name} has not answered"
        else:
            fault = "The workers have done nothing on a step"
        self._fail(f"{fault} for {self._hang_seconds:.0f} s.")

    def _note_stats(self, stats: list[WorkerStats]) -> None:
        peers = self._processes.peers
        peers.publish(cpu_seconds=sum(each.cpu_seconds for each in stats))
        self.cpu_seconds = sum(state.cpu_seconds for state in (peers.own, *peers.others.values()))
        self.expert_stats = ExpertStats(
            imbalance=max(each.expert_imbalance for each in stats),
            num_moved=sum(each.num_experts_moved for each in stats),
        )

    def _fail(self, cause: str | None) -> None:
        """Kills every worker and fails every pending call. Only the first cause is kept, and None is a plain stop."""
        with self._lock:
            is_first = self._failure is None
            self._failure = self._failure or EngineLost(cause or "The workers have been stopped.")
            replies = list(self._pending.values())
            self._pending.clear()
        if is_first:
            self._processes.kill(cause)
            self._steps.close()
            self._transfers.close()
        for reply in replies:
            reply.set_exception(self._failure)


def wait_for_results(replies: Sequence[Future[R]]) -> list[R]:
    return [reply.result() for reply in replies]


def _start_thread(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name="workers", daemon=True).start()
