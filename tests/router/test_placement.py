import collections
import dataclasses
import math

import pytest

from common_engine.protocol import node_pb2 as pb
from common_engine.scheduler.backlog import Backlog
from common_engine.scheduler.step_time import StepTime
from router.placement.admission import Overloaded, TtftMargin
from router.placement.encoding import MediaPlacement, choose_sources
from router.placement.node_view import poll_interval
from router.placement.prefix_index import StoreIndex
from router.placement.step_times import merge_similar, placement_step_times
from tests.support.placement import MODEL, Router, make_request, node

SLOW_MODEL = StepTime(base=1, per_token=1)


def encoding_node(seconds_per_token):
    view = node()
    view.encoder.seconds_per_token = seconds_per_token
    return view


def test_the_predicted_ttft_counts_an_image_until_it_is_encoded_or_its_kv_is_cached():
    decode = encoding_node(0.01)
    router = Router([decode])
    image = MediaPlacement(key=1, end=320, num_tokens=300)

    def encoding_seconds(prefix=(), now=0):
        media = choose_sources([image], [decode], [], now)
        return (
            router.choose(make_request(400, prefix, media=media), now).ttft
            - router.choose(make_request(400, prefix), now).ttft
        )

    assert encoding_seconds() == pytest.approx(3)
    decode.cache.apply(pb.CacheUpdate(keys=range(20), tiers=b"\1" * 20), 0)
    assert encoding_seconds(prefix=range(20)) == 0
    router.place(make_request(400, media=[image]))
    assert encoding_seconds(now=1) == pytest.approx(2)
    assert encoding_seconds(now=4) == 0


def test_images_go_to_the_node_that_has_them_or_else_to_the_encode_node_that_finishes_first():
    slow, fast, holder = encoding_node(0.025), encoding_node(0.01), encoding_node(1)
    holder.encoder.cache.apply(pb.CacheUpdate(keys=[9], tiers=b"\1"), 0)
    images = [MediaPlacement(key, end=0, num_tokens=100) for key in (1, 2, 1, 3, 9)]
    chosen = choose_sources(images, [slow, fast, holder], [slow, fast], 0)
    assert [(each.source, each.ready_in) for each in chosen] == [
        (fast, 1),
        (fast, 2),
        (fast, 1),
        (slow, 2.5),
        (holder, 0),
    ]


def test_a_prompt_is_disaggregated_only_when_that_helps():
    router = Router([node()], [node()])
    assert router.choose(make_request(2000)).kind == "local"
    router.start_decoding(10)
    assert router.choose(make_request(2000)).kind == "remote"
    assert router.choose(make_request(2000, mode="local")).kind == router.choose(make_request(10)).kind == "local"


def test_the_cheapest_placement_loses_to_one_that_meets_the_slo():
    router = Router([node()], [node()])
    router.start_decoding(10)
    router.place(make_request(3000, ttft=3.5))
    assert router.choose(make_request(2000)).kind == "remote"
    placement = router.choose(make_request(2000, ttft=3))
    assert placement.kind == "local"
    assert placement.reason == "keeps_slo"
    assert placement.ttft < 3


def test_a_placement_that_would_be_shed_loses_to_a_costlier_one():
    router = Router([node()], [node()])
    router.start_decoding(30, now=-60)
    router.place(make_request(1000, ttft=1.2))
    cheapest = router.choose(make_request(2000))
    assert cheapest.kind == "remote"
    assert router.place(make_request(2000, ttft=cheapest.ttft / 0.97)).placement.kind == "local"


def test_a_short_prompt_goes_ahead_unless_that_makes_a_long_one_late():
    relaxed = Router([node()])
    tight = Router([node()])
    relaxed.place(make_request(4000, ttft=10))
    tight.place(make_request(4000, ttft=4.3))
    assert relaxed.choose(make_request(200, ttft=10)).ttft < 0.6
    assert 4 < tight.choose(make_request(200, ttft=10)).ttft < 5


@pytest.mark.parametrize("others", [1, 300])
def test_the_node_with_the_prefix_is_found(others):
    prefix = list(range(1, 101))
    holder = node(cached=prefix)
    router = Router([node(cached=prefix[:3]) for _ in range(others)] + [holder])
    placement = router.choose(make_request(2000, prefix))
    assert placement.decode is holder
    assert placement.kind == "local"
    assert placement.prefill_estimate.num_cached_tokens == 1600


