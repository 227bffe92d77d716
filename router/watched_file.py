"""A file of settings that the operator may change while the router runs."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

from common_engine.support.daemon_thread import in_daemon_thread
from common_engine.support.errors import StartupError

log = logging.getLogger("baton.router")

T = TypeVar("T")

_CHECK_SECONDS = 0.5


class WatchedFile(Generic[T]):
    """A mistake in the file stops a router that is starting. One that is running keeps the last good content."""

    def __init__(self, path: str, read: Callable[[Path], T]) -> None:
        self._path = Path(path).expanduser()
        self._read = read
        self._applied_stamp = self._stamp()
        self.content = read(self._path)

    async def watch(self, apply: Callable[[T], None]) -> NoReturn:
        """Calls `apply` with each new content. That may refuse it with a `StartupError`."""
        previous_stamp = self._applied_stamp
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            stamp = await asyncio.to_thread(self._stamp)
            # A file that is still being written may be valid and yet lack its end, so it must first have settled.
            if stamp == previous_stamp and stamp != self._applied_stamp:
                self._applied_stamp = stamp
                await self._reload(apply)
            previous_stamp = stamp

    async def _reload(self, apply: Callable[[T], None]) -> None:
        try:
            content = await in_daemon_thread(lambda: self._read(self._path))
            apply(content)
        except StartupError as error:
            log.error(f"{error} The file's last good content stays in force.")
        except Exception as error:  # Every router reads this file, so a fault here would stop them all together.
            log.error(f"Cannot read {self._path} ({type(error).__name__}). Its last good content stays in force.")
        else:
            self.content = content
            log.info(f"{self._path} has changed, and is now in force.")

    def _stamp(self) -> tuple[int, ...]:
        """Kubernetes replaces a mounted file through a link, which changes its inode."""
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
