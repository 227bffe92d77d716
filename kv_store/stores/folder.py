"""A store in a folder, which several nodes may share.

Each block is a file, whose modification time is the time of its last use. A file named `size` holds the total size of
the blocks. Writers hold a lock on that file, and readers need none.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# A writer that froze while it held the lock must not hang the others.
_LOCK_TIMEOUT_SECONDS = 2.0
_LOCK_RETRY_SECONDS = 0.0005
# The total has a fixed width, so that one write replaces it.
_TOTAL_DIGITS = 20
# A tenth of the disk stays free, or this many bytes if that is less.
_MAX_RESERVED_BYTES = 1 << 30


class _BlockFile(NamedTuple):
    last_used_ns: int
    path: str  # A store can have millions of files, and a string takes far less memory than a Path.


class FolderStore:
    def __init__(self, folder: Path, capacity_bytes: int) -> None:
        self._folder = folder
        self._capacity_bytes = capacity_bytes
        self._eviction_queue: list[_BlockFile] = []  # This is the last scan's list, with the oldest file at the end.
        with contextlib.suppress(TimeoutError), self._lock_size_file() as size_fd:
            total_bytes = self._make_room(self._scan(), needed_bytes=0)
            _write_total(size_fd, total_bytes)

    def put(self, key: bytes, data: bytes) -> None:
        if len(data) > self._capacity_bytes:
            return
        path = self._path(key)
        temporary = self._folder / "draft"
        with self._lock_size_file() as size_fd:
            total_bytes = self._make_room(self._read_total(size_fd), needed_bytes=len(data))
            # The block is counted before it is written. A crash then leaves the total too high, which is safe, and
            # the next scan corrects it.
            _write_total(size_fd, total_bytes + len(data))
            try:
                path.parent.mkdir(mode=0o770, exist_ok=True)
                temporary.write_bytes(data)
                _mark_used(temporary)
                replaced_bytes = _file_size(path)
                temporary.replace(path)
                total_bytes += len(data) - replaced_bytes
            finally:
                temporary.unlink(missing_ok=True)
                _write_total(size_fd, total_bytes)

    def get(self, keys: Sequence[bytes]) -> list[bytes]:
        values = []
        with contextlib.suppress(FileNotFoundError):
            for key in keys:
                values.append(self._path(key).read_bytes())
        return values

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        present = [_mark_used(self._path(key)) for key in reversed(keys)]
        present.reverse()
        return present

    def delete(self, key: bytes) -> None:
        path = self._path(key)
        with self._lock_size_file() as size_fd:
            total_bytes = self._read_total(size_fd) - _file_size(path)
            path.unlink(missing_ok=True)
            _write_total(size_fd, total_bytes)

    def _path(self, key: bytes) -> Path:
        return self._folder / key[:1].hex() / f"{key.hex()}.kv"

    def _make_room(self, total_bytes: int, needed_bytes: int) -> int:
        """Evicts blocks until `needed_bytes` fit both the capacity and the disk. Returns the new total."""
        free_bytes = self._usable_disk_bytes()
        while True:
            fits_disk = needed_bytes <= max(free_bytes, 0)
            if fits_disk and total_bytes + needed_bytes <= self._capacity_bytes:
                return total_bytes
            if self._eviction_queue:
                freed_bytes = _evict(self._eviction_queue.pop())
                total_bytes -= freed_bytes
                free_bytes += freed_bytes
            else:
                total_bytes = self._scan()
                if not self._eviction_queue and not fits_disk:
                    raise OSError(errno.ENOSPC, "its disk is nearly full")

    def _usable_disk_bytes(self) -> int:
        """The result is negative if the disk is already fuller than the reserve allows."""
        disk = shutil.disk_usage(self._folder)
        if disk.total == 0:
            # Some network file systems report no size at all.
            return self._capacity_bytes
        return disk.free - min(disk.total // 10, _MAX_RESERVED_BYTES)

    def _scan(self) -> int:
        """Refills the eviction queue from the folder, and returns the true total size of the blocks."""
        files = []
        total_bytes = 0
        for path in self._folder.glob("??/*.kv"):
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                files.append(_BlockFile(stat.st_mtime_ns, str(path)))
                total_bytes += stat.st_size
        self._eviction_queue = sorted(files, reverse=True)
        return total_bytes

    def _read_total(self, size_fd: int) -> int:
        digits = os.pread(size_fd, _TOTAL_DIGITS, 0)
        return int(digits) if digits.isdigit() else self._scan()

    @contextlib.contextmanager
    def _lock_size_file(self) -> Iterator[int]:
        """Yields the file's descriptor. The folder is created each time, because somebody may have deleted it."""
        self._folder.mkdir(mode=0o770, parents=True, exist_ok=True)
        size_fd = os.open(self._folder / "size", os.O_RDWR | os.O_CREAT, 0o660)
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        try:
            while not _try_lock(size_fd):
                if time.monotonic() > deadline:
                    raise TimeoutError("another node holds the store's lock")
                time.sleep(_LOCK_RETRY_SECONDS)
            yield size_fd
        finally:
            os.close(size_fd)


def _evict(file: _BlockFile) -> int:
    """Deletes the file unless it has been used since the scan. Returns the number of bytes freed."""
    path = Path(file.path)
    try:
        stat = path.stat()
        if stat.st_mtime_ns != file.last_used_ns:
            return 0
        path.unlink()
    except FileNotFoundError:
        return 0
    return stat.st_size


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write_total(size_fd: int, total_bytes: int) -> None:
    digits = str(max(total_bytes, 0)).zfill(_TOTAL_DIGITS)
    os.pwrite(size_fd, digits.encode(), 0)


def _file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _mark_used(path: Path) -> bool:
    """Returns whether the file exists."""
    # The file system's own clock is too coarse to order blocks that are touched one after another.
    now = time.time_ns()
    try:
        os.utime(path, ns=(now, now))
    except FileNotFoundError:
        return False
    except PermissionError:
        # Only a file's owner may choose its time, but anybody who can write it may set it to the present.
        os.utime(path)
    return True
