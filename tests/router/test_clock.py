import asyncio
import time

from router.clock import RunningClock


async def test_a_deadline_outlasts_a_blocked_loop_but_not_a_running_one():
    clock = RunningClock()
    ticking = asyncio.create_task(clock.run())

    async def reply_after_slow_iterations():
        for seconds in (1.1, 0.4, 0.4):
            time.sleep(seconds)  # noqa: ASYNC251
            assert clock.stalled_recently
            await asyncio.sleep(0)

    await asyncio.sleep(0)
    reply = asyncio.create_task(reply_after_slow_iterations())
    assert await clock.wait(reply, clock.now() + 1)
    reply.result()
    assert not await clock.wait(asyncio.Future(), clock.now() + 0.2)
    ticking.cancel()
