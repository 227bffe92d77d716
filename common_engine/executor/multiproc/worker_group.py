"""A node's worker processes: it starts them, calls them, and gives them all up once one has died or hung."""

import contextlib
import itertools
import logging
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from common_engine.executor.multiproc.messages import Call, Crash, Reply
from common_engine.support.errors import EngineLost, StartupError
from common_engine.support.watchdog import LEAST_CPU_SHARE

log = logging.getLogger("baton.workers")

_CHECK_SECONDS = 0.25
_HUNG_SECONDS = 5.0
# Importing torch from a cold disk, or compiling, can keep one from answering.
_HUNG_AT_START_SECONDS = 120.0
# When a worker dies, the others fail in mid-exchange, and may say so first.
_BLAME_SECONDS = 0.2


class _Worker:
    def __init__(self, rank: int, environment: Mapping[str, str], descriptors: Sequence[int]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "common_engine.executor.multiproc.worker_process", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **environment, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno(), *descriptors],
                # Ctrl-C is for the node alone. And if the node is killed, the system hangs up on a stopped worker.
                process_group=0,
            )
        self.connection = Connection(ours.detach())
        self.name = f"Worker {rank} (pid {self.process.pid})"
        self.awaited: dict[int, Future[Any]] = {}

    def obituary(self) -> str | None:
        if (status := self.process.poll()) is None:
            return None
        return f"{self.name} " + (f"was ended by {signal.Signals(-status).name}." if status < 0 else "has exited.")


class WorkerGroup:
    """Any thread may call. Messages are pickles, on sockets that only a parent and its child hold."""

    def __init__(self, environments: list[dict[str, str]], descriptors: Sequence[int]) -> None:
        self._workers = [_Worker(rank, environment, descriptors) for rank, environment in enumerate(environments)]
        self.pids = [worker.process.pid for worker in self._workers]
        self.cpu_seconds = 0.0
        self._ids = itertools.count()
        # One thread sends, so that a Ctrl-C cannot leave some workers with a step that the others lack.
        self._outbox: queue.SimpleQueue[tuple[list[_Worker], bytes] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._loss: StartupError | None = None
        self._steps: set[Future[Any]] = set()
        self._patience = _HUNG_AT_START_SECONDS
        _in_background(self._send)
        _in_background(self._watch)
        for worker in self._workers:
            _in_background(self._receive, worker)

    def tell(self, method: str, *arguments: Any) -> None:
        """Has every worker run a method of `Server`, and waits for no reply."""
        self.check()
        self._outbox.put((self._workers, pickle.dumps(Call(None, method, arguments))))

    def call(self, method: str, *arguments: Any, ranks: Iterable[int] | None = None) -> list[Future[Any]]:
        workers = self._workers if ranks is None else [self._workers[rank] for rank in ranks]
        call, futures = Call(next(self._ids), method, arguments), [Future[Any]() for _ in workers]
        assert call.id is not None
        message = pickle.dumps(call)
        with self._lock:
            for worker, future in zip(workers, futures, strict=True):
                future.set_running_or_notify_cancel()
                if self._loss:
                    future.set_exception(self._loss)
                else:
                    worker.awaited[call.id] = future
        self._outbox.put((workers, message))
        return futures

    def expect_work_until(self, replies: list[Future[Any]]) -> None:
        """Until then, workers that use no CPU time have hung."""
        self._steps.update(replies)
        for reply in replies:
            reply.add_done_callback(self._steps.discard)

    def watch(self) -> None:
        self._patience = _HUNG_SECONDS

    def check(self) -> None:
        if self._loss:
            raise self._loss

    def close(self) -> None:
        self._give_up(EngineLost("The workers have been stopped."))
        for worker in self._workers:
            with contextlib.suppress(subprocess.TimeoutExpired):  # it is stuck in a driver
                worker.process.wait(1)

    def _send(self) -> None:
        while item := self._outbox.get():
            for worker in item[0]:
                with contextlib.suppress(OSError):  # its reader tells why
                    worker.connection.send_bytes(item[1])

    def _receive(self, worker: _Worker) -> None:
        crash = None
        with contextlib.suppress(EOFError, OSError):
            while isinstance(message := worker.connection.recv(), Reply):
                with self._lock:
                    future = worker.awaited.pop(message.id, None)
                if future:
                    future.set_exception(message.error) if message.error else future.set_result(message.value)
            crash = message
        if not self._loss:
            time.sleep(_BLAME_SECONDS)
            self._give_up(self._cause(worker, crash))

    def _cause(self, worker: _Worker, crash: Crash | None) -> StartupError:
        if obituary := next(filter(None, (each.obituary() for each in self._workers)), None):
            return EngineLost(obituary)
        if crash is None:
            return EngineLost(f"{worker.name} has hung up.")
        if crash.traceback and not self._loss:
            log.error(f"{worker.name} has failed.\n{crash.traceback}")
        return EngineLost(f"{worker.name} has failed: {crash.message}" if crash.traceback else crash.message)

    def _watch(self) -> None:
        """Intervals are added up, rather than read from a clock, so a node that was frozen whole has not hung."""
        silent_for = idle_for = 0.0
        clocks = self.call("cpu_seconds")
        while max(silent_for, idle_for) < self._patience:
            time.sleep(_CHECK_SECONDS)
            silent = [worker for worker, clock in zip(self._workers, clocks, strict=True) if not clock.done()]
            if self._loss:  # it is set before any clock fails
                return
            silent_for = silent_for + _CHECK_SECONDS if silent else 0
            if not silent:
                before, self.cpu_seconds = self.cpu_seconds, sum(clock.result() for clock in clocks)
                is_idle = self.cpu_seconds - before < LEAST_CPU_SHARE * _CHECK_SECONDS
                idle_for = idle_for + _CHECK_SECONDS if is_idle and self._steps else 0
                clocks = self.call("cpu_seconds")
        fault = f"{silent[0].name} has not answered" if silent else "The workers have done nothing on a step"
        self._give_up(EngineLost(f"{fault} for {self._patience:.0f} s."))

    def _give_up(self, cause: StartupError) -> None:
        with self._lock:
            self._loss = loss = self._loss or cause
            futures = [worker.awaited.pop(key) for worker in self._workers for key in list(worker.awaited)]
        self._outbox.put(None)
        for worker in self._workers:
            worker.process.kill()
        for future in futures:
            future.set_exception(loss)


def results_of(replies: list[Future[Any]]) -> list[Any]:
    return [reply.result() for reply in replies]


def _in_background(work: Any, *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, name="workers", daemon=True).start()
