"""Decides which tokens each step computes. It does no I/O, and is told the time."""

import bisect
import itertools
import math
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from common_engine.kv_cache.block_pool import BlockPool, SchedulingOrder
from common_engine.protocol.block_keys import root_key
from common_engine.protocol.events import TRY_ELSEWHERE, BlocksReady, Event, Failure, Fetch, LoadAdapter, Recall
from common_engine.protocol.request import Request
from common_engine.scheduler.fair_share import FairShare
from common_engine.scheduler.lora_slots import Claims, LoRASlots
from common_engine.scheduler.output import Chunk, ChunkOutput, Guide, SchedulerOutput
from common_engine.scheduler.sequence import Sequence, State
from common_engine.scheduler.step_time import StepTime
from common_engine.scheduler.token_budget import fill_step

_by_rank = attrgetter("rank")
# Fewer blocks than this are computed again rather than waited for.
_WORTH_WAITING = 4
# So that no priority starves, the oldest request whose turn is this long past is promoted, at intervals.
_STARVED_SECONDS = 30.0
_PROMOTION_SECONDS = 5.0


@dataclass(frozen=True)
class SchedulerConfig:
    num_blocks: int
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool
    fingerprint: str
    first_come: bool = False  # turns are ignored
    stages: int = 1  # of a pipeline, each of which works on a step of its own
    async_scheduling: bool = False  # a step may take its tokens from the draws of the one in flight
    lookahead: int = 0  # the executor may add so many drafts to an answer, where its blocks have room
    window: int = 0  # no token sees further back than so many positions; 0 if one may
    adapter_slots: int = 0

    def __post_init__(self) -> None:
        assert not self.async_scheduling or (self.stages == 1 and not self.lookahead)

    @property
    def steps_in_flight(self) -> int:
        return self.stages + self.async_scheduling


