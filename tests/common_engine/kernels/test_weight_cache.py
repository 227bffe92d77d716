import ctypes
import os
import resource
import shutil
import subprocess
import sys

import pytest

from baton import LLM, SamplingParams
from common_engine.kernels.cpu import linear
from common_engine.kernels.cpu.weight_cache import WeightCache
from common_engine.support.errors import StartupError
from tests.support.models import save_tiny_model
from tests.support.results import chosen

KIB = 1024


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "baton" / "packed-weights"


def load(cache, key, sizes):
    """Fills the nth matrix with n. Returns the last byte of each, and how many were packed."""
    packed = []

    def next_matrix(number, size):
        return entry.next_matrix(size, lambda address: packed.append(ctypes.memset(address, number, size)))

    with cache.open(key * 64, sum(sizes)) as entry:
        matrices = [next_matrix(number, size) for number, size in enumerate(sizes, 1)] if entry else []
    return [None if each is None else each[-1] for each in matrices], len(packed)


def entries(folder):
    return sorted(path.name[0] for path in folder.glob("*.weights*"))


def generate(model, **settings):
    llm = LLM(model, kv_cache_size="4MiB", **settings)
    return chosen(llm.generate([[5, 6, 7] * 9], SamplingParams(seed=1, max_tokens=4, logprobs=0))[0])


def test_the_entry_that_was_used_longest_ago_is_evicted(folder):
    cache = WeightCache(100 * KIB)
    assert [load(cache, key, [40 * KIB, 1]) for key in "ab"] == [([1, 2], 2)] * 2
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    assert load(cache, "a", [40 * KIB, 1]) == ([1, 2], 0)
    load(cache, "c", [40 * KIB])
    assert entries(folder) == ["a", "c"]


DAMAGES = {
    "cut short": lambda data: data[:-1],
    "empty": lambda data: b"",
    "another version": lambda data: data[:-16] + b"\2" + data[-15:],
    "a flipped bit": lambda data: data[:100] + b"\3" + data[101:],
    "a zeroed page": lambda data: bytes(4096) + data[4096:],
    "swapped pages": lambda data: data[4096:8192] + data[:4096] + data[8192:],
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=list(DAMAGES))
def test_an_entry_that_is_damaged_or_of_another_version_is_written_again(folder, damage, caplog):
    cache = WeightCache(100 * KIB)
    load(cache, "a", [5000])
    [path] = folder.glob("*.weights")
    path.write_bytes(damage(path.read_bytes()))
    assert [load(cache, "a", [5000]) for _ in range(2)] == [([1], 1), ([1], 0)]
    assert caplog.text.count("packed again") == 1


def test_an_unfinished_entry_is_deleted_only_if_its_writer_is_gone(folder):
    cache = WeightCache(100 * KIB)
    load(cache, "a", [5000])
    with cache.open("b" * 64, 1):
        (folder / f"{'c' * 64}.weights.abandoned").write_bytes(b"packed")
        assert load(cache, "a", [5000]) == ([1], 0)
        assert entries(folder) == ["a", "b"]


@pytest.mark.parametrize("sizes", [[5000], [5000, 5000, 1]])
def test_an_entry_of_another_size_is_refused(sizes):
    cache = WeightCache(100 * KIB)
    load(cache, "a", [5000, 5000])
    with pytest.raises(StartupError, match="Delete it"):
        load(cache, "a", sizes)


def test_weights_that_outgrow_the_cache_stay_valid_and_leave_no_file(folder, caplog):
    cache = WeightCache(10 * KIB)
    assert load(cache, "a", [1, 1, 1, 1])[0] == [1, 2, None, None]
    assert load(cache, "b", [11 * KIB]) == ([], 0)
    assert caplog.text.count("holds a copy of its own") == 2
    assert entries(folder) == []


def test_a_load_that_fails_leaves_no_file(folder):
    with pytest.raises(KeyError), WeightCache(100 * KIB).open("a" * 64, 1):
        raise KeyError
    assert entries(folder) == []


def test_a_disk_that_refuses_the_file_only_costs_the_sharing(tiny_model, folder, caplog):
    expected = generate(tiny_model)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 << 20, limits[1]))
    try:
        assert generate(tiny_model, weight_cache_size="1GiB") == expected
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in caplog.text
    assert entries(folder) == []


@pytest.mark.parametrize(("family", "quantization"), [("Qwen3", "int8"), ("Mixtral", "int4"), ("DeepseekV3", None)])
def test_a_second_load_packs_nothing_and_gives_the_same_bits(family_model, family, quantization, monkeypatch):
    model = family_model(family)
    expected = generate(model, quantization=quantization)
    assert generate(model, quantization=quantization, weight_cache_size="1GiB") == expected
    monkeypatch.delattr(linear, "_pack")
    assert generate(model, quantization=quantization, weight_cache_size="1GiB") == expected


def test_other_weights_or_settings_get_an_entry_of_their_own(tiny_model, tmp_path, folder):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    for settings in ({}, {"dtype": "float16"}, {"quantization": "int8"}, {"kernels": "portable", "dtype": "float32"}):
        assert generate(model, weight_cache_size="1GiB", **settings) == generate(model, **settings)
    before = generate(model)
    save_tiny_model(model, seed=7)
    assert generate(model, weight_cache_size="1GiB") == generate(model) != before
    assert len(entries(folder)) == 5


def test_a_config_reads_the_same_in_every_process(family_model):
    """Python orders a set by a seed of each process, and this model's config has several aliases."""
    code = """
import sys
from common_engine.support.no_torch import hide_torch
hide_torch()
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.loading.model_config import read_config
print(repr(read_config(Checkpoint.open(ModelSettings(model=sys.argv[1])))))
"""
    command = [sys.executable, "-c", code, family_model("DeepseekV3")]
    outputs = {
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}, timeout=120) for seed in "123"
    }
    assert len(outputs) == 1
