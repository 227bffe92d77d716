"""The KV cache of a node whose workers each hold a shard of every block."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from common_engine.executor.multiproc.worker_api import WorkerAPI
from common_engine.executor.multiproc.worker_group import WorkerClient, WorkerGroup, wait_for_results
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.kv_cache.shard import KVShard


class WorkerMemory:
    """Implements `BlockMemory`, for swap and the store, by assembling whole blocks from the workers' shards."""

    def __init__(self, workers: WorkerGroup, layout: BlockLayout, shards: Sequence[KVShard]) -> None:
        """`shards` has the part of a block that each rank holds."""
        self.block_bytes = layout.block_bytes
        self._workers = workers
        self._layout = layout
        # Workers that replicate a KV head hold the same shard.
        self._ranks_by_shard: dict[KVShard, list[int]] = {}
        for rank, shard in enumerate(shards):
            self._ranks_by_shard.setdefault(shard, []).append(rank)

    def read(self, block_ids: Sequence[int]) -> list[memoryview]:
        readers = WorkerClient[WorkerAPI](self._workers, [ranks[0] for ranks in self._ranks_by_shard.values()])
        replies = readers.call(WorkerAPI.read_blocks, list(block_ids))
        blocks = [memoryview(bytearray(self.block_bytes)) for _ in block_ids]
        for shard, payloads in zip(self._ranks_by_shard, wait_for_results(replies), strict=True):
            for block, payload in zip(blocks, payloads, strict=True):
                for index, piece in enumerate(self._pieces(block, shard)):
                    piece[:] = memoryview(payload)[index * len(piece) : (index + 1) * len(piece)]
        return blocks

    def write(self, block_ids: Sequence[int], payloads: Sequence[memoryview]) -> None:
        assert len(block_ids) == len(payloads)
        replies = []
        for shard, ranks in self._ranks_by_shard.items():
            shards = [b"".join(self._pieces(block, shard)) for block in payloads]
            writers = WorkerClient[WorkerAPI](self._workers, ranks)
            replies += writers.call(WorkerAPI.write_blocks, list(block_ids), shards)
        wait_for_results(replies)

    def install_extension(self) -> tuple[WorkerClient[Any], list[Future[None]]]:
        """Returns a client for the workers' extensions, which may be used once all the replies have succeeded."""
        replies = WorkerClient[WorkerAPI](self._workers).call(WorkerAPI.install_extension)
        return WorkerClient(self._workers, to_extension=True), replies

    def _pieces(self, block: memoryview, shard: KVShard) -> list[memoryview]:
        """A shard is contiguous in its worker, but may be scattered in the whole block."""
        page_bytes = self._layout.page_bytes
        extents = self._layout.whole_block.extents([0], shard)
        return [block[pages.start * page_bytes : pages.stop * page_bytes] for pages in extents]
