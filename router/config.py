"""The settings of a router."""

from dataclasses import dataclass
from typing import Literal

from common_engine.config import ClusterSettings
from common_engine.settings import setting

PlacementMode = Literal["auto", "remote", "local"]


@dataclass(frozen=True, kw_only=True)
class RouterSettings(ClusterSettings):
    port: int = setting(8000, "The HTTP port. 0 takes a free one.", minimum=0, maximum=65535)
    placement: PlacementMode = setting(
        "auto", "Where prompts are computed: on a prefill node (remote), on the decode node (local), or by length."
    )
