"""Stored KV blocks are keyed by a model's fingerprint, so it must stay what release 0.1.0 computed."""

import json

import pytest
import safetensors.torch
import torch

from baton import LLM
from common_engine.support.digests import digest_of
from tests.support.models import save_tokenizer

SHAPE = {
    "vocab_size": 520,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "torch_dtype": "bfloat16",
}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
GEMMA3 = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"], "sliding_window": 24}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 24}
CONFIGS = {
    "llama": LLAMA | {"rope_scaling": None, "tie_word_embeddings": True},
    "llama 3": LLAMA | {"rope_theta": 500000.0, "rope_scaling": LLAMA3_ROPE | {"rope_type": "llama3"}},
    "integer theta": LLAMA | {"rope_theta": 100000, "partial_rotary_factor": 1.0, "attention_bias": True},
    "rope_parameters": LLAMA | {"rope_parameters": {"rope_theta": 5e4, "partial_rotary_factor": 1.0}},
    "linear": LLAMA | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "gptq": LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}},
    "mistral": MISTRAL,
    "mistral with layer_types": MISTRAL | {"layer_types": ["full_attention", "sliding_attention"]},
    "mixtral": {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 2},
    "qwen2": QWEN2 | WINDOW | {"max_window_layers": 1},
    "yarn": QWEN2 | {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0, "beta_fast": None}},
    "qwen3 with no architectures": {"model_type": "qwen3", "sliding_window": 24},
    "qwen3_moe": {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 16, **WINDOW},
    "phi": {"model_type": "phi", "architectures": ["PhiForCausalLM"]},
    "gemma 3": GEMMA3,
    "gemma 3 with biases": GEMMA3 | {"attention_bias": True},
    "llama with gelu": LLAMA | {"hidden_act": "gelu"},
}
# The start of each digest, as that release printed it.
RELEASED = {
    "llama": "48231de540323afc",
    "llama 3": "880aea83edcd6b16",
    "integer theta": "3afff0a92de45142",
    "rope_parameters": "231487de27ed111f",
    "linear": "321d61a5c1c1642a",
    "gptq": "0cfd8aa6a10f3a83",
    "mistral": "6b3102184472628b",
    "mistral with layer_types": "b8efc59f9be25d54",
    "mixtral": "4fbd5e84934f1f17",
    "qwen2": "e0574afd041d5b73",
    "yarn": "f9e0075919ee9d5a",
    "qwen3 with no architectures": "020ba03797b79cdc",
    "qwen3_moe": "10435f1bd3494094",
    "phi": "053e6e4b0e89f9a8",
    "gemma 3": "abe3b155ea2f8211",
    "gemma 3 with biases": "7030d7eec5f5725f",
    "llama with gelu": "e64bc73e71f797bc",
    "shards": "0b0ebb97f4159a8d",
}


def fingerprint_of(folder, config, **settings):
    (folder / "config.json").write_text(json.dumps(SHAPE | config))
    save_tokenizer(folder, "byte_level")
    llm = LLM(folder, device="cpu", kv_cache_size="1MiB", max_model_len=64, max_num_seqs=2, **settings)
    return digest_of(llm._engine.fingerprint)[:16]


def save_constant_shards(folder):
    """Two shards of a Llama, in which the head is a stored copy of the embedding."""
    shapes = {"model.embed_tokens": (520, 32), "model.norm": (32,)}
    for layer in ("model.layers.0", "model.layers.1"):
        shapes |= {f"{layer}.self_attn.{name}_proj": (32 if name in "qo" else 16, 32) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
        shapes |= {f"{layer}.{name}_layernorm": (32,) for name in ("input", "post_attention")}
    weight_map = {}
    for shard, held in {"b.safetensors": shapes, "a.safetensors": {"lm_head": (520, 32)}}.items():
        tensors = {f"{name}.weight": torch.full(shape, 0.5) for name, shape in held.items()}
        safetensors.torch.save_file(tensors, folder / shard)
        weight_map |= dict.fromkeys(tensors, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_keeps_its_fingerprint(tmp_path, name):
    assert fingerprint_of(tmp_path, CONFIGS[name], load_format="dummy") == RELEASED[name]


def test_shards_with_a_stored_copy_of_a_tied_head_keep_their_fingerprint(tmp_path):
    save_constant_shards(tmp_path)
    assert fingerprint_of(tmp_path, CONFIGS["llama"]) == RELEASED["shards"]
