"""Estimates a model's memory and arithmetic from its shape, for memory planning, the simulator and the roofline.

Of a native model, only the matrices are counted. Biases, norms and convolutions are left out.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from common_engine.config import LOAD_QUANT_GROUP_SIZES, LoadQuantization
from common_engine.config.model_config import (
    DTYPE_BYTES,
    KV_DTYPE_BYTES,
    AttentionConfig,
    CompressedAttentionConfig,
    IndexerConfig,
    MLAConfig,
    ModelConfig,
    RecurrentConfig,
)
from common_engine.config.quantization import QuantizedDtype

# A matrix of each part of a layer, by the names that architectures give it. A quantised model's config uses those.
_ATTENTION_NAMES = ("self_attn.o_proj", "mixer.o_proj")
_RECURRENT_NAMES = ("linear_attn.out_proj", "mixer.out_proj", "mamba.out_proj")
_MLP_NAMES = ("mlp.down_proj", "feed_forward.down_proj", "mixer.down_proj")
_EXPERT_NAMES = (
    *(f"{block}experts.0.down_proj" for block in ("mlp.", "feed_forward.", "mixer.", "")),
    *(f"{block}experts.0.w2" for block in ("mlp.", "block_sparse_moe.")),
)
_SHARED_EXPERT_NAMES = (
    *(f"{block}.shared_experts.down_proj" for block in ("mlp", "mixer")),
    *(f"{block}.shared_expert.down_proj" for block in ("mlp", "feed_forward")),
)


class LayerPart(NamedTuple):
    """The matrices of one part of one layer, such as its attention or its experts."""

    num_params: int
    bytes_per_param: float
    is_routed: bool  # A token uses only some of them.
    quantized_dtype: QuantizedDtype | None


class AttentionCost(NamedTuple):
    """What one layer's attention, or its indexer, spends on a token's context."""

    bytes_per_position: int
    operations_per_position: int
    window: int  # the most positions that it reads, or 0 for all
    is_chunked: bool = False
    compress_ratio: int = 1  # the number of tokens that one position stands for

    @property
    def bytes_per_token(self) -> float:
        """What it reads for each token of a context that is within its window."""
        return self.bytes_per_position / self.compress_ratio

    @property
    def operations_per_token(self) -> float:
        return self.operations_per_position / self.compress_ratio

    @property
    def mean_window_tokens(self) -> float:
        """The number of tokens that it covers, on average, in a context that is far longer than its window."""
        return self.window / 2 if self.is_chunked else self.window * self.compress_ratio

    def num_positions(self, context_len: float) -> float:
        if self.is_chunked:
            return context_len % self.window
        num_positions = context_len / self.compress_ratio
        return min(num_positions, self.window or num_positions)

    def num_pairs(self, num_tokens: int) -> float:
        """Counts the pairs of a query and a position that it reads, in a prefill."""
        if self.is_chunked:
            num_chunks, rest = divmod(num_tokens, self.window)
            return (num_chunks * self.window**2 + rest**2) / 2
        num_past_window = max(num_tokens - self.window * self.compress_ratio, 0) if self.window else 0
        return (num_tokens**2 - num_past_window**2) / 2 / self.compress_ratio


@dataclass(frozen=True)
class ModelSize:
    config: ModelConfig

    def num_layer_params(self, num_tokens: float | None = None) -> float:
        """Counts the parameters of all the layers, or only those that a batch of `num_tokens` is expected to use."""
        config = self.config
        if backend := config.transformers_backend:
            return backend.num_linear_params + backend.num_other_params
        return sum(self._num_used_params(part, num_tokens) for part in self.parts)

    def layer_bytes(self, num_tokens: float | None = None) -> int:
        """The bytes of the parameters that `num_layer_params` counts."""
        if backend := self.config.transformers_backend:
            other_bytes = backend.num_other_params * DTYPE_BYTES["float32"]
            # Attention has at most about a quarter of the linear weights.
            bytes_per_param = (3 * self._bytes_per_linear_param([]) + self._bytes_per_attention_param([])) / 4
            return round(backend.num_linear_params * bytes_per_param + other_bytes)
        return round(sum(self._num_used_params(part, num_tokens) * part.bytes_per_param for part in self.parts))

    def share_of_experts(self, num_tokens: float) -> float:
        """The share of a layer's experts that so many tokens are expected to choose, if each chooses at random."""
        moe = self.config.moe
        return 1 - math.pow(1 - moe.top_k / moe.num_experts, num_tokens) if moe else 0

    @property
    def expert_bytes(self) -> int:
        """The part of `weight_bytes` that is in routed experts."""
        if not self.config.moe:
            return 0
        return round(sum(part.num_params * part.bytes_per_param for part in self.parts if part.is_routed))

    @property
    def packed_weight_bytes(self) -> int:
        """The part of `weight_bytes` that the kernels hold. On the Transformers backend, torch holds the rest."""
        if backend := self.config.transformers_backend:
            return self.weight_bytes - backend.num_other_params * DTYPE_BYTES["float32"] - self._embedding_bytes
        return self.weight_bytes

    @property
    def num_lm_head_params(self) -> int:
        return self.config.vocab_size * self.config.hidden_size

    @property
    def lm_head_bytes(self) -> int:
        return round(self.num_lm_head_params * self._bytes_per_plain_param(self.config.embedding_quantization))

    @property
    def weight_bytes(self) -> int:
        embedding_bytes = self._embedding_bytes + self._per_layer_embedding_bytes
        return self.layer_bytes() + self.lm_head_bytes + embedding_bytes + self._encoder_bytes

    @property
    def attention_costs(self) -> list[AttentionCost]:
        config = self.config
        costs = [self._attention_cost(layer) for layer in config.attention if layer]
        if config.mla and config.mla.indexer:
            costs += [self._indexer_cost(config.mla.indexer)] * len(config.mla.indexer.layers)
        if compressed := config.compressed_attention:
            window_cost = costs[0]
            for layer, ratio in enumerate(compressed.compress_ratios):
                if layer in compressed.indexer.layers:
                    costs.append(window_cost._replace(window=compressed.indexer.top_k, compress_ratio=ratio))
                    costs.append(self._indexer_cost(compressed.indexer)._replace(compress_ratio=ratio))
                elif ratio:
                    costs.append(window_cost._replace(window=0, compress_ratio=ratio))
        return costs

    @property
    def num_state_values(self) -> int:
        """The size of one sequence's recurrent state, over all the layers."""
        recurrent = self.config.recurrent
        if recurrent is None:
            return 0
        return len(recurrent.layers) * recurrent.num_values * recurrent.state_size

    @property
    def state_bytes_per_step(self) -> int:
        """A step reads a sequence's recurrent state, and writes the next."""
        return 2 * self.num_state_values * DTYPE_BYTES["float32"]

    def _attention_cost(self, layer: AttentionConfig) -> AttentionCost:
        config = self.config
        value_bytes = KV_DTYPE_BYTES[config.kv_cache_dtype]
        if mla := config.mla:
            operations = 2 * config.num_heads * (2 * mla.kv_lora_rank + mla.qk_rope_head_dim)
            return AttentionCost(layer.head_dim * value_bytes, operations, mla.indexer.top_k if mla.indexer else 0)
        # In compressed attention, one vector is both the key and the value.
        num_vectors = 1 if config.compressed_attention else 2 * layer.num_kv_heads
        operations = 4 * config.num_heads * layer.head_dim
        return AttentionCost(num_vectors * layer.head_dim * value_bytes, operations, layer.window, layer.is_chunked)

    def _indexer_cost(self, indexer: IndexerConfig) -> AttentionCost:
        key_bytes = indexer.head_dim * KV_DTYPE_BYTES[self.config.kv_cache_dtype]
        return AttentionCost(key_bytes, 2 * indexer.num_heads * indexer.head_dim, window=0)

    @functools.cached_property
    def parts(self) -> list[LayerPart]:
        if self.config.transformers_backend:
            num_params = round(self.num_layer_params())
            return [LayerPart(num_params, self.layer_bytes() / num_params, False, self._quantized_dtype([]))]
        parts = []
        for layer in range(self.config.num_layers):
            for names, num_params in self._count_params_by_part(layer).items():
                size_of = self._bytes_per_attention_param if names == _ATTENTION_NAMES else self._bytes_per_linear_param
                full_names = [f"model.layers.{layer}.{name}" for name in names]
                is_routed = names == _EXPERT_NAMES
                parts.append(LayerPart(num_params, size_of(full_names), is_routed, self._quantized_dtype(full_names)))
        return parts

    def _num_used_params(self, part: LayerPart, num_tokens: float | None) -> float:
        if num_tokens is None or not part.is_routed:
            return part.num_params
        return self.share_of_experts(num_tokens) * part.num_params

    def _count_params_by_part(self, layer_index: int) -> dict[tuple[str, ...], int]:
        config = self.config
        num_matrices = 3 if config.has_gated_mlp else 2
        counts: dict[tuple[str, ...], int] = {_ATTENTION_NAMES: self._num_attention_params(layer_index)}
        if config.recurrent and layer_index in config.recurrent.layers:
            counts[_RECURRENT_NAMES] = self._num_recurrent_params(config.recurrent)
        if layer_index in config.dense_layers:
            counts[_MLP_NAMES] = num_matrices * config.intermediate_size * config.hidden_size
        if (moe := config.moe) and layer_index in moe.layers:
            expert_params = num_matrices * moe.intermediate_size * (moe.latent_size or config.hidden_size)
            counts[_EXPERT_NAMES] = moe.num_experts * expert_params
            # The router and any latent projections are counted with the shared expert.
            num_shared_rows = moe.num_experts + num_matrices * moe.shared_intermediate_size + 2 * moe.latent_size
            counts[_SHARED_EXPERT_NAMES] = num_shared_rows * config.hidden_size
        return counts

    def _num_attention_params(self, layer_index: int) -> int:
        config = self.config
        layer = config.attention[layer_index]
        if layer is None:
            return 0
        if config.compressed_attention:
            return self._num_compressed_attention_params(config.compressed_attention, layer_index)
        if config.mla:
            return self._num_mla_params(config.mla)
        num_kv_heads = layer.num_kv_heads if layer.kv_source is None or config.has_encoder_layers else 0
        num_params = 2 * (config.num_heads + num_kv_heads) * layer.head_dim * config.hidden_size
        # A decoder layer's cross-attention is as large as its self-attention.
        return 2 * num_params if config.encoder else num_params

    def _num_mla_params(self, mla: MLAConfig) -> int:
        hidden_size = self.config.hidden_size
        num_heads = self.config.num_heads
        query_size = num_heads * (mla.qk_nope_head_dim + mla.qk_rope_head_dim)
        total = mla.q_lora_rank * (hidden_size + query_size) if mla.q_lora_rank else hidden_size * query_size
        total += hidden_size * (mla.kv_lora_rank + mla.qk_rope_head_dim)
        total += mla.kv_lora_rank * num_heads * (mla.qk_nope_head_dim + mla.v_head_dim)
        total += num_heads * mla.v_head_dim * hidden_size
        if indexer := mla.indexer:
            total += mla.q_lora_rank * indexer.num_heads * indexer.head_dim
            total += hidden_size * (indexer.head_dim + indexer.num_heads)
        return total

    def _num_compressed_attention_params(self, attention: CompressedAttentionConfig, layer_index: int) -> int:
        config = self.config
        query_size = config.num_heads * config.head_dim
        total = (attention.q_lora_rank + attention.o_lora_rank) * query_size
        num_rows = attention.q_lora_rank + config.head_dim + attention.o_groups * attention.o_lora_rank
        if attention.compress_ratios[layer_index]:
            # A compressor has a value and a gate for each group that a token counts towards.
            num_rows += (
                2 * attention.groups_per_entry(layer_index) * (config.head_dim + attention.index_dim(layer_index))
            )
        if layer_index in attention.indexer.layers:
            total += attention.q_lora_rank * attention.indexer.num_heads * attention.indexer.head_dim
            num_rows += attention.indexer.num_heads
        return total + num_rows * config.hidden_size

    def _num_recurrent_params(self, recurrent: RecurrentConfig) -> int:
        # The output gate and the output projection each have a row for every value.
        total = (recurrent.num_conv_channels + 2 * recurrent.num_values) * self.config.hidden_size
        if recurrent.is_mamba1:
            total += 2 * (recurrent.dt_rank + recurrent.state_size) * recurrent.num_values
        return total

    @property
    def _embedding_bytes(self) -> int:
        if self.config.tie_word_embeddings:
            return 0
        if self.config.transformers_backend:
            return self.num_lm_head_params * DTYPE_BYTES[self.config.dtype]
        return self.lm_head_bytes

    @property
    def _encoder_bytes(self) -> int:
        config = self.config
        if config.encoder is None:
            return 0
        num_mlp_rows = (3 if config.has_gated_mlp else 2) * config.encoder.intermediate_size
        num_params = (
            config.encoder.num_layers * config.hidden_size * (4 * config.num_heads * config.head_dim + num_mlp_rows)
        )
        return round(num_params * self._bytes_per_plain_param(config.load_quantization))

    @property
    def _per_layer_embedding_bytes(self) -> int:
        config = self.config
        num_params = config.vocab_size * config.num_layers * config.per_layer_embedding_size
        return round(num_params * self._bytes_per_plain_param(config.embedding_quantization))

    def _quantized_dtype(self, names: list[str]) -> QuantizedDtype | None:
        config = self.config
        if config.quantization and (stored_format := config.quantization.format_of(names)):
            return stored_format.dtype
        return "float8" if config.load_quantization == "fp8" else config.load_quantization

    def _bytes_per_linear_param(self, names: list[str]) -> float:
        config = self.config
        stored_format = config.quantization.format_of(names) if config.quantization else None
        return (
            stored_format.bytes_per_weight if stored_format else self._bytes_per_plain_param(config.load_quantization)
        )

    def _bytes_per_attention_param(self, names: list[str]) -> float:
        """`--quantization int4` leaves most of attention in int8, which this counts for all of it."""
        if self.config.quantization:
            return self._bytes_per_linear_param(names)
        return self._bytes_per_plain_param(self.config.load_quantization_of(["q_proj"]))

    def _bytes_per_plain_param(self, quantization: LoadQuantization | None) -> float:
        """The size of a parameter that the checkpoint has not quantised."""
        if quantization is None:
            return DTYPE_BYTES[self.config.dtype]
        value_bytes, scale_bytes = (0.5, 2) if quantization == "int4" else (1, 4)
        return value_bytes + scale_bytes / LOAD_QUANT_GROUP_SIZES[quantization]
