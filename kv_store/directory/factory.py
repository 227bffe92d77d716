"""Opens the directory that the settings name."""

from pathlib import Path

from common_engine.config import ClusterSettings
from common_engine.protocol.membership import ClusterToken, Directory
from common_engine.protocol.token_file import TokenFile
from common_engine.support.errors import StartupError
from common_engine.support.resources import cache_folder
from kv_store.directory.folder import FolderDirectory
from kv_store.directory.redis import RedisDirectory
from kv_store.locations import folder_at, is_redis, redis_at


def open_directory(settings: ClusterSettings) -> tuple[Directory, ClusterToken]:
    """The directory, and the cluster token."""
    url = settings.directory or (cache_folder() / "directory").absolute().as_uri()
    directory: Directory
    try:
        if is_redis(url):
            directory = RedisDirectory(
                redis_at(url, "--directory", settings.directory_password_file), settings.cluster_name
            )
        else:
            directory = FolderDirectory(folder_at(url, "--directory"), settings.cluster_name)
        if given := settings.cluster_token:
            return directory, lambda: given
        if settings.cluster_token_file:
            return directory, TokenFile(Path(settings.cluster_token_file).expanduser())
        directory.shared_token()
        return directory, directory.shared_token
    except OSError as error:
        if is_redis(url):
            raise StartupError(
                f"Cannot reach Redis ({str(error).rstrip('.')}). Start it, or check --directory and its TLS."
            ) from None
        raise StartupError(
            f"Cannot use {url} ({error.strerror}). Give --directory a folder that you can write."
        ) from None
