"""The real scheduler and KV cache manager, under random arrivals, aborts, fetches and failures."""

import collections
import dataclasses
import itertools
import math
import random

import pytest

from common_engine.protocol.block_keys import extend_keys, root_key
from common_engine.protocol.events import BlocksReady, Failure, Fetch, LoadAdapter, Token
from common_engine.protocol.request import Request, SchedulingHints, Task
from common_engine.scheduler.output import ChunkOutput, SampledToken
from common_engine.support.errors import RequestError
from tests.support.fake_model import BLOCK, FakeModel, expected_output, kv_of, new_request, new_scheduler, next_token


class World:
    def __init__(self, seed, config):
        self.tenants = "abc"[: 1 + seed % 3]
        self.rng = rng = random.Random(seed)
        num_groups = len(new_scheduler(**config).config.kv_cache.groups)
        self.scheduler = new_scheduler(
            num_blocks=rng.randint(3, 12) * num_groups,
            max_num_seqs=rng.randint(1, 6),
            max_num_batched_tokens=rng.choice([1, 3, 8, 64]),
            enable_prefix_caching=rng.random() < 0.8,
            **config,
        )
        self.kv_cache = self.scheduler.config.kv_cache
        self.block_pool = self.scheduler.kv_cache.block_pool
        self.model = FakeModel(self.scheduler)
        self.requests = {}
        self.outputs = {}
        self.unfinished = set()
        self.leases = {}  # the latest offer of each, with the addresses of its blocks
        self.steps = collections.deque()
        self.may_draft = "num_lookahead_tokens" in config  # whether the steps in flight get drafts
        self.lora_loads = []
        self.fetches = []
        self.quarantines = []
        self.ids = itertools.count()
        self.prefixes = [[rng.randrange(3) for _ in range(48)] for _ in range(2)]

    def arrive(self):
        rng = self.rng
        max_length = (self.kv_cache.num_blocks_per_group - self.kv_cache.num_state_slots) * BLOCK
        request_id = next(self.ids)
        prompt = rng.choice(self.prefixes)[: rng.randint(1, max_length - 1)]
        if rng.random() < 0.15 and len(prompt) >= BLOCK:
            request = Request(prompt[: len(prompt) // BLOCK * BLOCK], task=Task.PREFILL)
        else:
            params = {"n": rng.choice([1, 1, 3]), "prompt_logprobs": rng.choice([None, None, 0])}
            max_tokens = rng.randint(1, max_length - len(prompt))
            request = new_request(prompt, max_tokens, rng.choice([0, 0, -1, 1]), **params)
        adapters = ["", "a", "b", "c"] if self.scheduler.config.max_loras else [""]
        hints = SchedulingHints(tenant=rng.choice(self.tenants))
        request = dataclasses.replace(request, adapter=rng.choice(adapters), hints=hints)
        self.requests[request_id] = request
        for choice in request.choices:
            self.unfinished.add((request_id, choice))
            self.outputs[request_id, choice] = []
        self.scheduler.add_request(
            request_id, request, max_fetch_blocks=rng.choice([0, 0, 0, 0, 2, math.inf, math.inf])
        )

    def abort(self):
        if self.unfinished:
            request_id, choice = self.rng.choice(sorted(self.unfinished))
            self.end(request_id, self.rng.choice([choice, None]))

    def end(self, request_id, choice=None):
        self.scheduler.kv_cache.unpin(request_id)
        self.scheduler.abort_request(request_id, choice)
        self.unfinished -= {each for each in self.unfinished if each[0] == request_id and choice in (None, each[1])}
        self.leases.pop(request_id, None)

    def schedule(self):
        config = self.scheduler.config
        if len(self.steps) < config.max_steps_in_flight:
            scheduled = self.scheduler.schedule()
            assert sum(len(chunk.token_ids) for chunk in scheduled.chunks) <= config.max_num_batched_tokens
            assert len(self.scheduler.running) <= config.max_num_seqs
            self.receive(scheduled.events)
            chunks = scheduled.chunks
            if chunks and config.async_scheduling and config.num_lookahead_tokens:
                chunks = self.commit_before_drafts(chunks)
            if chunks:
                self.steps.append(chunks)

    def commit_before_drafts(self, chunks):
        """As in the engine, a step with drafts is scheduled ahead, but is in flight alone. Others get no drafts."""
        must_commit = self.may_draft and self.steps
        self.may_draft = self.rng.random() < 0.6
        if self.steps and (must_commit or self.may_draft):
            self.commit(with_drafts=bool(must_commit))
            return self.scheduler.fill_placeholders(chunks)
        return chunks

    def commit(self, with_drafts=None):
        """A step touches its blocks as late as it can, so a block that was freed too soon gets corrupted."""
        if not self.steps:
            return
        chunks = self.steps.popleft()
        with_drafts = self.may_draft if with_drafts is None else with_drafts
        for chunk in chunks:
            assert self.model.adapters[chunk.lora_index] == self.requests[chunk.sequence.id.request_id].adapter
            written = [block_id for table in chunk.block_tables for block_id in table[chunk.start // BLOCK :]]
            assert all(self.block_pool._ref_counts[block_id] == 1 for block_id in written), "a shared block is written"
        outputs = self.model.execute(chunks)
        for chunk, output in zip(chunks, outputs, strict=True):
            if chunk.samples and len(chunk.token_ids) == 1 and with_drafts:
                self.speculate(chunk, output)
        if self.rng.random() < 0.01:
            outputs[0] = ChunkOutput(error=RequestError("failed"))
        self.receive(self.scheduler.update_from_output(chunks, outputs))

    def speculate(self, chunk, output):
        """Tries random drafts, as far as the chunk's blocks have room."""
        tokens = chunk.sequence.token_ids
        num_free_slots = len(chunk.block_tables[0]) * BLOCK - len(tokens) - self.scheduler.config.num_slots_after_drafts
        max_drafts = min(self.scheduler.config.num_lookahead_tokens, chunk.sequence.num_tokens_left - 1)
        drafts = self.rng.choices(range(3), k=max(min(num_free_slots, max_drafts), 0))
        for count, draft in enumerate(drafts, 1):
            if output.sampled[-1].token_id != draft:
                break
            output.sampled.append(SampledToken(next_token(tokens + drafts[:count], chunk.sequence.id.choice)))
        chunk.token_ids = chunk.token_ids + drafts
        chunk.num_draft_tokens = len(drafts)
        self.model.forward(chunk, tokens + drafts)

    def deliver_fetch(self):
        """Only the blocks that a transfer would bring are written. The others are left as garbage."""
        if not self.fetches:
            return
        fetch = self.fetches.pop(self.rng.randrange(len(self.fetches)))
        start = fetch.num_local_blocks
        wanted_end = len(fetch.block_keys)
        end = self.rng.choice([wanted_end, self.rng.randint(start, wanted_end)])
        shared = fetch.num_shared_blocks
        for group_index, block_table in enumerate(fetch.block_tables):
            first = start if group_index in self.kv_cache.window_groups else shared
            self.model.write(block_table, first * BLOCK, [None] * (wanted_end - first) * BLOCK)
        for length in ((start + end) // 2, end):
            for address in self.kv_cache.prefix_blocks(shared, length) + self.kv_cache.window_blocks(start, length):
                kv = self.kv_at(self.requests[fetch.request_id], fetch.token_ids, address)
                self.model.write(fetch.block_tables[address.group_index], address.block_index * BLOCK, kv)
            self.scheduler.advance_fetch(fetch, length)
        unsafe = fetch.block_tables[-1][end:wanted_end] if self.rng.random() < 0.3 else []
        self.scheduler.finish_fetch(fetch, unsafe)
        if unsafe:
            self.quarantines.append(unsafe)

    def deliver_abandoned_transfer(self):
        if self.quarantines:
            block_ids = self.quarantines.pop(0)
            self.model.write(block_ids, 0, [None] * len(block_ids) * BLOCK)
            self.block_pool.end_quarantine(block_ids)

    def load_lora(self):
        if self.lora_loads and self.rng.random() < 0.05:
            self.scheduler.fail_pending_lora_requests("overdue")
        elif self.lora_loads:
            event = self.lora_loads.pop(0)
            error = "failed" if self.rng.random() < 0.1 else None
            self.model.adapters[event.slot] = None if error else event.adapter
            self.scheduler.finish_lora_load(event, error)

    def pin_for_a_peer(self):
        request_id = next(self.ids)
        request = Request(self.rng.choice(self.prefixes), task=Task.PREFILL)
        self.requests[request_id] = request
        block_keys = []
        extend_keys(block_keys, root_key("f", ""), request.prompt, BLOCK)
        keys = [self.kv_cache.key_in_group(block_keys[index], group) for group, index in self.transfer_order(request)]
        self.unfinished.add((request_id, 0))
        block_ids = self.scheduler.kv_cache.pin(request_id, keys)
        self.leases[request_id] = BlocksReady(request_id, block_ids, keys, 0, is_last=True)

    def finish_reading(self):
        for request_id, offer in list(self.leases.items()):
            if offer.is_last:
                self.end(request_id)

    def receive(self, events):
        for event in events:
            if isinstance(event, Fetch):
                self.fetches.append(event)
            elif isinstance(event, LoadAdapter):
                self.model.adapters[event.slot] = None
                self.lora_loads.append(event)
            elif isinstance(event, BlocksReady) and (event.request_id, 0) in self.unfinished:
                self.leases[event.request_id] = event
                if event.is_last:
                    assert len(event.block_ids) == len(self.transfer_order(self.requests[event.request_id]))
            elif isinstance(event, Failure):
                self.end(event.request_id)
            elif isinstance(event, Token) and (event.request_id, event.choice) in self.unfinished:
                self.check_token(event)

    def transfer_order(self, request):
        length = len(request.prompt) // BLOCK
        return self.kv_cache.prefix_blocks(0, length) + self.kv_cache.window_blocks(0, length)

    def kv_at(self, request, tokens, address):
        end = (address.block_index + 1) * BLOCK
        return kv_of(tokens[:end], request.adapter, address.group_index)[-BLOCK:]

    def check_token(self, token):
        request = self.requests[token.request_id]
        output = self.outputs[token.request_id, token.choice]
        if not output and token.choice == 0 and request.params.prompt_logprobs is not None:
            assert [entry.token for entry in token.prompt_logprobs] == request.prompt[1:]
        output.append(token.token)
        if token.finish_reason:
            assert output == expected_output(request, token.choice)
            self.unfinished.remove((token.request_id, token.choice))

    def check_leases(self):
        for request_id, offer in self.leases.items():
            request = self.requests[request_id]
            for block_id, address in zip(offer.block_ids, self.transfer_order(request), strict=False):
                assert self.model.read([block_id], BLOCK) == self.kv_at(request, request.prompt, address)

    def run(self):
        weights = {
            self.schedule: 10,
            self.commit: 8,
            self.deliver_fetch: 1.5,
            self.deliver_abandoned_transfer: 0.5,
            self.finish_reading: 1,
            self.load_lora: 2,
        }
        progress = list(weights)
        weights |= {self.arrive: 2, self.abort: 0.5, self.pin_for_a_peer: 0.5}
        for action in self.rng.choices(list(weights), list(weights.values()), k=300):
            action()
            self.check_leases()
        for _ in range(20_000):
            if not (self.unfinished or self.steps or self.fetches or self.quarantines):
                return
            for action in self.rng.sample(progress, len(progress)):
                action()
        pytest.fail(f"{self.unfinished} never finished")


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"pp_size": 2, "max_loras": 1},
        {"pp_size": 3, "windows": [2]},
        {"async_scheduling": True},
        {"async_scheduling": True, "windows": [6], "max_loras": 2},
        {"num_lookahead_tokens": 5, "pp_size": 2, "windows": [9]},
        {"windows": [0, 6]},
        {"async_scheduling": True, "windows": [5, 0, 0, 11]},
        {"num_lookahead_tokens": 5, "pp_size": 2, "windows": [3, 3, 0]},
        {"windows": [12, 3]},
        {"windows": [0, "recurrent"], "async_scheduling": True},
        {"windows": [0, 6, "recurrent"], "num_lookahead_tokens": 5, "pp_size": 2},
        {"windows": ["recurrent"], "async_scheduling": True},
        {"windows": ["recurrent"], "num_lookahead_tokens": 2},
        {"async_scheduling": True, "num_lookahead_tokens": 5, "windows": [3, 0]},
        {"async_scheduling": True, "num_lookahead_tokens": 2, "windows": [0, "recurrent"]},
    ],
    ids=str,
)
def test_every_request_ends_with_its_own_tokens_and_no_block_leaks(config):
    num_preemptions = 0
    for seed in range(100):
        world = World(seed, config)
        world.run()
        block_pool = world.block_pool
        assert (block_pool.num_held, world.scheduler.running, world.scheduler.waiting) == (0, [], []), seed
        assert sorted(block_pool.allocate(block_pool.num_blocks)) == list(range(block_pool.num_blocks)), seed
        num_preemptions += world.scheduler.num_preemptions
    assert num_preemptions > 50
