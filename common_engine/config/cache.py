"""The KV cache of a node, and how its blocks move to other nodes, to host memory and to a shared store."""

from dataclasses import dataclass
from typing import Literal

from common_engine.config.fields import Settings, parse_size, setting
from common_engine.support.errors import StartupError

# The attention kernels read a page in strips of this many positions, so a block holds a whole number of strips.
STRIP = 16
_DEFAULT_GPU_MEMORY_UTILIZATION = 0.9
_DEFAULT_STORE_SIZE = "10GiB"
# No block fits in this many bytes, so a smaller size must have been written without its unit.
_MIN_PLAUSIBLE_BYTES = 1 << 10


@dataclass(frozen=True, kw_only=True)
class CacheSettings(Settings):
    block_size: int = setting(16, "Tokens per KV cache block, a multiple of 16.", minimum=STRIP, maximum=1024)
    gpu_memory_utilization: float | None = setting(
        None,
        f"The fraction of each GPU's memory to use, by default {_DEFAULT_GPU_MEMORY_UTILIZATION}. "
        "On a CPU, it is a fraction of the free host memory.",
        minimum=0.001,
        maximum=1,
    )
    kv_cache_size: str | int | None = setting(
        None,
        "The size of each node's KV cache, such as 1GiB. "
        "The default is the GPU memory that is left, or on a CPU half of the host memory that is left.",
    )
    enable_prefix_caching: bool = setting(True, "Reuse the KV cache blocks of earlier requests with the same prefix.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.block_size % STRIP:
            raise StartupError(f"--block-size must be a multiple of {STRIP}, not {self.block_size}.")
        _ = self.kv_cache_bytes  # Parsing the size validates it.

    @property
    def gpu_memory_fraction(self) -> float:
        """`gpu_memory_utilization`, with its default filled in."""
        return self.gpu_memory_utilization or _DEFAULT_GPU_MEMORY_UTILIZATION

    @property
    def kv_cache_bytes(self) -> int | None:
        return None if self.kv_cache_size is None else parse_size(self.kv_cache_size, "kv_cache_size")


@dataclass(frozen=True, kw_only=True)
class TransferSettings(Settings):
    connector: Literal["tcp", "nixl", "store"] = setting("tcp", "The connector for KV transfers between nodes.")
    store: str | None = setting(None, "A KV store that the nodes share, as file:///folder or redis://host:6379.")
    store_size: str | int | None = setting(None, f"The capacity of the KV store. The default is {_DEFAULT_STORE_SIZE}.")
    swap_space: str | int | float = setting(
        0, "Host memory per node for evicted KV cache blocks, such as 4GiB. A bare number up to 1024 means GiB."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.connector == "store" and self.store is None:
            raise StartupError("--connector store needs a store. Add --store file:///folder or redis://host:6379.")
        if self.store_size is not None and self.store is None:
            raise StartupError("--store-size needs a store. Add --store, or drop it.")
        if self.store_bytes < _MIN_PLAUSIBLE_BYTES:
            raise StartupError(f"--store-size is {self.store_bytes} bytes. Give it a unit, as in 10GiB.")
        _ = self.swap_bytes  # Parsing the size validates it.

    @property
    def store_bytes(self) -> int:
        return parse_size(_DEFAULT_STORE_SIZE if self.store_size is None else self.store_size, "store_size")

    @property
    def swap_bytes(self) -> int:
        text = str(self.swap_space).strip()
        num_bytes = parse_size(text, "swap_space")
        # vLLM's flag of this name is a bare number of GiB.
        if text[-1].isdigit() and num_bytes <= _MIN_PLAUSIBLE_BYTES:
            return parse_size(f"{text}GiB", "swap_space")
        return num_bytes
