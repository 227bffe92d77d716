"""A directory in a folder, which needs no server. Each node has a file, whose age is that of its last heartbeat."""

import collections
import contextlib
import fcntl
import json
import os
import secrets
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TextIO

from common_engine.protocol.membership import MEMBER_TTL_SECONDS, Member

# A node that was killed leaves its file behind, and readers delete it at this age.
_DELETE_AFTER_SECONDS = 3600
_SWEEP_SECONDS = 600.0


class FolderDirectory:
    def __init__(self, root: Path, cluster_name: str) -> None:
        self._folder = root / cluster_name
        self._token: str | None = None
        self._next_sweep_at = time.monotonic() + _SWEEP_SECONDS
        self._make_folder()

    def announce(self, member: Member) -> None:
        with self._temporary_file(member.to_json()) as temporary:
            temporary.replace(self._member_path(member))

    def withdraw(self, member: Member) -> None:
        self._member_path(member).unlink(missing_ok=True)

    def members(self) -> list[Member]:
        members = []
        for path in sorted(self._folder.glob("*.node")):
            # A file may vanish or be unreadable, and that must not hide the others.
            with contextlib.suppress(OSError):
                age = time.time() - path.stat().st_mtime
                if age > _DELETE_AFTER_SECONDS:
                    path.unlink()
                elif age < MEMBER_TTL_SECONDS:
                    members.append(Member.from_json(path.read_bytes()))
        return [member for member in members if member is not None]

    def shared_token(self) -> str:
        if not self._token:
            self._token = self._agree_on_token()
        return self._token

    def get(self, key: str) -> str | None:
        try:
            return _unexpired(self._entry_path(key).read_text())
        except FileNotFoundError:
            return None

    def put(self, key: str, value: str, seconds: float) -> None:
        expires_at = time.time() + seconds
        with self._temporary_file(f"{expires_at} {value}") as temporary:
            temporary.replace(self._entry_path(key))
        if time.monotonic() >= self._next_sweep_at:
            self._next_sweep_at = time.monotonic() + _SWEEP_SECONDS
            threading.Thread(target=self.remove_expired_entries, daemon=True).start()

    def remove_expired_entries(self) -> None:
        for path in (self._folder / "entries").glob("*"):
            with contextlib.suppress(OSError):
                if self.get(path.name) is None:
                    path.unlink()

    def lease(self, key: str, value: str, seconds: float) -> str:
        holder = self.get(key)
        if holder is None:
            with self._locked("lock"):
                holder = self.get(key) or value
                self.put(key, holder, seconds)
        elif holder == value:
            # A renewal takes no lock, so a process that is frozen during one holds up nobody.
            self.put(key, value, seconds)
        return holder

    def increment(
        self, key: str, amounts: Mapping[str, int], stale_names: Collection[str], seconds: float
    ) -> dict[str, int]:
        # Every request of a key with limits comes here, and a rename would cost it more than all the rest.
        with self._locked(f"{key}.counts") as file:
            counts = collections.Counter[str](json.loads(_unexpired(file.readline()) or "{}"))
            counts.update(amounts)
            kept = {name: count for name, count in counts.items() if name not in stale_names}
            # The file is not truncated, so a process that is killed here leaves either the old line or the new one.
            os.pwrite(file.fileno(), f"{time.time() + seconds} {json.dumps(kept)}\n".encode(), 0)
        return kept

    @contextlib.contextmanager
    def _locked(self, name: str) -> Iterator[TextIO]:
        self._make_folder()
        with os.fdopen(os.open(self._folder / name, os.O_RDWR | os.O_CREAT, 0o666), "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def _agree_on_token(self) -> str:
        """Creates the token file unless it exists, and returns its content. Only the file's owner can read it."""
        path = self._folder / "token"
        token = secrets.token_urlsafe(32)
        # Unlike a rename, a link fails if the name is taken, so processes that start together agree.
        with self._temporary_file(token, mode=0o600) as temporary, contextlib.suppress(FileExistsError):
            os.link(temporary, path)
        return path.read_text().strip()

    def _member_path(self, member: Member) -> Path:
        return self._folder / f"{member.start_id}.node"

    def _entry_path(self, key: str) -> Path:
        return self._folder / "entries" / key

    def _make_folder(self) -> None:
        # There can be thousands of entries, which would slow down every listing of the members.
        entries = self._folder / "entries"
        if entries.is_dir():
            return
        self._folder.mkdir(mode=0o770, parents=True, exist_ok=True)
        entries.mkdir(mode=0o770, exist_ok=True)

    @contextlib.contextmanager
    def _temporary_file(self, text: str, mode: int = 0o666) -> Iterator[Path]:
        """Yields a complete file for the caller to move into place, so that no reader sees half of it."""
        self._make_folder()
        path = self._folder / f"{secrets.token_hex(8)}.tmp"
        try:
            with open(path, "x", opener=partial(os.open, mode=mode)) as file:
                file.write(text)
            yield path
        finally:
            path.unlink(missing_ok=True)


def _unexpired(entry: str) -> str | None:
    """Returns the value that follows an entry's time of expiry, unless that has passed or the entry is damaged."""
    expires_at, _, value = entry.partition(" ")
    try:
        return value if time.time() < float(expires_at) else None
    except ValueError:
        return None
