"""Where `--state-store` keeps responses, files and batches: a folder or Redis.

A store holds records of bytes, in named collections. A record expires a fixed time after it was last written or
touched. All calls block, and raise OSError during an outage.
"""

import contextlib
import os
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from common_engine.support.errors import StartupError
from kv_store.locations import connect_redis, is_redis, parse_folder_url, redis_errors_as_os_errors
from router.config import RouterSettings

if TYPE_CHECKING:
    from redis import Redis


class Entry(NamedTuple):
    used_at: float
    name: str
    size: int


class StateStore(Protocol):
    def read(self, collection: str, name: str) -> bytes | None: ...

    def write(self, collection: str, name: str, data: bytes) -> None: ...

    def touch(self, collection: str, name: str) -> None: ...

    def delete(self, collection: str, name: str) -> None: ...

    def entries(self, collection: str) -> list[Entry]:
        """Lists the records, the least recently used first."""

    def remove_expired(self) -> None: ...


def open_state_store(settings: RouterSettings) -> StateStore | None:
    url = settings.state_store
    if url is None:
        return None
    if is_redis(url):
        client = connect_redis(url, flag="--state-store", password_file=settings.state_store_password_file)
        return RedisStateStore(client, settings.cluster_name, settings.state_seconds)
    folder = parse_folder_url(url, flag="--state-store") / settings.cluster_name / "state"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StartupError(f"Cannot use {folder} ({error.strerror}). Give --state-store a writable folder.") from None
    return FolderStateStore(folder, settings.state_seconds)


class FolderStateStore:
    """Each record is a file, whose modification time is that of its last use."""

    def __init__(self, folder: Path, lifetime: float) -> None:
        self._folder = folder
        self._lifetime = lifetime

    def read(self, collection: str, name: str) -> bytes | None:
        path = self._folder / collection / name
        try:
            return None if self._has_expired(path.stat()) else path.read_bytes()
        except FileNotFoundError:
            return None

    def write(self, collection: str, name: str, data: bytes) -> None:
        folder = self._folder / collection
        folder.mkdir(exist_ok=True)
        descriptor, temporary_name = tempfile.mkstemp(prefix=".", dir=folder)
        temporary = Path(temporary_name)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(descriptor)
            temporary.replace(folder / name)
        finally:
            temporary.unlink(missing_ok=True)

    def touch(self, collection: str, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.utime(self._folder / collection / name)

    def delete(self, collection: str, name: str) -> None:
        (self._folder / collection / name).unlink(missing_ok=True)

    def entries(self, collection: str) -> list[Entry]:
        entries = []
        for path in (self._folder / collection).glob("*"):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                if self._has_expired(status):
                    path.unlink()
                elif not path.name.startswith("."):
                    entries.append(Entry(status.st_mtime, path.name, status.st_size))
        return sorted(entries)

    def remove_expired(self) -> None:
        for collection in self._folder.iterdir():
            self.entries(collection.name)

    def _has_expired(self, status: os.stat_result) -> bool:
        return time.time() - status.st_mtime > self._lifetime


class RedisStateStore:
    """Each record is a string. A collection has two hashes, with its records' sizes and the times of their last use."""

    def __init__(self, client: "Redis", cluster_name: str, lifetime: float) -> None:
        self._client: Any = client
        self._prefix = f"baton:{{{cluster_name}}}:state:"
        self._lifetime = lifetime
        self._lifetime_ms = round(lifetime * 1000)

    @redis_errors_as_os_errors()
    def read(self, collection: str, name: str) -> bytes | None:
        data: bytes | None = self._client.get(self._record_key(collection, name))
        return data

    @redis_errors_as_os_errors()
    def write(self, collection: str, name: str, data: bytes) -> None:
        transaction = self._client.pipeline()
        transaction.set(self._record_key(collection, name), data)
        transaction.hset(self._sizes_key(collection), name, len(data))
        self._mark_used(transaction, collection, name)
        transaction.execute()

    @redis_errors_as_os_errors()
    def touch(self, collection: str, name: str) -> None:
        transaction = self._client.pipeline()
        self._mark_used(transaction, collection, name)
        transaction.execute()

    @redis_errors_as_os_errors()
    def delete(self, collection: str, name: str) -> None:
        transaction = self._client.pipeline()
        transaction.delete(self._record_key(collection, name))
        self._unlist(transaction, collection, [name])
        transaction.execute()

    @redis_errors_as_os_errors()
    def entries(self, collection: str) -> list[Entry]:
        transaction = self._client.pipeline()
        transaction.hgetall(self._sizes_key(collection))
        transaction.hgetall(self._times_key(collection))
        sizes, times = transaction.execute()
        oldest = time.time() - self._lifetime
        entries = []
        gone = []
        for name, used_at in times.items():
            if name in sizes and float(used_at) >= oldest:
                entries.append(Entry(float(used_at), name.decode(), int(sizes[name])))
            else:
                gone.append(name.decode())
        if gone:
            self._unlist(transaction, collection, gone)
            transaction.execute()
        return sorted(entries)

    def remove_expired(self) -> None:
        """Redis does this itself."""

    def _mark_used(self, transaction: Any, collection: str, name: str) -> None:
        transaction.hset(self._times_key(collection), name, time.time())
        for key in (self._record_key(collection, name), self._sizes_key(collection), self._times_key(collection)):
            transaction.pexpire(key, self._lifetime_ms)

    def _unlist(self, transaction: Any, collection: str, names: list[str]) -> None:
        transaction.hdel(self._sizes_key(collection), *names)
        transaction.hdel(self._times_key(collection), *names)

    def _record_key(self, collection: str, name: str) -> str:
        return f"{self._prefix}{collection}/{name}"

    def _sizes_key(self, collection: str) -> str:
        return f"{self._prefix}{collection}:sizes"

    def _times_key(self, collection: str) -> str:
        return f"{self._prefix}{collection}:times"
