"""What an engine reports to its caller: output tokens, failures, and work that the caller must do for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

from common_engine.protocol.media import MediaItem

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
class Pooled:
    """The one result of a pooling request: an embedding that is not normalised yet, or the logits of the labels."""

    request_id: int
    values: npt.NDArray[np.float32]
    cached_tokens: int = 0
    queue_seconds: float = 0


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
    block_keys: list[bytes]  # of the whole prefix that is wanted, from the sequence's start
    token_ids: list[int]  # the prompt from which a prefill node would compute that prefix
    queue_seconds: float = 0  # how long the sequence waited for room on this node


@dataclass(frozen=True, slots=True)
class CancelFetch:
    """Asks the caller to stop this choice's fetch now, because a more urgent sequence needs its blocks."""

    request_id: int
    choice: int


@dataclass(frozen=True, slots=True)
class EncodeMedia:
    """Asks the caller for the embeddings of the media that no cached KV covers. `Engine.finish_encoding` follows."""

    request_id: int
    choice: int
    items: list[MediaItem]


@dataclass(frozen=True, slots=True)
class LoadAdapter:
    """Asks the caller to load an adapter into a slot that no step uses. `Engine.finish_lora_load` must follow."""

    request_id: int  # the first request that waits for it
    slot: int
    adapter: str


Event = Token | Pooled | Failure | BlocksReady | Fetch | CancelFetch | EncodeMedia | LoadAdapter
