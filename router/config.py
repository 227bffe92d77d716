"""The settings of a router."""

import re
from dataclasses import dataclass
from typing import Literal

from common_engine.config import ClusterSettings, TextSettings
from common_engine.config.fields import Settings, parse_size, setting
from common_engine.support.errors import StartupError
from common_engine.support.sizes import format_size

PlacementMode = Literal["auto", "remote", "local"]
_MIN_REQUEST_MEMORY = 128 << 20


@dataclass(frozen=True, kw_only=True)
class ApiKeySettings(Settings):
    api_key: list[str] | None = setting(None, "A key that opens the router's API. Repeat the flag for more.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.api_key or ()):
            raise StartupError("--api-key must be printable ASCII with no spaces.")


@dataclass(frozen=True, kw_only=True)
class SloSettings(Settings):
    slo_ttft_ms: float | None = setting(None, "The limit on the time to the first token.", minimum=0.001, maximum=1e9)
    slo_ttft_ms_per_1k_tokens: float = setting(0.0, "What each 1,000 prompt tokens add to it.", minimum=0, maximum=1e9)
    slo_tpot_ms: float | None = setting(
        None, "The limit on an answer's mean time per token.", minimum=0.001, maximum=1e9
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.slo_ttft_ms_per_1k_tokens and not self.slo_ttft_ms:
            raise StartupError("--slo-ttft-ms-per-1k-tokens needs a limit to add to. Set --slo-ttft-ms.")

    def require_slo(self, what: str) -> None:
        if not (self.slo_ttft_ms or self.slo_tpot_ms):
            raise StartupError(f"{what} needs an SLO. Set --slo-ttft-ms, --slo-tpot-ms or both.")


@dataclass(frozen=True, kw_only=True)
class RouterSettings(SloSettings, ApiKeySettings, TextSettings, ClusterSettings):
    port: int = setting(8000, "The HTTP port. 0 takes a free one.", minimum=0, maximum=65535)
    placement: PlacementMode = setting(
        "auto",
        "Where prompts are computed: on a prefill node (remote), on the decode node (local), or as predicted best.",
    )
    served_model_name: list[str] | None = setting(
        None, "A name for the model in the API, instead of MODEL. Repeat the flag for more."
    )
    weights_digest: str | None = setting(
        None, "Use the nodes that log this weights digest, for a MODEL folder that holds no weights."
    )
    lora_modules: list[str] | None = setting(
        None, "The adapters, as the nodes are given them. A node with other files under one of these names is excluded."
    )
    failover_timeout: float = setting(60.0, "Seconds that a request waits for a decode node to come back.", minimum=0)
    max_failovers: int = setting(3, "A request fails once this many decode nodes have died under it.", minimum=1)
    request_memory: str | int = setting(
        "640MiB", "The most memory that the router's requests may take together. Leave about 400MiB for all else."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.request_memory_bytes < _MIN_REQUEST_MEMORY:
            raise StartupError(f"--request-memory must be at least {format_size(_MIN_REQUEST_MEMORY)}.")

    @property
    def request_memory_bytes(self) -> int:
        return parse_size(self.request_memory, "request_memory")
