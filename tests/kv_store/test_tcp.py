import json
import random

import pytest

from common_engine.engine import BlockMemory
from kv_store.connectors.interface import TransferError
from kv_store.connectors.tcp import TcpReader, TcpSource

BLOCK_BYTES = 300_000
THEIRS = BlockMemory(memoryview(random.Random(0).randbytes(8 * BLOCK_BYTES)), BLOCK_BYTES)


@pytest.fixture
async def source():
    source = TcpSource("127.0.0.1", 0, "127.0.0.1")
    await source.start(THEIRS)
    yield source
    await source.close()


@pytest.fixture
def ours():
    return BlockMemory(memoryview(bytearray(8 * BLOCK_BYTES)), BLOCK_BYTES)


async def test_scattered_blocks_arrive_as_they_are_offered(source, ours):
    with source.lease() as lease:
        async with TcpReader().pull(ours) as pull:
            await pull.read(lease.offer([5, 1]), 1, [7])
            await pull.read(lease.offer([5, 1, 6, 0]), 2, [2, 3])
    assert [ours[block] for block in (7, 2, 3)] == [THEIRS[block] for block in (1, 6, 0)]
    assert not any(any(ours[block]) for block in (0, 1, 4, 5, 6))


@pytest.mark.parametrize("fault", ["ended lease", "wrong secret", "not offered"])
async def test_only_what_a_live_lease_offers_can_be_read(source, ours, fault):
    with source.lease() as ended:
        stale = ended.offer([1])
    with source.lease() as lease:
        ticket = lease.offer([1])
        forged = json.dumps(json.loads(ticket) | {"secret": "00" * 16}).encode()
        reads = {"ended lease": (stale, 0), "wrong secret": (forged, 0), "not offered": (ticket, 1)}
        async with TcpReader().pull(ours) as pull:
            with pytest.raises(TransferError):
                await pull.read(*reads[fault], [0])
    assert source.bytes_sent == 0
