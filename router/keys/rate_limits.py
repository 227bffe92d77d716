"""Limits each API key's requests and tokens a minute, with a sliding window that all routers share.

The counts are in the directory, in slots of two seconds. A request first adds itself and then looks at the sum, so two
routers never both take the last of a limit. Each router keeps a copy, and counts on in it while the directory is down.
"""

import collections
import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal, NamedTuple

from common_engine.protocol.membership import Directory
from common_engine.support.errors import RequestError
from router.circuit_breaker import CircuitBreaker
from router.keys.api_keys import ApiKey

Unit = Literal["requests", "tokens"]

_SLOT_SECONDS = 2
# With the slot that is still filling, these cover a whole minute.
_NUM_PAST_SLOTS = 60 // _SLOT_SECONDS
_EXPIRY_SECONDS = 120
# A copy of the counts that is younger than this can refuse a request, so a flood of them costs the directory nothing.
_FRESH_SECONDS = 0.25


class Charge(NamedTuple):
    """What an admitted request was counted as, before its real usage was known."""

    slot: int
    tokens: int


class _Window:
    """One key's counts. Each is named after its unit and its slot, as in `tokens:899999999`."""

    def __init__(self, counts: Mapping[str, int], slot: int) -> None:
        self.stale_names = []
        self._by_unit = collections.defaultdict[str, dict[int, int]](dict)
        for name, count in counts.items():
            unit, _, counted_slot = name.partition(":")
            if int(counted_slot) < slot - _NUM_PAST_SLOTS:
                self.stale_names.append(name)
            elif count > 0:  # A refund is below zero in a Redis that has restarted since the charge.
                self._by_unit[unit][int(counted_slot)] = count

    def used(self, unit: Unit) -> int:
        return sum(self._by_unit[unit].values())

    def time_when_at_most(self, unit: Unit, amount: int) -> float:
        """Returns when enough will have left the window, or 0 if that is so already."""
        used = self.used(unit)
        ends_at = 0
        for slot, count in sorted(self._by_unit[unit].items()):
            if used <= amount:
                break
            used -= count
            ends_at = (slot + _NUM_PAST_SLOTS + 1) * _SLOT_SECONDS
        return ends_at


class RateLimiter:
    def __init__(self, directory: Directory, breaker: CircuitBreaker, clock: Callable[[], float] = time.time) -> None:
        self._directory = directory
        self._breaker = breaker
        self._clock = clock  # Routers must agree on the slots, so this is the time of day.
        self._counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)  # by tenant
        self._updated_at: dict[str, float] = {}

    def check(self, key: ApiKey, tokens: int = 1) -> None:
        """Raises if the key is known to have no room for a request. It does no I/O."""
        if self._clock() - self._updated_at.get(key.tenant, -math.inf) < _FRESH_SECONDS:
            self._check_room(key, self._window(key), {"requests": 1, "tokens": tokens})

    async def charge(self, key: ApiKey, prompt_tokens: int, expected_output_tokens: int) -> Charge | None:
        """Counts a request or raises. Returns None if the key has no limit, and otherwise what to `settle` later."""
        if not _limits(key):
            return None
        token_limit = key.tokens_per_minute or math.inf
        if prompt_tokens > token_limit:
            message = f"The request has {prompt_tokens} prompt tokens, and its key may use only {token_limit} a minute."
            raise RequestError(message, status=413, code="request_too_large")
        tokens = int(min(prompt_tokens + expected_output_tokens, token_limit))
        self.check(key, tokens)
        charge = Charge(self._slot(), tokens)
        amounts = {f"requests:{charge.slot}": 1, f"tokens:{charge.slot}": tokens}
        counts = await self._add(key, amounts)
        counts.subtract(amounts)
        try:
            self._check_room(key, _Window(counts, self._slot()), {"requests": 1, "tokens": tokens})
        except RequestError:
            await self.refund(key, charge)
            raise
        return charge

    async def settle(self, key: ApiKey, charge: Charge, used_tokens: int) -> None:
        """Corrects a charge. Tokens beyond it count from now, since its own slot may have left the window."""
        difference = used_tokens - charge.tokens
        if difference:
            slot = self._slot() if difference > 0 else charge.slot
            await self._add(key, {f"tokens:{slot}": difference})

    async def refund(self, key: ApiKey, charge: Charge) -> None:
        """Takes back the charge of a request that was not served."""
        await self._add(key, {f"requests:{charge.slot}": -1, f"tokens:{charge.slot}": -charge.tokens})

    def headers(self, key: ApiKey) -> dict[str, str]:
        """Returns OpenAI's headers. A limit is reset once all that it counts now has left the window."""
        headers = {}
        window = self._window(key) if _limits(key) else _Window({}, 0)
        for unit, limit in _limits(key).items():
            reset_seconds = max(window.time_when_at_most(unit, 0) - self._clock(), 0)
            headers[f"x-ratelimit-limit-{unit}"] = str(limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(limit - window.used(unit), 0))
            headers[f"x-ratelimit-reset-{unit}"] = f"{math.ceil(reset_seconds)}s"
        return headers

    async def _add(self, key: ApiKey, amounts: Mapping[str, int]) -> collections.Counter[str]:
        """Returns a copy of the key's counts, which includes these amounts."""
        stale_names = self._window(key).stale_names
        increment = partial(self._directory.increment, f"rate-{key.tenant}", amounts, stale_names, _EXPIRY_SECONDS)
        try:
            self._counts[key.tenant] = collections.Counter(await self._breaker.call(key.tenant, increment))
        except OSError:
            counts = self._counts[key.tenant]
            counts.update(amounts)
            for name in stale_names:
                del counts[name]
        self._updated_at[key.tenant] = self._clock()
        return self._counts[key.tenant].copy()

    def _check_room(self, key: ApiKey, window: _Window, needed: Mapping[Unit, int]) -> None:
        for unit, limit in _limits(key).items():
            if window.used(unit) + needed[unit] > limit:
                seconds = math.ceil(max(window.time_when_at_most(unit, limit - needed[unit]) - self._clock(), 1))
                message = f"The API key has reached its limit of {limit} {unit} a minute. Try again in {seconds} s."
                error = RequestError(message, status=429, code="rate_limit_exceeded")
                # OpenAI's clients ignore a longer time, and then try again at once.
                error.retry_after = min(seconds, 60)
                raise error

    def _window(self, key: ApiKey) -> _Window:
        return _Window(self._counts[key.tenant], self._slot())

    def _slot(self) -> int:
        return int(self._clock() // _SLOT_SECONDS)


def _limits(key: ApiKey) -> dict[Unit, int]:
    limits: dict[Unit, int | None] = {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute}
    return {unit: limit for unit, limit in limits.items() if limit}
