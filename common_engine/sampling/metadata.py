"""Turns a step's draws into plain arrays, so that a device can carry them out with no word from the host.

All of it is a function of each sequence's tokens and parameters, so there is no state that a preemption
or a hand-off could lose. Randomness is a function of (seed, choice, position).
"""

import hashlib
import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from common_engine.kernels.sampling_row import SamplingRow
from common_engine.scheduler.output import Chunk, PromptLogprobsRange, SamplingInput
from common_engine.support.errors import RequestError

# Dividing by less would overflow, and the result is greedy long before.
_GREEDY_BELOW = 1e-6
# Distinct tokens, and one value for all or for each.
_Change = tuple[npt.ArrayLike, npt.ArrayLike] | None


class LogitsAdjustment(NamedTuple):
    """A change to some logits before the draw."""

    places: npt.NDArray[np.int64]  # distinct, in the flattened logits
    values: npt.NDArray[np.float32]
    is_penalty: bool  # a positive logit is divided by its value and any other multiplied, rather than added to


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """A row is the number of a draw within its step."""

    settings: list[SamplingRow]
    edits: list[LogitsAdjustment]
    masks: dict[int, npt.NDArray[np.uint8]]  # by row: a bit for each token that may be drawn, the lowest first
    logprob_rows: dict[int, list[int]]  # by the number of top tokens that they want
    scorings: list[PromptLogprobsRange]
    feature_rows: list[int]  # of the hidden states that are sent back, among those of `gather_inputs`


def build_sampling_metadata(chunks: list[Chunk], vocab_size: int) -> tuple[SamplingMetadata, dict[int, RequestError]]:
    """With the errors of the rows whose grammars have failed."""
    draws = [draw for chunk in chunks for draw in chunk.draws]
    masks, errors, logprob_rows = {}, {}, defaultdict(list)
    for row, draw in enumerate(draws):
        if draw.params.logprobs is not None and draw.is_scored:
            logprob_rows[draw.params.logprobs].append(row)
        try:
            if (mask := _mask(draw, vocab_size)) is not None:
                masks[row] = mask
        except RequestError as error:
            errors[row] = error
    edits = [edit for change in _CHANGES if (edit := _edit(change, draws, vocab_size))]
    scorings = [chunk.scoring for chunk in chunks if chunk.scoring]
    features = _feature_rows(chunks, len(draws) + sum(len(scoring.targets) for scoring in scorings))
    return SamplingMetadata(
        [_settings(draw) for draw in draws], edits, masks, dict(logprob_rows), scorings, features
    ), errors


def _feature_rows(chunks: list[Chunk], first_extra: int) -> list[int]:
    rows, drawn, extra = list[int](), 0, first_extra
    for chunk in chunks:
        drawn += chunk.draw_count
        extra += chunk.features * (is_extra := chunk.features > chunk.draw_count)
        if chunk.features:
            end = extra if is_extra else drawn
            rows += range(end - chunk.features, end)
    return rows


def noise_key(seed: int, choice: int, position: int) -> int:
    return int.from_bytes(hashlib.blake2b(struct.pack("<3q", seed, choice, position), digest_size=8).digest())


def _settings(draw: SamplingInput) -> SamplingRow:
    params = draw.params
    if params.temperature < _GREEDY_BELOW:
        return SamplingRow(0, 0, 0, 1, 0)
    assert params.seed is not None
    key = noise_key(params.seed, draw.choice, draw.position)
    return SamplingRow(params.temperature, params.min_p, max(params.top_k, 0), params.top_p, key)


def _mask(draw: SamplingInput, vocab_size: int) -> npt.NDArray[np.uint8] | None:
    """The grammar's tokens, less the stop tokens before `min_tokens`. A grammar that has ended overrules that."""
    is_early = draw.position - draw.prompt_length < draw.params.min_tokens
    if not (draw.guide or (is_early and draw.params.stop_token_ids)):
        return None
    size = -(-vocab_size // 8)
    bits = draw.guide.allowed(draw.tokens, draw.prompt_length, draw.drafts) if draw.guide else b"\xff" * size
    allowed = np.frombuffer(bits[:size].ljust(size, b"\0"), np.uint8)
    if not is_early:
        return allowed
    going_on = np.unpackbits(allowed, count=vocab_size, bitorder="little")
    going_on[draw.params.stop_token_ids or []] = 0
    return np.packbits(going_on, bitorder="little") if going_on.any() else allowed


def _edit(
    change: Callable[[SamplingInput], _Change], draws: list[SamplingInput], vocab_size: int
) -> LogitsAdjustment | None:
    places: list[npt.NDArray[Any]] = []
    values: list[npt.NDArray[Any]] = []
    for row, draw in enumerate(draws):
        if found := change(draw):
            places.append(np.asarray(found[0], np.int64) + row * vocab_size)
            values.append(np.broadcast_to(np.asarray(found[1], np.float32), len(places[-1])))
    return (
        LogitsAdjustment(np.concatenate(places), np.concatenate(values), change is _repetition_penalty)
        if places
        else None
    )


def _bias(draw: SamplingInput) -> _Change:
    bias = draw.params.logit_bias
    return (list(bias), list(bias.values())) if bias else None


def _repetition_penalty(draw: SamplingInput) -> _Change:
    penalty = draw.params.repetition_penalty
    return None if penalty == 1 else (np.unique([*draw.tokens, *draw.drafts]), penalty)


def _presence_and_frequency_penalties(draw: SamplingInput) -> _Change:
    presence, frequency = draw.params.presence_penalty, draw.params.frequency_penalty
    if not (presence or frequency) or draw.position == draw.prompt_length:
        return None
    seen, counts = np.unique([*draw.tokens[draw.prompt_length :], *draw.drafts], return_counts=True)
    return seen, -(presence + frequency * counts)


_CHANGES = (_bias, _repetition_penalty, _presence_and_frequency_penalties)
