"""A worker's process. Steps run on one thread, in order, and transfers on an event loop beside it."""

import asyncio
import contextlib
import inspect
import os
import signal
import sys
import threading
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from common_engine.executor.multiproc.messages import Call, Crash, Reply
from common_engine.support.errors import EngineLost, StartupError, first_line
from common_engine.support.watchdog import thread_clock


class _Process:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="transfers", daemon=True).start()
        # Outcomes are waited for apart, so that the next step can be queued meanwhile.
        self._steps, self._outcomes = ThreadPoolExecutor(1, "steps"), ThreadPoolExecutor(1, "outcomes")
        clocks = [lane.submit(thread_clock).result() for lane in (self._steps, self._outcomes)]
        from common_engine.executor.multiproc.worker_server import Server

        self._server = Server(self._outcomes, lambda: sum(clock() for clock in clocks))

    def serve(self) -> NoReturn:
        while True:
            try:
                call: Call = self._connection.recv()
            except (EOFError, OSError):
                os._exit(0)  # the node has gone, and a thread may be inside a kernel
            method = getattr(self._server, call.method)
            if inspect.iscoroutinefunction(method):
                ended = asyncio.run_coroutine_threadsafe(method(*call.arguments), self._loop)
                ended.add_done_callback(partial(self._after_transfer, call))
            else:
                self._steps.submit(method, *call.arguments).add_done_callback(partial(self._after_step, call))

    def _after_transfer(self, call: Call, ended: Future[Any]) -> None:
        if isinstance(error := ended.exception(), EngineLost):
            self._send(Crash(str(error), ""))
        elif call.id is not None:
            self._send(Reply(call.id, error=error) if error else Reply(call.id, ended.result()))

    def _after_step(self, call: Call, ended: Future[Any]) -> None:
        if error := ended.exception():
            trace = "" if isinstance(error, StartupError) else "".join(traceback.format_exception(error))
            self._send(Crash(first_line(error), trace))
        elif isinstance(result := ended.result(), Future):
            result.add_done_callback(partial(self._after_step, call))
        elif call.id is not None:
            self._send(Reply(call.id, result))

    def _send(self, message: Reply | Crash) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)


if __name__ == "__main__":
    # A service manager signals every process at once, and the node needs its workers while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _Process(Connection(int(sys.argv[1]))).serve()
