"""The host's side of sampling: what a step's sampler is told, and how its output is read. It needs no torch.

Sampling is a function of a sequence's tokens and parameters alone, so there is no state that a preemption or a KV
transfer could lose. Randomness is a function of (seed, choice, position).
"""

import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from common_engine.kernels.sampling_row import SamplingRow
from common_engine.protocol.events import Logprobs
from common_engine.scheduler.interface import GrammarMatchers
from common_engine.scheduler.output import Chunk, ChunkOutput, PromptLogprobsRange, SampledToken, SequenceData
from common_engine.support.errors import RequestError
from common_engine.support.math import cdiv

if TYPE_CHECKING:
    from common_engine.frontend.grammar.matcher import GrammarMatcher

# The first array holds the sampled tokens. For each entry of `logprob_rows` and then of `prompt_logprobs`, the four
# arrays of a `LogprobsTensors` follow. If hidden states were asked for, they come last.
SamplerOutput = list[npt.NDArray[Any]]

# Dividing by a lower temperature would overflow, and the result is greedy long before.
_MIN_TEMPERATURE = 1e-6
_GREEDY_ROW = SamplingRow(temperature=0, min_p=0, top_k=0, top_p=1, noise_key=0)
# JSON has no infinity, and OpenAI gives this value in its place.
_MIN_LOGPROB = -9999.0
_NOT_FINITE = "The model's logits are not finite. If it runs in float16, try --dtype bfloat16."


class LogitsAdjustment(NamedTuple):
    """What one logits processor does to a whole batch."""

    indices: npt.NDArray[np.int64]  # distinct places in the flattened logits
    values: npt.NDArray[np.float32]
    # A repetition penalty divides a positive logit and multiplies any other. Other values are added.
    is_repetition_penalty: bool


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """Plain arrays that let a device sample with no further word from the host. A row is one sampled token."""

    rows: list[SamplingRow]
    adjustments: list[LogitsAdjustment]
    bitmasks: dict[int, npt.NDArray[np.uint8]]  # by row: a bit for each allowed token, the lowest first
    logprob_rows: dict[int, list[int]]  # by the number of top logprobs that they want
    prompt_logprobs: list[PromptLogprobsRange]


class _Position(NamedTuple):
    """A position at which a token is sampled. It follows the sequence's tokens, and then any drafts."""

    sequence: SequenceData
    drafts: Sequence[int]

    @property
    def num_tokens(self) -> int:
        return len(self.sequence.token_ids) + len(self.drafts)

    @property
    def num_output_tokens(self) -> int:
        return self.num_tokens - self.sequence.num_prompt_tokens


def build_sampling_metadata(
    chunks: list[Chunk], vocab_size: int, matchers: GrammarMatchers
) -> tuple[SamplingMetadata, dict[int, RequestError]]:
    """Also returns the errors of the rows whose grammars have failed."""
    positions: list[_Position] = []
    logprob_rows: dict[int, list[int]] = {}
    for chunk in chunks:
        num_top_logprobs = None if chunk.skips_logprobs else chunk.sequence.params.logprobs
        for position in _positions_of(chunk):
            if num_top_logprobs is not None:
                logprob_rows.setdefault(num_top_logprobs, []).append(len(positions))
            positions.append(position)
    bitmasks = {}
    errors = {}
    for row, position in enumerate(positions):
        try:
            bitmask = _bitmask(position, matchers.get(position.sequence.id), vocab_size)
        except RequestError as error:
            errors[row] = error
            continue
        if bitmask is not None:
            bitmasks[row] = bitmask
    adjustments = (_adjustment(processor, positions, vocab_size) for processor in _LOGITS_PROCESSORS)
    metadata = SamplingMetadata(
        rows=[_sampling_row(position) for position in positions],
        adjustments=[adjustment for adjustment in adjustments if adjustment],
        bitmasks=bitmasks,
        logprob_rows=logprob_rows,
        prompt_logprobs=[chunk.prompt_logprobs for chunk in chunks if chunk.prompt_logprobs],
    )
    return metadata, errors


def parse_sampler_output(
    chunks: list[Chunk], metadata: SamplingMetadata, errors: dict[int, RequestError], sampler_output: SamplerOutput
) -> list[ChunkOutput]:
    arrays = (array.tolist() for array in sampler_output)
    token_ids = next(arrays)
    logprobs_by_row: dict[int, Logprobs] = {}
    for rows in metadata.logprob_rows.values():
        logprobs = _read_logprobs([token_ids[row] for row in rows], arrays)
        logprobs_by_row.update(zip(rows, logprobs, strict=True))
    results: list[SampledToken | RequestError] = []
    for row, token_id in enumerate(token_ids):
        if row in errors:
            results.append(errors[row])
        elif token_id < 0:
            results.append(RequestError(_NOT_FINITE, status=500))
        else:
            results.append(SampledToken(token_id, logprobs_by_row.get(row)))
    outputs = []
    row = 0
    hidden_row = 0
    for chunk in chunks:
        num_sampled = chunk.num_sampled_tokens
        output = _verify_drafts(chunk, results[row : row + num_sampled]) if num_sampled else ChunkOutput()
        row += num_sampled
        if chunk.prompt_logprobs:
            output.prompt_logprobs = _read_logprobs(chunk.prompt_logprobs.target_token_ids, arrays)
        if chunk.num_hidden_states:
            output.hidden_states = sampler_output[-1][hidden_row : hidden_row + chunk.num_hidden_states]
            hidden_row += chunk.num_hidden_states
        outputs.append(output)
    return outputs


