"""The settings of `baton plan`."""

from dataclasses import dataclass

from baton.config import ReportSettings
from baton.simulation.config import AT_ONCE_RATE, GpuSettings, LoadSettings
from common_engine.config import CacheSettings
from common_engine.config.fields import setting
from common_engine.support.errors import StartupError
from router.config import SloSettings

MAX_GPUS = 4096


@dataclass(frozen=True, kw_only=True)
class PlanSettings(ReportSettings, SloSettings, LoadSettings, GpuSettings):
    request_rate: float | None = setting(
        None, "Find the fewest GPUs for so many requests a second. The default is the trace's own rate.", minimum=1e-6
    )
    num_gpus: int | None = setting(
        None,
        "Find the highest request rate that this many GPUs can serve.",
        minimum=1,
        maximum=MAX_GPUS,
    )
    output_values: str | None = setting(None, "Write the best deployment to this file, as Helm values.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.describes_a_gpu:
            raise StartupError("Name the GPU, as in --gpu H200, or give --gpu-tflops, --gpu-gb-per-s and --gpu-gb.")
        self.require_slo("A plan")
        if self.block_size:
            # A simulation takes any block size, but this one goes into the nodes' values.
            CacheSettings(block_size=self.block_size)
        if self.num_gpus and self.request_rate:
            raise StartupError("--num-gpus finds a rate, and --request-rate finds a number of GPUs. Drop one of them.")
        if not (self.num_gpus or self.request_rate or self.trace):
            raise StartupError("Give --num-gpus, --request-rate or a --trace, whose own rate is then planned for.")
        if self.request_rate and self.request_rate >= AT_ONCE_RATE:
            raise StartupError("--request-rate must be finite for a plan.")
