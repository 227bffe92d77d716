"""One choice of one request, and how far its KV has come."""

from enum import Enum, auto

from common_engine.kv_cache.block_pool import SchedulingOrder
from common_engine.protocol.block_keys import extend_keys
from common_engine.protocol.events import BlocksReady, Fetch, FinishReason, Logprobs, Token
from common_engine.protocol.request import Request
from common_engine.scheduler.output import Chunk, DraftState, Guide, PromptLogprobsRange, SamplingInput


class State(Enum):
    WAITING = auto()
    FETCHING = auto()  # its blocks are being filled from another node
    RECALLED = auto()  # the same, but it goes back to waiting once that stops
    RUNNING = auto()
    HELD = auto()  # computed, and pinned for another node to read
    ENDED = auto()


class Sequence:
    """There are no phases: `computed` catches up with `tokens`, and then a token is drawn."""

    def __init__(
        self, request_id: int, choice: int, request: Request, *, rank: SchedulingOrder, root_key: bytes, block_size: int
    ) -> None:
        self.request_id = request_id
        self.choice = choice
        self.id = request_id, choice
        self.params = request.params
        self.tokens = [*request.prompt, *(request.output_tokens or {}).get(choice, ())]
        self.prompt_length = len(request.prompt)
        self.requested_rank = rank
        self.rank = rank  # it differs from the requested one only while several tenants share the node
        self.hints = request.hints
        self.adapter = request.adapter
        self.slot = 0  # of its adapter, while it runs
        self.added_at = 0.0
        self.answering_since: tuple[float, int] | None = None  # the time of its first token here, and its length then
        self.queue_seconds: float | None = None  # until its first chunk
        self.state = State.WAITING
        self.async_scheduling = False  # a token may be scheduled while it is being drawn
        self._awaited = 0  # the number of such tokens
        self.may_fetch = False
        self.guide: Guide | None = None
        self.cached_tokens = 0
        self.prompt_logprobs: list[Logprobs] = []
        self._resumed = request.resumed
        self._has_computed = self._was_prefilled = False
        is_first = choice == 0 and len(self.tokens) == self.prompt_length
        self._wants_scores = is_first and self.params is not None and self.params.prompt_logprobs is not None
        self._stop_tokens = frozenset((self.params and self.params.stop_token_ids) or ())
        self._root_key = root_key
        self._block_size = block_size
        self._keys: list[bytes] = []
        self.release()

    def release(self) -> None:
        """Forgets its blocks."""
        self.blocks: list[int] = []
        self.dropped = 0  # so many of those lie behind the window, and are no longer its own
        self.computed = 0  # tokens whose KV is in `blocks`
        self.scheduled = 0  # the same, with the steps in flight
        self._trail = DraftState(self.tokens, self._keys, self.params is not None, self.hints.tpot)

    @property
    def keys(self) -> list[bytes]:
        """The keys of all its full blocks."""
        extend_keys(self._keys, self._root_key, self.tokens, self._block_size)
        return self._keys

    @property
    def held_blocks(self) -> list[int]:
        return self.blocks[self.dropped :]

    @property
    def unscheduled(self) -> int:
        return len(self.tokens) + self._awaited - self.scheduled

    @property
    def missing_blocks(self) -> int:
        return -(-(len(self.tokens) + self._awaited) // self._block_size) - len(self.blocks)

    def blocks_short_of(self, drafts: int) -> int:
        assert self.params and self.params.max_tokens  # noqa: PT018
        length = min(len(self.tokens) + drafts, self.prompt_length + self.params.max_tokens - 1)
        return -(-length // self._block_size) - len(self.blocks)

    @property
    def reusable_blocks(self) -> int:
        """How many leading blocks may come from a cache. A position whose logits are needed must be computed."""
        if self.params is None:
            return len(self.tokens) // self._block_size
        return (len(self.prompt_logprobs) if self._lacks_scores else len(self.tokens) - 1) // self._block_size

    @property
    def in_use(self) -> bool:
        """Whether a step or a transfer may still write to its blocks."""
        return self.scheduled > self.computed or self.state in (State.FETCHING, State.RECALLED)

    @property
    def is_decoding(self) -> bool:
        return self.params is not None and self.computed == len(self.tokens) - 1

    @property
    def is_prefilled_elsewhere(self) -> bool:
        return self.state is State.FETCHING or (self.state is State.WAITING and self.hints.remote_prefill)

    @property
    def preemptible(self) -> bool:
        # Another node may be reading the blocks of a sequence with no parameters.
        return self.params is not None and self.scheduled == self.computed

    @property
    def _lacks_scores(self) -> bool:
        return self._wants_scores and len(self.prompt_logprobs) < self.prompt_length - 1

    def drop_blocks_behind(self, window: int) -> list[int]:
        """Those that no token still to be computed will see. A prompt for another node keeps them all."""
        first = self.dropped
        if self.params is not None:
            self.dropped = max(self.computed + 1 - window, 0) // self._block_size
        return self.blocks[first : self.dropped]

    def take_chunk(self, limit: int) -> Chunk:
        start = self.scheduled
        self._has_computed = True
        self.scheduled = end = min(len(self.tokens) + self._awaited, start + limit)
        follows = start == len(self.tokens)
        chunk = Chunk(
            self.id,
            self.tokens[start:end] or [0],
            start,
            self.blocks,
            follows=follows,
            trail=self._trail,
            slot=self.slot,
        )
        if self.params is None:
            return chunk
        if end >= len(self.tokens):
            chunk.draw = SamplingInput(self.params, self.choice, self.tokens, self.prompt_length, self.guide)
            self._awaited += self.async_scheduling and end + 1 - self.prompt_length != self.params.max_tokens
        if self._lacks_scores:
            first = max(start, len(self.prompt_logprobs))
            if targets := self.tokens[first + 1 : min(end + 1, self.prompt_length)]:
                chunk.scoring = PromptLogprobsRange(first - start, targets, self.params.prompt_logprobs or 0)
        return chunk

    def append(self, token: int, logprobs: Logprobs | None) -> Token:
        assert self.params is not None
        self.tokens.append(token)
        self._awaited -= self._awaited > 0
        generated = len(self.tokens) - self.prompt_length
        reason: FinishReason | None = None
        if token in self._stop_tokens:
            reason = "stop"
        elif generated == self.params.max_tokens:
            reason = "length"
        if generated > 1:
            return Token(self.request_id, self.choice, token, logprobs, reason)
        scores = self.prompt_logprobs if self._wants_scores else None
        return Token(
            self.request_id, self.choice, token, logprobs, reason, self.cached_tokens, scores, self.queue_seconds or 0
        )

    def count_cached(self, tokens: int, *, at_prefill: bool = False) -> None:
        """After a preemption it finds the work that was done for it in the cache, which is no hit."""
        if not self._has_computed and (at_prefill or not self._was_prefilled):
            self.cached_tokens = max(self.cached_tokens, tokens)
        self._was_prefilled |= at_prefill

    def yields_to(self, other: "Sequence") -> bool:
        """Whether it may be preempted to let the other start. Priority counts only within a tenant."""
        if self.hints.tenant == other.hints.tenant:
            own_level = self.requested_rank.priority
            other_level = other.requested_rank.priority
        else:
            own_level = self.rank.is_over_share
            other_level = other.rank.is_over_share
        # A resumed stream has a client in mid-answer, so it displaces those that have not begun.
        has_begun = self._resumed or len(self.tokens) > self.prompt_length
        return own_level > other_level or (own_level == other_level and other._resumed and not has_begun)

    def fetch(self, first: int, now: float) -> Fetch | None:
        end = self.reusable_blocks
        if not self.may_fetch or first == end:
            return None
        tokens = self.tokens[: end * self._block_size]
        return Fetch(*self.id, first, self.blocks[first:end], self.keys[:end], tokens, now - self.added_at)

    def offer(self) -> BlocksReady:
        count = self.computed // self._block_size
        last = self.computed == len(self.tokens)
        return BlocksReady(
            self.request_id, self.blocks[:count], self.keys[:count], self.cached_tokens, last, self.queue_seconds or 0
        )
