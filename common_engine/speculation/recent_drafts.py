"""Measures what speculative decoding gains on a node, so that routers can count on it when they predict TPOT."""

from common_engine.scheduler.output import ModelRunnerOutput
from common_engine.scheduler.step_time import Drafting

# The sums decay by this factor in each step that decodes, so they cover several requests.
_DECAY = 1 - 1 / 512
# The sums start with this many decodes that had no draft, so that a few lucky ones promise little.
_PRIOR_DECODES = 32


class RecentDrafts:
    def __init__(self) -> None:
        self._num_steps = float(_PRIOR_DECODES)
        self._num_decodes = float(_PRIOR_DECODES)
        self._num_drafts = 0.0
        self._num_accepted = 0.0
        self._seconds = 0.0

    def add_seconds(self, seconds: float) -> None:
        """Counts time that went on drafting."""
        self._seconds += seconds

    def add_step(self, step: ModelRunnerOutput) -> None:
        num_decodes = sum(chunk.start >= chunk.sequence.num_prompt_tokens for chunk in step.chunks)
        if not num_decodes:
            return
        self._num_steps = _DECAY * self._num_steps + 1
        self._num_decodes = _DECAY * self._num_decodes + num_decodes
        self._num_drafts = _DECAY * self._num_drafts + sum(chunk.num_draft_tokens for chunk in step.chunks)
        self._num_accepted = _DECAY * self._num_accepted + sum(output.num_accepted_drafts for output in step.outputs)
        self._seconds *= _DECAY

    def means(self) -> Drafting:
        return Drafting(
            drafts_per_decode=self._num_drafts / self._num_decodes,
            accepted_per_decode=self._num_accepted / self._num_decodes,
            drafting_seconds=self._seconds / self._num_steps,
        )
