"""An EAGLE head, of the first or second version: Llama layers between the model's own embedding and output layer."""

from collections.abc import Collection

import torch

from common_engine.config.model_config import ModelConfig
from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import PagedAttention
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.models.decoder import Ends, Layer, run_layers
from common_engine.models.weights import Weights


class Eagle:
    def __init__(self, config: ModelConfig, weights: Weights, names: Collection[str], ends: Ends) -> None:
        size, self.ends = config.hidden_size, ends
        self.incoming_size: int | None = size
        # One matrix takes the embedding and the hidden state side by side.
        self._from_token = weights.joining("fc", size, ShardSlice(2 * size, slice(size)), bias="fc.bias" in names)
        self._from_hidden = weights.joining("fc", size, ShardSlice(2 * size, slice(size, None)))
        self._layers = [Layer(config, weights, "layers", index, normed=index > 0) for index in range(config.layers)]

    def forward(self, batch: ForwardBatch, attention: PagedAttention, rotary: torch.Tensor) -> torch.Tensor:
        assert batch.hidden is not None
        x = self._from_hidden(batch.hidden, residual=self._from_token(self.ends.embedding.embed(batch.tokens)))
        return run_layers(self._layers, x, batch, attention, rotary, is_last=True)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.ends.head(hidden)
