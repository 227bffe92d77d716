"""The contract that every directory keeps."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from common_engine.config import ClusterSettings
from common_engine.protocol.membership import Member
from common_engine.support.errors import StartupError
from kv_store.directory import folder
from kv_store.directory import redis as redis_directory
from kv_store.directory.factory import open_directory
from kv_store.locations import connect_redis, redis_errors_as_os_errors
from tests.support.redis_server import RedisServer

A = Member("a", "prefill", address="127.0.0.1:1", start_id="1")
B = Member("b", "decode", address="127.0.0.1:2", start_id="2")


def directory_at(url, cluster="one"):
    directory, _ = open_directory(ClusterSettings(directory=url, cluster_name=cluster, cluster_token="given"))
    return directory


def test_members_come_and_go_and_clusters_stay_apart(url):
    writer = directory_at(url)
    reader = directory_at(url)
    writer.announce(A)
    writer.announce(B)
    assert reader.members() == [A, B]
    assert directory_at(url, cluster="two").members() == []
    writer.withdraw(A)
    assert reader.members() == [B]


def test_expired_members_and_records_of_another_version_are_left_out(url, monkeypatch):
    directory = directory_at(url)
    for module in (folder, redis_directory):
        monkeypatch.setattr(module, "MEMBER_TTL_SECONDS", 0.5)
    directory.announce(A)
    time.sleep(0.6)
    with monkeypatch.context() as newer_release:
        newer_release.setattr(Member, "to_json", lambda _: '{"version": 99}')
        directory.announce(Member("c", "decode", address="", start_id="3"))
    directory.announce(B)
    assert directory.members() == [B]


def test_processes_that_start_together_share_one_token(url):
    with ThreadPoolExecutor(8) as threads:
        (token,) = set(threads.map(lambda _: directory_at(url).shared_token(), range(8)))
    assert token != directory_at(url, cluster="two").shared_token()


def test_entries_expire_and_a_lease_goes_to_one_of_several_concurrent_callers(url):
    directory = directory_at(url)
    with ThreadPoolExecutor(8) as threads:
        (winner,) = set(threads.map(lambda number: directory_at(url).lease("key", str(number), 60), range(8)))
    assert directory.get("key") == winner
    assert directory_at(url, cluster="two").get("key") is None
    assert directory.lease("key", winner, 0.05) == winner
    time.sleep(0.1)
    assert directory.get("key") is None
    assert directory.lease("key", "next", 60) == "next"
    directory.put("key", "forced", 60)
    assert directory.lease("key", "next", 60) == "forced"


@pytest.mark.parametrize(
    "options",
    [
        ("--maxmemory", 1),
        ("--replicaof", "127.0.0.1", 0),
        ("--rename-command", "SET", ""),
        ("--rename-command", "AUTH", ""),
    ],
    ids=["full", "replica", "no SET", "no AUTH"],
)
def test_no_error_of_a_redis_that_refuses_commands_holds_a_secret(options, monkeypatch):
    monkeypatch.setattr(redis_directory.secrets, "token_urlsafe", lambda _: "secret-token")
    with RedisServer("--requirepass", "secret-password", *options) as server:
        url = f"redis://:secret-password@127.0.0.1:{server.port}"
        with pytest.raises(StartupError) as error:
            open_directory(ClusterSettings(directory=url))
    assert "secret" not in str(error.value)


def test_a_failed_pipeline_does_not_quote_its_command():
    with RedisServer("--maxmemory", 1) as server, connect_redis(server.url, "--store") as client:
        with pytest.raises(OSError, match="memory") as error, redis_errors_as_os_errors():
            client.pipeline().set("key", "secret (with) odd text\n").execute()
        assert "secret" not in str(error.value)


def test_a_folders_token_is_private(tmp_path):
    directory_at(tmp_path.as_uri()).shared_token()
    assert (tmp_path / "one/token").stat().st_mode & 0o777 == 0o600


def test_a_redis_that_restarts_empty_gets_its_members_and_its_token_back(redis):
    node = directory_at(redis.url)
    token = node.shared_token()
    redis.kill()
    with pytest.raises(OSError, match="refused"):
        node.announce(A)
    redis.start()
    node.announce(A)
    assert directory_at(redis.url).shared_token() == token
    assert node.members() == [A]

    # If a new process gets there first, the others add its token to theirs, so the cluster stays whole.
    redis.kill()
    redis.start()
    new_token = directory_at(redis.url).shared_token()
    node.announce(A)
    assert node.shared_token().split() == [new_token, token]


def test_a_password_and_tls_work_and_mistakes_in_them_are_explained(tmp_path):
    key = tmp_path / "key.pem"
    certificate = tmp_path / "certificate.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    outputs = ["-keyout", key, "-out", certificate]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *outputs, *subject]
    subprocess.run(command, check=True, capture_output=True)
    tls = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with RedisServer("--requirepass", "p@ss", *tls, port_option="--tls-port") as server:
        url = f"rediss://:p%40ss@127.0.0.1:{server.port}?ssl_ca_certs={certificate}"
        directory_at(url).announce(A)
        assert directory_at(url).members() == [A]
        for wrong_url, advice in (
            (url.replace("p%40ss", "hunter2"), "refused the password"),
            (url.partition("?")[0], "TLS"),
        ):
            with pytest.raises(StartupError, match=advice) as error:
                directory_at(wrong_url)
            assert "hunter2" not in str(error.value)
