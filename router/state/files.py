"""One API key's files. A file's content is stored in chunks, so that no router ever holds the whole of it."""

import io
import secrets
import time
from collections.abc import Iterator
from typing import Any

from common_engine.support.errors import RequestError, brief
from router.api.interface import Json
from router.state.records import Records

CHUNK_BYTES = 1 << 20
# No upload takes this long, so an older chunk that belongs to no file never will.
_ORPHAN_SECONDS = 3600


class FileWriter:
    """The file exists only once `finish` has written its description."""

    def __init__(self, records: Records, lifetime: float, *, is_limited: bool) -> None:
        self.num_bytes = 0
        self._records = records
        self._id = f"file-{secrets.token_hex(16)}"
        self._lifetime = lifetime
        self._is_limited = is_limited
        self._created_at = int(time.time())
        self._buffer = bytearray()
        self._num_chunks = 0

    def write(self, data: bytes) -> None:
        self.num_bytes += len(data)
        self._buffer += data
        while len(self._buffer) >= CHUNK_BYTES:
            self._write_chunk()

    def finish(self, filename: str, purpose: str) -> Json:
        """Returns OpenAI's file object."""
        if self._buffer:
            self._write_chunk()
        if self._is_limited:
            self._records.check_room(0)
        description = {
            "id": self._id,
            "object": "file",
            "bytes": self.num_bytes,
            "created_at": self._created_at,
            "expires_at": self._created_at + int(self._lifetime),
            "filename": filename,
            "purpose": purpose,
            "status": "processed",
        }
        self._records.write_json(f"file.{self._id}", {"file": description, "num_chunks": self._num_chunks})
        return description

    def discard(self) -> None:
        _delete_chunks(self._records, self._id, self._num_chunks)

    def _write_chunk(self) -> None:
        chunk = bytes(self._buffer[:CHUNK_BYTES])
        if self._is_limited:
            self._records.check_room(len(chunk))
        self._records.write(_chunk_name(self._id, self._num_chunks), chunk)
        self._num_chunks += 1
        del self._buffer[:CHUNK_BYTES]


class StoredFiles:
    def __init__(self, records: Records, lifetime: float) -> None:
        self._records = records
        self._lifetime = lifetime

    def writer(self, *, is_limited: bool = True) -> FileWriter:
        return FileWriter(self._records, self._lifetime, is_limited=is_limited)

    def remove_orphaned_chunks(self) -> None:
        """A router that dies while it writes or deletes a file leaves chunks, which count towards the key's limit."""
        old_chunks = self._records.names("chunk.", used_before=time.time() - _ORPHAN_SECONDS)
        file_ids = set(self.ids()) if old_chunks else set()
        for name in old_chunks:
            if name.split(".")[1] not in file_ids:
                self._records.delete(name)

    def ids(self) -> list[str]:
        """The oldest comes first."""
        return [name.removeprefix("file.") for name in self._records.names("file.")]

    def describe(self, file_id: str) -> Json:
        return dict(self._require(file_id)["file"])

    def delete(self, file_id: str) -> None:
        num_chunks = self._require(file_id)["num_chunks"]
        self._records.delete(f"file.{file_id}")
        _delete_chunks(self._records, file_id, num_chunks)

    def chunks(self, file_id: str) -> Iterator[bytes]:
        for index in range(self._require(file_id)["num_chunks"]):
            chunk = self._records.read(_chunk_name(file_id, index))
            if chunk is None:
                raise _not_found(file_id)
            yield chunk

    def open(self, file_id: str) -> io.BufferedReader:
        return io.BufferedReader(_ChunkReader(self.chunks(file_id)))

    def _require(self, file_id: str) -> Json:
        record = self._records.read_json(f"file.{file_id}")
        # The first chunks were written before the description, and so expire before it.
        if record is None or time.time() >= record["file"]["expires_at"]:
            raise _not_found(file_id)
        return record


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if num_bytes := self._chunk.readinto(buffer):
            return num_bytes
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)


def _chunk_name(file_id: str, index: int) -> str:
    return f"chunk.{file_id}.{index}"


def _delete_chunks(records: Records, file_id: str, num_chunks: int) -> None:
    for index in range(num_chunks):
        records.delete(_chunk_name(file_id, index))


def _not_found(file_id: str) -> RequestError:
    return RequestError(f"The file {brief(file_id)} does not exist.", status=404, code="not_found")
