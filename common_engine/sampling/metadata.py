"""The host's side of sampling: what a step's sampler is told, and how its output is read. It needs no torch.

Sampling is a function of a sequence's tokens and parameters alone, so there is no state that a preemption or a KV
transfer could lose. Randomness is a function of (seed, choice, position).
"""

import hashlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import numpy.typing as npt

from common_engine.kernels.sampling_row import PackedSamplingRows, PenaltyRows, SamplingRow, pack_sampling_rows
from common_engine.protocol.events import Logprobs
from common_engine.sampling.reasoning_end import forced_end_token
from common_engine.sampling.token_counts import TokenCountSlots, TokenCountUpdate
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
_NOISE_SOURCE = struct.Struct("<3q")
# Copying a hash is quicker than making one.
_EMPTY_NOISE_HASH = hashlib.blake2b(digest_size=8)
# JSON has no infinity, and OpenAI gives this value in its place.
_MIN_LOGPROB = -9999.0
_NOT_FINITE = "The model's logits are not finite. If it runs in float16, try --dtype bfloat16."


class LogitBias(NamedTuple):
    indices: npt.NDArray[np.int64]  # distinct places in the flattened logits
    values: npt.NDArray[np.float32]


class Penalties(NamedTuple):
    update: TokenCountUpdate
    rows: PenaltyRows


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """Plain arrays that let a device sample with no further word from the host. A row is one sampled token."""

    rows: PackedSamplingRows
    # These three are the logits processors, in the order in which they apply.
    logit_bias: LogitBias | None
    penalties: Penalties | None
    bitmasks: dict[int, npt.NDArray[np.uint8]]  # by row: a bit for each allowed token, the lowest first
    logprob_rows: dict[int, list[int]]  # by the number of top logprobs that they want
    prompt_logprobs: list[PromptLogprobsRange]


# A token is sampled at a position that follows a sequence's tokens, and then these drafts.
_Position = tuple[SequenceData, Sequence[int]]


class SamplingMetadataBuilder:
    """One builder serves one `Sampler`, which must get all that it builds, in order."""

    def __init__(self, vocab_size: int, max_num_seqs: int) -> None:
        self._vocab_size = vocab_size
        self._token_counts = TokenCountSlots(max_num_seqs, vocab_size)

    def reset(self) -> None:
        """Must be called if the sampler may have missed some metadata."""
        self._token_counts.clear()

    def build(self, chunks: list[Chunk], matchers: GrammarMatchers) -> tuple[SamplingMetadata, dict[int, RequestError]]:
        """Also returns the errors of the rows whose grammars have failed."""
        positions, logprob_rows = _list_positions(chunks)
        bitmasks, errors = self._bitmasks(positions, matchers)
        metadata = SamplingMetadata(
            rows=pack_sampling_rows(itertools.starmap(_sampling_row, positions)),
            logit_bias=self._logit_bias(positions),
            penalties=self._penalties(positions),
            bitmasks=bitmasks,
            logprob_rows=logprob_rows,
            prompt_logprobs=[chunk.prompt_logprobs for chunk in chunks if chunk.prompt_logprobs],
        )
        return metadata, errors

    def _logit_bias(self, positions: list[_Position]) -> LogitBias | None:
        indices: list[int] = []
        values: list[float] = []
        for row, (sequence, _) in enumerate(positions):
            bias = sequence.params.logit_bias
            if bias:
                indices += [row * self._vocab_size + token_id for token_id in bias]
                values += bias.values()
        return LogitBias(np.array(indices, np.int64), np.array(values, np.float32)) if indices else None

    def _penalties(self, positions: list[_Position]) -> Penalties | None:
        rows: list[int] = []
        sequences = []
        drafts_by_index = {}
        for row, (sequence, drafts) in enumerate(positions):
            params = sequence.params
            if params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty:
                if drafts:
                    drafts_by_index[len(rows)] = drafts
                rows.append(row)
                sequences.append(sequence)
        if not rows:
            return None
        padded_drafts = np.full((len(rows), max(map(len, drafts_by_index.values()), default=0)), -1, np.int32)
        for index, drafts in drafts_by_index.items():
            padded_drafts[index, : len(drafts)] = drafts
        slots, update = self._token_counts.update(sequences)
        factors = self._token_counts.penalty_factors[slots]
        return Penalties(update, PenaltyRows(np.array(rows, np.int32), slots, factors, padded_drafts))

    def _bitmasks(
        self, positions: list[_Position], matchers: GrammarMatchers
    ) -> tuple[dict[int, npt.NDArray[np.uint8]], dict[int, RequestError]]:
        bitmasks = {}
        errors = {}
        for row, (sequence, drafts) in enumerate(positions):
            params = sequence.params
            if not (params.min_tokens or params.has_token_mask or (matchers and sequence.id in matchers)):
                continue
            try:
                bitmask = _bitmask(sequence, drafts, matchers.get(sequence.id), self._vocab_size)
            except RequestError as error:
                errors[row] = error
                continue
            if bitmask is not None:
                bitmasks[row] = bitmask
        return bitmasks, errors


