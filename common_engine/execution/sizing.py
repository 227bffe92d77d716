"""Works out what fits in memory, before anything is loaded. It needs no torch."""

from dataclasses import dataclass

from common_engine.config import EngineSettings
from common_engine.errors import StartupError
from common_engine.kernels.pages import PageLayout
from common_engine.models.config import ModelConfig
from common_engine.settings import format_size

# The interpreter, torch and a step's activations.
RUNTIME_BYTES = 400 << 20
# A default pool takes this share of what is left, since other programs need memory too.
_POOL_SHARE = 0.5
_SMALLEST_DEFAULT_POOL = 256  # tokens


@dataclass(frozen=True)
class Sizing:
    layout: PageLayout
    num_blocks: int
    max_model_len: int

    @property
    def pool_bytes(self) -> int:
        return self.num_blocks * self.layout.block_bytes


def size_engine(settings: EngineSettings, config: ModelConfig, memory: int, swap: int = 0) -> Sizing:
    """`memory` is what this one node may take."""
    max_model_len = settings.max_model_len or config.max_positions
    if max_model_len > config.max_positions:
        raise StartupError(
            f"--max-model-len is {max_model_len}. Lower it to the model's {config.max_positions} or less."
        )
    layout = PageLayout.of(config, settings.block_size)
    spare = memory - config.weight_bytes(settings.quantization) - RUNTIME_BYTES
    if 0 < spare < swap:
        raise StartupError(
            f"Too little memory: --swap-space is {format_size(swap)}. Lower it well below {format_size(spare)}."
        )
    spare -= swap
    least = layout.block_bytes * -(-min(_SMALLEST_DEFAULT_POOL, max_model_len) // settings.block_size)
    pool = settings.kv_cache_bytes
    if spare < min(least, least if pool is None else pool):
        raise StartupError(
            f"Too little memory: a node needs {format_size(memory - spare + least)} for this model in {config.dtype}, "
            f"and has {format_size(memory)} left. Free {format_size(least - spare)} more, or raise its container's "
            "limit by as much. Or run fewer nodes here, or choose a smaller model."
        )
    if pool is None:
        most = layout.block_bytes * settings.max_num_seqs * -(-max_model_len // settings.block_size)
        pool = min(most, max(least, int(spare * _POOL_SHARE)))
    elif pool > spare:
        raise StartupError(
            f"Too little memory: --kv-cache-size is {format_size(pool)}. "
            f"Lower it to {format_size(spare)} or less, which is what a node has left after the weights."
        )
    elif pool < layout.block_bytes:
        raise StartupError(
            f"--kv-cache-size is {format_size(pool)}. Raise it: one block takes {format_size(layout.block_bytes)}."
        )
    return Sizing(layout, pool // layout.block_bytes, max_model_len)
