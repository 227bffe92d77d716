"""How a router divides the nodes that run with `--role auto` between the pools."""

import dataclasses

import pytest

from common_engine.scheduler.backlog import Backlog
from common_engine.scheduler.step_time import StepTime
from router.placement.admission import Overloaded
from router.placement.roles import RoleBalancer, nodes_to_drain
from tests.support.placement import Router, make_request, node

TPOT = 0.05
# At that TPOT and with these costs, a node decodes a batch of 34 in 44 ms.
TOKENS_PER_NODE_SECOND = 34 / 0.044


def auto_nodes(*roles):
    nodes = [node() for _ in roles]
    for view, role in zip(nodes, roles, strict=True):
        view.auto_role = role
    return nodes


class Pools:
    """Nodes whose reports show so many nodes' worth of prefill and of decode."""

    def __init__(self, nodes, mode="remote", fixed_prefill=()):
        self.nodes = nodes
        self._prefill_nodes = [view for view in nodes if view.auto_role] + list(fixed_prefill)
        self._balancer = RoleBalancer(TPOT, mode)
        self._now = 0

    def run(self, prefill, decode, seconds=30):
        """Returns the size of the prefill pool after each second."""
        sizes = []
        load = self.nodes[-1].load
        for _ in range(seconds):
            self._now += 1
            report = Backlog(
                total_prefill_seconds=load.report.total_prefill_seconds + prefill,
                total_output_tokens=load.report.total_output_tokens + round(decode * TOKENS_PER_NODE_SECOND),
            )
            load.observe(report, self._now)
            self._balancer.update(self.nodes, self._prefill_nodes, self._now)
            sizes.append(sum(view.auto_role == "prefill" for view in self.nodes))
        return sizes


def test_the_pools_follow_the_shares_of_the_work_within_seconds():
    pools = Pools(auto_nodes(*["decode"] * 8))
    assert pools.run(prefill=3, decode=1, seconds=5)[-1] == 6
    assert pools.run(prefill=1, decode=3, seconds=10)[-1] in (2, 3)
    assert pools.run(prefill=4, decode=0)[-1] == 7


def test_a_load_between_two_ratios_does_not_flap_and_an_idle_cluster_keeps_its_roles():
    pools = Pools(auto_nodes(*["decode"] * 8))
    pools.run(prefill=1.75, decode=2.25)
    sizes = [size for prefill in (1.6, 1.9) * 10 for size in pools.run(prefill, 4 - prefill, seconds=3)]
    assert len(set(sizes + pools.run(prefill=0, decode=0, seconds=100))) == 1


@pytest.mark.parametrize(("base", "size"), [(0.01, 1), (0.04, 2)])
def test_decode_comes_first_only_where_decode_nodes_prefill_quickly(base, size):
    nodes = auto_nodes("prefill", "decode", "decode")
    for view in nodes:
        view.step_time = StepTime(base=base, per_token=0.001, per_context=1e-6)
    pools = Pools(nodes, mode="auto")
    # A node with the larger fixed cost decodes a batch of 4, and not of 34.
    assert pools.run(prefill=2.1, decode=0.9 if base == 0.01 else 0.9 * 4 / 34)[-1] == size
    assert pools.run(prefill=0, decode=0.1)[-1] == 0


def test_the_prefill_pool_takes_no_node_that_the_running_streams_need():
    pools = Pools(auto_nodes(*["decode"] * 8))
    pools.run(prefill=0, decode=5)
    assert pools.run(prefill=20, decode=5)[-1] == 2


def test_requests_that_are_shed_for_their_tpot_count_as_decode_work():
    pools = Pools(auto_nodes(*["decode"] * 4))
    assert pools.run(prefill=2.4, decode=0.8)[-1] == 3
    for _ in range(10):
        pools.nodes[-1].load.shed_output_tokens += 1.5 * TOKENS_PER_NODE_SECOND
        sizes = pools.run(prefill=2.4, decode=0.8, seconds=1)
    assert sizes == [2]


