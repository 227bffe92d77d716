"""Opens the directory that `--directory` names, and finds the cluster token.

The directory is Baton's service discovery. Its interface is in common_engine/protocol/membership.py.
"""

from pathlib import Path

from common_engine.config import ClusterSettings
from common_engine.protocol.membership import ClusterToken, Directory, TokenFile
from common_engine.support.errors import StartupError
from common_engine.support.resources import cache_folder
from kv_store.directory.folder import FolderDirectory
from kv_store.directory.redis import RedisDirectory
from kv_store.locations import connect_redis, is_redis, parse_folder_url


def open_directory(settings: ClusterSettings) -> tuple[Directory, ClusterToken]:
    url = settings.directory or (cache_folder() / "directory").absolute().as_uri()
    directory: Directory
    try:
        if is_redis(url):
            client = connect_redis(url, flag="--directory", password_file=settings.directory_password_file)
            directory = RedisDirectory(client, settings.cluster_name)
        else:
            directory = FolderDirectory(parse_folder_url(url, flag="--directory"), settings.cluster_name)
        return directory, _cluster_token(settings, directory)
    except OSError as error:
        if is_redis(url):
            message = f"Cannot reach Redis ({str(error).rstrip('.')}). Start it, or check --directory and its TLS."
        else:
            message = f"Cannot use {url} ({error.strerror}). Give --directory a folder that you can write."
        raise StartupError(message) from None


def _cluster_token(settings: ClusterSettings, directory: Directory) -> ClusterToken:
    given_token = settings.cluster_token
    if given_token:
        return lambda: given_token
    if settings.cluster_token_file:
        return TokenFile(Path(settings.cluster_token_file).expanduser())
    # Only the first call blocks or fails, so it is made here rather than on an event loop.
    directory.shared_token()
    return directory.shared_token
