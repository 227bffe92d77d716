"""The worker's side of the RPC.

Plain methods run in order on one step thread. Coroutines, such as KV transfers and the watchdog's probe, run on an
event loop beside it, so they never wait for a step.
"""

import asyncio
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol

from common_engine.executor.multiproc.channel import Channel, WorkerChannels
from common_engine.executor.multiproc.messages import Call, Crash, Reply
from common_engine.support.errors import EngineLost, StartupError, first_line
from common_engine.support.watchdog import thread_clock


class _Extensible(Protocol):
    @property
    def extension(self) -> object: ...


class WorkerServer:
    """Runs a node's calls on a service, and sends back what they return."""

    def __init__(self, channels: WorkerChannels) -> None:
        self._channels = channels
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="transfers", daemon=True).start()
        self._step_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="steps")
        self.step_clock: Callable[[], float] = self._step_thread.submit(thread_clock).result()

    def serve(self, service: _Extensible) -> None:
        """Returns once the node is gone."""
        threading.Thread(target=self._serve_coroutines, args=(service,), name="transfers", daemon=True).start()
        for call in iter(self._channels.steps.receive, None):
            result = self._step_thread.submit(_bind(service, call))
            result.add_done_callback(partial(self._on_step_done, call))

    def _serve_coroutines(self, service: _Extensible) -> None:
        for call in iter(self._channels.transfers.receive, None):
            result = asyncio.run_coroutine_threadsafe(_bind(service, call)(), self._loop)
            result.add_done_callback(partial(self._on_coroutine_done, call))

    def _on_coroutine_done(self, call: Call, done: Future[Any]) -> None:
        error = done.exception()
        if isinstance(error, EngineLost):
            self._channels.transfers.send(Crash(str(error), traceback=""))
        elif call.id is not None:
            reply = Reply(call.id, value=done.result()) if error is None else Reply(call.id, error=error)
            _reply(self._channels.transfers, reply)

    def _on_step_done(self, call: Call, done: Future[Any]) -> None:
        error = done.exception()
        if error is not None:
            # A StartupError tells the user what to do, and a traceback would only bury that.
            trace = "" if isinstance(error, StartupError) else "".join(traceback.format_exception(error))
            self._channels.steps.send(Crash(first_line(error), trace))
            return
        value = done.result()
        if isinstance(value, Future):
            value.add_done_callback(partial(self._on_step_done, call))
        elif call.id is not None:
            _reply(self._channels.steps, Reply(call.id, value))


def _reply(channel: Channel, reply: Reply) -> None:
    try:
        channel.send(reply)
    except TypeError as error:
        # A future's callback would swallow this, and the node would wait for the reply forever.
        channel.send(Crash(first_line(error), "".join(traceback.format_exception(error))))


def _bind(service: _Extensible, call: Call) -> Callable[[], Any]:
    target = service.extension if call.to_extension else service
    return partial(getattr(target, call.method), *call.args, **call.kwargs)
