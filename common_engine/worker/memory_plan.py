"""Works out how many blocks fit in memory. It needs no torch."""

from typing import NamedTuple

from common_engine.config import EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.support.errors import StartupError
from common_engine.support.sizes import format_size

# The interpreter, torch, transformers and a step's activations.
RUNTIME_BYTES = 480 << 20
# A node whose model is in workers, and which so loads no torch.
_NODE_BYTES = 150 << 20
# The CUDA context, graphs and activations of a drafter with a process of its own.
_GPU_RUNTIME_BYTES = 2 << 30
# A default pool takes this share of what is left, since other programs need memory too.
_POOL_SHARE = 0.5
_SMALLEST_DEFAULT_POOL = 256  # tokens
# The scheduler keeps a little for each block, and a tiny model's would fill a GPU by the ten million.
_MOST_DEFAULT_BLOCKS = 1 << 20


class Footprint(NamedTuple):
    """Of a drafter, which lies on the node's first device."""

    weight_bytes: int = 0
    block_bytes: int = 0  # beside each block of the pool
    has_own_runtime: bool = False


class MemoryPlan:
    """Making one refuses the settings that do not suit the model."""

    def __init__(
        self, settings: EngineSettings, config: ModelConfig, drafter: Footprint | None = None, adapter_bytes: int = 0
    ) -> None:
        self._adapter_bytes = adapter_bytes
        self._settings = settings
        self._config = config
        self._drafter = drafter or Footprint()
        self.split = ParallelLayout.of(settings, config)
        self.max_model_len = settings.max_model_len or config.max_positions
        if self.max_model_len > config.max_positions:
            raise StartupError(
                f"--max-model-len is {self.max_model_len}. Lower it to the model's {config.max_positions} or less."
            )
        self.page_bytes = PageLayout.of(config, settings.block_size).page_bytes
        # In all the workers together, some of which may hold the same KV head.
        self.block_bytes = self.page_bytes * self.split.shard(config).pages * settings.workers
        self._least = self._blocks_for(min(_SMALLEST_DEFAULT_POOL, self.max_model_len)) * self.block_bytes
        if (pool := settings.kv_cache_bytes) is not None and pool < self.block_bytes:
            raise StartupError(
                f"--kv-cache-size is {format_size(pool)}. Raise it: one block takes {format_size(self.block_bytes)}."
            )

    def blocks_in_host_memory(self, memory: int, swap: int = 0) -> int:
        """`memory` is what this one node may take."""
        settings = self._settings
        config = self._config
        asked = self._settings.kv_cache_bytes
        weights = config.weight_bytes + self._adapter_bytes
        if self.split.stages > 1 and config.tied_head:  # both ends of the pipeline hold it
            weights += config.head_bytes
        runtime = RUNTIME_BYTES * (settings.workers + self._drafter.has_own_runtime) + _NODE_BYTES * (
            settings.workers > 1
        )
        spare = memory - weights - runtime - self._drafter.weight_bytes
        if spare > 0:
            check_swap(swap, spare)
        spare -= swap
        if spare < min(self._least, asked or self._least):
            raise StartupError(
                f"Too little memory: a node needs {format_size(memory - spare + self._least)} for this model in "
                f"{config.precision}, and has {format_size(memory)} left. Free {format_size(self._least - spare)} "
                "more, or raise its container's limit by as much. Or run fewer nodes here, or choose a smaller model."
            )
        spare = spare * self.block_bytes // (self.block_bytes + self._drafter.block_bytes)
        most = self.block_bytes * settings.max_num_seqs * self._blocks_for(self.max_model_len)
        default = min(most, max(min(self._least, spare), int(spare * _POOL_SHARE)))
        return self._blocks(spare, default, "a node has left after the weights")

    def blocks_on_gpus(self, room_on_each: int) -> int:
        settings = self._settings
        drafter = self._drafter
        # A drafter that shares the model's process was in its profile.
        room = (room_on_each - (drafter.weight_bytes + _GPU_RUNTIME_BYTES) * drafter.has_own_runtime) * settings.workers
        room = room * self.block_bytes // (self.block_bytes + drafter.block_bytes * settings.workers)
        if room < min(self._least, settings.kv_cache_bytes or self._least):
            raise StartupError(
                f"Too little GPU memory: after the weights and the largest step, each GPU lacks "
                f"{format_size((self._least - room) / settings.workers)} for a KV pool. Raise --gpu-memory-utilization "
                f"(this node has {settings.gpu_share:.2g}) or --tensor-parallel-size, run fewer nodes on a GPU, "
                "or lower --max-num-batched-tokens."
            )
        default = min(room, _MOST_DEFAULT_BLOCKS * self.block_bytes)
        return self._blocks(room, default, "--gpu-memory-utilization leaves after the weights and the largest step")

    def _blocks(self, room: int, default: int, which: str) -> int:
        pool = self._settings.kv_cache_bytes or default
        if pool > room:
            raise StartupError(
                f"Too little memory: --kv-cache-size is {format_size(pool)}. "
                f"Lower it to {format_size(room)} or less, which is what {which}."
            )
        return pool // self.block_bytes

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._settings.block_size)


def check_swap(swap: int, spare: int) -> None:
    if swap > spare:
        raise StartupError(
            f"Too little memory: --swap-space is {format_size(swap)}. Lower it well below {format_size(spare)}."
        )
