"""Reads a model's config with checks. A fault is a ValueError that completes "Cannot serve this model: "."""

from typing import Any

from common_engine.config.model_config import ModelConfig
from common_engine.support.errors import brief

_MAX_HEAD_SIZE = 256
_MAX_LAYERS = 4096
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


class NotNative(Exception):
    """The shared layers cannot do what a model asks for, but transformers' own module may."""


class ConfigFile(dict[str, Any]):
    @classmethod
    def of(cls, config: Any) -> "ConfigFile":
        """The values of one of transformers' configs, with its defaults, and under their other names too."""
        names = {*config.attribute_map, *config.attribute_map.values()}
        return cls(config.to_dict() | {name: getattr(config, name, None) for name in names})

    def check(self) -> None:
        """Refuses what no model class could serve, before transformers builds anything for each layer."""
        if not self.get("model_type"):
            raise ValueError('its config.json has no model_type, such as "llama". Add it, or fetch the file again.')
        if self.get("is_causal") is False:
            raise ValueError("it is an encoder, whose tokens see later ones: its config.json sets is_causal to false.")
        layers = self.get("num_hidden_layers")
        if isinstance(layers, int) and layers > _MAX_LAYERS:
            raise ValueError(f"it has {layers} layers, and the limit is {_MAX_LAYERS}. Fix its config.json.")

    def size(self, key: str, default: int | None = None) -> int:
        value = default if self.get(key) is None else self[key]
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} is {brief(value)} in its config.json. Set it to a positive integer.")
        return value

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers")

    @property
    def dtype(self) -> str:
        """Where the config names none, float32 stands in until the weights are seen."""
        return str(self.get("dtype") or "float32")

    @property
    def window(self) -> int:
        return self.size("sliding_window") if self.get("sliding_window") else 0

    def windows(self) -> tuple[int, ...]:
        """`sliding_window`, in the layers that `layer_types` names, or else in all."""
        window = self.window
        if not (kinds := self.get("layer_types")):
            return (window,) * self.layers
        if others := set(kinds) - {"full_attention", "sliding_attention"}:
            raise ValueError(f"it has layers of the kind {min(others)}. Choose a model with full or sliding attention.")
        if len(kinds) != self.layers:
            raise ValueError(f"its layer_types are not one for each of its {self.layers} layers. Fix its config.json.")
        return tuple(window * (kind == "sliding_attention") for kind in kinds)

    def shape(self) -> dict[str, Any]:
        """The fields of a `ModelConfig` that every model has."""
        hidden_size = self.size("hidden_size")
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", heads)
        head_size = self.size("head_dim", hidden_size // heads)
        if heads % kv_heads:
            raise ValueError(f"its {heads} heads do not divide among {kv_heads} KV heads. Fix its config.json.")
        if head_size % 2 or head_size > _MAX_HEAD_SIZE:
            raise ValueError(f"its head size is {head_size}. Choose a model with an even one up to {_MAX_HEAD_SIZE}.")
        attention = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size}
        return attention | {"vocab_size": self.size("vocab_size"), "hidden_size": hidden_size, "layers": self.layers}

    def decoder(self, **traits: Any) -> ModelConfig:
        """Llama's shape: RMS norms, RoPE and a gated MLP. `traits` are the fields in which a family differs."""
        if self.get("per_layer_config"):
            raise NotNative("its layers have configs of their own")
        if self["hidden_act"] not in ("silu", "swish"):
            raise NotNative(f"its activation is {self['hidden_act']}")
        max_positions = self.size("max_position_embeddings")
        rope = _checked_rope(self["rope_parameters"], max_positions)
        if rope["rope_type"] in ("linear", "yarn"):
            trained = rope.get("original_max_position_embeddings", max_positions)
            max_positions = max(max_positions, int(trained * rope["factor"]))
        usual = {
            "architecture": self["architectures"][0],
            "intermediate_size": self.size("intermediate_size"),
            "norm_epsilon": float(self["rms_norm_eps"]),
            "rope": rope,
            "max_positions": max_positions,
            "windows": (0,) * self.layers,
            "tied_head": bool(self["tie_word_embeddings"]),
            "dtype": self.dtype,
        }
        return ModelConfig(**self.shape() | usual | traits)


def _checked_rope(rope: dict[str, Any], max_positions: int) -> dict[str, Any]:
    kind = rope["rope_type"]
    if kind not in _ROPE_FIELDS:
        raise NotNative(f"its RoPE scaling is {kind}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise NotNative("its RoPE turns only part of each head")
    if kind == "yarn" and "factor" not in rope:
        rope = rope | {"factor": max_positions / rope["original_max_position_embeddings"]}
    for key in ("rope_theta", *_ROPE_FIELDS[kind]):
        if not isinstance(rope.get(key), int | float) or not rope[key] > 0:
            raise ValueError(f"its {kind} RoPE needs a positive {key}. Fix its config.json.")
    return rope
