"""SHA-256 digests of JSON values and of files."""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from common_engine.support.resources import cache_folder


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_stamp(path: Path) -> str:
    """Returns a text that changes whenever the file is written or replaced."""
    stat = path.stat()
    # The change time reveals an edit that kept the size and the modification time.
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def file_digest(path: Path) -> str:
    """Returns a file's SHA-256, which is cached on disk for as long as the file is unchanged."""
    path = path.resolve()
    stamp = f"1 {file_stamp(path)} "
    cache_file = cache_folder() / "digests" / hashlib.sha256(os.fsencode(path)).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        cached = cache_file.read_text()
        if cached.startswith(stamp) and len(cached) == len(stamp) + 64:
            return cached.removeprefix(stamp)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with contextlib.suppress(OSError):
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        cache_file.write_text(stamp + digest)
    return digest
