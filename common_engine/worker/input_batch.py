"""Turns a step's chunks into the plain arrays that a runner takes, in this process or another."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from common_engine.scheduler.output import Chunk, HiddenStates

Words = npt.NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class InputBatch:
    """The arrays are those of a `Batch`."""

    tokens: Words
    slots: Words
    spans: Words
    block_tables: Words
    outputs: tuple[Words, Words] | None  # their rows and spans; None if every token draws
    hidden: HiddenStates | None
    carried: npt.NDArray[np.int64] | None  # [2, count]: rows, and the draws of the step before that are their tokens


def build_input_batch(chunks: list[Chunk], in_flight: list[Chunk]) -> InputBatch:
    """`in_flight` is the step before, unless it has been committed.

    The output rows are those that draw a token, then those that score a prompt, and then those that are
    wanted as features and do not all draw. Each kind is in the chunks' order.
    """
    tokens: list[int] = []
    slots: list[int] = []
    tables: list[int] = []
    spans, drawing, scoring, featured, carried = [], [], [], [], []
    draws = {chunk.sequence: row for row, chunk in enumerate(chunk for chunk in in_flight if chunk.draw)}
    for chunk in chunks:
        row, count, table = len(tokens), len(chunk.tokens), len(tables)
        spans.append((row, count, chunk.start, table))
        if last := chunk.draw_count:
            drawing.append((row + count - last, last, chunk.start + count - last, table))
        if (last := chunk.features) > chunk.draw_count:
            featured.append((row + count - last, last, chunk.start + count - last, table))
        if score := chunk.scoring:
            scoring.append((row + score.offset, len(score.targets), chunk.start + score.offset, table))
        if chunk.follows and in_flight:
            carried.append((row, draws[chunk.sequence]))
        tokens += _known_tokens(chunk)
        slots += [chunk.slot] * count
        tables += chunk.blocks
    all_draw = sum(span[1] for span in drawing) == len(tokens)
    outputs = None if all_draw and not scoring else _outputs(drawing + scoring + featured)
    given = [chunk.hidden for chunk in chunks if chunk.hidden is not None]
    hidden = np.concatenate(given) if given else None
    pairs = np.array(carried, np.int64).T.copy() if carried else None
    return InputBatch(
        _words(tokens), _words(slots), _words(spans).reshape(-1, 4), _words(tables), outputs, hidden, pairs
    )


def split_short_spans(spans: Words, longest: int) -> Words:
    """Into a run for each token. KV is stored before any token attends, so that changes no result."""
    if longest == 1:
        return spans
    counts = np.where(spans[:, 1] <= longest, spans[:, 1], 1)
    cut = spans.repeat(counts, axis=0)
    offsets = np.arange(len(cut)) - (counts.cumsum() - counts).repeat(counts)
    cut[:, 0] += offsets
    cut[:, 2] += offsets
    cut[cut[:, 1] <= longest, 1] = 1
    return cut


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
