"""Speculative decoding: adds draft tokens to a step's decodes, where they are worth their time.

The target model samples each position with the request's own seed, exactly as it would without drafts. Drafts are
accepted until the first mismatch, so they never change a token.

Under async scheduling every step is scheduled while the previous one runs. One without drafts is also launched then.
One with drafts is launched as soon as the previous step's tokens are known.
"""

import itertools
import logging
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from common_engine.scheduler.interface import GrammarMatchers, StepHook
from common_engine.scheduler.output import Chunk, ModelRunnerOutput, SequenceId
from common_engine.scheduler.scheduler import SchedulerConfig
from common_engine.scheduler.step_time import StepTime, StepWork
from common_engine.scheduler.step_timer import StepTimer
from common_engine.scheduler.token_budget import TPOT_SHARE
from common_engine.speculation.draft_lengths import AcceptanceModel, Candidate, choose_lengths, is_compute_bound
from common_engine.speculation.proposer import DraftEstimate, DraftRequest, Proposer
from common_engine.speculation.recent_drafts import RecentDrafts
from common_engine.support.errors import EngineLost

log = logging.getLogger("baton.engine")

# A sequence that has stop tokens is not expected to go on for longer than this.
_EXPECTED_TOKENS_LEFT = 128
# A drafter that seems too slow is never used, and so never timed again. Its estimated cost is therefore halved after
# each such run of steps without drafts, until it has drafted in enough steps to have been timed anew.
_STEPS_PER_HALVING = 512
_MAX_HALVINGS = 3
_STEPS_TO_RETIME = 16
# Asking a drafter for estimates costs about 1% of a step, so after a step without drafts it is left alone for a while.
_BACKOFF_STEPS = 7


class _DraftBudget(NamedTuple):
    max_num_drafts: int
    prompt_seconds: float  # what the step's prompts add to its time


@dataclass(slots=True)
class _DraftOption:
    decode: Chunk
    estimate: DraftEstimate
    probabilities: list[float]
    forced_token_ids: list[int]  # what its grammar forces, which is drafted in place of the proposer's tokens
    max_tpot: float  # what its SLO leaves for the decodes and their drafts

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.probabilities, self.decode.start, bool(self.forced_token_ids), self.max_tpot)


