"""Makes a model return the outputs of some of its layers too, for a drafter that works from them."""

from dataclasses import replace
from typing import Any

import torch

from common_engine.kernels.interface import Kernels
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.models.interfaces import Model
from common_engine.models.llama import DecoderLayer, LlamaForCausalLM
from common_engine.support.errors import StartupError


class WithAuxHiddenStates:
    """A row of its hidden states is the model's own, followed by the output of each of `aux_layers` so far.

    Those outputs thus travel with the hidden states, between pipeline stages and from the last one to the drafter.
    """

    def __init__(self, ctx: ModelContext, model: Model, aux_layers: tuple[int, ...]) -> None:
        if not isinstance(model, LlamaForCausalLM):
            raise StartupError(f"{ctx.config.architecture} cannot have this draft head. Use ngram or draft.")
        self._model = model
        self._kernels = ctx.kernels
        self._is_last_stage = ctx.parallel.is_last
        self._hidden_size = ctx.config.hidden_size
        self._layer_output_size = ctx.config.num_residual_streams * ctx.config.hidden_size
        local_layers = ctx.parallel.local_layers(ctx.config.num_layers)
        num_earlier = sum(layer_index < local_layers.start for layer_index in aux_layers)
        self.input_hidden_size = (1 + num_earlier) * self._layer_output_size
        self._saving_layers = []
        for position, layer_index in enumerate(local_layers):
            if layer_index in aux_layers:
                saving_layer = _SavesOutput(model.layers[position], ctx.kernels)
                self._saving_layers.append(saving_layer)
                model.layers[position] = saving_layer

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        aux_outputs = []
        if batch.hidden_states is not None:
            own, *earlier = batch.hidden_states.split(self._layer_output_size, dim=1)
            aux_outputs += [(output, batch) for output in earlier]
            batch = replace(batch, hidden_states=self._kernels.copy(own))
        hidden_states = self._model.forward(batch)
        aux_outputs += [layer.saved.pop() for layer in self._saving_layers]
        columns = [rows.select_outputs(output) if self._is_last_stage else output for output, rows in aux_outputs]
        return self._kernels.concat([hidden_states, *columns])

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self._model.compute_logits(hidden_states[:, : self._hidden_size].contiguous())


class _SavesOutput:
    def __init__(self, layer: DecoderLayer, kernels: Kernels) -> None:
        self._layer = layer
        self._kernels = kernels
        self.saved: list[tuple[torch.Tensor, ForwardBatch]] = []  # the latest output, and the batch of its rows

    def forward(
        self, hidden_states: torch.Tensor, batch: ForwardBatch, *others: Any
    ) -> tuple[torch.Tensor, ForwardBatch]:
        hidden_states, batch = self._layer.forward(hidden_states, batch, *others)
        # It is copied because the next layer adds to it in place.
        self.saved = [(self._kernels.copy(hidden_states), batch)]
        return hidden_states, batch
