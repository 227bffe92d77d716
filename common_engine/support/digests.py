"""SHA-256 digests of JSON values and of files."""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common_engine.support.resources import cache_folder

# A network volume or an NVMe disk needs about this many reads at once to reach its full speed.
NUM_READER_THREADS = 8


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_stamp(path: Path) -> str:
    """Returns a text that changes whenever the file is written or replaced."""
    stat = path.stat()
    # The change time reveals an edit that kept the size and the modification time.
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def file_digest(path: Path) -> str:
    """Returns a file's SHA-256, which is cached on disk for as long as the file is unchanged."""
    digest = cached_digest(path)
    if digest is None:
        stamp = file_stamp(path)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        remember_digest(path, digest, stamp)
    return digest


def file_digests(paths: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor(NUM_READER_THREADS) as pool:
        return list(pool.map(file_digest, paths))


def cached_digest(path: Path) -> str | None:
    prefix = f"1 {file_stamp(path)} "
    with contextlib.suppress(OSError, ValueError):
        cached = _cache_file(path).read_text()
        if cached.startswith(prefix) and len(cached) == len(prefix) + 64:
            return cached.removeprefix(prefix)
    return None


def remember_digest(path: Path, digest: str, stamp: str) -> None:
    """`stamp` is the file's `file_stamp` from when it had this digest."""
    with contextlib.suppress(OSError):
        _cache_file(path).parent.mkdir(parents=True, exist_ok=True)
        _cache_file(path).write_text(f"1 {stamp} {digest}")


def _cache_file(path: Path) -> Path:
    return cache_folder() / "digests" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
