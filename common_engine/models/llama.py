"""Llama, and the parts that the models of its shape share."""

from typing import Protocol

import torch

from common_engine.config.model_config import LM_HEAD_NAME
from common_engine.kernels.interface import Activation
from common_engine.layers.activation import GatedActivation, SiluAndMul
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from common_engine.layers.rotary_embedding import RotaryEmbedding
from common_engine.layers.vocab_parallel_embedding import LMHead, VocabParallelEmbedding


class Sublayer(Protocol):
    """One part of a decoder layer: an MLP, a mixture of experts, attention or a recurrent layer."""

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns its output for norm(x), added in place to `residual` if there is one."""


class DecoderLayer(Protocol):
    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch) -> tuple[torch.Tensor, ForwardBatch]:
        """Returns the new hidden states, and the batch that describes their rows. That is usually `batch` itself."""


class LlamaMLP:
    def __init__(
        self,
        ctx: ModelContext,
        prefix: str,
        *,
        intermediate_size: int = 0,
        bias: bool = False,
        activation: Activation | GatedActivation | None = None,
    ) -> None:
        """`intermediate_size` defaults to the config's."""
        config = ctx.config
        intermediate_size = intermediate_size or config.intermediate_size
        self.gate_up_proj = MergedColumnParallelLinear(
            ctx,
            [f"{prefix}.gate_proj", f"{prefix}.up_proj"],
            config.hidden_size,
            intermediate_size,
            bias=bias,
            activation=activation or SiluAndMul(),
        )
        self.down_proj = RowParallelLinear(ctx, f"{prefix}.down_proj", intermediate_size, config.hidden_size, bias=bias)

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        x = self.gate_up_proj(x, batch, norm=norm)  # [num_tokens, intermediate_size]
        return self.down_proj(x, batch, residual=residual)


class LlamaAttention:
    """The layers of a self-attention block, which `LlamaDecoderLayer` runs."""

    def __init__(
        self,
        ctx: ModelContext,
        prefix: str,
        layer_index: int,
        *,
        qkv_bias: bool = False,
        o_bias: bool = False,
        interleaved_rope: bool = False,
        attn: Attention | None = None,
    ) -> None:
        """`attn` replaces Llama's plain attention with the config's RoPE."""
        config = ctx.config
        self.qkv_proj = QKVParallelLinear(ctx, prefix, bias=qkv_bias, interleaved_rope=interleaved_rope)
        self.attn = attn or Attention(
            ctx, layer_index, rotary_emb=RotaryEmbedding(config.head_dim, config.hf_config["rope_parameters"])
        )
        self.o_proj = RowParallelLinear(
            ctx, f"{prefix}.o_proj", config.num_heads * config.head_dim, config.hidden_size, bias=o_bias
        )


class NoPEAttention(LlamaAttention):
    """Attention without RoPE, as a `Sublayer` of a hybrid model, whose recurrent layers know the order of tokens."""

    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        super().__init__(ctx, prefix, layer_index, attn=Attention(ctx, layer_index, rotary_emb=None))

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        output = self.attn(self.qkv_proj(x, batch, norm=norm), batch)
        return self.o_proj(output, batch, residual=residual)


class LlamaDecoderLayer:
    def __init__(
        self,
        *,
        input_layernorm: RMSNorm | None,
        self_attn: LlamaAttention,
        post_attention_layernorm: RMSNorm,
        mlp: Sublayer,
        is_last: bool,
    ) -> None:
        self.input_layernorm = input_layernorm
        self.self_attn = self_attn
        self.post_attention_layernorm = post_attention_layernorm
        self.mlp = mlp
        self.is_last = is_last

    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch) -> tuple[torch.Tensor, ForwardBatch]:
        self_attn = self.self_attn
        qkv = self_attn.qkv_proj(hidden_states, batch, norm=self.input_layernorm)
        if self.is_last and batch.output_indices is not None:
            # A token whose logits nobody needs is finished once the last layer has stored its keys and values.
            self_attn.attn.store_kv(qkv, batch)
            hidden_states = batch.select_outputs(hidden_states)
            qkv = batch.select_outputs(qkv)
            batch = batch.outputs_only()
            if not len(hidden_states):
                return hidden_states, batch
            attn_output = self_attn.attn.attend(qkv, batch)
        else:
            attn_output = self_attn.attn(qkv, batch)  # [num_tokens, num_heads * head_dim]
        hidden_states = self_attn.o_proj(attn_output, batch, residual=hidden_states)
        hidden_states = self.mlp.forward(
            hidden_states, batch, norm=self.post_attention_layernorm, residual=hidden_states
        )
        return hidden_states, batch


class PreNormDecoderLayer:
    """Each of its sublayers takes the hidden states through a norm of its own, and adds its output to them."""

    def __init__(self, *sublayers: tuple[RMSNorm, Sublayer]) -> None:
        self.sublayers = sublayers

    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch) -> tuple[torch.Tensor, ForwardBatch]:
        for norm, sublayer in self.sublayers:
            hidden_states = sublayer.forward(hidden_states, batch, norm=norm, residual=hidden_states)
        return hidden_states, batch


class LlamaForCausalLM:
    """One pipeline stage of Llama. A model of the same shape subclasses it and overrides the `build_` methods."""

    def __init__(self, ctx: ModelContext) -> None:
        config = ctx.config
        self.kernels = ctx.kernels
        self.is_first_stage = ctx.parallel.is_first
        self.is_last_stage = ctx.parallel.is_last
        if self.is_first_stage or (self.is_last_stage and config.tie_word_embeddings):
            self.embed_tokens = VocabParallelEmbedding(ctx, config.embedding_name)
        if self.is_last_stage:
            self.lm_head = LMHead(ctx, LM_HEAD_NAME, tied_to=self.embed_tokens if config.tie_word_embeddings else None)
            self.norm = self.build_norm(ctx, "model.norm")
        self.layers = [
            self.build_layer(ctx, f"model.layers.{layer_index}", layer_index)
            for layer_index in ctx.parallel.local_layers(config.num_layers)
        ]

    def build_layer(self, ctx: ModelContext, prefix: str, layer_index: int) -> DecoderLayer:
        return LlamaDecoderLayer(
            input_layernorm=self.build_norm(ctx, f"{prefix}.input_layernorm"),
            self_attn=self.build_attention(ctx, f"{prefix}.self_attn", layer_index),
            post_attention_layernorm=self.build_norm(ctx, f"{prefix}.post_attention_layernorm"),
            mlp=self.build_mlp(ctx, f"{prefix}.mlp", layer_index),
            is_last=layer_index == ctx.config.num_layers - 1,
        )

    def build_norm(self, ctx: ModelContext, prefix: str) -> RMSNorm:
        return RMSNorm(ctx, prefix, ctx.config.hidden_size)

    def build_attention(self, ctx: ModelContext, prefix: str, layer_index: int) -> LlamaAttention:
        bias = ctx.config.hf_config["attention_bias"]
        return LlamaAttention(ctx, prefix, layer_index, qkv_bias=bias, o_bias=bias)

    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        return LlamaMLP(ctx, prefix, bias=ctx.config.hf_config["mlp_bias"])

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.embed_tokens(input_ids)

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        hidden_states = batch.hidden_states  # [num_tokens, hidden_size]
        if hidden_states is None:
            hidden_states = batch.merge_media(self.embed_input_ids(batch.input_ids))
        for layer in self.layers:
            hidden_states, batch = layer.forward(hidden_states, batch)
        return batch.select_outputs(hidden_states) if self.is_last_stage else hidden_states

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.lm_head(hidden_states, norm=self.norm)
