"""Resolves a hub model to one commit for the whole cluster, through the directory.

Every process keeps two entries alive for each model that it uses. The lease lasts a few seconds, and decides between
processes that start together. The record lasts for minutes, so that the commit outlives a restart of every process.
"""

import contextlib
import dataclasses
import logging
import re
import threading
import time
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeVar

from common_engine.checkpoint import hub
from common_engine.checkpoint.files import parse_source
from common_engine.config import EngineSettings, ModelSettings
from common_engine.protocol.membership import HEARTBEAT_SECONDS, Directory
from common_engine.support.digests import digest_of

log = logging.getLogger("baton.directory")

_LEASE_SECONDS = 3 * HEARTBEAT_SECONDS
_RECORD_SECONDS = 300.0
# A directory that has just restarted empty gets its entries back from the running processes within this time.
_REFILL_SECONDS = 2.5 * HEARTBEAT_SECONDS

S = TypeVar("S", bound=ModelSettings)
E = TypeVar("E", bound=EngineSettings)


class _Reference(NamedTuple):
    """A repository and the revision that was asked for, if any."""

    repository: str
    revision: str | None
    config_name: str = "config.json"

    @property
    def is_commit(self) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision or ""))

    @property
    def lease_key(self) -> str:
        return f"commit-lease-{digest_of([self.repository, self.revision])}"

    @property
    def record_key(self) -> str:
        return f"commit-{digest_of([self.repository, self.revision])}"


def pin_model(settings: S, directory: Directory) -> S:
    """Returns a router's settings with the cluster's commit as the revision. A folder is left as it is."""
    if not _is_on_hub(settings):
        return settings
    reference = _Reference(settings.model, settings.revision)
    commits = _agree(directory, [reference], settings.download_dir)
    # Processes that name no revision take the commit that a router serves. A node's commit is not recorded as that
    # default, since the node may be misconfigured.
    defaults = {reference._replace(revision=None): commits[reference]}
    _renew_in_background(directory, commits, defaults)
    return dataclasses.replace(settings, revision=commits[reference])


def pin_model_and_adapters(settings: E, directory: Directory) -> E:
    """Returns a node's settings with the cluster's commit for the model and for each adapter from the hub."""
    if _is_on_hub(settings):
        reference = _Reference(settings.model, settings.revision)
        commits = _agree(directory, [reference], settings.download_dir)
        _renew_in_background(directory, commits, {})
        settings = dataclasses.replace(settings, revision=commits[reference])
    return pin_adapters(settings, directory)


def pin_adapters(settings: E, directory: Directory) -> E:
    """Returns the settings with the cluster's commit for each adapter from the hub."""
    references = {}
    for name, text in settings.lora_sources.items():
        source = parse_source(text)
        if _is_on_hub(source):
            references[name] = _Reference(source.model, source.revision, "adapter_config.json")
    if not references:
        return settings
    commits = _agree(directory, list(references.values()), settings.download_dir)
    _renew_in_background(directory, commits, {})
    pinned = {name: f"{reference.repository}@{commits[reference]}" for name, reference in references.items()}
    modules = [f"{name}={text}" for name, text in (settings.lora_sources | pinned).items()]
    return dataclasses.replace(settings, lora_modules=modules)


def _is_on_hub(source: ModelSettings) -> bool:
    name = source.model
    return bool(name.strip()) and not name.startswith((".", "/", "~")) and not Path(name).exists()


def _agree(directory: Directory, references: list[_Reference], download_dir: str | None) -> dict[_Reference, str]:
    """Returns the cluster's commit for each reference.

    It waits for a directory that is down, since a commit that is chosen without it could differ from the cluster's.
    """
    logged_errors: set[str] = set()
    while True:
        try:
            if not all(_known_commit(directory, reference) for reference in references):
                time.sleep(_REFILL_SECONDS)
            return {reference: _choose_commit(directory, reference, download_dir) for reference in references}
        except OSError as error:
            if str(error) not in logged_errors:
                log.warning(f"Cannot reach the directory ({error}). Waiting for it, to learn the cluster's commit.")
            logged_errors.add(str(error))
        time.sleep(HEARTBEAT_SECONDS)


def _known_commit(directory: Directory, reference: _Reference) -> str | None:
    if reference.is_commit:
        return reference.revision
    return directory.get(reference.lease_key) or directory.get(reference.record_key)


def _choose_commit(directory: Directory, reference: _Reference, download_dir: str | None) -> str:
    commit = _known_commit(directory, reference)
    if commit:
        if not reference.is_commit:
            log.info(f"Taking commit {commit} of {reference.repository}, which the cluster serves.")
        return commit
    source = ModelSettings(model=reference.repository, revision=reference.revision, download_dir=download_dir)
    # If another process took the lease first, its commit is returned in place of this one.
    proposed = hub.resolve_commit(source, reference.config_name)
    commit = directory.lease(reference.lease_key, proposed, _LEASE_SECONDS)
    directory.put(reference.record_key, commit, _RECORD_SECONDS)
    return commit


def _renew_in_background(directory: Directory, leased: dict[_Reference, str], recorded: dict[_Reference, str]) -> None:
    """Starts a thread that renews the entries for as long as the process lives, also while it downloads the model."""

    def renew_forever() -> NoReturn:
        while True:
            # The heartbeat or the router's poll reports an outage of the directory.
            with contextlib.suppress(OSError):
                _renew(directory, leased, recorded)
            time.sleep(HEARTBEAT_SECONDS)

    threading.Thread(target=renew_forever, name="commits", daemon=True).start()


def _renew(directory: Directory, leased: dict[_Reference, str], recorded: dict[_Reference, str]) -> None:
    for reference, commit in leased.items():
        if directory.lease(reference.lease_key, commit, _LEASE_SECONDS) == commit:
            directory.put(reference.record_key, commit, _RECORD_SECONDS)
    for reference, commit in recorded.items():
        directory.put(reference.record_key, commit, _RECORD_SECONDS)
