"""The step-time model, and what the scheduler does with time."""

import dataclasses
import math
import random

import pytest

from common_engine.config.model_size import AttentionCost
from common_engine.executor.multiproc.data_parallel import DataParallelPeers, RankState
from common_engine.protocol.request import SchedulingHints
from common_engine.scheduler.backlog import Backlog
from common_engine.scheduler.output import Chunk, ModelRunnerOutput, dummy_sequence
from common_engine.scheduler.step_time import AttentionWindow, StepTime, StepWork
from common_engine.scheduler.step_timer import StepTimeFit, StepTimer
from tests.support.fake_model import FakeModel, new_request, new_scheduler

CPU = StepTime(
    base=7e-3, per_token=2e-4, per_token_past_knee=1e-3, per_draw=3e-4, per_pair=4e-7, per_context=8e-7, knee=4
)
GPU = StepTime(base=6e-3, per_token_past_knee=2.4e-5, per_draw=7e-6, per_pair=9e-10, per_context=5e-8, knee=256)
GPU_WITH_EXPERTS = dataclasses.replace(GPU, all_experts=2e-2, expert_share=1 / 32)


def random_work(rng):
    decodes = rng.choice([1, 3, 10, 40])
    prompt = rng.choice([0, 0, 20, 100, 500, 2000])
    return StepWork(decodes + prompt, decodes, prompt * rng.uniform(100, 8000), decodes * rng.uniform(50, 4000))


def with_hints(request, **hints):
    return dataclasses.replace(request, hints=SchedulingHints(**hints))


def step(model, now=0):
    """Returns how many tokens each request computed."""
    return model.step(now)[0]


@pytest.mark.parametrize("seconds", [0.012, 0.02, 0.026, 0.05])
def test_a_chunk_is_sized_for_the_further_experts_that_it_reads(seconds):
    decodes = StepWork(4, 4, 0, 4000)
    num_tokens = GPU_WITH_EXPERTS.tokens_within(seconds, decodes, position=100)
    fitting, too_long = (
        GPU_WITH_EXPERTS.seconds(4 + size, 4, 100 * size, 4000) for size in (num_tokens, 1.03 * num_tokens + 1)
    )
    assert fitting <= seconds < too_long


@pytest.mark.parametrize("truth", [CPU, GPU, GPU_WITH_EXPERTS], ids=["cpu", "gpu", "gpu with experts"])
def test_a_model_is_recovered_from_noisy_steps_and_follows_a_change(truth):
    rng = random.Random(0)
    fit = StepTimeFit(expert_share=truth.expert_share)
    for slowdown in (1, 2):
        for work in (random_work(rng) for _ in range(3000)):
            fit.add(work, slowdown * truth.seconds(*work) * rng.uniform(0.95, 1.05) * rng.choices([1, 5], [19, 1])[0])
        model = fit.solve()
        assert min(dataclasses.astuple(model)) >= 0
        for work in (random_work(rng) for _ in range(50)):
            # The last few steps set the scale, so their noise adds to that of the shape.
            assert model.seconds(*work) == pytest.approx(slowdown * truth.seconds(*work), rel=0.15)


def test_a_step_of_a_windowed_model_counts_only_what_its_layers_attend_to():
    window = AttentionWindow.of([AttentionCost(64, 1, window=0), *[AttentionCost(64, 1, window=10)] * 3])
    scheduler = new_scheduler(max_num_batched_tokens=50)
    scheduler.add_request(0, new_request([1] * 50))
    prefill = scheduler.schedule().chunks
    assert StepWork.of(prefill, window).num_pairs == (50 * 50 / 2 + 3 * (10 * 10 / 2 + 40 * 10)) / 4
    scheduler.update_from_output(prefill, FakeModel(scheduler).execute(prefill))
    assert StepWork.of(scheduler.schedule().chunks, window).num_context_tokens == (50 + 3 * 10) / 4


def test_a_model_counts_frequent_stalls_but_not_a_freeze():
    fit = StepTimeFit()
    work = StepWork(4, 4, 0, 400)
    for seconds in [0.01, 0.01, 0.01, 0.018] * 200:
        fit.add(work, seconds)
    assert fit.solve().seconds(*work) == pytest.approx(0.012, rel=0.02)
    fit.add(work, 60)
    assert fit.solve().seconds(*work) == pytest.approx(0.012, rel=0.05)


