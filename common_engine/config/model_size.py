"""Estimates a model's memory and arithmetic from its shape, for memory planning, the simulator and the roofline.

A native model is counted as if each layer had attention and a gated MLP or experts. Biases and norms are left out.
"""

from dataclasses import dataclass

from common_engine.config import INT8_GROUP_SIZE
from common_engine.config.model_config import DTYPE_BYTES, ModelConfig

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
        # Every matrix has the hidden size on one side, so only the other side is summed here.
        num_rows: float = config.num_layers * 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
        num_rows += config.num_dense_layers * 3 * config.intermediate_size
        if moe := config.moe:
            used_share = 1 if num_tokens is None else 1 - (1 - moe.top_k / moe.num_experts) ** num_tokens
            num_rows += len(moe.layers) * moe.num_experts * (1 + 3 * moe.intermediate_size * used_share)
        return num_rows * config.hidden_size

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
        return self.layer_bytes() + self.lm_head_bytes + self._embedding_bytes

    @property
    def attention_flops_per_pair(self) -> int:
        """The operations that one query spends on one position of its context, over all the layers."""
        return 4 * self.config.num_layers * self.config.num_heads * self.config.head_dim

    @property
    def _embedding_bytes(self) -> int:
        if self.config.tie_word_embeddings:
            return 0
        if self.config.transformers_backend:
            return self.num_lm_head_params * DTYPE_BYTES[self.config.dtype]
        return self.lm_head_bytes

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
