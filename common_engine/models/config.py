"""A model's shape, read from its config.json. It needs no torch, so a bad model is refused before any download."""

from dataclasses import dataclass
from typing import Any

from common_engine.checkpoint import Checkpoint
from common_engine.config import INT8_GROUP
from common_engine.errors import StartupError, brief

ARCHITECTURES = ("LlamaForCausalLM",)
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_MAX_HEAD_SIZE = 256
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    dtype: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope: dict[str, Any]  # with the keys of transformers' `rope_parameters`
    max_positions: int
    tied_head: bool
    attention_bias: bool
    mlp_bias: bool

    @property
    def layer_weights(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * (attention + 3 * self.intermediate_size) * self.hidden_size

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def weights(self) -> int:
        return self.layer_weights + self.head_weights * (1 if self.tied_head else 2)

    @property
    def operations_per_pair(self) -> int:
        """Of a token and one that it attends to."""
        return 4 * self.layers * self.heads * self.head_size

    def weight_bytes(self, quantization: str | None = None) -> int:
        return round(self.weights * (1 + 4 / INT8_GROUP if quantization else DTYPE_BYTES[self.dtype]))

    @classmethod
    def read(cls, checkpoint: Checkpoint, dtype: str = "auto", **overrides: Any) -> "ModelConfig":
        try:
            return _parse(checkpoint.json("config.json") | overrides, dtype)
        except (ValueError, TypeError, AttributeError) as error:
            raise StartupError(f"Cannot serve {checkpoint.source.model}: {error}") from None


def _parse(raw: dict[str, Any], dtype: str) -> ModelConfig:
    architecture = _architecture(raw)
    hidden_size, heads = _size(raw, "hidden_size"), _size(raw, "num_attention_heads")
    kv_heads, head_size = _size(raw, "num_key_value_heads", heads), _size(raw, "head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise ValueError(f"its {heads} heads do not divide among {kv_heads} KV heads. Fix its config.json.")
    if head_size % 2 or head_size > _MAX_HEAD_SIZE:
        raise ValueError(f"its head size is {head_size}. Choose a model with an even one of at most {_MAX_HEAD_SIZE}.")
    if dtype == "auto":
        dtype = raw.get("dtype") or raw.get("torch_dtype") or "float32"
    if dtype not in DTYPE_BYTES:
        raise ValueError(f"its precision is {dtype}. Set --dtype to one of {', '.join(DTYPE_BYTES)}.")
    max_positions = _size(raw, "max_position_embeddings", 2048)
    rope = _rope(raw, max_positions)
    if rope["rope_type"] in ("linear", "yarn"):
        trained = rope.get("original_max_position_embeddings", max_positions)
        max_positions = max(max_positions, int(trained * rope["factor"]))
    return ModelConfig(
        architecture=architecture,
        dtype=dtype,
        vocab_size=_size(raw, "vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=_size(raw, "intermediate_size"),
        layers=_size(raw, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=float(raw.get("rms_norm_eps", 1e-6)),
        rope=rope,
        max_positions=max_positions,
        tied_head=bool(raw.get("tie_word_embeddings")),
        attention_bias=bool(raw.get("attention_bias")),
        mlp_bias=bool(raw.get("mlp_bias")),
    )


def _architecture(raw: dict[str, Any]) -> str:
    model_type = raw.get("model_type", "unnamed")
    name = str((raw.get("architectures") or ["LlamaForCausalLM" if model_type == "llama" else model_type])[0])
    if name not in ARCHITECTURES:
        raise ValueError(f"its architecture is {name}. Choose a model with one of: {', '.join(ARCHITECTURES)}.")
    if raw.get("quantization_config"):
        raise ValueError("its weights are quantised. Choose the unquantised model.")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"its activation is {raw['hidden_act']}. Choose a model that uses silu.")
    return name


def _size(raw: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} is {brief(value)} in its config.json. Set it to a positive integer.")
    return value


def _rope(raw: dict[str, Any], max_positions: int) -> dict[str, Any]:
    """Merges the older `rope_theta` and `rope_scaling` with the newer `rope_parameters`."""
    rope = {"rope_theta": raw.get("rope_theta") or 10000.0}
    for source in ("rope_parameters", "rope_scaling"):
        given = {key: value for key, value in (raw.get(source) or {}).items() if value is not None}
        if "type" in given:
            given.setdefault("rope_type", given.pop("type"))
        rope |= given
    kind = rope.setdefault("rope_type", "default")
    if kind not in _ROPE_FIELDS:
        raise ValueError(f"its RoPE scaling is {kind}. Choose a model with one of: {', '.join(_ROPE_FIELDS)}.")
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor") or 1) != 1:
        raise ValueError("its RoPE turns only part of each head. Choose a model with no partial_rotary_factor.")
    if kind == "yarn":
        rope.setdefault("factor", max_positions / rope.setdefault("original_max_position_embeddings", max_positions))
    for key in ("rope_theta", *_ROPE_FIELDS[kind]):
        if not isinstance(rope.get(key), int | float) or not rope[key] > 0:
            raise ValueError(f"its {kind} RoPE needs a positive {key}. Fix its config.json.")
    return rope
