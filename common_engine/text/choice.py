"""Reads one choice's tokens as text. Streamed and whole answers are made of the same pieces."""

from dataclasses import dataclass

from common_engine.protocol.events import FinishReason, Token
from common_engine.protocol.request import Request
from common_engine.text.detokenizer import Detokenizer
from common_engine.text.stops import StopScanner
from common_engine.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Piece:
    token: Token
    text: str  # what may be sent now, which can lag behind the token
    offset: int  # where the token's own text starts in the answer
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the caller's stop string or stop token


class ChoiceReader:
    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        assert request.params
        self._params = params = request.params
        self._end_ids = tokenizer.end_ids
        self._detokenizer = Detokenizer(tokenizer, request.prompt, skip_special_tokens=params.skip_special_tokens)
        self._stops = StopScanner(params.stop_strings, keep_match=params.include_stop_str_in_output)
        self._length = 0
        self.tokens = 0
        self.finished = False

    def read(self, token: Token) -> Piece:
        """If the piece finishes and the token did not, the caller must cancel the choice."""
        self.tokens += 1
        reason = token.finish_reason
        is_shown = reason != "stop" or self._params.include_stop_str_in_output
        new = self._detokenizer.add(token.token) if is_shown else ""
        if reason:
            new += self._detokenizer.flush()
        offset, self._length = self._length, self._length + len(new)
        text, stop = self._stops.scan(new, armed=self.tokens > self._params.min_tokens)
        self.finished = bool(stop or reason)
        if stop:
            return Piece(token, text, offset, "stop", stop)
        if reason:
            stop_token = token.token if reason == "stop" and token.token not in self._end_ids else None
            return Piece(token, text + self._stops.flush(), offset, reason, stop_token)
        return Piece(token, text, offset)
