"""Turns a step's chunks into the plain arrays that a runner takes, in this process or another."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from common_engine.scheduling.plan import Chunk

Words = npt.NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class StepInputs:
    """The arrays are those of a `Batch`."""

    tokens: Words
    spans: Words
    block_tables: Words
    outputs: tuple[Words, Words] | None  # their rows and spans; None if each chunk is one token, which draws
    carried: npt.NDArray[np.int64] | None  # [2, count]: rows, and the draws of the step before that are their tokens


def gather_inputs(chunks: list[Chunk], in_flight: list[Chunk]) -> StepInputs:
    """`in_flight` is the step before, unless it has been committed.

    The output rows are those that draw a token, and then those that score a prompt, each in the chunks' order.
    """
    tokens: list[int] = []
    tables: list[int] = []
    spans, drawing, scoring, carried = [], [], [], []
    draws = {chunk.sequence: row for row, chunk in enumerate(chunk for chunk in in_flight if chunk.draw)}
    for chunk in chunks:
        row, count, table = len(tokens), len(chunk.tokens), len(tables)
        spans.append((row, count, chunk.start, table))
        if chunk.draw:
            drawing.append((row + count - 1, 1, chunk.start + count - 1, table))
        if score := chunk.scoring:
            scoring.append((row + score.offset, len(score.targets), chunk.start + score.offset, table))
        if chunk.follows and in_flight:
            carried.append((row, draws[chunk.sequence]))
        tokens += _known_tokens(chunk)
        tables += chunk.blocks
    outputs = None if len(drawing) == len(tokens) and not scoring else _outputs(drawing + scoring)
    pairs = np.array(carried, np.int64).T.copy() if carried else None
    return StepInputs(_words(tokens), _words(spans).reshape(-1, 4), _words(tables), outputs, pairs)


def _known_tokens(chunk: Chunk) -> list[int]:
    """A chunk that follows has its token once the step before is committed, unless its sequence has ended."""
    return (chunk.follows and chunk.draw and chunk.draw.tokens[chunk.start : chunk.start + 1]) or chunk.tokens


def _outputs(wanted: list[tuple[int, int, int, int]]) -> tuple[Words, Words]:
    rows: list[int] = []
    spans = []
    for row, count, position, table in wanted:
        spans.append((len(rows), count, position, table))
        rows += range(row, row + count)
    return _words(rows), _words(spans).reshape(-1, 4)


def _words(values: object) -> Words:
    return np.array(values, np.int32)
