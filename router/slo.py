"""A request's latency limits, from the flags or its headers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from common_engine.support.errors import RequestError, brief
from router.config import SloSettings


@dataclass(frozen=True)
class Slo:
    """In seconds, and infinite where there is no limit."""

    base_ttft: float = math.inf
    ttft_per_token: float = 0
    tpot: float = math.inf

    @classmethod
    def of(cls, settings: SloSettings, headers: Mapping[str, str]) -> "Slo":
        """A header's limit on the first token is the whole limit, whatever the prompt's length."""
        ttft, tpot = _header(headers, "x-baton-slo-ttft-ms"), _header(headers, "x-baton-slo-tpot-ms")
        growth = 0 if ttft else settings.slo_ttft_ms_per_1k_tokens / 1e6
        return cls(
            (ttft or settings.slo_ttft_ms or math.inf) / 1e3, growth, (tpot or settings.slo_tpot_ms or math.inf) / 1e3
        )

    def ttft(self, prompt_tokens: int) -> float:
        return self.base_ttft + self.ttft_per_token * prompt_tokens

    def is_met(self, prompt_tokens: int, ttft: float, tpot: float | None) -> bool:
        """An answer of one token has no TPOT."""
        return ttft <= self.ttft(prompt_tokens) and (tpot or 0) <= self.tpot


def _header(headers: Mapping[str, str], name: str) -> float | None:
    if name not in headers:
        return None
    try:
        if 0.001 <= (value := float(headers[name])) < math.inf:
            return value
    except ValueError:
        pass
    raise RequestError(f"{name} must be a positive number of milliseconds, not {brief(headers[name])}.", name)
