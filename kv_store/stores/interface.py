"""The interface of a store, which keeps KV blocks outside any node, and the opening of the one that `--store` names."""

from collections.abc import Sequence
from typing import Protocol

from common_engine.config import TransferSettings
from common_engine.support.errors import StartupError
from kv_store.locations import connect_redis, is_redis, parse_folder_url
from kv_store.stores.folder import FolderStore
from kv_store.stores.redis import RedisStore


class Store(Protocol):
    """A key-value store with a size limit and LRU eviction. Its calls block, and raise OSError when it fails."""

    def put(self, key: bytes, data: bytes) -> None:
        """A reader sees the whole value or none of it. A value that is larger than the whole store is dropped."""

    def get(self, keys: Sequence[bytes]) -> list[bytes]:
        """Returns the values in order, up to the first key that is missing."""

    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        """Marks the keys as used, and returns which of them are present.

        The first key counts as the most recently used, so that a cached prefix is evicted from its end.
        """

    def delete(self, key: bytes) -> None: ...


def open_store(settings: TransferSettings, cluster_name: str) -> Store | None:
    url = settings.store
    if url is None:
        return None
    if is_redis(url):
        return RedisStore(connect_redis(url, flag="--store"), cluster_name, settings.store_bytes)
    folder = parse_folder_url(url, flag="--store") / cluster_name / "kv"
    try:
        return FolderStore(folder, settings.store_bytes)
    except OSError as error:
        raise StartupError(f"Cannot use {url} ({error.strerror}). Give --store a folder that you can write.") from None
