"""Says whether two nodes compute the same KV. It depends on files' content, never on their paths."""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from common_engine.resources import cache_folder

# Named parts, such as weights and dtype, so that a mismatch can be explained.
Fingerprint = Mapping[str, str]


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def differences(ours: Fingerprint, theirs: Fingerprint) -> str:
    """Empty if the two are equal."""
    parts = sorted(part for part in {*ours, *theirs} if ours.get(part) != theirs.get(part))
    return ", ".join(f"{part} ({ours.get(part, '')[:24]} against {theirs.get(part, '')[:24]})" for part in parts)


def weights_digest(file_digests: list[str]) -> str:
    """The fingerprint's `weights`, from the SHA-256 of each weights file in the order of their names."""
    return digest_of(file_digests)


def random_weights_digest(device: str) -> str:
    """The fingerprint's `weights` under --load-format dummy. Each kind of device has its own random numbers."""
    return digest_of(f"random on {device}")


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
