"""Moves KV blocks between the device and the host."""

import random

import pytest
import torch

from common_engine.kernels.triton.staged_buffer import StagedKVCacheBuffer
from common_engine.kv_cache.memory import HostKVCacheBuffer
from common_engine.kv_cache.shard import KVShard
from tests.support.triton_kernels import empty_kv_cache, triton_kernels


@pytest.mark.parametrize("part", [KVShard(2, 3, 4, 4), KVShard(3, 1, 4, 4), KVShard(2, 2, 5, 2)], ids=str)
def test_pages_are_gathered_and_scattered_as_in_host_memory(part):
    kernels = triton_kernels("float16")
    shard = KVShard(2, 3, 4, 4)
    page_bytes = 5 << 10
    host = torch.randint(256, (6, shard.num_pages * page_bytes), dtype=torch.uint8)
    data = host.to(kernels.device.torch_device, copy=True)
    kernels.device.synchronize()
    for buffer in (
        StagedKVCacheBuffer(kernels.device, data, shard, page_bytes),
        HostKVCacheBuffer(host.flatten().numpy().data, shard, page_bytes),
    ):
        with buffer.write_views([0, 3], part) as pieces:
            for piece, source in zip(pieces, buffer.read_views([5, 1], part), strict=True):
                piece[:] = source
    assert torch.equal(data.cpu(), host)
    assert (host[0] == host[5]).float().mean() == pytest.approx(part.num_pages / shard.num_pages, abs=0.01)


@pytest.mark.whole_gpu
def test_blocks_move_beyond_eight_gigabytes():
    kernels = triton_kernels("float16")
    far = 2**33 // 4096 + 1
    payload = memoryview(random.randbytes(4096))
    data = empty_kv_cache(kernels, far + 1, 4096)
    buffer = StagedKVCacheBuffer(kernels.device, data, KVShard(0, 1, 0, 1), 4096)
    buffer.write([far], [payload])
    assert data[far].cpu().numpy().data == buffer.read([far])[0] == payload
