"""Shares out one step: answers in progress go first, and prompts take what the token budget and their SLOs leave."""

import math
import operator

from common_engine.scheduler.output import Chunk
from common_engine.scheduler.sequence import Sequence
from common_engine.scheduler.step_time import StepTime, StepWork

# A step aims at this share of the tightest limit on the time per output token.
TPOT_SHARE = 0.9
# Prompts get this much even when the answers alone are too slow, so that none starves.
SMALLEST_CHUNK = 2
_TAIL_TOKENS = 16
# A step of this many times the node's saturation size loses under a tenth to its fixed cost.
_AMPLE_SATURATIONS = 10


def fill_step(ready: list[Sequence], budget: int, most_answers: int, step_time: StepTime, now: float) -> list[Chunk]:
    """`ready` is in order of rank."""
    answers = list[Sequence]()
    prompts = list[Sequence]()
    for sequence in ready:
        (answers if sequence.unscheduled == 1 else prompts).append(sequence)
    del answers[min(budget, most_answers) :]
    # The last few tokens of a prompt, such as one that was handed over, are not worth a wait.
    prompts.sort(key=lambda sequence: (sequence.rank.is_over_share, sequence.rank.priority, not _is_tail(sequence)))
    chunks = [sequence.take_chunk(1) for sequence in answers]
    budget -= len(chunks)
    seconds = min((_longest_step(answer, now) for answer in answers), default=math.inf) if prompts else math.inf
    work = StepWork.of(chunks) if seconds < math.inf else StepWork()
    ample = _AMPLE_SATURATIONS * step_time.saturation_tokens or math.inf
    prompt_tokens = 0
    for sequence in prompts:
        if prompt_tokens >= ample:  # another would gain nothing, and hold back the first tokens of those before it
            break
        count = budget
        if seconds < math.inf:
            fitting = step_time.tokens_within(seconds, work, sequence.scheduled)
            count = int(min(budget, max(fitting, SMALLEST_CHUNK if len(chunks) == len(answers) else 0)))
        if count == 0:
            break
        chunks.append(sequence.take_chunk(count))
        budget -= len(chunks[-1].tokens)
        prompt_tokens += len(chunks[-1].tokens)
        work = StepWork(*map(operator.add, work, StepWork.of(chunks[-1:])))
    return chunks


def _is_tail(prompt: Sequence) -> bool:
    return prompt.unscheduled <= _TAIL_TOKENS and prompt.computed > 0


def _longest_step(answer: Sequence, now: float) -> float:
    """The limit is on an answer's mean, so one that has fallen behind, for whatever reason, gets shorter steps."""
    aim = TPOT_SHARE * answer.hints.tpot
    if answer.answering_since is None or aim == math.inf:
        return aim
    since, length = answer.answering_since
    return min(aim, since + aim * (len(answer.tokens) - length + 1) - now)
