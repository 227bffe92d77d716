"""The settings of a router."""

import re
from dataclasses import dataclass
from typing import Literal

from common_engine.config import ClusterSettings, TextSettings
from common_engine.errors import StartupError
from common_engine.settings import Settings, setting

PlacementMode = Literal["auto", "remote", "local"]


@dataclass(frozen=True, kw_only=True)
class ApiKeySettings(Settings):
    api_key: list[str] | None = setting(None, "A key that opens the router's API. Repeat the flag for more.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(re.fullmatch(r"[!-~]+", key) for key in self.api_key or ()):
            raise StartupError("--api-key must be printable ASCII with no spaces.")


@dataclass(frozen=True, kw_only=True)
class RouterSettings(ApiKeySettings, TextSettings, ClusterSettings):
    port: int = setting(8000, "The HTTP port. 0 takes a free one.", minimum=0, maximum=65535)
    placement: PlacementMode = setting(
        "auto", "Where prompts are computed: on a prefill node (remote), on the decode node (local), or by length."
    )
    served_model_name: list[str] | None = setting(
        None, "A name for the model in the API, instead of MODEL. Repeat the flag for more."
    )
    failover_timeout: float = setting(60.0, "Seconds that a request waits for a decode node to come back.", minimum=0)
    max_failovers: int = setting(3, "A request fails once this many decode nodes have died under it.", minimum=1)
