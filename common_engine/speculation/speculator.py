"""Adds drafts to a step's answers, where they are worth their time. It stands between the engine and its executor.

A draw is a function of its logits and of (seed, choice, position), so each position is drawn as it would have been,
and drafts are kept for as long as they agree.
"""

import collections
import itertools
import logging
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from common_engine.executor.step_timer import StepTimer
from common_engine.scheduler.output import Chunk, ChunkOutput
from common_engine.scheduler.scheduler import SchedulerConfig
from common_engine.scheduler.step_time import StepTime, StepWork
from common_engine.scheduler.token_budget import TPOT_SHARE
from common_engine.speculation.acceptance import Acceptance
from common_engine.speculation.lengths import Candidate, choose_lengths, is_compute_bound
from common_engine.speculation.proposer import DraftEstimate, Proposer
from common_engine.support.errors import EngineLost

log = logging.getLogger("baton.engine")

# An answer that can stop is not counted on to go further than this.
_LIKELY_TOKENS = 128
# A drafter that is never used is never timed again. So its cost is halved after each such run of steps without
# drafts, until it has drafted in this many.
_STEPS_TO_DOUBT, _STEPS_TO_KNOW = 512, 16
# Once a drafter's offers have all been turned down, it is not asked for so many steps. Asking costs about 1% of a step.
_STEPS_OF_REST = 7


@dataclass(slots=True)
class _Offer:
    answer: Chunk
    prospect: DraftEstimate
    chances: list[float]
    forced: list[int]  # by its grammar, in place of the proposer's

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.chances, self.answer.start, bool(self.forced), TPOT_SHARE * self.answer.trail.tpot)


