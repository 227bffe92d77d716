"""Beam search, above the engine: each step of each beam is a request for one token, and its context is a cache hit.

It keeps and ends beams as transformers' `generate` does by default. It does no I/O, so the router and `LLM` share it,
and differ only in how they run a step's requests.
"""

import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from common_engine.frontend.output.choice import ChoiceDelta, ChoiceReader
from common_engine.frontend.output.parser import OutputStructure
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.events import FinishReason, Logprobs, Token
from common_engine.protocol.params import MAX_LOGPROBS, SamplingParams, check_integer, check_number
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError


@dataclass
class BeamSearchParams:
    """The fields have vLLM's names. A beam's score is its logprob divided by its length to the `length_penalty`."""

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
            raise RequestError("Beam search does not sample, so temperature must be 0 or 1.", "temperature")


def check_length_penalty(value: float) -> None:
    check_number("length_penalty", value, -10, 10)


class Beam(NamedTuple):
    steps: tuple[Logprobs, ...]
    cum_logprob: float
    finish_reason: FinishReason | None = None

    @property
    def token_ids(self) -> list[int]:
        return [step.token for step in self.steps]


class PromptBeams:
    """The beams of one prompt. Of `request.params`, it uses `n` as the width, the length, stop tokens and logprobs."""

    def __init__(self, request: Request, length_penalty: float, width_param: str) -> None:
        self.request = request
        self.running = [Beam(steps=(), cum_logprob=0)]
        self.finished: list[Beam] = []  # The best beam comes first.
        self._params = request.params
        self._length_penalty = length_penalty
        self._width = request.params.n
        self._stop_token_ids = frozenset(request.params.stop_token_ids or ())
        # All the beams that continue may come from one beam, whose likeliest tokens may be the stop tokens.
        num_candidates = self._width + len(self._stop_token_ids)
        if num_candidates > MAX_LOGPROBS:
            stop_tokens = f"the number of stop tokens ({len(self._stop_token_ids)})"
            raise RequestError(f"{width_param} plus {stop_tokens} must be at most {MAX_LOGPROBS}.", width_param)
        num_logprobs = max(num_candidates, self._params.logprobs or 0)
        self._step_params = SamplingParams(temperature=0, seed=0, max_tokens=1, logprobs=num_logprobs)
        self._first_token: Token | None = None

    def step_requests(self) -> Iterator[Request]:
        prompt_logprobs = None if self._first_token else self._params.prompt_logprobs
        params = replace(self._step_params, prompt_logprobs=prompt_logprobs)
        for beam in self.running:
            prompt = array("I", self.request.prompt) + array("I", beam.token_ids)
            yield replace(self.request, prompt=prompt, params=params)

    def advance(self, tokens: Sequence[Token]) -> None:
        if self._first_token is None:
            self._first_token = tokens[0]
        candidates = []
        for beam, token in zip(self.running, tokens, strict=True):
            assert token.logprobs
            top = token.logprobs.top
            for rank, (token_id, logprob) in enumerate(top, 1):
                step = Logprobs(token_id, logprob, rank, top[: self._params.logprobs or 0])
                candidates.append((beam.cum_logprob + logprob, beam, step))
        candidates.sort(key=lambda candidate: -candidate[0])
        self.running = []
        for position, (cum_logprob, beam, step) in enumerate(candidates):
            finish_reason = self._finish_reason(step.token, num_tokens=len(beam.steps) + 1)
            if finish_reason and position < self._width:
                self.finished.append(Beam((*beam.steps, step), cum_logprob, finish_reason))
            elif not finish_reason and len(self.running) < self._width:
                self.running.append(Beam((*beam.steps, step), cum_logprob))
        self.finished = sorted(self.finished, key=self._score, reverse=True)[: self._width]
        is_full = len(self.finished) == self._width
        if is_full and self.running and self._score(self.running[0]) <= self._score(self.finished[-1]):
            self.running = []

    def read(self, choice: int, tokenizer: Tokenizer, structure: OutputStructure) -> Iterator[ChoiceDelta]:
        """Detokenises a finished beam, as if the engine had sampled its tokens for that choice."""
        assert self._first_token
        beam = self.finished[choice]
        has_logprobs = self._params.logprobs is not None
        tokens = [
            Token(request_id=0, choice=choice, token=step.token, logprobs=step if has_logprobs else None)
            for step in beam.steps
        ]
        tokens[0].cached_tokens = self._first_token.cached_tokens
        tokens[0].prompt_logprobs = self._first_token.prompt_logprobs if choice == 0 else None
        tokens[-1].finish_reason = beam.finish_reason
        reader = ChoiceReader(tokenizer, self.request, structure)
        for token in tokens:
            yield reader.read(token)
            if reader.finished:
                return

    def _finish_reason(self, token_id: int, num_tokens: int) -> FinishReason | None:
        if token_id in self._stop_token_ids:
            return "stop"
        return "length" if num_tokens == self._params.max_tokens else None

    def _score(self, beam: Beam) -> float:
        return float(beam.cum_logprob / len(beam.steps) ** self._length_penalty)


class BeamSearch:
    """Searches several prompts in lockstep. Run `step_requests`, pass their tokens to `advance`, and repeat."""

    def __init__(self, requests: Sequence[Request], length_penalty: float, *, width_param: str) -> None:
        """`width_param` is the user's name for the beam width, which an error gives."""
        self.prompts = [PromptBeams(request, length_penalty, width_param) for request in requests]

    @property
    def is_finished(self) -> bool:
        return not any(beams.running for beams in self.prompts)

    def step_requests(self) -> Iterator[tuple[int, Request]]:
        """Yields a request for one token of each running beam, with the index of its prompt."""
        for index, beams in enumerate(self.prompts):
            for request in beams.step_requests():
                yield index, request

    def advance(self, tokens: Sequence[Token]) -> None:
        """Extends the beams, given the token of each of the `step_requests`, in their order."""
        remaining = iter(tokens)
        for beams in self.prompts:
            if beams.running:
                beams.advance(list(itertools.islice(remaining, len(beams.running))))
