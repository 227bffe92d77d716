"""The real scheduler and pool, under random arrivals, aborts, fetches and failures."""

import collections
import dataclasses
import itertools
import operator
import random

import pytest

from common_engine.protocol.block_keys import extend_keys, root_key
from common_engine.protocol.events import BlocksReady, Failure, Fetch, LoadAdapter, Token
from common_engine.protocol.request import Request, SchedulingHints
from common_engine.scheduler.output import ChunkOutput
from common_engine.support.errors import RequestError
from tests.support.fake_model import BLOCK, FakeModel, expected_answer, kv_of, new_request, new_scheduler, next_token


class World:
    def __init__(self, seed, overlap):
        self.tenants = "abc"[: 1 + seed % 3]
        self.chance = chance = random.Random(seed)
        self.scheduler = new_scheduler(
            num_blocks=chance.randint(3, 12),
            max_num_seqs=chance.randint(1, 6),
            max_num_batched_tokens=chance.choice([1, 3, 8, 64]),
            enable_prefix_caching=chance.random() < 0.8,
            **overlap,
        )
        self.model = FakeModel(self.scheduler.config.window)
        self.loads = []
        self.requests, self.answers, self.leases = {}, {}, {}
        self.open = set()
        self.steps, self.fetches, self.quarantines = collections.deque(), [], []
        self.ids = itertools.count()
        self.stems = [[chance.randrange(3) for _ in range(48)] for _ in range(2)]

    def arrive(self):
        chance, room, request_id = self.chance, self.scheduler.pool.size * BLOCK, next(self.ids)
        prompt = chance.choice(self.stems)[: chance.randint(1, room - 1)]
        if chance.random() < 0.15 and len(prompt) >= BLOCK:
            request = Request(prompt[: len(prompt) // BLOCK * BLOCK], None)
        else:
            params = {"n": chance.choice([1, 1, 3]), "prompt_logprobs": chance.choice([None, None, 0])}
            request = new_request(prompt, chance.randint(1, room - len(prompt)), chance.choice([0, 0, -1, 1]), **params)
        adapters = ["", "a", "b", "c"] if self.scheduler.config.adapter_slots else [""]
        hints = SchedulingHints(tenant=chance.choice(self.tenants))
        self.requests[request_id] = request = dataclasses.replace(request, adapter=chance.choice(adapters), hints=hints)
        for choice in range(request.params.n if request.params else 1):
            self.open.add((request_id, choice))
            self.answers[request_id, choice] = []
        self.scheduler.add(request_id, request, fetch=chance.random() < 0.3)

    def abort(self):
        if self.open:
            request_id, choice = self.chance.choice(sorted(self.open))
            self.end(request_id, self.chance.choice([choice, None]))

    def end(self, request_id, choice=None):
        self.scheduler.abort(request_id, choice)
        self.open -= {each for each in self.open if each[0] == request_id and choice in (None, each[1])}
        self.leases.pop(request_id, None)

    def schedule(self):
        if len(self.steps) < self.scheduler.config.steps_in_flight:
            plan = self.scheduler.schedule()
            assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.scheduler.config.max_num_batched_tokens
            assert len(self.scheduler.running) <= self.scheduler.config.max_num_seqs
            self.receive(plan.events)
            if plan.chunks:
                self.steps.append(plan)

    def commit(self):
        """A step touches its blocks as late as it can, so a block that was freed too soon gets corrupted."""
        if self.steps:
            plan = self.steps.popleft()
            assert all(self.model.adapters[c.slot] == self.requests[c.sequence[0]].adapter for c in plan.chunks)
            results = self.model.execute(plan.chunks)
            for chunk, result in zip(plan.chunks, results, strict=True):
                self.speculate(chunk, result)
            if self.chance.random() < 0.01:
                results[0] = ChunkOutput(error=RequestError("failed"))
            self.receive(self.scheduler.commit(plan, results))

    def speculate(self, chunk, result):
        """Tries random drafts, as far as the chunk's blocks have room."""
        if chunk.draw and len(chunk.tokens) == 1 and self.scheduler.config.lookahead:
            tokens, room = chunk.draw.tokens, len(chunk.blocks) * BLOCK - len(chunk.draw.tokens)
            drafts = self.chance.choices(range(3), k=min(room, chunk.draw.tokens_left - 1))
            self.model.write(
                chunk.blocks, len(tokens), kv_of(tokens + drafts, self.model.adapters[chunk.slot])[len(tokens) :]
            )
            drawn = [next_token(tokens + drafts[:count], chunk.draw.choice) for count in range(len(drafts) + 1)]
            agreeing = len(list(itertools.takewhile(bool, map(operator.eq, drafts, drawn))))
            result.after_drafts = list(map(ChunkOutput, drawn[1 : agreeing + 1]))

    def land(self):
        if self.fetches:
            fetch = self.fetches.pop(self.chance.randrange(len(self.fetches)))
            landed = self.chance.choice([len(fetch.blocks), self.chance.randint(0, len(fetch.blocks))])
            kv = kv_of(fetch.tokens, self.requests[fetch.request_id].adapter)[fetch.first * BLOCK :]
            self.model.write(fetch.blocks, 0, kv[: landed * BLOCK] + [None] * (len(fetch.blocks) - landed) * BLOCK)
            self.scheduler.advance_fetch(fetch, landed // 2)
            self.scheduler.advance_fetch(fetch, landed)
            doubtful = fetch.blocks[landed:] if self.chance.random() < 0.3 else []
            self.scheduler.finish_fetch(fetch, doubtful)
            self.quarantines += [doubtful] * bool(doubtful)

    def load(self):
        if self.loads and self.chance.random() < 0.05:
            self.scheduler.give_up_on_loads("overdue")
        elif self.loads:
            order, error = self.loads.pop(0), "failed" if self.chance.random() < 0.1 else None
            self.model.adapters[order.slot] = None if error else order.adapter
            self.scheduler.finish_load(order, error)

    def land_late(self):
        if self.quarantines:
            blocks = self.quarantines.pop(0)
            self.model.write(blocks, 0, [None] * len(blocks) * BLOCK)
            self.scheduler.pool.end_quarantine(blocks)

    def lend(self):
        request_id, keys = next(self.ids), []
        self.requests[request_id] = request = Request(self.chance.choice(self.stems), None)
        extend_keys(keys, root_key("f", ""), request.prompt, BLOCK)
        self.open.add((request_id, 0))
        self.scheduler.lend(request_id, keys)

    def finish_reading(self):
        for request_id, offer in list(self.leases.items()):
            if offer.last:
                self.end(request_id)

    def receive(self, events):
        for event in events:
            request = self.requests[event.request_id]
            if isinstance(event, Fetch):
                self.fetches.append(event)
            elif isinstance(event, LoadAdapter):
                self.model.adapters[event.slot] = None
                self.loads.append(event)
            elif isinstance(event, BlocksReady):
                self.leases |= {event.request_id: event} if (event.request_id, 0) in self.open else {}
            elif isinstance(event, Failure):
                self.end(event.request_id)
            elif isinstance(event, Token) and (event.request_id, event.choice) in self.open:
                self.check_token(event, request)

    def check_token(self, token, request):
        answer = self.answers[token.request_id, token.choice]
        if not answer and token.choice == 0 and request.params.prompt_logprobs is not None:
            assert [entry.token for entry in token.prompt_logprobs] == request.prompt[1:]
        answer.append(token.token)
        if token.finish_reason:
            assert answer == expected_answer(request, token.choice)
            self.open.remove((token.request_id, token.choice))

    def check_leases(self):
        for request_id, offer in self.leases.items():
            length, request = len(offer.blocks) * BLOCK, self.requests[request_id]
            assert self.model.read(offer.blocks, length) == kv_of(request.prompt, request.adapter)[:length]

    def run(self):
        progress = [self.schedule, self.commit, self.land, self.land_late, self.finish_reading, self.load]
        actions = [self.arrive, self.abort, self.lend, *progress]
        for action in self.chance.choices(actions, [2, 0.5, 0.5, 10, 8, 1.5, 0.5, 1, 2], k=300):
            action()
            self.check_leases()
        for _ in range(20_000):
            if not (self.open or self.steps or self.fetches or self.quarantines):
                return
            for action in self.chance.sample(progress, 6):
                action()
        pytest.fail(f"{self.open} never ended")


@pytest.mark.parametrize(
    "overlap",
    [
        {},
        {"stages": 2, "adapter_slots": 1},
        {"stages": 3, "window": 2},
        {"async_scheduling": True},
        {"async_scheduling": True, "window": 6, "adapter_slots": 2},
        {"lookahead": 5, "stages": 2, "window": 9},
    ],
    ids=str,
)
def test_every_request_ends_with_its_own_tokens_and_no_block_leaks(overlap):
    preemptions = 0
    for seed in range(100):
        world = World(seed, overlap)
        world.run()
        scheduler = world.scheduler
        assert (scheduler.pool.held, scheduler.running, scheduler.waiting) == (0, [], []), seed
        assert sorted(scheduler.pool.allocate(scheduler.pool.size)) == list(range(scheduler.pool.size)), seed
        preemptions += scheduler.preemptions
    assert preemptions > 50
