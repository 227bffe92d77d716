"""The Llama architecture."""

import torch

from common_engine.kernels.interface import Batch, PagedAttention
from common_engine.models.config import ModelConfig
from common_engine.models.weights import Weights


class _Layer:
    def __init__(self, config: ModelConfig, weights: Weights, prefix: str) -> None:
        hidden, epsilon, cut = config.hidden_size, config.norm_epsilon, weights.split.cut
        queries, keys = cut(config.heads, config.head_size), cut(config.kv_heads, config.head_size)
        attention, mlp, inner = f"{prefix}.self_attn", f"{prefix}.mlp", cut(config.intermediate_size)
        projections = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        self.attention_norm = weights.norm(f"{prefix}.input_layernorm", hidden, epsilon)
        self.qkv = weights.spreading(projections, hidden, bias=config.attention_bias)
        self.attention_out = weights.joining(f"{attention}.o_proj", hidden, queries, bias=config.attention_bias)
        self.mlp_norm = weights.norm(f"{prefix}.post_attention_layernorm", hidden, epsilon)
        gate_and_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        self.mlp_in = weights.spreading(gate_and_up, hidden, bias=config.mlp_bias, gated=True)
        self.mlp_out = weights.joining(f"{mlp}.down_proj", hidden, inner, bias=config.mlp_bias)


class Llama:
    """One stage of it. Only the first has an embedding, and only the last a head."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        split, shape = weights.split, (config.vocab_size, config.hidden_size)
        self.hidden_size, self._is_last = config.hidden_size, split.is_last
        if split.is_first or (split.is_last and config.tied_head):
            self._embedding = weights.table("model.embed_tokens", *shape)
        if split.is_last:
            self._head = self._embedding if config.tied_head else weights.table("lm_head", *shape)
            self._norm = weights.norm("model.norm", config.hidden_size, config.norm_epsilon)
        self._layers = [_Layer(config, weights, f"model.layers.{index}") for index in split.layers(config.layers)]

    def forward(self, batch: Batch, attention: PagedAttention) -> torch.Tensor:
        """Stores every token's KV. Returns the hidden states: in the last stage, only those of `batch.output_rows`."""
        x = self._embedding.rows(batch.tokens) if batch.hidden is None else batch.hidden  # [tokens, hidden]
        runs, wanted = batch.runs, batch.output_rows if self._is_last else None
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(x, norm=layer.attention_norm)
            attention.rotate_and_store(qkv, index, runs)
            if layer is self._layers[-1] and wanted is not None:
                # With its KV stored, a token whose logits nobody wants is done.
                x, qkv, runs = x.index_select(0, wanted), qkv.index_select(0, wanted), batch.output_runs
                if not len(wanted):
                    break
            layer.attention_out(attention.attend(qkv, index, runs), add_to=x)
            layer.mlp_out(layer.mlp_in(x, norm=layer.mlp_norm), add_to=x)
        return x

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._head(hidden, norm=self._norm)
