"""How many drafts a step gets."""

import random

import pytest

from common_engine.scheduling.plan import Chunk, Trail
from common_engine.scheduling.step_time import StepTime
from common_engine.speculation import ngram
from common_engine.speculation.acceptance import Acceptance
from common_engine.speculation.lengths import Candidate, choose_lengths, is_compute_bound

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


def test_a_batch_that_is_bound_by_arithmetic_gets_none():
    assert lengths([0.98] * 32) == [0] * 32
    assert [is_compute_bound(STEP, count, 100 * count) for count in (1, 3, 32)] == [False, False, True]


def test_drafts_that_fail_are_given_up_and_later_tried_again():
    acceptance, trail, tried = Acceptance(), Trail(), []
    for step in range(2000):
        acceptance.pass_a_step()
        candidate = Candidate(acceptance.chances(trail, [0, 1]), 100, False)
        if count := choose_lengths([candidate], STEP, StepTime(base=0.003), 99).lengths[0]:
            acceptance.learn(trail, [0, 1][:count], 0 if step < 1000 else count)
            tried.append(step)
    assert sum(step < 1000 for step in tried) < 25
    assert sum(step >= 1400 for step in tried) == 600


def drafts(proposer, trail, count):
    answer = Chunk((0, 0), trail.tokens[-1:], len(trail.tokens) - 1, [], trail=trail)
    return proposer.propose([(answer, count)])[0] if proposer.prospect(answer, count).kinds else []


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
    assert drafts(ngram.NgramProposer(), Trail(tokens), 3) == expected


def test_ngram_does_a_bounded_amount_of_work_in_a_step(monkeypatch):
    text, hashes, count_hash = random.Random(0).sample(range(10**6), 5000), [], ngram._hash
    monkeypatch.setattr(ngram, "_hash", lambda *arguments: hashes.append(1) or count_hash(*arguments))
    proposer, trail, work = ngram.NgramProposer(), Trail(text.copy()), []
    for token in text[4000:4030]:
        trail.tokens.append(token)
        hashes.clear()
        proposed = drafts(proposer, trail, 2)
        work.append(len(hashes))
    assert (max(work) < 600, work[-1], proposed) == (True, 4, text[4030:4032])
