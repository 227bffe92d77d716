import dataclasses
import math

import pytest

from common_engine.protocol.block_keys import extend_keys, root_key
from common_engine.protocol.events import Failure, LoadAdapter, Token
from tests.support.fake_model import BLOCK, FakeModel, new_request, new_scheduler


class Loop:
    def __init__(self, **config):
        self.scheduler = new_scheduler(**config)
        self.model = FakeModel(self.scheduler)
        self.loads = []
        self.tokens = []
        self.failures = []

    def add(self, request_id, adapter="", prompt=(1, 2), max_tokens=4, priority=0):
        self.scheduler.add_request(
            request_id, dataclasses.replace(new_request(prompt, max_tokens, priority), adapter=adapter)
        )

    def step(self, count=1, *, loads_end=True):
        for _ in range(count):
            while loads_end and self.loads:
                self.model.adapters[self.loads[0].slot] = self.loads[0].adapter
                self.scheduler.finish_lora_load(self.loads.pop(0))
            _, events = self.model.step()
            self.loads += [event for event in events if isinstance(event, LoadAdapter)]
            self.failures += [(event.request_id, event.status) for event in events if isinstance(event, Failure)]
            self.tokens += [event for event in events if isinstance(event, Token)]

    @property
    def served(self):
        return {token.request_id for token in self.tokens}


def test_others_go_on_while_an_adapter_loads():
    loop = Loop(max_loras=1)
    for request_id, adapter in enumerate(["a", "a", ""]):
        loop.add(request_id, adapter)
    loop.step(5, loads_end=False)
    assert (loop.served, len(loop.loads)) == ({2}, 1)
    loop.step()
    assert loop.served == {0, 1, 2}


def test_a_busy_adapter_cannot_keep_its_slot_from_one_that_waits():
    loop = Loop(max_loras=1)
    for request_id in range(12):
        loop.add(request_id, "rare" if request_id == 3 else "busy")
        loop.step()
    assert 3 in loop.served


def test_an_urgent_request_takes_the_slot_of_less_urgent_ones_which_go_on_later():
    loop = Loop(max_loras=2, num_blocks=40)
    for request_id, (adapter, priority) in enumerate([("kept", 0), ("idle", 1), ("idle", 1)]):
        loop.add(request_id, adapter, max_tokens=20, priority=priority)
    loop.step(4)
    loop.add(3, "urgent")
    loop.step(2)
    assert (3 in loop.served, loop.scheduler.loras.resident) == (True, ["kept", "urgent"])
    loop.step(30)
    assert (len(loop.tokens), loop.scheduler.num_preemptions) == (64, 2)


def test_while_a_load_is_overdue_only_the_adapters_in_memory_are_served():
    loop = Loop(max_loras=2)
    loop.add(0, "here")
    loop.step(6)
    for request_id, adapter in enumerate(["hangs", "behind", "here"], 1):
        loop.add(request_id, adapter)
        loop.step(loads_end=False)
        loop.scheduler.fail_pending_lora_requests("slow")
    loop.step(loads_end=False)
    assert (loop.failures, loop.served, len(loop.loads)) == ([(1, 503), (2, 503)], {0, 3}, 1)
    loop.add(4, "behind")
    loop.step(2)
    assert 4 in loop.served


def test_the_adapter_that_was_wanted_longest_ago_yields():
    loop = Loop(max_loras=2)
    for request_id, adapter in enumerate("abac"):
        loop.add(request_id, adapter)
        loop.step(6)
    assert (loop.scheduler.loras.resident, loop.scheduler.loras.num_loads) == (["a", "c"], 3)


def test_a_sequence_holds_only_its_window_and_leaves_its_prefix_for_the_next():
    loop = Loop(windows=[2 * BLOCK], num_blocks=12)
    prompt = [1, 2, 0] * 11
    held = []
    loop.add(0, prompt=prompt, max_tokens=12)
    for _ in range(13):
        loop.step()
        held.append(loop.scheduler.kv_cache.block_pool.num_held)
    assert (max(held), held[-1]) == (3, 0)
    loop.add(1, prompt=[0] * 3 * BLOCK, max_tokens=1)  # this evicts some of it
    loop.step()
    loop.add(2, prompt=prompt, max_tokens=1)
    loop.step()
    assert loop.tokens[-1].cached_tokens == 32


