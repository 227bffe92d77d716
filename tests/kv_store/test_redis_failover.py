"""A managed Redis fails over by demoting its primary and pointing the same address at another server."""

import socket

import pytest
import redis as redis_library

from common_engine.config import ClusterSettings, TransferSettings
from common_engine.protocol.membership import Member
from kv_store.directory.factory import open_directory
from kv_store.stores.interface import open_store
from tests.support.cluster import free_port
from tests.support.redis_server import RedisServer

MEMBER = Member("a", "decode", address="127.0.0.1:1", start_id="1")
KEY = b"k" * 32


def demote(server, serves_stale_data="yes"):
    with redis_library.Redis.from_url(server.url) as admin:
        admin.config_set("replica-serve-stale-data", serves_stale_data)
        admin.replicaof("127.0.0.1", free_port())


@pytest.fixture
def fail_over(redis, monkeypatch):
    """A function that demotes `redis`, and returns the server that new connections to its address then reach."""
    resolve = socket.getaddrinfo

    def fail_over(serves_stale_data):
        demote(redis, serves_stale_data)
        monkeypatch.setattr(socket, "getaddrinfo", lambda host, _, *rest: resolve(host, new_primary.port, *rest))
        return new_primary

    with RedisServer() as new_primary:
        yield fail_over


@pytest.mark.parametrize("serves_stale_data", ["yes", "no"])
@pytest.mark.parametrize("token", [None, "given"])
def test_the_directory_and_the_store_reconnect_to_the_new_primary(redis, fail_over, token, serves_stale_data):
    settings = ClusterSettings(directory=redis.url, cluster_token=token)
    node, _ = open_directory(settings)
    router, _ = open_directory(settings)
    store = open_store(TransferSettings(store=redis.url), "baton")
    assert router.members() == []

    new_primary = fail_over(serves_stale_data)
    node.announce(MEMBER)
    store.put(KEY, b"block")
    assert router.members() == [MEMBER]
    with redis_library.Redis.from_url(new_primary.url) as admin:
        assert admin.hget("baton:{baton}:kv:blocks", KEY) == b"block"


def test_the_error_says_so_if_the_address_still_leads_to_a_replica(redis):
    directory, _ = open_directory(ClusterSettings(directory=redis.url))
    demote(redis)
    with pytest.raises(OSError, match="read-only replica"):
        directory.announce(MEMBER)
