"""Reads a checkpoint's files in parallel while the workers load them, and computes their digests in the same pass."""

import collections
import contextlib
import os
import threading
from collections.abc import Sequence
from pathlib import Path

from common_engine.support.digests import NUM_READER_THREADS, file_digest

# Linux reads only about this much ahead for each hint.
_HINT_BYTES = 1 << 20


class ReadAhead:
    """The workers map the same files, so whichever of the two reads a page first leaves it in the page cache."""

    def __init__(self, files: Sequence[Path], *, prefetch: bool = True) -> None:
        """Without `prefetch`, a file is read only if its digest is not known."""
        self._files = files
        self._should_prefetch = prefetch and hasattr(os, "posix_fadvise")
        self._unread = collections.deque(files)
        self._digests: dict[Path, str] = {}
        self._prefetch_lock = threading.Lock()
        # A process that fails or is stopped meanwhile must not wait for these threads.
        self._threads = [threading.Thread(target=self._read_files, daemon=True) for _ in files[:NUM_READER_THREADS]]
        for thread in self._threads:
            thread.start()

    def digests(self) -> list[str]:
        """Waits for the SHA-256 of each file."""
        for thread in self._threads:
            thread.join()
        # A file that a thread could not read is tried again, so that its error is raised here.
        return [self._digests.get(path) or file_digest(path) for path in self._files]

    def cancel(self) -> None:
        self._unread.clear()

    def _read_files(self) -> None:
        with contextlib.suppress(IndexError, OSError):
            while True:
                # Hints queue many reads at once. Giving them file by file gets the workers their first files soonest.
                with self._prefetch_lock:
                    path = self._unread.popleft()
                    if self._should_prefetch:
                        _prefetch(path)
                self._digests[path] = file_digest(path)


def _prefetch(path: Path) -> None:
    """Unlike a read, this costs next to nothing for a file that is in the page cache already."""
    with path.open("rb") as file:
        for start in range(0, path.stat().st_size, _HINT_BYTES):
            os.posix_fadvise(file.fileno(), start, _HINT_BYTES, os.POSIX_FADV_WILLNEED)