@pytest.mark.parametrize(("block_seconds", "kind"), [(1e-4, "peer"), (0.1, "local")])
def test_a_hot_prefix_spreads_and_is_fetched_only_if_that_is_faster(block_seconds, kind):
    prefix = list(range(1, 32))
    cold = node(block_seconds=block_seconds)
    router = Router([node(cached=prefix), cold])
    placements = [router.place(make_request(520, prefix, expected_output_tokens=1000)).placement for _ in range(16)]
    on_cold = [placement for placement in placements if placement.decode is cold]
    assert placements[0].decode is not cold
    assert on_cold[0].kind == kind
    assert 6 <= len(on_cold) <= 8


def test_the_store_counts_as_a_source_and_its_index_is_bounded():
    store = StoreIndex()
    store.add(range(1, 101), capacity=150)
    assert Router([node()], store=store).choose(make_request(2000, range(1, 101))).kind == "store"
    store.add(range(1000, 1150), capacity=150)
    assert Router([node()], store=store).choose(make_request(2000, range(1, 101))).kind == "local"


def test_equal_nodes_get_equal_shares_and_unequal_nodes_do_not():
    near = MODEL.scaled(1.15)
    slow = MODEL.scaled(3)
    assert merge_similar([MODEL, near, slow]) == [MODEL, MODEL, slow]
    assert Router([node(), node()]).shares(make_request(200) for _ in range(16)) == [8, 8]
    fast_share, slow_share = Router([node(), node(slow)]).shares(make_request(200) for _ in range(100))
    assert 2.5 < fast_share / slow_share < 4.5


def test_routers_that_see_the_same_loads_do_not_herd():
    chosen = collections.Counter()
    for seed in range(40):
        router = Router([node() for _ in range(4)], seed=seed)
        for index, view in enumerate(router.decode_nodes):
            view.load.observe(Backlog(20, 4100 if index else 4000), 0)
        chosen[router.decode_nodes.index(router.choose(make_request(200)).decode)] += 1
    assert len(chosen) > 2
    assert max(chosen.values()) < 30


def test_abandoned_requests_leave_no_load_reserved():
    router = Router([node(), node()], [node()])
    reservations = [router.place(make_request(100 + index, num_choices=1 + index % 3, tpot=9)) for index in range(100)]
    for index, reservation in enumerate(reservations):
        if index % 2:
            reservation.add_tokens(3)
        reservation.end_choices(1)
        reservation.end_choices(reservation.num_choices)
    for view in router.decode_nodes + router.prefill_nodes:
        load = view.load
        assert (load.num_sequences, load.num_context_tokens, load.queued_seconds) == (0, 0, 0)
        assert (load.num_own_unstarted, load.last_start_at) == (0, 0)
        assert load.strictest_tpot == math.inf


def test_a_request_that_would_miss_its_slo_is_shed_with_a_reason_and_a_retry_time():
    with pytest.raises(Overloaded, match="time to first token") as refusal:
        Router([node()]).place(make_request(5000, ttft=1))
    assert (refusal.value.status, refusal.value.code, refusal.value.retry_after) == (429, "ttft_slo", 5)
    router = Router([node()])
    assert router.fill(tpot=0.05)[1].code == "tpot_slo"
    assert router.fill()[1].code == "others_slo"


def test_prompts_that_wait_for_a_prefill_node_do_not_count_as_decoding():
    router = Router([node()], [node()])
    # The decode node meets this TPOT for 24 sequences at once, and each finishes before the next is prefilled.
    placements = [
        router.place(make_request(500, mode="remote", expected_output_tokens=10, tpot=0.05)).placement
        for _ in range(60)
    ]
    assert max(placement.tpot for placement in placements) < 0.02


def test_with_no_slo_only_a_full_queue_refuses():
    placed, refusal = Router([node()]).fill()
    assert (placed, refusal.code) == (4096, "queue_full")


