"""Opens the store that the settings name."""

from common_engine.config import TransferSettings
from common_engine.support.errors import StartupError
from kv_store.locations import folder_at, is_redis, redis_at
from kv_store.stores.folder import FolderStore
from kv_store.stores.interface import Store
from kv_store.stores.redis import RedisStore


def open_store(settings: TransferSettings, cluster_name: str) -> Store | None:
    if settings.store is None:
        return None
    if is_redis(settings.store):
        return RedisStore(redis_at(settings.store, "--store"), cluster_name, settings.store_bytes)
    try:
        return FolderStore(folder_at(settings.store, "--store") / cluster_name / "kv", settings.store_bytes)
    except OSError as error:
        raise StartupError(
            f"Cannot use {settings.store} ({error.strerror}). Give --store a folder that you can write."
        ) from None
