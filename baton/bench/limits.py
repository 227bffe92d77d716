"""The roofline model: the least time that a machine's memory bandwidth and peak arithmetic allow for a model's work."""

from statistics import fmean

from baton.bench.presets import ClosedLoop
from common_engine.config.model_config import ModelConfig
from common_engine.config.model_size import ModelSize
from common_engine.kernels.interface import Ceilings
from common_engine.kv_cache.page_layout import PageLayout

_BLOCK_SIZE = 16


class Roofline:
    """Lower bounds on the time of steps and requests, in seconds."""

    def __init__(self, config: ModelConfig, ceilings: Ceilings) -> None:
        self._sliding_windows = config.sliding_windows
        self._size = ModelSize(config)
        self._ceilings = ceilings
        self._num_active_params = self._size.num_layer_params(num_tokens=1)
        self._kv_bytes_per_token = PageLayout.of(config, _BLOCK_SIZE).block_bytes / _BLOCK_SIZE

    @property
    def compute_bound_batch_size(self) -> float:
        """The batch size from which a step's matrix multiplications are bound by arithmetic, and not by bandwidth."""
        return self._weight_read_seconds(None) / self._matmul_seconds(1)

    def step(self, batch_size: int, context_len: float) -> float:
        """Returns the time of one decode step."""
        num_positions = fmean(min(context_len, window or context_len) for window in self._sliding_windows)
        seconds_per_position = max(
            self._kv_bytes_per_token / self._ceilings.bytes_per_s,
            self._size.attention_flops_per_pair / self._ceilings.operations_per_s,
        )
        attention_seconds = batch_size * num_positions * seconds_per_position
        return max(self._weight_read_seconds(batch_size), self._matmul_seconds(batch_size)) + attention_seconds

    def prompt(self, num_tokens: int) -> float:
        """Returns the time of one prompt's prefill."""
        num_pairs = fmean(_num_attention_pairs(num_tokens, window) for window in self._sliding_windows)
        attention_seconds = self._size.attention_flops_per_pair * num_pairs / self._ceilings.operations_per_s
        return 2 * self._num_active_params * num_tokens / self._ceilings.matmul_operations_per_s + attention_seconds

    def round_of(self, workload: ClosedLoop) -> float:
        """Returns the time in which every client of a closed loop gets one request served."""
        mean_context_len = workload.prompt_tokens + workload.output_tokens / 2
        prefill_seconds = workload.clients * self.prompt(workload.prompt_tokens)
        return prefill_seconds + (workload.output_tokens - 1) * self.step(workload.clients, mean_context_len)

    def _weight_read_seconds(self, batch_size: int | None) -> float:
        return (self._size.layer_bytes(batch_size) + self._size.lm_head_bytes) / self._ceilings.bytes_per_s

    def _matmul_seconds(self, batch_size: int) -> float:
        num_params = self._num_active_params + self._size.num_lm_head_params
        return 2 * batch_size * num_params / self._ceilings.matmul_operations_per_s


def _num_attention_pairs(num_tokens: int, sliding_window: int) -> float:
    """Counts the pairs of a query and a position that it sees, in one layer of a prefill."""
    num_past_window = max(num_tokens - sliding_window, 0) if sliding_window else 0
    return (num_tokens**2 - num_past_window**2) / 2
