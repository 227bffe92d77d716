"""Reads one choice's tokens as text. Streamed and whole answers are made of the same pieces."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from common_engine.protocol.events import FinishReason, Token
from common_engine.protocol.request import Request
from common_engine.text.answer import AnswerShape, Part
from common_engine.text.answer_parser import AnswerParser
from common_engine.text.detokenizer import Detokenizer
from common_engine.text.stops import StopScanner
from common_engine.text.tokenizer import Tokenizer

PLAIN_TEXT = AnswerShape("over")


@dataclass(slots=True)
class Piece:
    token: Token
    offset: int  # where the token's own text starts in the answer
    parts: Sequence[Part] = ()  # what may be sent now, which can lag behind the token
    is_reasoning: bool = False
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_reason: str | int | None = None  # the caller's stop string or stop token

    @property
    def content(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "content")


class ChoiceReader:
    def __init__(self, tokenizer: Tokenizer, request: Request, shape: AnswerShape = PLAIN_TEXT) -> None:
        assert request.params
        self._params = params = request.params
        self._end_ids = tokenizer.end_ids
        markers = {tokenizer.added_id(marker) for marker in shape.markers}
        skipped = tokenizer.special_ids - markers if params.skip_special_tokens else frozenset()
        self._detokenizer = Detokenizer(tokenizer, request.prompt, skipped)
        is_forced_call = shape.tool_use and shape.tool_use.required  # a stop string could only break it
        self._stops = StopScanner(
            () if is_forced_call else params.stop_strings, keep_match=params.include_stop_str_in_output
        )
        self._parser = AnswerParser(shape)
        self._length = 0
        self.tokens = 0
        self.finished = False

    def read(self, token: Token) -> Piece:
        """If the piece finishes and the token did not, the caller must cancel the choice."""
        self.tokens += 1
        piece, parser = Piece(token, self._length), self._parser
        text, was_thinking = self._read_text(piece), parser.thinking
        piece.parts = parser.feed(text, last=piece.finish_reason is not None)
        piece.is_reasoning = was_thinking or parser.thinking
        if parser.done or (parser.has_whole_call and piece.finish_reason == "stop"):
            piece.finish_reason = "tool_calls"
        self.finished = piece.finish_reason is not None
        return piece

    def _read_text(self, piece: Piece) -> str:
        token, reason = piece.token.token, piece.token.finish_reason
        is_shown = reason != "stop" or self._params.include_stop_str_in_output
        new = self._detokenizer.add(token) if is_shown else ""
        if reason:
            new += self._detokenizer.flush()
        self._length += len(new)
        text, stop = self._stops.scan(new, armed=self.tokens > self._params.min_tokens)
        if stop:
            piece.finish_reason, piece.stop_reason = "stop", stop
        elif reason:
            piece.finish_reason = reason
            piece.stop_reason = token if reason == "stop" and token not in self._end_ids else None
            text += self._stops.flush()
        return text
