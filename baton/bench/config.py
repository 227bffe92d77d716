"""The settings of `baton bench`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from baton.config import ClientSettings
from baton.simulation.config import CostSettings, LoadSettings
from common_engine.config import EngineSettings
from common_engine.config.fields import Settings, flag, setting
from common_engine.support.errors import StartupError
from router.config import SloSettings


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    output_json: str | None = setting(None, "Write the figures to this file.")
    plot: str | None = setting(None, "Draw them in this file (.png, .svg or .pdf).")

    def __post_init__(self) -> None:
        super().__post_init__()
        flags_by_file: dict[Path, str] = {}
        for name in ("output_json", "plot", "output_config", "output_values"):
            if path := getattr(self, name, None):
                other = flags_by_file.setdefault(Path(path).expanduser().resolve(), name)
                if other != name:
                    raise StartupError(f"{flag(other)} and {flag(name)} name the same file. Change one of them.")


@dataclass(frozen=True, kw_only=True)
class LatencySettings(ReportSettings, EngineSettings):
    input_len: int = setting(128, "Tokens in a prompt.", minimum=1)
    output_len: int = setting(128, "Tokens in an answer.", minimum=1)
    batch_size: int = setting(1, "Requests that start together.", minimum=1, maximum=65536)
    num_iters: int = setting(5, "How many batches to time, after one to warm up.", minimum=1)
    seed: int = setting(0, "For the prompts.")


@dataclass(frozen=True, kw_only=True)
class ThroughputSettings(ReportSettings, EngineSettings):
    input_len: int = setting(256, "Tokens in a prompt.", minimum=1)
    output_len: int = setting(128, "Tokens in an answer.", minimum=1)
    random_range_ratio: float = setting(
        0.0, "Each length varies by up to this share, either way.", minimum=0, maximum=0.99
    )
    num_prompts: int = setting(64, "Requests, all given at once.", minimum=1, maximum=1_000_000)
    seed: int = setting(0, "For the prompts and their lengths.")


@dataclass(frozen=True, kw_only=True)
class RooflineSettings(ReportSettings, EngineSettings):
    input_len: int = setting(128, "Each sequence's context.", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers > 1:
            raise StartupError("The roofline is that of one device. For a split model, use `baton bench latency`.")
        if self.speculative:
            raise StartupError("The roofline is that of plain steps. For --speculative, use `baton bench latency`.")


@dataclass(frozen=True, kw_only=True)
class ServeSettings(ReportSettings, SloSettings, LoadSettings, ClientSettings):
    model: str | None = setting(None, "The model's name in the API. The default is the first that the server lists.")
    preset: list[str] | None = setting(
        None, "A standard workload: single, batch, prefill, long or mixed. Repeat the flag for more, or give all."
    )
    repeat: int | None = setting(None, "Runs of each preset, of which the best counts. The default is 3.", minimum=1)
    max_concurrency: int | None = setting(
        None, "Clients that each send their next request when the last has ended, instead of a rate.", minimum=1
    )
    find: Literal["capacity"] | None = setting(None, "Search for the highest rate at which 90% meet the SLO.")
    scale: float | None = setting(
        None, "Multiplies a trace's lengths. By default they shrink to fit the server.", minimum=1e-6, maximum=1e3
    )
    vocab_size: int = setting(30_000, "Prompts are random token ids below this.", minimum=32)
    timeout: float = setting(600.0, "Seconds after which a request has failed.", minimum=0.001)

    def __post_init__(self) -> None:
        super().__post_init__()
        shaping = ("trace", "request_rate", "burstiness", "num_prompts", "input_len", "output_len", "max_concurrency")
        self._exclude("preset", *shaping, "seed", "find", "slo_ttft_ms", "slo_tpot_ms")
        self._exclude("max_concurrency", "request_rate", "burstiness", "seed", "find")
        for name, needed in (("repeat", "preset"), ("scale", "trace")):
            if getattr(self, name) and not getattr(self, needed):
                raise StartupError(f"{flag(name)} needs {flag(needed)}.")
        if self.find:
            self.require_slo("--find")

    def _exclude(self, name: str, *others: str) -> None:
        for other in others:
            if getattr(self, name) and getattr(self, other) is not None:
                raise StartupError(f"{flag(other)} does not go with {flag(name)}. Drop one of them.")


@dataclass(frozen=True, kw_only=True)
class TuneSettings(ReportSettings, SloSettings, LoadSettings, CostSettings):
    nodes: int = setting(2, "Nodes to share between the pools.", minimum=1, maximum=1024)
    output_config: str | None = setting(None, "Write the best settings to this file, for --config.")
    output_values: str | None = setting(None, "Write them to this file, as Helm values.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_slo("Tuning")
