"""One HTTP request's work on the cluster: its prompts, each with its choices."""

import asyncio
import functools

from common_engine.errors import RequestError
from common_engine.protocol.events import Failure, Token
from common_engine.protocol.request import Request
from common_engine.text.answer import AnswerShape
from common_engine.text.choice import ChoiceReader, Piece
from common_engine.text.tokenizer import Tokenizer
from router.placement import Placement
from router.usage import Usage


class _Prompt:
    """A prompt on its nodes. It counts as their load from the moment that it is placed."""

    def __init__(self, readers: list[ChoiceReader], placement: Placement, first_index: int) -> None:
        self.readers = readers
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
        self._placements: list[Placement] = []
        self._tokenizer = tokenizer
        self._prompts: list[_Prompt] = []
        self._choices = 0
        self._finished = 0
        self._pieces: list[tuple[int, Piece]] = []
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    def add(self, request: Request, shape: AnswerShape, placement: Placement) -> None:
        assert request.params
        readers = [ChoiceReader(self._tokenizer, request, shape) for _ in range(request.params.n)]
        prompt = _Prompt(readers, placement, self._choices)
        self._prompts.append(prompt)
        self._placements.append(placement)
        self._choices += len(prompt.readers)
        self.usage.prompt_tokens += len(request.prompt)
        prefill_address = placement.prefill.member.address if placement.prefill else ""
        prompt.wire_id = placement.decode.link.submit(
            request, prefill_address, functools.partial(self._receive, prompt)
        )

    def node_names(self) -> dict[str, str]:
        """By role, for the roles that were used."""
        names = {}
        for role in ("prefill", "decode"):
            nodes = (getattr(placement, role) for placement in self._placements)
            names[role] = ",".join(dict.fromkeys(node.member.id for node in nodes if node))
        return {role: joined for role, joined in names.items() if joined}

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
                self._error = RequestError(event.message, status=event.status)
            return
        reader = prompt.readers[event.choice]
        if reader.finished:  # it ran on past a stop string before the cancel reached it
            return
        piece = reader.read(event)
        self._pieces.append((prompt.first_index + event.choice, piece))
        self.usage.count(piece)
        if reader.finished:
            self._finished += 1
            prompt.decode.placed -= 1
            if not event.finish_reason:
                prompt.decode.link.cancel(prompt.wire_id, event.choice)
