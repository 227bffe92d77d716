"""Whisper. Its encoder takes the log-mel spectrogram of 30 seconds of audio, with two frames for each position."""

import torch
from torch.nn import functional

from common_engine.config.model_config import LM_HEAD_NAME
from common_engine.kernels.interface import Activation
from common_engine.layers.activation import GELU
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.layernorm import LayerNorm
from common_engine.layers.linear import ColumnParallelLinear, RowParallelLinear
from common_engine.layers.quantization import stack_weights
from common_engine.layers.vocab_parallel_embedding import LMHead, VocabParallelEmbedding
from common_engine.models.encoder_decoder import (
    ENCODER_PAGE_LAYER,
    CrossAttention,
    EncoderDecoderModel,
    heads_projection,
)

_CONV_KERNEL_SIZE = 3
_LAYER_NORM_EPS = 1e-5


def _norm(ctx: ModelContext, prefix: str) -> LayerNorm:
    return LayerNorm(ctx, prefix, ctx.config.hidden_size, eps=_LAYER_NORM_EPS)


def _output_projection(ctx: ModelContext, prefix: str) -> RowParallelLinear:
    return RowParallelLinear(ctx, f"{prefix}.out_proj", ctx.config.hidden_size, ctx.config.hidden_size, bias=True)


class WhisperConv:
    """A convolution over time and then GELU, as a matrix multiplication, which the kernels make batch-invariant."""

    def __init__(self, ctx: ModelContext, prefix: str, num_channels: int, *, stride: int) -> None:
        size = ctx.config.hidden_size
        weight = ctx.weights.read(f"{prefix}.weight", size, num_channels, _CONV_KERNEL_SIZE).flatten(1)
        bias = ctx.weights.read(f"{prefix}.bias", size)
        self.linear = ctx.kernels.create_linear(
            stack_weights({prefix: weight}, quantization=None), bias, activation=GELU()
        )
        self.stride = stride

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        """Takes [num_inputs, num_frames, num_channels]."""
        windows = functional.pad(frames, (0, 0, 1, 1)).unfold(1, _CONV_KERNEL_SIZE, self.stride)
        output = self.linear(windows.flatten(2).flatten(0, 1).contiguous())
        return output.float().view(len(frames), -1, output.shape[1])


class WhisperSelfAttention:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        q, k, v = (f"{prefix}.self_attn.{name}_proj" for name in "qkv")
        self.norm = _norm(ctx, f"{prefix}.self_attn_layer_norm")
        self.qkv_proj = heads_projection(ctx, [q, k, v], biased=[q, v])
        self.attn = Attention(ctx, layer_index, rotary_emb=None)
        self.o_proj = _output_projection(ctx, f"{prefix}.self_attn")

    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        output = self.attn(self.qkv_proj(self.norm(hidden_states), None), batch)
        return self.o_proj(output, None, residual=hidden_states)


class WhisperMLP:
    def __init__(self, ctx: ModelContext, prefix: str, intermediate_size: int) -> None:
        size = ctx.config.hidden_size
        activation = Activation(ctx.config.hf_config["activation"])
        self.norm = _norm(ctx, f"{prefix}.final_layer_norm")
        self.fc1 = ColumnParallelLinear(ctx, f"{prefix}.fc1", size, intermediate_size, bias=True, activation=activation)
        self.fc2 = RowParallelLinear(ctx, f"{prefix}.fc2", intermediate_size, size, bias=True)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.fc2(self.fc1(self.norm(hidden_states), None), None, residual=hidden_states)


class WhisperEncoder:
    def __init__(self, ctx: ModelContext, prefix: str) -> None:
        config = ctx.config
        encoder = config.encoder
        assert encoder
        self.num_mel_bins: int = config.hf_config["num_mel_bins"]
        self.conv1 = WhisperConv(ctx, f"{prefix}.conv1", self.num_mel_bins, stride=1)
        self.conv2 = WhisperConv(ctx, f"{prefix}.conv2", config.hidden_size, stride=2)
        self.positions = ctx.read_parameter(
            f"{prefix}.embed_positions.weight", encoder.fixed_length, config.hidden_size
        )
        layer_prefixes = [f"{prefix}.layers.{index}" for index in range(encoder.num_layers)]
        self.layers = [
            (WhisperSelfAttention(ctx, layer, ENCODER_PAGE_LAYER), WhisperMLP(ctx, layer, encoder.intermediate_size))
            for layer in layer_prefixes
        ]
        self.norm = _norm(ctx, f"{prefix}.layer_norm")

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        assert batch.media
        spectrograms = batch.media.values.view(-1, 2 * len(self.positions), self.num_mel_bins)
        hidden_states = (self.conv2.forward(self.conv1.forward(spectrograms)) + self.positions).flatten(0, 1)
        for self_attn, mlp in self.layers:
            hidden_states = mlp.forward(self_attn.forward(hidden_states, batch))
        return self.norm(hidden_states)


class WhisperDecoderLayer:
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        q, k, v = (f"{prefix}.encoder_attn.{name}_proj" for name in "qkv")
        self.self_attn = WhisperSelfAttention(ctx, prefix, layer_index)
        self.cross_norm = _norm(ctx, f"{prefix}.encoder_attn_layer_norm")
        self.cross_attn = CrossAttention(
            ctx,
            layer_index,
            q_proj=heads_projection(ctx, [q], biased=[q]),
            kv_proj=heads_projection(ctx, [k, v], biased=[v]),
            o_proj=_output_projection(ctx, f"{prefix}.encoder_attn"),
        )
        self.mlp = WhisperMLP(ctx, prefix, ctx.config.intermediate_size)

    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch, cross_batch: ForwardBatch) -> torch.Tensor:
        hidden_states = self.self_attn.forward(hidden_states, batch)
        hidden_states = self.cross_attn.forward(self.cross_norm(hidden_states), cross_batch, residual=hidden_states)
        return self.mlp.forward(hidden_states)


class WhisperForConditionalGeneration(EncoderDecoderModel):
    def __init__(self, ctx: ModelContext) -> None:
        super().__init__(ctx)
        config = ctx.config
        self.encoder = WhisperEncoder(ctx, "model.encoder")
        self.embed_tokens = VocabParallelEmbedding(ctx, config.embedding_name)
        self.positions = ctx.read_parameter(
            "model.decoder.embed_positions.weight", config.max_position_embeddings, config.hidden_size
        )
        self.layers = [
            WhisperDecoderLayer(ctx, f"model.decoder.layers.{index}", index) for index in range(config.num_layers)
        ]
        self.cross_attentions = [layer.cross_attn for layer in self.layers]
        self.norm = _norm(ctx, "model.decoder.layer_norm")
        self.lm_head = LMHead(ctx, LM_HEAD_NAME, tied_to=self.embed_tokens if config.tie_word_embeddings else None)

    def encode(self, batch: ForwardBatch) -> torch.Tensor:
        return self.encoder.forward(batch)

    def decode(self, batch: ForwardBatch, cross_batch: ForwardBatch) -> torch.Tensor:
        hidden_states = self.embed_tokens(batch.input_ids)
        hidden_states += self.positions.index_select(0, batch.compute_positions())
        for layer in self.layers:
            hidden_states = layer.forward(hidden_states, batch, cross_batch)
        return hidden_states

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.lm_head(self.norm(hidden_states))
