"""The settings of `baton simulate`."""

from dataclasses import dataclass, fields
from typing import Literal

from baton.config import ClientSettings
from common_engine.config import DEFAULT_MODEL, ModelSettings, PrecisionSettings
from common_engine.config.fields import Settings, flag, parse_size, setting
from common_engine.support.errors import StartupError
from router.config import ApiKeySettings, SloSettings

Policy = Literal["auto", "remote", "local", "threshold", "round-robin"]
# Searches and reports need a finite rate, and this one is as good as infinite.
AT_ONCE_RATE = 1e6
_FOR_DERIVED_COSTS = (
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "gpu_memory_utilization",
    "kv_cache_size",
    "link_gb_per_s",
)


@dataclass(frozen=True, kw_only=True)
class LoadSettings(Settings):
    trace: str | None = setting(
        None, "A Mooncake, Azure or BurstGPT trace, or a ShareGPT file. The default is a synthetic load."
    )
    request_rate: float | None = setting(
        None, "Requests a second, or inf for all at once. The default is the trace's own, or 1.", minimum=1e-6
    )
    num_prompts: int | None = setting(
        None, "How many requests to run. The default is a whole trace, and otherwise depends on the command.", minimum=2
    )
    input_len: int | None = setting(None, "The synthetic load's prompt length.", minimum=1)
    output_len: int | None = setting(None, "The synthetic load's answer length.", minimum=1)
    seed: int | None = setting(None, "For the synthetic arrivals. The default is 0.")
    burstiness: float | None = setting(
        None, "Of synthetic arrivals: 1, the default, is Poisson, and less is burstier.", minimum=0.01, maximum=1e6
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.request_rate:
            object.__setattr__(self, "request_rate", min(self.request_rate, AT_ONCE_RATE))
        if self.trace and self.input_len is not None:
            raise StartupError("--input-len is for a synthetic load. Drop it or --trace.")


@dataclass(frozen=True, kw_only=True)
class CostSettings(ApiKeySettings, PrecisionSettings, ModelSettings):
    costs: str | None = setting(None, "Use the costs that a node has measured: a router's URL, or its saved /cluster.")
    gpu: Literal["H100", "H200", "A100", "L40S"] | None = setting(None, "Or derive costs for MODEL on this GPU.")
    gpu_tflops: float | None = setting(None, "Its dense 16-bit TFLOP/s, if not the data sheet's.", minimum=1e-3)
    gpu_gb_per_s: float | None = setting(None, "Its memory bandwidth, if not the data sheet's.", minimum=1e-3)
    gpu_gb: float | None = setting(None, "Its memory, if not the data sheet's.", minimum=1e-3)
    link_gb_per_s: float = setting(25.0, "The rate at which KV moves between GPUs.", minimum=1e-3)
    block_size: int | None = setting(None, "Tokens in a block. Larger ones simulate faster.", minimum=1, maximum=4096)
    gpu_memory_utilization: float = setting(0.9, "The share of the GPU's memory to use.", minimum=0.001, maximum=1)
    kv_cache_size: str | int | None = setting(None, "Each node's KV cache. By default it takes the rest of that share.")
    max_model_len: int | None = setting(None, "The most tokens in a prompt and its completion.", minimum=2)
    max_num_seqs: int | None = setting(None, "The most sequences that a node runs at once.", minimum=1)
    max_num_batched_tokens: int | None = setting(None, "The most tokens in a step.", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        sheet = (self.gpu_tflops, self.gpu_gb_per_s, self.gpu_gb)
        if bool(self.costs) == bool(self.gpu or any(sheet)) or not (self.costs or self.gpu or all(sheet)):
            raise StartupError("Give one source of costs: --costs URL, --gpu H100, or all three --gpu-* figures.")
        if self.costs and (self.model, self.revision) != (DEFAULT_MODEL, None):
            raise StartupError("--costs are those of the model that the nodes run. Drop MODEL, or use --gpu.")
        for field in fields(self):
            if self.costs and field.name in _FOR_DERIVED_COSTS and getattr(self, field.name) != field.default:
                raise StartupError(f"{flag(field.name)} cannot change costs that were measured. Drop it, or use --gpu.")
        _ = self.kv_cache_bytes

    @property
    def costs_router(self) -> ClientSettings | None:
        """The router that --costs names, unless it names a file."""
        if not self.costs or "://" not in self.costs:
            return None
        return ClientSettings(url=self.costs.removesuffix("/cluster"), api_key=self.api_key)

    @property
    def kv_cache_bytes(self) -> int | None:
        return None if self.kv_cache_size is None else parse_size(self.kv_cache_size, "kv_cache_size")


@dataclass(frozen=True, kw_only=True)
class SimulateSettings(SloSettings, LoadSettings, CostSettings):
    prefill: int = setting(1, "Prefill nodes.", minimum=0, maximum=1024)
    decode: int = setting(1, "Decode nodes.", minimum=1, maximum=1024)
    placement: Policy = setting("auto", "threshold splits by length, and round-robin always, ignoring load and caches.")
    threshold_tokens: int | None = setting(
        None, "Under threshold, split if more tokens than this are cached nowhere. The default is 1024.", minimum=0
    )
    find: Literal["capacity", "pools"] | None = setting(
        None, "Search for the highest rate that these pools serve, or the smallest pools that serve this rate."
    )
    plot: str | None = setting(None, "Draw the latencies in this file (.png, .svg or .pdf).")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold_tokens is not None and self.placement != "threshold":
            raise StartupError("--threshold-tokens needs --placement threshold.")
        if self.find:
            self.require_slo("--find")
        if self.placement in ("remote", "threshold", "round-robin") and not self.prefill:
            raise StartupError(f"--placement {self.placement} needs a prefill node. Raise --prefill.")
