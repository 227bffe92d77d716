"""What passes between the scheduler and an executor. All of it is plain data."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from common_engine.protocol.events import Event, Logprobs
from common_engine.protocol.params import SamplingParams
from common_engine.scheduler.prompt_layout import PromptLayout
from common_engine.support.errors import RequestError

# These are the last layer's outputs, before the final norm: [tokens, hidden_size].
HiddenStates = npt.NDArray[np.float32]


class SequenceId(NamedTuple):
    request_id: int
    choice: int


@dataclass(slots=True)
class SequenceData:
    """All that decides a sequence's next token, apart from its logits and its grammar.

    The two lists are the scheduler's own and grow as steps commit, so an executor only reads them.
    """

    id: SequenceId
    params: SamplingParams
    token_ids: list[int]  # the prompt, and then the output so far
    num_prompt_tokens: int
    block_keys: list[bytes] = field(default_factory=list)  # of its full blocks, though they may lag behind `token_ids`
    tpot_slo: float = math.inf
    decoder_start: int = 0  # The tokens before this are an encoder's, which no penalty counts.
    serial: int = field(default_factory=itertools.count().__next__)  # Unlike the id, it is never used again.

    @property
    def num_tokens_left(self) -> int:
        """How many more tokens `max_tokens` allows."""
        return self.num_prompt_tokens + (self.params.max_tokens or 1) - len(self.token_ids)


def dummy_sequence() -> SequenceData:
    """Returns a greedy sequence for steps that are run only to be timed."""
    return SequenceData(SequenceId(0, 0), SamplingParams(temperature=0), token_ids=[0], num_prompt_tokens=1)


class PromptLogprobsRange(NamedTuple):
    """The prompt tokens whose logprobs a chunk yields. The chunk's token at `offset` predicts the first of them."""

    offset: int
    target_token_ids: list[int]
    num_top_logprobs: int


class StateSlots(NamedTuple):
    """The blocks that hold a sequence's recurrent state between two checkpoints. It uses them in rotation.

    A step reads one slot and writes the next, or one more for each draft. So it can be run again after a failure, and
    the state before a rejected draft still exists. At a block boundary, the checkpoint takes the place of the slot.
    """

    block_ids: tuple[list[int], ...]  # for each recurrent group. Those groups have the last block tables.
    current: int  # the slot with the state before the chunk, to be taken modulo their number
    block_size: int


def dummy_state_slots(block_tables: tuple[list[int], ...], num_groups: int, block_size: int) -> StateSlots | None:
    """Returns slots for a step whose results are thrown away, in a model with this many recurrent groups."""
    return StateSlots(tuple(table[:1] for table in block_tables[-num_groups:]), 0, block_size) if num_groups else None


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence that a step computes: part of a prompt, or one token in decode."""

    sequence: SequenceData
    token_ids: list[int]
    start: int  # the position of the first token
    # There is one table for each KV cache group. Blocks behind a window may be another sequence's by now.
    block_tables: tuple[list[int], ...]
    lora_index: int = 0  # 0 stands for no adapter
    # Under async scheduling, the one token is still being sampled by the previous step, and `token_ids` is a stand-in.
    has_placeholder: bool = False
    samples: bool = False  # whether a token is sampled after the last one
    prompt_logprobs: PromptLogprobsRange | None = None
    state_slots: StateSlots | None = None  # Only a model with recurrent layers has them.
    layout: PromptLayout | None = None  # This is None for plain text.
    pooled_tokens: range | None = None  # the indices of the chunk's tokens that a pooling model pools

    # Only speculative decoding sets the rest.
    num_draft_tokens: int = 0  # the last tokens are drafts, and a token is sampled after each of them too
    num_hidden_states: int = 0  # the output includes the hidden states of this many of the last tokens
    input_hidden_states: HiddenStates | None = None  # for a drafter that takes one beside each token
    earlier_drafts: tuple[int, ...] = ()  # a drafter samples as if these followed the sequence's tokens
    skips_logprobs: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def num_sampled_tokens(self) -> int:
        return 1 + self.num_draft_tokens if self.samples else 0

    @property
    def draft_token_ids(self) -> list[int]:
        return self.token_ids[len(self.token_ids) - self.num_draft_tokens :]

    def without_drafts(self) -> "Chunk":
        return replace(
            self,
            token_ids=self.token_ids[: -self.num_draft_tokens],
            num_draft_tokens=0,
            num_hidden_states=max(self.num_hidden_states - self.num_draft_tokens, 0),
        )


@dataclass(slots=True)
class SchedulerOutput:
    chunks: list[Chunk] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    # These sequences have lost their blocks since the last output, and no step in flight includes them.
    preempted_ids: list[SequenceId] = field(default_factory=list)
    finished_ids: list[SequenceId] = field(default_factory=list)


@dataclass(slots=True)
class SampledToken:
    token_id: int
    logprobs: Logprobs | None = None


@dataclass(slots=True)
class ChunkOutput:
    # A chunk that samples yields one token, and one more for each draft that was accepted.
    sampled: list[SampledToken] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] | None = None
    hidden_states: HiddenStates | None = None
    pooled: npt.NDArray[np.float32] | None = None
    error: RequestError | None = None

    @property
    def num_accepted_drafts(self) -> int:
        return max(len(self.sampled) - 1, 0)


@dataclass(slots=True)
class ModelRunnerOutput:
    """A finished step. The times are those of `time.monotonic`."""

    chunks: list[Chunk]
    outputs: list[ChunkOutput]  # one for each chunk
    submitted_at: float = 0
    awaited_at: float = 0
    finished_at: float = 0
    next_submitted_at: float | None = None  # set if another step is in flight behind this one
