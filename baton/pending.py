"""Builds an `LLM` result from its tokens."""

from typing import NamedTuple

from baton.outputs import BeamSearchOutput, BeamSearchSequence, CompletionOutput, RequestOutput, by_token
from common_engine.frontend.beam_search import BeamSearch
from common_engine.frontend.output.choice import PLAIN_TEXT, ChoiceReader
from common_engine.frontend.output.message import AssistantMessage, MessageDelta, OutputStructure
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.events import Token
from common_engine.protocol.request import Request


class ReadPrompt(NamedTuple):
    text: str | None
    tokens: list[int]
    cache_salt: str | None = None
    shape: OutputStructure = PLAIN_TEXT


class Pending:
    """A request, and its result so far."""

    def __init__(self, request_id: int, prompt: ReadPrompt, request: Request, tokenizer: Tokenizer) -> None:
        assert request.params
        self.id = request_id
        self.request = request
        self._tokenizer = tokenizer
        self._readers = [ChoiceReader(tokenizer, request, prompt.shape) for _ in range(request.params.n)]
        self._parts: list[list[MessageDelta]] = [[] for _ in self._readers]
        outputs = [CompletionOutput(index) for index in range(request.params.n)]
        self.result = RequestOutput(str(request_id), prompt.text, list(request.prompt), outputs)

    def add(self, token: Token) -> bool:
        """Returns whether the token ends its choice."""
        if self._readers[token.choice].finished:  # a step of drafts ran on past a stop string
            return False
        piece = self._readers[token.choice].read(token)
        output = self.result.outputs[token.choice]
        self._parts[token.choice] += piece.parts
        output.token_ids.append(token.token)
        if piece.finish_reason:
            answer = AssistantMessage.of(self._parts[token.choice])
            output.text = answer.content
            output.reasoning = answer.reasoning or None
            output.tool_calls = answer.calls
            output.finish_reason = piece.finish_reason
            output.stop_reason = piece.stop_reason
        if token.logprobs:
            output.logprobs = output.logprobs or []
            output.logprobs.append(by_token(token.logprobs, self._tokenizer))
            output.cumulative_logprob = (output.cumulative_logprob or 0) + token.logprobs.logprob
        if token.prompt_logprobs is not None:
            self.result.prompt_logprobs = [None, *(by_token(entry, self._tokenizer) for entry in token.prompt_logprobs)]
        if token.choice == 0:
            self.result.num_cached_tokens += token.cached_tokens
        self.result.finished = all(reader.finished for reader in self._readers)
        return piece.finish_reason is not None

    def beams(self, search: BeamSearch) -> BeamSearchOutput:
        prompt = list(self.request.prompt)
        sequences = []
        opening = self.result.prompt or self._tokenizer.decode(prompt)
        for beam, output in zip(search.finished, self.result.outputs, strict=False):
            for token in search.as_tokens(output.index):
                self.add(token)
            tokens = prompt + beam.tokens
            text = opening + output.text
            sequences.append(BeamSearchSequence(tokens, text, output.logprobs or [], beam.logprob, beam.finish_reason))
        return BeamSearchOutput(sequences)
