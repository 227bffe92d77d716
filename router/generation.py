"""One HTTP request's work on the cluster: its prompts, each with its choices."""

import asyncio
import functools
from dataclasses import dataclass

from common_engine.errors import RequestError
from common_engine.protocol.events import Failure, Token
from common_engine.protocol.request import Request
from common_engine.text.choice import ChoiceReader, Piece
from common_engine.text.tokenizer import Tokenizer
from router.decode_link import NodeLost
from router.placement import Placement


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


class _Prompt:
    """A prompt on its nodes. It counts as their load from the moment that it is placed."""

    def __init__(self, request: Request, placement: Placement, tokenizer: Tokenizer, first_index: int) -> None:
        assert request.params
        self.readers = [ChoiceReader(tokenizer, request) for _ in range(request.params.n)]
        self.first_index = first_index
        self.decode = placement.decode
        self._prefill = placement.prefill
        self.wire_id = -1
        self.decode.placed += len(self.readers)
        if self._prefill:
            self._prefill.placed += 1

    def leave_prefill(self) -> None:
        if self._prefill:
            self._prefill.placed -= 1
            self._prefill = None

    def close(self) -> None:
        self.leave_prefill()
        if unfinished := sum(not reader.finished for reader in self.readers):
            self.decode.placed -= unfinished
            self.decode.link.cancel(self.wire_id)
        self.decode.link.release(self.wire_id)


class Generation:
    """Tokens are read as they arrive, so a stop string takes effect however slowly the client reads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.usage = Usage()
        self.placements: list[Placement] = []
        self._tokenizer = tokenizer
        self._prompts: list[_Prompt] = []
        self._choices = 0
        self._finished = 0
        self._pieces: list[tuple[int, Piece]] = []
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    def add(self, request: Request, placement: Placement) -> None:
        prompt = _Prompt(request, placement, self._tokenizer, self._choices)
        self._prompts.append(prompt)
        self.placements.append(placement)
        self._choices += len(prompt.readers)
        self.usage.prompt_tokens += len(request.prompt)
        prefill_address = placement.prefill.member.address if placement.prefill else ""
        prompt.wire_id = placement.decode.link.submit(
            request, prefill_address, functools.partial(self._receive, prompt)
        )

    def close(self) -> None:
        """Stops whatever still runs."""
        while self._prompts:
            self._prompts.pop().close()

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> list[tuple[int, Piece]]:
        """All the pieces that have come since the last call, each with its choice's index in the response."""
        while not self._pieces:
            if self._error:
                raise self._error
            if self._finished == self._choices:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        pieces, self._pieces = self._pieces, []
        return pieces

    def _receive(self, prompt: _Prompt, event: Token | Failure) -> None:
        prompt.leave_prefill()
        self._changed.set()
        if isinstance(event, Failure):
            if not all(reader.finished for reader in prompt.readers):
                self._error = RequestError(event.message, status=503 if isinstance(event, NodeLost) else 500)
            return
        reader = prompt.readers[event.choice]
        if reader.finished:  # it ran on past a stop string before the cancel reached it
            return
        piece = reader.read(event)
        self._pieces.append((prompt.first_index + event.choice, piece))
        self.usage.completion_tokens += 1
        if event.choice == 0:
            self.usage.cached_tokens += event.cached_tokens
        if reader.finished:
            self._finished += 1
            prompt.decode.placed -= 1
            if not event.finish_reason:
                prompt.decode.link.cancel(prompt.wire_id, event.choice)