def test_a_running_sequence_s_dropped_blocks_are_evicted_from_their_end():
    loop = Loop(windows=[BLOCK], num_blocks=12)
    loop.add(0, max_tokens=10 * BLOCK)
    loop.step(8 * BLOCK)
    block_pool = loop.scheduler.kv_cache.block_pool
    [sequence] = loop.scheduler.running
    block_pool.allocate(block_pool.num_free - block_pool.num_evictable + 2)
    assert len(block_pool.lookup(sequence.block_keys)) == sequence.blocks.num_skipped[0] - 2 == 5


def test_window_layers_hold_only_their_window_beside_full_attention_layers():
    loop = Loop(windows=[2 * BLOCK, 2 * BLOCK, 0])
    loop.add(0, prompt=[1] * 10 * BLOCK, max_tokens=9)
    loop.step(3)
    [sequence] = loop.scheduler.running
    assert (sequence.blocks.length, sequence.blocks.num_skipped) == (11, [0, 8, 8])
    assert loop.scheduler.kv_cache.block_pool.num_held == 11 + 3 + 3


def test_a_prefix_hit_is_the_longest_that_every_group_can_serve():
    def num_cached_tokens(evicted_window_block):
        loop = Loop(windows=[0, 2 * BLOCK])
        prompt = [1] * (7 * BLOCK + 1)
        loop.add(0, prompt=prompt, max_tokens=1)
        loop.step()
        keys = []
        extend_keys(keys, root_key("f", ""), prompt, BLOCK)
        block_pool = loop.scheduler.kv_cache.block_pool
        config = loop.scheduler.config.kv_cache
        others = [
            (group, index) for group in (0, 1) for index in range(7) if (group, index) != (1, evicted_window_block)
        ]
        kept = block_pool.lookup(config.key_in_group(keys[index], group) for group, index in others)
        block_pool.retain(kept)
        block_pool.release(block_pool.allocate(block_pool.num_free))
        block_pool.release(kept)
        loop.add(1, prompt=prompt, max_tokens=1)
        loop.step()
        return loop.tokens[-1].cached_tokens

    assert [num_cached_tokens(index) // BLOCK for index in range(7)] == [7, 7, 7, 7, 7, 5, 6]


def test_of_a_prompts_window_blocks_only_the_last_are_offloaded():
    loop = Loop(windows=[0, 2 * BLOCK], max_num_batched_tokens=BLOCK)
    loop.add(0, prompt=[1] * (10 * BLOCK + 1), max_tokens=1)
    loop.step(11)
    computed = [event for event in loop.scheduler.kv_cache.block_pool.take_events() if event.kind == "computed"]
    assert [event.should_offload for event in computed[0::2]] == [True] * 10
    assert [event.should_offload for event in computed[1::2]] == [False] * 7 + [True] * 3


def test_fetched_prompts_share_the_full_attention_blocks_of_a_prefix_whose_window_is_gone():
    scheduler = new_scheduler(num_blocks=128, windows=[0, BLOCK])
    system_prompt = [1] * 10 * BLOCK
    scheduler.add_request(0, new_request(system_prompt + [2] * (2 * BLOCK + 1)), max_fetch_blocks=math.inf)
    [first] = scheduler.schedule().events
    scheduler.advance_fetch(first, 12)
    scheduler.finish_fetch(first)

    scheduler.add_request(1, new_request(system_prompt + [3] * (2 * BLOCK + 1), n=3), max_fetch_blocks=math.inf)
    [second] = scheduler.schedule().events
    assert (second.num_local_blocks, second.num_shared_blocks) == (0, 10)
    assert second.block_tables[0][:10] == first.block_tables[0][:10]

    # Nothing arrives, so it must compute the prompt into blocks of its own.
    scheduler.finish_fetch(second)
    scheduled = scheduler.schedule()
    assert (scheduled.events, scheduler.num_preemptions) == ([], 0)
    [chunk] = [chunk for chunk in scheduled.chunks if chunk.sequence.id.request_id == 1]
    assert chunk.start == 0
    assert set(chunk.block_tables[0]).isdisjoint(first.block_tables[0])


@pytest.mark.parametrize(
    ("num_full", "num_window", "group_sizes"),
    [
        (10, 52, [10] + [9] * 4 + [8] * 2),
        (15, 13, [15, 13]),
        (21, 7, [7] * 4),
        (3, 4, [3, 2, 2]),
        (3, 1, [1] * 4),
        (4, 0, [4]),
    ],
)
def test_layers_are_grouped_with_little_padding(num_full, num_window, group_sizes):
    groups = new_scheduler(windows=[8] * num_window + [0] * num_full).config.kv_cache.groups
    assert [len(group.layers) for group in groups] == group_sizes
