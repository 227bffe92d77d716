"""The part of every block that one worker holds."""

from collections.abc import Sequence
from typing import NamedTuple


class KVShard(NamedTuple):
    """Some KV heads in some layers. It lies as a block does: by head, then by layer, with a page for each pair."""

    first_head: int
    heads: int
    first_layer: int
    layers: int

    @property
    def pages(self) -> int:
        return self.heads * self.layers

    def overlap(self, other: "KVShard") -> "KVShard | None":
        head, layer = max(self.first_head, other.first_head), max(self.first_layer, other.first_layer)
        heads = min(self.first_head + self.heads, other.first_head + other.heads) - head
        layers = min(self.first_layer + self.layers, other.first_layer + other.layers) - layer
        return KVShard(head, heads, layer, layers) if heads > 0 and layers > 0 else None

    def extents(self, blocks: Sequence[int], part: "KVShard", *, by_head: bool = False) -> list[range]:
        """The pages in which `part` of these blocks lies, in a pool of such shards.

        They are equally long: one for each block if it can be, and otherwise one for each head.
        """
        start = (part.first_head - self.first_head) * self.layers + part.first_layer - self.first_layer
        count, length = (1, part.pages) if part.layers == self.layers and not by_head else (part.heads, part.layers)
        starts = (block * self.pages + start + head * self.layers for block in blocks for head in range(count))
        return [range(first, first + length) for first in starts]
