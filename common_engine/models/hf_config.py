"""Reads the values that every architecture has from a Hugging Face config, and checks them. It needs no torch.

A fault is a ValueError whose message completes the sentence "Cannot serve this model: ".
"""

from collections.abc import Collection
from typing import Any

from common_engine.config.model_config import AttentionConfig
from common_engine.support.errors import brief

_MAX_HEAD_DIM = 512
_MAX_LAYERS = 4096
# The key that gives the window of each type of layer.
_WINDOW_KEYS = {
    "sliding_attention": "sliding_window",
    "compressed_sparse_attention": "sliding_window",
    "heavily_compressed_attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
}
# A config that sets one of these keys needs the feature beside it, which the Transformers backend lacks.
_FEATURES_BY_KEY = {
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "an encoder",
    "vision_config": "images",
    "audio_config": "audio",
    "kv_lora_rank": "latent attention",
    "alibi": "ALiBi",
    "attention_chunk_size": "chunked attention",
    "num_kv_shared_layers": "layers that share their KV",
    "index_topk": "sparse attention",
    "hybrid_override_pattern": "state-space layers",
    "compress_ratios": "compressed attention",
    "compress_rates": "compressed attention",
}
_KERNEL_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}


class HFConfig(dict[str, Any]):
    """The values of a config.json, or of one of transformers' config objects."""

    def check_is_decoder(self) -> None:
        """Refuses what no model class could serve, before transformers builds anything for each layer."""
        if not self.get("model_type"):
            raise ValueError('its config.json has no model_type, such as "llama". Add it, or fetch the file again.')
        if self.get("is_causal") is False:
            raise ValueError("it is an encoder, whose tokens see later ones: its config.json sets is_causal to false.")
        if self.get("use_bidirectional_attention") in (True, "all"):
            raise ValueError("it is an encoder, whose tokens see later ones: it sets use_bidirectional_attention.")
        num_layers = self.get("num_hidden_layers")
        if isinstance(num_layers, int) and num_layers > _MAX_LAYERS:
            raise ValueError(f"it has {num_layers} layers, and the limit is {_MAX_LAYERS}. Fix its config.json.")

    def features_beyond_the_transformers_backend(self) -> list[str]:
        return list(dict.fromkeys(feature for key, feature in _FEATURES_BY_KEY.items() if self.get(key)))

    @staticmethod
    def kernel_activation(name: str) -> str:
        """Translates transformers' name for an activation into the kernels'."""
        if name not in _KERNEL_ACTIVATIONS:
            raise ValueError(f"its activation is {name}. Choose a model with one of {', '.join(_KERNEL_ACTIVATIONS)}.")
        return _KERNEL_ACTIVATIONS[name]

    def get_size(self, key: str, default: int | None = None) -> int:
        value = default if self.get(key) is None else self[key]
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} is {brief(value)} in its config.json. Set it to a positive integer.")
        return value

    @property
    def num_layers(self) -> int:
        return self.get_size("num_hidden_layers")

    @property
    def has_attention(self) -> bool:
        return "num_attention_heads" in self or set(self.get("layer_types") or ()) != {"linear_attention"}

    def layer_types(self, num_layers: int, other_types: Collection[str] = ()) -> list[str]:
        """Returns each layer's type, which must be full or sliding attention, or one of `other_types`."""
        layer_types: list[str] | None = self.get("layer_types")
        if not layer_types:
            return ["sliding_attention" if self.get("sliding_window") else "full_attention"] * num_layers
        if unknown := set(layer_types) - {"full_attention", "sliding_attention", *other_types}:
            raise ValueError(
                f"it has layers of the kind {min(unknown)}. Choose a model with full or sliding attention."
            )
        if len(layer_types) != num_layers:
            raise ValueError(f"its layer_types are not one for each of its {num_layers} layers. Fix its config.json.")
        return layer_types

    def window_of(self, layer_type: str) -> int:
        key = _WINDOW_KEYS.get(layer_type)
        return self.get_size(key) if key and self.get(key) else 0

    def heads(self) -> AttentionConfig:
        """Returns the number of KV heads and their size."""
        if not self.has_attention:
            return AttentionConfig(num_kv_heads=0, head_dim=0)
        num_heads = self.get_size("num_attention_heads")
        num_kv_heads = self.get_size("num_key_value_heads", num_heads)
        head_dim = self.get_size("head_dim", self.get_size("hidden_size") // num_heads)
        if num_heads % num_kv_heads:
            raise ValueError(f"its {num_heads} heads do not divide among {num_kv_heads} KV heads. Fix its config.json.")
        if head_dim % 2 or head_dim > _MAX_HEAD_DIM:
            raise ValueError(f"its head size is {head_dim}. Choose a model with an even one up to {_MAX_HEAD_DIM}.")
        return AttentionConfig(num_kv_heads, head_dim)

    def common_fields(self) -> dict[str, Any]:
        """Returns the fields of a `ModelConfig` that native models and the Transformers backend read alike."""
        heads = self.heads()
        return {
            "vocab_size": self.get_size("vocab_size"),
            "hidden_size": self.get_size("hidden_size"),
            "num_layers": self.num_layers,
            "num_heads": self.get_size("num_attention_heads") if self.has_attention else 0,
            "num_kv_heads": heads.num_kv_heads,
            "head_dim": heads.head_dim,
            # If the config names no dtype, float32 stands in until the weights have been seen.
            "dtype": str(self.get("dtype") or "float32"),
        }
