"""The roofline model: the least time that a machine's memory bandwidth and peak arithmetic allow for a model's work."""

from baton.bench.presets import ClosedLoop
from common_engine.config.model_config import ModelConfig
from common_engine.config.model_size import ModelSize
from common_engine.kernels.interface import Ceilings

# Each value of a state decays, gains its share of the update, and enters the output.
_OPERATIONS_PER_STATE_VALUE = 5


class Roofline:
    """Lower bounds on the time of steps and requests, in seconds."""

    def __init__(self, config: ModelConfig, ceilings: Ceilings) -> None:
        self._size = ModelSize(config)
        self._ceilings = ceilings
        self._num_active_params = self._size.num_layer_params(num_tokens=1)
        self._attention_costs = self._size.attention_costs
        self._state_bytes = self._size.state_bytes_per_step
        self._state_operations = self._size.num_state_values * _OPERATIONS_PER_STATE_VALUE

    @property
    def compute_bound_batch_size(self) -> float:
        """The batch size from which a step's matrix multiplications are bound by arithmetic, and not by bandwidth."""
        return self._weight_read_seconds(None) / self._matmul_seconds(1)

    def step(self, batch_size: int, context_len: float) -> float:
        """Returns the time of one decode step."""
        seconds_per_sequence = self._seconds(self._state_bytes, self._state_operations)
        for cost in self._attention_costs:
            seconds_per_position = self._seconds(cost.bytes_per_position, cost.operations_per_position)
            seconds_per_sequence += cost.num_positions(context_len) * seconds_per_position
        matmul_seconds = max(self._weight_read_seconds(batch_size), self._matmul_seconds(batch_size))
        return matmul_seconds + batch_size * seconds_per_sequence

    def prompt(self, num_tokens: int) -> float:
        """Returns the time of one prompt's prefill."""
        num_operations = sum(
            each.operations_per_position * each.num_pairs(num_tokens) for each in self._attention_costs
        )
        num_operations += num_tokens * self._state_operations
        matmul_seconds = 2 * self._num_active_params * num_tokens / self._ceilings.matmul_operations_per_s
        return matmul_seconds + num_operations / self._ceilings.operations_per_s

    def round_of(self, workload: ClosedLoop) -> float:
        """Returns the time in which every client of a closed loop gets one request served."""
        mean_context_len = workload.prompt_tokens + workload.output_tokens / 2
        prefill_seconds = workload.clients * self.prompt(workload.prompt_tokens)
        return prefill_seconds + (workload.output_tokens - 1) * self.step(workload.clients, mean_context_len)

    def _seconds(self, num_bytes: int, num_operations: int) -> float:
        return max(num_bytes / self._ceilings.bytes_per_s, num_operations / self._ceilings.operations_per_s)

    def _weight_read_seconds(self, batch_size: int | None) -> float:
        return (self._size.layer_bytes(batch_size) + self._size.lm_head_bytes) / self._ceilings.bytes_per_s

    def _matmul_seconds(self, batch_size: int) -> float:
        num_params = self._num_active_params + self._size.num_lm_head_params
        return 2 * batch_size * num_params / self._ceilings.matmul_operations_per_s
