"""Beam search, above the engine: each step of each beam is a request for one token, and its context a cache hit.

It keeps and ends beams as transformers' `generate` does by default.
"""

from array import array
from dataclasses import dataclass, replace
from typing import NamedTuple

from common_engine.protocol.events import FinishReason, Logprobs, Token
from common_engine.protocol.params import MAX_LOGPROBS, SamplingParams, check_integer, check_number
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError


@dataclass
class BeamSearchParams:
    """The fields have vLLM's names. A finished beam scores its logprob over its length to the `length_penalty`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        check_integer("beam_width", self.beam_width, 1, MAX_LOGPROBS)
        check_integer("max_tokens", self.max_tokens, 1, 2**31 - 1)
        check_length_penalty(self.length_penalty)
        if self.temperature not in (0, 1):
            raise RequestError("Beam search draws nothing, so temperature must be 0 or 1.", "temperature")


def check_length_penalty(value: float) -> None:
    check_number("length_penalty", value, -10, 10)


class Beam(NamedTuple):
    steps: tuple[Logprobs, ...]
    logprob: float
    finish_reason: FinishReason | None = None

    @property
    def tokens(self) -> list[int]:
        return [step.token for step in self.steps]


class BeamSearch:
    """Of `request.params`, it heeds `n` as the width, the length, the stop tokens and the logprobs."""

    def __init__(self, request: Request, length_penalty: float, width_name: str = "n") -> None:
        assert request.params
        self.request = request
        self._params = request.params
        self._length_penalty = length_penalty
        self._width = request.params.n
        self._stops = frozenset(request.params.stop_token_ids or ())
        # One beam may supply all that go on, after each of its stop tokens.
        if (top := self._width + len(self._stops)) > MAX_LOGPROBS:
            raise RequestError(
                f"{width_name} plus the number of stop tokens ({len(self._stops)}) must be at most {MAX_LOGPROBS}.",
                width_name,
            )
        self._one_token = SamplingParams(
            temperature=0, seed=0, max_tokens=1, logprobs=max(top, self._params.logprobs or 0)
        )
        self._running = [Beam((), 0)]
        self._first: Token | None = None
        self.finished: list[Beam] = []  # the best first

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def requests(self) -> list[Request]:
        """One for each running beam, and none once the search has ended."""
        params = replace(self._one_token, prompt_logprobs=None if self._first else self._params.prompt_logprobs)
        prompt = array("I", self.request.prompt)
        return [replace(self.request, prompt=prompt + array("I", beam.tokens), params=params) for beam in self._running]

    def advance(self, tokens: list[Token]) -> None:
        """With the answers to `requests`, in their order."""
        self._first = self._first or tokens[0]
        length = len(self._running[0].steps) + 1
        candidates = [
            (beam.logprob + logprob, beam, Logprobs(token, logprob, rank, top[: self._params.logprobs or 0]))
            for beam, top in zip(self._running, (each.logprobs.top for each in tokens if each.logprobs), strict=True)
            for rank, (token, logprob) in enumerate(top, 1)
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        self._running = []
        for place, (logprob, beam, step) in enumerate(candidates):
            at_length: FinishReason | None = "length" if length == self._params.max_tokens else None
            reason: FinishReason | None = "stop" if step.token in self._stops else at_length
            if place < self._width if reason else len(self._running) < self._width:
                (self.finished if reason else self._running).append(Beam((*beam.steps, step), logprob, reason))
        self.finished = sorted(self.finished, key=self._score, reverse=True)[: self._width]
        is_full = len(self.finished) == self._width
        if is_full and self._running and self._score(self._running[0]) <= self._score(self.finished[-1]):
            self._running = []

    def as_tokens(self, choice: int) -> list[Token]:
        """A finished beam, as the engine would have sent it had it drawn those tokens."""
        beam = self.finished[choice]
        shows_logprobs = self._params.logprobs is not None
        tokens = [Token(0, choice, step.token, step if shows_logprobs else None) for step in beam.steps]
        assert self._first
        tokens[0].cached_tokens = self._first.cached_tokens
        tokens[0].prompt_logprobs = self._first.prompt_logprobs if choice == 0 else None
        tokens[-1].finish_reason = beam.finish_reason
        return tokens

    def _score(self, beam: Beam) -> float:
        return float(beam.logprob / len(beam.steps) ** self._length_penalty)
