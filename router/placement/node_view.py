"""One node as the placement policy sees it: its load, its caches, and the latencies that follow from them.

All times are in seconds. A sequence's context is the number of tokens that it attends to.
"""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.membership import Role
from common_engine.scheduler.step_time import MAX_STEP_RATIO, StepTime, StepWork
from common_engine.scheduler.token_budget import SMALLEST_CHUNK, TPOT_SHARE
from router.placement.node_costs import Capacity, batch_seconds, largest_batch
from router.placement.node_load import NodeLoadTracker
from router.placement.prefix_index import PrefixIndex

POLL_SECONDS = 0.5
# Beside other routers, a router polls more often, within these two limits.
_MIN_POLL_SECONDS = 0.1
_MAX_POLLS_PER_SECOND = 500
# A node's prefill speed is estimated for tokens at this position in a prompt.
_TYPICAL_POSITION = 1024
# A queued prompt that is predicted to be late by less than this share of its wait may still be on time.
_PREDICTION_ERROR = 0.2
# An expected adapter is forgotten after this long. By then the node has reported it, if it has it.
_ADAPTER_EXPECTATION_TTL_SECONDS = 2.0
# An adapter that failed to load is not sent to the node for this long, as each attempt evicts one that works.
_ADAPTER_BACKOFF_SECONDS = 60.0
_NUM_SEQUENCES = operator.attrgetter("load.num_sequences")
_STRICTEST_TPOT: Callable[["NodeView"], float] = operator.attrgetter("load.strictest_tpot")
_QUEUED_SECONDS: Callable[["NodeView"], float] = operator.attrgetter("load.queued_seconds")
_NUM_CONTEXT_TOKENS = operator.attrgetter("load.num_context_tokens")


class TenantLoad(NamedTuple):
    """One tenant's load on an average node. It matters because a node serves each tenant's fair share first."""

    share: float  # This is its weight over the weights of all the active tenants.
    num_sequences: float
    prefill_seconds: float  # Its prompts that have no output token yet need this much compute.


class QueueingEstimate(NamedTuple):
    seconds: float  # The new prompt's prefill ends this long from now.
    num_overtaken: int  # It goes ahead of this many queued prompts.
    makes_others_late: bool  # One of those would then miss its TTFT SLO.


class LoRAIndex:
    """The LoRA adapters in one node's memory, by digest. The empty digest stands for the base model."""

    def __init__(self) -> None:
        self.load_seconds = 0.0
        self.all_slots_in_use = False
        self._resident: set[str] = set()
        self._expected_until: dict[str, float] = {}
        self._failed_until: dict[str, float] = {}

    def observe(self, report: pb.Adapters, now: float) -> None:
        self.load_seconds = report.load_seconds
        self.all_slots_in_use = report.all_in_use
        self._resident = set(report.resident)
        self._expected_until = {
            adapter: until
            for adapter, until in self._expected_until.items()
            if until > now and adapter not in self._resident
        }

    def expect(self, adapter: str, now: float) -> None:
        """Counts the adapter as loaded before the node reports it, so that its next requests go to the same node."""
        if not self.holds(adapter):
            self._expected_until[adapter] = now + _ADAPTER_EXPECTATION_TTL_SECONDS

    def note_failure(self, adapter: str, now: float) -> None:
        self._failed_until[adapter] = now + _ADAPTER_BACKOFF_SECONDS

    def has_failed(self, adapter: str, now: float) -> bool:
        return now < self._failed_until.get(adapter, -math.inf)

    def holds(self, adapter: str) -> bool:
        return not adapter or adapter in self._resident or adapter in self._expected_until


class EncoderView:
    """A node's encoder of images or audio, and its encoder cache."""

    def __init__(self) -> None:
        self.cache = PrefixIndex()
        self.identity = ""
        self.transfer_group = ""  # Nodes of one group can send each other embeddings.
        self.seconds_per_token = 0.0
        self.queued_tokens = 0

    def observe(self, report: pb.Encoder, connector: str, now: float) -> None:
        self.cache.apply(report.cache, now)
        self.identity = report.identity
        self.transfer_group = f"{report.identity} {connector}"
        self.seconds_per_token = report.seconds_per_token
        self.queued_tokens = report.queued_tokens


