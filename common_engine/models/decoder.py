"""The Llama architecture."""

import torch

from common_engine.kernels.interface import Batch, PagedAttention
from common_engine.models.config import ModelConfig
from common_engine.models.weights import Weights


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, prefix: str, *, normed: bool = True) -> None:
        hidden, epsilon, cut = config.hidden_size, config.norm_epsilon, weights.split.cut
        queries, keys = cut(config.heads, config.head_size), cut(config.kv_heads, config.head_size)
        attention, mlp, inner = f"{prefix}.self_attn", f"{prefix}.mlp", cut(config.intermediate_size)
        projections = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        self.attention_norm = weights.norm(f"{prefix}.input_layernorm", hidden, epsilon) if normed else None
        self.qkv = weights.spreading(projections, hidden, bias=config.attention_bias)
        self.attention_out = weights.joining(f"{attention}.o_proj", hidden, queries, bias=config.attention_bias)
        self.mlp_norm = weights.norm(f"{prefix}.post_attention_layernorm", hidden, epsilon)
        gate_and_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        self.mlp_in = weights.spreading(gate_and_up, hidden, bias=config.mlp_bias, gated=True)
        self.mlp_out = weights.joining(f"{mlp}.down_proj", hidden, inner, bias=config.mlp_bias)


class Ends:
    """What lies before and after the layers. Only the first stage has an embedding, and only the last a head."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        split, shape = weights.split, (config.vocab_size, config.hidden_size)
        if split.is_first or (split.is_last and config.tied_head):
            self.embedding = weights.table("model.embed_tokens", *shape)
        if split.is_last:
            self.head = self.embedding if config.tied_head else weights.table("lm_head", *shape)
            self.norm = weights.norm("model.norm", config.hidden_size, config.norm_epsilon)


class Llama:
    """One stage of it."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        split, self.ends = weights.split, Ends(config, weights)
        self.incoming_size, self._is_last = None if split.is_first else config.hidden_size, split.is_last
        self._layers = [Layer(config, weights, f"model.layers.{index}") for index in split.layers(config.layers)]

    def forward(self, batch: Batch, attention: PagedAttention) -> torch.Tensor:
        x = self.ends.embedding.rows(batch.tokens) if batch.hidden is None else batch.hidden  # [tokens, hidden]
        return run_layers(self._layers, x, batch, attention, is_last=self._is_last)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.ends.head(hidden, norm=self.ends.norm)


def run_layers(
    layers: list[Layer], x: torch.Tensor, batch: Batch, attention: PagedAttention, *, is_last: bool
) -> torch.Tensor:
    runs, wanted = batch.runs, batch.output_rows if is_last else None
    for index, layer in enumerate(layers):
        qkv = layer.qkv(x, norm=layer.attention_norm)
        attention.rotate_and_store(qkv, index, runs)
        if layer is layers[-1] and wanted is not None:
            # With its KV stored, a token whose logits nobody wants is done.
            x, qkv, runs = x.index_select(0, wanted), qkv.index_select(0, wanted), batch.output_runs
            if not len(wanted):
                break
        layer.attention_out(attention.attend(qkv, index, runs), add_to=x)
        layer.mlp_out(layer.mlp_in(x, norm=layer.mlp_norm), add_to=x)
    return x
