"""A model's shape and precision: what the engine must know of any architecture. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from common_engine.config import PrecisionSettings

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
# The names of these two layers in the checkpoint of a native model.
EMBEDDING_NAME = "model.embed_tokens"
LM_HEAD_NAME = "lm_head"


@dataclass(frozen=True)
class QuantizationConfig:
    """How a checkpoint's weights are quantised. The values of its fields are part of the fingerprint."""

    # compressed-tensors has the last two layouts: one value to a byte, or several packed into a 32-bit word.
    layout: Literal["gptq", "gptq_v2", "awq", "bytes", "words"]
    dtype: Literal["int4", "int8", "float8"]
    group_size: int  # the number of inputs that share a scale, or 0 for all
    block_size: int = 1  # the number of outputs that share a scale, or 0 for all
    symmetric: bool = False  # whether the checkpoint leaves out the zero points

    @property
    def is_compressed_tensors(self) -> bool:
        return self.layout in ("bytes", "words")

    @property
    def name(self) -> str:
        method = "ct" if self.is_compressed_tensors else self.layout.removesuffix("_v2")
        return f"{method}-{self.dtype.replace('float', 'fp')}"


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """The shape of a model's mixture-of-experts layers."""

    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    layers: tuple[int, ...]  # The other layers have a dense MLP.
    # Whether the checkpoint stores a layer's experts as two 3D tensors, as transformers holds them in memory.
    is_stacked: bool = False


@dataclass(frozen=True, kw_only=True)
class TransformersBackendConfig:
    """The sizes of a model that runs on the Transformers backend, counted in transformers' module."""

    num_linear_params: int  # without the LM head
    num_other_params: int  # without the embedding


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    model_type: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_position_embeddings: int
    sliding_windows: tuple[int, ...]  # for each layer, the number of positions that a token sees, or 0 for all
    config_digest: str = field(compare=False)  # of config.json as it is stored, and of any code that came with it
    transformers_backend: TransformersBackendConfig | None = None

    # These are set only for a native model.
    intermediate_size: int = 0
    moe: MoEConfig | None = None
    tie_word_embeddings: bool = False
    embedding_name: str = EMBEDDING_NAME  # A checkpoint may store tied weights under the LM head's name alone.
    # config.json with transformers' defaults filled in. A model's file reads its own options from here.
    hf_config: Mapping[str, Any] = field(default_factory=dict)

    dtype: str = "float32"
    kv_cache_dtype: str = "float32"
    quantization: QuantizationConfig | None = None
    quantize_to_int8: bool = False  # This applies to the weights that the checkpoint has not quantised.

    def with_precision(self, dtype: str, precision: PrecisionSettings) -> "ModelConfig":
        return replace(
            self,
            dtype=dtype,
            kv_cache_dtype=dtype if precision.kv_cache_dtype == "auto" else "float8",
            quantize_to_int8=precision.quantization is not None,
        )

    @property
    def precision(self) -> str:
        """Names every precision in use, as in "bfloat16+awq-int4+fp8-kv". This text is part of the fingerprint."""
        names = [self.dtype]
        if self.quantization:
            names.append(self.quantization.name)
        if self.quantize_to_int8:
            names.append("int8")
        if self.kv_cache_dtype == "float8":
            names.append("fp8-kv")
        return "+".join(names)

    @property
    def has_integer_weights(self) -> bool:
        return self.quantization.dtype != "float8" if self.quantization else self.quantize_to_int8

    @property
    def num_dense_layers(self) -> int:
        return self.num_layers - len(self.moe.layers) if self.moe else self.num_layers
