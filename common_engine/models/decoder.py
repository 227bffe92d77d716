"""The layers that the native families share. A family's file says which of their parts it has."""

import torch

from common_engine.config.model_config import HEAD, ExpertConfig, ModelConfig
from common_engine.kernels.interface import LinearKernel, PagedAttention, RMSNormParams
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.models.weights import Weights


class _Mlp:
    def __init__(self, config: ModelConfig, weights: Weights, prefix: str) -> None:
        hidden = config.hidden_size
        inner = weights.split.cut(config.intermediate_size)
        gate_and_up = {f"{prefix}.gate_proj": inner, f"{prefix}.up_proj": inner}
        self._spread = weights.spreading(gate_and_up, hidden, bias=config.mlp_bias, gated=True)
        self._join = weights.joining(f"{prefix}.down_proj", hidden, inner, bias=config.mlp_bias)

    def residual(self, x: torch.Tensor, norm: RMSNormParams, slots: torch.Tensor) -> None:
        self._join(self._spread(x, norm=norm, lora_indices=slots), residual=x, lora_indices=slots)


class _Mixture:
    def __init__(self, config: ExpertConfig, hidden: int, weights: Weights, prefix: str) -> None:
        self._router = weights.router(f"{prefix}.gate", config.count, hidden)
        self._experts = weights.experts(f"{prefix}.experts", config, hidden)

    def residual(self, x: torch.Tensor, norm: RMSNormParams, slots: torch.Tensor) -> None:
        self._experts(x, self._router(x, norm=norm), norm=norm, residual=x)


class Layer:
    def __init__(self, config: ModelConfig, weights: Weights, stem: str, index: int, *, normed: bool = True) -> None:
        hidden = config.hidden_size
        epsilon = config.norm_epsilon
        cut = weights.split.cut
        prefix = f"{stem}.{index}"
        queries = cut(config.heads, config.head_size)
        keys = cut(config.kv_heads, config.head_size)
        attention = f"{prefix}.self_attn"
        experts = config.experts
        projections = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        head_norms = f"{attention}.q_norm", f"{attention}.k_norm"
        self.attention_norm = weights.norm(hidden, epsilon, f"{prefix}.input_layernorm") if normed else None
        self.qkv = weights.spreading(projections, hidden, bias=config.qkv_bias)
        self.head_norm = weights.norm(config.head_size, epsilon, *head_norms) if config.head_norm else None
        self.sliding_window = config.windows[index]
        self.attention_out = weights.joining(f"{attention}.o_proj", hidden, queries, bias=config.out_bias)
        self.mlp_norm = weights.norm(hidden, epsilon, f"{prefix}.post_attention_layernorm")
        self.mlp = (
            _Mixture(experts, hidden, weights, f"{prefix}.{experts.module}")
            if experts and index in experts.layers
            else _Mlp(config, weights, f"{prefix}.mlp")
        )


class Ends:
    """What lies before and after the layers. Only the first stage has an embedding, and only the last a head."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        split = weights.split
        shape = (config.vocab_size, config.hidden_size)
        if split.is_first or (split.is_last and config.tied_head):
            self.embedding = weights.embedding(config.embedding_name, *shape)
        if split.is_last:
            self.head: LinearKernel = self.embedding if config.tied_head else weights.head(HEAD, *shape)
            self.norm = weights.norm(config.hidden_size, config.norm_epsilon, "model.norm")


class Decoder:
    """One stage of a model."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        split = weights.split
        self.ends = Ends(config, weights)
        self.incoming_size = None if split.is_first else config.hidden_size
        self._is_last = split.is_last
        self._layers = [Layer(config, weights, "model.layers", index) for index in split.layers(config.layers)]

    def forward(self, batch: ForwardBatch, attention: PagedAttention, rotary: torch.Tensor) -> torch.Tensor:
        x = self.ends.embedding.embed(batch.tokens) if batch.hidden is None else batch.hidden  # [tokens, hidden]
        return run_layers(self._layers, x, batch, attention, rotary, is_last=self._is_last)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.ends.head(hidden, norm=self.ends.norm)


def run_layers(
    layers: list[Layer],
    x: torch.Tensor,
    batch: ForwardBatch,
    attention: PagedAttention,
    rotary: torch.Tensor,
    *,
    is_last: bool,
) -> torch.Tensor:
    runs = batch.runs
    slots = batch.slots
    wanted = batch.output_rows if is_last else None
    for index, layer in enumerate(layers):
        qkv = layer.qkv(x, norm=layer.attention_norm, lora_indices=slots)
        attention.rotate_and_store(qkv, index, runs, rotary, layer.head_norm)
        if layer is layers[-1] and wanted is not None:
            # With its KV stored, a token whose logits nobody wants is done.
            (x, qkv, slots), runs = (each.index_select(0, wanted) for each in (x, qkv, slots)), batch.output_runs
            if not len(wanted):
                break
        layer.attention_out(attention.attend(qkv, index, runs, layer.sliding_window), residual=x, lora_indices=slots)
        layer.mlp.residual(x, layer.mlp_norm, slots)
    return x