def test_a_lower_priority_is_shed_first():
    router = Router([node()])
    router.start_decoding(1, tpot=0.05)
    assert router.fill(tpot=0.05, priority=1)[0] > 20
    assert router.fill(tpot=0.05)[0] > 5


def test_one_tenant_cannot_starve_another():
    router = Router([node()])
    router.place(make_request(16), "modest").end_choices(1)
    router.fill("greedy", tpot=0.05, priority=-9)
    assert router.fill("modest", tpot=0.05)[0] > 5

    router = Router([node()])
    router.place(make_request(16), "modest").end_choices(1)
    backlog = [router.place(make_request(1000), "greedy") for _ in range(30)]
    assert backlog[-1].placement.ttft > 30 > 8 > router.place(make_request(1000), "modest").placement.ttft


def test_the_tenant_that_is_over_its_weighted_share_is_shed_first():
    router = Router([node()])
    for tenant, weight, count in [("heavy", 3, 6), ("light", 1, 3)]:
        for _ in range(count):
            router.place(make_request(16, tenant_weight=weight), tenant).add_tokens(1)
    admission = router.placer.admission
    assert admission.set_margins(make_request(16, tenant="light"), 1, 0, now=0).is_shed_first
    assert not admission.set_margins(make_request(16, tenant="heavy", tenant_weight=3), 1, 0, now=0).is_shed_first


def test_a_tenant_that_fills_the_queue_leaves_room_for_each_of_the_next():
    router = Router([node()])
    admitted = [router.fill(tenant, num_choices=128)[0] for tenant in "abc"]
    assert admitted[0] == 32
    assert min(admitted) > 1
    assert router.placer.admission.queue_room("a", router.decode_nodes) == 0
    assert router.place(make_request(16), "d").num_choices == 1


def test_a_new_tenant_is_admitted_within_its_slo_behind_another_tenants_backlog():
    router = Router([node()])
    for _ in range(30):
        router.place(make_request(1000, num_choices=16, expected_output_tokens=5000, priority=-1), "patient")
    assert router.place(make_request(200, ttft=5), "interactive", now=11).placement.ttft < 5


@pytest.mark.parametrize("limit", [{"ttft": 0.005}, {"tpot": 0.005}])
def test_a_refusal_quotes_the_limit_that_was_asked_for(limit):
    router = Router([node()])
    router.start_decoding(1)
    with pytest.raises(Overloaded, match="over its SLO of 5 ms"):
        router.place(make_request(100, waited=0.004, **limit))


def test_late_first_tokens_widen_the_ttft_margin_for_a_while():
    margin = TtftMargin()
    for _ in range(5):
        margin.observe(met_slo=False, now=1)
    assert margin.scale(now=1) == pytest.approx(0.95**5)
    assert margin.scale(now=1000) == 1


def test_one_tenants_tight_limit_does_not_shut_out_the_others():
    for tpot in (0.008, 0.0115):
        router = Router([node()])
        router.place(make_request(16, tpot=tpot, has_custom_tpot=True), "exacting").add_tokens(1)
        assert router.fill("other")[0] > 5


def test_a_prefix_that_is_still_being_computed_is_waited_for_and_not_fetched():
    prefix = list(range(1, 251))
    router = Router([node() for _ in range(4)])
    first, *later = (router.place(make_request(4020, prefix), now=0.01 * index).placement for index in range(5))
    assert {(placement.kind, placement.decode) for placement in later} == {("local", first.decode)}
    assert min(placement.ttft for placement in later) > 0.9 * first.ttft


def test_a_lone_tenants_short_prompt_overtakes_its_long_ones():
    router = Router([node() for _ in range(4)])
    for _ in range(4):
        router.place(make_request(8000), "only")
    assert router.place(make_request(20), "only").placement.ttft < 0.5


def test_no_priority_makes_another_tenants_prompt_late():
    router = Router([node()])
    router.place(make_request(4000, ttft=4.4), "first")
    with pytest.raises(Overloaded):
        router.place(make_request(1000, ttft=2, priority=-1), "second")


