import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common_engine.distributed.expert_placement import initial_placement, rebalance, worker_loads


def imbalance(placement, loads, num_workers):
    totals = worker_loads(placement, loads, num_workers)
    return totals.max() / totals.mean()


@settings(max_examples=200)
@given(st.lists(st.integers(0, 1000), min_size=2, max_size=24), st.integers(2, 6), st.integers(0, 2))
def test_no_expert_is_lost_the_busiest_worker_never_gains_and_a_second_round_moves_nothing(loads, num_workers, spare):
    loads = np.array(loads, np.float64)
    num_slots = len(loads) + -len(loads) % num_workers + spare * num_workers
    before = initial_placement(len(loads), num_slots)
    after = rebalance(before, loads, num_workers)
    assert (len(after), set(after)) == (num_slots, set(range(len(loads))))
    assert worker_loads(after, loads, num_workers).max() <= worker_loads(before, loads, num_workers).max()
    assert np.array_equal(rebalance(after, loads, num_workers), after)


@pytest.mark.parametrize("num_workers", [8, 32])
def test_deepseeks_experts_are_balanced_under_a_zipf_load(num_workers):
    loads = 1e6 / np.arange(1, 257)
    before = initial_placement(256, 256 + num_workers)
    assert imbalance(before, loads, num_workers) > 2
    assert imbalance(rebalance(before, loads, num_workers), loads, num_workers) < 1.05


def test_experts_that_stay_on_their_worker_keep_their_slots():
    after = rebalance(initial_placement(4, 4), np.array([9.0, 8, 1, 2]), num_workers=2)
    assert after.tolist() == [0, 2, 1, 3]
