import dataclasses

from common_engine.protocol.events import Failure, LoadAdapter, Token
from tests.support.fake_model import BLOCK, FakeModel, new_request, new_scheduler


class Loop:
    def __init__(self, **config):
        self.scheduler, self.model = new_scheduler(**config), FakeModel(config.get("window", 0))
        self.loads, self.tokens, self.failures = [], [], []

    def add(self, request_id, adapter="", prompt=(1, 2), max_tokens=4, priority=0):
        self.scheduler.add(request_id, dataclasses.replace(new_request(prompt, max_tokens, priority), adapter=adapter))

    def step(self, count=1, *, loads_end=True):
        for _ in range(count):
            while loads_end and self.loads:
                self.model.adapters[self.loads[0].slot] = self.loads[0].adapter
                self.scheduler.finish_load(self.loads.pop(0))
            plan = self.scheduler.schedule()
            self.loads += [event for event in plan.events if isinstance(event, LoadAdapter)]
            self.failures += [(event.request_id, event.status) for event in plan.events if isinstance(event, Failure)]
            events = self.scheduler.commit(plan, self.model.execute(plan.chunks))
            self.tokens += [event for event in events if isinstance(event, Token)]

    @property
    def served(self):
        return {token.request_id for token in self.tokens}


def test_others_go_on_while_an_adapter_loads():
    loop = Loop(adapter_slots=1)
    for request_id, adapter in enumerate(["a", "a", ""]):
        loop.add(request_id, adapter)
    loop.step(5, loads_end=False)
    assert (loop.served, len(loop.loads)) == ({2}, 1)
    loop.step()
    assert loop.served == {0, 1, 2}


def test_a_busy_adapter_cannot_keep_its_slot_from_one_that_waits():
    loop = Loop(adapter_slots=1)
    for request_id in range(12):
        loop.add(request_id, "rare" if request_id == 3 else "busy")
        loop.step()
    assert 3 in loop.served


def test_an_urgent_request_takes_the_slot_of_less_urgent_ones_which_go_on_later():
    loop = Loop(adapter_slots=2, num_blocks=40)
    for request_id, (adapter, priority) in enumerate([("kept", 0), ("idle", 1), ("idle", 1)]):
        loop.add(request_id, adapter, max_tokens=20, priority=priority)
    loop.step(4)
    loop.add(3, "urgent")
    loop.step(2)
    assert (3 in loop.served, loop.scheduler.adapters.resident) == (True, ["kept", "urgent"])
    loop.step(30)
    assert (len(loop.tokens), loop.scheduler.preemptions) == (64, 2)


def test_while_a_load_is_overdue_only_the_adapters_in_memory_are_served():
    loop = Loop(adapter_slots=2)
    loop.add(0, "here")
    loop.step(6)
    for request_id, adapter in enumerate(["hangs", "behind", "here"], 1):
        loop.add(request_id, adapter)
        loop.step(loads_end=False)
        loop.scheduler.give_up_on_loads("slow")
    loop.step(loads_end=False)
    assert (loop.failures, loop.served, len(loop.loads)) == ([(1, 503), (2, 503)], {0, 3}, 1)
    loop.add(4, "behind")
    loop.step(2)
    assert 4 in loop.served


def test_the_adapter_that_was_wanted_longest_ago_gives_way():
    loop = Loop(adapter_slots=2)
    for request_id, adapter in enumerate("abac"):
        loop.add(request_id, adapter)
        loop.step(6)
    assert (loop.scheduler.adapters.resident, loop.scheduler.adapters.loads) == (["a", "c"], 3)


def test_a_sequence_holds_only_its_window_and_leaves_its_prefix_for_the_next():
    loop, prompt, held = Loop(window=2 * BLOCK, num_blocks=12), [1, 2, 0] * 11, []
    loop.add(0, prompt=prompt, max_tokens=12)
    for _ in range(13):
        loop.step()
        held.append(loop.scheduler.pool.held)
    assert (max(held), held[-1]) == (3, 0)
    loop.add(1, prompt=[0] * 3 * BLOCK, max_tokens=1)  # this evicts some of it
    loop.step()
    loop.add(2, prompt=prompt, max_tokens=1)
    loop.step()
    assert loop.tokens[-1].cached_tokens == 32


def test_a_running_sequence_s_dropped_blocks_are_evicted_from_their_end():
    loop = Loop(window=BLOCK, num_blocks=12)
    loop.add(0, max_tokens=10 * BLOCK)
    loop.step(8 * BLOCK)
    pool, [sequence] = loop.scheduler.pool, loop.scheduler.running
    pool.allocate(pool.free - pool.cached + 2)
    assert len(pool.lookup(sequence.keys)) == sequence.dropped - 2 == 5