def test_the_ttft_margin_spares_other_tenants_and_idle_nodes():
    router = Router([node()])
    for _ in range(20):
        router.placer.observe_ttft("late", seconds=2, limit=1, now=0)
    for _ in range(2):
        router.place(make_request(1600, ttft=2), "late").end_choices(1)
    router.start_decoding(1)
    # A prompt that waits for no other needs no margin.
    router.place(make_request(1000, ttft=2), "late", now=20)
    with pytest.raises(Overloaded):
        router.place(make_request(1000, ttft=2.6), "late", now=20)
    assert router.place(make_request(1000, ttft=2.6), "other", now=20).placement.ttft > 2


def test_a_queue_too_long_to_list_is_counted_once():
    view = node()
    router = Router([view])
    for _ in range(200):
        router.place(make_request(1000))
    queue = view.load.advance_queue(now=0, speed=1, chunk_seconds=0)
    reserved = view.load.queued_seconds
    rest = queue[128]._replace(seconds=sum(entry.seconds for entry in queue[128:]), reservation_id=0)
    view.load.observe(Backlog(200, 200_000, queue=[*queue[:128], rest]), 0)
    assert view.load.queued_seconds == pytest.approx(reserved)


def test_a_report_that_arrives_late_does_not_queue_a_finished_prompt_again():
    view = node()
    router = Router([view])
    finished = router.place(make_request(1000))
    waiting = router.place(make_request(500))
    report = Backlog(2, 1500, queue=list(view.load.advance_queue(now=0, speed=1, chunk_seconds=0)))
    finished.add_tokens(1)
    view.load.observe(report, 0)
    assert view.load.num_queued_prompts == 1
    assert view.load.queued_seconds == pytest.approx(waiting.placement.prefill_estimate.compute_seconds)


@pytest.mark.parametrize(
    ("measured", "expected"),
    [((False, True), [MODEL, MODEL]), ((True, True), [SLOW_MODEL, MODEL]), ((False, False), [SLOW_MODEL, MODEL])],
)
def test_a_new_node_is_tried_however_slow_its_calibration_was(measured, expected):
    pool = [node(), node()]
    for view, is_measured in zip(pool, measured, strict=True):
        view.is_measured = is_measured
    assert placement_step_times(pool, [SLOW_MODEL, MODEL]) == expected


def test_a_prompt_in_its_last_step_cannot_be_overtaken():
    for num_tokens, wait in ((500, 0.41), (5000, 0.33)):
        router = Router([node()])
        router.place(make_request(num_tokens))
        for priority in (0, -1):
            assert router.choose(make_request(32, priority=priority), now=0.1).ttft == pytest.approx(
                wait + 0.05, abs=0.02
            )


def test_blocks_that_will_not_come_are_not_counted_on():
    for is_disabled, is_abandoned, cached_tokens in ((False, False, 992), (True, False, 0), (False, True, 0)):
        router = Router([node()])
        request = make_request(1000)
        router.decode_nodes[0].cache.is_disabled = is_disabled
        reservation = router.place(request)
        if is_abandoned:
            reservation.end_choices(1)
        assert router.choose(request).prefill_estimate.num_cached_tokens == cached_tokens


def test_blocks_stay_expected_while_another_prompt_will_bring_them():
    router = Router([node()])
    request = make_request(1000)
    first = router.place(request)
    router.place(request)
    first.end_choices(1)
    assert router.choose(request).prefill_estimate.num_cached_tokens == 992


def node_with_adapters(*adapters, **report):
    view = node()
    view.adapters.observe(pb.Adapters(resident=adapters, load_seconds=0.01, **report), 0)
    return view


def test_a_node_that_has_the_adapter_is_preferred_until_it_is_too_busy():
    router = Router(
        [node_with_adapters("other") for _ in range(7)] + [node_with_adapters("red")],
        [node_with_adapters(), node_with_adapters("red")],
    )
    placement = router.choose(make_request(200, adapter="red", mode="remote"))
    assert (placement.decode, placement.prefill) == (router.decode_nodes[-1], router.prefill_nodes[-1])
    shares = router.shares(make_request(200, adapter="red", mode="local") for _ in range(40))
    assert shares[-1] == max(shares) < 40


def test_an_adapter_is_loaded_where_a_slot_is_free_and_its_next_request_follows():
    router = Router([node_with_adapters("a", all_in_use=True), node_with_adapters("b")])
    router.start_decoding(4)
    assert router.shares(make_request(16, adapter="new") for _ in range(2)) == [0, 2]


