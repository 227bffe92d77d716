"""What passes between the scheduler and an executor. All but a guide and a trail is plain data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import numpy.typing as npt

from common_engine.protocol.events import Event, Logprobs
from common_engine.protocol.params import SamplingParams
from common_engine.support.errors import RequestError

HiddenStates = npt.NDArray[np.float32]  # the last layer's hidden states, before any norm
T = TypeVar("T")


class Guide(Protocol):
    def allowed(self, tokens: list[int], prompt_length: int, drafts: Sequence[int] = ()) -> bytes:
        """A bit for each token that may come next, the lowest first. Raises RequestError if it cannot tell."""

    def forced(self, tokens: list[int], prompt_length: int) -> list[int]:
        """What must come next, if the grammar leaves no choice."""

    def count_allowed(self, tokens: list[int], prompt_length: int, drafts: list[int]) -> int: ...


@dataclass(slots=True)
class SamplingInput:
    """All that decides a sequence's next token, apart from its logits."""

    params: SamplingParams
    choice: int
    tokens: list[int]
    prompt_length: int
    guide: Guide | None = None
    drafts: Sequence[int] = ()  # taken to follow `tokens`
    is_scored: bool = True  # it yields the logprobs that `params` asks for

    @property
    def position(self) -> int:
        return len(self.tokens) + len(self.drafts)

    @property
    def tokens_left(self) -> int:
        """With this one."""
        return self.prompt_length + (self.params.max_tokens or 1) - self.position


@dataclass(slots=True)
class DraftState:
    """A sequence as drafters see it. What they note lasts only as long as its blocks, and never leaves the node."""

    tokens: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of its computed blocks, at least
    may_draw: bool = False
    tpot: float = math.inf  # the limit on its time per token
    _states: dict[type, Any] = field(default_factory=dict)

    def state_of(self, kind: type[T]) -> T:
        if kind not in self._states:
            self._states[kind] = kind()
        return cast(T, self._states[kind])


@dataclass(slots=True)
class PromptLogprobsRange:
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
    blocks: list[int]  # those behind every window may be another's by now, so no kernel may read them
    draw: SamplingInput | None = None
    scoring: PromptLogprobsRange | None = None
    follows: bool = False  # its one token is still being drawn by the step before, so `tokens` holds a stand-in
    trail: DraftState = field(default_factory=DraftState)
    drafts: int = 0  # so many of its last tokens are guesses, and there is a further draw after each
    features: int = 0  # the hidden states of so many of its last tokens are wanted
    hidden: HiddenStates | None = None  # for a model that takes one beside each token
    slot: int = 0  # of its adapter, or 0 for none

    def without_drafts(self) -> "Chunk":
        return replace(self, tokens=self.tokens[: -self.drafts], drafts=0, features=max(self.features - self.drafts, 0))

    @property
    def draw_count(self) -> int:
        return 1 + self.drafts if self.draw else 0

    @property
    def draws(self) -> list[SamplingInput]:
        if self.draw is None or not self.drafts:
            return [self.draw] if self.draw else []
        guesses = self.tokens[-self.drafts :]
        return [replace(self.draw, drafts=guesses[:count]) for count in range(self.drafts + 1)]


@dataclass(slots=True)
class ChunkOutput:
    token: int | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None
    error: RequestError | None = None
    drafts: int = 0  # that were tried
    after_drafts: Sequence["ChunkOutput"] = ()  # the draw after each that was accepted
    features: HiddenStates | None = None


@dataclass(slots=True)
class SchedulerOutput:
    chunks: list[Chunk] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
