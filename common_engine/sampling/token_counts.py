"""Keeps a device's token counts in step with the sequences that have penalties. It needs no torch.

The counts are only a cache of the sequences' tokens, so any slot can be dropped and filled again at any time.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from common_engine.scheduler.output import SequenceData

# `PenaltyRows` describes how a slot combines these.
_PROMPT_INCREMENT = 1
_OUTPUT_INCREMENT = 2


class TokenCountUpdate(NamedTuple):
    """What the device must do to its counts before a step samples."""

    cleared_slots: npt.NDArray[np.int64]
    # These are places in the flattened counts, which may repeat, and what to add at each.
    indices: npt.NDArray[np.int64]
    increments: npt.NDArray[np.int32]


@dataclass(slots=True)
class _Slot:
    index: int
    num_counted_tokens: int


class TokenCountSlots:
    """A sequence's tokens are sent to the device once. After that a step sends only the new ones."""

    def __init__(self, num_slots: int, vocab_size: int) -> None:
        """No step may have more sequences than there are slots."""
        self._num_slots = num_slots
        self._vocab_size = vocab_size
        # The key is a sequence's serial number, and the least recently used comes first.
        self._slots = OrderedDict[int, _Slot]()
        # For each slot, these are the `PenaltyRows.factors` of its sequence.
        self.penalty_factors = np.zeros((num_slots, 3))

    def clear(self) -> None:
        """Must be called if the device may have missed an update."""
        self._slots.clear()

    def update(self, sequences: Sequence[SequenceData]) -> tuple[npt.NDArray[np.int32], TokenCountUpdate]:
        """Returns each sequence's slot, and the update that makes those slots current. A sequence may repeat."""
        # No sequence of this step may be evicted for another.
        for sequence in sequences:
            if sequence.serial in self._slots:
                self._slots.move_to_end(sequence.serial)
        slot_indices = []
        cleared_slots = []
        prompt_indices = []
        output_indices = []
        for sequence in sequences:
            slot = self._slots.get(sequence.serial)
            if slot is None:
                slot = self._take_slot(sequence)
                cleared_slots.append(slot.index)
                prompt_token_ids = sequence.token_ids[sequence.decoder_start : sequence.num_prompt_tokens]
                prompt = np.unique(np.array(prompt_token_ids, np.int64))
                prompt_indices.append(slot.index * self._vocab_size + prompt)
            first_index = slot.index * self._vocab_size
            for token_id in sequence.token_ids[slot.num_counted_tokens :]:
                output_indices.append(first_index + token_id)
            slot.num_counted_tokens = len(sequence.token_ids)
            slot_indices.append(slot.index)
        indices = np.concatenate([np.array(output_indices, np.int64), *prompt_indices])
        increments = np.full(len(indices), _PROMPT_INCREMENT, np.int32)
        increments[: len(output_indices)] = _OUTPUT_INCREMENT
        update = TokenCountUpdate(np.array(cleared_slots, np.int64), indices, increments)
        return np.array(slot_indices, np.int32), update

    def _take_slot(self, sequence: SequenceData) -> _Slot:
        index = len(self._slots)
        if index == self._num_slots:
            _, evicted = self._slots.popitem(last=False)
            index = evicted.index
        params = sequence.params
        self.penalty_factors[index] = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        self._slots[sequence.serial] = _Slot(index, sequence.num_prompt_tokens)
        return self._slots[sequence.serial]
