import collections
import dataclasses
import itertools
import math

import pytest

from common_engine.protocol import node_pb2 as pb
from common_engine.scheduler.backlog import Backlog
from common_engine.scheduler.step_time import StepTime
from router.placement.admission import Overloaded
from router.placement.node_view import Capacity, NodeView, level, trusted_models
from router.placement.placer import Placer
from router.placement.policy import PlacementRequest
from router.placement.prefix_index import StoreIndex
from router.placement.ttft_margin import TtftMargin

MODEL = StepTime(base=0.01, per_token=0.001, per_context=1e-6)
_chains = itertools.count(10**6, 10**6)


def node(model=MODEL, cached=(), block_seconds=1e-4, **capacity):
    view = NodeView()
    sizes = {"blocks": 10**5, "max_num_seqs": 128, "max_num_batched_tokens": 512} | capacity
    view.step_time, view.capacity = model, Capacity(peer_block_seconds=block_seconds, store_block_seconds=1e-3, **sizes)
    view.cache.apply(pb.CacheUpdate(keys=cached, tiers=b"\1" * len(cached)), 0)
    return view


def demand(tokens, prefix=(), **fields):
    keys = [*prefix, *itertools.islice(itertools.count(next(_chains)), tokens // 16 - len(prefix))]
    return PlacementRequest(tokens=tokens, keys=lambda _: keys, **{"answer_tokens": 100} | fields)


class Router:
    def __init__(self, decoders, prefillers=(), store=None, seed=0):
        self.decoders, self.prefillers = list(decoders), list(prefillers)
        self.placer = Placer(store, seed)

    def plan(self, wanted, now=0):
        return self.placer.planner.plan(wanted, self.decoders, self.prefillers, [], now)

    def place(self, wanted, tenant="", now=0):
        return self.placer.place(dataclasses.replace(wanted, tenant=tenant), self.decoders, self.prefillers, [], now)

    def answering(self, count, **fields):
        for _ in range(count):
            self.place(demand(16, mode="local", **fields)).add_tokens(1)

    def shares(self, demands):
        placed = collections.Counter(self.place(wanted).plan.decode for wanted in demands)
        return [placed[decoder] for decoder in self.decoders]

    def fill(self, tenant="", **fields):
        """Places requests until one is refused."""
        for placed in range(5000):
            try:
                self.place(demand(16, **fields), tenant).add_tokens(1)
            except Overloaded as refusal:
                return placed, refusal
        raise AssertionError("nothing was refused")


def test_a_prompt_is_split_only_when_that_helps():
    router = Router([node()], [node()])
    assert router.plan(demand(2000)).kind == "local"
    router.answering(10)
    assert router.plan(demand(2000)).kind == "remote"
    assert router.plan(demand(2000, mode="local")).kind == router.plan(demand(10)).kind == "local"


def test_the_cheapest_plan_gives_way_to_one_that_keeps_the_slo():
    router = Router([node()], [node()])
    router.answering(10)
    router.place(demand(3000, ttft=3.5))
    assert router.plan(demand(2000)).kind == "remote"
    plan = router.plan(demand(2000, ttft=3))
    assert (plan.kind, plan.reason, plan.ttft < 3) == ("local", "keeps_slo", True)


def test_a_plan_that_would_be_refused_gives_way_to_a_dearer_one():
    router = Router([node()], [node()])
    router.answering(30)
    router.place(demand(1000, ttft=1.2))
    cheapest = router.plan(demand(2000))
    assert (cheapest.kind, router.place(demand(2000, ttft=cheapest.ttft / 0.97)).plan.kind) == ("remote", "local")


def test_a_short_prompt_goes_ahead_unless_that_makes_a_long_one_late():
    relaxed, tight = Router([node()]), Router([node()])
    relaxed.place(demand(4000, ttft=10))
    tight.place(demand(4000, ttft=4.3))
    assert relaxed.plan(demand(200, ttft=10)).ttft < 0.6
    assert 4 < tight.plan(demand(200, ttft=10)).ttft < 5


@pytest.mark.parametrize("others", [1, 300])
def test_the_node_with_the_prefix_is_found(others):
    prefix = list(range(1, 101))
    router = Router([*(node(cached=prefix[:3]) for _ in range(others)), holder := node(cached=prefix)])
    plan = router.plan(demand(2000, prefix))
    assert (plan.decode, plan.kind, plan.computing.cached_tokens) == (holder, "local", 1600)


@pytest.mark.parametrize(("block_seconds", "kind"), [(1e-4, "peer"), (0.1, "local")])
def test_a_hot_prefix_spreads_and_is_pulled_only_if_that_is_faster(block_seconds, kind):
    prefix = list(range(1, 32))
    router = Router([node(cached=prefix), cold := node(block_seconds=block_seconds)])
    plans = [router.place(demand(520, prefix, answer_tokens=1000)).plan for _ in range(16)]
    on_cold = [plan for plan in plans if plan.decode is cold]
    assert (plans[0].decode is not cold, on_cold[0].kind, 6 <= len(on_cold) <= 8) == (True, kind, True)


def test_the_store_counts_as_a_source_and_its_index_is_bounded():
    store = StoreIndex()
    store.add(range(1, 101), capacity=150)
    assert Router([node()], store=store).plan(demand(2000, range(1, 101))).kind == "store"
    store.add(range(1000, 1150), capacity=150)
    assert Router([node()], store=store).plan(demand(2000, range(1, 101))).kind == "local"


def test_equal_nodes_get_equal_shares_and_unequal_nodes_do_not():
    near, slow = (StepTime(*(scale * value for value in dataclasses.astuple(MODEL))) for scale in (1.15, 3))
    assert level([MODEL, near, slow]) == [MODEL, MODEL, slow]
    assert Router([node(), node()]).shares(demand(200) for _ in range(16)) == [8, 8]
    fast_share, slow_share = Router([node(), node(slow)]).shares(demand(200) for _ in range(100))
    assert 2.5 < fast_share / slow_share < 4.5


def test_routers_that_see_the_same_loads_do_not_herd():
    chosen = collections.Counter()
    for seed in range(40):
        router = Router([node() for _ in range(4)], seed=seed)
        for index, view in enumerate(router.decoders):
            view.ledger.observe(Backlog(20 + (index > 0), 4000), 0)
        chosen[router.decoders.index(router.plan(demand(200)).decode)] += 1
    assert (len(chosen) > 2, max(chosen.values()) < 30) == (True, True)


def test_abandoned_requests_leave_nothing_on_the_books():
    router = Router([node(), node()], [node()])
    bookings = [router.place(demand(100 + index, choices=1 + index % 3, tpot=9)) for index in range(100)]
    for index, booking in enumerate(bookings):
        if index % 2:
            booking.add_tokens(3)
        booking.end_choices(1)
        booking.end_choices(booking.choices)
    for ledger in (view.ledger for view in router.decoders + router.prefillers):
        assert (ledger.sequences, ledger.context, ledger.queued_seconds, ledger.tpot) == (0, 0, 0, math.inf)
        assert (ledger.own_unstarted, ledger.last_start) == (0, 0)


def test_what_would_miss_is_refused_with_the_reason_and_a_time():
    with pytest.raises(Overloaded, match="time to first token") as refusal:
        Router([node()]).place(demand(5000, ttft=1))
    assert (refusal.value.status, refusal.value.code, refusal.value.retry_after) == (429, "ttft_slo", 5)
    router = Router([node()])
    assert router.fill(tpot=0.05)[1].code == "tpot_slo"
    assert router.fill()[1].code == "others_slo"


def test_prompts_that_wait_for_a_prefill_node_do_not_count_as_answers():
    router = Router([node()], [node()])
    # The decode node keeps this TPOT for 24 answers at once, and each ends before the next has its prompt.
    plans = [router.place(demand(500, mode="remote", answer_tokens=10, tpot=0.05)).plan for _ in range(60)]
    assert max(plan.tpot for plan in plans) < 0.02


def test_with_no_slo_only_a_full_queue_refuses():
    placed, refusal = Router([node()]).fill()
    assert (placed, refusal.code) == (4096, "queue_full")


def test_a_lower_priority_is_shed_first():
    router = Router([node()])
    router.answering(1, tpot=0.05)
    assert router.fill(tpot=0.05, priority=1)[0] > 20
    assert router.fill(tpot=0.05)[0] > 5


def test_one_tenant_cannot_starve_another():
    router = Router([node()])
    router.place(demand(16), "modest").end_choices(1)
    router.fill("greedy", tpot=0.05, priority=-9)
    assert router.fill("modest", tpot=0.05)[0] > 5

    router = Router([node()])
    router.place(demand(16), "modest").end_choices(1)
    backlog = [router.place(demand(1000), "greedy") for _ in range(30)]
    assert backlog[-1].plan.ttft > 30 > 8 > router.place(demand(1000), "modest").plan.ttft


def test_a_tenant_that_fills_the_queue_leaves_room_for_each_of_the_next():
    router = Router([node()])
    admitted = [router.fill(tenant, choices=128)[0] for tenant in "abc"]
    assert admitted[0] == 32
    assert min(admitted) > 1
    assert router.placer.admission.queue_room("a", router.decoders) == 0
    assert router.place(demand(16), "d").choices == 1


def test_a_new_tenant_is_admitted_within_its_slo_behind_another_tenants_backlog():
    router = Router([node()])
    for _ in range(30):
        router.place(demand(1000, choices=16, answer_tokens=5000, priority=-1), "patient")
    assert router.place(demand(200, ttft=5), "interactive", now=11).plan.ttft < 5


@pytest.mark.parametrize("limit", [{"ttft": 0.005}, {"tpot": 0.005}])
def test_a_refusal_quotes_the_limit_that_was_asked_for(limit):
    router = Router([node()])
    router.answering(1)
    with pytest.raises(Overloaded, match="over its SLO of 5 ms"):
        router.place(demand(100, waited=0.004, **limit))


def test_late_first_tokens_make_the_router_cautious_for_a_while():
    caution = TtftMargin()
    for _ in range(5):
        caution.learn(False, now=1)
    assert (caution.share(1), caution.share(1000)) == (pytest.approx(0.95**5), 1)


def test_one_tenants_tight_limit_does_not_shut_out_the_others():
    for tpot in (0.008, 0.0115):
        router = Router([node()])
        router.place(demand(16, tpot=tpot, sets_tpot=True), "exacting").add_tokens(1)
        assert router.fill("other")[0] > 5


def test_a_prefix_that_is_still_being_computed_is_waited_for_and_not_pulled():
    prefix, router = list(range(1, 251)), Router([node() for _ in range(4)])
    first, *later = (router.place(demand(4020, prefix), now=0.01 * index).plan for index in range(5))
    assert {(plan.kind, plan.decode) for plan in later} == {("local", first.decode)}
    assert min(plan.ttft for plan in later) > 0.9 * first.ttft


def test_a_lone_tenants_short_prompt_passes_its_long_ones():
    router = Router([node() for _ in range(4)])
    for _ in range(4):
        router.place(demand(8000), "only")
    assert router.place(demand(20), "only").plan.ttft < 0.5


def test_no_priority_makes_another_tenants_prompt_late():
    router = Router([node()])
    router.place(demand(4000, ttft=4.4), "first")
    with pytest.raises(Overloaded):
        router.place(demand(1000, ttft=2, priority=-1), "second")


def test_caution_spares_other_tenants_and_idle_nodes():
    router = Router([node()])
    for _ in range(20):
        router.placer.learn_ttft("late", seconds=2, limit=1, now=0)
    for _ in range(2):
        router.place(demand(1600, ttft=2), "late").end_choices(1)
    router.answering(1)
    with pytest.raises(Overloaded):
        router.place(demand(1600, ttft=2), "late", now=20)
    assert router.place(demand(1600, ttft=2), "other", now=40).plan.ttft > 1.5


def test_a_queue_too_long_to_list_is_counted_once():
    router = Router([view := node()])
    for _ in range(200):
        router.place(demand(1000))
    queue, booked = view.ledger.queue_at(0, 1, 0), view.ledger.queued_seconds
    rest = queue[128]._replace(seconds=sum(entry.seconds for entry in queue[128:]), reservation_id=0)
    view.ledger.observe(Backlog(200, 200_000, queue=[*queue[:128], rest]), 0)
    assert view.ledger.queued_seconds == pytest.approx(booked)


def test_a_new_node_is_tried_however_slow_its_calibration_was():
    pool, own = [node(), node()], [StepTime(base=1, per_token=1), MODEL]
    for proofs, expected in (((False, True), [MODEL, MODEL]), ((True, True), own), ((False, False), own)):
        pool[0].is_proven, pool[1].is_proven = proofs
        assert trusted_models(pool, own) == expected


def test_a_prompt_in_its_last_step_cannot_be_passed():
    for tokens, waits in ((500, 0.41), (5000, 0.26)):
        router = Router([node()])
        router.place(demand(tokens))
        for priority in (0, -1):
            assert router.plan(demand(32, priority=priority), now=0.1).ttft == pytest.approx(waits + 0.05, abs=0.02)


def test_blocks_that_will_not_come_are_not_counted_on():
    for is_off, is_abandoned, cached_tokens in ((False, False, 992), (True, False, 0), (False, True, 0)):
        router, wanted = Router([node()]), demand(1000)
        router.decoders[0].cache.is_disabled = is_off
        booking = router.place(wanted)
        if is_abandoned:
            booking.end_choices(1)
        assert router.plan(wanted).computing.cached_tokens == cached_tokens


def test_blocks_stay_expected_while_another_prompt_will_bring_them():
    router, wanted = Router([node()]), demand(1000)
    first, _ = router.place(wanted), router.place(wanted)
    first.end_choices(1)
    assert router.plan(wanted).computing.cached_tokens == 992


def holding(*adapters, **report):
    view = node()
    view.adapters.observe(pb.Adapters(resident=adapters, load_seconds=0.01, **report), 0)
    return view


def test_a_node_that_has_the_adapter_is_preferred_until_it_is_too_busy():
    router = Router([holding("other") for _ in range(7)] + [holding("red")], [holding(), holding("red")])
    plan = router.plan(demand(200, adapter="red", mode="remote"))
    assert (plan.decode, plan.prefill) == (router.decoders[-1], router.prefillers[-1])
    shares = router.shares(demand(200, adapter="red", mode="local") for _ in range(40))
    assert shares[-1] == max(shares) < 40


def test_an_adapter_is_loaded_where_a_slot_is_free_and_its_next_request_follows():
    router = Router([holding("a", all_in_use=True), holding("b")])
    router.answering(4)
    assert router.shares(demand(16, adapter="new") for _ in range(2)) == [0, 2]
