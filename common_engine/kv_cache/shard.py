"""The part of every KV block that one worker holds under tensor and pipeline parallelism."""

from collections.abc import Sequence
from typing import NamedTuple


class KVShard(NamedTuple):
    """A range of KV heads in a range of layers.

    A shard is laid out like a whole block: by head, then by layer, with one page for each pair. Tickets and the TCP
    connector send the four fields in this order, so the order must not change.
    """

    first_head: int
    num_heads: int
    first_layer: int
    num_layers: int

    @property
    def num_pages(self) -> int:
        return self.num_heads * self.num_layers

    def overlap(self, other: "KVShard") -> "KVShard | None":
        """Returns the heads and layers that both shards hold, or None if there are none."""
        first_head = max(self.first_head, other.first_head)
        end_head = min(self.first_head + self.num_heads, other.first_head + other.num_heads)
        first_layer = max(self.first_layer, other.first_layer)
        end_layer = min(self.first_layer + self.num_layers, other.first_layer + other.num_layers)
        if first_head >= end_head or first_layer >= end_layer:
            return None
        return KVShard(first_head, end_head - first_head, first_layer, end_layer - first_layer)

    def extents(self, block_ids: Sequence[int], part: "KVShard", *, by_head: bool = False) -> list[range]:
        """Returns the ranges of pages that hold `part` of these blocks, in a KV cache that stores this shard.

        The ranges are equally long. There is one for each block if `part` has all of this shard's layers, which makes
        it contiguous. Otherwise, or with `by_head`, there is one for each head of each block.
        """
        if part.num_layers == self.num_layers and not by_head:
            extents_per_block = 1
            extent_pages = part.num_pages
        else:
            extents_per_block = part.num_heads
            extent_pages = part.num_layers
        pages_per_block = self.num_pages
        offset_in_block = (part.first_head - self.first_head) * self.num_layers + part.first_layer - self.first_layer
        extents = []
        for block in block_ids:
            for head in range(extents_per_block):
                start = block * pages_per_block + offset_in_block + head * self.num_layers
                extents.append(range(start, start + extent_pages))
        return extents
