"""What passes between the scheduler and an executor. All but a guide is plain data."""

from dataclasses import dataclass, field
from typing import Protocol

from common_engine.errors import RequestError
from common_engine.protocol.events import Event, Logprobs
from common_engine.protocol.params import SamplingParams


class Guide(Protocol):
    def allowed(self, tokens: list[int], prompt_length: int) -> bytes:
        """A bit for each token that may come next, the lowest first. Raises RequestError if it cannot tell."""


@dataclass(slots=True)
class Draw:
    """All that decides a sequence's next token, apart from its logits."""

    params: SamplingParams
    choice: int
    tokens: list[int]
    prompt_length: int
    guide: Guide | None = None


@dataclass(slots=True)
class Scoring:
    """The prompt tokens whose logprobs a chunk yields. Its token at `offset` predicts the first of them."""

    offset: int
    targets: list[int]
    top: int


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence, to be computed in this step."""

    sequence: tuple[int, int]  # request id and choice
    tokens: list[int]
    start: int
    blocks: list[int]
    draw: Draw | None = None
    scoring: Scoring | None = None
    follows: bool = False  # its one token is still being drawn by the step before, so `tokens` holds a stand-in


@dataclass(slots=True)
class ChunkResult:
    token: int | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None
    error: RequestError | None = None


@dataclass(slots=True)
class Plan:
    chunks: list[Chunk] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
