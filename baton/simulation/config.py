"""The settings of `baton simulate`. The benchmarks share those that describe a workload and a cost model."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from baton.config import ClientSettings, ReportSettings
from baton.simulation.gpus import DATA_SHEETS, GpuName, GpuSpec
from common_engine.config import DEFAULT_MODEL, ModelSettings, PrecisionSettings, RoleSettings
from common_engine.config.fields import Settings, flag, parse_size, setting
from common_engine.config.parallel import MAX_PARALLEL_SIZE, ShardingSettings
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
    "gpus_per_host",
    "host_link_gb_per_s",
    "network_gb_per_s",
    *(field.name for field in fields(ShardingSettings)),
)
_OPEN_LOOP_ONLY = ("request_rate", "burstiness", "find")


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
    random_range_ratio: float | None = setting(
        None, "Vary each synthetic length at random, by up to this share of it.", minimum=0, maximum=0.99
    )
    seed: int | None = setting(None, "The seed of the synthetic load. The default is 0.")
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
        for name in ("input_len", "random_range_ratio"):
            if self.trace and getattr(self, name) is not None:
                raise StartupError(f"{flag(name)} is for a synthetic load. Drop it or --trace.")


@dataclass(frozen=True, kw_only=True)
class GpuSettings(PrecisionSettings, ModelSettings):
    """A model on a kind of GPU, with the engine's limits."""

    gpu: GpuName | None = setting(None, "Derive MODEL's step times from this GPU's data sheet.")
    gpu_tflops: float | None = setting(None, "Overrides the GPU's dense 16-bit TFLOP/s.", minimum=1e-3)
    gpu_gb_per_s: float | None = setting(None, "Overrides the GPU's memory bandwidth, in GB/s.", minimum=1e-3)
    gpu_gb: float | None = setting(None, "Overrides the GPU's memory, in GB.", minimum=1e-3)
    gpus_per_host: int | None = setting(None, "The number of GPUs in one host. The default is 8.", minimum=1)
    host_link_gb_per_s: float | None = setting(
        None, "Overrides what a GPU can send to the others in its host, in GB/s.", minimum=1e-3
    )
    network_gb_per_s: float | None = setting(
        None, "Overrides what a GPU can send to other hosts in collectives, in GB/s.", minimum=1e-3
    )
    link_gb_per_s: float = setting(25.0, "The bandwidth of each GPU's KV transfers, in GB/s.", minimum=1e-3)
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
        if self.kv_cache_size is not None:
            parse_size(self.kv_cache_size, "kv_cache_size")

    @property
    def describes_a_gpu(self) -> bool:
        return bool(self.gpu or (self.gpu_tflops and self.gpu_gb_per_s and self.gpu_gb))

    @property
    def gpu_spec(self) -> GpuSpec:
        """A GPU that is given only by its figures is taken to be like an H100 in all else."""
        overrides = {
            "tflops": self.gpu_tflops,
            "gb_per_s": self.gpu_gb_per_s,
            "memory_gb": self.gpu_gb,
            "gpus_per_host": self.gpus_per_host,
            "host_link_gb_per_s": self.host_link_gb_per_s,
            "network_gb_per_s": self.network_gb_per_s,
        }
        given: dict[str, Any] = {name: value for name, value in overrides.items() if value}
        return DATA_SHEETS[self.gpu or "H100"]._replace(**given, name=self.gpu or "custom GPU")