class Speculator(StepHook):
    def __init__(self, timer: StepTimer, proposer: Proposer, config: SchedulerConfig, max_num_sampled: int) -> None:
        """A step samples at most `max_num_sampled` tokens, counting those after drafts."""
        self._timer = timer
        self._proposer = proposer
        self._config = config
        self._max_num_sampled = max_num_sampled
        self._acceptance = AcceptanceModel()
        self._recent_drafts = RecentDrafts()
        # This has an entry for every sequence that has been seen, with the kinds of its latest drafts.
        self._draft_kinds: dict[SequenceId, Sequence[Hashable]] = {}
        self._num_steps_without_drafter = 0
        self._num_steps_with_drafter = 0
        self._num_backoff_steps = 0
        self._num_fruitless_tries = 0
        self._has_drafts_in_flight = False

    def needs_previous_output(self, chunks: list[Chunk], matchers: GrammarMatchers) -> bool:
        """Drafts continue the latest tokens, and the positions after drafts depend on how many of them are accepted."""
        if self._has_drafts_in_flight:
            return True
        decodes = [chunk for chunk in chunks if _is_decode(chunk)]
        if not decodes or self._is_compute_bound(decodes) or self._is_backing_off(decodes, matchers):
            return False
        return self._budget_beside_prompts(chunks).max_num_drafts > 0

    def before_step(self, chunks: list[Chunk], matchers: GrammarMatchers) -> list[Chunk]:
        start = time.monotonic()
        self._acceptance.advance_step()
        decodes = [chunk for chunk in chunks if _is_decode(chunk)]
        if not decodes or not self._is_compute_bound(decodes):
            for chunk in chunks:
                self._draft_kinds.setdefault(chunk.sequence.id, ())
            if decodes:
                drafted = iter(self._add_drafts(decodes, matchers, self._budget_beside_prompts(chunks)))
                chunks = [next(drafted) if _is_decode(chunk) else chunk for chunk in chunks]
            for chunk in chunks:
                chunk.num_hidden_states = self._proposer.num_hidden_states_needed(chunk)
        self._has_drafts_in_flight = any(chunk.num_draft_tokens for chunk in chunks)
        seconds = time.monotonic() - start
        self._timer.exclude(seconds)
        self._recent_drafts.add_seconds(seconds)
        return chunks

    def after_step(self, step: ModelRunnerOutput) -> None:
        self._recent_drafts.add_step(step)
        self._timer.drafting = self._recent_drafts.means()
        for chunk, output in zip(step.chunks, step.outputs, strict=True):
            if output.error:
                continue
            if chunk.num_draft_tokens:
                kinds = self._draft_kinds[chunk.sequence.id][: chunk.num_draft_tokens]
                self._acceptance.learn(chunk.sequence.id, kinds, output.num_accepted_drafts)
            if chunk.num_hidden_states:
                self._proposer.observe(chunk, output)

    def forget(self, sequence_ids: list[SequenceId]) -> None:
        for sequence_id in sequence_ids:
            self._draft_kinds.pop(sequence_id, None)
            self._acceptance.forget(sequence_id)
            self._proposer.forget(sequence_id)

    def reset(self) -> None:
        self.forget(list(self._draft_kinds))

    def _is_compute_bound(self, decodes: list[Chunk]) -> bool:
        step_time = self._timer.step_time
        num_context_tokens = step_time.window.total_context_len([decode.start for decode in decodes])
        return is_compute_bound(step_time, len(decodes), num_context_tokens)

    def _is_backing_off(self, decodes: list[Chunk], matchers: GrammarMatchers) -> bool:
        """A grammar may force tokens at any step, and those drafts cost nothing."""
        return self._num_backoff_steps > 0 and not any(decode.sequence.id in matchers for decode in decodes)

    def _budget_beside_prompts(self, chunks: list[Chunk]) -> _DraftBudget:
        """Drafts get only the tokens that the scheduler has left over, so they take none from a prompt."""
        num_sampled = sum(chunk.samples for chunk in chunks)
        num_tokens = sum(len(chunk.token_ids) for chunk in chunks)
        max_num_drafts = min(self._max_num_sampled - num_sampled, self._config.max_num_batched_tokens - num_tokens)
        prompts = [chunk for chunk in chunks if not _is_decode(chunk)]
        step_time = self._timer.step_time
        prompt_seconds = step_time.seconds(*StepWork.of(prompts, step_time.window)) - step_time.base if prompts else 0
        return _DraftBudget(max(max_num_drafts, 0), prompt_seconds)

    def _add_drafts(self, decodes: list[Chunk], matchers: GrammarMatchers, budget: _DraftBudget) -> list[Chunk]:
        if not budget.max_num_drafts:
            return decodes
        if self._is_backing_off(decodes, matchers):
            self._num_backoff_steps -= 1
            self._count_step(used_drafter=False)
            return decodes
        try:
            options = [self._option_for(decode, matchers, budget.prompt_seconds) for decode in decodes]
            drafts = self._draft(options, matchers, budget.max_num_drafts)
        except EngineLost:
            raise
        except Exception:
            log.exception("A step failed to get its drafts, and goes on without them.")
            return decodes
        chunks = []
        for option, token_ids in zip(options, drafts, strict=True):
            decode = option.decode
            self._draft_kinds[decode.sequence.id] = option.estimate.kinds
            chunks.append(replace(decode, token_ids=decode.token_ids + token_ids, num_draft_tokens=len(token_ids)))
        return chunks

    def _option_for(self, decode: Chunk, matchers: GrammarMatchers, prompt_seconds: float) -> _DraftOption:
        sequence = decode.sequence
        num_slots = len(decode.block_tables[0]) * self._config.kv_cache.block_size
        num_free_slots = max(num_slots - len(sequence.token_ids) - self._config.num_slots_after_drafts, 0)
        max_num_drafts = min(self._config.num_lookahead_tokens, num_free_slots, sequence.num_tokens_left - 1)
        matcher = matchers.get(sequence.id)
        forced = []
        if matcher and max_num_drafts:
            forced = matcher.forced(sequence.token_ids, sequence.num_prompt_tokens)[:max_num_drafts]
        if forced or not max_num_drafts:
            estimate = DraftEstimate(["forced"] * len(forced))
        else:
            estimate = self._proposer.estimate(decode, max_num_drafts)
        probabilities = self._acceptance.predict(sequence.id, estimate.kinds)
        return _DraftOption(decode, estimate, probabilities, forced, TPOT_SHARE * sequence.tpot_slo - prompt_seconds)

    def _draft(self, options: list[_DraftOption], matchers: GrammarMatchers, max_num_drafts: int) -> list[list[int]]:
        lengths = self._choose_lengths(options, max_num_drafts)
        requests = [
            DraftRequest(option.decode, length)
            for option, length in zip(options, lengths, strict=True)
            if length and not option.forced_token_ids
        ]
        self._count_step(used_drafter=bool(requests))
        proposals = iter(self._proposer.propose(requests, matchers) if requests else ())
        drafts: list[list[int]] = []
        for option, length in zip(options, lengths, strict=True):
            if not length:
                drafts.append([])
                continue
            token_ids = option.forced_token_ids[:length] if option.forced_token_ids else next(proposals)
            drafts.append(_usable_drafts(option.decode, token_ids, matchers))
        return drafts

    def _choose_lengths(self, options: list[_DraftOption], max_num_drafts: int) -> list[int]:
        """A sequence whose drafter lags gets drafts only if the drafter can catch up with it now."""
        target = self._timer.step_time
        drafter = self._proposer.step_time
        num_halvings = min(self._num_steps_without_drafter // _STEPS_PER_HALVING, _MAX_HALVINGS)
        if num_halvings:
            drafter = drafter.scaled(0.5**num_halvings)
        candidates = [option.candidate for option in options]
        lengths, seconds_saved = choose_lengths(candidates, target, drafter, max_num_drafts)
        all_declined = not any(lengths) and all(option.probabilities for option in options)
        self._num_backoff_steps = _BACKOFF_STEPS if all_declined and drafter.seconds(1, 1) else 0
        self._num_fruitless_tries = 0 if any(lengths) else self._num_fruitless_tries + 1
        if self._config.async_scheduling and not self._num_backoff_steps:
            # Each try leaves the device idle for a moment, so they become rarer while they find nothing.
            self._num_backoff_steps = min(self._num_fruitless_tries // 2, _BACKOFF_STEPS)
        lagging = [
            option
            for option, length in zip(options, lengths, strict=True)
            if length and option.estimate.num_lagging_tokens
        ]
        if not lagging:
            return lengths
        self._catch_up(lagging, seconds_saved, drafter, self._spare_seconds(options))
        candidates = [
            option.candidate._replace(probabilities=[]) if option.estimate.num_lagging_tokens else option.candidate
            for option in options
        ]
        return choose_lengths(candidates, target, drafter, max_num_drafts).lengths

    def _count_step(self, *, used_drafter: bool) -> None:
        if used_drafter:
            self._num_steps_with_drafter += 1
        else:
            self._num_steps_without_drafter += 1
        if self._num_steps_with_drafter == _STEPS_TO_RETIME:
            self._num_steps_with_drafter = 0
            self._num_steps_without_drafter = 0

    def _spare_seconds(self, options: list[_DraftOption]) -> float:
        """Catching up may take as long as the step itself, if every sequence's TPOT SLO leaves room for that."""
        step_time = self._timer.step_time
        step_seconds = step_time.seconds(*StepWork.of((option.decode for option in options), step_time.window))
        return min(step_seconds, min(option.max_tpot for option in options) - step_seconds)

    def _catch_up(
        self, lagging: list[_DraftOption], seconds_saved_per_token: float, drafter: StepTime, spare_seconds: float
    ) -> None:
        """Has the drafter compute lagging tokens, but only where the rest of the sequence will pay for that."""
        requests = []
        work = StepWork()
        for option in sorted(lagging, key=lambda option: option.estimate.num_lagging_tokens):
            sequence = option.decode.sequence
            num_lagging = option.estimate.num_lagging_tokens
            end = option.decode.start
            start = end - num_lagging
            num_tokens_left = sequence.num_tokens_left
            if sequence.params.stop_token_ids:
                num_tokens_left = min(num_tokens_left, _EXPECTED_TOKENS_LEFT)
            token_budget = self._config.max_num_batched_tokens - work.num_tokens
            num_tokens = int(min(num_lagging, token_budget, drafter.tokens_within(spare_seconds, work, start)))
            # A sequence grows by a token in each step, so one token at a time would never catch up.
            if num_tokens <= 1:
                continue
            if drafter.prefill_seconds(start, end, num_tokens) < num_tokens_left * seconds_saved_per_token:
                requests.append(DraftRequest(option.decode, num_tokens))
                option.estimate = option.estimate._replace(num_lagging_tokens=num_lagging - num_tokens)
                work = work.plus(StepWork(num_tokens, num_pairs=num_tokens * start))
        if requests:
            self._proposer.catch_up(requests)


def _is_decode(chunk: Chunk) -> bool:
    return chunk.samples and len(chunk.token_ids) == 1 and not chunk.prompt_logprobs


def _usable_drafts(decode: Chunk, token_ids: list[int], matchers: GrammarMatchers) -> list[int]:
    """Cuts drafts short at a stop token, or at a token that the grammar forbids, as nothing is sampled after those."""
    sequence = decode.sequence
    stop_token_ids = sequence.params.stop_token_ids or ()
    token_ids = list(itertools.takewhile(lambda token_id: token_id not in stop_token_ids, token_ids))
    matcher = matchers.get(sequence.id)
    if matcher:
        return token_ids[: matcher.count_allowed(sequence.token_ids, sequence.num_prompt_tokens, token_ids)]
    return token_ids
