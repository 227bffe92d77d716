"""The language model of Qwen3-VL: Qwen3, whose first layers each add a further feature of an image's tokens."""

from dataclasses import replace

import torch

from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.models.llama import DecoderLayer
from common_engine.models.qwen3 import Qwen3ForCausalLM


class DeepStackLayer:
    """Adds the features that the vision tower took from one of its inner layers to a decoder layer's output."""

    def __init__(self, layer: DecoderLayer, columns: slice) -> None:
        self.layer = layer
        self.columns = columns

    def forward(self, hidden_states: torch.Tensor, batch: ForwardBatch) -> tuple[torch.Tensor, ForwardBatch]:
        if batch.media is None:
            return self.layer.forward(hidden_states, batch)
        # The layer must keep all its rows, even if it is the last.
        hidden_states, _ = self.layer.forward(hidden_states, replace(batch, output_indices=None))
        return hidden_states.index_add_(0, batch.media.rows, batch.media.values[:, self.columns]), batch


def with_deepstack(ctx: ModelContext, layer: DecoderLayer, layer_index: int) -> DecoderLayer:
    media_encoder = ctx.config.media_encoder
    first_column = (1 + layer_index) * ctx.config.hidden_size
    if media_encoder is None or first_column >= media_encoder.embedding_size:
        return layer
    return DeepStackLayer(layer, slice(first_column, first_column + ctx.config.hidden_size))


class Qwen3VLForCausalLM(Qwen3ForCausalLM):
    def build_layer(self, ctx: ModelContext, prefix: str, layer_index: int) -> DecoderLayer:
        return with_deepstack(ctx, super().build_layer(ctx, prefix, layer_index), layer_index)
