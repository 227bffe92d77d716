"""Gemma 3: a norm after each sublayer as well as before it, GELU, and another RoPE in the sliding-window layers."""

import torch

from common_engine.layers.activation import GeluAndMul, Scale, SoftCap
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.rotary_embedding import RotaryEmbedding
from common_engine.models.llama import DecoderLayer, LlamaAttention, LlamaForCausalLM, LlamaMLP


def rotary_embedding_of(ctx: ModelContext, layer_index: int) -> RotaryEmbedding:
    options = ctx.config.hf_config
    rope = options["rope_parameters"][options["layer_types"][layer_index]]
    return RotaryEmbedding(ctx.config.attention_of(layer_index).head_dim, rope)


def embedding_scale(ctx: ModelContext, size: int) -> Scale:
    """Gemma was trained with the root of the size rounded to its dtype."""
    return Scale(torch.tensor(size**0.5, dtype=getattr(torch, ctx.config.dtype)).item())


class Gemma3DecoderLayer:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        config = ctx.config

        def norm(name: str, size: int = config.hidden_size) -> RMSNorm:
            return RMSNorm(ctx, f"{prefix}.{name}", size, weight_offset=1)

        attn = Attention(
            ctx,
            layer_index,
            rotary_emb=rotary_embedding_of(ctx, layer_index),
            qk_norms=(norm("self_attn.q_norm", config.head_dim), norm("self_attn.k_norm", config.head_dim)),
            scale=config.hf_config["query_pre_attn_scalar"] ** -0.5,
        )
        bias = config.hf_config["attention_bias"]
        self.self_attn = LlamaAttention(ctx, f"{prefix}.self_attn", layer_index, qkv_bias=bias, o_bias=bias, attn=attn)
        self.mlp = LlamaMLP(ctx, f"{prefix}.mlp", activation=GeluAndMul())
        self.input_layernorm = norm("input_layernorm")
        self.post_attention_layernorm = norm("post_attention_layernorm")
        self.pre_feedforward_layernorm = norm("pre_feedforward_layernorm")
        self.post_feedforward_layernorm = norm("post_feedforward_layernorm")

    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch) -> tuple[torch.Tensor, ForwardBatch]:
        qkv = self.self_attn.qkv_proj(hidden_states, batch, norm=self.input_layernorm)
        output = self.self_attn.o_proj(self.self_attn.attn(qkv, batch), batch)
        hidden_states = self.post_attention_layernorm(output, residual=hidden_states)
        output = self.mlp.forward(hidden_states, batch, norm=self.pre_feedforward_layernorm, residual=None)
        return self.post_feedforward_layernorm(output, residual=hidden_states), batch


class Gemma3ForCausalLM(LlamaForCausalLM):
    def __init__(self, ctx: ModelContext) -> None:
        super().__init__(ctx)
        self.embedding_scale = embedding_scale(ctx, ctx.config.hidden_size)
        limit = ctx.config.hf_config["final_logit_softcapping"]
        self.logit_cap = SoftCap(limit) if limit else None

    def build_layer(self, ctx: ModelContext, prefix: str, layer_index: int) -> DecoderLayer:
        return Gemma3DecoderLayer(ctx, prefix, layer_index)

    def build_norm(self, ctx: ModelContext, prefix: str) -> RMSNorm:
        return RMSNorm(ctx, prefix, ctx.config.hidden_size, weight_offset=1)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.kernels.activate(self.embed_tokens(input_ids), self.embedding_scale)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        logits = super().compute_logits(hidden_states)
        return self.kernels.activate(logits, self.logit_cap) if self.logit_cap else logits
