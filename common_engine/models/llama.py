"""The Llama architecture."""

import torch

from common_engine.kernels.interface import Batch, PagedAttention
from common_engine.models.config import ModelConfig
from common_engine.models.weights import Weights


class _Layer:
    def __init__(self, config: ModelConfig, weights: Weights, prefix: str) -> None:
        hidden, inner, epsilon = config.hidden_size, config.intermediate_size, config.norm_epsilon
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        projections = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        self.attention_norm = weights.norm(f"{prefix}.input_layernorm", hidden, epsilon)
        self.qkv = weights.linear(projections, hidden, bias=config.attention_bias)
        self.attention_out = weights.linear({f"{attention}.o_proj": hidden}, queries, bias=config.attention_bias)
        self.mlp_norm = weights.norm(f"{prefix}.post_attention_layernorm", hidden, epsilon)
        gate_and_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        self.mlp_in = weights.linear(gate_and_up, hidden, bias=config.mlp_bias, gated=True)
        self.mlp_out = weights.linear({f"{mlp}.down_proj": hidden}, inner, bias=config.mlp_bias)


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        weights.check_layers(config.layers)
        hidden, vocab = config.hidden_size, config.vocab_size
        self._embedding = weights.linear({"model.embed_tokens": vocab}, hidden)
        self._head = self._embedding if config.tied_head else weights.linear({"lm_head": vocab}, hidden)
        self._layers = [_Layer(config, weights, f"model.layers.{index}") for index in range(config.layers)]
        self._norm = weights.norm("model.norm", hidden, config.norm_epsilon)

    def forward(self, batch: Batch, attention: PagedAttention) -> torch.Tensor:
        """Stores every token's KV, and returns the hidden states of `batch.output_rows`."""
        x, runs = self._embedding.rows(batch.tokens), batch.runs  # [tokens, hidden]
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(x, norm=layer.attention_norm)
            attention.rotate_and_store(qkv, index, runs)
            if layer is self._layers[-1] and batch.output_rows is not None:
                # With its KV stored, a token whose logits nobody wants is done.
                x, qkv, runs = (
                    x.index_select(0, batch.output_rows),
                    qkv.index_select(0, batch.output_rows),
                    batch.output_runs,
                )
            layer.attention_out(attention.attend(qkv, index, runs), add_to=x)
            layer.mlp_out(layer.mlp_in(x, norm=layer.mlp_norm), add_to=x)
        return x

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head(hidden, norm=self._norm)
