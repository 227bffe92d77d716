"""A cache of packed weights on disk. Processes that map the same entry hold one copy of it, in the page cache.

An entry is one file with all of a worker's matrices, in the order in which its model creates them. Each starts at a
multiple of 4,096 bytes. A trailer holds the matrices' checksum, the format's version and the matrices' size in bytes.
This needs no torch.
"""

import contextlib
import fcntl
import logging
import mmap
import os
import shutil
import struct
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Protocol

import numpy as np
import numpy.typing as npt

from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv
from common_engine.support.resources import cache_folder
from common_engine.support.sizes import format_size

log = logging.getLogger("baton.engine")

Bytes = npt.NDArray[np.uint8]
# This writes a packed matrix to an address.
Pack = Callable[[int], None]

_FORMAT_VERSION = 1
_TRAILER = struct.Struct("<QQQ")
_ALIGNMENT = 4096
_HUGE_PAGE = 2 << 20
# The cache may take this share of the disk space that would be free without it. Other programs need the rest.
_MAX_DISK_SHARE = 0.5
# A process that waits this long for another to write an entry goes on with a copy of its own.
_MAX_WAIT_SECONDS = 900
_POLL_SECONDS = 0.02


class CachedWeights(Protocol):
    def next_matrix(self, size: int, pack: Pack) -> Bytes | None:
        """Returns the model's next packed matrix, or None if the caller must keep it in memory of its own."""


class WeightCache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.folder = cache_folder() / "packed-weights"

    def has(self, key: str) -> bool:
        return os.access(self._path_of(key), os.R_OK)

    def capacity(self) -> int:
        """Returns the bytes that all the entries may take, which is 0 if none can be written."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            disk_bytes = shutil.disk_usage(self.folder).free + sum(map(_bytes_on_disk, self._stat_entries().values()))
        except OSError:
            return 0
        return min(self._max_bytes, int(_MAX_DISK_SHARE * disk_bytes)) if os.access(self.folder, os.W_OK) else 0

    @contextlib.contextmanager
    def open(self, key: str, expected_bytes: int) -> Iterator[CachedWeights | None]:
        """Yields the entry for one load of a model, and writes it if it is new. Yields None if it cannot be kept."""
        with contextlib.ExitStack() as cleanup:
            try:
                entry = self._open_entry(key, expected_bytes, cleanup)
            except OSError as error:
                _warn_not_cached(self.folder, error)
                entry = None
            yield entry
            if entry:
                entry.finish()

    def _open_entry(self, key: str, expected_bytes: int, cleanup: contextlib.ExitStack) -> "_Reader | _Writer":
        self._delete_abandoned_entries()
        path = self._path_of(key)
        if reader := _Reader.open(path):
            return reader
        capacity = self.capacity()
        if expected_bytes > capacity:
            raise OSError(f"they take {format_size(expected_bytes)}, for which there is no writable space")
        lock_file = cleanup.enter_context((self.folder / "lock").open("a"))
        _wait_for_lock(lock_file, key)
        if reader := _Reader.open(path):
            lock_file.close()
            return reader
        if path.exists():
            log.warning(f"{path} is damaged or of another version, so the weights are packed again.")
        self._evict(capacity - expected_bytes)
        cleanup.callback(self._evict, capacity)
        return cleanup.enter_context(contextlib.closing(_Writer(path, capacity)))

    def _path_of(self, key: str) -> Path:
        return self.folder / f"{key}.weights"

    def _stat_entries(self) -> dict[Path, os.stat_result]:
        """This includes the unfinished ones, whose names go on after `.weights`."""
        stats = {}
        for path in self.folder.glob("*.weights*"):
            with contextlib.suppress(OSError):
                stats[path] = path.stat()
        return stats

    def _delete_abandoned_entries(self) -> None:
        """A writer holds a lock on its unfinished entry, so one that can be locked was left by a process that died."""
        for path in self.folder.glob("*.weights.*"):
            with contextlib.suppress(OSError), path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()

    def _evict(self, max_bytes: int) -> None:
        """Deletes the entries that were used longest ago. A process that has mapped one keeps it until it exits."""
        total_bytes = 0
        for path, stat in sorted(self._stat_entries().items(), key=lambda entry: entry[1].st_mtime, reverse=True):
            total_bytes += _bytes_on_disk(stat)
            is_being_written = path.suffix != ".weights"
            if total_bytes > max_bytes and not is_being_written:
                with contextlib.suppress(OSError):
                    path.unlink()


class _Reader:
    def __init__(self, path: Path, data: Bytes) -> None:
        self._path = path
        self._data = data
        self._offset = 0
        self._is_finished = False

    @classmethod
    def open(cls, path: Path) -> "_Reader | None":
        """Returns None if the entry is missing, damaged or of another version."""
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size - _TRAILER.size
                if size <= 0 or size % _ALIGNMENT:
                    return None
                stored_trailer = os.pread(file.fileno(), _TRAILER.size, size)
                data = _map(file, size)
        except FileNotFoundError:
            return None
        # This also reads the whole entry into memory, so that the first requests do not wait for the disk.
        if stored_trailer != _trailer_of(data):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # Eviction goes by this time.
        log.info(f"Mapping the packed weights in {path}.")
        return cls(path, data)

    def next_matrix(self, size: int, pack: Pack) -> Bytes | None:
        if self._is_finished:
            return None
        start = self._offset
        self._offset += _aligned(size)
        if self._offset > len(self._data):
            raise self._mismatch()
        return self._data[start : start + size]

    def finish(self) -> None:
        self._is_finished = True
        if self._offset != len(self._data):
            raise self._mismatch()

    def _mismatch(self) -> StartupError:
        return StartupError(f"{self._path} does not hold this model's weights. Delete it, and start again.")


class _Writer:
    """It maps the file before it is written, so the process that packs the weights shares them too."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.")
        self._file = os.fdopen(descriptor, "r+b")
        self._unfinished_path = Path(name)
        self._offset = 0
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._file.truncate(max_bytes)
            self._data = _map(self._file, max_bytes)
        except OSError:
            self.close()
            raise

    def next_matrix(self, size: int, pack: Pack) -> Bytes | None:
        if self._file.closed:
            return None
        try:
            return self._append(size, pack)
        except OSError as error:
            self._give_up(error)
            return None

    def finish(self) -> None:
        if self._file.closed or not self._offset:
            return
        try:
            self._file.truncate(self._offset)
            self._file.seek(self._offset)
            self._file.write(_trailer_of(self._data[: self._offset]))
            self._file.flush()
            # After a power cut, a file that was renamed without this could hold zeros.
            os.fsync(self._file.fileno())
            self._unfinished_path.replace(self._path)
        except OSError as error:
            self._give_up(error)

    def close(self) -> None:
        """The matrices that were returned stay valid, even if the file is deleted."""
        with contextlib.suppress(OSError):
            self._file.close()
        self._unfinished_path.unlink(missing_ok=True)

    def _append(self, size: int, pack: Pack) -> Bytes:
        start = self._offset
        self._offset += _aligned(size)
        if self._offset + _TRAILER.size > len(self._data):
            raise OSError("they are larger than the space for them")
        packed = np.empty(size, np.uint8)
        pack(packed.ctypes.data)
        matrix = self._data[start : start + size]
        # A read through the mapping puts huge pages in the page cache, which the write then fills. Writing through
        # the mapping would end the process with SIGBUS if the disk is full.
        _touch_huge_pages(matrix)
        self._file.seek(start)
        self._file.write(packed.data)
        self._file.flush()
        return matrix

    def _give_up(self, error: OSError) -> None:
        _warn_not_cached(self._path.parent, error)
        self.close()


