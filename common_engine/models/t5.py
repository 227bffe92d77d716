"""T5 and Flan-T5. A bias that depends on the distance between two tokens takes the place of position embeddings."""

import math

import torch

from common_engine.config.model_config import LM_HEAD_NAME
from common_engine.kernels.interface import Activation
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import MergedColumnParallelLinear, RowParallelLinear
from common_engine.layers.vocab_parallel_embedding import LMHead, VocabParallelEmbedding
from common_engine.models.encoder_decoder import (
    ENCODER_PAGE_LAYER,
    CrossAttention,
    EncoderDecoderModel,
    heads_projection,
)


def _norm(ctx: ModelContext, prefix: str) -> RMSNorm:
    return RMSNorm(ctx, prefix, ctx.config.hidden_size, eps=ctx.config.hf_config["layer_norm_epsilon"])


def _output_projection(ctx: ModelContext, prefix: str) -> RowParallelLinear:
    config = ctx.config
    return RowParallelLinear(ctx, f"{prefix}.o", config.num_heads * config.head_dim, config.hidden_size)


def _relative_bias(ctx: ModelContext, stack: str) -> torch.Tensor:
    """Returns the bias of every layer of the encoder or the decoder, as `AttentionOptions` takes it."""
    options = ctx.config.hf_config
    num_buckets = options["relative_attention_num_buckets"]
    max_distance = options["relative_attention_max_distance"]
    name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    bias_by_bucket = ctx.read_parameter(name, num_buckets, ctx.config.num_heads)
    offsets = torch.arange(-max_distance, max_distance + 1)
    if stack == "decoder":
        buckets = _distance_buckets(offsets.abs(), num_buckets, max_distance)
    else:
        # The encoder keeps the second half of its buckets for later tokens.
        buckets = _distance_buckets(offsets.abs(), num_buckets // 2, max_distance) + (offsets > 0) * (num_buckets // 2)
    return bias_by_bucket[buckets.to(ctx.device)].T


def _distance_buckets(distances: torch.Tensor, num_buckets: int, max_distance: int) -> torch.Tensor:
    """Half of the buckets hold one short distance each. The others grow logarithmically up to `max_distance`."""
    num_exact = num_buckets // 2
    share = (distances.clamp(min=num_exact) / num_exact).log() / math.log(max_distance / num_exact)
    logarithmic = num_exact + (share * (num_buckets - num_exact)).long()
    return torch.where(distances < num_exact, distances, logarithmic.clamp(max=num_buckets - 1))


class T5SelfAttention:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int, relative_bias: torch.Tensor) -> None:
        self.norm = _norm(ctx, f"{prefix}.layer_norm")
        self.qkv_proj = heads_projection(ctx, [f"{prefix}.SelfAttention.{name}" for name in "qkv"])
        self.attn = Attention(ctx, layer_index, rotary_emb=None, scale=1.0, relative_bias=relative_bias)
        self.o_proj = _output_projection(ctx, f"{prefix}.SelfAttention")

    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        output = self.attn(self.qkv_proj(hidden_states, None, norm=self.norm), batch)
        return self.o_proj(output, None, residual=hidden_states)


class T5FeedForward:
    def __init__(self, ctx: ModelContext, prefix: str) -> None:
        config = ctx.config
        names = ["wi_0", "wi_1"] if config.has_gated_mlp else ["wi"]
        self.norm = _norm(ctx, f"{prefix}.layer_norm")
        self.wi = MergedColumnParallelLinear(
            ctx,
            [f"{prefix}.DenseReluDense.{name}" for name in names],
            config.hidden_size,
            config.intermediate_size,
            activation=Activation(config.hf_config["activation"], is_gated=config.has_gated_mlp),
        )
        self.wo = RowParallelLinear(ctx, f"{prefix}.DenseReluDense.wo", config.intermediate_size, config.hidden_size)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.wo(self.wi(hidden_states, None, norm=self.norm), None, residual=hidden_states)


class T5EncoderBlock:
    def __init__(self, ctx: ModelContext, prefix: str, relative_bias: torch.Tensor) -> None:
        self.self_attn = T5SelfAttention(ctx, f"{prefix}.layer.0", ENCODER_PAGE_LAYER, relative_bias)
        self.feed_forward = T5FeedForward(ctx, f"{prefix}.layer.1")

    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        return self.feed_forward.forward(self.self_attn.forward(hidden_states, batch))


class T5DecoderBlock:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int, relative_bias: torch.Tensor) -> None:
        self.self_attn = T5SelfAttention(ctx, f"{prefix}.layer.0", layer_index, relative_bias)
        self.cross_norm = _norm(ctx, f"{prefix}.layer.1.layer_norm")
        cross = f"{prefix}.layer.1.EncDecAttention"
        self.cross_attn = CrossAttention(
            ctx,
            layer_index,
            # The kernels divide the scores by the root of the head size, and T5 does not.
            q_proj=heads_projection(ctx, [f"{cross}.q"], scale=ctx.config.head_dim**0.5),
            kv_proj=heads_projection(ctx, [f"{cross}.k", f"{cross}.v"]),
            o_proj=_output_projection(ctx, cross),
        )
        self.feed_forward = T5FeedForward(ctx, f"{prefix}.layer.2")

    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch, cross_batch: ForwardBatch) -> torch.Tensor:
        hidden_states = self.self_attn.forward(hidden_states, batch)
        hidden_states = self.cross_attn.forward(
            hidden_states, cross_batch, norm=self.cross_norm, residual=hidden_states
        )
        return self.feed_forward.forward(hidden_states)


class T5ForConditionalGeneration(EncoderDecoderModel):
    def __init__(self, ctx: ModelContext) -> None:
        super().__init__(ctx)
        config = ctx.config
        assert config.encoder
        self.embed_tokens = VocabParallelEmbedding(ctx, config.embedding_name)
        encoder_bias = _relative_bias(ctx, "encoder")
        self.encoder_blocks = [
            T5EncoderBlock(ctx, f"encoder.block.{index}", encoder_bias) for index in range(config.encoder.num_layers)
        ]
        self.encoder_norm = _norm(ctx, "encoder.final_layer_norm")
        decoder_bias = _relative_bias(ctx, "decoder")
        self.decoder_blocks = [
            T5DecoderBlock(ctx, f"decoder.block.{index}", index, decoder_bias) for index in range(config.num_layers)
        ]
        self.cross_attentions = [block.cross_attn for block in self.decoder_blocks]
        self.decoder_norm = _norm(ctx, "decoder.final_layer_norm")
        if config.hf_config["scale_decoder_outputs"]:
            self.decoder_norm.weight *= config.hidden_size**-0.5
        self.lm_head = LMHead(ctx, LM_HEAD_NAME, tied_to=self.embed_tokens if config.tie_word_embeddings else None)

    def encode(self, batch: ForwardBatch) -> torch.Tensor:
        hidden_states = self.embed_tokens(batch.input_ids)
        for block in self.encoder_blocks:
            hidden_states = block.forward(hidden_states, batch)
        return self.encoder_norm(hidden_states)

    def decode(self, batch: ForwardBatch, cross_batch: ForwardBatch) -> torch.Tensor:
        hidden_states = self.embed_tokens(batch.input_ids)
        for block in self.decoder_blocks:
            hidden_states = block.forward(hidden_states, batch, cross_batch)
        return hidden_states

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.lm_head(hidden_states, norm=self.decoder_norm)
