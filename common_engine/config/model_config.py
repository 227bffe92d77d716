"""A model's shape and precision, and the sizes that follow from them. It needs no torch."""

from dataclasses import dataclass, replace
from typing import Any

from common_engine.config import INT8_GROUP, PrecisionSettings
from common_engine.loading.quantized.scheme import Scheme

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
# The names of these two layers in a native family's checkpoint.
EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


@dataclass(frozen=True, kw_only=True)
class ExpertConfig:
    count: int
    active: int  # for each token
    size: int
    renormalize: bool  # the chosen ones' weights add up to 1
    layers: tuple[int, ...]  # the others have a plain MLP
    # In the checkpoint: the module that holds `gate` and `experts`, and an expert's gate, up and down projections.
    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    fused: bool = False  # a layer's experts are stored as two tensors, as transformers holds them in memory


@dataclass(frozen=True, kw_only=True)
class HostedConfig:
    """Of a model that runs as transformers' own module."""

    digest: str  # of its config.json, and of any code that came with it
    linear_weights: int  # but for the head's
    other_weights: int  # but for the embedding's


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    windows: tuple[int, ...]  # for each layer: the positions that a token sees, or 0 for all
    hosted: HostedConfig | None = None

    # These describe a native family's layers.
    intermediate_size: int = 0
    norm_epsilon: float = 0
    rope: dict[str, Any] | None = None  # with the keys of transformers' `rope_parameters`
    tied_head: bool = False
    embedding_name: str = EMBEDDING  # a checkpoint may store tied weights under the head's name alone
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False  # each query and key is normalised before RoPE
    experts: ExpertConfig | None = None

    # The catalogue sets these, alike for every family.
    dtype: str = "float32"
    kv_dtype: str = "float32"
    scheme: Scheme | None = None
    rounds_to_int8: bool = False  # whatever weights are not quantised already

    def with_precision(self, dtype: str, precision: PrecisionSettings) -> "ModelConfig":
        kv_dtype = dtype if precision.kv_cache_dtype == "auto" else "float8"
        return replace(self, dtype=dtype, kv_dtype=kv_dtype, rounds_to_int8=precision.quantization is not None)

    @property
    def precision(self) -> str:
        kinds = self.scheme and self.scheme.name, self.rounds_to_int8 and "int8", self.kv_dtype == "float8" and "fp8-kv"
        return "+".join([self.dtype, *(kind for kind in kinds if kind)])

    @property
    def has_integer_weights(self) -> bool:
        return self.scheme.kind != "float8" if self.scheme else self.rounds_to_int8

    @property
    def widest_window(self) -> int:
        """0 if some layer sees every position."""
        return max(self.windows) if all(self.windows) else 0

    @property
    def dense_layers(self) -> int:
        return self.layers - len(self.experts.layers if self.experts else ())

    def layer_weights(self, tokens: float | None = None) -> float:
        """All of them, or those that so many tokens are expected to use between them."""
        if self.hosted:
            return self.hosted.linear_weights + self.hosted.other_weights
        rows = self.layers * 2 * (self.heads + self.kv_heads) * self.head_size
        rows += self.dense_layers * 3 * self.intermediate_size
        if not (experts := self.experts):
            return rows * self.hidden_size
        share = 1 if tokens is None else 1 - (1 - experts.active / experts.count) ** tokens
        return (rows + len(experts.layers) * experts.count * (1 + 3 * experts.size * share)) * self.hidden_size

    def layer_bytes(self, tokens: float | None = None) -> int:
        each = self.scheme.bytes_per_weight if self.scheme else self._plain_bytes
        if self.hosted:
            return round(self.hosted.linear_weights * each + self.hosted.other_weights * 4)
        return round(self.layer_weights(tokens) * each)

    @property
    def head_weights(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def head_bytes(self) -> int:
        return round(self.head_weights * self._plain_bytes)

    @property
    def weight_bytes(self) -> int:
        embedding = self.head_weights * DTYPE_BYTES[self.dtype] if self.hosted else self.head_bytes
        return self.layer_bytes() + self.head_bytes + (0 if self.tied_head else embedding)

    @property
    def operations_per_pair(self) -> int:
        """Of a token and one that it attends to, in every layer."""
        return 4 * self.layers * self.heads * self.head_size

    @property
    def _plain_bytes(self) -> float:
        return 1 + 4 / INT8_GROUP if self.rounds_to_int8 else DTYPE_BYTES[self.dtype]
