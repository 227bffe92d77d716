"""A model's shape and precision: what the engine must know of any architecture. It needs no torch."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from common_engine.config import LoadQuantization, PrecisionSettings
from common_engine.config.pooler import PoolerConfig
from common_engine.config.quantization import QuantizationConfig
from common_engine.support.errors import StartupError

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
KV_DTYPE_BYTES = DTYPE_BYTES | {"float8": 1}
# The names of these two layers in the checkpoint of a native model.
EMBEDDING_NAME = "model.embed_tokens"
LM_HEAD_NAME = "lm_head"
# This matches the names that checkpoints give to the projections for queries, keys and values.
_QKV_PROJECTION = re.compile(r"\b((q|k|v|kv|qkv|q_a|q_b|kv_a)_proj|in_proj_qkv|c_attn|query_key_value)")


@dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """The shape of a model's mixture-of-experts layers."""

    num_experts: int
    top_k: int
    intermediate_size: int  # of one expert
    layers: tuple[int, ...]
    shared_intermediate_size: int = 0  # of the shared expert, which every token uses
    latent_size: int = 0  # If this is set, the experts work on a projection of the hidden state to this size.
    # Whether the checkpoint stores a layer's experts as two 3D tensors, as transformers holds them in memory.
    is_stacked: bool = False
    is_transposed: bool = False  # whether those tensors' shapes show them to be [experts, inputs, outputs]


@dataclass(frozen=True)
class AttentionConfig:
    """One layer's attention over the KV cache."""

    num_kv_heads: int
    head_dim: int
    window: int = 0  # the most positions that a token attends to, or 0 for all
    is_chunked: bool = False  # The window does not slide, but starts anew at each multiple of its size.
    kv_source: int | None = None  # an earlier layer whose keys and values this one reads, having none of its own


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    """The indexer of sparse attention, which chooses the `top_k` positions that each token attends to."""

    num_heads: int
    head_dim: int
    top_k: int
    layers: tuple[int, ...]  # With MLA, any other layer uses the positions that the last of these before it chose.


@dataclass(frozen=True, kw_only=True)
class MLAConfig:
    """Multi-head latent attention, whose cache holds one compressed vector and one RoPE key for each position."""

    q_lora_rank: int  # This is 0 if the queries are not compressed.
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    indexer: IndexerConfig | None = None


