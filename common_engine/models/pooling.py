"""Makes a pooling model of an encoder or a decoder. Its head takes the place of the LM head."""

from collections.abc import Callable
from functools import partial

import torch

from common_engine.config.pooler import DenseConfig
from common_engine.layers.activation import Tanh
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.linear import LinearBase, ReplicatedLinear
from common_engine.layers.quantization import stack_weights
from common_engine.layers.weights import WeightSource
from common_engine.models.bert import BertModel
from common_engine.models.llama import LlamaForCausalLM

_HeadLayer = Callable[[torch.Tensor], torch.Tensor]


class PoolingModel:
    def __init__(
        self, ctx: ModelContext, model: BertModel | LlamaForCausalLM, open_dense: Callable[[DenseConfig], WeightSource]
    ) -> None:
        pooler = ctx.config.pooler
        assert pooler
        self._model = model
        self._norm = model.norm if isinstance(model, LlamaForCausalLM) and ctx.parallel.is_last else None
        self._head: list[_HeadLayer] = [_dense_layer(ctx, dense, open_dense(dense)) for dense in pooler.dense_layers]
        if pooler.labels:
            self._head += [partial(layer, batch=None) for layer in _classifier(ctx, model, len(pooler.labels))]

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        """A decoder's final norm is part of its LM head, and is applied here instead, before the pooling."""
        hidden_states = self._model.forward(batch)
        return self._norm(hidden_states) if self._norm and len(hidden_states) else hidden_states

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Takes pooled vectors, and returns the labels' logits or the embeddings."""
        for layer in self._head:
            hidden_states = layer(hidden_states)
        return hidden_states


def _classifier(ctx: ModelContext, model: BertModel | LlamaForCausalLM, num_labels: int) -> list[LinearBase]:
    if isinstance(model, BertModel):
        return model.build_classifier(ctx, num_labels)
    return [ReplicatedLinear(ctx, "score", ctx.config.hidden_size, num_labels)]


def _dense_layer(ctx: ModelContext, dense: DenseConfig, weights: WeightSource) -> _HeadLayer:
    matrix = weights.read_matrix("linear", dense.output_size, dense.input_size)
    bias = weights.read("linear.bias", dense.output_size) if dense.has_bias else None
    weight = stack_weights({"linear": matrix}, quantization=None)
    return ctx.kernels.create_linear(weight, bias, activation=Tanh() if dense.has_tanh else None)
