"""One API key's records in the state store, within its limit of bytes, and the version of their format."""

import math
import re
import time

import orjson

from common_engine.support.errors import RequestError
from common_engine.support.sizes import format_size
from router.api.interface import Json
from router.state.stores import Entry, StateStore

FORMAT_VERSION = 1
# Each record counts as at least this large, which bounds their number, and so the time that it takes to list them.
_MIN_RECORD_BYTES = 16 << 10
# A router sees what the others have written only when it counts the records again.
_RECOUNT_SECONDS = 30.0
_MIN_RECOUNT_SECONDS = 1.0
_SHARE_LEFT_BY_EVICTION = 0.9
_NAME = re.compile(r"[\w-][\w.-]{0,199}", re.ASCII)


def encode_record(fields: Json) -> bytes:
    return orjson.dumps({"version": FORMAT_VERSION, **fields})


def decode_record(data: bytes) -> Json:
    try:
        fields = dict(orjson.loads(data))
        version = fields.pop("version")
    except (ValueError, TypeError, KeyError):
        raise RequestError("A stored record is damaged.", status=500, code="unreadable_state") from None
    if version != FORMAT_VERSION:
        message = f"A stored record has the format version {version}, which needs a later release of Baton."
        raise RequestError(message, status=500, code="unreadable_state")
    return fields


class Records:
    """A collection in the store. Its calls block, like the store's."""

    def __init__(self, store: StateStore, collection: str, max_bytes: int) -> None:
        self._store = store
        self._collection = collection
        self._max_bytes = max_bytes
        self._used_bytes = 0
        self._counted_at = -math.inf

    def read(self, name: str) -> bytes | None:
        """The name may come from a client, so one that could lead out of the collection finds nothing."""
        return self._store.read(self._collection, name) if _NAME.fullmatch(name) else None

    def read_json(self, name: str) -> Json | None:
        data = self.read(name)
        return None if data is None else decode_record(data)

    def write(self, name: str, data: bytes) -> None:
        """It does not enforce the limit. Call `check_room` or `make_room` first."""
        self._store.write(self._collection, name, data)
        self._used_bytes += max(len(data), _MIN_RECORD_BYTES)

    def write_json(self, name: str, fields: Json) -> None:
        self.write(name, encode_record(fields))

    def touch(self, name: str) -> None:
        self._store.touch(self._collection, name)

    def delete(self, name: str) -> None:
        self._store.delete(self._collection, name)
        self._counted_at = -math.inf

    def names(self, prefix: str, used_before: float = math.inf) -> list[str]:
        """Returns the names that begin with this, the least recently used first."""
        return [entry.name for entry in self._count() if entry.name.startswith(prefix) and entry.used_at < used_before]

    def check_room(self, size: int) -> None:
        if not self._has_room(size):
            message = f"The API key's files fill its {format_size(self._max_bytes)} (--state-size). Delete some."
            raise RequestError(message, status=413, code="state_full")

    def make_room(self, size: int) -> bool:
        """Deletes the least recently used records if it must. Returns False if one of this size can never fit."""
        if size > self._max_bytes:
            return False
        if not self._has_room(size):
            for entry in self._count():
                if self._used_bytes + size <= _SHARE_LEFT_BY_EVICTION * self._max_bytes:
                    break
                self._store.delete(self._collection, entry.name)
                self._used_bytes -= max(entry.size, _MIN_RECORD_BYTES)
        return True

    def _has_room(self, size: int) -> bool:
        size = max(size, _MIN_RECORD_BYTES)
        seems_full = self._used_bytes + size > self._max_bytes
        if time.monotonic() - self._counted_at > (_MIN_RECOUNT_SECONDS if seems_full else _RECOUNT_SECONDS):
            self._count()
        return self._used_bytes + size <= self._max_bytes

    def _count(self) -> list[Entry]:
        entries = self._store.entries(self._collection)
        self._used_bytes = sum(max(entry.size, _MIN_RECORD_BYTES) for entry in entries)
        self._counted_at = time.monotonic()
        return entries
