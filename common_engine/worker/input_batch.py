"""Turns a step's chunks into the plain arrays that a model runner takes, in this process or another."""

import itertools
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from common_engine.scheduler.output import Chunk, HiddenStates
from common_engine.support.math import cdiv
from common_engine.worker.prompt_inputs import Int32Array, PromptInputs, build_prompt_inputs


class _Span(NamedTuple):
    """Consecutive tokens of one sequence, as a row of `AttentionMetadata.spans` describes them."""

    first_row: int
    num_tokens: int
    first_position: int
    block_table_offset: int

    def part(self, offset: int, num_tokens: int) -> "_Span":
        return _Span(self.first_row + offset, num_tokens, self.first_position + offset, self.block_table_offset)

    def last(self, num_tokens: int) -> "_Span":
        return self.part(self.num_tokens - num_tokens, num_tokens)


@dataclass(frozen=True, slots=True)
class InputBatch:
    """A row is one token of the step."""

    input_ids: Int32Array
    lora_indices: Int32Array
    spans: Int32Array  # [chunks, 4]
    block_tables: Int32Array  # [groups, blocks]: in each attention group, the sequences' tables end to end
    # This is [groups, chunks + rows]: in each recurrent group, the tables that `RecurrentKernel` describes, end to end.
    state_tables: Int32Array | None
    outputs: tuple[Int32Array, Int32Array] | None  # the output rows and their spans, or None if every row samples
    hidden_states: HiddenStates | None
    # This is [2, count]: the rows that hold a placeholder, and which of the previous step's tokens belongs in each.
    placeholders: npt.NDArray[np.int64] | None
    hidden_state_rows: list[int]  # the output rows whose hidden states go back to the host
    prompts: PromptInputs


class BlockTablePacker:
    """Converts block tables to arrays. It keeps those of the last step, as most tables stay the same for many steps."""

    def __init__(self) -> None:
        # The key is a table's id. The table is kept beside its bytes, so that no other can get that id.
        self._packed: dict[int, tuple[list[int], bytes]] = {}

    def pack(self, tables: list[list[int]]) -> Int32Array:
        """Returns the tables end to end. A table must never change, and so the scheduler replaces one that grows."""
        previous = self._packed
        entries = [previous.get(id(table)) or (table, struct.pack(f"{len(table)}i", *table)) for table in tables]
        self._packed = dict(zip(map(id, tables), entries, strict=True))
        return np.frombuffer(bytearray().join([packed for _, packed in entries]), np.int32)


def build_input_batch(
    chunks: list[Chunk], previous_chunks: list[Chunk], packer: BlockTablePacker | None = None
) -> InputBatch:
    """`previous_chunks` are those of the previous step, if that is still in flight.

    The model computes final hidden states only for the output rows. Those are the rows that sample, then those for
    prompt logprobs or pooling, and then any others whose hidden states a drafter wants. Each kind is in the chunks'
    order.
    """
    token_ids: list[int] = []
    for chunk in chunks:
        # On the device, a placeholder is overwritten with a token of the previous step.
        token_ids += _known_token_ids(chunk) if chunk.has_placeholder and not previous_chunks else chunk.token_ids
    spans = _chunk_spans(chunks)
    state_slots = chunks[0].state_slots
    num_recurrent_groups = len(state_slots.block_ids) if state_slots else 0
    num_attention_groups = len(chunks[0].block_tables) - num_recurrent_groups
    tables = [chunk.block_tables[group] for group in range(num_attention_groups) for chunk in chunks]
    num_blocks = spans[-1, 3] + len(chunks[-1].block_tables[0])
    output_spans, hidden_state_rows = _output_spans(chunks, spans)
    input_hidden_states = [chunk.input_hidden_states for chunk in chunks if chunk.input_hidden_states is not None]
    return InputBatch(
        input_ids=_int32_array(token_ids),
        lora_indices=_int32_array([chunk.lora_index for chunk in chunks]).repeat(spans[:, 1]),
        spans=spans,
        block_tables=(packer or BlockTablePacker()).pack(tables).reshape(num_attention_groups, num_blocks),
        state_tables=np.concatenate([_state_tables(chunk) for chunk in chunks], axis=1) if state_slots else None,
        outputs=None if output_spans is None else _pack_outputs(output_spans),
        hidden_states=np.concatenate(input_hidden_states) if input_hidden_states else None,
        placeholders=_placeholder_sources(chunks, spans, previous_chunks) if previous_chunks else None,
        hidden_state_rows=hidden_state_rows,
        prompts=build_prompt_inputs(chunks, spans),
    )


def flat_tables(inputs: InputBatch) -> Int32Array:
    """Returns the tables of all the KV cache groups end to end."""
    if inputs.state_tables is None:
        return inputs.block_tables.reshape(-1)
    return np.concatenate((inputs.block_tables, inputs.state_tables), axis=None)


def attention_spans(inputs: InputBatch, spans: Int32Array) -> list[Int32Array]:
    """Returns these spans once for each attention group, with offsets into `flat_tables`."""
    num_groups, num_blocks = inputs.block_tables.shape
    return [
        spans + np.array([0, 0, 0, group * num_blocks], np.int32) if group else spans for group in range(num_groups)
    ]


def recurrent_spans(inputs: InputBatch) -> list[Int32Array]:
    """Returns the chunks' spans once for each recurrent group, with offsets into `flat_tables`."""
    if inputs.state_tables is None:
        return []
    spans = inputs.spans.copy()
    spans[:, 3] = inputs.block_tables.size + spans[:, 0] + np.arange(len(spans))
    num_groups, table_size = inputs.state_tables.shape
    return [spans + np.array([0, 0, 0, group * table_size], np.int32) for group in range(num_groups)]


