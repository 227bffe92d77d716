"""Block keys and fingerprints: what makes KV the same, and what makes it differ."""

import hashlib
import os
import shutil

import pytest
import safetensors.torch

from baton import LLM
from common_engine.protocol import fingerprint
from common_engine.protocol.block_keys import extend_keys, root_key
from common_engine.support import digests
from tests.support.models import edit_json


def keys_of(tokens, model="model", salt=""):
    keys = []
    extend_keys(keys, root_key(model, salt), tokens, 4)
    return keys


def fingerprint_of(folder, **settings):
    return LLM(folder, kv_cache_size="1MiB", **settings)._engine.fingerprint


def test_keys_are_the_same_in_every_release():
    root = hashlib.sha256(b"baton block key 1F\5\0\0\0\0\0\0\0modelS\1\0\0\0\0\0\0\0s").digest()
    assert keys_of([1, 2, 3, 4, 5], salt="s") == [hashlib.sha256(root + b"T\1\0\0\0\2\0\0\0\3\0\0\0\4\0\0\0").digest()]
    adapted = b"baton block key 1F\1\0\0\0\0\0\0\0mA\1\0\0\0\0\0\0\0aS\0\0\0\0\0\0\0\0"
    assert root_key("m", "", "a") == hashlib.sha256(adapted).digest()


def test_a_key_depends_on_all_that_came_before():
    tokens = list(range(8))
    variants = [keys_of(tokens), keys_of([9, *tokens[1:]]), keys_of(tokens, "mode", "l"), keys_of(tokens, salt="a")]
    assert len({keys[1] for keys in variants}) == 4


def test_the_fingerprint_follows_content_and_not_paths(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    original = fingerprint_of(tiny_model)
    assert fingerprint_of(tmp_path, threads=1, max_model_len=100) == original
    assert fingerprint.differences(fingerprint_of(tmp_path, dtype="float32"), original).startswith("dtype (")

    path = tmp_path / "model.safetensors"
    weights = safetensors.torch.load_file(tiny_model / path.name)
    stat = path.stat()
    weights["model.norm.weight"][0] += 1
    path.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    edit_json(tmp_path / "config.json", rope_parameters={"rope_theta": 5e4})
    assert {part for part, value in fingerprint_of(tmp_path).items() if value != original[part]} == {"weights", "rope"}


def test_a_model_s_fingerprint_is_the_same_in_every_release(tiny_model):
    """Otherwise a rollout could move no stream to a new node, and the store would go cold."""
    sizes = {"vocab_size": 520, "hidden_size": 64, "intermediate_size": 112, "layers": 2, "norm_epsilon": 1e-6}
    attention = {"heads": 4, "kv_heads": 2, "head_size": 16, "windows": [0, 0]}
    assert [fingerprint_of(tiny_model)[part] for part in ("dtype", "rope", "shape")] == [
        "bfloat16",
        fingerprint.digest_of({"rope_theta": 10000.0, "rope_type": "default"}),
        fingerprint.digest_of({"architecture": "LlamaForCausalLM"} | sizes | attention),
    ]


def test_an_untouched_file_is_hashed_once(tmp_path, monkeypatch):
    (tmp_path / "weights").write_bytes(b"abc")
    digests.file_digest(tmp_path / "weights")
    monkeypatch.setattr(hashlib, "file_digest", lambda *_: pytest.fail("hashed again"))
    assert digests.file_digest(tmp_path / "weights") == hashlib.sha256(b"abc").hexdigest()