def test_nodes_with_a_fixed_role_count_but_stay():
    with_prefill_node = Pools(auto_nodes("decode", "decode", "decode"), fixed_prefill=[node()])
    assert with_prefill_node.run(prefill=1, decode=1)[-1] == 1
    with_decode_node = Pools(auto_nodes("decode", None))
    assert with_decode_node.run(prefill=1, decode=0)[-1] == 1
    assert with_decode_node.nodes[1].auto_role is None


@pytest.mark.parametrize(("mode", "prefill", "size"), [("local", 2, 0), ("remote", 0, 1)])
def test_a_forced_placement_has_the_pools_that_it_needs(mode, prefill, size):
    assert Pools(auto_nodes("prefill", "decode", "decode"), mode).run(prefill, decode=1)[-1] == size


def test_data_parallel_ranks_change_their_role_together():
    nodes = auto_nodes(*["decode"] * 6)
    for index, view in enumerate(nodes):
        view.dp_peers = [nodes[index ^ 1]]
    Pools(nodes).run(prefill=1, decode=2)
    assert [view.auto_role for view in nodes] == ["prefill"] * 2 + ["decode"] * 4


@pytest.mark.parametrize("has_queue", [False, True])
def test_a_prefill_node_decodes_a_request_that_would_be_shed_if_it_is_idle(has_queue):
    nodes = auto_nodes("prefill", "decode")
    router = Router(nodes, nodes)
    router.start_decoding(60)
    assert nodes[0].load.num_sequences == 0
    request = make_request(16, tpot=TPOT)
    if has_queue:
        router.place(make_request(2000, mode="remote"))
        assert nodes[0].has_queued_prompts
        with pytest.raises(Overloaded):
            router.place(request)
        assert nodes[1].load.shed_output_tokens == 100
    else:
        placement = router.place(request).placement
        assert (placement.decode, placement.reason) == (nodes[0], "idle_prefill_node")


def test_the_last_nodes_decode_whatever_their_role():
    nodes = auto_nodes("prefill")
    assert Router(nodes, nodes).place(make_request(2000)).placement.decode is nodes[0]


def test_streams_leave_the_emptiest_prefill_node_first_and_only_for_a_node_with_room():
    nodes = auto_nodes("prefill", "prefill", "prefill", "decode")
    for view, num_sequences in zip(nodes, (5, 2, 0, 1), strict=True):
        view.load.add_sequences(num_sequences, 16 * num_sequences, TPOT)
    assert nodes_to_drain(nodes) == [nodes[1], nodes[0]]
    placer = Router(nodes, nodes).placer
    stream = dataclasses.replace(make_request(100, tpot=TPOT), is_resumed=True)
    assert placer.has_room(stream, nodes[3:], nodes[1], now=0)
    nodes[3].load.add_sequences(40, 640, TPOT)
    assert not placer.has_room(stream, nodes[3:], nodes[1], now=0)


def test_a_stream_that_leaves_a_prefill_node_never_lands_on_one():
    nodes = auto_nodes("prefill", "decode")
    router = Router(nodes, nodes)
    router.start_decoding(60)
    assert router.place(make_request(16, tpot=TPOT, is_resumed=True)).placement.decode is nodes[1]


def test_a_request_that_is_shed_for_a_full_batch_counts_as_decode_work():
    router = Router([node(max_num_seqs=8)], [node()])
    router.start_decoding(16)
    with pytest.raises(Overloaded):
        router.place(make_request(200, ttft=1))
    assert router.decode_nodes[0].load.shed_output_tokens == 100
    assert not any(view.load.shed_prefill_seconds for view in router.decode_nodes + router.prefill_nodes)


def test_a_router_gives_way_to_another_that_still_decodes_on_its_last_prefill_node():
    pools = Pools(auto_nodes("prefill", "prefill", "decode", "decode"))
    pools.run(prefill=1, decode=1)
    assert pools.run(prefill=0.75, decode=1.25)[-1] == 2
    pools.nodes[1].load.observe(Backlog(sequences=3, context=3), 60)
    assert pools.run(prefill=0.75, decode=1.25)[-1] == 1
