"""A directory in a folder, with a file for each node. It needs no server."""

import contextlib
import fcntl
import os
import secrets
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from common_engine.protocol.membership import LISTED_SECONDS, Member

_KEPT_SECONDS = 3600


class FolderDirectory:
    def __init__(self, root: Path, cluster_name: str) -> None:
        self._folder = root / cluster_name
        self._token: str | None = None
        self._make_folder()

    def announce(self, member: Member) -> None:
        with self._draft(member.to_json()) as draft:
            draft.replace(self._path(member))

    def withdraw(self, member: Member) -> None:
        self._path(member).unlink(missing_ok=True)

    def members(self) -> list[Member]:
        found = []
        for path in sorted(self._folder.glob("*.node")):
            # A file may vanish or be foreign, and must not hide the others.
            with contextlib.suppress(OSError):
                age = time.time() - path.stat().st_mtime
                if age > _KEPT_SECONDS:
                    path.unlink()
                elif age < LISTED_SECONDS and (member := Member.from_json(path.read_bytes())):
                    found.append(member)
        return found

    def shared_token(self) -> str:
        self._token = self._token or self._agree_on_token()
        return self._token

    def get(self, key: str) -> str | None:
        try:
            expires, _, value = (self._folder / f"{key}.entry").read_text().partition(" ")
            return value if time.time() < float(expires) else None
        except (FileNotFoundError, ValueError):
            return None

    def put(self, key: str, value: str, seconds: float) -> None:
        with self._draft(f"{time.time() + seconds} {value}") as draft:
            draft.replace(self._folder / f"{key}.entry")

    def lease(self, key: str, value: str, seconds: float) -> str:
        holder = self.get(key)
        if holder is None:
            # Renewals take no lock, so a process that is frozen during one holds up nobody.
            self._make_folder()
            with (self._folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                holder = self.get(key) or value
                self.put(key, holder, seconds)
        elif holder == value:
            self.put(key, value, seconds)
        return holder

    def _agree_on_token(self) -> str:
        """Only the user who made it can read it."""
        path = self._folder / "token"
        # A link fails if the name is taken, so processes that start together agree.
        with self._draft(secrets.token_urlsafe(32)) as draft, contextlib.suppress(FileExistsError):
            draft.chmod(0o600)
            os.link(draft, path)
        return path.read_text().strip()

    def _path(self, member: Member) -> Path:
        return self._folder / f"{member.start_id}.node"

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o770, parents=True, exist_ok=True)

    @contextlib.contextmanager
    def _draft(self, text: str) -> Iterator[Path]:
        """A finished file to be given its name in one step, so that no reader sees half of it."""
        self._make_folder()
        with tempfile.TemporaryDirectory(dir=self._folder) as private:
            draft = Path(private) / "draft"
            draft.write_text(text)
            yield draft
