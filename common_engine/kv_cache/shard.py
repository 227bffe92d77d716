"""The part of every KV block that one worker holds under tensor and pipeline parallelism."""

from collections.abc import Sequence
from typing import NamedTuple


class KVShard(NamedTuple):
    """A range of the pages in a range of the slices of `BlockLayout`. In most models those are layers and KV heads.

    A shard is laid out like a whole block: by slice, and then by page. Tickets and the TCP connector send the four
    fields in this order, so the order must not change.
    """

    first_slice: int
    num_slices: int
    first_page: int
    pages_per_slice: int

    @property
    def num_pages(self) -> int:
        return self.num_slices * self.pages_per_slice

    def overlap(self, other: "KVShard") -> "KVShard | None":
        """Returns what both shards hold, or None if there is nothing."""
        first_slice = max(self.first_slice, other.first_slice)
        end_slice = min(self.first_slice + self.num_slices, other.first_slice + other.num_slices)
        first_page = max(self.first_page, other.first_page)
        end_page = min(self.first_page + self.pages_per_slice, other.first_page + other.pages_per_slice)
        if first_slice >= end_slice or first_page >= end_page:
            return None
        return KVShard(first_slice, end_slice - first_slice, first_page, end_page - first_page)

    def extents(self, block_ids: Sequence[int], part: "KVShard", *, by_slice: bool = False) -> list[range]:
        """Returns the ranges of pages that hold `part` of these blocks, in a KV cache that stores this shard.

        The ranges are equally long. There is one for each block if `part` has whole slices of this shard, which makes
        it contiguous. Otherwise, or with `by_slice`, there is one for each slice of each block.
        """
        if part.pages_per_slice == self.pages_per_slice and not by_slice:
            extents_per_block = 1
            extent_pages = part.num_pages
        else:
            extents_per_block = part.num_slices
            extent_pages = part.pages_per_slice
        pages_per_block = self.num_pages
        offset_in_block = (part.first_slice - self.first_slice) * self.pages_per_slice
        offset_in_block += part.first_page - self.first_page
        extents = []
        for block in block_ids:
            for index in range(extents_per_block):
                start = block * pages_per_block + offset_in_block + index * self.pages_per_slice
                extents.append(range(start, start + extent_pages))
        return extents