@dataclass(frozen=True, kw_only=True)
class CostSettings(ApiKeySettings, ShardingSettings, GpuSettings):
    costs: str | None = setting(
        None,
        "Instead of --gpu, use the step times that nodes have measured: a router's URL, or a saved response of its "
        "/cluster.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        has_both_sources = self.costs and any((self.gpu, self.gpu_tflops, self.gpu_gb_per_s, self.gpu_gb))
        if has_both_sources or not (self.costs or self.describes_a_gpu):
            raise StartupError(
                "Give one source of costs: --costs URL, --gpu H100, or --gpu-tflops, --gpu-gb-per-s and --gpu-gb."
            )
        if self.costs and (self.model != DEFAULT_MODEL or self.revision is not None):
            raise StartupError("--costs are those of the model that the nodes run. Drop MODEL, or use --gpu.")
        for field in fields(self):
            name = field.name.removeprefix("prefill_").removeprefix("decode_")
            if self.costs and name in _FOR_DERIVED_COSTS and getattr(self, field.name) != field.default:
                raise StartupError(f"{flag(field.name)} cannot change costs that were measured. Drop it, or use --gpu.")

    @property
    def costs_router(self) -> ClientSettings | None:
        """The router that --costs names, unless it names a file."""
        if not self.costs or "://" not in self.costs:
            return None
        return ClientSettings(url=self.costs.removesuffix("/cluster"), api_key=self.api_key)

    @property
    def may_have_prefill_nodes(self) -> bool:
        return True

    @property
    def has_unlike_pools(self) -> bool:
        return False

    def for_pool(self, role: str) -> "CostSettings":
        """Returns the settings of that pool's nodes."""
        return self


def _for_one_pool(role: str, name: str, maximum: int | None = None) -> Any:
    return setting(None, f"{flag(name)}, for the {role} pool alone.", minimum=1, maximum=maximum)


@dataclass(frozen=True, kw_only=True)
class SimulateSettings(ReportSettings, RoleSettings, SloSettings, LoadSettings, CostSettings):
    max_concurrency: int | None = setting(
        None, "Keep this many requests in flight (a closed loop), instead of sending at a rate.", minimum=1
    )
    prefill: int = setting(1, "The number of prefill nodes.", minimum=0, maximum=1024)
    decode: int = setting(1, "The number of decode nodes.", minimum=1, maximum=1024)
    routers: int = setting(1, "The number of routers. Each request goes to one at random.", minimum=1, maximum=64)
    prefill_tensor_parallel_size: int | None = _for_one_pool("prefill", "tensor_parallel_size", MAX_PARALLEL_SIZE)
    prefill_pipeline_parallel_size: int | None = _for_one_pool("prefill", "pipeline_parallel_size", MAX_PARALLEL_SIZE)
    prefill_data_parallel_size: int | None = _for_one_pool("prefill", "data_parallel_size", MAX_PARALLEL_SIZE)
    prefill_enable_expert_parallel: bool | None = setting(None, "--enable-expert-parallel, for the prefill pool alone.")
    prefill_enable_eplb: bool | None = setting(None, "--enable-eplb, for the prefill pool alone.")
    prefill_max_num_seqs: int | None = _for_one_pool("prefill", "max_num_seqs")
    prefill_max_num_batched_tokens: int | None = _for_one_pool("prefill", "max_num_batched_tokens")
    decode_tensor_parallel_size: int | None = _for_one_pool("decode", "tensor_parallel_size", MAX_PARALLEL_SIZE)
    decode_pipeline_parallel_size: int | None = _for_one_pool("decode", "pipeline_parallel_size", MAX_PARALLEL_SIZE)
    decode_data_parallel_size: int | None = _for_one_pool("decode", "data_parallel_size", MAX_PARALLEL_SIZE)
    decode_enable_expert_parallel: bool | None = setting(None, "--enable-expert-parallel, for the decode pool alone.")
    decode_enable_eplb: bool | None = setting(None, "--enable-eplb, for the decode pool alone.")
    decode_max_num_seqs: int | None = _for_one_pool("decode", "max_num_seqs")
    decode_max_num_batched_tokens: int | None = _for_one_pool("decode", "max_num_batched_tokens")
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold_tokens is not None and self.placement != "threshold":
            raise StartupError("--threshold-tokens needs --placement threshold.")
        if self.find:
            self.require_slo("--find")
        if self.placement in ("remote", "threshold", "round-robin") and not self.prefill:
            raise StartupError(f"--placement {self.placement} needs a prefill node. Raise --prefill.")
        if self.role == "auto" and self.has_unlike_pools:
            raise StartupError("--role auto needs both pools to have one layout. Drop the flags for one pool.")
        if self.role == "auto" and self.placement in ("threshold", "round-robin"):
            raise StartupError(f"--placement {self.placement} is a baseline for fixed roles. Drop it or --role auto.")
        for name in _OPEN_LOOP_ONLY:
            if self.max_concurrency and getattr(self, name) is not None:
                raise StartupError(f"{flag(name)} does not go with --max-concurrency. Drop one of them.")
        for name in self._overrides_of("prefill"):
            if not self.may_have_prefill_nodes:
                raise StartupError(f"{flag('prefill_' + name)} needs a prefill node. Raise --prefill.")

    @property
    def may_have_prefill_nodes(self) -> bool:
        return self.prefill > 0 or self.find == "pools"

    @property
    def has_unlike_pools(self) -> bool:
        return self._overrides_of("prefill") != self._overrides_of("decode")

    def for_pool(self, role: str) -> CostSettings:
        return CostSettings(**self.shared_with(CostSettings) | self._overrides_of(role))

    def _overrides_of(self, role: str) -> dict[str, Any]:
        prefix = f"{role}_"
        given = {name: value for name, value in vars(self).items() if value is not None}
        return {name.removeprefix(prefix): value for name, value in given.items() if name.startswith(prefix)}
