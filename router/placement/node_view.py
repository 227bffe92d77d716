"""A node as the planner sees it, and what can be predicted of that node alone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from common_engine.scheduler.step_time import StepTime, StepWork
from common_engine.scheduler.token_budget import SMALLEST_CHUNK, TPOT_SHARE
from router.placement.load_tracker import NodeLoadTracker
from router.placement.lora_index import LoRAIndex
from router.placement.prefix_index import PrefixIndex

# Where a prompt's tokens are taken to lie, for a node's pace.
_USUAL_POSITION = 1024
_PREDICTION_ERROR = 0.2
# Nodes whose times differ by less than this count as equal.
_NOISE = 0.2


@dataclass(frozen=True)
class Capacity:
    block_size: int = 16
    blocks: int = 0
    max_num_seqs: int = 1
    max_num_batched_tokens: int = 1
    peer_block_seconds: float = 0
    store_block_seconds: float = 0


class NodeCosts(NamedTuple):
    step_time: StepTime
    capacity: Capacity
    max_model_len: int

    @classmethod
    def of(cls, node: Mapping[str, Any]) -> "NodeCosts":
        """From its entry in /cluster. A newer release may list more."""
        step_time, capacity = (
            {field.name: node[key][field.name] for field in fields(kind)}
            for key, kind in (("step_time", StepTime), ("capacity", Capacity))
        )
        return cls(StepTime(**step_time), Capacity(**capacity), node["max_model_len"])


class TenantLoad(NamedTuple):
    """What a tenant has on an average node already. A node serves each tenant's fair share first."""

    tenants: int
    sequences: float
    prompt_seconds: float  # of its prompts that have no token yet


class Wait(NamedTuple):
    seconds: float  # until its own work is done
    delayed: int  # prompts that it goes ahead of
    breaks_a_promise: bool  # one of them would now miss its deadline