@dataclass(frozen=True, kw_only=True)
class CompressedAttentionConfig:
    """DeepSeek-V4's attention. Beside its sliding window, a token sees a compressed entry for each group of tokens."""

    compress_ratios: tuple[int, ...]  # for each layer, the tokens in a group, or 0 if it has only the window
    indexer: IndexerConfig  # In its layers, it chooses among the entries, and each entry also covers the group before.
    q_lora_rank: int
    rope_dim: int
    o_groups: int  # The output projection takes each of these groups of heads to `o_lora_rank` values first.
    o_lora_rank: int

    def index_dim(self, layer_index: int) -> int:
        return self.indexer.head_dim if layer_index in self.indexer.layers else 0

    def groups_per_entry(self, layer_index: int) -> int:
        return 2 if layer_index in self.indexer.layers else 1


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig:
    """Gated delta-net or Mamba layers. Each head keeps a state of [state_size, head_dim] in place of a KV cache."""

    layers: tuple[int, ...]
    num_heads: int
    num_groups: int  # The heads of a group share their queries and keys, which Mamba-2 calls C and B.
    state_size: int
    head_dim: int
    conv_kernel_size: int
    dt_rank: int = 0  # Only Mamba-1 computes its time steps through a low-rank projection.

    @property
    def is_mamba1(self) -> bool:
        """Mamba-1 has no heads or groups. Its channels are divided into some, for the kernels and for parallelism."""
        return self.dt_rank > 0

    @property
    def num_values(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def num_conv_channels(self) -> int:
        """A short convolution runs over the queries, keys and values before they reach the state."""
        if self.is_mamba1:
            return self.num_values  # Mamba-1 computes its queries and keys from the convolution's output.
        return 2 * self.num_groups * self.state_size + self.num_values


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """The encoder of an encoder-decoder model. Its hidden size and its heads are those of the decoder."""

    num_layers: int
    intermediate_size: int
    fixed_length: int = 0  # Every input has this many positions, unless this is 0.


@dataclass(frozen=True, kw_only=True)
class MediaEncoderConfig:
    """What turns a media item into embeddings: a vision tower, or for audio the computing of a spectrogram."""

    modality: Literal["image", "audio"]
    embedding_size: int  # the values for each placeholder token
    num_params: int = 0  # This and the next are estimates.
    cost_in_tokens: float = 0  # One embedding takes as much arithmetic as this many tokens of the language model.
    max_bidirectional_tokens: int = 0  # the most tokens of an image that attend to each other in both directions
    has_mrope: bool = False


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
    num_heads: int  # This and the next two are 0 in a model without attention.
    num_kv_heads: int  # This and `head_dim` are the usual values. `attention` has each layer's own.
    head_dim: int
    max_position_embeddings: int
    attention: tuple[AttentionConfig | None, ...]  # for each layer, with None for one that has no attention
    config_digest: str = field(compare=False)  # of config.json as it is stored, and of any code that came with it
    transformers_backend: TransformersBackendConfig | None = None

    # These are set only for a native model.
    intermediate_size: int = 0
    dense_layers: tuple[int, ...] = ()  # the layers that have an MLP and no experts
    has_gated_mlp: bool = True
    moe: MoEConfig | None = None
    mla: MLAConfig | None = None
    compressed_attention: CompressedAttentionConfig | None = None
    recurrent: RecurrentConfig | None = None
    num_residual_streams: int = 1  # With hyper-connections, this many hidden states pass from layer to layer.
    per_layer_embedding_size: int = 0  # Each layer has a further embedding of this size, as in the small Gemma 4s.
    encoder: EncoderConfig | None = None  # With it, the fields above describe the decoder.
    is_multimodal: bool = False  # The checkpoint has more than a language model, whether that is used or not.
    media_encoder: MediaEncoderConfig | None = None
    pooler: PoolerConfig | None = None
    tie_word_embeddings: bool = False
    embedding_name: str = EMBEDDING_NAME  # A checkpoint may store tied weights under the LM head's name alone.
    # config.json with transformers' defaults filled in. A model's file reads its own options from here.
    hf_config: Mapping[str, Any] = field(default_factory=dict)

    dtype: str = "float32"
    kv_cache_dtype: str = "float32"
    quantization: QuantizationConfig | None = None
    load_quantization: LoadQuantization | None = None  # for the weights that the checkpoint has not quantised
    has_kv_scales: bool = False  # whether the checkpoint has scales for an fp8 KV cache

    def with_precision(self, dtype: str, precision: PrecisionSettings) -> "ModelConfig":
        return replace(
            self,
            dtype=dtype,
            kv_cache_dtype=dtype if precision.kv_cache_dtype == "auto" else "float8",
            # As in vLLM, `--quantization fp8` only names what a checkpoint in FP8 is already.
            load_quantization=None if self.quantization and precision.quantization == "fp8" else precision.quantization,
        )

    @property
    def precision(self) -> str:
        """Names every precision in use, as in "bfloat16+awq-int4+fp8-kv". This text is part of the fingerprint."""
        names = [self.dtype]
        if self.quantization:
            names.append(self.quantization.name)
        if self.load_quantization:
            names.append(self.load_quantization)
        if self.kv_cache_dtype == "float8":
            names.append("scaled-fp8-kv" if self.uses_kv_scales else "fp8-kv")
        return "+".join(names)

    @property
    def integer_activation_bits(self) -> int:
        """The bits of the integers by which the C++ kernels multiply the weights, FP4 included, or 0 for floats."""
        if self.quantization:
            return 16 if any(weight_format.dtype != "float8" for weight_format in self.quantization.formats) else 0
        return {"int8": 16, "int4": 8}.get(self.load_quantization or "", 0)

    def load_quantization_of(self, projections: Iterable[str]) -> LoadQuantization | None:
        """Returns what `--quantization` rounds these projections to.

        In SmolLM2-1.7B the queries, keys and values are under 20% of the weights, but would cause 40% of int4's error.
        """
        if self.load_quantization == "int4" and any(map(_QKV_PROJECTION.search, projections)):
            return "int8"
        return self.load_quantization

    @property
    def embedding_quantization(self) -> LoadQuantization | None:
        """As in vLLM, `--quantization fp8` leaves the embedding and the LM head alone. int4 rounds them to int8."""
        return "int8" if self.load_quantization in ("int8", "int4") else None

    @property
    def uses_kv_scales(self) -> bool:
        """Latent vectors are normalised before they are stored, so they need no scale."""
        is_latent = self.mla or self.compressed_attention
        return self.has_kv_scales and self.kv_cache_dtype == "float8" and not is_latent

    @property
    def has_encoder_layers(self) -> bool:
        """Whether it is an encoder-decoder model, or an encoder alone."""
        return bool(self.encoder or (self.pooler and self.pooler.is_bidirectional))

    def require_decoder(self, command: str) -> None:
        if self.pooler or self.encoder:
            raise StartupError(
                f"{command} is for decoders that generate text, and this {self.architecture} is not one."
            )

    @property
    def has_mrope(self) -> bool:
        return bool(self.media_encoder and self.media_encoder.has_mrope)

    @property
    def media_bytes_per_token(self) -> int:
        return self.media_encoder.embedding_size * DTYPE_BYTES[self.dtype] if self.media_encoder else 0

    def max_encoder_len(self, max_model_len: int) -> int:
        return (self.encoder.fixed_length or max_model_len) if self.encoder else 0

    def max_indivisible_tokens(self, max_model_len: int) -> int:
        """The most tokens of one prompt that must be computed in a single step, or 0 if any may be chunked."""
        if self.encoder:
            return self.max_encoder_len(max_model_len)
        if self.pooler and (self.pooler.is_bidirectional or self.pooler.mode != "lasttoken"):
            return max_model_len
        return self.media_encoder.max_bidirectional_tokens if self.media_encoder else 0

    def attention_of(self, layer_index: int) -> AttentionConfig:
        attention = self.attention[layer_index]
        assert attention, f"Layer {layer_index} has no attention."
        return attention

    @property
    def sliding_windows(self) -> tuple[int, ...]:
        return tuple(layer.window if layer else 0 for layer in self.attention)