class NodeView:
    def __init__(self) -> None:
        self.cache = PrefixIndex()
        self.adapters = LoRAIndex()
        self.encoder = EncoderView()
        self.load = NodeLoadTracker()
        self.step_time = StepTime()
        self.capacity = Capacity()
        self.is_measured = True  # Its step-time model is fitted to real traffic, and not only to its calibration.
        self.transfer_group = ""  # Nodes of one group have the same block keys, and can transfer KV to each other.
        # A pipeline has this many steps in flight. The step-time model gives one step's time through all the stages.
        self.pp_size = 1
        # These are the other ranks of its data-parallel group. Every rank's step lasts as long as the longest.
        self.dp_peers: Sequence[NodeView] = ()
        # A node that runs with `--role auto` can do the work of both pools. This is the one that it is in now.
        self.auto_role: Role | None = None
        self.has_live_traffic = True  # Some router has lately sent it a request that is not the row of a batch.

    @property
    def strictest_tpot(self) -> float:
        """The strictest TPOT SLO among the sequences that wait for this node's steps."""
        return min(map(_STRICTEST_TPOT, (self, *self.dp_peers)))

    @property
    def num_sequences_in_step(self) -> int:
        """The number of sequences that wait for this node's steps."""
        return sum(map(_NUM_SEQUENCES, (self, *self.dp_peers)))

    @property
    def has_queued_prompts(self) -> bool:
        """Whether any prompt waits for this node's steps."""
        return any(node.load.num_queued_prompts for node in (self, *self.dp_peers))

    @property
    def prefill_step_seconds(self) -> float:
        """Predicts how long the queued prompts make its next step."""
        full_step = MAX_STEP_RATIO * self.prefill_seconds(0, self.capacity.max_num_batched_tokens)
        return min(self._longest_queue_seconds, full_step, self.strictest_tpot)

    def decode_step_seconds(self, extra_sequences: int = 0, extra_context: float = 0, share: float = 1) -> float:
        """Predicts the time between two tokens with no prefill, for this share of the sequences plus the extra ones."""
        return max(self._own_decode_seconds(extra_sequences, extra_context, share), self._peers_decode_seconds(share))

    def prefill_seconds(self, start: int, end: int) -> float:
        """Predicts the prefill of a prompt's tokens from `start` to `end`, if the node does nothing else."""
        return self.step_time.prefill_seconds(start, end, self.capacity.max_num_batched_tokens)

    def added_prefill_seconds(self, start: int, end: int) -> float:
        """Like `prefill_seconds`, but beside decodes a partial chunk pays only its share of reading the weights."""
        seconds = self.prefill_seconds(start, end)
        token_budget = self.capacity.max_num_batched_tokens
        last_chunk = (end - start) % token_budget
        if end <= start or not last_chunk or not self.load.num_decoding:
            return seconds
        read_seconds = self.step_time.base + self.step_time.expert_seconds(last_chunk)
        return seconds - read_seconds * (1 - last_chunk / token_budget)

    def concurrent_share(self, output_tokens: float, now: float) -> float:
        """Predicts the share of its sequences that decode at once: while some wait for prefill, others finish."""
        # A group's pace is that of its fullest rank.
        load = max((self, *self.dp_peers), key=_NUM_SEQUENCES).load
        if not load.num_own_unstarted or load.last_start_at <= now:
            return 1
        num_lifetimes = (load.last_start_at - now) / max(output_tokens * self.decode_step_seconds(), 1e-9)
        # These shares are still decoding when the last sequence starts, if sequences finish at random times and the
        # waiting ones start at even intervals.
        of_started = math.exp(-num_lifetimes)
        of_unstarted = -math.expm1(-num_lifetimes) / num_lifetimes
        return of_started + (of_unstarted - of_started) * load.num_own_unstarted / load.num_own_sequences

    def estimate_queueing(
        self, priority: int, sort_time: float, compute_seconds: float, now: float, tenant_load: TenantLoad | None
    ) -> QueueingEstimate:
        """Predicts what happens if a prompt joins the prefill queue, which is ordered by priority and `sort_time`."""
        load = self.load
        speed, chunk_seconds = self._prefill_speed()
        queue = load.advance_queue(now, speed, chunk_seconds)
        # While several tenants share a node, it treats a negative priority as 0.
        min_priority = 0 if tenant_load else -math.inf
        position = (max(priority, min_priority), sort_time)
        seconds_ahead = 0.0
        num_overtaken = 0
        makes_others_late = False
        finish_at = now
        for entry in queue:
            finish_at += entry.seconds / speed
            is_running = entry.sort_time == -math.inf
            if is_running or (max(entry.priority, min_priority), entry.sort_time) <= position:
                seconds_ahead += entry.seconds
                continue
            num_overtaken += 1
            could_be_on_time = finish_at - entry.deadline < _PREDICTION_ERROR * (finish_at - now)
            is_protected = entry.priority <= priority or tenant_load is not None
            if is_protected and could_be_on_time and finish_at + compute_seconds / speed > entry.deadline:
                makes_others_late = True
        if tenant_load and queue:
            # Tenants are served round-robin. So the prompt waits for the current one, for its own tenant's, and for
            # the other tenants' in proportion to their weights.
            round_robin = (tenant_load.prefill_seconds + compute_seconds) / tenant_load.share - compute_seconds
            seconds_ahead = min(seconds_ahead, queue[0].seconds + round_robin)
        seconds = (seconds_ahead + compute_seconds) / speed
        # The stages of a pipeline work on several chunks at once, but the last chunk must still pass through them all.
        if self.pp_size > 1:
            # It cannot overtake a step ahead of it, and it may wait for one to leave before it starts.
            longest_step = min(max(compute_seconds, seconds_ahead, load.report.queued_seconds), chunk_seconds)
            seconds += longest_step / speed * (self.pp_size - 1)
        if self.dp_peers:
            seconds = self._in_lockstep(seconds, own_step=chunk_seconds / speed)
        if not seconds_ahead:
            # Even at the head of the queue, it cannot join the step that is running.
            seconds += self.prefill_step_seconds / (2 * self.pp_size)
        seconds += self._last_blocks_seconds(within=seconds, now=now) / speed
        return QueueingEstimate(seconds, num_overtaken, makes_others_late)

    def occupancy_after(self, compute_seconds: float, arrival_rate: float, output_tokens: float, tpot: float) -> float:
        """Predicts its sequences, as a share of the most that it can serve, once it has also done this much prefill.

        Prefill slows the decodes, so fewer of them finish while new ones keep arriving.
        """
        load = self.load
        if not load.num_sequences:
            return 0
        mean_context = load.num_context_tokens / load.num_sequences
        lifetime = max(output_tokens * batch_seconds(self, load.num_decoding, mean_context), 1e-9)
        # Its own sequences also show what other routers send it.
        arrival_rate = max(arrival_rate, load.num_decoding / lifetime)
        # The scheduler slows the decodes only as far as their TPOT SLO allows.
        max_delay = max(output_tokens * TPOT_SHARE * tpot - lifetime, 0)
        num_decoding = arrival_rate * (lifetime + min(compute_seconds + self._longest_queue_seconds, max_delay))
        num_waiting = load.num_sequences - load.num_decoding
        by_memory = (num_decoding + num_waiting) / self.capacity.num_sequences_that_fit(mean_context)
        return max(by_memory, num_decoding / largest_batch(self, mean_context, TPOT_SHARE * tpot))

    def adapter_load_seconds(self, output_tokens: float) -> float:
        """Predicts the wait for an adapter that is not loaded. A slot becomes free when its requests finish."""
        if not self.adapters.all_slots_in_use:
            return self.adapters.load_seconds
        decode_seconds = output_tokens * self.decode_step_seconds() if self.load.num_sequences else 0
        slot_wait = self.load.queued_seconds + decode_seconds
        return self.adapters.load_seconds + slot_wait

    def seconds_until_room(
        self, num_sequences: int, kv_tokens: float, output_tokens: float, tenant_load: TenantLoad | None
    ) -> float:
        """Predicts when enough sequences will have finished for these to fit in the batch and in the KV cache."""
        load = self.load
        capacity = self.capacity
        num_total = load.num_sequences + num_sequences
        max_by_memory = capacity.num_sequences_that_fit((load.num_context_tokens + kv_tokens) / num_total)
        max_running = max(min(capacity.max_num_seqs, math.floor(max_by_memory)), 1)
        if num_total <= max_running or not load.num_sequences:
            return 0
        if tenant_load and tenant_load.num_sequences + num_sequences <= tenant_load.share * max_running:
            return 0  # The node makes room by preempting sequences that exceed their tenant's fair share.
        if load.num_queued_prompts:
            _, step_seconds = self._mixed_step()
        else:
            step_seconds = self.decode_step_seconds()
        # Only decoding sequences finish, and part of the batch may be held by prompts that are still in prefill.
        num_finishing = min(max(load.num_decoding, max_running / 2), max_running)
        return (num_total - max_running) / num_finishing * output_tokens * step_seconds

    def _own_decode_seconds(self, extra_sequences: int, extra_context: float, share: float) -> float:
        num_sequences = share * self.load.num_sequences + extra_sequences
        context = share * self.load.num_context_tokens + extra_context
        batch_size = self._decodes_per_step(num_sequences)
        return self.step_time.token_seconds(batch_size, context / max(num_sequences, 1))

    def _peers_decode_seconds(self, share: float) -> float:
        """The slowest rank is taken to have the most sequences or the most context, since a group can have dozens."""
        if not self.dp_peers:
            return 0
        candidates = (max(self.dp_peers, key=key) for key in (_NUM_SEQUENCES, _NUM_CONTEXT_TOKENS))
        return max(peer._own_decode_seconds(0, 0, share) for peer in candidates)

    @property
    def _longest_queue_seconds(self) -> float:
        return max(map(_QUEUED_SECONDS, (self, *self.dp_peers)))

    def _in_lockstep(self, seconds: float, own_step: float) -> float:
        """Returns how long this prefill takes beside other ranks. Their prompts make its last step a full one."""
        if not own_step:
            return seconds
        with_full_step = seconds - seconds % own_step + self.prefill_step_seconds
        return max(seconds, min(with_full_step, self._longest_queue_seconds))

    def _decodes_per_step(self, num_sequences: float) -> float:
        """A pipeline spreads its sequences over its steps in flight."""
        batch_size = min(num_sequences, self.capacity.max_num_seqs)
        return batch_size if self.pp_size == 1 else math.ceil(batch_size / self.pp_size)

    def _prefill_speed(self) -> tuple[float, float]:
        """Returns the seconds of prefill compute that it does in a second beside its decodes, and a chunk's."""
        token_budget = self.capacity.max_num_batched_tokens
        pairs_per_token = self.step_time.window.pairs_per_token(_TYPICAL_POSITION)
        full_step = self.step_time.seconds(token_budget, 0, token_budget * pairs_per_token)
        if not any(node.load.num_decoding for node in (self, *self.dp_peers)):
            return self.pp_size, full_step
        chunk_tokens, step_seconds = self._mixed_step()
        chunk_seconds = chunk_tokens / token_budget * full_step
        if not chunk_seconds:  # The node has not reported a step-time model.
            return 1, 0
        return self.pp_size * min(1, chunk_seconds / step_seconds), chunk_seconds

    def _mixed_step(self) -> tuple[float, float]:
        """Returns the size of the prefill chunk that joins the node's decodes in a step, and that step's time."""
        load = self.load
        num_decoding = int(self._decodes_per_step(load.num_decoding))
        window = self.step_time.window
        context = num_decoding * window.effective_context_len(load.num_context_tokens / max(load.num_sequences, 1))
        decodes = StepWork(num_decoding, num_decoding, 0, context)
        within_slo = self.step_time.tokens_within(TPOT_SHARE * self.strictest_tpot, decodes, _TYPICAL_POSITION)
        within_budget = self.capacity.max_num_batched_tokens - num_decoding
        chunk = max(min(within_budget, max(within_slo, SMALLEST_CHUNK)), 1)
        num_pairs = chunk * window.pairs_per_token(_TYPICAL_POSITION)
        seconds = self.step_time.seconds(num_decoding + chunk, num_decoding, num_pairs, context)
        return chunk, max(seconds, self._peers_decode_seconds(share=1), 1e-9)

    def _last_blocks_seconds(self, *, within: float, now: float) -> float:
        """Predicts the compute, in the next `within` seconds, for the last blocks of disaggregated prompts.

        The scheduler runs those before all other prompts.
        """
        load = self.load
        num_disaggregated = load.num_own_unstarted - load.num_queued_prompts
        if num_disaggregated <= 0:
            return 0
        share_arriving = min(within / max(load.last_start_at - now, 1e-9), 1)
        return share_arriving * num_disaggregated * self.capacity.block_size / 2 * self.step_time.per_token_in_bulk


def poll_interval(nodes: Collection[NodeView]) -> float:
    """Returns the time between two polls of each node.

    A router that is alone knows of every request already. Beside others, it learns of theirs only by polling, and
    until then it would place its own on top of them.
    """
    if not any(node.load.is_shared for node in nodes):
        return POLL_SECONDS
    return min(max(len(nodes) / _MAX_POLLS_PER_SECOND, _MIN_POLL_SECONDS), POLL_SECONDS)
