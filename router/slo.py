"""A request's service level objective (SLO): its limits on TTFT and TPOT, from the flags or from its headers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from common_engine.support.errors import RequestError, brief
from router.config import SloSettings

_MIN_MILLISECONDS = 0.001


@dataclass(frozen=True)
class Slo:
    """The values are in seconds, and are infinite where there is no limit."""

    base_ttft: float = math.inf
    ttft_per_token: float = 0
    tpot: float = math.inf

    @classmethod
    def of(cls, settings: SloSettings, headers: Mapping[str, str]) -> "Slo":
        """A header overrides its flag. A TTFT limit from a header is the whole limit, whatever the prompt's length."""
        ttft_ms = _read_milliseconds(headers, "x-baton-slo-ttft-ms")
        tpot_ms = _read_milliseconds(headers, "x-baton-slo-tpot-ms")
        return cls(
            base_ttft=(ttft_ms or settings.slo_ttft_ms or math.inf) / 1e3,
            ttft_per_token=0 if ttft_ms else settings.slo_ttft_ms_per_1k_tokens / 1e6,
            tpot=(tpot_ms or settings.slo_tpot_ms or math.inf) / 1e3,
        )

    def ttft(self, num_prompt_tokens: int) -> float:
        return self.base_ttft + self.ttft_per_token * num_prompt_tokens

    def is_met(self, num_prompt_tokens: int, ttft: float, tpot: float | None) -> bool:
        """`tpot` is None for an output of one token."""
        return ttft <= self.ttft(num_prompt_tokens) and (tpot or 0) <= self.tpot


def _read_milliseconds(headers: Mapping[str, str], name: str) -> float | None:
    if name not in headers:
        return None
    try:
        value = float(headers[name])
    except ValueError:
        value = math.nan
    if not _MIN_MILLISECONDS <= value < math.inf:
        raise RequestError(f"{name} must be a positive number of milliseconds, not {brief(headers[name])}.", name)
    return value
