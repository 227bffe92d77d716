"""Drafts with a smaller model of the same vocabulary."""

from collections import defaultdict
from dataclasses import dataclass, field

from common_engine.scheduler.interface import Executor
from common_engine.scheduler.output import Chunk, SequenceId
from common_engine.speculation.autoregressive import AutoregressiveDrafter


@dataclass(slots=True)
class _DraftState:
    num_computed_tokens: int = 0
    computed_drafts: list[int] = field(default_factory=list)  # the drafts whose KV follows those tokens'
    num_keyed_blocks: int = 0


class DraftModel(AutoregressiveDrafter):
    def __init__(self, executor: Executor, block_size: int, max_model_len: int, max_num_batched_tokens: int) -> None:
        super().__init__(executor, block_size, max_model_len, max_num_batched_tokens)
        self._states = defaultdict[SequenceId, _DraftState](_DraftState)
        # These are the keys of the drafter's own full blocks, by block id, so that it reuses a prefix too.
        self._block_keys: dict[int, bytes] = {}

    def forget(self, sequence_id: SequenceId) -> None:
        self._states.pop(sequence_id, None)

    def _num_pending_tokens(self, decode: Chunk) -> int:
        state = self._states[decode.sequence.id]
        token_ids = decode.sequence.token_ids
        # The KV of accepted drafts is still good. The last token is always computed, since its logits are needed.
        for draft in state.computed_drafts:
            if state.num_computed_tokens == len(token_ids) - 1 or token_ids[state.num_computed_tokens] != draft:
                break
            state.num_computed_tokens += 1
        state.computed_drafts = []
        self._match_full_blocks(decode, state)
        return len(token_ids) - state.num_computed_tokens

    def _match_full_blocks(self, decode: Chunk, state: _DraftState) -> None:
        """Records the keys of the blocks that it has filled, and skips those that it filled for another sequence."""
        keys = decode.sequence.block_keys
        num_full_blocks = min((len(decode.sequence.token_ids) - 1) // self._block_size, len(keys))
        for index in range(state.num_keyed_blocks, num_full_blocks):
            block_id = decode.block_tables[0][index]
            block_end = (index + 1) * self._block_size
            if state.num_computed_tokens < block_end and self._block_keys.get(block_id) != keys[index]:
                break
            self._block_keys[block_id] = keys[index]
            state.num_keyed_blocks = index + 1
            state.num_computed_tokens = max(state.num_computed_tokens, block_end)

    def _take_pending_tokens(self, decode: Chunk, num_tokens: int) -> Chunk:
        state = self._states[decode.sequence.id]
        start = state.num_computed_tokens
        state.num_computed_tokens += num_tokens
        token_ids = decode.sequence.token_ids[start : start + num_tokens]
        chunk = Chunk(decode.sequence, token_ids, start, decode.block_tables[:1])
        self._drop_overwritten_keys(chunk)
        return chunk

    def _next_chunk(self, chunk: Chunk) -> Chunk:
        next_chunk = super()._next_chunk(chunk)
        self._drop_overwritten_keys(next_chunk)
        return next_chunk

    def _mark_draft_computed(self, chunk: Chunk) -> None:
        self._states[chunk.sequence.id].computed_drafts += chunk.token_ids

    def _drop_overwritten_keys(self, chunk: Chunk) -> None:
        first = chunk.start // self._block_size
        last = (chunk.end - 1) // self._block_size
        for block_id in chunk.block_tables[0][first : last + 1]:
            self._block_keys.pop(block_id, None)
