"""How routers find nodes."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, fields
from typing import Literal, NoReturn, Protocol

log = logging.getLogger("baton.directory")

Role = Literal["prefill", "decode"]
HEARTBEAT_SECONDS = 1.0
LISTED_SECONDS = 10 * HEARTBEAT_SECONDS
_RECORD_VERSION = 1
# It is asked each time, as a directory that has lost its content may settle on another. The earlier ones
# then follow, after spaces, and any in common will do: not everyone hears of the change at once.
ClusterToken = Callable[[], str]


@dataclass(frozen=True)
class Member:
    id: str
    role: Role
    address: str
    start_id: str  # new each time the node starts

    def to_json(self) -> str:
        return json.dumps({"version": _RECORD_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, data: bytes) -> "Member | None":
        """None for a record that is torn or foreign, which must not hide the others."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            if (record := json.loads(data))["version"] == _RECORD_VERSION:
                return cls(**{field.name: record[field.name] for field in fields(cls)})
        return None


class Directory(Protocol):
    """The calls block, and raise OSError when the directory cannot be reached."""

    def announce(self, member: Member) -> None:
        """Lists a member for a few heartbeats."""

    def withdraw(self, member: Member) -> None: ...

    def members(self) -> list[Member]: ...

    def shared_token(self) -> str:
        """The cluster token of those who were given none. Only the first call blocks."""

    def get(self, key: str) -> str | None:
        """The value of an entry that has not expired."""

    def put(self, key: str, value: str, seconds: float) -> None:
        """Sets an entry, which expires after that long."""

    def lease(self, key: str, value: str, seconds: float) -> str:
        """Like `put`, unless the entry has another value. Returns the value that the entry has afterwards."""


async def keep_asking(call: Callable[[], Awaitable[object]], seconds: float, consequence: str) -> NoReturn:
    """Repeats a call to the directory, with one warning for each cause of an outage."""
    causes: set[str] = set()
    while True:
        try:
            await call()
            causes.clear()
        except OSError as error:
            if str(error) not in causes:
                log.warning(f"Cannot reach the directory ({error}). {consequence}")
            causes.add(str(error))
        await asyncio.sleep(seconds)
