"""Which nodes a router accepts, given what they report."""

import json
import shutil

import pytest

from common_engine.checkpoint import hub
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.frontend.model_identity import config_digest, tokenizer_digest, weights_origin
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.fingerprint import random_weights_digest, weights_digest
from common_engine.support.digests import file_digest
from common_engine.support.errors import StartupError
from router.cluster.model_binding import ModelBinding
from router.config import RouterSettings

COMMIT = "a" * 40


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def bind(folder, **settings):
    settings = RouterSettings(model=str(folder), **settings)
    return ModelBinding(settings, Checkpoint.open(settings))


def status_of(folder, **changes):
    checkpoint = Checkpoint.open(ModelSettings(model=str(folder)))
    fields = {
        "model": str(folder),
        "tokenizer_digest": tokenizer_digest(checkpoint),
        "config_digest": config_digest(checkpoint),
        "weights_origin": weights_origin(checkpoint),
        "fingerprint": {"weights": weights_digest(checkpoint.weight_checksums())},
    }
    return pb.NodeStatus(**fields | changes)


def previous_release(status):
    return pb.NodeStatus(model=status.model, tokenizer_digest=status.tokenizer_digest, fingerprint=status.fingerprint)


def exclusion_kind(binding, status):
    exclusion = binding.check(status)
    return exclusion.kind if exclusion else None


def change_weights(folder):
    path = folder / "model.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_weights_that_replace_the_routers_in_the_same_folder_are_excluded(folder):
    binding = bind(folder)
    binding.find_weights_digest()
    before = status_of(folder)
    change_weights(folder)
    after = status_of(folder)
    assert [exclusion_kind(binding, each) for each in (after, previous_release(after))] == ["weights", "weights"]
    assert [exclusion_kind(binding, each) for each in (before, previous_release(before))] == [None, None]


def test_until_the_weights_are_hashed_only_a_node_with_the_very_same_files_is_accepted(folder, tiny_model):
    binding = bind(folder)
    random = status_of(folder, fingerprint={"weights": random_weights_digest("cpu")})
    assert [exclusion_kind(binding, each) for each in (status_of(tiny_model), random)] == ["unverified", "unverified"]
    assert [exclusion_kind(binding, each) for each in (status_of(folder), status_of(tiny_model))] == [None, None]
    assert "--load-format dummy" in binding.check(random).reason


def test_a_folder_that_changes_before_it_is_hashed_binds_no_weights(folder):
    binding = bind(folder)
    change_weights(folder)
    binding.find_weights_digest()
    assert exclusion_kind(binding, status_of(folder)) == "weights"


def test_another_config_or_tokenizer_is_excluded_and_another_precision_is_not(folder, tiny_model):
    binding = bind(tiny_model)
    binding.find_weights_digest()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32", "transformers_version": "4"}))
    assert exclusion_kind(binding, status_of(folder)) is None
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert exclusion_kind(binding, status_of(folder)) == "config"
    assert exclusion_kind(binding, status_of(tiny_model, tokenizer_digest="other")) == "tokenizer"


def test_a_router_without_the_weights_needs_their_digest_or_the_dummy_format(folder):
    real = status_of(folder)
    random = status_of(folder, fingerprint={"weights": random_weights_digest("cuda")})
    (folder / "model.safetensors").unlink()
    for wrong in ({}, {"weights_digest": "abc"}):
        with pytest.raises(StartupError, match="--weights-digest"):
            bind(folder, **wrong)
    named = bind(folder, weights_digest=real.fingerprint["weights"])
    assert exclusion_kind(named, real) is None
    assert exclusion_kind(named, random) == "weights"
    dummy = bind(folder, load_format="dummy")
    assert exclusion_kind(dummy, real) == "weights"
    assert exclusion_kind(dummy, random) is None


def test_a_node_that_names_no_commit_is_checked_against_the_hubs_checksums(folder, monkeypatch):
    right = previous_release(status_of(folder))
    checksum = file_digest(folder / "model.safetensors")
    change_weights(folder)
    wrong = previous_release(status_of(folder))
    (folder / "model.safetensors").unlink()
    monkeypatch.setattr(hub, "list_checksums", lambda model, commit: {"model.safetensors": checksum})
    settings = RouterSettings(model="open/tiny")
    binding = ModelBinding(settings, Checkpoint(settings, folder, COMMIT))
    assert exclusion_kind(binding, wrong) == "unverified"
    binding.find_weights_digest()
    assert exclusion_kind(binding, right) is None
    assert exclusion_kind(binding, wrong) == "weights"
