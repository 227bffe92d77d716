"""One HTTP request's work on the cluster: a stream for each prompt, and the pieces that they yield."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from common_engine.frontend.output.choice import ChoiceDelta, ChoiceReader
from common_engine.frontend.output.message import OutputStructure
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError
from router.cluster.remote_node import RemoteNode
from router.fair_queue import LoopPacer
from router.http.memory import Reservation
from router.placement.admission import Overloaded
from router.placement.policy import Placement
from router.streams.dispatcher import Dispatcher
from router.streams.packed_list import PackedList, object_bytes
from router.streams.stream import RoutingHints, Stream
from router.streams.timeline import Timeline
from router.streams.usage import Usage

# A client gets a sign of life after a whole such interval with no token: while its stream has no node, and otherwise.
_PAUSED_SECONDS = 1.0
_QUIET_SECONDS = 7.5


class Generation:
    """Tokens are read as they arrive, so a stop string takes effect however slowly the client reads."""

    def __init__(self, dispatcher: Dispatcher, tokenizer: Tokenizer, memory: Reservation) -> None:
        self.usage = Usage()
        # A streamed generation is read with `async for`, and any other with `choices`. Set these before it starts.
        self.is_streamed = False
        self.bytes_kept_per_token = 0
        # Waking a task costs more than all else that a token needs. So while the reader waits, each piece is
        # offered to this first, and one that it takes is not yielded.
        self.shortcut: Callable[[int, ChoiceDelta], bool] = lambda index, piece: False
        self._reader_waits = False
        self._dispatcher = dispatcher
        self._tokenizer = tokenizer
        self._memory = memory
        self._first_index: dict[Stream, int] = {}
        self._plans: list[Placement[RemoteNode]] = []
        self._shed: dict[str, int] = {}
        self._open_choices = 0
        self._choices: list[PackedList[ChoiceDelta]] = []
        self._unread = PackedList[tuple[int, ChoiceDelta]](memory)
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    @property
    def timelines(self) -> list[Timeline]:
        return [stream.timeline for stream in self._first_index]

    @property
    def decode_nodes(self) -> list[RemoteNode]:
        """Where each stream was last placed."""
        return [stream.node for stream in self._first_index if stream.node]

    def account(self, now: float) -> dict[str, str | int]:
        """For the log: where it went and why, and where the time of its first prompt went."""
        fields: dict[str, str | int] = {**self.node_names()}
        if self._shed or not self._plans:
            return fields | self._shed
        plan = self._plans[0]
        line = self.timelines[0]
        fields |= {"plan": plan.kind, "why": plan.reason, "predicted_ttft_ms": round(plan.ttft * 1e3)}
        if line.ttft is not None:
            prefill = max(line.ttft - line.queue_seconds - line.transfer_seconds, 0)
            parts = {"queue": line.queue_seconds, "prefill": prefill, "transfer": line.transfer_seconds}
            parts["decode"] = now - line.arrived - line.ttft
            fields |= {f"{name}_ms": round(seconds * 1e3) for name, seconds in parts.items()}
        if failovers := max(stream.moves for stream in self._first_index):
            fields["failovers"] = failovers
        return fields

    def prepare(
        self, request: Request, shape: OutputStructure, wishes: RoutingHints, node: RemoteNode | None
    ) -> Stream:
        """The heavy part, for another thread. The prompt is hashed as `node` would hash it."""
        stream = Stream(request, [ChoiceReader(self._tokenizer, request, shape) for _ in request.choices], wishes, self)
        if node:
            stream.keys(node)
        return stream

    def start(self, stream: Stream) -> None:
        try:
            self._plans.append(self._dispatcher.start(stream))
        except Overloaded as refusal:
            self._shed = {
                "shed_prompt_tokens": len(stream.request.prompt),
                "predicted_ttft_ms": round(refusal.plan.ttft * 1e3),
            }
            raise
        self._adopt(stream)

    def go_on_with(self, stream: Stream) -> None:
        self._adopt(stream)
        self._dispatcher.go_on_with(stream)

    def _adopt(self, stream: Stream) -> None:
        self._first_index[stream] = len(self._first_index) * len(stream.answers)
        self._open_choices += len(stream.answers)
        if not self.is_streamed:
            self._choices += [PackedList(self._memory) for _ in stream.answers]
        self.usage.prompt_tokens += len(stream.request.prompt)

    def node_names(self) -> dict[str, str]:
        """Where it was first placed, for the roles that were used."""
        names = {}
        for role in ("prefill", "decode"):
            nodes = (getattr(plan, role) for plan in self._plans)
            names[role] = ",".join(dict.fromkeys(node.member.id for node in nodes if node))
        return {role: joined for role, joined in names.items() if joined}

    def close(self) -> None:
        """Stops whatever still runs."""
        for stream in self._first_index:
            self._dispatcher.stop(stream)

    async def close_in_slices(self, pacer: LoopPacer, tenant: str) -> None:
        """The same, for a request that may have a thousand streams. The first slice runs before the loop turns."""
        async for stream in pacer.each(self._first_index, tenant):
            self._dispatcher.stop(stream)

    def discard(self) -> None:
        """Lets go of the streams, which refer back to it, so that they are freed without a garbage collection."""
        self._first_index = {}
        self._error = None

    def hear(self, stream: Stream, piece: ChoiceDelta) -> None:
        self.usage.count(piece)
        index = self._first_index[stream] + piece.token.choice
        self._memory.grow(self.bytes_kept_per_token)
        if not self.is_streamed:
            self._choices[index].append(piece, object_bytes(piece.token.logprobs))
        elif piece.finish_reason or not (self._reader_waits and self.shortcut(index, piece)):
            self._unread.append((index, piece), object_bytes(piece.token.logprobs))
            self._wake_reader()
        if piece.finish_reason:
            self._open_choices -= 1
            self._wake_reader()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._wake_reader()

    def notice_pause(self) -> None:
        self._wake_reader()

    def _wake_reader(self) -> None:
        self._reader_waits = False
        self._changed.set()

    async def _wait(self) -> None:
        """For a change, or until nothing has come for a while."""
        self._changed.clear()
        self._reader_waits = True
        seen = -1
        while self._reader_waits and seen < self.usage.completion_tokens:
            seen = self.usage.completion_tokens
            is_paused = any(stream.paused_at for stream in self._first_index)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PAUSED_SECONDS if is_paused else _QUIET_SECONDS):
                    await self._changed.wait()
        self._reader_waits = False

    async def choices(self) -> list[PackedList[ChoiceDelta]]:
        """Waits for the end, and returns each choice's pieces."""
        while self._open_choices and not self._error:
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error
        return self._choices

    def __aiter__(self) -> AsyncIterator[PackedList[tuple[int, ChoiceDelta]]]:
        return self

    async def __anext__(self) -> PackedList[tuple[int, ChoiceDelta]]:
        """The pieces since the last call, each with its choice's index in the response. None at all means a pause.

        The caller must `release` them once they are sent.
        """
        if not (self._unread or self._error or not self._open_choices):
            await self._wait()
        pieces = self._unread
        self._unread = PackedList(self._memory)
        if self._error and not pieces:
            raise self._error
        if not (pieces or self._open_choices):
            raise StopAsyncIteration
        return pieces
