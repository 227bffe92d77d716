"""What an engine reports after a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]
# The status of a failure that lies with the node's adapters, and not with the request.
TRY_ELSEWHERE = 503


@dataclass(frozen=True, slots=True)
class Logprobs:
    """One position's log-probabilities, from the model itself: before penalties, bias and temperature."""

    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]

    def ranked(self) -> list[tuple[int, float, int]]:
        """(token, logprob, rank) for this position's token, and then for the rest of the top ones."""
        others = [(token, value, rank) for rank, (token, value) in enumerate(self.top, 1) if token != self.token]
        return [(self.token, self.logprob, self.rank), *others]


# It is not frozen, as that would triple the time to make one.
@dataclass(slots=True)
class Token:
    """A choice's next token. The fields from `cached_tokens` on come with its first token only."""

    request_id: int
    choice: int
    token: int
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    prompt_logprobs: Sequence[Logprobs] | None = None
    queue_seconds: float = 0
    transfer_seconds: float = 0


@dataclass(frozen=True, slots=True)
class Failure:
    """The request has ended, with all its choices."""

    request_id: int
    message: str
    status: int = 500


@dataclass(frozen=True, slots=True)
class BlocksReady:
    """The leading blocks of a prompt are computed. They stay pinned until its request is aborted."""

    request_id: int
    blocks: list[int]
    keys: list[bytes]
    cached_tokens: int
    last: bool
    queue_seconds: float = 0


@dataclass(frozen=True, slots=True)
class Fetch:
    """Fill `blocks` with the sequence's KV from block number `first` on. `finish_fetch` must follow, come what may."""

    request_id: int
    choice: int
    first: int
    blocks: list[int]
    keys: list[bytes]  # these two run from the sequence's start to the end of `blocks`
    tokens: list[int]
    waited: float = 0  # for room on this node


@dataclass(frozen=True, slots=True)
class Recall:
    """End this choice's fetch now, as a more urgent sequence needs its blocks."""

    request_id: int
    choice: int


@dataclass(frozen=True, slots=True)
class LoadAdapter:
    """Put this adapter into a slot that no step uses. `finish_load` must follow, come what may."""

    request_id: int  # the first that waits for it
    slot: int
    adapter: str


Event = Token | Failure | BlocksReady | Fetch | Recall | LoadAdapter
