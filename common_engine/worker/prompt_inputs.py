"""The arrays that a step needs for prompts that are not plain causal text. `PromptLayout` describes those."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from common_engine.protocol.media import Embeddings, MediaItem
from common_engine.scheduler.output import Chunk
from common_engine.scheduler.prompt_layout import PromptLayout

Int32Array = npt.NDArray[np.int32]


class MediaInputs(NamedTuple):
    rows: Int32Array  # those that hold a placeholder token, in rising order
    embeddings: Embeddings


@dataclass(frozen=True, slots=True)
class PromptInputs:
    """A field is None if no chunk of the step needs it."""

    media: MediaInputs | None = None
    context_lens: Int32Array | None = None  # [rows], as `AttentionOptions` describes them
    token_type_ids: Int32Array | None = None  # [rows]
    mrope_positions: Int32Array | None = None  # [rows, 3]
    # This is [chunks, 2]: the length of each sequence's encoder input, and where its decoder's tokens start.
    encoder_extents: Int32Array | None = None

    @property
    def fits_a_graph(self) -> bool:
        """A captured step has a buffer only for the positions."""
        others = (self.media, self.context_lens, self.token_type_ids, self.encoder_extents)
        return all(each is None for each in others)


PLAIN_TEXT_INPUTS = PromptInputs()


class _PlacedChunk(NamedTuple):
    chunk: Chunk
    layout: PromptLayout
    first_row: int

    def rows_of(self, start: int, end: int) -> slice:
        """Returns the chunk's rows whose positions lie from `start` to `end`."""
        first = min(max(start, self.chunk.start), self.chunk.end)
        last = max(min(end, self.chunk.end), first)
        return slice(self.first_row + first - self.chunk.start, self.first_row + last - self.chunk.start)


def row_positions(spans: Int32Array) -> Int32Array:
    """Returns each row's position in its sequence, for spans that lie end to end."""
    first_rows, lengths, first_positions, _ = spans.T
    positions: Int32Array = np.arange(lengths.sum(), dtype=np.int32) + (first_positions - first_rows).repeat(lengths)
    return positions


def build_prompt_inputs(chunks: list[Chunk], spans: Int32Array) -> PromptInputs:
    placed = [
        _PlacedChunk(chunk, chunk.layout, int(spans[index, 0])) for index, chunk in enumerate(chunks) if chunk.layout
    ]
    if not placed:
        return PLAIN_TEXT_INPUTS
    positions = row_positions(spans)
    encoder_extents = None
    if placed[0].layout.encoder_len:
        encoder_extents = np.array([(each.layout.encoder_len, each.layout.decoder_start) for each in placed], np.int32)
    return PromptInputs(
        media=_media_inputs(placed),
        context_lens=_context_lens(placed, positions),
        token_type_ids=_token_type_ids(placed, len(positions)),
        mrope_positions=_mrope_positions(placed, positions),
        encoder_extents=encoder_extents,
    )


def _media_inputs(placed: list[_PlacedChunk]) -> MediaInputs | None:
    rows = []
    embeddings = []
    for chunk, layout, first_row in placed:
        for item in layout.media:
            if item.end <= chunk.start or item.offset >= chunk.end:
                continue
            token_ids = np.array(chunk.sequence.token_ids[item.offset : min(item.end, chunk.end)])
            placeholder_positions = item.offset + np.flatnonzero(token_ids == token_ids[0])
            num_earlier = int(np.searchsorted(placeholder_positions, chunk.start))
            rows.append(placeholder_positions[num_earlier:] - chunk.start + first_row)
            embeddings.append(layout.embeddings[item.digest][num_earlier : len(placeholder_positions)])
    if not any(map(len, rows)):
        return None
    return MediaInputs(np.concatenate(rows).astype(np.int32), np.concatenate(embeddings))


def _context_lens(placed: list[_PlacedChunk], positions: Int32Array) -> Int32Array | None:
    ranges = [
        (each, bidirectional)
        for each in placed
        for bidirectional in each.layout.bidirectional_ranges
        if bidirectional.stop > each.chunk.start and bidirectional.start < each.chunk.end
    ]
    if not ranges:
        return None
    context_lens = positions + 1
    for each, bidirectional in ranges:
        context_lens[each.rows_of(bidirectional.start, bidirectional.stop)] = bidirectional.stop
    return context_lens


def _token_type_ids(placed: list[_PlacedChunk], num_rows: int) -> Int32Array | None:
    pairs = [each for each in placed if each.layout.second_segment_start]
    if not pairs:
        return None
    token_type_ids = np.zeros(num_rows, np.int32)
    for each in pairs:
        token_type_ids[each.rows_of(each.layout.second_segment_start, each.chunk.end)] = 1
    return token_type_ids


def _mrope_positions(placed: list[_PlacedChunk], positions: Int32Array) -> Int32Array | None:
    """An image's tokens count its rows and columns from where it starts. The text after it goes on from the larger."""
    with_grids = [each for each in placed if each.layout.media and each.layout.media[0].grid_width]
    if not with_grids:
        return None
    mrope_positions = positions[:, None].repeat(3, axis=1)
    for each in with_grids:
        for item in each.layout.media:
            rows = each.rows_of(item.offset, item.end)
            if rows.stop > rows.start:
                mrope_positions[rows] += _offsets_in_grid(item, positions[rows] - item.offset)
            longer_side = max(item.grid_width, item.length // item.grid_width)
            mrope_positions[each.rows_of(item.end, each.chunk.end)] -= item.length - longer_side
    return mrope_positions


def _offsets_in_grid(item: MediaItem, indices: Int32Array) -> Int32Array:
    """Returns how far the time, height and width of these tokens of an image lie from their positions as text."""
    in_grid = np.stack([np.zeros_like(indices), indices // item.grid_width, indices % item.grid_width], axis=1)
    offsets: Int32Array = in_grid - indices[:, None]
    return offsets
