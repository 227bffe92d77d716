"""Keeps the expert-parallel workers in step with each other, and balances their load between steps."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

from common_engine.config import EngineSettings
from common_engine.distributed.expert_placement import Loads, rebalance
from common_engine.layers.context import ExpertLayer, ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.models.interfaces import Model


class ExpertParallelModel:
    """Wraps a model whose experts are reached by all-to-all.

    All the workers of a stage run as many steps and see the same loads, so they decide alike without a leader.
    """

    def __init__(self, ctx: ModelContext, model: Model, settings: EngineSettings) -> None:
        self.compute_logits = model.compute_logits
        self._model = model
        self._layers: Sequence[ExpertLayer] = ctx.expert_layers
        self._ep_size = ctx.parallel.ep_size
        self._enable_eplb = settings.enable_eplb
        self._step_interval = settings.eplb_step_interval
        self._num_steps = 0
        # One layer is balanced before each step, so that no stream has to wait for them all.
        self._to_balance: deque[tuple[ExpertLayer, Loads]] = deque()
        # This is the busiest worker's tokens over the mean, summed over the layers, in the last interval that had any.
        self.imbalance = 0.0
        self.num_experts_moved = 0

    def forward(self, batch: ForwardBatch) -> torch.Tensor:
        self._begin_step()
        hidden_states = self._model.forward(batch)
        self._finish_step()
        return hidden_states

    def run_empty_step(self) -> None:
        """Takes part in a step of the other data-parallel ranks."""
        self._begin_step()
        self._finish_step()

    def start_counting(self) -> None:
        for layer in self._layers:
            layer.counts_own_tokens = True

    def reset(self) -> None:
        """Forgets the loads after a failed step, in which some workers got further than others."""
        self._num_steps = 0
        self._to_balance.clear()
        for layer in self._layers:
            layer.slot_loads[:] = 0
            layer.check_placement()

    def _begin_step(self) -> None:
        if self._to_balance:
            layer, loads = self._to_balance.popleft()
            placement = rebalance(layer.placement, loads, self._ep_size)
            if not np.array_equal(placement, layer.placement):
                self.num_experts_moved += layer.move_experts(placement)
                layer.slot_loads[:] = 0
        for layer in self._layers:
            layer.has_run = False

    def _finish_step(self) -> None:
        # A step in which no token samples leaves out the last layer's experts, but other workers' tokens need them.
        for layer in self._layers:
            if not layer.has_run:
                layer.run_empty()
        self._num_steps += 1
        if self._num_steps >= self._step_interval and not self._to_balance:
            self._end_interval()

    def _end_interval(self) -> None:
        worker_loads = np.array([layer.slot_loads.reshape(self._ep_size, -1).sum(axis=1) for layer in self._layers])
        if worker_loads.any():
            self.imbalance = float(worker_loads.max(axis=1).sum() / worker_loads.mean(axis=1).sum())
        for layer in self._layers:
            if self._enable_eplb and layer.slot_loads.any():
                self._to_balance.append((layer, np.bincount(layer.placement, layer.slot_loads).astype(np.float64)))
            layer.slot_loads[:] = 0
        self._num_steps = 0
