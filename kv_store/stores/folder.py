"""A store in a folder that several nodes may share: a file for each block, whose time is that of its last use.

Writers take turns under a lock on the file `size`, which holds the total of the blocks' sizes.
"""

import contextlib
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

# A writer that froze while it held the lock must not hang the others.
_LOCK_SECONDS = 2.0
_DIGITS = 20
# A tenth of the disk stays free, or this many bytes if that is less.
_MOST_RESERVED_BYTES = 1 << 30


class FolderStore:
    def __init__(self, folder: Path, capacity: int) -> None:
        self._folder = folder
        self._capacity = capacity
        self._victims: list[tuple[int, str]] = []  # from the last scan, the oldest at the end
        with contextlib.suppress(TimeoutError), self._locked() as size_file:
            _write_total(size_file, self._make_room(self._scan(), 0))

    def put(self, key: bytes, data: bytes) -> None:
        if len(data) > self._capacity:
            return
        path = self._path(key)
        draft = self._folder / "draft"
        with self._locked() as size_file:
            total = self._make_room(self._read_total(size_file), len(data))
            # Counted first: after a crash the total is too high, which the next scan mends.
            _write_total(size_file, total + len(data))
            try:
                path.parent.mkdir(mode=0o770, exist_ok=True)
                draft.write_bytes(data)
                _mark_used(draft)
                replaced = _size_of(path)
                draft.replace(path)
                total += len(data) - replaced
            finally:
                draft.unlink(missing_ok=True)
                _write_total(size_file, total)

    def get(self, keys: Sequence[bytes]) -> list[bytes]:
        values = []
        with contextlib.suppress(FileNotFoundError):
            for key in keys:
                values.append(self._path(key).read_bytes())
        return values

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return [_mark_used(self._path(key)) for key in reversed(keys)][::-1]

    def delete(self, key: bytes) -> None:
        with self._locked() as size_file:
            total = self._read_total(size_file) - _size_of(self._path(key))
            self._path(key).unlink(missing_ok=True)
            _write_total(size_file, total)

    def _path(self, key: bytes) -> Path:
        return self._folder / key[:1].hex() / f"{key.hex()}.kv"

    def _make_room(self, total: int, needed: int) -> int:
        """Evicts until `needed` bytes fit both the capacity and the disk, and returns the new total."""
        disk = shutil.disk_usage(self._folder)
        # Some network file systems report no size at all.
        spare = disk.free - min(disk.total // 10, _MOST_RESERVED_BYTES) if disk.total else self._capacity
        while total + needed > self._capacity or needed > max(spare, 0):
            if not self._victims:
                total = self._scan()
                if not self._victims and needed > max(spare, 0):
                    raise OSError(errno.ENOSPC, "its disk is nearly full")
                continue
            used, path = self._victims.pop()
            try:
                if (stat := os.stat(path)).st_mtime_ns == used:  # noqa: PTH116
                    os.unlink(path)  # noqa: PTH108
                    total -= stat.st_size
                    spare += stat.st_size
            except FileNotFoundError:
                pass
        return total

    def _scan(self) -> int:
        """Lists the blocks by age, and returns their true total."""
        found = []
        total = 0
        for path in self._folder.glob("??/*.kv"):
            with contextlib.suppress(FileNotFoundError):
                stat = path.stat()
                found.append((stat.st_mtime_ns, str(path)))
                total += stat.st_size
        self._victims = sorted(found, reverse=True)
        return total

    def _read_total(self, size_file: int) -> int:
        digits = os.pread(size_file, _DIGITS, 0)
        return int(digits) if digits.isdigit() else self._scan()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        self._folder.mkdir(mode=0o770, parents=True, exist_ok=True)
        size_file = os.open(self._folder / "size", os.O_RDWR | os.O_CREAT, 0o660)
        deadline = time.monotonic() + _LOCK_SECONDS
        try:
            while not _try_lock(size_file):
                if time.monotonic() > deadline:
                    raise TimeoutError("another node holds the store's lock")
                time.sleep(0.0005)
            yield size_file
        finally:
            os.close(size_file)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write_total(size_file: int, total: int) -> None:
    os.pwrite(size_file, b"%0*d" % (_DIGITS, max(total, 0)), 0)


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def _mark_used(path: Path) -> bool:
    try:
        os.utime(path, ns=(time.time_ns(),) * 2)
    except FileNotFoundError:
        return False
    except PermissionError:  # only a file's owner may name its time
        os.utime(path)
    return True
