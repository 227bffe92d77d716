"""Checkpoints as people really save and edit them. What transformers makes of each is the truth."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from baton import LLM
from common_engine.support.errors import StartupError
from tests.support.cluster import run_baton
from tests.support.hub import serve_hub
from tests.support.models import edit_json, random_prompt, save_tiny_model
from tests.support.results import errors_against, generate, in_transformers, largest_logit_error, scored

BACKENDS = {"native": "Llama", "transformers": "Phi"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def load(folder, **settings):
    return LLM(folder, kv_cache_size="1MiB", max_model_len=256, **settings)


def assert_matches_transformers(folder):
    assert largest_logit_error(in_transformers(folder), load(folder), random_prompt(80, 0), 3) < 1e-4


def edit_weights(folder, added=(), removed=()):
    path = folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes()) | dict(added)
    kept = {name: tensor for name, tensor in tensors.items() if name not in removed}
    safetensors.torch.save_file(kept, path, {"format": "pt"})


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stored_head_is_used_though_the_config_ties_it(tmp_path, backend):
    save_tiny_model(tmp_path, family=BACKENDS[backend], dtype="float32")
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_tied_weights_may_be_stored_as_the_head_alone(tmp_path, backend):
    save_tiny_model(tmp_path, family=BACKENDS[backend], dtype="float32")
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    edit_weights(tmp_path, removed=["model.embed_tokens.weight"])
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_head_that_is_neither_stored_nor_tied_is_refused(tmp_path, backend):
    save_tiny_model(tmp_path, family=BACKENDS[backend], tie_word_embeddings=True)
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    with pytest.raises(StartupError, match=r"lack lm_head\.weight"):
        load(tmp_path)


def test_a_stored_head_gives_the_fingerprint_of_the_untied_model(model_copy):
    """A node that ignores the head gives other tokens, so the two must not pass for one model."""
    untied = load(model_copy)._engine.fingerprint
    edit_json(model_copy / "config.json", tie_word_embeddings=True)
    assert load(model_copy)._engine.fingerprint == untied


def test_a_single_file_comes_before_the_index_that_an_earlier_save_left(tmp_path):
    save_tiny_model(tmp_path, dtype="float32", shard_size="100KB")
    index = (tmp_path / "model.safetensors.index.json").read_text()
    save_tiny_model(tmp_path, dtype="float32", seed=1)
    (tmp_path / "model.safetensors.index.json").write_text(index)
    assert_matches_transformers(tmp_path)


def test_files_outside_the_index_are_ignored(tiny_model, tmp_path):
    save_tiny_model(tmp_path, dtype="float32", shard_size="100KB", seed=1)
    shutil.copy(tiny_model / "model.safetensors", tmp_path / "zz-consolidated.safetensors")
    assert_matches_transformers(tmp_path)


def test_the_config_may_name_the_weights_file(tiny_model, tmp_path):
    save_tiny_model(tmp_path, dtype="float32", seed=1)
    shutil.copy(tiny_model / "model.safetensors", tmp_path / "tuned.safetensors")
    edit_json(tmp_path / "config.json", transformers_weights="tuned.safetensors")
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
def test_experts_may_be_stored_fused(family_model, tmp_path, family):
    shutil.copytree(family_model(family), tmp_path, dirs_exist_ok=True)
    in_transformers(family_model(family)).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_matches_transformers(tmp_path)


EDITS = {
    "rope_scaling beside rope_parameters": ({"rope_parameters": {"rope_theta": 1e6}}, {"rope_scaling": YARN}),
    "a trained length at the top level": ({"rope_parameters": YARN}, {"original_max_position_embeddings": 16}),
    "a yarn factor of null": ({"max_position_embeddings": 256}, {"rope_parameters": YARN | {"factor": None}}),
    "a model_type of another family": ({}, {"model_type": "mistral", "sliding_window": 9}),
    "layer_types in Mistral": (
        {"family": "Mistral", "sliding_window": 9},
        {"layer_types": ["full_attention", "sliding_attention"]},
    ),
    "layer_types in Mixtral, which ignores them": (
        {"family": "Mixtral", "sliding_window": 9, "num_local_experts": 2},
        {"layer_types": ["full_attention", "sliding_attention"]},
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_config_is_read_as_transformers_reads_it(tmp_path, name):
    saved, changes = EDITS[name]
    save_tiny_model(tmp_path, dtype="float32", **saved)
    edit_json(tmp_path / "config.json", **changes)
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"is_causal": False}, "tokens see later ones"),
        ({"model_type": None}, "has no model_type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
    ],
)
def test_a_config_that_gives_no_decoder_is_refused(model_copy, changes, reason):
    edit_json(model_copy / "config.json", **changes)
    with pytest.raises(StartupError, match=reason):
        load(model_copy)


def test_with_no_dtype_in_the_config_the_weights_decide(model_copy):
    edit_json(model_copy / "config.json", dtype=None)
    assert in_transformers(model_copy, dtype="auto").dtype == torch.bfloat16
    assert load(model_copy)._engine.fingerprint["dtype"] == "bfloat16"
    assert load(model_copy, dtype="float32")._engine.fingerprint["dtype"] == "float32"


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "INT4_AWQ"}}, "quant_algo 'INT4_AWQ'"),
        ("hf_quant_config.json", {"quant_algo": "INT8_SQ"}, "quant_algo 'INT8_SQ'"),
        ("quantize_config.json", {"bits": 4, "group_size": 128}, "describes GPTQ weights"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128}, "describes AWQ weights"),
        ("quantization_config.json", {"quant_method": "exl3"}, "describes 'exl3' weights"),
    ],
)
def test_a_format_that_only_a_tools_own_file_names_is_refused_without_the_weights(model_copy, name, content, reason):
    (model_copy / "model.safetensors").unlink()
    (model_copy / name).write_text(json.dumps(content))
    with pytest.raises(StartupError, match=reason):
        load(model_copy)


def test_an_unsupported_modelopt_model_is_refused_before_its_weights_are_fetched(model_copy, tmp_path):
    (model_copy / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "INT4_AWQ"}}))
    with serve_hub(model_copy, tmp_path / "cache") as hub:
        result = run_baton("up", "open/tiny", "--port", 0, env=hub.env)
    assert "quant_algo 'INT4_AWQ', which is not supported" in result.stderr
    assert "model.safetensors" not in hub.fetched


def test_a_checkpoint_with_only_a_calibrated_kv_cache_is_plain_and_a_scale_of_zero_is_refused(model_copy):
    calibrated = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (model_copy / "hf_quant_config.json").write_text(json.dumps(calibrated))
    edit_weights(model_copy, added={"model.layers.1.self_attn.k_scale": torch.tensor(0.0)})
    with pytest.raises(StartupError, match=r"k_scale in .* is 0\.0, which is no scale"):
        load(model_copy, kv_cache_dtype="fp8")
    result = generate(load(model_copy), random_prompt(40), **scored(4))
    assert errors_against(in_transformers(model_copy), result).mean() < 0.03
