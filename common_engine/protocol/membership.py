"""How routers find nodes."""

from dataclasses import dataclass
from typing import Literal, Protocol

Role = Literal["prefill", "decode"]
HEARTBEAT_SECONDS = 2.0


@dataclass(frozen=True)
class Member:
    id: str
    role: Role
    address: str
    start_id: str  # new each time the node starts


class Directory(Protocol):
    """The calls block, and raise OSError when the directory cannot be reached."""

    def announce(self, member: Member) -> None:
        """Lists a member for a few heartbeats."""

    def withdraw(self, member: Member) -> None: ...

    def members(self) -> list[Member]: ...

    def shared_token(self) -> str:
        """The cluster token of those who were given none."""
