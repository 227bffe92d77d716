"""Keeps Python's full garbage collections, which pause every stream, out of a server's busy periods."""

import asyncio
import contextlib
import gc
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

_CHECK_SECONDS = 5.0
# A server that is never idle still collects this often.
_MAX_INTERVAL_SECONDS = 300.0
# A step makes several objects for each sequence and frees them again, which should not start a collection.
_YOUNG_OBJECTS = 5000
_NEVER = 2**31 - 1


@contextlib.contextmanager
def garbage_collection_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def stop_full_collections() -> None:
    """For a process that is starting. Its imports would set off several, which find nothing and take a second."""
    gc.set_threshold(_YOUNG_OBJECTS, gc.get_threshold()[1], _NEVER)


@contextlib.contextmanager
def server_thresholds() -> Iterator[None]:
    """Turns Python's own full collections off, and makes the young ones rare."""
    thresholds = gc.get_threshold()
    # What was loaded at the start is never garbage, so no collection needs to visit it.
    gc.freeze()
    stop_full_collections()
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


async def collect_garbage_when_quiet(is_quiet: Callable[[], bool]) -> NoReturn:
    """Runs full collections only while `is_quiet()` holds, in place of Python's own schedule.

    A full collection visits every live object, which with thousands of requests takes hundreds of milliseconds.
    Python would start one whenever the number of objects has grown by a quarter, which is in the middle of each burst.
    """
    last_collection = time.monotonic()
    with server_thresholds():
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            has_new_survivors = gc.get_count()[2] > 0
            is_overdue = time.monotonic() - last_collection > _MAX_INTERVAL_SECONDS
            if has_new_survivors and (is_quiet() or is_overdue):
                gc.collect()
                last_collection = time.monotonic()