@pytest.mark.parametrize(("base", "chunks"), [(0.001, {0: 20}), (0.1, {0: 20, 1: 30})])
def test_prompts_share_a_step_only_while_that_saves_time(base, chunks):
    scheduler = new_scheduler(max_num_batched_tokens=100)
    scheduler.step_time = StepTime(base=base, per_token=0.001)
    for number, length in enumerate((20, 30)):
        scheduler.add_request(number, new_request([number] * length))
    assert step(FakeModel(scheduler)) == chunks


@pytest.mark.parametrize("seconds", [0.0075, 0.02, 0.5])
def test_the_tokens_that_fit_fill_the_time(seconds):
    beside = StepWork(10, 10, 0, 20_000)
    tokens = GPU.tokens_within(seconds, beside, 3000)
    assert GPU.seconds(10 + tokens, 10, tokens * 3000, 20_000) == pytest.approx(seconds)


@pytest.mark.parametrize(("tpot", "chunk"), [(float("inf"), 99), (0.05, 34), (0.001, 2)])
def test_chunks_are_sized_to_keep_the_tightest_tpot_but_never_starve(tpot, chunk):
    scheduler = new_scheduler(max_num_batched_tokens=100)
    model = FakeModel(scheduler)
    scheduler.step_time = StepTime(base=0.0095, per_token=0.001)
    scheduler.add_request(0, with_hints(new_request([0], max_tokens=9), tpot=tpot))
    step(model)
    scheduler.add_request(1, new_request([1] * 150))
    assert step(model) == {0: 1, 1: chunk}


def test_the_last_block_of_a_prompt_starts_even_if_the_decodes_leave_no_time():
    scheduler = new_scheduler(max_num_batched_tokens=100)
    model = FakeModel(scheduler)
    scheduler.step_time = StepTime(base=0.0095, per_token=0.001)
    scheduler.add_request(0, with_hints(new_request([0] * 41, max_tokens=9), tpot=0.001))
    step(model)
    scheduler.add_request(1, new_request([0] * 40 + [1] * 12))
    assert step(model) == {0: 1, 1: 12}


def test_chunks_deep_in_a_prompt_are_smaller_so_that_steps_stay_alike():
    scheduler = new_scheduler(max_num_batched_tokens=32)
    model = FakeModel(scheduler)
    scheduler.step_time = StepTime(per_token=0.001, per_pair=1e-5)
    scheduler.add_request(0, new_request([0] * 200))
    assert [step(model)[0] for _ in range(6)] == [32, 32, 28, 24, 21, 19]


def test_the_predicted_prefill_time_counts_those_smaller_chunks():
    scheduler = new_scheduler(max_num_batched_tokens=32)
    scheduler.step_time = StepTime(base=0.04, per_token=0.001, per_pair=1e-5)
    scheduler.add_request(0, new_request([0] * 200, max_tokens=1))
    model = FakeModel(scheduler)
    num_steps = len(list(iter(lambda: step(model), {})))
    assert num_steps > 200 / 32 + 1
    expected = 0.04 * num_steps + scheduler.step_time.compute_seconds(0, 200)
    assert scheduler.step_time.prefill_seconds(0, 200, 32) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("fixed_cost", [{"base": 0.02}, {"all_experts": 0.02, "expert_share": 0.5}])
def test_chunks_stay_whole_while_the_fixed_cost_is_most_of_a_step(fixed_cost):
    scheduler = new_scheduler(max_num_batched_tokens=32)
    model = FakeModel(scheduler)
    scheduler.step_time = StepTime(per_pair=1e-8, **fixed_cost)
    scheduler.add_request(0, new_request([0] * 200))
    assert [step(model)[0] for _ in range(6)] == [32] * 6
    assert scheduler.step_time.prefill_seconds(0, 192, 32) == pytest.approx(6 * 0.02, rel=0.01)


def test_a_router_of_the_last_release_reads_the_time_of_the_present_batch():
    message = GPU_WITH_EXPERTS.to_message(batch_size=32)
    without_experts = dataclasses.replace(GPU, base=message.base)
    assert without_experts.decode_seconds(32, 1000) == pytest.approx(GPU_WITH_EXPERTS.decode_seconds(32, 1000))
    assert dataclasses.asdict(StepTime.from_message(message)) == pytest.approx(dataclasses.asdict(GPU_WITH_EXPERTS))


