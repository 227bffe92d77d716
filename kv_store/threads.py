"""Runs copies to and from the KV cache on threads, because they wait for a GPU, a worker or a socket."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

T = TypeVar("T")


async def run_to_completion(
    executor: Executor, copy: Callable[[], T], interrupt: Callable[[], None] | None = None
) -> T:
    """Like `run_in_executor`, but a cancellation takes effect only once `copy` has ended or can no longer start.

    The caller's blocks are freed when it ends, so no thread may go on using them. `copy` must have a deadline of its
    own, and `interrupt` may make it end sooner.
    """
    job = executor.submit(copy)
    result = asyncio.wrap_future(job)
    try:
        await asyncio.wait([result])
    except asyncio.CancelledError:
        if not job.cancel():
            if interrupt:
                interrupt()
            while not result.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([result])
            # An interrupted copy usually fails, and asyncio would log an error that nobody has retrieved.
            result.exception()
        raise
    return result.result()
