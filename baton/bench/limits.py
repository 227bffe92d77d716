"""The least time in which a machine could do a model's work: bytes over its bandwidth, or operations over its peak."""

from baton.bench.presets import ClosedLoop
from common_engine.kernels.interface import Ceilings
from common_engine.kernels.pages import PageLayout
from common_engine.models.config import ModelConfig


class Floor:
    def __init__(self, model: ModelConfig, quantization: str | None, ceilings: Ceilings) -> None:
        self._ceilings = ceilings
        self._head, self._body = model.head_weights, model.layer_weights
        self._bytes_per_weight = model.weight_bytes(quantization) / model.weights
        self._kv_bytes = PageLayout.of(model, 16).block_bytes / 16
        self._operations_per_pair = model.operations_per_pair

    @property
    def turning_batch(self) -> float:
        """Where a step's products turn from being bound by bandwidth to being bound by arithmetic."""
        return self._bytes_per_weight / self._ceilings.bytes_per_s * self._ceilings.products_per_s / 2

    def step(self, batch: int, context: float) -> float:
        weights, (bandwidth, peak, products) = self._body + self._head, self._ceilings
        attention = batch * context * max(self._kv_bytes / bandwidth, self._operations_per_pair / peak)
        return weights * max(self._bytes_per_weight / bandwidth, 2 * batch / products) + attention

    def prompt(self, tokens: int) -> float:
        attention = self._operations_per_pair * tokens**2 / 2 / self._ceilings.operations_per_s
        return 2 * self._body * tokens / self._ceilings.products_per_s + attention

    def round_of(self, shape: ClosedLoop) -> float:
        """Each client's request, once."""
        context = shape.prompt_tokens + shape.output_tokens / 2
        return shape.clients * self.prompt(shape.prompt_tokens) + (shape.output_tokens - 1) * self.step(
            shape.clients, context
        )