def noise_key(seed: int, choice: int, position: int) -> int:
    return int.from_bytes(hashlib.blake2b(struct.pack("<3q", seed, choice, position), digest_size=8).digest())


def _positions_of(chunk: Chunk) -> list[_Position]:
    if not chunk.samples:
        return []
    if not chunk.num_draft_tokens:
        return [_Position(chunk.sequence, chunk.earlier_drafts)]
    drafts = chunk.draft_token_ids
    return [_Position(chunk.sequence, drafts[:count]) for count in range(len(drafts) + 1)]


def _sampling_row(position: _Position) -> SamplingRow:
    params = position.sequence.params
    if params.temperature < _MIN_TEMPERATURE:
        return _GREEDY_ROW
    assert params.seed is not None
    key = noise_key(params.seed, position.sequence.id.choice, position.num_tokens)
    return SamplingRow(params.temperature, params.min_p, max(params.top_k, 0), params.top_p, key)


def _bitmask(position: _Position, matcher: "GrammarMatcher | None", vocab_size: int) -> npt.NDArray[np.uint8] | None:
    """Allows the grammar's tokens, but no stop token before `min_tokens`, unless the grammar allows nothing else."""
    sequence = position.sequence
    stop_token_ids = sequence.params.stop_token_ids
    must_not_stop = stop_token_ids and position.num_output_tokens < sequence.params.min_tokens
    if not matcher and not must_not_stop:
        return None
    num_bytes = cdiv(vocab_size, 8)
    if matcher:
        bits = matcher.allowed(sequence.token_ids, sequence.num_prompt_tokens, position.drafts)
    else:
        bits = b"\xff" * num_bytes
    bitmask = np.frombuffer(bits[:num_bytes].ljust(num_bytes, b"\0"), np.uint8)
    if not must_not_stop:
        return bitmask
    is_allowed = np.unpackbits(bitmask, count=vocab_size, bitorder="little")
    is_allowed[stop_token_ids] = 0
    return np.packbits(is_allowed, bitorder="little") if is_allowed.any() else bitmask


# A logits processor returns distinct token ids, with one value for all of them or a value for each.
_TokenValues = tuple[npt.ArrayLike, npt.ArrayLike] | None


def _logit_bias(position: _Position) -> _TokenValues:
    bias = position.sequence.params.logit_bias
    return (list(bias), list(bias.values())) if bias else None


def _repetition_penalty(position: _Position) -> _TokenValues:
    penalty = position.sequence.params.repetition_penalty
    if penalty == 1:
        return None
    return np.unique([*position.sequence.token_ids, *position.drafts]), penalty


def _presence_and_frequency_penalties(position: _Position) -> _TokenValues:
    sequence = position.sequence
    params = sequence.params
    if not (params.presence_penalty or params.frequency_penalty) or not position.num_output_tokens:
        return None
    output = [*sequence.token_ids[sequence.num_prompt_tokens :], *position.drafts]
    token_ids, counts = np.unique(output, return_counts=True)
    return token_ids, -(params.presence_penalty + params.frequency_penalty * counts)


_LOGITS_PROCESSORS = (_logit_bias, _repetition_penalty, _presence_and_frequency_penalties)


def _adjustment(
    processor: Callable[[_Position], _TokenValues], positions: list[_Position], vocab_size: int
) -> LogitsAdjustment | None:
    indices: list[npt.NDArray[Any]] = []
    values: list[npt.NDArray[Any]] = []
    for row, position in enumerate(positions):
        token_values = processor(position)
        if token_values is None:
            continue
        token_ids, row_values = token_values
        indices.append(np.asarray(token_ids, np.int64) + row * vocab_size)
        values.append(np.broadcast_to(np.asarray(row_values, np.float32), len(indices[-1])))
    if not indices:
        return None
    return LogitsAdjustment(np.concatenate(indices), np.concatenate(values), processor is _repetition_penalty)


def _verify_drafts(chunk: Chunk, results: list[SampledToken | RequestError]) -> ChunkOutput:
    """A token counts if every draft before it was sampled too. An error after a draft is left for the next step."""
    first = results[0]
    if isinstance(first, RequestError):
        return ChunkOutput(error=first)
    sampled = [first]
    if chunk.num_draft_tokens:
        for draft, result in zip(chunk.draft_token_ids, results[1:], strict=True):
            if sampled[-1].token_id != draft or isinstance(result, RequestError):
                break
            sampled.append(result)
    return ChunkOutput(sampled)


def _read_logprobs(token_ids: list[int], arrays: Iterator[Any]) -> list[Logprobs]:
    """Takes the next four arrays, which are those of a `LogprobsTensors`."""
    columns = [next(arrays) for _ in range(4)]
    logprobs = []
    for token_id, logprob, rank, top_token_ids, top_logprobs in zip(token_ids, *columns, strict=True):
        top = sorted(zip(top_token_ids, top_logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))
        top = [(top_token_id, max(_MIN_LOGPROB, value)) for top_token_id, value in top]
        logprobs.append(Logprobs(token_id, max(_MIN_LOGPROB, logprob), rank, top))
    return logprobs
