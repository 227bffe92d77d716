"""Reads one choice's tokens as text. Streamed and whole answers are made of the same pieces."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from common_engine.frontend.output.detokenizer import Detokenizer
from common_engine.frontend.output.message import MessageDelta, OutputStructure
from common_engine.frontend.output.parser import OutputParser
from common_engine.frontend.output.stop_strings import StopScanner
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.events import FinishReason, Logprobs, Token
from common_engine.protocol.request import Request

PLAIN_TEXT = OutputStructure("over")


@dataclass(slots=True)
class ChoiceDelta:
    token: Token
    offset: int  # where the token's own text starts in the answer
    parts: Sequence[MessageDelta] = ()  # what may be sent now, which can lag behind the token
    is_reasoning: bool = False
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_reason: str | int | None = None  # the caller's stop string or stop token
    content_logprobs: Sequence[Logprobs] = ()  # In a chat, these belong to the tokens of the content in `parts`.

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "content")


class _ContentLogprobs:
    """Holds each token's logprobs until its text is sent as content, or turns out to be something else."""

    def __init__(self) -> None:
        # Both hold positions in the answer's text, as starts and ends.
        self._tokens: deque[tuple[int, int, Logprobs]] = deque()
        self._unsent: deque[tuple[int, int]] = deque()

    def add(self, start: int, end: int, logprobs: Logprobs) -> None:
        # A token with no text of its own, such as part of a character, goes with the next character.
        self._tokens.append((start, max(end, start + 1), logprobs))

    def release(self, content_spans: list[tuple[int, int]], sent: int) -> list[Logprobs]:
        """Takes note of new content, and returns the logprobs of the next `sent` characters of content."""
        self._unsent += content_spans
        released = []
        while sent:
            start, end = self._unsent.popleft()
            if end - start > sent:
                self._unsent.appendleft((start + sent, end))
                end = start + sent
            sent -= end - start
            while self._tokens and self._tokens[0][0] < end:
                _, token_end, logprobs = self._tokens.popleft()
                if token_end > start:
                    released.append(logprobs)
        return released

    def discard(self, parsed_length: int) -> None:
        """Frees the logprobs of a thought or a call, which would otherwise be held until content follows."""
        first_needed = self._unsent[0][0] if self._unsent else parsed_length
        while self._tokens and self._tokens[0][1] <= first_needed:
            self._tokens.popleft()


class ChoiceReader:
    def __init__(self, tokenizer: Tokenizer, request: Request, shape: OutputStructure = PLAIN_TEXT) -> None:
        assert request.params
        self._params = params = request.params
        self._end_ids = tokenizer.end_ids
        markers = {tokenizer.added_id(marker) for marker in shape.markers}
        skipped = tokenizer.special_ids - markers if params.skip_special_tokens else frozenset()
        starts_text = shape.starts_message and not shape.is_structured
        self._detokenizer = Detokenizer(tokenizer, request.prompt, skipped, starts_text=starts_text)
        self._stops = StopScanner(params.stop_strings, keep_match=params.include_stop_str_in_output)
        self._has_stops = bool(params.stop_strings)
        self._has_sent_call = False
        self._parser = OutputParser(shape)
        self._logprobs = _ContentLogprobs() if shape.is_chat and params.logprobs is not None else None
        self._length = 0
        self.tokens = 0
        self.finished = False

    def read(self, token: Token) -> ChoiceDelta:
        """If the piece finishes and the token did not, the caller must cancel the choice."""
        self.tokens += 1
        parser = self._parser
        reason = token.finish_reason
        piece = ChoiceDelta(token, self._length, finish_reason=reason)
        if reason == "stop" and token.token not in self._end_ids:
            piece.stop_reason = token.token
        was_thinking = parser.thinking
        piece.parts = parser.feed(self._read_text(token), last=reason is not None, cut_short=reason != "stop")
        piece.is_reasoning = was_thinking or parser.thinking
        if self._has_stops and self._apply_stops(piece):
            piece.finish_reason = "tool_calls" if self._has_sent_call and parser.has_whole_call else "stop"
        elif parser.done or (parser.has_whole_call and reason == "stop"):
            piece.finish_reason = "tool_calls"
        if self._logprobs:
            if token.logprobs:
                self._logprobs.add(piece.offset, self._length, token.logprobs)
            piece.content_logprobs = self._logprobs.release(parser.content_spans, len(piece.content))
            self._logprobs.discard(parser.parsed_length)
        self.finished = piece.finish_reason is not None
        return piece

    def _read_text(self, token: Token) -> str:
        is_shown = token.finish_reason != "stop" or self._params.include_stop_str_in_output
        text = self._detokenizer.add(token.token) if is_shown else ""
        if token.finish_reason:
            text += self._detokenizer.flush()
        self._length += len(text)
        return text

    def _apply_stops(self, piece: ChoiceDelta) -> bool:
        """Cuts the piece at a stop string, and returns whether there was one.

        Only content is searched. A stop in a thought would leave no answer, and one in a call would break it.
        """
        parts: list[MessageDelta] = []
        stop = None
        for part in piece.parts:
            if part.kind != "content":
                parts += [MessageDelta("content", self._stops.flush()), part]
                self._has_sent_call |= part.kind == "call"
                continue
            text, stop = self._stops.scan(part.text, armed=self.tokens > self._params.min_tokens)
            parts.append(MessageDelta("content", text))
            if stop:
                piece.stop_reason = stop
                break
        if piece.finish_reason or self._parser.done:
            parts.append(MessageDelta("content", self._stops.flush()))
        piece.parts = [part for part in parts if part.text]
        return stop is not None