class NodeView:
    def __init__(self) -> None:
        self.cache = PrefixIndex()
        self.adapters = LoRAIndex()
        self.ledger = NodeLoadTracker()
        self.step_time = StepTime()
        self.capacity = Capacity()
        self.is_proven = True  # its model rests on real work, and not only on its calibration
        self.exchange_group = ""  # nodes that share it have the same block keys, and can lend to each other

    def step_seconds(self, sequences: int = 0, context: float = 0, share: float = 1) -> float:
        """A step of this share of its sequences, with these added, and no prompt."""
        total = share * self.ledger.sequences + sequences
        context = share * self.ledger.context + context
        running = min(total, self.capacity.max_num_seqs)
        return self.step_time.seconds(running, running, 0, context * running / max(total, 1))

    def overlap(self, answer_tokens: float, now: float) -> float:
        """The share of its sequences that will answer at once: while some wait for their prompts, others end."""
        ledger = self.ledger
        if not ledger.own_unstarted or ledger.last_start <= now:
            return 1
        lifetimes = (ledger.last_start - now) / max(answer_tokens * self.step_seconds(), 1e-9)
        # Answers end at random, and the waiting ones start at even intervals.
        of_begun = math.exp(-lifetimes)
        of_waiting = -math.expm1(-lifetimes) / lifetimes
        return of_begun + (of_waiting - of_begun) * ledger.own_unstarted / ledger.own_sequences

    def prompt_seconds(self, start: int, end: int) -> float:
        return self.step_time.prompt_seconds(start, end, self.capacity.max_num_batched_tokens)

    def _pace(self) -> tuple[float, float]:
        """The share of its full speed at which it computes prompts beside its answers, and one step's work."""
        budget = self.capacity.max_num_batched_tokens
        full_step = self.step_time.seconds(budget, 0, budget * _USUAL_POSITION)
        if not self.ledger.answers:
            return 1, full_step
        tokens, seconds = self._mixed_step()
        return min(1, tokens / budget * full_step / seconds) or 1, tokens / budget * full_step

    def _mixed_step(self) -> tuple[float, float]:
        """The prompt tokens that join its answers in a step, and that step's time."""
        ledger = self.ledger
        model = self.step_time
        budget = self.capacity.max_num_batched_tokens
        answers = min(ledger.answers, self.capacity.max_num_seqs)
        work = StepWork(answers, answers, 0, ledger.context * answers / ledger.sequences)
        fitting = model.tokens_within(TPOT_SHARE * ledger.tpot, work, _USUAL_POSITION)
        tokens = max(min(budget - answers, max(fitting, SMALLEST_CHUNK)), 1)
        return tokens, max(
            model.seconds(answers + tokens, answers, tokens * _USUAL_POSITION, work.num_context_tokens), 1e-9
        )

    def wait(self, priority: int, turn: float, seconds: float, now: float, tenant_load: TenantLoad | None) -> Wait:
        """For a prompt that takes this place in the queue."""
        pace, chunk_seconds = self._pace()
        ahead = 0.0
        delayed = 0
        breaks = False
        finish = now
        queue = self.ledger.queue_at(now, pace, chunk_seconds)
        # Among several tenants, a node treats a negative priority as 0.
        lowest = 0 if tenant_load else -math.inf
        place = max(priority, lowest), turn
        for entry in queue:
            finish += entry.seconds / pace
            if entry.sort_time == -math.inf or (max(entry.priority, lowest), entry.sort_time) <= place:
                ahead += entry.seconds
            else:
                delayed += 1
                has_a_chance = finish - entry.deadline < _PREDICTION_ERROR * (finish - now)
                is_protected = entry.priority <= priority or tenant_load is not None
                breaks |= is_protected and has_a_chance and finish + seconds / pace > entry.deadline
        if tenant_load and queue:
            # Tenants take turns, so it waits for the current prompt, its tenant's own and as much of each other's.
            round_robin = (tenant_load.prompt_seconds + seconds) * tenant_load.tenants - seconds
            ahead = min(ahead, queue[0].seconds + round_robin)
        # It cannot join the step that is running.
        step = min(self.ledger.queued_seconds, self.prompt_seconds(0, self.capacity.max_num_batched_tokens)) / 2
        total = (ahead + seconds) / pace + (0 if ahead else min(step, self.ledger.tpot))
        return Wait(total + self._tails_within(total, now) / pace, delayed, breaks)

    def _tails_within(self, seconds: float, now: float) -> float:
        """The work that prefill nodes will leave to it in this time. It goes before all other prompts."""
        ledger = self.ledger
        if (elsewhere := ledger.own_unstarted - ledger.queued_prompts) <= 0:
            return 0
        share = min(seconds / max(ledger.last_start - now, 1e-9), 1)
        return share * elsewhere * self.capacity.block_size / 2 * self.step_time.per_token_in_bulk

    def wait_for_adapter(self, adapter: str, answer_tokens: float) -> float:
        """A slot is free once the work that uses it has ended."""
        if self.adapters.holds(adapter):
            return 0
        answering = answer_tokens * self.step_seconds() if self.ledger.sequences else 0
        return self.adapters.wait(adapter, self.ledger.queued_seconds + answering)

    def wait_for_room(
        self, sequences: int, context: float, answer_tokens: float, tenant_load: TenantLoad | None
    ) -> float:
        """Until enough answers have ended to leave seats and blocks for these. Prompts slow the answers."""
        ledger = self.ledger
        capacity = self.capacity
        total = self.ledger.sequences + sequences
        by_memory = total * capacity.blocks * capacity.block_size / (ledger.context + context)
        fitting = max(min(capacity.max_num_seqs, math.floor(by_memory)), 1)
        if total <= fitting or not ledger.sequences:
            return 0
        if tenant_load and (tenant_load.sequences + sequences) * tenant_load.tenants <= fitting:
            return 0  # the node preempts sequences that are over their tenant's share
        step = self._mixed_step()[1] if ledger.queued_prompts else self.step_seconds()
        # Seats that are held for prompts give up no answer.
        ending = min(max(ledger.answers, fitting / 2), fitting)
        return (total - fitting) / ending * answer_tokens * step


def trusted_models(pool: Sequence[NodeView], own: list[StepTime]) -> list[StepTime]:
    """A new node counts as like a proven one. If a poor calibration kept work from it, it would never learn better."""
    proven = next((model for node, model in zip(pool, own, strict=True) if node.is_proven), None)
    return level([model if node.is_proven else proven or model for node, model in zip(pool, own, strict=True)])


def level(models: list[StepTime]) -> list[StepTime]:
    """Equal nodes never measure quite the same, and should still get equal shares. So like models become one."""
    kinds: list[tuple[StepTime, float, float]] = []
    levelled = []
    for model in models:
        answering, reading = (
            math.log(max(t, 1e-9)) for t in (model.seconds(8, 8, 0, 4096), model.prompt_seconds(0, 1024, 512))
        )
        like = next((m for m, a, r in kinds if max(abs(a - answering), abs(r - reading)) < _NOISE), None)
        if like is None:
            kinds.append((model, answering, reading))
        levelled.append(like or model)
    return levelled
