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
    """Changes whenever the file is written or replaced."""
    stat = path.stat()
    # The change time gives away an edit that kept the size and the modification time.
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def file_digest(path: Path) -> str:
    """A file's SHA-256, remembered for as long as the file is untouched."""
    path = path.resolve()
    stamp = f"1 {file_stamp(path)} "
    memo = cache_folder() / "digests" / hashlib.sha256(os.fsencode(path)).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        remembered = memo.read_text()
        if remembered.startswith(stamp) and len(remembered) == len(stamp) + 64:
            return remembered.removeprefix(stamp)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with contextlib.suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(stamp + digest)
    return digest
