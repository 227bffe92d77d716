"""Opens the directory that the settings name."""

from pathlib import Path
from urllib.parse import unquote

from common_engine.config import ClusterSettings
from common_engine.errors import StartupError
from common_engine.protocol.membership import Directory
from common_engine.resources import cache_folder
from kv_store.directory.folder import FolderDirectory


def open_directory(settings: ClusterSettings) -> tuple[Directory, str]:
    """The directory, and the cluster token."""
    url = settings.directory or (cache_folder() / "directory").absolute().as_uri()
    if not url.startswith("file:///"):
        raise StartupError("--directory must be a file URL with an absolute path, such as file:///var/run/baton.")
    try:
        directory = FolderDirectory(Path(unquote(url.removeprefix("file://"))), settings.cluster_name)
        return directory, settings.cluster_token or directory.shared_token()
    except OSError as error:
        raise StartupError(
            f"Cannot use {url} ({error.strerror}). Give --directory a folder that you can write."
        ) from None
