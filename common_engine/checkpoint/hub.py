"""Downloads from the Hugging Face hub into its cache. The network is used only for what the cache lacks."""

import contextlib
import dataclasses
import email.utils
import logging
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from common_engine.config import ModelSettings
from common_engine.support.errors import StartupError, first_line

log = logging.getLogger("baton.hub")

# The hub counts requests in windows of five minutes, so this outlasts two of them.
MAX_RATE_LIMIT_WAIT_SECONDS = 600
_DEFAULT_RETRY_SECONDS = 10.0


class _RateLimitError(Exception):
    def __init__(self, retry_seconds: float) -> None:
        super().__init__(f"the hub returns 429 Too Many Requests, and asks for a wait of {retry_seconds:.0f} s")
        self.retry_seconds = retry_seconds


def resolve_commit(source: ModelSettings, config_name: str) -> str:
    """Returns the commit for the source's revision. As in transformers, it is the one that the config comes from."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def download() -> str:
        cached = try_to_load_from_cache(source.model, config_name, source.cache_dir, revision=source.revision)
        if isinstance(cached, str):
            return cached
        return hf_hub_download(source.model, config_name, revision=source.revision, cache_dir=source.cache_dir)

    return Path(_call_hub(download, source)).parent.name


def cached_snapshot(source: ModelSettings, commit: str, patterns: list[str]) -> Path | None:
    """Returns the commit's folder, if the cache is known to hold every file of the commit that matches a pattern."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    if _is_listed(source, commit):
        with contextlib.suppress(LocalEntryNotFoundError):
            folder = snapshot_download(
                source.model,
                revision=commit,
                cache_dir=source.cache_dir,
                allow_patterns=patterns,
                local_files_only=True,
            )
            return Path(folder)
    return None


def download_snapshot(source: ModelSettings, commit: str, patterns: list[str]) -> Path:
    """Returns the commit's folder, having downloaded every file of the commit that matches a pattern."""
    from huggingface_hub import snapshot_download

    def download() -> str:
        folder = snapshot_download(source.model, revision=commit, cache_dir=source.cache_dir, allow_patterns=patterns)
        # When the hub fails, huggingface_hub returns what is cached, which may be just the config of `resolve_commit`.
        if not _is_listed(source, commit) and len(list(Path(folder).iterdir())) == 1:
            raise OSError("the hub did not list its files")
        return folder

    cached = cached_snapshot(source, commit, patterns)
    if cached is not None:
        return cached
    return Path(_call_hub(download, dataclasses.replace(source, revision=commit)))


def _is_listed(source: ModelSettings, commit: str) -> bool:
    """Whether the cache has the commit's list of files, without which an interrupted download looks complete."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        get_cached_repo_tree(source.model, revision=commit, cache_dir=source.cache_dir)
    except CachedRepoTreeNotFoundError:
        return False
    return True


def list_checksums(model: str, commit: str) -> dict[str, str]:
    """Returns the SHA-256 of each of the commit's files, by path. A small file, which is not in LFS, has ''."""
    from huggingface_hub import HfApi, RepoFile

    try:
        entries = HfApi().list_repo_tree(model, revision=commit, recursive=True)
        return {file.path: file.lfs.sha256 if file.lfs else "" for file in entries if isinstance(file, RepoFile)}
    except Exception as error:
        raise StartupError(f"The hub does not list the files of {model}: {first_line(error)}") from None


def _call_hub(download: Callable[[], str], source: ModelSettings) -> str:
    try:
        return _retry_while_rate_limited(download, source.model)
    except Exception as error:
        raise StartupError(_explain(error, source)) from None


def _retry_while_rate_limited(download: Callable[[], str], model: str) -> str:
    from huggingface_hub import get_session

    waited = 0.0
    while True:
        # Left to itself, huggingface_hub takes some 429s for an outage and waits on others with no bound.
        hooks = get_session().event_hooks["response"]
        hooks.append(_raise_if_rate_limited)
        try:
            return download()
        except _RateLimitError as error:
            seconds = error.retry_seconds
            if waited + seconds > MAX_RATE_LIMIT_WAIT_SECONDS:
                raise
        finally:
            hooks.remove(_raise_if_rate_limited)
        log.warning(f"The hub is limiting requests (429). Trying {model} again in {seconds:.0f} s.")
        time.sleep(seconds)
        waited += seconds


def _raise_if_rate_limited(response: Any) -> None:
    if response.status_code == 429:
        raise _RateLimitError(max(retry_seconds(response.headers), 1))


def retry_seconds(headers: Mapping[str, str]) -> float:
    """Reads `Retry-After`, as seconds or as a date, or else the time left in the hub's own `RateLimit` header."""
    retry_after = headers.get("retry-after", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    if date:
        return email.utils.mktime_tz(date) - time.time()
    time_left = re.search(r"\bt=(\d+)", headers.get("ratelimit", ""))
    if time_left:
        return float(time_left[1])
    return _DEFAULT_RETRY_SECONDS


def _explain(error: BaseException, source: ModelSettings) -> str:
    from huggingface_hub import errors

    name = source.model
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {source.revision}. Check the revision."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{name} is neither a folder nor a model on Hugging Face. Check the name; if it is private, set HF_TOKEN."
        )
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return f"{name} has no {error.response.url.path.rpartition('/')[2]}. Baton reads what `save_pretrained` writes."
    if isinstance(error, _RateLimitError):
        return f"Cannot download {name}: {error}. Try again later, or set HF_TOKEN for a higher limit."
    wanted = f"{name} at revision {source.revision}" if source.revision else name
    cause = first_line(error.__cause__ or error).rstrip(".")
    return f"Cannot download {wanted} ({cause}). Check the name, the network and the disk, or give a model folder."
