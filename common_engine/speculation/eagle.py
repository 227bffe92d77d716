"""Drafts with a head that goes from a position's hidden state and the next token to the next hidden state.

EAGLE, EAGLE-3 and multi-token prediction are all such heads. The head sees only positions that were computed on this
node, and numbers them from the first of those.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from common_engine.scheduler.interface import Executor
from common_engine.scheduler.output import Chunk, ChunkOutput, HiddenStates, SequenceId
from common_engine.speculation.autoregressive import AutoregressiveDrafter
from common_engine.speculation.proposer import DraftRequest

# At most this many hidden states wait for the head: a prompt's last ones, or those of a decode that gets no drafts.
_MAX_PENDING_HIDDEN_STATES = 256


@dataclass(slots=True)
class _DraftState:
    first_position: int = 0  # the target model's position that the head numbers 0
    num_computed: int = 0
    pending: list[HiddenStates] = field(default_factory=list)  # a row for each position after the computed ones

    @property
    def end_position(self) -> int:
        return self.first_position + self.num_computed + len(self.pending)


class EagleDrafter(AutoregressiveDrafter):
    def __init__(
        self,
        executor: Executor,
        block_size: int,
        max_model_len: int,
        max_num_batched_tokens: int,
        combine_hidden_states: Callable[[HiddenStates], HiddenStates],
    ) -> None:
        """The target model's hidden states go through `combine_hidden_states` first. The head's own outputs do not."""
        super().__init__(executor, block_size, max_model_len, max_num_batched_tokens)
        self._combine_hidden_states = combine_hidden_states
        self._states = defaultdict[SequenceId, _DraftState](_DraftState)

    def forget(self, sequence_id: SequenceId) -> None:
        self._states.pop(sequence_id, None)

    def num_hidden_states_needed(self, chunk: Chunk) -> int:
        first_wanted_position = len(chunk.sequence.token_ids) - _MAX_PENDING_HIDDEN_STATES
        return min(len(chunk.token_ids), max(chunk.end - first_wanted_position, 0))

    def observe(self, chunk: Chunk, output: ChunkOutput) -> None:
        assert output.hidden_states is not None
        sequence_id = chunk.sequence.id
        start = chunk.end - chunk.num_hidden_states
        if start != self._states[sequence_id].end_position:
            self._states[sequence_id] = _DraftState(first_position=start)
        state = self._states[sequence_id]
        num_rejected = chunk.num_draft_tokens - output.num_accepted_drafts
        state.pending += list(output.hidden_states[: chunk.num_hidden_states - num_rejected].copy())
        num_excess = len(state.pending) - _MAX_PENDING_HIDDEN_STATES
        if num_excess > 0:
            state.first_position += state.num_computed + num_excess
            state.num_computed = 0
            del state.pending[:num_excess]

    def _num_pending_tokens(self, decode: Chunk) -> int:
        state = self._states[decode.sequence.id]
        return len(state.pending) if state.end_position == decode.start else 0

    def _first_round(self, requests: list[DraftRequest]) -> list[Chunk]:
        chunks = super()._first_round(requests)
        target_rows = [chunk.input_hidden_states for chunk in chunks if chunk.input_hidden_states is not None]
        combined = self._combine_hidden_states(np.concatenate(target_rows))
        ends = np.cumsum([len(rows) for rows in target_rows])
        for chunk, rows in zip(chunks, np.split(combined, ends[:-1]), strict=True):
            chunk.input_hidden_states = rows
        return chunks

    def _take_pending_tokens(self, decode: Chunk, num_tokens: int) -> Chunk:
        state = self._states[decode.sequence.id]
        start = state.num_computed
        hidden_states = np.stack(state.pending[:num_tokens])
        state.num_computed += num_tokens
        del state.pending[:num_tokens]
        # Earlier blocks may be shared with a sequence whose head starts at another position.
        block_table = decode.block_tables[0][state.first_position // self._block_size :]
        first_token = state.first_position + start + 1
        return Chunk(
            decode.sequence,
            decode.sequence.token_ids[first_token : first_token + num_tokens],
            start,
            (block_table,),
            input_hidden_states=hidden_states,
        )
