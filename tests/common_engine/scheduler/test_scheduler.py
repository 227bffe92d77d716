import dataclasses
import math

import pytest

from common_engine.kv_cache.block_pool import BlockPool
from common_engine.protocol.events import CancelFetch, Fetch, Token
from tests.support.fake_model import FakeModel, expected_output, kv_of, new_request, new_scheduler, request_ids


class Driver:
    def __init__(self, **settings):
        self.scheduler = new_scheduler(**settings)
        self.model = FakeModel(self.scheduler)
        self.events = []
        self.add = self.scheduler.add_request

    def step(self):
        """Returns how many tokens each request computed."""
        num_tokens, events = self.model.step()
        self.events += events
        return num_tokens

    def finish(self):
        """The requests, in the order in which they ended."""
        while self.step():
            pass
        ended = [e.request_id for e in self.events if isinstance(e, Token) and e.finish_reason]
        self.events = []
        return ended

    def computed_for(self, request):
        before = self.scheduler.num_prompt_tokens_computed
        self.add(0, request)
        self.finish()
        return self.scheduler.num_prompt_tokens_computed - before


def test_a_long_prompt_is_chunked_beside_running_decodes():
    driver = Driver(max_num_batched_tokens=10)
    driver.add(0, new_request([1, 2], max_tokens=9))
    driver.step()
    driver.add(1, new_request(range(20)))
    assert [driver.step() for _ in range(4)] == [{0: 1, 1: 9}, {0: 1, 1: 9}, {0: 1, 1: 2}, {0: 1, 1: 1}]


def test_requests_go_by_priority_and_then_by_arrival():
    driver = Driver(max_num_seqs=1)
    for request_id, priority in enumerate([0, 5, -1, 0]):
        driver.add(request_id, new_request([request_id], priority=priority))
    assert driver.finish() == [2, 0, 3, 1]


def test_a_resumed_request_goes_ahead_of_new_ones_and_on_from_its_tokens():
    driver = Driver(max_num_seqs=1)
    request = new_request([1, 2], max_tokens=6, n=2)
    driver.add(0, new_request([0]))
    driver.add(1, dataclasses.replace(request, resumed=True, output_tokens={1: expected_output(request, 1)[:4]}))
    while driver.step():
        pass
    assert [(e.request_id, e.choice, e.token) for e in driver.events[:2]] == [
        (1, 1, t) for t in expected_output(request, 1)[4:]
    ]
    assert {event.request_id for event in driver.events[2:]} == {0}


def test_a_resumed_request_displaces_a_prompt_but_not_a_decode():
    driver = Driver(max_num_seqs=2, max_num_batched_tokens=4)
    driver.add(0, new_request([0], max_tokens=9))
    driver.add(1, new_request([1] * 20))
    driver.step()
    driver.add(2, dataclasses.replace(new_request([2]), resumed=True, output_tokens={0: []}))
    assert set(driver.step()) == {0, 2}


def test_an_urgent_request_displaces_a_running_one():
    driver = Driver(max_num_seqs=1)
    driver.add(0, new_request([0], max_tokens=3))
    driver.step()
    driver.add(1, new_request([1], max_tokens=9, priority=-1))
    assert driver.finish() == [1, 0]


def test_when_the_kv_cache_runs_out_the_youngest_yields():
    driver = Driver(num_blocks=4)
    driver.add(0, new_request([0] * 4, max_tokens=12))
    driver.add(1, new_request([1] * 4, max_tokens=11))
    assert driver.finish() == [0, 1]
    assert driver.scheduler.num_preemptions == 1


@pytest.mark.parametrize("caching", [True, False])
def test_choices_share_the_prompt(caching):
    assert Driver(enable_prefix_caching=caching).computed_for(new_request(range(21), n=4)) == 21 + 3


def test_a_salt_keeps_caches_apart():
    driver = Driver()
    assert [driver.computed_for(new_request(range(21), cache_salt=salt)) for salt in "ABA"] == [21, 21, 1]


def test_with_caching_off_nothing_is_reused():
    driver = Driver(enable_prefix_caching=False)
    assert [driver.computed_for(new_request(range(21))) for _ in range(2)] == [21, 21]


def test_the_least_recently_used_prefix_is_evicted():
    driver = Driver(num_blocks=5)
    a, b, c = (new_request([token] * 9, max_tokens=1) for token in range(3))
    assert [driver.computed_for(request) for request in (a, b, a, c, a, b)] == [9, 9, 1, 9, 1, 9]


