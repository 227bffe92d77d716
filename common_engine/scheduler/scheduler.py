"""Decides which tokens each step computes. It does no I/O and reads no clock, so tests and the simulator can run it."""

import bisect
import itertools
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from common_engine.kv_cache.block_pool import BlockWriter
from common_engine.kv_cache.manager import KVCacheBlocks, KVCacheManager
from common_engine.kv_cache.spec import KVCacheConfig
from common_engine.protocol.block_keys import root_key
from common_engine.protocol.events import TRY_ELSEWHERE, CancelFetch, EncodeMedia, Event, Failure, Fetch, LoadAdapter
from common_engine.protocol.media import Embeddings
from common_engine.protocol.request import Request
from common_engine.scheduler.fair_share import FairShare
from common_engine.scheduler.interface import Lockstep
from common_engine.scheduler.lora_slots import LoRAClaims, LoRASlots
from common_engine.scheduler.output import Chunk, ChunkOutput, SchedulerOutput, SequenceId
from common_engine.scheduler.sequence import SchedulingOrder, Sequence, SequenceStatus
from common_engine.scheduler.step_time import NO_WINDOW, AttentionWindow, StepTime
from common_engine.scheduler.tasks import SEQUENCE_CLASSES
from common_engine.scheduler.token_budget import StepLimits, fill_step
from common_engine.support.errors import RequestError
from common_engine.support.math import cdiv

_by_order = attrgetter("order")
# Python 3.11 is slow to look up an enum's member, and a step would do so for every sequence.
_RUNNING = SequenceStatus.RUNNING
# If another request is filling fewer of a sequence's next blocks than this, they are computed again, not waited for.
_MIN_BLOCKS_TO_WAIT_FOR = 4
# Fewer will do if the blocks are so large that they hold this many tokens.
_AMPLE_TOKENS_TO_WAIT_FOR = 512
# So that no priority starves, the request that has been passed over longest is promoted once it has waited this long.
_STARVATION_SECONDS = 30.0
_PROMOTION_INTERVAL_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    kv_cache: KVCacheConfig
    max_num_seqs: int
    max_num_batched_tokens: int
    enable_prefix_caching: bool = True
    fingerprint: str = ""
    is_fcfs: bool = False  # requests go strictly by arrival, whatever delay the router asks for
    pp_size: int = 1
    async_scheduling: bool = False  # a step may be scheduled before the previous one has sampled its tokens
    num_lookahead_tokens: int = 0  # a decode gets room for this many draft tokens, if blocks are plentiful
    max_loras: int = 0
    attention_window: AttentionWindow = NO_WINDOW  # This and `expert_share` are for the step-time model.
    expert_share: float = 0

    def __post_init__(self) -> None:
        if self.async_scheduling:
            assert self.pp_size == 1

    @property
    def max_steps_in_flight(self) -> int:
        return 2 if self.async_scheduling else self.pp_size

    @property
    def num_slots_after_drafts(self) -> int:
        """A step that is scheduled ahead must have room for its token, however many drafts before it are accepted."""
        return 1 if self.async_scheduling else 0


