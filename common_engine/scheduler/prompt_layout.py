"""What sets a prompt apart from plain causal text: its media, its encoder's input, and its bidirectional parts.

An encoder-decoder sequence is the encoder's tokens, padded to whole blocks, and then the decoder's. The encoder's
blocks hold the keys and values of cross-attention. So they are cached, transferred and stored like any other prefix.
"""

from dataclasses import dataclass, field

from common_engine.protocol.media import Embeddings, MediaItem
from common_engine.protocol.request import Request


@dataclass(slots=True)
class PromptLayout:
    media: tuple[MediaItem, ...]
    # A token at one of these positions attends to all the positions up to the end of its range.
    bidirectional_ranges: list[range]
    # No chunk may end within one of these.
    indivisible_ranges: list[range]
    encoder_len: int
    decoder_start: int
    second_segment_start: int  # This is 0 if there is no second segment.
    # This has the items that are about to be computed, by their digests.
    embeddings: dict[bytes, Embeddings] = field(default_factory=dict)

    @classmethod
    def of(cls, request: Request, block_size: int) -> "PromptLayout | None":
        """Returns None for plain text."""
        pooling = request.pooling
        if not (request.media or request.encoder_prompt or pooling):
            return None
        bidirectional = [range(item.offset, item.end) for item in request.media if item.is_bidirectional]
        if pooling and pooling.is_bidirectional:
            bidirectional.append(range(len(request.prompt)))
        decoder_start = request.decoder_start(block_size)
        indivisible = [*bidirectional, range(decoder_start)]
        if pooling:
            indivisible.append(range(pooling.start, len(request.prompt)))
        return cls(
            media=request.media,
            bidirectional_ranges=bidirectional,
            indivisible_ranges=indivisible,
            encoder_len=len(request.encoder_prompt),
            decoder_start=decoder_start,
            second_segment_start=pooling.second_segment_start if pooling else 0,
        )

    def range_around(self, boundary: int) -> range:
        """Returns the indivisible range that a cut before this position would divide, or else an empty one there."""
        divided = (each for each in self.indivisible_ranges if each.start < boundary < each.stop)
        return next(divided, range(boundary, boundary))

    def media_to_compute(self, start: int, end: int) -> list[MediaItem]:
        """Returns the distinct items that have placeholders from `start` to `end`."""
        return list({item.digest: item for item in self.media if item.offset < end and item.end > start}.values())

    def drop_embeddings_before(self, position: int) -> None:
        needed = {item.digest for item in self.media if item.end > position}
        self.embeddings = {digest: rows for digest, rows in self.embeddings.items() if digest in needed}