class Scheduler:
    """Steps commit in the order in which they were scheduled, and several may be in flight."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.step_time = StepTime()
        self.clear()

    def clear(self) -> None:
        self.pool = BlockPool(self.config.num_blocks)
        self.adapters = LoRASlots(self.config.adapter_slots)
        self._fair_share = FairShare(
            max_num_seqs=self.config.max_num_seqs,
            num_blocks=self.config.num_blocks,
            block_size=self.config.block_size,
            max_num_batched_tokens=self.config.max_num_batched_tokens,
        )
        self.waiting: list[Sequence] = []  # both are in order of rank
        self.running: list[Sequence] = []
        self._queues = dict.fromkeys((State.FETCHING, State.RECALLED, State.RUNNING), self.running)
        self._queues[State.WAITING] = self.waiting
        self.prompt_tokens_computed = 0
        self.preemptions = 0
        self.blocks_reused = 0
        self.draft_tokens = self.draft_tokens_accepted = 0
        self._promoted_at = -math.inf
        self._requests: dict[int, dict[int, Sequence]] = {}
        self._ending: dict[tuple[int, int], Sequence] = {}  # ended, but their blocks are still in use
        self._arrivals = itertools.count()
        self._lent: dict[int, list[int]] = {}
        self._news: list[Event] = []  # for the next plan

    def add(
        self, request_id: int, request: Request, *, guides: Iterable[Guide] = (), fetch: bool = False, now: float = 0
    ) -> None:
        """A request with a grammar needs a guide for each choice.

        With `fetch`, blocks that the pool lacks are asked for before they are computed.
        """
        # With caching off a request gets a salt of its own, so its choices still share the prompt.
        salt = request.cache_salt if self.config.enable_prefix_caching else secrets.token_hex()
        root = root_key(self.config.fingerprint, salt, request.adapter)
        arrival = next(self._arrivals)
        turn = -math.inf if request.resumed else now if self.config.first_come else now + request.hints.sort_delay
        choices = self._requests[request_id] = {}
        self._fair_share.add_request(request.hints.tenant)
        for choice in request.choices:
            choices[choice] = sequence = Sequence(
                request_id,
                choice,
                request,
                rank=SchedulingOrder(False, request.priority, turn, arrival, choice),
                root_key=root,
                block_size=self.config.block_size,
            )
            sequence.may_fetch = fetch
            sequence.added_at = now
            sequence.async_scheduling = self.config.async_scheduling
            bisect.insort(self.waiting, sequence, key=_by_rank)
        for sequence, guide in zip(choices.values(), guides, strict=bool(request.grammar)):
            sequence.guide = guide

    def lend(self, request_id: int, keys: list[bytes]) -> None:
        """Pins the leading blocks that are here for another node to read, until `abort`. It needs no room."""
        blocks = self._lent[request_id] = self.pool.lookup(keys)
        self.pool.retain(blocks)
        self._news.append(BlocksReady(request_id, blocks, keys[: len(blocks)], 0, last=True))

    def abort(self, request_id: int, choice: int | None = None) -> None:
        """Ends one choice, or all. What has ended already is ignored."""
        self.pool.release(self._lent.pop(request_id, []))
        for sequence in list(self._requests.get(request_id, {}).values()):
            if choice in (None, sequence.choice):
                self._end(sequence)

    def schedule(self, now: float = 0) -> SchedulerOutput:
        plan = SchedulerOutput(events=self._news)
        self._news = []
        self._promote_starved(now)
        may_preempt = self.pool.free < len(self.running)
        if self._fair_share.update_ranks(itertools.chain(self.running, self.waiting), now, may_preempt=may_preempt):
            self.running.sort(key=_by_rank)
            self.waiting.sort(key=_by_rank)
        stalled = self._grow(plan)
        giving_way = self._admit(plan, now) if stalled is None else set()
        # Those behind a stalled sequence sit out, so that they can be preempted once their steps commit.
        # A prompt for another node cannot be preempted, and frees its blocks only by finishing.
        behind = [] if stalled is None else [s for s in self.running[stalled:] if s.params is None]
        ready = [s for s in self.running[:stalled] + behind if s.state is State.RUNNING and s.unscheduled]
        if giving_way:
            ready = [sequence for sequence in ready if sequence not in giving_way]
        self._reserve_lookahead(ready)
        plan.chunks = fill_step(ready, self.config.max_num_batched_tokens, self._most_answers(), self.step_time, now)
        for sequence in ready:
            if sequence.queue_seconds is None and sequence.in_use:
                sequence.queue_seconds = now - sequence.added_at
            elif sequence.answering_since is None and len(sequence.tokens) > sequence.prompt_length:
                sequence.answering_since = now, len(sequence.tokens)
        return plan

    def commit(self, plan: SchedulerOutput, results: list[ChunkOutput]) -> list[Event]:
        return [event for step in zip(plan.chunks, results, strict=True) for event in self._commit_chunk(*step)]

    def advance_fetch(self, fetch: Fetch, landed: int, cached_tokens: int | None = None) -> None:
        """The fetch's first `landed` blocks have arrived whole, so others may use them."""
        if landed and (sequence := self._requests.get(fetch.request_id, {}).get(fetch.choice)):
            sequence.scheduled = end = (fetch.first + landed) * self.config.block_size
            self._advance(sequence, end, "fetched")
            sequence.count_cached(
                end if cached_tokens is None else min(cached_tokens, end), at_prefill=cached_tokens is not None
            )

    def finish_fetch(self, fetch: Fetch, doubtful: list[int] | None = None) -> None:
        """What has not landed gets computed. Nothing more will be written, but perhaps to the `doubtful` blocks."""
        self.pool.quarantine(doubtful or [])
        if sequence := self._ending.pop((fetch.request_id, fetch.choice), None):
            self._release(sequence)
            return
        sequence = self._requests[fetch.request_id][fetch.choice]
        if doubtful or sequence.state is State.RECALLED:
            self._preempt(sequence)
        else:
            self._run(sequence, self._news)

    def finish_load(self, load: LoadAdapter, error: str | None = None) -> None:
        self.adapters.finish_load(load.slot, has_failed=error is not None)
        if error is not None:
            self._send_away(lambda adapter: adapter == load.adapter, error)

    def give_up_on_loads(self, reason: str) -> None:
        """Fails the requests that wait for an adapter. No other load begins until one ends."""
        self.adapters.is_stuck = True
        self._send_away(lambda adapter: not self.adapters.is_ready(adapter), reason)

    def _send_away(self, is_lacking: Callable[[str], bool], reason: str) -> None:
        for request_id in {sequence.request_id for sequence in self.waiting if is_lacking(sequence.adapter)}:
            self.abort(request_id)
            self._news.append(Failure(request_id, f"Its adapter cannot be loaded: {reason}", TRY_ELSEWHERE))

    def _most_answers(self) -> int:
        """Answers are spread over a pipeline's steps. Were they all in one, the other stages would idle."""
        if self.config.stages == 1:
            return len(self.running)
        return max(-(-sum(sequence.is_decoding for sequence in self.running) // self.config.stages), 1)

    def _promote_starved(self, now: float) -> None:
        if now - self._promoted_at < _PROMOTION_SECONDS:
            return
        self._promoted_at = now
        everyone = self.running + self.waiting
        best = min((sequence.requested_rank.priority for sequence in everyone), default=0)
        unstarted = (s for s in everyone if s.state is State.WAITING or s.unscheduled > 1)
        passed_over = (s for s in unstarted if s.requested_rank.priority > best)
        oldest = min(passed_over, key=attrgetter("requested_rank.sort_time", "rank.arrival", "choice"), default=None)
        if oldest and now - oldest.requested_rank.sort_time > _STARVED_SECONDS:
            oldest.requested_rank = oldest.requested_rank._replace(priority=best)
            oldest.rank = oldest.rank._replace(priority=best)
            self._queues[oldest.state].sort(key=_by_rank)

    def _grow(self, plan: SchedulerOutput) -> int | None:
        """Gives each running sequence room for its newest token. Returns the index of the first that must wait."""
        for index, sequence in enumerate(self.running):
            if (missing := sequence.missing_blocks) > 0:
                if not self._preempt_until(lambda: self.pool.free >= missing, self.running[index + 1 :], plan):
                    return index
                sequence.blocks = sequence.blocks + self.pool.allocate(missing)
        return None

    def _reserve_lookahead(self, ready: list[Sequence]) -> None:
        """Only with blocks that no sequence is about to need."""
        for sequence in ready if self.config.lookahead and not self.waiting else ():
            short = sequence.blocks_short_of(self.config.lookahead) if sequence.is_decoding else 0
            if 0 < short <= self.pool.free - len(self.running):
                sequence.blocks = sequence.blocks + self.pool.allocate(short)

    def _admit(self, plan: SchedulerOutput, now: float) -> set[Sequence]:
        """Returns those that must sit out, so that they can be preempted once their steps commit."""
        if not self.waiting:
            return set()
        prompts = [s for s in self.running if s.unscheduled > 1 and s.state is State.RUNNING]
        has_budget = True
        giving_way = set[Sequence]()

        def displace(users: list[Sequence]) -> bool:
            running = [user for user in users if user.state is not State.ENDED]
            giving_way.update(running)
            return self._preempt_until(lambda: all(user.state is State.WAITING for user in users), running, plan)

        claims = Claims(self.adapters, lambda: (*self.running, *self._ending.values()), displace, plan.events)
        for sequence in self.waiting.copy():
            if (slot := claims.claim(sequence)) is None:
                continue
            sequence.slot = slot
            if has_budget:
                backlog = sum(other.unscheduled for other in prompts if other.rank < sequence.rank)
                has_budget = backlog < self.config.max_num_batched_tokens
            # A prompt that another node computes does not wait for the prompts here.
            if not (has_budget or sequence.hints.remote_prefill):
                continue
            keys = sequence.keys[: sequence.reusable_blocks]
            hits = self.pool.lookup(keys)
            if self._should_wait(sequence, keys[len(hits) : len(hits) + _WORTH_WAITING]):
                continue
            if (in_the_way := self._make_room(sequence, hits, plan)) is not None:
                return in_the_way | giving_way
            self._start(sequence, hits, plan, now)
            if sequence.state is State.RUNNING:
                prompts.append(sequence)
        return giving_way

    def _should_wait(self, sequence: Sequence, missing: list[bytes]) -> bool:
        """Whether its next blocks are being filled by its own request, or by one that is at least as urgent."""
        ranks = [rank for key in missing if (rank := self.pool.promiser(key))]
        if ranks and ranks[0].arrival == sequence.rank.arrival:
            return True
        return len(ranks) == _WORTH_WAITING and ranks[0].priority <= sequence.requested_rank.priority

    def _make_room(self, sequence: Sequence, hits: list[int], plan: SchedulerOutput) -> set[Sequence] | None:
        """A sequence starts only with a seat and with room for all its tokens. It may displace less urgent ones.

        Returns None if it can start, and otherwise those that it could displace but for their steps in flight.
        """
        yielding = [other for other in self.running if other.yields_to(sequence)]
        peers = len(self.running) - len(yielding)
        victims = [other for other in yielding if other.preemptible]
        # Each peer keeps a block to grow into, or this sequence would soon be preempted again.
        needed = sequence.missing_blocks - len(hits) + peers

        def fits(without: list[Sequence]) -> bool:
            released = (block for victim in without for block in victim.held_blocks)
            has_seat = len(self.running) - len(without) < self.config.max_num_seqs
            return has_seat and self.pool.free_beside(hits, released) >= needed

        if fits([]) or (fits(victims) and self._preempt_until(lambda: fits([]), victims, plan)):
            return None
        later = [other for other in yielding if other.params is not None]
        return set(later) if not fits(victims) and fits(later) else set()

    def _start(self, sequence: Sequence, hits: list[int], plan: SchedulerOutput, now: float) -> None:
        self.pool.retain(hits)
        self.blocks_reused += len(hits)
        sequence.blocks = hits + self.pool.allocate(sequence.missing_blocks - len(hits))
        sequence.computed = sequence.scheduled = len(hits) * self.config.block_size
        sequence.count_cached(sequence.computed)
        for block, key in zip(sequence.blocks[len(hits) :], sequence.keys[len(hits) :], strict=False):
            self.pool.promise(block, key, sequence.requested_rank)
        if fetch := sequence.fetch(len(hits), now):
            self._move(sequence, State.FETCHING)
            plan.events.append(fetch)
        else:
            self._run(sequence, plan.events)

    def _run(self, sequence: Sequence, events: list[Event]) -> None:
        self._move(sequence, State.RUNNING)
        if sequence.params is None and sequence.computed:
            events.append(self._offer(sequence))

    def _preempt_until(self, satisfied: Callable[[], bool], candidates: list[Sequence], plan: SchedulerOutput) -> bool:
        victims = (victim for victim in reversed(candidates) if victim.preemptible)
        while not satisfied():
            victim = next(victims, None)
            if victim and victim.state is State.FETCHING:
                victim.state = State.RECALLED
                plan.events.append(Recall(*victim.id))
            if victim is None or victim.state is State.RECALLED:
                return False
            self._preempt(victim)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._move(sequence, State.WAITING)
        self.preemptions += 1

    def _commit_chunk(self, chunk: Chunk, result: ChunkOutput) -> list[Event]:
        end = chunk.start + len(chunk.tokens)
        if sequence := self._ending.get(chunk.sequence):
            if end == sequence.scheduled:
                self._release(self._ending.pop(chunk.sequence))
            return []
        sequence = self._requests[chunk.sequence[0]][chunk.sequence[1]]
        if result.error is not None:
            sequence.computed = end
            self.abort(sequence.request_id)
            return [Failure(sequence.request_id, str(result.error), result.error.status)]
        self.prompt_tokens_computed += max(0, min(end, sequence.prompt_length) - chunk.start)
        self._advance(sequence, end, "computed")
        if self.config.window and (behind := sequence.drop_blocks_behind(self.config.window)):
            self.pool.release(behind)
            self.pool.evict_last(sequence.keys[: sequence.dropped])
        sequence.prompt_logprobs += result.prompt_logprobs or ()
        if sequence.params is None:
            return [self._offer(sequence)]
        return [] if result.token is None else self._append(sequence, result)

    def _append(self, sequence: Sequence, result: ChunkOutput) -> list[Event]:
        """An accepted draft's KV is in place already. That of the others lies past `computed`, and is overwritten."""
        self.draft_tokens += result.drafts
        self.draft_tokens_accepted += len(result.after_drafts)
        tokens: list[Event] = []
        for drawn in (result, *result.after_drafts):
            assert drawn.token is not None
            if tokens:
                sequence.scheduled += 1
                self._advance(sequence, sequence.scheduled, "computed")
            tokens.append(token := sequence.append(drawn.token, drawn.logprobs))
            if token.finish_reason:
                self._end(sequence)
                break
        return tokens

    def _advance(self, sequence: Sequence, computed: int, origin: Literal["computed", "fetched"]) -> None:
        for index in range(sequence.computed // self.config.block_size, computed // self.config.block_size):
            self.pool.publish(sequence.blocks[index], sequence.keys[index], origin)
        sequence.computed = computed

    def _offer(self, sequence: Sequence) -> Event:
        if sequence.computed == len(sequence.tokens):
            self._move(sequence, State.HELD)
        return sequence.offer()

    def _end(self, sequence: Sequence) -> None:
        if sequence.in_use:
            self._ending[sequence.id] = sequence
        else:
            self._release(sequence)
        self._move(sequence, State.ENDED)
        choices = self._requests[sequence.request_id]
        del choices[sequence.choice]
        if not choices:
            del self._requests[sequence.request_id]
            self._fair_share.remove_request(sequence.hints.tenant)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.held_blocks)
        if sequence.dropped:  # the rest is of use only after these, so they must be the last to be evicted
            self.pool.refresh(sequence.keys[: sequence.dropped])
        sequence.release()

    def _move(self, sequence: Sequence, state: State) -> None:
        if (old := self._queues.get(sequence.state)) is not None:
            del old[bisect.bisect_left(old, sequence.rank, key=_by_rank)]
        if (new := self._queues.get(state)) is not None:
            bisect.insort(new, sequence, key=_by_rank)
        sequence.state = state
