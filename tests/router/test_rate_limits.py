"""Rate limiters that share a real directory, on a clock that the test sets."""

import asyncio
import contextlib

import pytest

from common_engine.config import ClusterSettings
from common_engine.support.errors import RequestError
from kv_store.directory.factory import open_directory
from router import circuit_breaker
from router.circuit_breaker import CircuitBreaker
from router.clock import RunningClock
from router.keys.api_keys import ApiKey
from router.keys.rate_limits import RateLimiter

KEY = ApiKey(name="team", tenant="t", requests_per_minute=50, tokens_per_minute=1000)


class Routers(contextlib.ExitStack):
    def __init__(self, url):
        super().__init__()
        self.now = 1_000_000.0
        self.limiters = [self._limiter(url) for _ in range(2)]

    def _limiter(self, url):
        directory, _ = open_directory(ClusterSettings(directory=url, cluster_token="given"))
        breaker = CircuitBreaker(RunningClock(), timeout_seconds=5, subject="It", consequence="")
        self.callback(breaker.close)
        return RateLimiter(directory, breaker, lambda: self.now)

    async def admits(self, router, tokens, key=KEY):
        try:
            return await self.limiters[router].charge(key, tokens, 0)
        except RequestError as error:
            assert error.status == 429  # noqa: PT017
            return None


@pytest.fixture
def routers(url):
    with Routers(url) as routers:
        yield routers


async def test_a_burst_at_two_routers_gets_the_limit_once_and_another_key_is_spared(routers):
    charges = await asyncio.gather(*(routers.admits(number % 2, 1) for number in range(200)))
    assert sum(map(bool, charges)) == 50
    assert await routers.admits(0, 1, ApiKey(name="other", tenant="o", requests_per_minute=1))


async def test_a_key_that_always_wants_more_gets_nearly_its_limit_and_never_more_in_any_minute(routers):
    admitted_at = []
    for step in range(620):
        routers.now += 0.5
        while await routers.admits(step % 2, 30):
            admitted_at.append(routers.now)
    assert max(sum(start <= other < start + 60 for other in admitted_at) for start in admitted_at) == 1000 // 30
    assert 30 * len(admitted_at) / (310 / 60) > 950


async def test_a_charge_is_corrected_to_what_was_used(routers):
    first, second = routers.limiters
    await first.settle(KEY, await first.charge(KEY, 100, 500), used_tokens=150)
    await first.refund(KEY, await first.charge(KEY, 100, 500))
    routers.now += 30
    await second.settle(KEY, await second.charge(KEY, 100, 10), used_tokens=300)
    assert second.headers(KEY) == {
        "x-ratelimit-limit-requests": "50",
        "x-ratelimit-remaining-requests": "48",
        "x-ratelimit-reset-requests": "62s",
        "x-ratelimit-limit-tokens": "1000",
        "x-ratelimit-remaining-tokens": "550",
        "x-ratelimit-reset-tokens": "62s",
    }
    with pytest.raises(RequestError, match="1000 tokens a minute") as refusal:
        await first.charge(KEY, 600, 0)
    routers.now += refusal.value.retry_after - 1
    assert not await routers.admits(0, 600)
    routers.now += 1
    assert await routers.admits(0, 600)


async def test_a_prompt_that_can_never_fit_is_not_told_to_try_again_but_a_long_output_may_start(routers):
    with pytest.raises(RequestError) as refusal:
        await routers.limiters[0].charge(KEY, 1001, 0)
    assert refusal.value.status == 413
    assert await routers.limiters[0].charge(KEY, 10, 5000)


async def test_without_redis_each_router_counts_on_alone_until_it_is_back(redis, monkeypatch):
    monkeypatch.setattr(circuit_breaker, "_RETRY_SECONDS", 0)
    with Routers(redis.url) as routers:
        assert await routers.admits(1, 300)
        assert await routers.admits(0, 300)
        redis.kill()
        assert await routers.admits(0, 400)
        assert not await routers.admits(0, 1)
        redis.start()
        routers.now += 62
        assert await routers.admits(0, 1000)
        assert not await routers.admits(1, 1)