def data_parallel_group(size):
    ranks = [node() for _ in range(size)]
    for rank in ranks:
        rank.dp_peers = [other for other in ranks if other is not rank]
    return ranks


@pytest.mark.parametrize("mode", ["local", "remote"])
def test_the_ranks_of_a_group_get_equal_shares(mode):
    router = Router(data_parallel_group(4), [node()])
    assert router.shares(make_request(100, mode=mode, expected_output_tokens=6) for _ in range(40)) == [10] * 4


def test_a_ranks_tpot_is_that_of_the_fullest_rank_in_its_group():
    full, empty = data_parallel_group(2)
    Router([full]).start_decoding(50)
    in_group = Router([empty]).choose(make_request(16))
    assert in_group.tpot == pytest.approx(full.decode_step_seconds())
    assert in_group.tpot > 4 * Router([node()]).choose(make_request(16)).tpot


def test_a_prompt_goes_to_a_prefill_node_when_it_would_stall_the_other_ranks():
    busy, idle = data_parallel_group(2)
    prefill = node(block_seconds=1e-3)
    idle.capacity = prefill.capacity
    router = Router([idle], [prefill])
    assert router.choose(make_request(2000)).kind == "local"
    Router([busy]).start_decoding(20)
    assert router.choose(make_request(2000)).kind == "remote"


def test_a_pipeline_decodes_in_smaller_steps_and_prefills_several_chunks_at_once():
    plain, pipeline = node(), node()
    pipeline.pp_size = 4
    ttfts = [
        [Router([view]).choose(make_request(num_tokens)).ttft for view in (plain, pipeline)]
        for num_tokens in (256, 51200)
    ]
    assert ttfts[0][1] == pytest.approx(ttfts[0][0])
    assert ttfts[1][1] == pytest.approx(ttfts[1][0] * 103 / 400, rel=0.01)
    Router([plain]).start_decoding(10)
    Router([pipeline]).start_decoding(40)
    assert pipeline.decode_step_seconds() == pytest.approx(plain.decode_step_seconds())


def test_a_short_prompt_is_admitted_beside_decodes_that_leave_time_for_only_a_few_tokens():
    router = Router([node(StepTime(base=0.04, per_token=1e-4))])
    router.start_decoding(50, now=-60, tpot=0.05)
    assert router.choose(make_request(8, ttft=1, tpot=0.05)).ttft < 0.3


def test_a_router_polls_more_often_once_another_has_sequences_on_its_nodes():
    router = Router([node() for _ in range(4)])
    router.start_decoding(1)
    assert poll_interval(router.decode_nodes) == 0.5
    router.decode_nodes[0].load.observe(Backlog(5, 80), 0)
    assert poll_interval(router.decode_nodes) == 0.1
    assert poll_interval(router.decode_nodes * 100) == 0.5


def test_accepted_drafts_lower_the_predicted_tpot_and_admit_more_requests():
    reads_weights = StepTime(base=0.04, per_token=0.0005)
    speculating = dataclasses.replace(
        reads_weights, drafts_per_decode=2, accepted_per_decode=1.5, drafting_seconds=0.005
    )
    never_right = dataclasses.replace(speculating, accepted_per_decode=0.01)
    tpots = [Router([node(model)]).choose(make_request(16)).tpot for model in (reads_weights, speculating, never_right)]
    assert tpots == pytest.approx([0.0405, 0.0465 / 2.5, 0.0405])
    assert [Router([node(model)]).fill(tpot=0.05)[0] for model in (reads_weights, speculating)] == [15, 49]


def test_with_a_ttft_slo_a_prompt_goes_to_the_pool_that_is_further_from_its_limit():
    router = Router([node(StepTime(base=0.02, per_token=1e-4), max_num_seqs=32)], [node(StepTime(per_token=1e-4))])
    router.start_decoding(8, now=-60)
    for _ in range(3):
        router.place(make_request(12_000, mode="remote"))
    assert router.choose(make_request(12_000)).kind == "remote"
    placement = router.choose(make_request(12_000, ttft=8))
    assert (placement.kind, placement.reason) == ("local", "spares_pool")
