"""The worker's side of the RPC, and the entry point of a worker process.

Plain methods run in order on one step thread. Coroutines, such as KV transfers and the watchdog's probe, run on an
event loop beside it, so they never wait for a step.
"""

import asyncio
import inspect
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn, Protocol

from common_engine.executor.multiproc.local_transport import LocalNodeConnection
from common_engine.executor.multiproc.transport import Call, Crash, NodeConnection, Reply
from common_engine.support.errors import EngineLost, StartupError, first_line
from common_engine.support.watchdog import thread_clock


class _Extensible(Protocol):
    @property
    def extension(self) -> object: ...


class WorkerServer:
    """Runs a node's calls on a service, and sends back what they return."""

    def __init__(self, node: NodeConnection) -> None:
        self._node = node
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="transfers", daemon=True).start()
        self._step_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="steps")
        self.step_clock: Callable[[], float] = self._step_thread.submit(thread_clock).result()

    def serve(self, service: _Extensible) -> None:
        """Returns once the node is gone."""
        for call in iter(self._node.receive, None):
            target = service.extension if call.to_extension else service
            method = getattr(target, call.method)
            if inspect.iscoroutinefunction(method):
                result = asyncio.run_coroutine_threadsafe(method(*call.args, **call.kwargs), self._loop)
                result.add_done_callback(partial(self._on_coroutine_done, call))
            else:
                result = self._step_thread.submit(method, *call.args, **call.kwargs)
                result.add_done_callback(partial(self._on_step_done, call))

    def _on_coroutine_done(self, call: Call, done: Future[Any]) -> None:
        error = done.exception()
        if isinstance(error, EngineLost):
            self._node.send(Crash(str(error), traceback=""))
        elif call.id is not None:
            reply = Reply(call.id, value=done.result()) if error is None else Reply(call.id, error=error)
            self._node.send(reply)

    def _on_step_done(self, call: Call, done: Future[Any]) -> None:
        error = done.exception()
        if error is not None:
            # A StartupError tells the user what to do, and a traceback would only bury that.
            trace = "" if isinstance(error, StartupError) else "".join(traceback.format_exception(error))
            self._node.send(Crash(first_line(error), trace))
            return
        value = done.result()
        if isinstance(value, Future):
            value.add_done_callback(partial(self._on_step_done, call))
        elif call.id is not None:
            self._node.send(Reply(call.id, value))


def run_worker(node: NodeConnection) -> NoReturn:
    """Serves the node for as long as it lives, and then ends this process."""
    # A service manager signals every process at once, and the node needs its workers while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # This import takes seconds because of torch, so it must come after SIGTERM is ignored.
    from common_engine.executor.multiproc.worker_service import WorkerService

    server = WorkerServer(node)
    server.serve(WorkerService(node, server.step_clock))
    # A normal exit would wait for the step thread, which may be inside a kernel or a collective.
    os._exit(0)


if __name__ == "__main__":
    run_worker(LocalNodeConnection(socket_fd=int(sys.argv[1])))
