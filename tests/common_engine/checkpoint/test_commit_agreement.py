"""Processes that start at different moments, with the branch moving between them, take one commit."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from common_engine.checkpoint import commit_agreement, hub
from common_engine.checkpoint.commit_agreement import pin_model, pin_model_and_adapters
from common_engine.config import NodeSettings
from kv_store.directory.folder import FolderDirectory

MODEL = NodeSettings(model="open/tiny")
NAMED = NodeSettings(model="open/tiny", revision="b" * 40)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """A directory, with a hub that resolves a revision to a new commit each time it is asked."""
    numbers = itertools.count(1)
    monkeypatch.setattr(hub, "resolve_commit", lambda source, config_name: f"{next(numbers):040x}")
    monkeypatch.setattr(commit_agreement, "_REFILL_SECONDS", 0.05)
    monkeypatch.setattr(commit_agreement, "HEARTBEAT_SECONDS", 0.05)
    # One renewal stands for the thread, which would outlive the test.
    monkeypatch.setattr(commit_agreement, "_renew_in_background", commit_agreement._renew)
    return FolderDirectory(tmp_path, "one")


def test_processes_that_start_together_take_one_commit(directory):
    with ThreadPoolExecutor(8) as threads:
        starts = [threads.submit(pin, MODEL, directory) for pin in (pin_model, pin_model_and_adapters) * 4]
    (commit,) = {start.result().revision for start in starts}
    assert pin_model_and_adapters(MODEL, directory).revision == commit


def test_a_branch_and_an_adapter_are_pinned_too_and_a_folder_is_not(directory, tmp_path):
    settings = NodeSettings(model="open/tiny", revision="dev", lora_modules=["sql=open/sql", f"own={tmp_path}"])
    first = pin_model_and_adapters(settings, directory)
    assert (first.revision, first.lora_modules) == (f"{1:040x}", [f"sql=open/sql@{2:040x}", f"own={tmp_path}"])
    assert pin_model_and_adapters(settings, directory) == first
    assert pin_model(NodeSettings(model=str(tmp_path)), directory).revision is None


def test_a_routers_named_commit_becomes_the_clusters_and_a_stray_nodes_does_not(directory, tmp_path):
    pin_model(NAMED, directory)
    assert pin_model_and_adapters(MODEL, directory).revision == NAMED.revision
    other_cluster = FolderDirectory(tmp_path, "two")
    pin_model_and_adapters(NAMED, other_cluster)
    assert pin_model(MODEL, other_cluster).revision != NAMED.revision


def test_a_newcomer_waits_for_a_directory_that_is_down_and_then_for_its_entries(directory, monkeypatch):
    monkeypatch.setattr(commit_agreement, "_REFILL_SECONDS", 1)
    outage = iter([True, True])
    get = directory.get

    def get_after_outage(key):
        if next(outage, False):
            raise OSError("down")
        return get(key)

    monkeypatch.setattr(directory, "get", get_after_outage)
    running_router = threading.Timer(0.3, pin_model, (NAMED, directory))
    running_router.start()
    assert pin_model_and_adapters(MODEL, directory).revision == NAMED.revision
    running_router.join()
