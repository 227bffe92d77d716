"""The contract that every store keeps, the stored block format, and swap space."""

import fcntl
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import redis as redis_library

from common_engine.config import TransferSettings
from common_engine.kv_cache.memory import HostKVCacheBuffer
from common_engine.kv_cache.shard import KVShard
from common_engine.protocol.membership import Member
from kv_store.directory.redis import RedisDirectory
from kv_store.locations import connect_redis
from kv_store.stores import folder
from kv_store.stores.block_format import BadBlock, decode_block, encode_block
from kv_store.stores.interface import open_store
from kv_store.stores.swap import SwapSpace
from tests.support.redis_server import RedisServer

VALUE_BYTES = 1000
MEMBER = Member("a", "decode", address="127.0.0.1:1", start_id="1")
KEYS = [bytes([index]) * 32 for index in range(200)]
VERSION_1 = bytes.fromhex("4241544f4e4b5600010000002639f4cb" + "07" * 32 + "0900000000000000") + b"123456789"


def store_at(url, max_values=4, cluster="one"):
    return open_store(TransferSettings(store=url, store_size=max_values * VALUE_BYTES), cluster)


def value_of(key):
    return key[:1] * VALUE_BYTES


def fill(store, keys):
    for key in keys:
        store.put(key, value_of(key))


def held(store):
    """The indices in KEYS of the values that the store has."""
    return [key[0] for key in KEYS if store.get([key])]


def test_get_stops_at_the_first_missing_key(url):
    store = store_at(url)
    fill(store, [KEYS[0], KEYS[1], KEYS[3]])
    store.put(KEYS[1], b"replaced")
    assert store.get(KEYS[:4]) == [value_of(KEYS[0]), b"replaced"]
    store.delete(KEYS[0])
    assert store.touch(KEYS[:4]) == [False, True, False, True]
    assert held(store_at(url, cluster="two")) == []


def test_the_least_recently_used_is_evicted_and_a_prefix_from_its_end(url):
    store = store_at(url)
    fill(store, KEYS[:5])
    store.touch(KEYS[1:4])
    fill(store, KEYS[5:7])
    store.put(KEYS[9], b"x" * 4001)
    assert held(store) == [1, 2, 5, 6]


def test_a_new_process_counts_what_is_there(url):
    fill(store_at(url, max_values=6), KEYS[:6])
    reopened = store_at(url, max_values=4)
    fill(reopened, KEYS[6:7])
    assert held(reopened) == [3, 4, 5, 6]


def test_writers_share_one_limit_and_no_reader_sees_half_a_value(url):
    def write_and_read(start):
        store = store_at(url, max_values=20)
        for key in KEYS[start : start + 100]:
            fill(store, [key])
            assert store.get([key]) in ([], [value_of(key)])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write_and_read, (0, 20, 50, 100)))
    assert 19 <= len(held(store_at(url, max_values=999))) <= 20


def test_a_folder_survives_being_emptied_and_a_frozen_writer(tmp_path, monkeypatch):
    store = store_at(tmp_path.as_uri())
    fill(store, KEYS[:4])
    for path in tmp_path.glob("**/*.kv"):
        path.unlink()
    fill(store, KEYS[4:8])
    monkeypatch.setattr(folder, "_LOCK_TIMEOUT_SECONDS", 0.01)
    with (tmp_path / "one/kv/size").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(OSError, match="lock"):
            fill(store, KEYS[8:9])
        assert held(store) == [4, 5, 6, 7]


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru"])
def test_blocks_never_crowd_heartbeats_out_of_redis(policy):
    with RedisServer("--maxmemory", "16mb", "--maxmemory-policy", policy) as server:
        client = redis_library.Redis.from_url(server.url)
        directory = RedisDirectory(client, "one")
        store = store_at(server.url, max_values=10**6)
        directory.announce(MEMBER)
        for key in KEYS:
            store.put(key, key[:1] * 368_696)
        assert directory.members() == [MEMBER]
        assert client.info("stats")["evicted_keys"] == 0
        directory.announce(MEMBER)
        assert len(held(store)) > 10


@pytest.mark.parametrize("policy", ["noeviction", "volatile-lru", "allkeys-lru"])
@pytest.mark.parametrize("block_bytes", [40_000, 368_696])
def test_the_store_stays_within_a_redis_that_denies_info(policy, block_bytes):
    with RedisServer("--maxmemory", "8mb", "--maxmemory-policy", policy) as server:
        admin = redis_library.Redis.from_url(server.url)
        admin.execute_command("ACL SETUSER baton on >secret ~* +@all -@dangerous")
        url = server.url.replace("//", "//baton:secret@")
        directory = RedisDirectory(connect_redis(url, "--directory"), "one")
        store = store_at(url, max_values=10**6)
        keys = [index.to_bytes(32) for index in range(30_000_000 // block_bytes)]
        for key in keys:
            store.put(key, b"x" * block_bytes)
            directory.announce(MEMBER)
            assert admin.info("memory")["used_memory"] < 8 << 20
        assert directory.members() == [MEMBER]
        if policy != "allkeys-lru":
            assert store.touch(keys[-1:]) == [True]
            assert 2.5e6 < sum(store.touch(keys)) * block_bytes < 6e6


def test_a_folder_evicts_rather_than_fill_its_disk(tmp_path, monkeypatch):
    other_files_bytes = 0

    def small_disk(_):
        used = other_files_bytes + sum(path.stat().st_size for path in tmp_path.glob("**/*.kv"))
        return SimpleNamespace(total=5000, free=5000 - used)

    monkeypatch.setattr(folder.shutil, "disk_usage", small_disk)
    store = store_at(tmp_path.as_uri(), max_values=100)
    fill(store, KEYS[:9])
    assert held(store) == [5, 6, 7, 8]
    other_files_bytes = 4000
    with pytest.raises(OSError, match="nearly full"):
        fill(store, KEYS[9:10])
    assert held(store_at(tmp_path.as_uri(), max_values=100)) == []


def test_version_1_of_the_format_is_written_and_read():
    assert encode_block(KEYS[7], b"123456789") == VERSION_1
    assert decode_block(KEYS[7], VERSION_1, block_bytes=9) == b"123456789"


def test_any_damage_to_a_block_is_noticed():
    flipped = [VERSION_1[:at] + bytes([VERSION_1[at] ^ 2]) + VERSION_1[at + 1 :] for at in range(len(VERSION_1))]
    truncated = [VERSION_1[:end] for end in range(len(VERSION_1))]
    extended = VERSION_1 + b"0"
    for data in [*flipped, *truncated, extended]:
        with pytest.raises(BadBlock):
            decode_block(KEYS[7], data, block_bytes=9)
    with pytest.raises(BadBlock, match="format version is 3"):
        decode_block(KEYS[7], flipped[8], block_bytes=9)


def test_swap_keeps_the_most_recently_evicted():
    swap = SwapSpace(num_bytes=2500, block_bytes=VALUE_BYTES)
    evicted_keys = [swap.put(KEYS[index], value_of(KEYS[index])) for index in (0, 1, 0, 2)]
    assert evicted_keys == [None, None, None, KEYS[1]]

    data = memoryview(bytearray(VALUE_BYTES))
    kv_cache = HostKVCacheBuffer(data, KVShard(0, 1, 0, 1), page_bytes=VALUE_BYTES)
    assert swap.read(KEYS[1:3], [0, 1], kv_cache) == 0
    assert swap.read(KEYS[2:4], [0, 1], kv_cache) == 1
    assert data == value_of(KEYS[2])
