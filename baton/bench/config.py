"""The settings of `baton bench`."""

from dataclasses import dataclass
from typing import Literal

from baton.config import ClientSettings, ReportSettings
from baton.simulation.config import CostSettings, LoadSettings
from common_engine.config import EngineSettings
from common_engine.config.fields import flag, setting
from common_engine.support.errors import StartupError
from router.config import SloSettings

_OPEN_LOOP_ONLY = ("request_rate", "burstiness", "seed", "find")
_FIXED_BY_PRESET = (
    "trace",
    "num_prompts",
    "input_len",
    "random_range_ratio",
    "output_len",
    "max_concurrency",
    "slo_ttft_ms",
    "slo_tpot_ms",
    *_OPEN_LOOP_ONLY,
)


@dataclass(frozen=True, kw_only=True)
class LatencySettings(ReportSettings, EngineSettings):
    input_len: int = setting(128, "Prompt tokens per request.", minimum=1)
    output_len: int = setting(128, "Output tokens per request.", minimum=1)
    batch_size: int = setting(1, "The number of requests in a batch.", minimum=1, maximum=65536)
    num_iters: int = setting(5, "The number of timed batches, which follow one warm-up batch.", minimum=1)
    seed: int = setting(0, "The seed of the random prompts.")


@dataclass(frozen=True, kw_only=True)
class ThroughputSettings(ReportSettings, EngineSettings):
    input_len: int = setting(256, "Prompt tokens per request.", minimum=1)
    output_len: int = setting(128, "Output tokens per request.", minimum=1)
    random_range_ratio: float = setting(
        0.0, "Each length varies at random by up to this fraction, in either direction.", minimum=0, maximum=0.99
    )
    num_prompts: int = setting(
        64, "The number of requests, which are all submitted at once.", minimum=1, maximum=1_000_000
    )
    seed: int = setting(0, "The seed of the random prompts and their lengths.")


@dataclass(frozen=True, kw_only=True)
class RooflineSettings(ReportSettings, EngineSettings):
    input_len: int = setting(128, "The context length of each sequence in a decode step.", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.world_size > 1:
            raise StartupError("The roofline is that of one device. For a sharded model, use `baton bench latency`.")
        if self.speculative:
            raise StartupError(
                "The roofline is that of plain decode steps. For --speculative, use `baton bench latency`."
            )


@dataclass(frozen=True, kw_only=True)
class ServeSettings(ReportSettings, SloSettings, LoadSettings, ClientSettings):
    model: str | None = setting(None, "The model's name in the API. The default is the first that the server lists.")
    preset: list[str] | None = setting(
        None, "A standard workload: single, batch, prefill, long or mixed. Repeat the flag for several, or give all."
    )
    repeat: int | None = setting(
        None, "The number of runs of each preset. The best is reported. The default is 3.", minimum=1
    )
    max_concurrency: int | None = setting(
        None, "Keep this many requests in flight (a closed loop), instead of sending at a rate.", minimum=1
    )
    find: Literal["capacity"] | None = setting(
        None, "Search for the highest rate at which 90% of requests meet the SLO."
    )
    scale: float | None = setting(
        None,
        "A factor for a trace's lengths. By default they shrink to fit the server's context length.",
        minimum=1e-6,
        maximum=1e3,
    )
    vocab_size: int = setting(30_000, "Prompts are random token ids below this number.", minimum=32)
    timeout: float = setting(600.0, "Seconds after which a request counts as failed.", minimum=0.001)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._reject_combination("preset", _FIXED_BY_PRESET)
        self._reject_combination("max_concurrency", _OPEN_LOOP_ONLY)
        for name, needed in (("repeat", "preset"), ("scale", "trace")):
            if getattr(self, name) and not getattr(self, needed):
                raise StartupError(f"{flag(name)} needs {flag(needed)}.")
        if self.find:
            self.require_slo("--find")

    def _reject_combination(self, name: str, others: tuple[str, ...]) -> None:
        for other in others:
            if getattr(self, name) and getattr(self, other) is not None:
                raise StartupError(f"{flag(other)} does not go with {flag(name)}. Drop one of them.")


@dataclass(frozen=True, kw_only=True)
class TuneSettings(ReportSettings, SloSettings, LoadSettings, CostSettings):
    nodes: int = setting(2, "The total number of nodes to divide between the two pools.", minimum=1, maximum=1024)
    output_config: str | None = setting(None, "Write the best settings to this file, for --config.")
    output_values: str | None = setting(None, "Write the best settings to this file, as Helm values.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_slo("Tuning")
