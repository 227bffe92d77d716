"""The settings of `baton simulate`."""

from dataclasses import dataclass
from typing import Literal

from common_engine.config import DEFAULT_MODEL, ModelSettings
from common_engine.errors import StartupError
from common_engine.settings import Settings, flag, setting
from router.config import SloSettings

Policy = Literal["auto", "remote", "local", "threshold", "round-robin"]


@dataclass(frozen=True, kw_only=True)
class LoadSettings(Settings):
    trace: str | None = setting(None, "A trace in Mooncake's or Azure's format. The default is a synthetic load.")
    request_rate: float | None = setting(
        None, "Requests a second, or inf for all at once. The default is the trace's own, or 1.", minimum=1e-6
    )
    num_prompts: int | None = setting(
        None, "How many requests to run. The default is the whole trace, or up to 1000.", minimum=2
    )
    input_len: int | None = setting(None, "The synthetic load's prompt length.", minimum=1)
    output_len: int | None = setting(None, "The synthetic load's answer length.", minimum=1)
    seed: int | None = setting(None, "For the synthetic arrivals. The default is 0.")
    burstiness: float | None = setting(
        None, "Of synthetic arrivals: 1, the default, is Poisson, and less is burstier.", minimum=0.01, maximum=1e6
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.request_rate:  # searches and reports need a finite rate, and this one is as good as infinite
            object.__setattr__(self, "request_rate", min(self.request_rate, 1e6))
        for name in ("input_len", "output_len", "burstiness", "seed"):
            if self.trace and getattr(self, name) is not None:
                raise StartupError(f"{flag(name)} is for a synthetic load. Drop it or --trace.")


@dataclass(frozen=True, kw_only=True)
class CostSettings(ModelSettings):
    costs: str | None = setting(None, "Use the costs that a node has measured: a router's URL, or its saved /cluster.")
    gpu: Literal["H100", "H200", "A100", "L40S"] | None = setting(None, "Or derive costs for MODEL on this GPU.")
    gpu_tflops: float | None = setting(None, "Its dense 16-bit TFLOP/s, if not the data sheet's.", minimum=1e-3)
    gpu_gb_per_s: float | None = setting(None, "Its memory bandwidth, if not the data sheet's.", minimum=1e-3)
    gpu_gb: float | None = setting(None, "Its memory, if not the data sheet's.", minimum=1e-3)
    link_gb_per_s: float = setting(25.0, "The rate at which KV moves between GPUs.", minimum=1e-3)
    block_size: int | None = setting(None, "Tokens in a block. Larger ones simulate faster.", minimum=1, maximum=4096)

    def __post_init__(self) -> None:
        super().__post_init__()
        sheet = (self.gpu_tflops, self.gpu_gb_per_s, self.gpu_gb)
        if bool(self.costs) == bool(self.gpu or any(sheet)) or not (self.costs or self.gpu or all(sheet)):
            raise StartupError("Give one source of costs: --costs URL, --gpu H100, or all three --gpu-* figures.")
        if self.costs and (self.model, self.revision) != (DEFAULT_MODEL, None):
            raise StartupError("--costs are those of the model that the nodes run. Drop MODEL, or use --gpu.")


@dataclass(frozen=True, kw_only=True)
class SimulateSettings(SloSettings, LoadSettings, CostSettings):
    prefill: int = setting(1, "Prefill nodes.", minimum=0, maximum=1024)
    decode: int = setting(1, "Decode nodes.", minimum=1, maximum=1024)
    placement: Policy = setting("auto", "threshold splits by length, and round-robin always, ignoring load and caches.")
    threshold_tokens: int | None = setting(
        None, "Under threshold, split if more tokens than this are cached nowhere. The default is 1024.", minimum=0
    )
    max_num_seqs: int | None = setting(None, "The most sequences that a node runs at once.", minimum=1)
    max_num_batched_tokens: int | None = setting(None, "The most tokens in a step.", minimum=1)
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
