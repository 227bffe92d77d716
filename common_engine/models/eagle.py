"""An EAGLE or EAGLE-2 head: Llama layers between the target model's embedding and its LM head."""

from collections.abc import Collection

import torch

from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.quantization import stack_weights
from common_engine.models.interfaces import SupportsDraftHeads
from common_engine.models.llama import LlamaAttention, LlamaDecoderLayer, LlamaMLP


class EagleHead:
    """Predicts the next hidden state from a hidden state and the token that was sampled from it."""

    def __init__(self, ctx: ModelContext, weight_names: Collection[str], target: SupportsDraftHeads) -> None:
        hidden_size = ctx.config.hidden_size
        quantization = ctx.config.load_quantization
        self._target = target
        # `fc` takes an embedding and a hidden state side by side. Running it in halves saves concatenating them.
        fc = ctx.weights.read_matrix("fc", hidden_size, 2 * hidden_size)
        bias = ctx.weights.read("fc.bias", hidden_size) if "fc.bias" in weight_names else None
        embedding_half = stack_weights({"fc": fc[:, :hidden_size]}, quantization=quantization)
        hidden_half = stack_weights({"fc": fc[:, hidden_size:]}, quantization=quantization)
        self._fc_embedding = ctx.kernels.create_linear(embedding_half, bias)
        self._fc_hidden = ctx.kernels.create_linear(hidden_half, None)
        self._layers = [build_llama_layer(ctx, layer_index) for layer_index in range(ctx.config.num_layers)]

    def combine_hidden_states(self, target_hidden_states: torch.Tensor) -> torch.Tensor:
        return self._target.norm(target_hidden_states)

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        assert batch.hidden_states is not None
        from_embeddings = self._fc_embedding(self._target.embed_tokens(batch.input_ids))
        hidden_states = self._fc_hidden(batch.hidden_states, residual=from_embeddings)
        for layer in self._layers:
            hidden_states, batch = layer.forward(hidden_states, batch)
        return batch.select_outputs(hidden_states)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self._target.lm_head(hidden_states)


def build_llama_layer(ctx: ModelContext, layer_index: int) -> LlamaDecoderLayer:
    config = ctx.config
    prefix = f"layers.{layer_index}"
    attention_bias = config.hf_config["attention_bias"]
    return LlamaDecoderLayer(
        # EAGLE leaves out the first layer's input norm.
        input_layernorm=RMSNorm(ctx, f"{prefix}.input_layernorm", config.hidden_size) if layer_index else None,
        self_attn=LlamaAttention(
            ctx, f"{prefix}.self_attn", layer_index, qkv_bias=attention_bias, o_bias=attention_bias
        ),
        post_attention_layernorm=RMSNorm(ctx, f"{prefix}.post_attention_layernorm", config.hidden_size),
        mlp=LlamaMLP(ctx, f"{prefix}.mlp", bias=config.hf_config["mlp_bias"]),
        is_last=layer_index == config.num_layers - 1,
    )