class Speculator:
    def __init__(self, meter: StepTimer, proposer: Proposer, config: SchedulerConfig, most_draws: int) -> None:
        self._meter, self._proposer, self._config, self._most_draws = meter, proposer, config, most_draws
        self._acceptance = Acceptance()
        self._steps_without = self._steps_with = self._rest = 0
        self._in_flight: collections.deque[list[tuple[Chunk, Sequence[Hashable]]]] = collections.deque()

    def submit(self, chunks: list[Chunk]) -> None:
        begun = time.monotonic()
        answers = [chunk for chunk in chunks if chunk.draw and len(chunk.tokens) == 1 and not chunk.scoring]
        self._acceptance.pass_a_step()
        sent: list[tuple[Chunk, Sequence[Hashable]]] = [(chunk, ()) for chunk in chunks]
        if not (answers and is_compute_bound(self._meter.step_time, len(answers), sum(a.start for a in answers))):
            # A prompt makes better use of a step's spare arithmetic.
            sent = self._with_drafts(answers) if len(answers) == len(chunks) else sent
            for chunk, _ in sent:
                chunk.features = self._proposer.features_wanted(chunk) if chunk.trail.may_draw else 0
        self._meter.leave_out(time.monotonic() - begun)
        self._in_flight.append(sent)
        self._meter.submit([chunk for chunk, _ in sent])

    def collect(self) -> list[ChunkOutput]:
        results = self._meter.collect()
        for (chunk, kinds), result in zip(self._in_flight.popleft(), results, strict=True):
            if chunk.drafts and not result.error:
                self._acceptance.learn(chunk.trail, kinds[: chunk.drafts], len(result.after_drafts))
            if chunk.features and not result.error:
                self._proposer.observe(chunk, result)
        return results

    def discard(self) -> None:
        self._meter.discard()
        self._in_flight.clear()

    def _with_drafts(self, answers: list[Chunk]) -> list[tuple[Chunk, Sequence[Hashable]]]:
        if self._rest and not any(answer.draw and answer.draw.guide for answer in answers):
            self._rest -= 1
            self._count_step(has_drafted=False)
            return [(answer, ()) for answer in answers]
        try:
            offers = list(map(self._offer, answers))
            drafts = self._drafts(offers)
        except EngineLost:
            raise
        except Exception:
            log.exception("A step failed to get its drafts, and goes on without them.")
            return [(answer, ()) for answer in answers]
        return [
            (replace(offer.answer, tokens=offer.answer.tokens + own, drafts=len(own)), offer.prospect.kinds)
            for offer, own in zip(offers, drafts, strict=True)
        ]

    def _offer(self, answer: Chunk) -> _Offer:
        draw = answer.draw
        assert draw
        room = len(answer.blocks) * self._config.block_size - len(draw.tokens)
        most = min(self._config.lookahead, room, draw.tokens_left - 1)
        forced = draw.guide.forced(draw.tokens, draw.prompt_length)[:most] if draw.guide and most else []
        prospect = (
            DraftEstimate(["forced"] * len(forced)) if forced or not most else self._proposer.prospect(answer, most)
        )
        return _Offer(answer, prospect, self._acceptance.chances(answer.trail, prospect.kinds), forced)

    def _drafts(self, offers: list[_Offer]) -> list[list[int]]:
        doubts, drafter = self._steps_without // _STEPS_TO_DOUBT, self._proposer.step_time
        costs = self._meter.step_time, drafter.scaled(0.5 ** min(doubts, 3)) if doubts else drafter
        most = self._most_draws - len(offers)
        lengths, saving = choose_lengths([offer.candidate for offer in offers], *costs, most)
        is_turned_down = not any(lengths) and drafter.seconds(1, 1) and all(offer.chances for offer in offers)
        self._rest = _STEPS_OF_REST if is_turned_down else 0
        if behind := [
            offer for offer, length in zip(offers, lengths, strict=True) if length and offer.prospect.backlog
        ]:
            self._catch_up(behind, saving, costs[1], self._spare_seconds(offers))
            candidates = [o.candidate._replace(chances=[]) if o.prospect.backlog else o.candidate for o in offers]
            lengths, _ = choose_lengths(candidates, *costs, most)
        pairs = list(zip(offers, lengths, strict=True))
        wanted = [(offer.answer, length) for offer, length in pairs if length and not offer.forced]
        self._count_step(bool(wanted))
        proposed = iter(self._proposer.propose(wanted) if wanted else ())
        return [_usable(o.answer, o.forced[:length] or next(proposed)) if length else [] for o, length in pairs]

    def _count_step(self, has_drafted: bool) -> None:
        self._steps_with += has_drafted
        self._steps_without += not has_drafted
        if self._steps_with == _STEPS_TO_KNOW:
            self._steps_with = self._steps_without = 0

    def _spare_seconds(self, offers: list[_Offer]) -> float:
        """As long as the step itself takes, if every answer's limit leaves that."""
        step = self._meter.step_time.seconds(*StepWork.of(offer.answer for offer in offers))
        return min(step, min(offer.candidate.tpot for offer in offers) - step)

    def _catch_up(self, behind: list[_Offer], saving: float, drafter: StepTime, seconds: float) -> None:
        """Only where the rest of the answer will pay for it."""
        work: list[tuple[Chunk, int]] = []
        spent, budget = StepWork(), self._config.max_num_batched_tokens
        for offer in sorted(behind, key=lambda offer: offer.prospect.backlog):
            draw, backlog, end = offer.answer.draw, offer.prospect.backlog, offer.answer.start
            assert draw
            left = min(draw.tokens_left, _LIKELY_TOKENS) if draw.params.stop_token_ids else draw.tokens_left
            count = int(min(backlog, budget - spent.tokens, drafter.tokens_within(seconds, spent, end - backlog)))
            # An answer grows by a token a step, so one at a time would never catch up.
            if count > 1 and drafter.prompt_seconds(end - backlog, end, count) < left * saving:
                work.append((offer.answer, count))
                offer.prospect = offer.prospect._replace(backlog=backlog - count)
                spent = StepWork(spent.tokens + count, 0, spent.pairs + count * (end - backlog))
        if work:
            self._proposer.catch_up(work)


def _usable(answer: Chunk, drafts: list[int]) -> list[int]:
    """Nothing is drawn after a stop token, nor after a token that the grammar rules out."""
    draw = answer.draw
    assert draw
    drafts = list(itertools.takewhile(lambda token: token not in (draw.params.stop_token_ids or ()), drafts))
    return drafts[: draw.guide.count_allowed(draw.tokens, draw.prompt_length, drafts)] if draw.guide else drafts
