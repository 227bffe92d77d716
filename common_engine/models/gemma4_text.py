"""Gemma 4: Gemma 3 with larger heads in its full-attention layers, which may use their keys as their values.

The large models have experts beside each MLP. The small ones have an embedding for each layer, and their last layers
attend to the keys and values of earlier ones.
"""

from typing import cast

import torch

from common_engine.config.model_config import MoEConfig
from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import RMSNormParams
from common_engine.layers.activation import GeluAndMul, Scale
from common_engine.layers.attention import Attention, SharedKVAttention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.fused_moe import FusedMoE, TopKRouting
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import GateLinear, LinearBase, ReplicatedLinear, RowParallelLinear
from common_engine.layers.quantization import stack_weights
from common_engine.layers.vocab_parallel_embedding import VocabParallelEmbedding
from common_engine.layers.weights import LinearShard
from common_engine.models.gemma3_text import Gemma3ForCausalLM, embedding_scale, rotary_embedding_of
from common_engine.models.llama import DecoderLayer, LlamaMLP

OPTIONAL_FEATURES = ("per_layer_heads",)


class Gemma4Attention:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        config = ctx.config
        options = config.hf_config
        layer = config.attention_of(layer_index)
        query_rows = ctx.parallel.tp_slice(config.num_heads, layer.head_dim)
        kv_rows = ctx.parallel.tp_slice(layer.num_kv_heads, layer.head_dim)
        rotary_emb = rotary_embedding_of(ctx, layer_index)
        q_norm = RMSNorm(ctx, f"{prefix}.q_norm", layer.head_dim)
        outputs = {f"{prefix}.q_proj": query_rows}
        # The tokens of an image see each other only in the sliding-window layers.
        is_always_causal = not layer.window
        self.attn: Attention
        self.v_norm = None
        self.kv_size = kv_rows.local_size
        if layer.kv_source is None:
            if options["attention_k_eq_v"] and not layer.window:
                # The keys and the values come from the same projection, but get different norms.
                outputs[f"{prefix}.k_proj"] = kv_rows._replace(local=kv_rows.indices * 2)
            else:
                outputs |= {f"{prefix}.k_proj": kv_rows, f"{prefix}.v_proj": kv_rows}
            k_norm = RMSNorm(ctx, f"{prefix}.k_norm", layer.head_dim)
            self.v_norm = RMSNorm(ctx, None, layer.head_dim, num_heads=self.kv_size // layer.head_dim)
            self.attn = Attention(
                ctx,
                layer_index,
                rotary_emb=rotary_emb,
                qk_norms=(q_norm, k_norm),
                scale=1.0,
                is_always_causal=is_always_causal,
            )
        else:
            self.attn = SharedKVAttention(
                ctx, layer_index, rotary_emb=rotary_emb, q_norm=q_norm, scale=1.0, is_always_causal=is_always_causal
            )
        bias = options["attention_bias"]
        self.qkv_proj = LinearBase(ctx, LinearShard(outputs, ShardSlice.whole(config.hidden_size)), bias=bias)
        self.o_proj = RowParallelLinear(ctx, f"{prefix}.o_proj", query_rows.full_size, config.hidden_size, bias=bias)

    def forward(self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm) -> torch.Tensor:
        qkv = self.qkv_proj(x, batch, norm=norm)
        if self.v_norm:
            self.v_norm.in_place(qkv.narrow(1, -self.kv_size, self.kv_size))
        return self.o_proj(self.attn(qkv, batch), batch)


class Gemma4MoE:
    """The experts that run beside a layer's MLP. The two outputs each get a norm before they are added."""

    def __init__(self, ctx: ModelContext, prefix: str, moe: MoEConfig) -> None:
        hidden_size = ctx.config.hidden_size
        router_scale = ctx.read_parameter(f"{prefix}.router.scale", hidden_size) * hidden_size**-0.5
        self.router_norm = RMSNormParams(router_scale, ctx.config.hf_config["rms_norm_eps"])
        self.router = GateLinear(ctx, f"{prefix}.router.proj", moe.num_experts)
        expert_scales = ctx.read_parameter(f"{prefix}.router.per_expert_scale", moe.num_experts)
        routing = TopKRouting(moe.top_k, renormalize=True, scales=expert_scales)
        self.experts = FusedMoE(ctx, f"{prefix}.experts", routing=routing, activation=GeluAndMul())
        self.mlp_output_norm = RMSNorm(ctx, f"{prefix}.post_feedforward_layernorm_1", hidden_size)
        self.input_norm = RMSNorm(ctx, f"{prefix}.pre_feedforward_layernorm_2", hidden_size)
        self.output_norm = RMSNorm(ctx, f"{prefix}.post_feedforward_layernorm_2", hidden_size)

    def forward(self, hidden_states: torch.Tensor, mlp_output: torch.Tensor) -> torch.Tensor:
        router_logits = self.router(hidden_states, norm=self.router_norm)
        output = self.experts(hidden_states, router_logits, norm=self.input_norm)
        return self.output_norm(output, residual=self.mlp_output_norm(mlp_output))


class Gemma4PerLayerEmbeddings:
    """Gives each layer an input of its own: a further embedding of the token, mixed with a projection of the first."""

    def __init__(self, ctx: ModelContext) -> None:
        config = ctx.config
        self.kernels = ctx.kernels
        self.size = config.per_layer_embedding_size
        self.pad_token_id = config.hf_config["pad_token_id"]
        total_size = config.num_layers * self.size
        table = ctx.weights.read("model.embed_tokens_per_layer.weight", config.vocab_size, total_size)
        self.table = ctx.kernels.create_linear(
            stack_weights({"table": table}, quantization=config.embedding_quantization), None
        )
        self.table_scale = embedding_scale(ctx, self.size)
        self.projection = ReplicatedLinear(ctx, "model.per_layer_model_projection", config.hidden_size, total_size)
        self.projection_scale = Scale(config.hidden_size**-0.5)
        self.norm = RMSNorm(ctx, "model.per_layer_projection_norm", self.size, num_heads=config.num_layers)

    def forward(self, embeddings: torch.Tensor, batch: ForwardBatch) -> tuple[torch.Tensor, ...]:
        """Returns each layer's input."""
        activate = self.kernels.activate
        projected = self.norm(activate(self.projection(embeddings, batch), self.projection_scale))
        input_ids = batch.input_ids
        if batch.media:
            # As in transformers, an image's tokens look up the padding token in this table.
            input_ids = input_ids.index_fill(0, batch.media.rows, self.pad_token_id)
        total = activate(self.table.embed(input_ids), self.table_scale, residual=projected)
        return tuple(activate(total, Scale(2**-0.5)).split(self.size, dim=1))


class Gemma4PerLayerInput:
    """Gates a layer's own input by the hidden states, and adds it to them."""

    def __init__(self, ctx: ModelContext, prefix: str) -> None:
        hidden_size = ctx.config.hidden_size
        size = ctx.config.per_layer_embedding_size
        self.kernels = ctx.kernels
        self.gate = ReplicatedLinear(ctx, f"{prefix}.per_layer_input_gate", hidden_size, size)
        self.projection = ReplicatedLinear(ctx, f"{prefix}.per_layer_projection", size, hidden_size)
        self.norm = RMSNorm(ctx, f"{prefix}.post_per_layer_input_norm", hidden_size)

    def forward(self, hidden_states: torch.Tensor, layer_input: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        gated = self.kernels.activate(self.gate(hidden_states, batch), GeluAndMul(), up=layer_input)
        return self.norm(self.projection(gated, batch), residual=hidden_states)


class Gemma4DecoderLayer:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        config = ctx.config
        self.kernels = ctx.kernels
        self.layer_index = layer_index
        self.self_attn = Gemma4Attention(ctx, f"{prefix}.self_attn", layer_index)
        shares_kv = config.attention_of(layer_index).kv_source is not None
        width_factor = 2 if shares_kv and config.hf_config["use_double_wide_mlp"] else 1
        mlp_size = width_factor * config.intermediate_size
        self.mlp = LlamaMLP(ctx, f"{prefix}.mlp", intermediate_size=mlp_size, activation=GeluAndMul())
        self.moe = Gemma4MoE(ctx, prefix, config.moe) if config.moe else None
        self.per_layer_input = Gemma4PerLayerInput(ctx, prefix) if config.per_layer_embedding_size else None
        self.input_layernorm = RMSNorm(ctx, f"{prefix}.input_layernorm", config.hidden_size)
        self.post_attention_layernorm = RMSNorm(ctx, f"{prefix}.post_attention_layernorm", config.hidden_size)
        self.pre_feedforward_layernorm = RMSNorm(ctx, f"{prefix}.pre_feedforward_layernorm", config.hidden_size)
        self.post_feedforward_layernorm = RMSNorm(ctx, f"{prefix}.post_feedforward_layernorm", config.hidden_size)
        self.layer_scalar = Scale(ctx.weights.read(f"{prefix}.layer_scalar", 1).item())

    def forward(
        self, hidden_states: torch.Tensor, batch: ForwardBatch, layer_inputs: tuple[torch.Tensor, ...] = ()
    ) -> tuple[torch.Tensor, ForwardBatch]:
        output = self.self_attn.forward(hidden_states, batch, norm=self.input_layernorm)
        hidden_states = self.post_attention_layernorm(output, residual=hidden_states)
        output = self.mlp.forward(hidden_states, batch, norm=self.pre_feedforward_layernorm, residual=None)
        if self.moe:
            output = self.moe.forward(hidden_states, output)
        hidden_states = self.post_feedforward_layernorm(output, residual=hidden_states)
        if self.per_layer_input:
            hidden_states = self.per_layer_input.forward(hidden_states, layer_inputs[self.layer_index], batch)
        return self.kernels.activate(hidden_states, self.layer_scalar), batch


class Gemma4ForCausalLM(Gemma3ForCausalLM):
    def __init__(self, ctx: ModelContext) -> None:
        super().__init__(ctx)
        has_layer_inputs = ctx.config.per_layer_embedding_size and self.layers
        self.per_layer_embeddings = Gemma4PerLayerEmbeddings(ctx) if has_layer_inputs else None
        if has_layer_inputs and not hasattr(self, "embed_tokens"):
            # Every pipeline stage works its layers' inputs out from the tokens.
            self.embed_tokens = VocabParallelEmbedding(ctx, ctx.config.embedding_name)

    def build_layer(self, ctx: ModelContext, prefix: str, layer_index: int) -> DecoderLayer:
        return Gemma4DecoderLayer(ctx, prefix, layer_index)

    def build_norm(self, ctx: ModelContext, prefix: str) -> RMSNorm:
        return RMSNorm(ctx, prefix, ctx.config.hidden_size)

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        if self.per_layer_embeddings is None:
            return super().forward(batch)
        embeddings = batch.merge_media(self.embed_input_ids(batch.input_ids))
        layer_inputs = self.per_layer_embeddings.forward(embeddings, batch)
        hidden_states = embeddings if batch.hidden_states is None else batch.hidden_states
        for layer in cast(list[Gemma4DecoderLayer], self.layers):
            hidden_states, batch = layer.forward(hidden_states, batch, layer_inputs)
        return batch.select_outputs(hidden_states) if self.is_last_stage else hidden_states