def parse_sampler_output(
    chunks: list[Chunk], metadata: SamplingMetadata, errors: dict[int, RequestError], sampler_output: SamplerOutput
) -> list[ChunkOutput]:
    arrays = (array.tolist() for array in sampler_output)
    token_ids = next(arrays)
    results: list[SampledToken | RequestError] = [SampledToken(token_id) for token_id in token_ids]
    for rows in metadata.logprob_rows.values():
        for row, logprobs in zip(rows, _read_logprobs([token_ids[row] for row in rows], arrays), strict=True):
            results[row] = SampledToken(token_ids[row], logprobs)
    for row in np.flatnonzero(sampler_output[0] < 0).tolist():
        results[row] = RequestError(_NOT_FINITE, status=500)
    for row, error in errors.items():
        results[row] = error
    outputs = []
    row = 0
    hidden_row = 0
    for chunk in chunks:
        if chunk.samples:
            first = results[row]
            output = ChunkOutput([first]) if isinstance(first, SampledToken) else ChunkOutput(error=first)
            row += 1
        else:
            output = ChunkOutput()
        if chunk.num_draft_tokens:
            _accept_drafts(output.sampled, chunk.draft_token_ids, results[row : row + chunk.num_draft_tokens])
            row += chunk.num_draft_tokens
        if chunk.prompt_logprobs:
            output.prompt_logprobs = _read_logprobs(chunk.prompt_logprobs.target_token_ids, arrays)
        if chunk.num_hidden_states:
            output.hidden_states = sampler_output[-1][hidden_row : hidden_row + chunk.num_hidden_states]
            hidden_row += chunk.num_hidden_states
        outputs.append(output)
    return outputs


def _list_positions(chunks: list[Chunk]) -> tuple[list[_Position], dict[int, list[int]]]:
    """Returns each row's position, and `SamplingMetadata.logprob_rows`."""
    positions: list[_Position] = []
    logprob_rows: dict[int, list[int]] = {}
    for chunk in chunks:
        if not chunk.samples:
            continue
        first_row = len(positions)
        if chunk.num_draft_tokens:
            drafts = chunk.draft_token_ids
            positions += [(chunk.sequence, drafts[:count]) for count in range(len(drafts) + 1)]
        else:
            positions.append((chunk.sequence, chunk.earlier_drafts))
        num_top_logprobs = chunk.sequence.params.logprobs
        if num_top_logprobs is not None and not chunk.skips_logprobs:
            logprob_rows.setdefault(num_top_logprobs, []).extend(range(first_row, len(positions)))
    return positions, logprob_rows


def _sampling_row(sequence: SequenceData, drafts: Sequence[int]) -> tuple[float, float, int, float, int]:
    """Returns the fields of a `SamplingRow`."""
    params = sequence.params
    if params.temperature < _MIN_TEMPERATURE:
        return _GREEDY_ROW
    noise_hash = _EMPTY_NOISE_HASH.copy()
    noise_hash.update(_NOISE_SOURCE.pack(params.seed, sequence.id.choice, len(sequence.token_ids) + len(drafts)))
    top_k = 0 if params.top_k == -1 else params.top_k
    return params.temperature, params.min_p, top_k, params.top_p, int.from_bytes(noise_hash.digest())


