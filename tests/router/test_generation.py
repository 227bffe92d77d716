import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.protocol.events import Token
from router.http.memory import MemoryBudget, Reservation
from router.streams import generation
from router.streams.generation import Generation


async def test_the_shortcut_takes_pieces_only_while_none_is_queued_and_silence_still_shows(monkeypatch):
    monkeypatch.setattr(generation, "_QUIET_SECONDS", 0.05)
    run, taken = Generation(Mock(), None, Reservation(MemoryBudget(1 << 20), "")), []
    run.is_streamed = True
    stream = Mock(answers={0: []}, request=SimpleNamespace(prompt=[1]), paused_at=None)
    run.start(stream)
    run.shortcut = lambda index, piece: piece.token.token != 2 and not taken.append(piece.token.token)

    async def read_after(*tokens):
        reading = asyncio.ensure_future(anext(run))
        await asyncio.sleep(0)
        for token in tokens:
            run.hear(stream, ChoiceDelta(Token(0, 0, token), 0))
        return [piece.token.token for _, piece in await reading]

    assert (await read_after(1, 2, 3), await read_after(4), taken) == ([2, 3], [], [1, 4])
