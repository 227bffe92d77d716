"""Decides when a sequence must end its reasoning, from its tokens alone."""

import itertools
from collections.abc import Sequence

from common_engine.protocol.params import ReasoningLimit
from common_engine.scheduler.output import SequenceData

# A model may write this many tokens of white space before it opens its reasoning.
_MAX_LEADING_TOKENS = 16
# A grammar forbids the end marker within a UTF-8 character, so forcing it is tried again for this many tokens.
_MAX_DELAY_TOKENS = 16


def forced_end_token(sequence: SequenceData, drafts: Sequence[int]) -> int | None:
    """Returns the next token of the end marker, if the reasoning has used up its budget and is still open."""
    limit = sequence.params.reasoning_limit
    if limit is None:
        return None
    num_output_tokens = len(sequence.token_ids) + len(drafts) - sequence.num_prompt_tokens
    max_overrun = _MAX_LEADING_TOKENS + len(limit.start_token_ids) + _MAX_DELAY_TOKENS + len(limit.end_token_ids)
    # Scanning the output is slow, so it is done only in the few steps in which the budget can run out.
    if not 0 <= num_output_tokens - limit.max_tokens <= max_overrun:
        return None
    output = [*sequence.token_ids[sequence.num_prompt_tokens :], *drafts]
    reasoning = _after_start_marker(output, limit)
    if reasoning is None or len(reasoning) < limit.max_tokens:
        return None
    if any(token_id in reasoning for token_id in limit.tool_call_token_ids):
        return None
    first_end_token_id = limit.end_token_ids[0]
    if first_end_token_id not in reasoning:
        return first_end_token_id
    # An end marker of several tokens is forced to its last one, unless the model began it within the budget.
    end_index = reasoning.index(first_end_token_id)
    num_written = len(reasoning) - end_index
    was_forced = end_index >= limit.max_tokens
    return limit.end_token_ids[num_written] if was_forced and num_written < len(limit.end_token_ids) else None


def _after_start_marker(output: list[int], limit: ReasoningLimit) -> list[int] | None:
    """Returns None if the output does not begin with reasoning."""
    if not limit.start_token_ids:
        return output
    after_space = list(itertools.dropwhile(lambda token_id: token_id in limit.space_token_ids, output))
    marker_length = len(limit.start_token_ids)
    return after_space[marker_length:] if after_space[:marker_length] == limit.start_token_ids else None