def _wait_for_lock(lock_file: IO[str], key: str) -> None:
    """Each key locks a byte of its own, so that different entries are written at the same time."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(key[:7], 16))
            return
        except (BlockingIOError, PermissionError):
            time.sleep(_POLL_SECONDS)
    raise OSError(f"another process has been writing them for {_MAX_WAIT_SECONDS} s")


def _map(file: IO[bytes], size: int) -> Bytes:
    mapping = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def _trailer_of(data: Bytes) -> bytes:
    """The checksum is one CRC over the sums of the 4 KiB pages. A CRC over every byte would slow a start."""
    page_sums = data.view(np.uint64).reshape(-1, _ALIGNMENT // 8).sum(axis=1)
    return _TRAILER.pack(zlib.crc32(page_sums.data), _FORMAT_VERSION, len(data))


def _touch_huge_pages(data: Bytes) -> None:
    data[::_HUGE_PAGE].sum()
    data[-1:].sum()


def _bytes_on_disk(stat: os.stat_result) -> int:
    """An unfinished entry is a sparse file, so what counts is the blocks that it takes."""
    return min(stat.st_size, stat.st_blocks * 512)


def _aligned(size: int) -> int:
    return cdiv(size, _ALIGNMENT) * _ALIGNMENT


def _warn_not_cached(folder: Path, error: OSError) -> None:
    log.warning(f"The packed weights are not kept in {folder} ({error}), so this process holds a copy of its own.")
