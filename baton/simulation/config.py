"""The settings of `baton simulate`. The benchmarks share those that describe a workload and a cost model."""

from dataclasses import dataclass, fields
from typing import Literal

from baton.config import ClientSettings
from common_engine.config import DEFAULT_MODEL, ModelSettings, PrecisionSettings
from common_engine.config.fields import Settings, flag, parse_size, setting
from common_engine.support.errors import StartupError
from router.config import ApiKeySettings, SloSettings

Policy = Literal["auto", "remote", "local", "threshold", "round-robin"]
# Searches and reports need a finite rate, so `--request-rate inf` is lowered to this one.
AT_ONCE_RATE = 1e6
# These shape the costs that are derived from a GPU's data sheet, and cannot change costs that were measured.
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
        None, "A Mooncake, Azure or BurstGPT trace, or a ShareGPT file. The default is a synthetic workload."
    )
    request_rate: float | None = setting(
        None, "Requests per second, or inf to send all at once. The default is the trace's own, or 1.", minimum=1e-6
    )
    num_prompts: int | None = setting(
        None, "The number of requests. The default is a whole trace, and otherwise depends on the command.", minimum=2
    )
    input_len: int | None = setting(None, "Prompt tokens per synthetic request.", minimum=1)
    output_len: int | None = setting(None, "Output tokens per synthetic or ShareGPT request.", minimum=1)
    seed: int | None = setting(None, "The seed of the synthetic arrival times. The default is 0.")
    burstiness: float | None = setting(
        None,
        "The burstiness of synthetic arrivals. The default, 1, is a Poisson process, and less is burstier.",
        minimum=0.01,
        maximum=1e6,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.request_rate:
            object.__setattr__(self, "request_rate", min(self.request_rate, AT_ONCE_RATE))
        if self.trace and self.input_len is not None:
            raise StartupError("--input-len is for a synthetic load. Drop it or --trace.")


@dataclass(frozen=True, kw_only=True)
class CostSettings(ApiKeySettings, PrecisionSettings, ModelSettings):
    costs: str | None = setting(
        None, "Use the step times that nodes have measured: a router's URL, or a saved response of its /cluster."
    )
    gpu: Literal["H100", "H200", "A100", "L40S"] | None = setting(
        None, "Instead of --costs, derive MODEL's step times from this GPU's data sheet."
    )
    gpu_tflops: float | None = setting(None, "Overrides the GPU's dense 16-bit TFLOP/s.", minimum=1e-3)
    gpu_gb_per_s: float | None = setting(None, "Overrides the GPU's memory bandwidth, in GB/s.", minimum=1e-3)
    gpu_gb: float | None = setting(None, "Overrides the GPU's memory, in GB.", minimum=1e-3)
    link_gb_per_s: float = setting(25.0, "The bandwidth of KV transfers between GPUs, in GB/s.", minimum=1e-3)
    block_size: int | None = setting(
        None, "Tokens per KV cache block. Larger blocks simulate faster.", minimum=1, maximum=4096
    )
    gpu_memory_utilization: float = setting(0.9, "The fraction of the GPU's memory to use.", minimum=0.001, maximum=1)
    kv_cache_size: str | int | None = setting(
        None, "The size of each node's KV cache. The default is the GPU memory that is left."
    )
    max_model_len: int | None = setting(None, "The context length: prompt plus output tokens.", minimum=2)
    max_num_seqs: int | None = setting(None, "The maximum number of sequences that a node runs at once.", minimum=1)
    max_num_batched_tokens: int | None = setting(None, "The token budget of a step.", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        gpu_figures = (self.gpu_tflops, self.gpu_gb_per_s, self.gpu_gb)
        has_both_sources = self.costs and (self.gpu or any(gpu_figures))
        has_a_source = self.costs or self.gpu or all(gpu_figures)
        if has_both_sources or not has_a_source:
            raise StartupError("Give one source of costs: --costs URL, --gpu H100, or all three --gpu-* figures.")
        if self.costs and (self.model != DEFAULT_MODEL or self.revision is not None):
            raise StartupError("--costs are those of the model that the nodes run. Drop MODEL, or use --gpu.")
        for field in fields(self):
            if self.costs and field.name in _FOR_DERIVED_COSTS and getattr(self, field.name) != field.default:
                raise StartupError(f"{flag(field.name)} cannot change costs that were measured. Drop it, or use --gpu.")
        _ = self.kv_cache_bytes  # Parsing the size validates it.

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
    prefill: int = setting(1, "The number of prefill nodes.", minimum=0, maximum=1024)
    decode: int = setting(1, "The number of decode nodes.", minimum=1, maximum=1024)
    placement: Policy = setting(
        "auto",
        "The router's placement modes, and two baselines: threshold disaggregates long prompts, "
        "and round-robin disaggregates every prompt, ignoring load and caches.",
    )
    threshold_tokens: int | None = setting(
        None,
        "With --placement threshold, disaggregate prompts with more uncached tokens. The default is 1024.",
        minimum=0,
    )
    find: Literal["capacity", "pools"] | None = setting(
        None, "Search for the highest rate that these pools serve, or the smallest pools that serve this rate."
    )
    plot: str | None = setting(None, "Plot the latencies in this file (.png, .svg or .pdf).")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold_tokens is not None and self.placement != "threshold":
            raise StartupError("--threshold-tokens needs --placement threshold.")
        if self.find:
            self.require_slo("--find")
        if self.placement in ("remote", "threshold", "round-robin") and not self.prefill:
            raise StartupError(f"--placement {self.placement} needs a prefill node. Raise --prefill.")
