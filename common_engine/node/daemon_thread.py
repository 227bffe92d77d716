"""Work that may block for long, off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def in_daemon_thread(work: Callable[[], Any]) -> asyncio.Future[Any]:
    """Unlike `asyncio.to_thread`, this does not keep a cancelled node alive until a long download ends."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