def _bitmask(
    sequence: SequenceData, drafts: Sequence[int], matcher: "GrammarMatcher | None", vocab_size: int
) -> npt.NDArray[np.uint8] | None:
    """Allows the grammar's tokens, less those that the request forbids.

    No stop token is allowed before `min_tokens`, unless nothing else is. The end of reasoning that has used up its
    budget overrides all but the grammar.
    """
    params = sequence.params
    num_output_tokens = len(sequence.token_ids) + len(drafts) - sequence.num_prompt_tokens
    must_not_stop = params.stop_token_ids and num_output_tokens < params.min_tokens
    bad_token_ids = _ends_of_bad_words(sequence, drafts)
    end_token_id = forced_end_token(sequence, drafts)
    has_own_mask = must_not_stop or bad_token_ids or params.allowed_token_ids or end_token_id is not None
    if not matcher and not has_own_mask:
        return None
    num_bytes = cdiv(vocab_size, 8)
    bits = matcher.allowed(sequence.token_ids, sequence.num_prompt_tokens, drafts) if matcher else b"\xff" * num_bytes
    bitmask = np.frombuffer(bits[:num_bytes].ljust(num_bytes, b"\0"), np.uint8)
    if not has_own_mask:
        return bitmask
    is_allowed = np.unpackbits(bitmask, count=vocab_size, bitorder="little")
    if end_token_id is not None and is_allowed[end_token_id]:
        return np.packbits(np.arange(vocab_size) == end_token_id, bitorder="little")
    if params.allowed_token_ids:
        is_listed = np.zeros_like(is_allowed)
        is_listed[params.allowed_token_ids] = 1
        is_allowed &= is_listed
    is_allowed[bad_token_ids] = 0
    if params.has_token_mask and not is_allowed.any():
        raise RequestError("No token is left that allowed_token_ids, bad_words and any grammar all allow.")
    bitmask = np.packbits(is_allowed, bitorder="little")
    if not must_not_stop:
        return bitmask
    is_allowed[params.stop_token_ids] = 0
    return np.packbits(is_allowed, bitorder="little") if is_allowed.any() else bitmask


def _ends_of_bad_words(sequence: SequenceData, drafts: Sequence[int]) -> list[int]:
    """Returns the tokens that would complete a bad word. As in vLLM, one that begins in the prompt does not count."""
    words = sequence.params.bad_words_token_ids
    if not words:
        return []
    start = max(sequence.num_prompt_tokens, len(sequence.token_ids) - max(map(len, words)))
    output = [*sequence.token_ids[start:], *drafts]
    return [word[-1] for word in words if len(word) == 1 or output[1 - len(word) :] == word[:-1]]


def _accept_drafts(sampled: list[SampledToken], drafts: list[int], results: list[SampledToken | RequestError]) -> None:
    """Appends the token after each draft that was sampled too. An error after a draft is left for the next step."""
    for draft, result in zip(drafts, results, strict=True):
        if not sampled or sampled[-1].token_id != draft or isinstance(result, RequestError):
            return
        sampled.append(result)


def _read_logprobs(token_ids: list[int], arrays: Iterator[Any]) -> list[Logprobs]:
    """Takes the next four arrays, which are those of a `LogprobsTensors`."""
    columns = [next(arrays) for _ in range(4)]
    logprobs = []
    for token_id, logprob, rank, top_token_ids, top_logprobs in zip(token_ids, *columns, strict=True):
        top = sorted(zip(top_token_ids, top_logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))
        top = [(top_token_id, max(_MIN_LOGPROB, value)) for top_token_id, value in top]
        logprobs.append(Logprobs(token_id, max(_MIN_LOGPROB, logprob), rank, top))
    return logprobs
