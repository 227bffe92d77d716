"""How many drafts a step gets."""

import math
import random
from unittest.mock import Mock

import pytest

from baton import SamplingParams
from common_engine.scheduler.output import Chunk, ChunkOutput, ModelRunnerOutput, SampledToken, SequenceData, SequenceId
from common_engine.scheduler.step_time import StepTime, StepWork
from common_engine.scheduler.step_timer import StepTimeFit
from common_engine.speculation import ngram
from common_engine.speculation.draft_lengths import AcceptanceModel, Candidate, choose_lengths, is_compute_bound
from common_engine.speculation.proposer import DraftEstimate, DraftRequest, Proposer
from common_engine.speculation.speculator import Speculator
from tests.support.fake_model import new_scheduler

# Bound by reading its weights up to 4 tokens, and by arithmetic from there.
STEP = StepTime(base=0.007, per_token=1e-4, per_token_past_knee=1.2e-3, knee=4)


def lengths(rates, drafter=None, most=99):
    candidates = [Candidate([rate ** (depth + 1) for depth in range(8)], 100, drafter is None) for rate in rates]
    return choose_lengths(candidates, STEP, drafter or StepTime(), most).lengths


def test_likelier_drafts_go_further():
    assert [lengths([rate])[0] for rate in (0.01, 0.5, 0.98)] == [0, 3, 8]
    assert lengths([0.1, 0.9]) == [0, 3]
    assert lengths([0.98], most=5) == [5]


def test_a_drafters_own_time_counts():
    assert [lengths([0.6], StepTime(base=seconds))[0] for seconds in (0, 0.002, 0.007)] == [3, 1, 0]


def test_a_sequence_near_its_limit_does_not_pay_for_anothers_drafts():
    def beside(tpot, own_tpot=math.inf):
        sure = Candidate([0.98**depth for depth in range(1, 9)], 100, True, own_tpot)
        return choose_lengths([sure, Candidate([], 100, True, tpot)], STEP, StepTime(), 99).lengths[0]

    assert [beside(math.inf), beside(0.01), beside(0.001), beside(math.inf, 0.01)] == [8, 4, 0, 8]


class Timed(Proposer):
    """Its drafts are always right, and it was timed three times too slow."""

    rounds = 0

    @property
    def step_time(self):
        return StepTime(base=0.009 if self.rounds < 8 else 0.003)

    def forget(self, sequence_id):
        pass

    def estimate(self, decode, most):
        return DraftEstimate([0] * most)

    def propose(self, requests, matchers):
        self.rounds += 1
        return [[1] * count for _, count in requests]


def test_a_drafter_that_was_timed_too_slow_gets_another_chance():
    drafted = []
    speculator = Speculator(Mock(step_time=STEP), Timed(), new_scheduler(num_lookahead_tokens=2).config, 32)
    for _ in range(800):
        [chunk] = speculator.before_step([decode_of([1])], {})
        drafted.append(chunk.num_draft_tokens)
        output = ChunkOutput([SampledToken(1)] * chunk.num_sampled_tokens)
        speculator.after_step(ModelRunnerOutput([chunk], [output]))
    assert (any(drafted[:500]), all(drafted[600:])) == (False, True)


def test_a_calibration_that_was_too_slow_is_corrected_at_every_size():
    fit = StepTimeFit()
    sizes = [StepWork(count, min(count, 4)) for count in (1, 4, 16, 32, 64)]
    fit.calibrate((work, 5 * STEP.seconds(*work)) for work in sizes)
    for _ in range(8):
        fit.add(sizes[0], STEP.seconds(*sizes[0]))
    assert [fit.current().seconds(*w) for w in sizes] == pytest.approx([STEP.seconds(*w) for w in sizes], rel=0.1)


def test_a_batch_that_is_bound_by_arithmetic_gets_none():
    assert lengths([0.98] * 32) == [0] * 32
    assert [is_compute_bound(STEP, count, 100 * count) for count in (1, 3, 32)] == [False, False, True]


def test_drafts_that_fail_are_given_up_and_later_tried_again():
    acceptance = AcceptanceModel()
    sequence_id = SequenceId(0, 0)
    tried = []
    for step in range(2000):
        acceptance.advance_step()
        candidate = Candidate(acceptance.predict(sequence_id, [0, 1]), 100, False)
        if count := choose_lengths([candidate], STEP, StepTime(base=0.003), 99).lengths[0]:
            acceptance.learn(sequence_id, [0, 1][:count], 0 if step < 1000 else count)
            tried.append(step)
    assert sum(step < 1000 for step in tried) < 25
    assert sum(step >= 1400 for step in tried) == 600


def decode_of(tokens):
    sequence = SequenceData(SequenceId(0, 0), SamplingParams(), tokens, num_prompt_tokens=1)
    return Chunk(sequence, tokens[-1:], len(tokens) - 1, ([0],), samples=True)


def drafts(proposer, tokens, count):
    decode = decode_of(tokens)
    return proposer.propose([DraftRequest(decode, count)], {})[0] if proposer.estimate(decode, count).kinds else []


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([7, 7, 7], [7, 7, 7]),
        ([5, 6, 1, 2, 3, 9, 9, 1, 2, 4, 5, 6, 1, 2], [3, 9, 9]),  # the longer match beats the later one
    ],
)
def test_ngram_goes_on_as_the_text_once_did(tokens, expected):
    assert drafts(ngram.NgramProposer(), tokens, 3) == expected


def test_ngram_does_a_bounded_amount_of_work_in_a_step(monkeypatch):
    text = random.Random(0).sample(range(10**6), 5000)
    hashes = []
    count_hash = ngram._hash
    monkeypatch.setattr(ngram, "_hash", lambda *arguments: hashes.append(1) or count_hash(*arguments))
    proposer = ngram.NgramProposer()
    tokens = text.copy()
    work = []
    for token in text[4000:4030]:
        tokens.append(token)
        hashes.clear()
        proposed = drafts(proposer, tokens, 2)
        work.append(len(hashes))
    assert (max(work) < 600, work[-1], proposed) == (True, 4, text[4030:4032])
