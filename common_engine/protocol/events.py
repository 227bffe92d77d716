"""What an engine reports to its caller: output tokens, failures, and work that the caller must do for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]
# This is the status of a failure that lies with the node and not with the request, so that another node may succeed.
TRY_ELSEWHERE = 503


@dataclass(frozen=True, slots=True)
class Logprobs:
    """One position's log-probabilities, from the model itself: before penalties, bias and temperature."""

    token: int
    logprob: float
    rank: int
    top: list[tuple[int, float]]

    def ranked(self) -> list[tuple[int, float, int]]:
        """Returns (token, logprob, rank) for this position's token, and then for the rest of the top ones."""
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
    """The request has failed, with all its choices. The status is as in HTTP."""

    request_id: int
    message: str
    status: int = 500


@dataclass(frozen=True, slots=True)
class BlocksReady:
    """Blocks that another node may read, in transfer order. They stay pinned until the request is aborted.

    Each such event for a request repeats and extends the blocks of the one before.
    """

    request_id: int
    block_ids: list[int]
    keys: list[bytes]  # one for each block, in its KV cache group
    num_cached_tokens: int
    is_last: bool
    queue_seconds: float = 0


@dataclass(frozen=True, slots=True)
class Fetch:
    """Asks the caller to bring a sequence's KV from elsewhere. `Engine.finish_fetch` must follow in every case."""

    request_id: int
    choice: int
    num_local_blocks: int  # the length of the prefix that is here already
    # The prefix groups have this many blocks already, which may be more. Those must not be written to.
    num_shared_blocks: int
    block_tables: tuple[list[int], ...]
    # These two cover the whole prefix that is wanted, from the sequence's start.
    block_keys: list[bytes]
    token_ids: list[int]
    queue_seconds: float = 0  # how long the sequence waited for room on this node


@dataclass(frozen=True, slots=True)
class CancelFetch:
    """Asks the caller to stop this choice's fetch now, because a more urgent sequence needs its blocks."""

    request_id: int
    choice: int


@dataclass(frozen=True, slots=True)
class LoadAdapter:
    """Asks the caller to load an adapter into a slot that no step uses. `Engine.finish_lora_load` must follow."""

    request_id: int  # the first request that waits for it
    slot: int
    adapter: str


Event = Token | Failure | BlocksReady | Fetch | CancelFetch | LoadAdapter
