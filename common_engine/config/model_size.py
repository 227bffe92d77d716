"""Estimates a model's memory and arithmetic from its shape, for memory planning, the simulator and the roofline.

Of a native model, only the matrices are counted. Biases, norms and convolutions are left out.
"""

from dataclasses import dataclass

from common_engine.config import INT8_GROUP_SIZE
from common_engine.config.model_config import DTYPE_BYTES, KV_DTYPE_BYTES, AttentionConfig, MLAConfig, ModelConfig

# In memory, a scale and its zero point take this much together.
_SCALE_BYTES = 4


@dataclass(frozen=True)
class ModelSize:
    config: ModelConfig

    def num_layer_params(self, num_tokens: float | None = None) -> float:
        """Counts the parameters of all the layers, or only those that a batch of `num_tokens` is expected to use."""
        config = self.config
        if backend := config.transformers_backend:
            return backend.num_linear_params + backend.num_other_params
        num_attention_params = sum(self._num_attention_params(layer) for layer in config.attention if layer)
        return num_attention_params + self._num_recurrent_params + self._num_mlp_params(num_tokens)

    def layer_bytes(self, num_tokens: float | None = None) -> int:
        """The bytes of the parameters that `num_layer_params` counts."""
        if backend := self.config.transformers_backend:
            other_bytes = backend.num_other_params * DTYPE_BYTES["float32"]
            return round(backend.num_linear_params * self._bytes_per_linear_param + other_bytes)
        return round(self.num_layer_params(num_tokens) * self._bytes_per_linear_param)

    @property
    def num_lm_head_params(self) -> int:
        return self.config.vocab_size * self.config.hidden_size

    @property
    def lm_head_bytes(self) -> int:
        return round(self.num_lm_head_params * self._bytes_per_plain_param)

    @property
    def weight_bytes(self) -> int:
        return self.layer_bytes() + self.lm_head_bytes + self._embedding_bytes + self._per_layer_embedding_bytes

    def attention_flops_per_position(self, layer: AttentionConfig) -> int:
        """The operations that one token spends in one layer on each position that it attends to."""
        if mla := self.config.mla:
            return 2 * self.config.num_heads * (2 * mla.kv_lora_rank + mla.qk_rope_head_dim)
        return 4 * self.config.num_heads * layer.head_dim

    def kv_bytes_per_position(self, layer: AttentionConfig) -> int:
        """The bytes that one token reads in one layer for each position that it attends to."""
        if mla := self.config.mla:
            return (mla.kv_lora_rank + mla.qk_rope_head_dim) * self.kv_value_bytes
        return 2 * layer.num_kv_heads * layer.head_dim * self.kv_value_bytes

    @property
    def kv_value_bytes(self) -> int:
        return KV_DTYPE_BYTES[self.config.kv_cache_dtype]

    @property
    def attention_flops_per_pair(self) -> int:
        """The operations that one token spends on one position of a short context, over all the layers."""
        return sum(self.attention_flops_per_position(layer) for layer in self.config.attention if layer)

    @property
    def num_state_values(self) -> int:
        """The size of one sequence's recurrent state, over all the layers."""
        recurrent = self.config.recurrent
        if recurrent is None:
            return 0
        return len(recurrent.layers) * recurrent.num_heads * recurrent.state_size * recurrent.head_dim

    def _num_attention_params(self, layer: AttentionConfig) -> int:
        config = self.config
        if config.mla:
            return self._num_mla_params(config.mla)
        num_kv_heads = layer.num_kv_heads if layer.kv_source is None else 0
        return 2 * (config.num_heads + num_kv_heads) * layer.head_dim * config.hidden_size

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

    @property
    def _num_recurrent_params(self) -> int:
        recurrent = self.config.recurrent
        if recurrent is None:
            return 0
        # The output gate and the output projection each have a row for every value.
        num_rows = recurrent.num_conv_channels + 2 * recurrent.num_heads * recurrent.head_dim
        return len(recurrent.layers) * num_rows * self.config.hidden_size

    def _num_mlp_params(self, num_tokens: float | None) -> float:
        config = self.config
        num_matrices = 3 if config.has_gated_mlp else 2
        total: float = len(config.dense_layers) * num_matrices * config.intermediate_size * config.hidden_size
        if moe := config.moe:
            used_share = 1 if num_tokens is None else 1 - (1 - moe.top_k / moe.num_experts) ** num_tokens
            expert_params = num_matrices * moe.intermediate_size * (moe.latent_size or config.hidden_size)
            num_shared_rows = moe.num_experts + num_matrices * moe.shared_intermediate_size + 2 * moe.latent_size
            total += len(moe.layers) * moe.num_experts * used_share * expert_params
            total += len(moe.layers) * num_shared_rows * config.hidden_size
        return total

    @property
    def _embedding_bytes(self) -> int:
        if self.config.tie_word_embeddings:
            return 0
        if self.config.transformers_backend:
            return self.num_lm_head_params * DTYPE_BYTES[self.config.dtype]
        return self.lm_head_bytes

    @property
    def _per_layer_embedding_bytes(self) -> int:
        config = self.config
        num_params = config.vocab_size * config.num_layers * config.per_layer_embedding_size
        return round(num_params * self._bytes_per_plain_param)

    @property
    def _bytes_per_linear_param(self) -> float:
        quantization = self.config.quantization
        if quantization is None:
            return self._bytes_per_plain_param
        value_bytes = 0.5 if quantization.dtype == "int4" else 1
        return value_bytes + _SCALE_BYTES / quantization.group_size if quantization.group_size else value_bytes

    @property
    def _bytes_per_plain_param(self) -> float:
        """The size of a parameter that the checkpoint has not quantised."""
        return 1 + _SCALE_BYTES / INT8_GROUP_SIZE if self.config.quantize_to_int8 else DTYPE_BYTES[self.config.dtype]
