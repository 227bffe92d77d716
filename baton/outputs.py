"""What `LLM` returns, in vLLM's shapes, and how it is built from the engine's tokens."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

from common_engine.frontend.beam_search import PromptBeams
from common_engine.frontend.output.choice import PLAIN_TEXT, ChoiceReader
from common_engine.frontend.output.parser import AssistantMessage, MessageDelta, OutputStructure, ToolCall
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.events import Logprobs, Token
from common_engine.protocol.request import Request

OutputT = TypeVar("OutputT")


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = 0
    finished: bool = False


@dataclass
class BeamSearchSequence:
    # The tokens and the text both begin with the prompt.
    tokens: list[int]
    text: str
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    finish_reason: str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # The best one comes first.


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ClassificationOutput:
    probs: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[OutputT]):
    request_id: str
    outputs: OutputT
    prompt_token_ids: list[int]
    finished: bool = True


class RequestOutputBuilder:
    """Builds one request's `RequestOutput` as its tokens arrive."""

    def __init__(
        self, request_id: int, request: Request, *, prompt: str | None, tokenizer: Tokenizer, structure: OutputStructure
    ) -> None:
        completions = [CompletionOutput(index) for index in request.choices]
        self.output = RequestOutput(str(request_id), prompt, list(request.client_prompt), completions)
        self._tokenizer = tokenizer
        self._readers = [ChoiceReader(tokenizer, request, structure) for _ in completions]
        self._parts: list[list[MessageDelta]] = [[] for _ in completions]

    def add_token(self, token: Token) -> bool:
        """Returns whether the token finishes its choice."""
        reader = self._readers[token.choice]
        if reader.finished:  # A step of speculative decoding ran on past a stop string.
            return False
        delta = reader.read(token)
        self._parts[token.choice] += delta.parts
        completion = self.output.outputs[token.choice]
        completion.token_ids.append(token.token)
        if token.logprobs:
            if completion.logprobs is None:
                completion.logprobs = []
            completion.logprobs.append(_by_token_id(token.logprobs, self._tokenizer))
            completion.cumulative_logprob = (completion.cumulative_logprob or 0) + token.logprobs.logprob
        if token.prompt_logprobs is not None:
            positions = [_by_token_id(logprobs, self._tokenizer) for logprobs in token.prompt_logprobs]
            self.output.prompt_logprobs = [None, *positions]  # Nothing predicts the first token.
        if token.choice == 0:
            self.output.num_cached_tokens += token.cached_tokens
        if not delta.finish_reason:
            return False
        message = AssistantMessage.of(self._parts[token.choice])
        completion.text = message.content
        completion.reasoning = message.reasoning or None
        completion.tool_calls = message.calls
        completion.finish_reason = delta.finish_reason
        completion.stop_reason = delta.stop_reason
        self.output.finished = all(each.finished for each in self._readers)
        return True


def beam_search_output(beams: PromptBeams, prompt: str | None, tokenizer: Tokenizer) -> BeamSearchOutput:
    """`prompt` is the prompt's text, if it was given as text."""
    prompt_token_ids = list(beams.request.prompt)
    prompt_text = prompt or tokenizer.decode(prompt_token_ids)
    sequences = []
    for choice, beam in enumerate(beams.finished):
        deltas = beams.read(choice, tokenizer, PLAIN_TEXT)
        sequence = BeamSearchSequence(
            tokens=prompt_token_ids + beam.token_ids,
            text=prompt_text + "".join(delta.content for delta in deltas),
            logprobs=[_by_token_id(step, tokenizer) for step in beam.steps],
            cum_logprob=beam.cum_logprob,
            finish_reason=beam.finish_reason,
        )
        sequences.append(sequence)
    return BeamSearchOutput(sequences)


def _by_token_id(logprobs: Logprobs, tokenizer: Tokenizer) -> dict[int, Logprob]:
    return {
        token_id: Logprob(logprob, rank, tokenizer.token_text(token_id))
        for token_id, logprob, rank in logprobs.ranked()
    }
