"""Drafts with Medusa heads, each of which predicts one position further from the same hidden state."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from common_engine.kernels.interface import Kernels
from common_engine.models.medusa import MedusaHeads
from common_engine.protocol.params import SamplingParams
from common_engine.sampling.metadata import SamplingMetadataBuilder
from common_engine.sampling.sampler import Sampler
from common_engine.scheduler.interface import GrammarMatchers
from common_engine.scheduler.output import Chunk, ChunkOutput, HiddenStates, SequenceData, SequenceId, dummy_sequence
from common_engine.scheduler.step_time import StepTime, StepWork
from common_engine.scheduler.step_timer import StepTimeFit, TimedStep
from common_engine.speculation.proposer import DraftEstimate, DraftRequest, Proposer

_CALIBRATION_BATCH_SIZES = (1, 4, 16)


class _DraftState(NamedTuple):
    hidden_state: HiddenStates
    sampled_position: int  # of the token that the target model sampled from that hidden state


class MedusaDrafter(Proposer):
    def __init__(self, heads: MedusaHeads, kernels: Kernels, vocab_size: int, max_num_seqs: int) -> None:
        self._heads = heads
        self._device = kernels.device
        self._sampler = Sampler(kernels, lambda logits: logits, vocab_size, max_num_seqs)
        self._sampling_metadata = SamplingMetadataBuilder(vocab_size, max_num_seqs)
        self._states: dict[SequenceId, _DraftState] = {}
        self._fit = StepTimeFit()
        self._fit.calibrate(map(self._time_dummy_round, _CALIBRATION_BATCH_SIZES))

    @property
    def step_time(self) -> StepTime:
        return self._fit.current()

    def forget(self, sequence_id: SequenceId) -> None:
        self._states.pop(sequence_id, None)

    def num_hidden_states_needed(self, chunk: Chunk) -> int:
        return chunk.num_sampled_tokens

    def observe(self, chunk: Chunk, output: ChunkOutput) -> None:
        assert output.hidden_states is not None
        num_accepted = output.num_accepted_drafts
        sampled_position = chunk.end - chunk.num_draft_tokens + num_accepted
        self._states[chunk.sequence.id] = _DraftState(output.hidden_states[num_accepted], sampled_position)

    def estimate(self, decode: Chunk, max_num_drafts: int) -> DraftEstimate:
        state = self._states.get(decode.sequence.id)
        if state is None or state.sampled_position != decode.start:
            return DraftEstimate()
        return DraftEstimate(range(min(max_num_drafts, self._heads.num_heads)))

    def propose(self, requests: list[DraftRequest], matchers: GrammarMatchers) -> list[list[int]]:
        sequences = [request.decode.sequence for request in requests]
        hidden_states = np.array([self._states[sequence.id].hidden_state for sequence in sequences])
        lengths = [request.num_tokens for request in requests]
        start = time.monotonic()
        drafts = self._sample_heads(hidden_states, sequences, lengths, matchers)
        num_rounds = max(lengths)
        round_size = round(sum(lengths) / num_rounds)
        self._fit.add(StepWork(round_size, round_size), (time.monotonic() - start) / num_rounds)
        return drafts

    def _time_dummy_round(self, batch_size: int) -> TimedStep:
        hidden_states = np.ones((batch_size, self._heads.hidden_size), np.float32)
        sequences = [replace(dummy_sequence(), params=SamplingParams(seed=0))] * batch_size
        # The first run pays for what is set up lazily.
        self._sample_heads(hidden_states, sequences, [self._heads.num_heads] * batch_size, {})
        start = time.monotonic()
        self._sample_heads(hidden_states, sequences, [1] * batch_size, {})
        return StepWork(batch_size, batch_size), time.monotonic() - start

    @torch.inference_mode()
    def _sample_heads(
        self, hidden_states: HiddenStates, sequences: list[SequenceData], lengths: list[int], matchers: GrammarMatchers
    ) -> list[list[int]]:
        rows_by_head = [[row for row, length in enumerate(lengths) if length > head] for head in range(max(lengths))]
        logits = self._heads.logits([self._device.upload(hidden_states[rows]) for rows in rows_by_head])
        chunks = [_chunk_for_head(sequences[row], head) for head, rows in enumerate(rows_by_head) for row in rows]
        metadata, _ = self._sampling_metadata.build(chunks, matchers)
        wait_for_output = self._device.download(self._sampler.sample(metadata, logits))
        token_ids = iter(wait_for_output()[0].tolist())
        drafts: list[list[int]] = [[] for _ in sequences]
        for rows in rows_by_head:
            for row in rows:
                drafts[row].append(max(next(token_ids), 0))
        return drafts


def _chunk_for_head(sequence: SequenceData, head: int) -> Chunk:
    """A head samples with the noise of its own position. The last token stands in for the unknown ones before that."""
    if head:
        # The grammar's state there is unknown too. No matcher belongs to this id, so none is applied.
        sequence = replace(sequence, id=SequenceId(-1, sequence.id.choice))
    stand_ins = tuple(sequence.token_ids[-1:] * head)
    return Chunk(sequence, [0], 0, (), samples=True, earlier_drafts=stand_ins, skips_logprobs=True)
