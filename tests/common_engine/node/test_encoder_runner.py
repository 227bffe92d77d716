import asyncio
import threading

import numpy as np
import pytest

from common_engine.node import encoder_runner
from common_engine.node.encoder_runner import EncoderRunner
from common_engine.protocol.media import MediaItem
from common_engine.support.errors import RequestError, StartupError


class GatedEncoder:
    """It records what it is given, and finishes nothing until its gate is open."""

    def __init__(self):
        self.gate = threading.Event()
        self.has_started = threading.Event()
        self.started = []

    def load(self):
        pass

    def encode(self, item):
        self.started.append(item.data)
        self.has_started.set()
        assert self.gate.wait(30)
        if item.data == b"damaged":
            raise RequestError("It is damaged.")
        return np.frombuffer(item.data, np.uint8)[None]


@pytest.fixture
def runner():
    async def store(key, embeddings):
        runner.stored.append(key)

    runner = EncoderRunner(GatedEncoder(), 0, store)
    runner.stored = []
    yield runner
    runner.encoder.gate.set()


async def submit(runner, *names):
    """A name's first letter is its cache salt. It returns once the encoder has started on the first."""
    items = [MediaItem(digest=name, data=name, offset=0, length=1, num_embeddings=1) for name in names]
    tasks = [asyncio.create_task(runner.encode(item.digest, item, chr(item.data[0]))) for item in items]
    assert await asyncio.to_thread(runner.encoder.has_started.wait, 30)
    return tasks


async def test_salts_take_turns_and_an_item_is_encoded_once(runner):
    names = [b"a1", b"a2", b"a3", b"a2", b"b1", b"b2", b"c1"]
    tasks = await submit(runner, *names)
    runner.encoder.gate.set()
    assert [each.tobytes() for each in await asyncio.gather(*tasks)] == names
    assert runner.encoder.started == [b"a1", b"b1", b"c1", b"a2", b"b2", b"a3"]


async def test_an_item_that_nobody_waits_for_is_dropped_unless_it_has_started(runner):
    *abandoned, kept = await submit(runner, b"a1", b"a2", b"a3", b"a3")
    for task in abandoned:
        task.cancel()
    await asyncio.wait(abandoned)
    runner.encoder.gate.set()
    await kept
    assert runner.stored == [b"a1", b"a3"]
    assert runner.num_items == 0


async def test_a_damaged_item_fails_alone(runner):
    damaged, sound = await submit(runner, b"damaged", b"d2")
    runner.encoder.gate.set()
    with pytest.raises(RequestError, match="damaged"):
        await damaged
    assert (await sound).tobytes() == b"d2"


async def test_a_stuck_encoder_fails_the_health_check(runner, monkeypatch):
    [task] = await submit(runner, b"a1")
    runner.check_health()
    monkeypatch.setattr(encoder_runner, "_STUCK_SECONDS", 0)
    with pytest.raises(StartupError, match="stuck"):
        runner.check_health()
    runner.encoder.gate.set()
    await task
    runner.check_health()
