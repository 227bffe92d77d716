"""Orders sequences so that no tenant takes another's share of a node.

While several tenants have sequences here, each is entitled to a share of the batch's sequences and of the KV blocks,
in proportion to its weight. At the head of the queue, the lightest has one step's worth of prompt tokens, and the
others as much more as their weights say. A tenant's sequences use up its share in the order of their own priorities.
The rest are over share: they run only on what the others leave, and they are preempted to make room for another
tenant's share. A background tenant has no share at all.
"""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from common_engine.kv_cache.spec import KVCacheConfig
from common_engine.protocol.request import BACKGROUND_TENANT
from common_engine.scheduler.sequence import SchedulingOrder, Sequence, SequenceStatus

# Ordering visits the whole queue, so it is done only this often while nothing arrives and blocks are plentiful.
_UPDATE_SECONDS = 0.05


@dataclass
class _TenantUsage:
    """What a tenant's sequences use, as far as they have been counted."""

    share: float  # This is its share of the sequences and of the blocks.
    max_prompt_tokens: float
    sequences: int = 0
    blocks: int = 0
    prompt_tokens: int = 0  # that are still to be computed here
    first_prompt_priority: float = math.inf
    # The choices of a request share its prompt, so only the first of them is charged for it.
    request_has_prompt_share: dict[int, bool] = field(default_factory=dict)


class FairShare:
    def __init__(self, *, max_num_seqs: int, kv_cache: KVCacheConfig, max_num_batched_tokens: int) -> None:
        self._max_num_seqs = max_num_seqs
        self._num_blocks = kv_cache.num_blocks_per_group
        self._block_size = kv_cache.block_size
        self._state_blocks_per_sequence = kv_cache.state_blocks_per_sequence
        self._max_num_batched_tokens = max_num_batched_tokens
        self._requests_by_tenant: collections.Counter[str] = collections.Counter()
        self._weights: dict[str, float] = {}
        self._was_shared = False
        self._next_update = -math.inf

    def add_request(self, tenant: str, weight: float) -> None:
        self._weights[tenant] = weight
        self._next_update = -math.inf
        self._requests_by_tenant[tenant] += 1

    def remove_request(self, tenant: str) -> None:
        self._requests_by_tenant[tenant] -= 1
        if not self._requests_by_tenant[tenant]:
            del self._requests_by_tenant[tenant]
            del self._weights[tenant]

    def update_order(self, sequences: Iterable[Sequence], now: float, *, may_preempt: bool) -> bool:
        """Sets the order of every running and waiting sequence. Returns False if none can have changed."""
        if len(self._requests_by_tenant) > 1:
            if now < self._next_update and not may_preempt:
                return False
            self._next_update = now + _UPDATE_SECONDS
            self._was_shared = True
            usages = self._empty_usages()
            for sequence in sorted(sequences, key=_order_within_tenant):
                is_within_share = self._charge(sequence, usages[sequence.hints.tenant])
                sequence.order = _shared_order(sequence, is_within_share, now)
            return True
        if self._was_shared:
            self._was_shared = False
            for sequence in sequences:
                sequence.order = sequence.requested_order
            return True
        return False

    def _empty_usages(self) -> dict[str, _TenantUsage]:
        weights = {tenant: weight for tenant, weight in self._weights.items() if tenant != BACKGROUND_TENANT}
        total_weight = sum(weights.values())
        tokens_per_weight = self._max_num_batched_tokens / min(weights.values())
        usages = {
            tenant: _TenantUsage(weight / total_weight, weight * tokens_per_weight)
            for tenant, weight in weights.items()
        }
        return usages | {BACKGROUND_TENANT: _TenantUsage(share=0, max_prompt_tokens=0)}

    def _charge(self, sequence: Sequence, usage: _TenantUsage) -> bool:
        """Adds the sequence to its tenant's usage, and returns whether any of the share was left for it.

        So a tenant's first sequence is always within its share, however large it is.
        """
        if usage.sequences >= usage.share * self._max_num_seqs or usage.blocks >= usage.share * self._num_blocks:
            return False
        usage.sequences += 1
        usage.blocks += (len(sequence.token_ids) - sequence.num_prompt_tokens) // self._block_size + 1
        usage.blocks += self._state_blocks_per_sequence
        if sequence.request_id not in usage.request_has_prompt_share:
            usage.blocks += sequence.num_prompt_tokens // self._block_size
            usage.request_has_prompt_share[sequence.request_id] = self._charge_prompt(sequence, usage)
        return usage.request_has_prompt_share[sequence.request_id]

    def _charge_prompt(self, sequence: Sequence, usage: _TenantUsage) -> bool:
        if sequence.num_unscheduled_tokens <= 1 or sequence.is_prefilled_elsewhere:
            return True
        # Tenants are compared without negative priorities, so a less urgent prompt must be kept behind in this way.
        priority = sequence.requested_order.priority
        if usage.prompt_tokens >= usage.max_prompt_tokens or priority > usage.first_prompt_priority:
            return False
        usage.prompt_tokens += sequence.num_unscheduled_tokens
        usage.first_prompt_priority = priority
        return True


def _order_within_tenant(sequence: Sequence) -> tuple[int, bool, SchedulingOrder]:
    """Running sequences go first, so that a new request does not push its own tenant's streams out of the share."""
    return sequence.requested_order.priority, sequence.status is SequenceStatus.WAITING, sequence.requested_order


def _shared_order(sequence: Sequence, is_within_share: bool, now: float) -> SchedulingOrder:
    requested = sequence.requested_order
    if not is_within_share:
        sort_time = requested.sort_time
    elif sequence.order.is_over_share:
        # It queues as if it had just arrived. Otherwise a tenant's old backlog would pass every newer prompt.
        sort_time = requested.sort_time + now - sequence.arrival_time
    else:
        sort_time = sequence.order.sort_time
    # A tenant may ask to go after the others, but not before them.
    return SchedulingOrder(
        not is_within_share, max(requested.priority, 0), sort_time, requested.arrival_index, requested.choice
    )
