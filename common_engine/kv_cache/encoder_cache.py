"""A node's cache of media embeddings, in host memory. They lie in blocks, so that KV connectors can move them."""

import hashlib
import mmap
import struct

import numpy as np

from common_engine.kv_cache.block_pool import BlockPool
from common_engine.kv_cache.memory import HostKVCacheBuffer
from common_engine.kv_cache.shard import KVShard
from common_engine.protocol.media import Embeddings
from common_engine.support.math import cdiv

# This is part of the stored format, since the store connector keeps these blocks.
_BLOCK_BYTES = 64 << 10


class EncoderCache:
    """An entry is an item's embeddings, under its `embeddings_key`. Whoever retains or allocates blocks releases them.

    `read` and `write` touch only the blocks' bytes, so they may run on another thread than the rest.
    """

    def __init__(self, size: int, bytes_per_token: int) -> None:
        num_blocks = size // _BLOCK_BYTES
        self.block_pool = BlockPool(num_blocks)
        data = memoryview(mmap.mmap(-1, max(num_blocks, 1) * _BLOCK_BYTES, flags=mmap.MAP_PRIVATE))
        self.memory = HostKVCacheBuffer(data, KVShard(0, 1, 0, 1), _BLOCK_BYTES)
        self._blocks = np.frombuffer(data, np.uint8).reshape(-1, _BLOCK_BYTES)
        self._bytes_per_token = bytes_per_token

    def num_blocks(self, num_tokens: int) -> int:
        return cdiv(num_tokens * self._bytes_per_token, _BLOCK_BYTES)

    def block_keys(self, key: bytes, num_blocks: int) -> list[bytes]:
        """The last block is evicted first, and has the entry's own key. So that key shows whether all are cached."""
        return [*(hashlib.sha256(key + struct.pack("<I", index)).digest() for index in range(num_blocks - 1)), key]

    def retain(self, key: bytes, num_tokens: int) -> list[int] | None:
        """Returns an entry's blocks, or None if it is not cached."""
        num_blocks = self.num_blocks(num_tokens)
        block_ids = self.block_pool.lookup(self.block_keys(key, num_blocks))
        if len(block_ids) < num_blocks:
            return None
        self.block_pool.retain(block_ids)
        return block_ids

    def allocate(self, num_tokens: int) -> list[int] | None:
        """Returns blocks for a new entry, or None if there is no room for it."""
        num_blocks = self.num_blocks(num_tokens)
        return self.block_pool.allocate(num_blocks) if num_blocks <= self.block_pool.num_free else None

    def commit(self, key: bytes, block_ids: list[int]) -> None:
        """Makes an entry of allocated blocks that have been filled."""
        for block_id, block_key in zip(block_ids, self.block_keys(key, len(block_ids)), strict=True):
            self.block_pool.cache_block(block_id, block_key, "computed")

    def read(self, block_ids: list[int], num_tokens: int) -> Embeddings:
        """Returns a copy."""
        data = self._blocks[block_ids].reshape(-1)
        return data[: num_tokens * self._bytes_per_token].reshape(num_tokens, -1)

    def write(self, block_ids: list[int], embeddings: Embeddings) -> None:
        # The last block's end is cleared, as it would otherwise carry a part of an earlier entry to other nodes.
        self._blocks[block_ids[-1]] = 0
        data = embeddings.reshape(-1)
        for index, block_id in enumerate(block_ids):
            part = data[index * _BLOCK_BYTES : (index + 1) * _BLOCK_BYTES]
            self._blocks[block_id, : len(part)] = part
