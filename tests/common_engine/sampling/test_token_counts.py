"""The token counts on the device give the penalties that a scan of each sequence would."""

import random
from collections import Counter

import pytest
import torch

from common_engine.kernels.selection import select_kernels
from common_engine.protocol.params import SamplingParams
from common_engine.sampling.metadata import SamplingMetadataBuilder
from common_engine.sampling.sampler import Sampler
from common_engine.scheduler.output import Chunk, SequenceData, SequenceId

VOCAB_SIZE = 12
NUM_SLOTS = 3
PARAMS = SamplingParams(seed=0, repetition_penalty=2, presence_penalty=0.5, frequency_penalty=0.25)


def penalised_logits(sequence, drafts):
    output_counts = Counter([*sequence.token_ids[sequence.num_prompt_tokens :], *drafts])
    logits = [4.0 if token in sequence.token_ids or token in drafts else 8.0 for token in range(VOCAB_SIZE)]
    for token, count in output_counts.items():
        logits[token] -= 0.5 + 0.25 * count
    return logits


@pytest.mark.parametrize("seed", range(5))
def test_counts_stay_right_through_evictions_reused_ids_drafts_and_lost_steps(seed):
    rng = random.Random(seed)
    builder = SamplingMetadataBuilder(VOCAB_SIZE, NUM_SLOTS)
    sampler = Sampler(select_kernels("reference", "float32", 1), lambda logits: logits, VOCAB_SIZE, NUM_SLOTS)

    def new_sequence(request_id):
        token_ids = rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 6))
        return SequenceData(SequenceId(request_id, 0), PARAMS, token_ids, rng.randint(1, len(token_ids)))

    sequences = [new_sequence(request_id) for request_id in range(NUM_SLOTS + 2)]
    for _ in range(60):
        chunks = []
        expected = []
        for sequence in rng.sample(sequences, rng.randint(1, NUM_SLOTS)):
            sequence.token_ids += rng.choices(range(VOCAB_SIZE), k=rng.randint(0, 2))
            drafts = rng.choices(range(VOCAB_SIZE), k=rng.randint(0, 2))
            chunks.append(Chunk(sequence, [0, *drafts], 0, (), samples=True, num_draft_tokens=len(drafts)))
            expected += [penalised_logits(sequence, drafts[:count]) for count in range(len(drafts) + 1)]
        metadata, _ = builder.build(chunks, {})
        if rng.random() < 0.1:
            builder.reset()
            continue
        logits = torch.full((len(expected), VOCAB_SIZE), 8.0)
        sampler.sample(metadata, logits)
        assert logits.tolist() == expected
        request_id = rng.randrange(4 * len(sequences))
        if request_id < len(sequences):
            sequences[request_id] = new_sequence(request_id)


def test_a_step_sends_only_the_tokens_that_are_new():
    builder = SamplingMetadataBuilder(VOCAB_SIZE, NUM_SLOTS)
    sequence = SequenceData(SequenceId(0, 0), PARAMS, [1, 2] * 500, num_prompt_tokens=10)
    chunks = [Chunk(sequence, [0], 0, (), samples=True)]
    builder.build(chunks, {})
    sequence.token_ids.append(7)
    metadata, _ = builder.build(chunks, {})
    assert [array.tolist() for array in metadata.penalties.update] == [[], [7], [2]]
