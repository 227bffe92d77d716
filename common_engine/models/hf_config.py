"""Reads the values that every architecture has from a Hugging Face config, and checks them. It needs no torch.

A fault is a ValueError whose message completes the sentence "Cannot serve this model: ".
"""

from typing import Any

from common_engine.support.errors import brief

_MAX_HEAD_DIM = 256
_MAX_LAYERS = 4096


class HFConfig(dict[str, Any]):
    """The values of a config.json, or of one of transformers' config objects."""

    def check_is_decoder(self) -> None:
        """Refuses what no model class could serve, before transformers builds anything for each layer."""
        if not self.get("model_type"):
            raise ValueError('its config.json has no model_type, such as "llama". Add it, or fetch the file again.')
        if self.get("is_causal") is False:
            raise ValueError("it is an encoder, whose tokens see later ones: its config.json sets is_causal to false.")
        num_layers = self.get("num_hidden_layers")
        if isinstance(num_layers, int) and num_layers > _MAX_LAYERS:
            raise ValueError(f"it has {num_layers} layers, and the limit is {_MAX_LAYERS}. Fix its config.json.")

    def get_size(self, key: str, default: int | None = None) -> int:
        value = default if self.get(key) is None else self[key]
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} is {brief(value)} in its config.json. Set it to a positive integer.")
        return value

    @property
    def num_layers(self) -> int:
        return self.get_size("num_hidden_layers")

    def sliding_windows(self, num_layers: int) -> tuple[int, ...]:
        """Returns each layer's window: `sliding_window` in the layers that `layer_types` marks, or else in all."""
        window = self.get_size("sliding_window") if self.get("sliding_window") else 0
        layer_types = self.get("layer_types")
        if not layer_types:
            return (window,) * num_layers
        if others := set(layer_types) - {"full_attention", "sliding_attention"}:
            raise ValueError(f"it has layers of the kind {min(others)}. Choose a model with full or sliding attention.")
        if len(layer_types) != num_layers:
            raise ValueError(f"its layer_types are not one for each of its {num_layers} layers. Fix its config.json.")
        return tuple(window if layer_type == "sliding_attention" else 0 for layer_type in layer_types)

    def common_fields(self) -> dict[str, Any]:
        """Returns the fields of a `ModelConfig` that native models and the Transformers backend read alike."""
        hidden_size = self.get_size("hidden_size")
        num_heads = self.get_size("num_attention_heads")
        num_kv_heads = self.get_size("num_key_value_heads", num_heads)
        head_dim = self.get_size("head_dim", hidden_size // num_heads)
        if num_heads % num_kv_heads:
            raise ValueError(f"its {num_heads} heads do not divide among {num_kv_heads} KV heads. Fix its config.json.")
        if head_dim % 2 or head_dim > _MAX_HEAD_DIM:
            raise ValueError(f"its head size is {head_dim}. Choose a model with an even one up to {_MAX_HEAD_DIM}.")
        return {
            "vocab_size": self.get_size("vocab_size"),
            "hidden_size": hidden_size,
            "num_layers": self.num_layers,
            "num_heads": num_heads,
            "num_kv_heads": num_kv_heads,
            "head_dim": head_dim,
            # If the config names no dtype, float32 stands in until the weights have been seen.
            "dtype": str(self.get("dtype") or "float32"),
        }
