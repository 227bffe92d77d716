"""Remembers the decode nodes' limits, so that a request that only a lost node could take waits and does not fail."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from common_engine.protocol.request import Limits

# KV caches that are sized from free memory differ a little. Contexts within this ratio count as alike.
_ALIKE_RATIO = 0.9
# A node that has not been ready for this long is no longer expected back.
_MEMORY_SECONDS = 600.0


@dataclass(frozen=True)
class _ExtendedLimits(Limits):
    """The limits of the nodes that are ready, with the longer context of one that was lost."""

    ready_context: int = 0

    def default_max_tokens(self, prompt_tokens: int) -> int:
        # A request that sets no limit must not wait for the lost node if one that is ready can serve it.
        context = self.ready_context if prompt_tokens < self.ready_context else self.context
        return context - prompt_tokens


class RecentLimits:
    def __init__(self) -> None:
        # The key is the node's id, so a node that is restarted with other limits replaces its own entry.
        self._entries: dict[str, tuple[Limits, float]] = {}

    def note(self, serving: dict[str, Limits], now: float) -> None:
        self._entries = {name: entry for name, entry in self._entries.items() if now - entry[1] < _MEMORY_SECONDS}
        self._entries |= {name: (limits, now) for name, limits in serving.items()}

    @property
    def adapters(self) -> list[Mapping[str, str]]:
        """Each node's adapter digests, by name."""
        return [limits.adapters for limits, _ in self._entries.values()]

    def extend(self, limits: Limits) -> Limits:
        recent = largest_limits([each for each, _ in self._entries.values()])
        if not recent or limits.context >= _ALIKE_RATIO * recent.context:
            return limits
        longer = replace(limits, max_model_len=recent.max_model_len, kv_cache_tokens=recent.kv_cache_tokens)
        return _ExtendedLimits(**asdict(longer), ready_context=limits.context)


def largest_limits(limits: list[Limits]) -> Limits | None:
    """Of the nodes whose contexts count as alike with the longest, the shortest, which all of them can serve."""
    ordered = sorted(limits, key=lambda each: each.context)
    return next((each for each in ordered if each.context >= _ALIKE_RATIO * ordered[-1].context), None)
