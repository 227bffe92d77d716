"""Turns one choice's output tokens into deltas. Streamed and non-streamed responses are built from the same ones."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from common_engine.frontend.output.detokenizer import Detokenizer, StopChecker
from common_engine.frontend.output.parser import MessageDelta, OutputParser, OutputStructure
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.events import FinishReason, Logprobs, Token
from common_engine.protocol.request import Request

PLAIN_TEXT = OutputStructure(reasoning="over")


@dataclass(slots=True)
class ChoiceDelta:
    """What one output token adds to a choice."""

    token: Token
    # The token's own text starts at this position of the output text.
    offset: int
    # This is the text that may be sent now. It lags behind the token while it could be markup or a stop string.
    parts: Sequence[MessageDelta] = ()
    is_reasoning: bool = False
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    # This is the request's stop string or stop token, if one of them ended the choice.
    stop_reason: str | int | None = None
    # In a chat, these belong to the tokens of the content in `parts`.
    content_logprobs: Sequence[Logprobs] = ()

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "content")


class _ContentLogprobs:
    """Holds each token's logprobs until its text is sent as content, or turns out to be something else."""

    def __init__(self) -> None:
        # Both queues hold start and end positions in the output text.
        self._tokens: deque[tuple[int, int, Logprobs]] = deque()
        self._unsent: deque[tuple[int, int]] = deque()

    def add(self, start: int, end: int, logprobs: Logprobs) -> None:
        # A token with no text of its own, such as part of a character, goes with the next character.
        self._tokens.append((start, max(end, start + 1), logprobs))

    def release(self, content_spans: list[tuple[int, int]], num_chars: int) -> list[Logprobs]:
        """Records the spans of new content, and returns the logprobs of the next `num_chars` characters of content."""
        self._unsent += content_spans
        released = []
        while num_chars:
            start, end = self._unsent.popleft()
            if end - start > num_chars:
                self._unsent.appendleft((start + num_chars, end))
                end = start + num_chars
            num_chars -= end - start
            while self._tokens and self._tokens[0][0] < end:
                _, token_end, logprobs = self._tokens.popleft()
                if token_end > start:
                    released.append(logprobs)
        return released

    def discard(self, parsed_length: int) -> None:
        """Frees the logprobs of reasoning or a tool call, which would otherwise be held until content follows."""
        first_needed = self._unsent[0][0] if self._unsent else parsed_length
        while self._tokens and self._tokens[0][1] <= first_needed:
            self._tokens.popleft()


class ChoiceReader:
    """Detokenises and parses one choice's output, and applies its stop strings."""

    def __init__(self, tokenizer: Tokenizer, request: Request, structure: OutputStructure = PLAIN_TEXT) -> None:
        assert request.params
        params = request.params
        self._params = params
        self._eos_token_ids = tokenizer.eos_token_ids
        markers = {tokenizer.added_id(marker) for marker in structure.markers}
        skipped = tokenizer.special_ids - markers if params.skip_special_tokens else frozenset()
        starts_text = (structure.starts_message or bool(request.encoder_prompt)) and not structure.is_structured
        self._detokenizer = Detokenizer(tokenizer, request.prompt, skipped, starts_text=starts_text)
        self._stop_checker = StopChecker(params.stop_strings, include_stop_str=params.include_stop_str_in_output)
        self._has_stops = bool(params.stop_strings)
        self._has_sent_call = False
        self._parser = OutputParser(structure)
        self._logprobs = _ContentLogprobs() if structure.is_chat and params.logprobs is not None else None
        self._text_length = 0
        self._num_tokens = 0
        self.finished = False

    def read(self, token: Token) -> ChoiceDelta:
        """Takes the next token. If the delta has a finish reason and the token has none, the caller must abort."""
        self._num_tokens += 1
        parser = self._parser
        reason = token.finish_reason
        delta = ChoiceDelta(token, self._text_length, finish_reason=reason)
        if reason == "stop" and token.token not in self._eos_token_ids:
            delta.stop_reason = token.token
        was_reasoning = parser.is_reasoning
        delta.parts = parser.feed(self._read_text(token), last=reason is not None, truncated=reason != "stop")
        delta.is_reasoning = was_reasoning or parser.is_reasoning
        if self._has_stops and self._apply_stops(delta):
            delta.finish_reason = "tool_calls" if self._has_sent_call and parser.has_complete_call else "stop"
        elif parser.done or (reason == "stop" and parser.has_complete_call):
            delta.finish_reason = "tool_calls"
        if self._logprobs:
            if token.logprobs:
                self._logprobs.add(delta.offset, self._text_length, token.logprobs)
            delta.content_logprobs = self._logprobs.release(parser.content_spans, len(delta.content))
            self._logprobs.discard(parser.parsed_length)
        self.finished = delta.finish_reason is not None
        return delta

    def _read_text(self, token: Token) -> str:
        is_shown = token.finish_reason != "stop" or self._params.include_stop_str_in_output
        text = self._detokenizer.add(token.token) if is_shown else ""
        if token.finish_reason:
            text += self._detokenizer.flush()
        self._text_length += len(text)
        return text

    def _apply_stops(self, delta: ChoiceDelta) -> bool:
        """Truncates the delta at a stop string, and returns whether there was one.

        Only content is searched. A stop in the reasoning would leave no content, and one in a call would break it.
        """
        parts: list[MessageDelta] = []
        stop = None
        for part in delta.parts:
            if part.kind != "content":
                parts.append(MessageDelta("content", self._stop_checker.flush()))
                parts.append(part)
                if part.kind == "call":
                    self._has_sent_call = True
                continue
            text, stop = self._stop_checker.scan(part.text, may_stop=self._num_tokens > self._params.min_tokens)
            parts.append(MessageDelta("content", text))
            if stop:
                delta.stop_reason = stop
                break
        if delta.finish_reason or self._parser.done:
            parts.append(MessageDelta("content", self._stop_checker.flush()))
        delta.parts = [part for part in parts if part.text]
        return stop is not None
