"""What a node and its workers say to each other."""

from typing import Any, NamedTuple


class Call(NamedTuple):
    id: int | None  # None wants no reply
    method: str
    arguments: tuple[Any, ...]


class Reply(NamedTuple):
    id: int
    value: Any = None
    error: BaseException | None = None


class Crash(NamedTuple):
    """A step has failed in one worker. The others may be waiting for it, so none can go on."""

    message: str
    traceback: str  # empty if the message says all that the user needs


class Inheritance(NamedTuple):
    """What the workers share, with descriptors that each has inherited."""

    rendezvous: int  # a listening socket on loopback, at which they find each other
    port: int
    staging: int  # memory, through which whole blocks pass to the node and back
    staging_bytes: int
