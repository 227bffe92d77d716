"""How routers find nodes."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from typing import Literal, Protocol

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
