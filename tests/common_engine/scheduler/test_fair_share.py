import collections
import dataclasses
import itertools

import pytest

from common_engine.protocol.request import BACKGROUND_TENANT, SchedulingHints
from tests.support.fake_model import FakeModel, new_request, new_scheduler


class Node:
    def __init__(self, **settings):
        self.scheduler = new_scheduler(**{"num_blocks": 4096} | settings)
        self.model = FakeModel(self.scheduler)
        self.ids = itertools.count()
        self.now = 0

    def add(self, tenant, prompt_tokens=2, max_tokens=200, weight=1, **fields):
        request_id = next(self.ids)
        request = new_request([request_id] * prompt_tokens, max_tokens, **fields)
        self.scheduler.add_request(
            request_id,
            dataclasses.replace(request, hints=SchedulingHints(tenant=tenant, tenant_weight=weight)),
            now=self.now,
        )
        return request_id

    def run(self, steps):
        """Returns how many tokens each request got."""
        tokens = collections.Counter()
        for _ in range(steps):
            self.now += 0.01
            _, events = self.model.step(self.now)
            tokens.update(token.request_id for token in events)
        return tokens

    def running(self):
        return collections.Counter(sequence.hints.tenant for sequence in self.scheduler.running)


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 8}, {"max_num_seqs": 256, "num_blocks": 64}])
@pytest.mark.parametrize("own_priority", [0, 5])
def test_no_priority_stops_another_tenants_stream(scarce, own_priority):
    node = Node(**scarce | {"max_num_batched_tokens": 256})
    stream = node.add("b", priority=own_priority)
    node.run(3)
    flood = node.add("a", n=128, priority=-1)
    tokens = node.run(50)
    assert tokens[stream] == 50
    assert tokens[flood] > 200


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 8}, {"max_num_seqs": 256, "num_blocks": 64}])
def test_a_new_tenant_starts_at_once_on_a_node_that_another_has_filled(scarce):
    node = Node(**scarce | {"max_num_batched_tokens": 256})
    for _ in range(3):
        node.add("a", n=128)
    node.run(5)
    newcomer = node.add("b")
    assert node.run(20)[newcomer] == 20


def test_busy_tenants_get_equal_shares_and_a_lone_one_gets_the_whole_node():
    node = Node(max_num_seqs=12)
    for tenant in "abc":
        last = node.add(tenant, n=20)
        node.run(10)
    assert node.running() == {"a": 4, "b": 4, "c": 4}
    preemptions = node.scheduler.num_preemptions
    node.run(50)
    assert node.scheduler.num_preemptions == preemptions
    node.scheduler.abort_request(last)
    node.scheduler.abort_request(last - 1)
    node.run(30)
    assert node.running() == {"a": 12}


@pytest.mark.parametrize("priority", [0, -1])
def test_a_prompt_does_not_wait_for_another_tenants_backlog(priority):
    node = Node(max_num_seqs=256, max_num_batched_tokens=32)
    for _ in range(40):
        node.add("a", prompt_tokens=64, max_tokens=1, priority=priority)
    node.run(1)
    newcomer = node.add("b", prompt_tokens=64, max_tokens=1)
    assert node.run(6)[newcomer] == 1


def test_priority_still_orders_and_preempts_within_a_tenant():
    node = Node(max_num_seqs=4)
    other = node.add("b", n=2)
    node.add("a", n=2)
    node.add("a", prompt_tokens=100)
    node.run(3)
    urgent = node.add("a", prompt_tokens=20, priority=-1)
    tokens = node.run(10)
    assert (tokens[urgent], tokens[other]) == (10, 20)


def test_shares_follow_the_weights():
    node = Node(max_num_seqs=12)
    node.add("light", n=20)
    node.run(10)
    node.add("heavy", n=20, weight=3)
    node.run(20)
    assert node.running() == {"light": 3, "heavy": 9}


def test_the_rows_of_batches_get_only_what_is_left():
    node = Node(max_num_seqs=12)
    node.add(BACKGROUND_TENANT, n=20, priority=-1)
    node.run(10)
    assert node.running() == {BACKGROUND_TENANT: 12}
    node.add("live", n=12)
    node.run(20)
    assert node.running() == {"live": 12}