class Scheduler:
    """Several steps may be in flight, and their outputs must come back in the order in which they were scheduled."""

    def __init__(
        self, config: SchedulerConfig, step_time: StepTime | None = None, lockstep: Lockstep | None = None
    ) -> None:
        self.config = config
        self.lockstep = lockstep
        self.step_time = step_time or StepTime()
        self.reset()

    def reset(self) -> None:
        """Drops every request and the prefix cache."""
        config = self.config
        self.kv_cache = KVCacheManager(config.kv_cache)
        self.loras = LoRASlots(config.max_loras)
        self._fair_share = FairShare(
            max_num_seqs=config.max_num_seqs,
            kv_cache=config.kv_cache,
            max_num_batched_tokens=config.max_num_batched_tokens,
        )
        # Both queues are sorted by `Sequence.order`.
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._queues = {
            SequenceStatus.WAITING: self.waiting,
            SequenceStatus.FETCHING: self.running,
            SequenceStatus.CANCELLING_FETCH: self.running,
            SequenceStatus.ENCODING: self.running,
            SequenceStatus.RUNNING: self.running,
        }
        self._requests: dict[int, dict[int, Sequence]] = {}  # by request id, and then by choice
        # These have finished, but a step or a transfer may still write to their blocks.
        self._awaiting_free: dict[SequenceId, Sequence] = {}
        self._next_output = SchedulerOutput()
        self._arrival_counter = itertools.count()
        self._last_promotion_time = -math.inf
        self.num_prompt_tokens_computed = 0
        self.total_prefill_seconds = 0.0  # what the prompts that it has started add to its steps
        self.num_output_tokens = 0
        self.num_preemptions = 0
        self.num_draft_tokens = 0
        self.num_accepted_draft_tokens = 0

    @property
    def num_running(self) -> int:
        return len(self.running)

    def add_request(self, request_id: int, request: Request, *, max_fetch_blocks: float = 0, now: float = 0) -> None:
        """If fewer than `max_fetch_blocks` are cached here, a `Fetch` asks for the rest before they are computed."""
        # With prefix caching off, a request gets a salt of its own, so that its choices still share the prompt.
        salt = request.cache_salt if self.config.enable_prefix_caching else secrets.token_hex()
        root = root_key(self.config.fingerprint, salt, request.adapter, request.encoder_digest)
        arrival_index = next(self._arrival_counter)
        sort_time = self._sort_time(request, now)
        self._requests[request_id] = {}
        self._fair_share.add_request(request.hints.tenant, request.hints.tenant_weight)
        for choice in request.choices:
            sequence = SEQUENCE_CLASSES[request.task](
                SequenceId(request_id, choice),
                request,
                self.kv_cache,
                order=SchedulingOrder(False, request.priority, sort_time, arrival_index, choice),
                root_key=root,
                arrival_time=now,
                max_fetch_blocks=max_fetch_blocks,
                async_scheduling=self.config.async_scheduling,
            )
            self._requests[request_id][choice] = sequence
            bisect.insort(self.waiting, sequence, key=_by_order)

    def abort_request(self, request_id: int, choice: int | None = None) -> None:
        """Finishes one choice, or all of them. Whatever has finished already is ignored."""
        for sequence in list(self._requests.get(request_id, {}).values()):
            if choice is None or choice == sequence.id.choice:
                self._finish(sequence)

    def schedule(self, now: float = 0) -> SchedulerOutput:
        self._update_order(now)
        stalled_index = self._allocate_for_running()
        if stalled_index is None:
            paused = self._admit_waiting(now)
        else:
            # Those behind a stalled sequence are paused, so that they can be preempted once their steps have ended.
            # A sequence for transfer cannot be preempted, and frees its blocks only by finishing.
            paused = {sequence for sequence in self.running[stalled_index:] if not sequence.is_for_transfer}
        ready = [
            sequence
            for sequence in self.running
            if sequence.status is _RUNNING and sequence.num_unscheduled_tokens and sequence not in paused
        ]
        self._allocate_lookahead(ready)
        output = self._next_output
        self._next_output = SchedulerOutput()
        output.chunks = self._fill_step(ready, now)
        for sequence in ready:
            if sequence.queue_seconds is None and sequence.has_pending_writes:
                sequence.queue_seconds = now - sequence.arrival_time
            elif sequence.decode_start is None and len(sequence.token_ids) > sequence.num_prompt_tokens:
                sequence.decode_start = (now, len(sequence.token_ids))
        return output

    def update_from_output(self, chunks: list[Chunk], outputs: list[ChunkOutput]) -> list[Event]:
        events: list[Event] = []
        for chunk, output in zip(chunks, outputs, strict=True):
            events += self._update_sequence(chunk, output)
        return events

    def fill_placeholders(self, chunks: list[Chunk]) -> list[Chunk]:
        """Brings chunks that were scheduled ahead up to date, once the previous step has committed.

        Placeholders get their tokens and move past the accepted drafts. Those whose sequence has finished are dropped.
        """
        remaining = []
        for chunk in chunks:
            sequence_id = chunk.sequence.id
            if chunk.has_placeholder and sequence_id in self._awaiting_free:
                self._free_finished(self._awaiting_free.pop(sequence_id))
                continue
            if chunk.has_placeholder:
                self._requests[sequence_id.request_id][sequence_id.choice].fill_placeholder(chunk)
            remaining.append(chunk)
        return remaining

    def advance_fetch(self, fetch: Fetch, num_blocks: int, num_cached_at_prefill: int | None = None) -> None:
        """Records that the KV for a prefix of `num_blocks` blocks has arrived, so that others may use it too."""
        sequence = self._requests.get(fetch.request_id, {}).get(fetch.choice)
        if sequence:
            sequence.mark_fetched(num_blocks, num_cached_at_prefill)

    def finish_fetch(self, fetch: Fetch, unsafe_block_ids: list[int] | None = None) -> None:
        """What has not arrived gets computed. The unsafe blocks may still be written to, and are quarantined."""
        self.kv_cache.block_pool.quarantine(unsafe_block_ids or [])
        finished = self._awaiting_free.pop(SequenceId(fetch.request_id, fetch.choice), None)
        if finished:
            self._free_finished(finished)
            return
        sequence = self._requests[fetch.request_id][fetch.choice]
        if unsafe_block_ids or sequence.status is SequenceStatus.CANCELLING_FETCH:
            self._preempt(sequence)
        elif sequence.would_write_shared_blocks:
            # The window for the blocks that it shares has not arrived, so it starts again with blocks of its own.
            sequence.free_blocks()
            sequence.skip_next_fetch()
            self._set_status(sequence, SequenceStatus.WAITING)
        else:
            self._start_running(sequence)

    def finish_encoding(self, event: EncodeMedia, result: dict[bytes, Embeddings] | RequestError) -> None:
        """Takes the embeddings by their items' digests. A sequence that was preempted meanwhile will ask again."""
        sequence = self._requests.get(event.request_id, {}).get(event.choice)
        if sequence is None or sequence.status is not SequenceStatus.ENCODING:
            return
        if isinstance(result, RequestError):
            self.abort_request(event.request_id)
            self._next_output.events.append(Failure(event.request_id, str(result), result.status))
            return
        sequence.add_embeddings(result)
        if sequence.make_encode_request() is None:
            self._set_status(sequence, SequenceStatus.RUNNING)

    def finish_lora_load(self, event: LoadAdapter, error: str | None = None) -> None:
        self.loras.finish_load(event.slot, has_failed=error is not None)
        if error is not None:
            self._fail_for_adapter([each for each in self.waiting if each.adapter == event.adapter], error)

    def fail_pending_lora_requests(self, reason: str) -> None:
        self.loras.is_stuck = True
        self._fail_for_adapter([each for each in self.waiting if not self.loras.is_ready(each.adapter)], reason)

    def _fail_for_adapter(self, sequences: list[Sequence], reason: str) -> None:
        for request_id in {sequence.request_id for sequence in sequences}:
            self.abort_request(request_id)
            failure = Failure(request_id, f"Its adapter cannot be loaded: {reason}", TRY_ELSEWHERE)
            self._next_output.events.append(failure)

    def _sort_time(self, request: Request, now: float) -> float:
        if request.resumed:
            return -math.inf
        return now if self.config.is_fcfs else now + request.hints.sort_delay

    def _fill_step(self, ready: list[Sequence], now: float) -> list[Chunk]:
        chunks = fill_step(ready, self._step_limits(), self.step_time, now)
        if self.lockstep:
            self.lockstep.announce_step(sum(len(chunk.token_ids) for chunk in chunks), self._strictest_tpot())
        return chunks

    def _step_limits(self) -> StepLimits:
        others_tpot = self.lockstep.strictest_tpot if self.lockstep else math.inf
        return StepLimits(self.config.max_num_batched_tokens, self._max_decodes(), others_tpot)

    def _strictest_tpot(self) -> float:
        return min((sequence.hints.tpot for sequence in self.running if sequence.is_decoding), default=math.inf)

    def _max_decodes(self) -> int:
        """Decodes are spread over a pipeline's steps. If they were all in one, the other stages would idle."""
        if self.config.pp_size == 1:
            return len(self.running)
        return max(cdiv(sum(sequence.is_decoding for sequence in self.running), self.config.pp_size), 1)

    def _update_order(self, now: float) -> None:
        if now - self._last_promotion_time >= _PROMOTION_INTERVAL_SECONDS:
            self._last_promotion_time = now
            self._promote_starved(now)
        may_preempt = self.kv_cache.block_pool.num_free < len(self.running) * len(self.config.kv_cache.groups)
        if self._fair_share.update_order(itertools.chain(self.running, self.waiting), now, may_preempt=may_preempt):
            self.running.sort(key=_by_order)
            self.waiting.sort(key=_by_order)

    def _promote_starved(self, now: float) -> None:
        sequences = self.running + self.waiting
        best_priority = min((sequence.requested_order.priority for sequence in sequences), default=0)
        passed_over = [
            sequence
            for sequence in sequences
            if sequence.requested_order.priority > best_priority
            and (sequence.status is SequenceStatus.WAITING or sequence.num_unscheduled_tokens > 1)
        ]
        by_age = attrgetter("requested_order.sort_time", "order.arrival_index", "order.choice")
        oldest = min(passed_over, key=by_age, default=None)
        if oldest and now - oldest.requested_order.sort_time > _STARVATION_SECONDS:
            oldest.requested_order = oldest.requested_order._replace(priority=best_priority)
            oldest.order = oldest.order._replace(priority=best_priority)
            self._queues[oldest.status].sort(key=_by_order)

    def _allocate_for_running(self) -> int | None:
        """Gives each running sequence room for its newest token. Returns the index of the first that must wait."""
        for index, sequence in enumerate(self.running):
            if sequence.has_room:
                continue
            num_blocks = self.kv_cache.num_blocks_to_allocate(sequence.blocks, sequence.num_tokens)
            has_blocks = partial(self.kv_cache.has_free_blocks, num_blocks)
            if not has_blocks() and not self._preempt_until(has_blocks, self.running[index + 1 :]):
                return index
            self.kv_cache.allocate_slots(sequence.blocks, sequence.num_tokens)
        return None

    def _allocate_lookahead(self, ready: list[Sequence]) -> None:
        """Makes room for draft tokens, but only with blocks that no sequence is about to need."""
        if not self.config.num_lookahead_tokens or self.waiting:
            return
        num_reserved = len(self.running) * len(self.config.kv_cache.groups)
        for sequence in ready:
            if not sequence.is_decoding:
                continue
            num_ahead = self.config.num_lookahead_tokens
            if self.config.async_scheduling:
                # Before these drafts, the step in flight may add its own and a token.
                num_ahead += self.config.num_lookahead_tokens + 1
            num_ahead = min(num_ahead, sequence.data.num_tokens_left - 1) + self.config.num_slots_after_drafts
            num_tokens = len(sequence.token_ids) + num_ahead
            num_blocks = self.kv_cache.num_blocks_to_allocate(sequence.blocks, num_tokens)
            if 0 < num_blocks <= self.kv_cache.block_pool.num_free - num_reserved:
                self.kv_cache.allocate_slots(sequence.blocks, num_tokens)

    def _admit_waiting(self, now: float) -> set[Sequence]:
        """Starts waiting sequences in order. Returns the running ones to pause, so that they can be preempted soon."""
        paused: set[Sequence] = set()
        if not self.waiting:
            return paused

        def preempt_lora_users(users: list[Sequence]) -> bool:
            unfinished = [user for user in users if user.status is not SequenceStatus.FINISHED]
            paused.update(unfinished)
            return self._preempt_until(lambda: all(user.status is SequenceStatus.WAITING for user in users), unfinished)

        lora_claims = LoRAClaims(
            self.loras,
            active_sequences=lambda: [*self.running, *self._awaiting_free.values()],
            preempt=preempt_lora_users,
            events=self._next_output.events,
        )
        prefills = [
            sequence
            for sequence in self.running
            if sequence.status is SequenceStatus.RUNNING and sequence.num_unscheduled_tokens > 1
        ]
        has_token_budget = True
        for sequence in self.waiting.copy():
            lora_index = lora_claims.claim(sequence)
            if lora_index is None:
                continue
            sequence.lora_index = lora_index
            if has_token_budget:
                tokens_ahead = sum(other.num_unscheduled_tokens for other in prefills if other.order < sequence.order)
                has_token_budget = tokens_ahead < self.config.max_num_batched_tokens
            # A prompt that a prefill node computes does not wait for the prompts here.
            if not has_token_budget and not sequence.hints.remote_prefill:
                continue
            keys = sequence.block_keys[: sequence.num_reusable_blocks]
            hit = sequence.find_cached_prefix(keys)
            if self._should_wait(sequence, keys, hit):
                continue
            if not self._make_room(sequence, hit, paused):
                break
            self._admit(sequence, hit, now)
            if sequence.status is SequenceStatus.RUNNING:
                prefills.append(sequence)
        return paused

    def _should_wait(self, sequence: Sequence, keys: list[bytes], hit: KVCacheBlocks) -> bool:
        """Returns whether its next blocks are being filled by its own request, or by one that is at least as urgent."""
        num_blocks = min(_MIN_BLOCKS_TO_WAIT_FOR, cdiv(_AMPLE_TOKENS_TO_WAIT_FOR, self.config.kv_cache.block_size))
        writers = self.kv_cache.pending_writers(keys, hit.length, num_blocks)
        if writers and writers[0].request_id == sequence.request_id:
            return True
        return len(writers) == num_blocks and writers[0].priority <= sequence.requested_order.priority

    def _make_room(self, sequence: Sequence, hit: KVCacheBlocks, paused: set[Sequence]) -> bool:
        """Returns whether a sequence can start, which takes a place in the batch and blocks for all its tokens.

        It may preempt less urgent sequences. If only their steps in flight prevent that, it adds them to `paused`.
        """
        less_urgent = [other for other in self.running if other.yields_to(sequence)]
        # The others must keep room to grow, or this sequence would soon be preempted again.
        num_peers = self.num_running - len(less_urgent)

        def fits_without(victims: list[Sequence]) -> bool:
            if self.num_running - len(victims) >= self.config.max_num_seqs:
                return False
            freed = [victim.blocks for victim in victims]
            return self.kv_cache.can_admit(hit, sequence.num_tokens, num_peers=num_peers, freed=freed)

        if fits_without([]):
            return True
        preemptible = [other for other in less_urgent if other.is_preemptible]
        if fits_without(preemptible):
            return self._preempt_until(lambda: fits_without([]), preemptible)
        preemptible_later = [other for other in less_urgent if not other.is_for_transfer]
        if fits_without(preemptible_later):
            paused.update(preemptible_later)
        return False

    def _admit(self, sequence: Sequence, hit: KVCacheBlocks, now: float) -> None:
        writer = BlockWriter(sequence.request_id, sequence.requested_order.priority)
        sequence.blocks = self.kv_cache.admit(
            hit, sequence.num_tokens, sequence.block_keys, writer, fetch_length=sequence.fetch_length(hit.length)
        )
        sequence.num_computed_tokens = hit.length * self.config.kv_cache.block_size
        sequence.num_scheduled_tokens = sequence.num_computed_tokens
        sequence.count_cached_tokens(sequence.num_computed_tokens)
        fetch = sequence.make_fetch(now)
        if fetch:
            self._set_status(sequence, SequenceStatus.FETCHING)
            self._next_output.events.append(fetch)
        else:
            self._start_running(sequence)

    def _start_running(self, sequence: Sequence) -> None:
        self.total_prefill_seconds += self.step_time.compute_seconds(sequence.num_computed_tokens, sequence.num_tokens)
        events, status = sequence.start_running()
        if status is SequenceStatus.RUNNING and (encode_request := sequence.make_encode_request()):
            events.append(encode_request)
            status = SequenceStatus.ENCODING
        self._next_output.events += events
        self._set_status(sequence, status)

    def _preempt_until(self, is_satisfied: Callable[[], bool], candidates: list[Sequence]) -> bool:
        """Preempts candidates from the last on. Returns False if they run out, or if a fetch must stop first."""
        victims = (victim for victim in reversed(candidates) if victim.is_preemptible)
        while not is_satisfied():
            victim = next(victims, None)
            if victim is None:
                return False
            if victim.status is SequenceStatus.FETCHING:
                victim.status = SequenceStatus.CANCELLING_FETCH
                self._next_output.events.append(CancelFetch(victim.request_id, victim.id.choice))
            if victim.status is SequenceStatus.CANCELLING_FETCH:
                return False
            self._preempt(victim)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Preemption is by recomputation, though the freed blocks stay in the prefix cache until they are evicted."""
        sequence.free_blocks()
        self._set_status(sequence, SequenceStatus.WAITING)
        self._next_output.preempted_ids.append(sequence.id)
        self.num_preemptions += 1

    def _update_sequence(self, chunk: Chunk, output: ChunkOutput) -> list[Event]:
        sequence_id = chunk.sequence.id
        end = chunk.start + len(chunk.token_ids) - chunk.num_draft_tokens
        finished = self._awaiting_free.get(sequence_id)
        if finished:
            if end == finished.num_scheduled_tokens:
                self._free_finished(self._awaiting_free.pop(sequence_id))
            return []
        sequence = self._requests[sequence_id.request_id][sequence_id.choice]
        if output.error is not None:
            sequence.num_computed_tokens = end
            self.abort_request(sequence.request_id)
            return [Failure(sequence.request_id, str(output.error), output.error.status)]
        if chunk.start < sequence.num_prompt_tokens:
            self.num_prompt_tokens_computed += min(end, sequence.num_prompt_tokens) - chunk.start
        if chunk.num_draft_tokens:
            self.num_draft_tokens += chunk.num_draft_tokens
            self.num_accepted_draft_tokens += output.num_accepted_drafts
        self.num_output_tokens += len(output.sampled)
        sequence.mark_computed(end)
        if self.kv_cache.has_windows:
            sequence.free_skipped_blocks()
        events, status = sequence.process_output(output)
        if status is sequence.status:
            return events
        if status is SequenceStatus.FINISHED:
            self._finish(sequence)
        else:
            self._set_status(sequence, status)
        return events

    def _finish(self, sequence: Sequence) -> None:
        if sequence.has_pending_writes:
            self._awaiting_free[sequence.id] = sequence
        else:
            self._free_finished(sequence)
        self._set_status(sequence, SequenceStatus.FINISHED)
        choices = self._requests[sequence.request_id]
        del choices[sequence.id.choice]
        if not choices:
            del self._requests[sequence.request_id]
            self._fair_share.remove_request(sequence.hints.tenant)

    def _free_finished(self, sequence: Sequence) -> None:
        sequence.free_blocks()
        self._next_output.finished_ids.append(sequence.id)

    def _set_status(self, sequence: Sequence, status: SequenceStatus) -> None:
        old_queue = self._queues.get(sequence.status)
        if old_queue is not None:
            del old_queue[bisect.bisect_left(old_queue, sequence.order, key=_by_order)]
        new_queue = self._queues.get(status)
        if new_queue is not None:
            bisect.insort(new_queue, sequence, key=_by_order)
        sequence.status = status