def other_ranks(**state):
    peers = DataParallelPeers(0, inbox=None, outboxes=[None, None])
    peers.others[1] = RankState(**state)
    return peers


def test_a_chunk_keeps_the_tpot_of_another_data_parallel_rank_and_the_others_learn_its_own():
    scheduler = new_scheduler(max_num_batched_tokens=100)
    scheduler.lockstep = other_ranks(strictest_tpot=0.05)
    model = FakeModel(scheduler)
    scheduler.step_time = StepTime(base=0.0095, per_token=0.001)
    scheduler.add_request(0, with_hints(new_request([0] * 40, max_tokens=9), tpot=0.2))
    assert [step(model) for _ in range(3)] == [{0: 35}, {0: 5}, {0: 1}]
    assert scheduler.lockstep.own == RankState(num_step_tokens=5, strictest_tpot=0.2)


@pytest.mark.parametrize(("others_tokens", "is_fitted"), [(1, True), (500, False)])
def test_a_step_that_waited_for_a_larger_one_of_another_rank_is_not_fitted(others_tokens, is_fitted):
    scheduler = new_scheduler()
    scheduler.lockstep = other_ranks(num_step_tokens=others_tokens)
    timer = StepTimer(scheduler, [(StepWork(1, 1), 0.01)])
    chunks = [Chunk(dummy_sequence(), [0], 0, ([0],), samples=True)]
    for second in range(20):
        timer.after_step(ModelRunnerOutput(chunks, [], second, second, second + 0.5, None))
    assert scheduler.step_time.seconds(1, 1) == pytest.approx(0.5 if is_fitted else 0.01, rel=0.1)


def test_a_decode_that_has_fallen_behind_gets_shorter_steps():
    scheduler = new_scheduler(max_num_batched_tokens=100)
    model = FakeModel(scheduler)
    scheduler.step_time = StepTime(base=0.0095, per_token=0.001)
    scheduler.add_request(0, with_hints(new_request([0], max_tokens=9), tpot=0.05))
    step(model)
    scheduler.add_request(1, new_request([1] * 150))
    assert [step(model, now)[1] for now in (0, 0.055, 0.09)] == [34, 24, 34]


@pytest.mark.parametrize(("is_fcfs", "expected"), [(False, {1: 8, 0: 24}), (True, {0: 32})])
def test_a_short_prompt_passes_a_long_one_that_has_begun(is_fcfs, expected):
    scheduler = new_scheduler(is_fcfs=is_fcfs)
    model = FakeModel(scheduler)
    scheduler.add_request(0, with_hints(new_request([0] * 200), sort_delay=10), now=0)
    step(model)
    scheduler.add_request(1, with_hints(new_request([1] * 8), sort_delay=1), now=1)
    assert step(model, 1) == expected


def test_a_prompt_for_a_prefill_node_is_sent_at_once_whatever_is_queued_here():
    scheduler = new_scheduler()
    for request_id in (0, 1):
        scheduler.add_request(request_id, new_request([request_id] * 50))
    scheduler.add_request(2, with_hints(new_request([2] * 50), remote_prefill=True), max_fetch_blocks=math.inf)
    assert [fetch.request_id for fetch in scheduler.schedule().events] == [2]


def test_a_low_priority_is_not_starved():
    scheduler = new_scheduler(max_num_seqs=1)
    model = FakeModel(scheduler)
    scheduler.add_request(0, new_request([0], priority=5), now=0)
    served_at = []
    for second in range(1, 60):
        scheduler.add_request(second, new_request([1], max_tokens=2), now=second)
        served_at += [second] * (0 in step(model, second))
    assert (len(served_at), 30 < served_at[0] < 40) == (4, True)


def test_the_backlog_lists_the_prompts_that_this_node_must_compute():
    scheduler = new_scheduler()
    model = FakeModel(scheduler)
    scheduler.step_time = StepTime(per_token=0.01)
    scheduler.add_request(
        0, with_hints(new_request([0] * 100), ttft=3, tpot=0.1, sort_delay=2, reservation_id=7), now=10
    )
    scheduler.add_request(
        1, with_hints(new_request([1] * 50), sort_delay=5, remote_prefill=True), max_fetch_blocks=math.inf, now=10
    )
    step(model, 10)
    assert Backlog.of(scheduler, 11) == Backlog(2, 150, 0.1, [(0, 1, 2, pytest.approx(0.68), 7)], 1)
