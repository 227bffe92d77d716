"""Which files a checkpoint is made of, in a folder and on the hub."""

import email.utils
import hashlib
import json
import re
import shutil
import time

import huggingface_hub
import pytest
from huggingface_hub import constants

from baton.config import UpSettings
from baton.launcher.cores import plan_cores
from baton.launcher.preparation import prepare_model
from common_engine.checkpoint import hub as hub_client
from common_engine.checkpoint.files import Checkpoint, parse_source
from common_engine.config import ModelSettings
from common_engine.support.digests import cached_digest
from common_engine.support.errors import StartupError
from tests.support.hub import COMMIT, serve_hub

INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def write_files(folder, version, *others):
    """Writes a sharded model, each of whose files says which version it belongs to."""
    for name in ("config.json", "tokenizer.json", *SHARDS, *others):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"name": name, "version": version}))
    (folder / INDEX).write_text(json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}))
    return folder


def versions(checkpoint):
    paths = [checkpoint.file("config.json"), checkpoint.file("tokenizer.json"), *checkpoint.weight_files()]
    return {json.loads(path.read_text())["version"] for path in paths}


def open_model(revision=None):
    return Checkpoint.open(ModelSettings(model="open/tiny", revision=revision))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """huggingface_hub reads its environment once, so this process is pointed at the hub through its constants."""
    with serve_hub(write_files(tmp_path / "first", 1), tmp_path / "cache") as server:
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield server


def go_offline():
    constants.HF_HUB_OFFLINE = True  # The `hub` fixture restores it.


def test_weights_come_from_the_commit_of_the_cached_config(hub, tmp_path):
    open_model()
    hub.push(write_files(tmp_path / "second", 2))
    checkpoint = open_model().with_weights()
    assert (checkpoint.commit, versions(checkpoint)) == (COMMIT, {1})


def test_an_open_checkpoint_keeps_its_commit_when_another_program_updates_the_cache(hub, tmp_path):
    checkpoint = open_model()
    second = hub.push(write_files(tmp_path / "second", 2))
    huggingface_hub.snapshot_download("open/tiny")
    assert versions(checkpoint.with_weights()) == {1}
    assert versions(Checkpoint.open(parse_source(checkpoint.pinned_name)).with_weights()) == {1}
    assert (open_model().commit, versions(open_model())) == (second, {2})


def test_the_launcher_names_each_commit_to_its_children(hub, tiny_model, adapters, tmp_path):
    folder = shutil.copytree(adapters["red"], tmp_path / "second")
    commit = hub.push(shutil.copytree(tiny_model, folder, dirs_exist_ok=True))
    named = {"model": "open/tiny", "speculative_model": "open/tiny@main", "lora_modules": ["red=open/tiny"]}
    settings = UpSettings(**named, speculative="draft", prefill=0)
    settings = prepare_model(settings, plan_cores(settings.num_nodes, 1, []), free_bytes=8 << 30).settings
    assert settings.revision == commit
    assert settings.speculative_model == f"open/tiny@{commit}"
    assert settings.lora_modules == [f"red=open/tiny@{commit}"]


def test_downloaded_weights_are_not_read_for_their_digests_until_they_change(hub):
    paths = open_model().with_weights().weight_files()
    assert list(map(cached_digest, paths)) == [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    paths[0].write_text("edited")
    assert open_model().with_weights().weight_checksums()[0] == hashlib.sha256(b"edited").hexdigest()


def test_a_download_dir_takes_the_place_of_the_cache_for_adapters_too(hub, tmp_path):
    settings = ModelSettings(model="open/tiny", download_dir=str(tmp_path / "models"))
    assert Checkpoint.open(settings).with_weights().folder.is_relative_to(tmp_path / "models")
    go_offline()
    assert versions(Checkpoint.open(parse_source("open/tiny@main", beside=settings)).with_weights()) == {1}
    assert not list((tmp_path / "cache").rglob("*.json"))


def test_a_cached_commit_needs_no_request(hub):
    open_model().with_weights()
    requests = hub.requests
    assert versions(open_model(COMMIT).with_weights()) == versions(open_model().with_weights()) == {1}
    assert hub.requests == requests


def test_a_cache_with_no_list_of_files_works_offline(hub):
    for name in ("config.json", "tokenizer.json", INDEX, *SHARDS):
        huggingface_hub.hf_hub_download("open/tiny", name)
    go_offline()
    assert versions(open_model(COMMIT).with_weights()) == {1}


def test_offline_a_missing_template_is_an_error_and_a_missing_second_vocabulary_is_not(hub):
    write_files(hub.commits[COMMIT], 1, "merges.txt", "chat_template.jinja")
    folder = open_model().folder
    go_offline()
    (folder / "merges.txt").unlink()
    assert open_model().folder == folder
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(StartupError, match="Cannot download open/tiny"):
        open_model()


def test_a_tokenizers_files_are_fetched_and_no_weights(hub):
    wanted = {"tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "additional_chat_templates/rag.jinja"}
    write_files(hub.commits[COMMIT], 1, *wanted, "onnx/config.json", "modeling.py")
    open_model()
    assert hub.fetched == wanted | {"config.json", "tokenizer.json", INDEX}


def test_a_single_file_on_the_hub_comes_before_an_index(hub):
    write_files(hub.commits[COMMIT], 1, "model.safetensors")
    assert [path.name for path in open_model().with_weights().weight_files()] == ["model.safetensors"]
    assert not hub.fetched & set(SHARDS)


def test_a_repository_with_no_config(hub):
    (hub.commits[COMMIT] / "config.json").unlink()
    with pytest.raises(StartupError, match=r"open/tiny has no config\.json"):
        open_model()


def test_every_kind_of_request_waits_out_a_429(hub, caplog):
    patterns = ["HEAD .*config.json", "/tree/", f"GET .*{SHARDS[0]}"]
    for pattern in patterns:
        hub.rate_limit(pattern, retry_after="1")
    assert versions(open_model().with_weights()) == {1}
    for pattern in patterns:
        refused, retried = [when for when, request in hub.history if re.search(pattern, request)]
        assert retried - refused >= 1
    assert caplog.text.count("Trying open/tiny again in 1 s") == 3


def test_a_hub_that_fails_after_the_config_gives_no_partial_checkpoint(hub):
    hub.failing_routes.add("tree")
    with pytest.raises(StartupError, match="Cannot download open/tiny"):
        open_model()
    hub.failing_routes.clear()
    assert versions(open_model().with_weights()) == {1}


def test_too_long_a_retry_after_fails_at_once(hub):
    hub.rate_limit("/tree/", retry_after="86400")
    with pytest.raises(StartupError, match=r"429 Too Many Requests, and asks for a wait of 86400 s"):
        open_model()


def test_the_ways_to_say_when_to_retry():
    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    assert hub_client.retry_seconds({"retry-after": date}) == pytest.approx(100, abs=10)
    assert hub_client.retry_seconds({"ratelimit": '"api";r=0;t=55'}) == 55
    assert hub_client.retry_seconds({"retry-after": "soon"}) == 10


@pytest.mark.parametrize(
    ("index", "message"),
    [({}, "has no weight_map"), ({"weight_map": {"a": "../other.safetensors"}}, "no file in its folder")],
)
def test_a_bad_index(tmp_path, index, message):
    (write_files(tmp_path, 1) / INDEX).write_text(json.dumps(index))
    with pytest.raises(StartupError, match=message):
        Checkpoint.open(ModelSettings(model=str(tmp_path))).with_weights()
