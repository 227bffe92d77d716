"""Chunked prefill: decodes go first, and prompts take what the token budget and the decodes' TPOT SLOs leave."""

import math
from typing import NamedTuple

from common_engine.scheduler.output import Chunk
from common_engine.scheduler.sequence import Sequence
from common_engine.scheduler.step_time import MAX_BUDGET_DIVISOR, StepTime, StepWork
from common_engine.support.math import cdiv

# A step aims at this share of the strictest TPOT SLO in its batch.
TPOT_SHARE = 0.9
# Prompts get this many tokens even when the decodes alone are too slow, so that none starves.
SMALLEST_CHUNK = 2
# A prompt with only this many tokens left, such as one whose KV was just transferred, goes ahead of other prompts.
NEARLY_DONE_TOKENS = 16
# A step of this many times the node's saturation size loses under a tenth of its time to the fixed cost.
AMPLE_SATURATIONS = 10


class StepLimits(NamedTuple):
    token_budget: int
    max_decodes: int
    tpot: float = math.inf  # This is the strictest TPOT SLO of the other data-parallel ranks, which wait for the step.
    # Only the simulator sets these two. For speed, it keeps its decodes out of the list of running sequences.
    next_token_due: float = math.inf
    reserved: StepWork = StepWork()


def fill_step(ready: list[Sequence], limits: StepLimits, step_time: StepTime, now: float) -> list[Chunk]:
    """Returns a step's chunks. `ready` is in scheduling order."""
    decodes: list[Sequence] = []
    prefills: list[Sequence] = []
    for sequence in ready:
        if sequence.num_unscheduled_tokens == 1:
            decodes.append(sequence)
        else:
            prefills.append(sequence)
    del decodes[min(limits.token_budget, limits.max_decodes) :]
    chunks = [sequence.take_chunk(1) for sequence in decodes]
    if not prefills:
        return chunks
    prefills.sort(key=_prefill_order)
    tpot = min([limits.tpot, *(sequence.hints.tpot for sequence in decodes)])
    # The SLO is on a sequence's mean time per token, so one that has fallen behind gets shorter steps.
    due_time = min([limits.next_token_due, *map(next_token_due, decodes)])
    max_seconds = min(TPOT_SHARE * tpot, due_time - now)
    work = StepWork.of(chunks, step_time.window).plus(limits.reserved)
    num_decodes = work.num_tokens
    ample_tokens = AMPLE_SATURATIONS * step_time.saturation_tokens or math.inf
    for sequence in prefills:
        # Past this size, another prompt would gain nothing, and would delay the first tokens of those before it.
        if work.num_tokens - num_decodes >= ample_tokens:
            break
        is_first_prefill = len(chunks) == len(decodes)
        position = sequence.num_scheduled_tokens
        num_tokens = _tokens_within_budget(limits.token_budget, work, position, step_time, is_first=is_first_prefill)
        if tpot < math.inf and _is_nearly_done(sequence):
            # A node that is full of decodes has no time to spare, but must still start what was handed to it.
            if not is_first_prefill:
                num_tokens = int(min(num_tokens, step_time.tokens_within(tpot, work, position)))
        elif tpot < math.inf:
            num_within_slo = step_time.tokens_within(max_seconds, work, position)
            num_tokens = int(min(num_tokens, max(num_within_slo, SMALLEST_CHUNK if is_first_prefill else 0)))
        num_tokens = sequence.fit_chunk(num_tokens, may_round_up=is_first_prefill)
        if num_tokens == 0:
            break
        chunk = sequence.take_chunk(num_tokens)
        chunks.append(chunk)
        work = work.plus(StepWork.of([chunk], step_time.window))
    return chunks


def _tokens_within_budget(budget: int, work: StepWork, position: int, step_time: StepTime, *, is_first: bool) -> int:
    """Tokens deep in a long prompt cost more, so a step takes fewer of them.

    Otherwise its later steps would be many times slower, and would delay other prompts, ranks and pipeline stages.
    """
    num_tokens = max(budget - work.num_tokens, 0)
    if not step_time.per_pair:
        return num_tokens
    max_seconds = step_time.max_compute_seconds(budget)
    used_seconds = step_time.per_token_in_bulk * work.num_tokens + step_time.per_pair * work.num_pairs
    num_in_time = int((max_seconds - used_seconds) / step_time.compute_seconds(position, position + 1))
    return min(num_tokens, max(num_in_time, cdiv(budget, MAX_BUDGET_DIVISOR) if is_first else 0))


def _prefill_order(sequence: Sequence) -> tuple[bool, int, bool]:
    return sequence.order.is_over_share, sequence.order.priority, not _is_nearly_done(sequence)


def _is_nearly_done(sequence: Sequence) -> bool:
    return sequence.num_computed_tokens > 0 and sequence.num_unscheduled_tokens <= NEARLY_DONE_TOKENS


def next_token_due(decode: Sequence) -> float:
    """Returns the time by which its next token must come, for its mean time per token to stay on target."""
    target = TPOT_SHARE * decode.hints.tpot
    if decode.decode_start is None or target == math.inf:
        return math.inf
    start_time, start_length = decode.decode_start
    return start_time + target * (len(decode.token_ids) - start_length + 1)
