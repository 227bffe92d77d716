"""The least time in which a machine could do a model's work: bytes over its bandwidth, or operations over its peak."""

from statistics import fmean

from baton.bench.presets import ClosedLoop
from common_engine.config.model_config import ModelConfig
from common_engine.kernels.interface import Ceilings
from common_engine.kv_cache.page_layout import PageLayout


class Floor:
    def __init__(self, model: ModelConfig, ceilings: Ceilings) -> None:
        self._model, self._ceilings = model, ceilings
        self._head, self._body = model.head_weights, model.layer_weights(1)  # that each token meets
        self._kv_bytes = PageLayout.of(model, 16).block_bytes / 16

    @property
    def turning_batch(self) -> float:
        """Where a step's products turn from being bound by bandwidth to being bound by arithmetic."""
        return self._reading(None) / self._multiplying(1)

    def step(self, batch: int, context: float) -> float:
        (bandwidth, peak, _), model = self._ceilings, self._model
        seen = fmean(min(context, window or context) for window in model.windows)
        attention = batch * seen * max(self._kv_bytes / bandwidth, model.operations_per_pair / peak)
        return max(self._reading(batch), self._multiplying(batch)) + attention

    def prompt(self, tokens: int) -> float:
        pairs = fmean(tokens**2 - max(tokens - (window or tokens), 0) ** 2 for window in self._model.windows) / 2
        attention = self._model.operations_per_pair * pairs / self._ceilings.operations_per_s
        return 2 * self._body * tokens / self._ceilings.products_per_s + attention

    def round_of(self, shape: ClosedLoop) -> float:
        """Each client's request, once."""
        context = shape.prompt_tokens + shape.output_tokens / 2
        return shape.clients * self.prompt(shape.prompt_tokens) + (shape.output_tokens - 1) * self.step(
            shape.clients, context
        )

    def _reading(self, batch: int | None) -> float:
        return (self._model.layer_bytes(batch) + self._model.head_bytes) / self._ceilings.bytes_per_s

    def _multiplying(self, batch: int) -> float:
        return 2 * batch * (self._body + self._head) / self._ceilings.products_per_s
