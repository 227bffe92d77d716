"""What `LLM` returns, in vLLM's shapes."""

from dataclasses import dataclass, field

from common_engine.frontend.output.message import ToolCall
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.events import Logprobs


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
    tokens: list[int]  # these two begin with the prompt
    text: str
    logprobs: list[dict[int, Logprob]]
    cum_logprob: float
    finish_reason: str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first


def by_token(entry: Logprobs, tokenizer: Tokenizer) -> dict[int, Logprob]:
    return {token: Logprob(logprob, rank, tokenizer.token_text(token)) for token, logprob, rank in entry.ranked()}
