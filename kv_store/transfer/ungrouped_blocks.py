"""Reads stored blocks that hold all of a model's layers into a KV cache that has several groups.

Release 0.1.0 stored every model's blocks in that form.
"""

from collections.abc import Sequence

import numpy as np

from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.kv_cache.memory import BlockMemory
from common_engine.kv_cache.spec import KVCacheConfig
from common_engine.protocol.events import Fetch


class UngroupedBlocks:
    """One sequence's KV as whole blocks, which are numbered by their index in the sequence."""

    def __init__(self, memory: BlockMemory, layout: BlockLayout, kv_cache: KVCacheConfig, fetch: Fetch) -> None:
        self._memory = memory
        self._layout = layout
        self._kv_cache = kv_cache
        self._fetch = fetch
        self._num_layers = sum(len(group.layers) for group in kv_cache.groups)
        self.block_bytes = layout.num_slices * self._num_layers * layout.page_bytes

    def write(self, blocks: Sequence[int], payloads: Sequence[memoryview]) -> None:
        num_kv_heads = self._layout.num_slices
        # A block's pages lie by KV head, and then by layer.
        pages = np.stack([np.frombuffer(payload, np.uint8) for payload in payloads])
        pages = pages.reshape(len(payloads), num_kv_heads, self._num_layers, -1)
        for group_index, group in enumerate(self._layout.groups):
            shape = (len(payloads), num_kv_heads, self._layout.whole_block.pages_per_slice, pages.shape[-1])
            group_pages = np.zeros(shape, np.uint8)
            group_pages[:, :, self._layout.first_pages(group)] = pages[:, :, list(group.layers)]
            first_writable = 0 if group_index in self._kv_cache.window_groups else self._fetch.num_shared_blocks
            rows = [row for row, index in enumerate(blocks) if index >= first_writable]
            if rows:
                block_ids = [self._fetch.block_tables[group_index][blocks[row]] for row in rows]
                self._memory.write(block_ids, [group_pages[row].reshape(-1).data for row in rows])