def max_query_len(spans: Int32Array) -> int:
    return int(spans[:, 1].max(initial=1))


def _state_tables(chunk: Chunk) -> Int32Array:
    """Returns, for each recurrent group, the block of the state before the chunk and of that after each token."""
    assert chunk.state_slots
    slots = np.array(chunk.state_slots.block_ids, np.int32)
    num_groups, num_slots = slots.shape
    current = chunk.state_slots.current
    block_size = chunk.state_slots.block_size
    tables = np.full((num_groups, 1 + len(chunk.token_ids)), -1, np.int32)
    tables[:, 0] = slots[:, current % num_slots]
    # Any draft may turn out to be the last that is accepted, so the state after each is kept.
    num_kept = 1 + chunk.num_draft_tokens
    tables[:, -num_kept:] = slots[:, (current + 1 + np.arange(num_kept)) % num_slots]
    first_boundary = max(cdiv(chunk.start, block_size), 1) * block_size
    for boundary in range(first_boundary, chunk.end + 1, block_size):
        checkpoints = [table[boundary // block_size - 1] for table in chunk.block_tables[-num_groups:]]
        tables[:, boundary - chunk.start] = checkpoints
    return tables


def _known_token_ids(chunk: Chunk) -> list[int]:
    """A placeholder's real token is known once the previous step has committed, unless its sequence has finished."""
    return chunk.sequence.token_ids[chunk.start : chunk.start + 1] or chunk.token_ids


def _chunk_spans(chunks: list[Chunk]) -> Int32Array:
    values: list[int] = []
    first_row = 0
    table_offset = 0
    for chunk in chunks:
        values += (first_row, len(chunk.token_ids), chunk.start, table_offset)
        first_row += len(chunk.token_ids)
        table_offset += len(chunk.block_tables[0])
    return _int32_array(values).reshape(-1, 4)


def _int32_array(values: list[int]) -> Int32Array:
    """This takes a third of the time that `np.array` does."""
    return np.frombuffer(bytearray(struct.pack(f"{len(values)}i", *values)), np.int32)


def _output_spans(chunks: list[Chunk], spans: Int32Array) -> tuple[list[_Span] | None, list[int]]:
    """Returns the spans of the output rows, or None if they are all the rows, and then `hidden_state_rows`."""
    only_sample = (chunk.samples and not chunk.prompt_logprobs and not chunk.num_hidden_states for chunk in chunks)
    if max_query_len(spans) == 1 and all(only_sample):
        return None, []
    pairs = list(zip(chunks, map(_Span._make, spans.tolist()), strict=True))
    if all(chunk.num_sampled_tokens == span.num_tokens and not chunk.prompt_logprobs for chunk, span in pairs):
        output_spans = None
        num_output_rows = 0
    else:
        output_spans = [span.last(chunk.num_sampled_tokens) for chunk, span in pairs if chunk.samples]
        for chunk, span in pairs:
            if chunk.prompt_logprobs:
                wanted = chunk.prompt_logprobs
                output_spans.append(span.part(wanted.offset, len(wanted.target_token_ids)))
            elif chunk.pooled_tokens:
                output_spans.append(span.part(chunk.pooled_tokens.start, len(chunk.pooled_tokens)))
        num_output_rows = sum(span.num_tokens for span in output_spans)
    hidden_state_rows: list[int] = []
    num_sampled_rows = 0
    for chunk, span in pairs:
        num_sampled_rows += chunk.num_sampled_tokens
        if chunk.num_hidden_states > chunk.num_sampled_tokens:
            assert output_spans is not None
            output_spans.append(span.last(chunk.num_hidden_states))
            hidden_state_rows += range(num_output_rows, num_output_rows + chunk.num_hidden_states)
            num_output_rows += chunk.num_hidden_states
        elif chunk.num_hidden_states:
            hidden_state_rows += range(num_sampled_rows - chunk.num_hidden_states, num_sampled_rows)
    return output_spans, hidden_state_rows


def _pack_outputs(output_spans: list[_Span]) -> tuple[Int32Array, Int32Array]:
    """Returns the output rows, and their spans as they lie once the other rows have been dropped."""
    rows: list[int] = []
    packed_spans = []
    for span in output_spans:
        packed_spans.append(span._replace(first_row=len(rows)))
        rows += range(span.first_row, span.first_row + span.num_tokens)
    return np.array(rows, np.int32), _span_array(packed_spans)


def _placeholder_sources(
    chunks: list[Chunk], spans: Int32Array, previous_chunks: list[Chunk]
) -> npt.NDArray[np.int64] | None:
    has_placeholder = np.frombuffer(bytes([chunk.has_placeholder for chunk in chunks]), np.bool_)
    if not has_placeholder.any():
        return None
    sampled_ids = [chunk.sequence.id for chunk in previous_chunks if chunk.samples]
    sampled_row = dict(zip(sampled_ids, itertools.count()))
    sampled_rows = [sampled_row[chunk.sequence.id] for chunk in chunks if chunk.has_placeholder]
    return np.array([spans[has_placeholder, 0], _int32_array(sampled_rows)], np.int64)


def _span_array(spans: list[_Span]) -> Int32Array:
    return np.fromiter(itertools.chain.from_iterable(spans), np.int32, 4 * len(spans)).reshape(-1, 4)
