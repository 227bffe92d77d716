from common_engine.protocol.request import BACKGROUND_TENANT, LIVE_TRAFFIC_SECONDS
from router.placement.spare_capacity import SpareCapacity
from tests.support.placement import Router, make_request, node

TPOT = 0.05


def quiet_node():
    view = node()
    view.has_live_traffic = False
    return view


def fill_with_rows(spare, view, now=0):
    router = Router([view])
    rows = []
    while spare.has_room(view, 1, 16, now):
        rows.append(router.place(make_request(16), BACKGROUND_TENANT, now))
        rows[-1].add_tokens(1)
    return rows


def test_rows_nearly_fill_a_quiet_node_and_yield_when_a_live_request_comes():
    spare = SpareCapacity(TPOT)
    view = quiet_node()
    rows = fill_with_rows(spare, view)
    assert len(rows) == 96
    assert not spare.must_yield(view, now=0)
    spare.note_live_request(now=0)
    while spare.must_yield(view, now=0):
        rows.pop().end_choices(1)
    assert 0.5 * TPOT < view.decode_step_seconds() <= 0.7 * TPOT
    assert not spare.has_room(view, 1, 16, now=0)
    assert spare.has_room(view, 1, 16, now=LIVE_TRAFFIC_SECONDS)


def test_beside_another_routers_traffic_rows_take_half_of_the_slo_or_at_most_double_a_step():
    for tpot, limit in [(TPOT, TPOT / 2), (float("inf"), 2 * node().decode_step_seconds(1))]:
        view = node()
        fill_with_rows(SpareCapacity(tpot), view)
        assert view.decode_step_seconds() <= limit < view.decode_step_seconds(2)


def test_beside_live_traffic_the_prefill_of_rows_takes_a_quarter_of_the_time():
    spare = SpareCapacity(TPOT)
    view = node()
    spare.note_row(view, prefill_seconds=1, now=0)
    assert not spare.has_room(view, 1, 16, now=3.9)
    assert spare.has_room(view, 1, 16, now=4)


def test_a_row_is_never_shed_and_is_no_rival_for_a_lone_keys_share():
    alone = Router([node()]).fill("team", tpot=TPOT)[0]
    router = Router([node()])
    router.place(make_request(16, tpot=1e-6), BACKGROUND_TENANT).end_choices(1)
    assert router.fill("team", tpot=TPOT)[0] == alone
