"""The router's prefix index follows a node's log of KV cache events."""

import hashlib

from common_engine.kv_cache.spec import FullAttentionSpec, KVCacheConfig, SlidingWindowSpec, group_layers
from common_engine.node.cache_log import CacheLog
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier, short_key
from router.placement.prefix_index import PrefixIndex

KEYS = [bytes([index]) * 32 for index in range(10)]
CHAIN = [short_key(key) for key in KEYS]


def sync(cache, log, now=0):
    update = pb.CacheUpdate()
    log.write_update(update, cache.last_event)
    cache.apply(update, now)
    return update


def test_the_index_follows_events_and_tiers():
    log = CacheLog()
    cache = PrefixIndex()
    for key in KEYS[:6]:
        log.note(key, Tier.POOL, True)
    sync(cache, log)
    log.note(KEYS[5], Tier.POOL, False)
    log.note(KEYS[4], Tier.POOL, False)
    log.note(KEYS[4], Tier.SWAP, True)
    assert len(sync(cache, log).keys) == 3
    assert cache.num_hit_blocks(CHAIN) == 5
    assert cache.num_hit_blocks(CHAIN, Tier.POOL) == 4


def test_a_lost_update_is_sent_again_and_a_long_gap_brings_a_snapshot():
    log = CacheLog(events_kept=4)
    cache = PrefixIndex()
    for key in KEYS:
        log.note(key, Tier.POOL, True)
    assert sync(cache, log).is_snapshot
    log.note(KEYS[9], Tier.POOL, False)
    log.write_update(pb.CacheUpdate(), cache.last_event)  # This update never arrives.
    assert not sync(cache, log).is_snapshot
    assert cache.num_hit_blocks(CHAIN) == 9
    for key in KEYS[2:]:
        log.note(key, Tier.POOL, False)
    assert sync(cache, log).is_snapshot
    assert cache.num_hit_blocks(CHAIN) == 2


def test_expected_blocks_are_forgotten_if_they_are_never_reported():
    log = CacheLog()
    cache = PrefixIndex()
    cache.expect(CHAIN[:3], due=0)
    sync(cache, log, now=1)
    assert cache.num_hit_blocks(CHAIN) == 3
    sync(cache, log, now=3)
    assert cache.num_hit_blocks(CHAIN) == 0


def test_a_hit_needs_the_window_at_its_end():
    kv_cache = KVCacheConfig(99, 16, group_layers({FullAttentionSpec(): {0: 1}, SlidingWindowSpec(32): {1: 1}}))
    keys = [hashlib.sha256(key).digest() for key in KEYS]
    log = CacheLog()
    for key in keys:
        log.note(kv_cache.key_in_group(key, 0), Tier.POOL, True)
    for key in keys[5:7]:
        log.note(kv_cache.key_in_group(key, 1), Tier.POOL, True)
    index = PrefixIndex()
    index.set_window_groups([pb.WindowGroup(index=1, sliding_window=32)], block_size=16)
    sync(index, log)
    chain = [short_key(key) for key in keys]
    assert [index.num_hit_blocks(chain[:length]) for length in (10, 7, 6)] == [7, 7, 0]
