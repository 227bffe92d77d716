"""Cluster membership: the directory, through which routers discover nodes, and the token that callers must show.

kv_store/directory has the implementations of `Directory`.
"""

import asyncio
import json
import logging
import re
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Literal, NoReturn, Protocol

from common_engine.config import RoleMode
from common_engine.support.errors import StartupError

log = logging.getLogger("baton.directory")

Role = Literal["encode", "prefill", "decode"]
HEARTBEAT_SECONDS = 1.0
# The directory lists a node for this long after its last heartbeat.
MEMBER_TTL_SECONDS = 10 * HEARTBEAT_SECONDS
_RECORD_VERSION = 1

# This returns the cluster token. Call it for each use, because the token changes when its file does, or when a
# directory loses its content. Not every process hears of a change at once, so the result also lists recent tokens,
# after spaces, and two processes trust each other if they have any token in common.
ClusterToken = Callable[[], str]
_TOKEN_REREAD_SECONDS = 1.0
# Kubernetes takes a minute or two to update a mounted Secret, and does so at a different moment on each machine.
_TOKEN_OVERLAP_SECONDS = 300.0


@dataclass(frozen=True)
class Member:
    """A node's record in the directory. Adjacent releases read each other's records, so the field names are fixed."""

    id: str
    role: Role
    address: str
    start_id: str  # This is new each time the node starts, while `id` may stay the same.

    def to_json(self) -> str:
        return json.dumps({"version": _RECORD_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, data: bytes) -> "Member | None":
        """Returns None for a record that is damaged or of another version, so that it cannot hide the others."""
        try:
            record = json.loads(data)
            if record["version"] != _RECORD_VERSION:
                return None
            return cls(**{field.name: record[field.name] for field in fields(cls)})
        except (ValueError, KeyError, TypeError):
            return None


class Directory(Protocol):
    """Service discovery, and a few shared entries that expire. Calls block, and raise OSError during an outage."""

    def announce(self, member: Member) -> None:
        """Sends a heartbeat, which lists the member for MEMBER_TTL_SECONDS."""

    def withdraw(self, member: Member) -> None: ...

    def members(self) -> list[Member]: ...

    def shared_token(self) -> str:
        """Returns the `ClusterToken` of the processes that were given none. Only the first call blocks."""

    def get(self, key: str) -> str | None:
        """Returns an entry's value, or None if it is missing or has expired."""

    def put(self, key: str, value: str, seconds: float) -> None:
        """Sets an entry that expires after `seconds`."""

    def lease(self, key: str, value: str, seconds: float) -> str:
        """Acts like `put`, unless the entry holds another value. Returns the value that it holds afterwards."""

    def increment(
        self, key: str, amounts: Mapping[str, int], stale_names: Collection[str], seconds: float
    ) -> dict[str, int]:
        """Adds to a group of named counters and removes the stale ones, in one atomic step. Returns the whole group.

        The group expires `seconds` after its last change.
        """


async def poll_directory(
    call: Callable[[], Awaitable[object]], interval: Callable[[], float], consequence: str
) -> NoReturn:
    """Repeats a call to the directory. In an outage, it logs each cause once, with `consequence`."""
    logged_causes: set[str] = set()
    while True:
        try:
            await call()
            logged_causes.clear()
        except OSError as error:
            if str(error) not in logged_causes:
                log.warning(f"Cannot reach the directory ({error}). {consequence}")
                logged_causes.add(str(error))
        await asyncio.sleep(interval())


class TokenFile:
    """A `ClusterToken` in a file that may change while the cluster runs. A replaced token stays valid for a while."""

    def __init__(self, path: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._path = path
        self._clock = clock
        self._token = self._read()
        self._read_at = clock()
        self._expiry_by_old_token: dict[str, float] = {}

    def __call__(self) -> str:
        now = self._clock()
        if now - self._read_at >= _TOKEN_REREAD_SECONDS:
            self._reload(now)
        return " ".join([self._token, *self._expiry_by_old_token])

    def _reload(self, now: float) -> None:
        self._read_at = now
        try:
            token = self._read()
        except StartupError:
            # The file may be missing or empty while it is being replaced.
            token = self._token
        if token != self._token:
            self._expiry_by_old_token[self._token] = now + _TOKEN_OVERLAP_SECONDS
            self._token = token
        self._expiry_by_old_token = {old: expiry for old, expiry in self._expiry_by_old_token.items() if expiry > now}

    def _read(self) -> str:
        try:
            token = self._path.read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise StartupError(f"Cannot read {self._path}: {error.strerror}. Check --cluster-token-file.") from None
        if not re.fullmatch(r"[!-~]+", token):
            raise StartupError(f"{self._path} must hold one token of printable ASCII with no spaces.")
        return token


def possible_roles(first_role: Role, mode: RoleMode) -> set[Role]:
    """Returns the pools whose work a node can do, if it starts in this one."""
    return {"prefill", "decode"} if mode == "auto" and first_role != "encode" else {first_role}