def test_an_aborted_fetch_keeps_its_blocks_until_it_ends():
    driver = Driver()
    driver.add(0, new_request(range(9)), max_fetch_blocks=math.inf)
    driver.step()
    (fetch,) = driver.events
    assert isinstance(fetch, Fetch)
    driver.scheduler.abort_request(0)
    assert driver.scheduler.kv_cache.block_pool.num_held == 3
    driver.scheduler.finish_fetch(fetch)
    assert driver.scheduler.kv_cache.block_pool.num_held == 0


@pytest.mark.parametrize(("max_fetch_blocks", "is_fetched"), [(2, False), (3, True)])
def test_nothing_is_fetched_from_a_source_that_has_no_more_than_the_local_cache(max_fetch_blocks, is_fetched):
    driver = Driver()
    driver.add(0, new_request(range(9), max_tokens=1))
    driver.finish()
    driver.add(1, new_request(range(20)), max_fetch_blocks=max_fetch_blocks)
    assert driver.step() == ({} if is_fetched else {1: 12})
    assert any(isinstance(event, Fetch) for event in driver.events) == is_fetched


def test_a_fetch_that_never_arrives_yields_to_an_older_decode():
    driver = Driver(num_blocks=12)
    driver.add(0, new_request([0], max_tokens=24))
    driver.add(1, new_request([1] * 40), max_fetch_blocks=math.inf)
    while driver.step():
        pass
    assert driver.events[-1] == CancelFetch(1, 0)
    driver.scheduler.finish_fetch(driver.events[0])
    while driver.step():
        pass
    *_, last_token, second_fetch = driver.events
    assert (last_token.request_id, last_token.finish_reason, len(second_fetch.block_keys)) == (0, "length", 9)


def test_only_a_long_shared_prefix_is_waited_for_and_only_until_it_arrives():
    driver = Driver()
    prompt = list(range(60))
    driver.add(0, new_request(prompt), max_fetch_blocks=math.inf)
    driver.add(1, new_request(prompt[:9]))
    driver.add(2, new_request(prompt[:33]))
    driver.step()
    fetch = driver.events[0]
    assert driver.finish() == [1]
    driver.model.write(fetch.block_tables[0], 0, kv_of(prompt[:32]))
    driver.scheduler.advance_fetch(fetch, 8)
    assert driver.step() == {2: 1}


def test_nobody_is_displaced_for_a_request_that_still_would_not_fit():
    driver = Driver(num_blocks=12)
    driver.add(0, new_request([0] * 20, max_tokens=9))
    driver.step()
    driver.add(1, new_request([0] * 20 + [1], max_tokens=4, priority=1))
    driver.step()
    driver.add(2, new_request([2] * 28, priority=0))
    assert set(driver.step()) == {0, 1}
    assert driver.scheduler.num_preemptions == 0


def test_a_block_cannot_be_freed_twice():
    pool = BlockPool(2)
    blocks = pool.allocate(1)
    pool.release(blocks)
    with pytest.raises(AssertionError, match="freed twice"):
        pool.release(blocks)


class Overlapped:
    """Keeps as many steps in flight as the scheduler allows."""

    def __init__(self, **config):
        self.scheduler = new_scheduler(**config)
        self._model = FakeModel(self.scheduler)
        self._steps = []

    def step(self):
        """Returns the ids of the requests in the step that it schedules."""
        chunks = self.scheduler.schedule().chunks
        if chunks:
            self._steps.append(chunks)
        if self._steps and (len(self._steps) == self.scheduler.config.max_steps_in_flight or not chunks):
            oldest = self._steps.pop(0)
            self.scheduler.update_from_output(oldest, self._model.execute(oldest))
        return request_ids(chunks)


def test_async_scheduling_leaves_no_gap_and_wastes_no_step_past_the_length():
    run = Overlapped(async_scheduling=True)
    run.scheduler.add_request(0, new_request([1, 2], max_tokens=6))
    assert [run.step() for _ in range(7)] == [[0]] * 6 + [[]]
    assert run.scheduler.kv_cache.block_pool.num_held == 0


def test_a_pipeline_spreads_the_answers_over_its_stages():
    run = Overlapped(pp_size=2)
    for request_id in range(5):
        run.scheduler.add_request(request_id, new_request([request_id], max_tokens=20))
    assert [run.step() for _ in range(6)] == [[0, 1, 2], [3, 4]] * 3


@pytest.mark.parametrize("overlap", [{"pp_size": 2}, {"async_scheduling": True}], ids=str)
def test_an_urgent_request_displaces_one_that_always_has_a_step_in_flight(overlap):
    run = Overlapped(num_blocks=8, **overlap)
    for request_id in range(2):
        run.scheduler.add_request(request_id, new_request([request_id] * 5, max_tokens=10))
    for _ in range(3):
        run.step()
    run.scheduler.add_request(2, new_request([2] * 26, priority=-1))
    assert 2 in run.step() + run.step() + run.step()
