"""Where blocks are kept outside any node."""

from collections.abc import Sequence
from typing import Protocol


class Store(Protocol):
    """Bytes by key, within a size limit that evicts the least recently used. Calls block, and raise OSError."""

    def put(self, key: bytes, data: bytes) -> None:
        """A reader sees all of it or none. What is larger than the whole store is not kept."""

    def get(self, keys: Sequence[bytes]) -> list[bytes]:
        """The values of the leading keys, up to the first that is missing."""

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        """Marks them as used, the first most recently, and says which are there."""

    def delete(self, key: bytes) -> None: ...
