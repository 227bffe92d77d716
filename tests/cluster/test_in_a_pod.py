"""What Kubernetes needs from the processes (probes, limits and rotated secrets), tested without Kubernetes."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from redis import Redis

from common_engine.support.network import listen
from router.autoscaler.config import PlannerSettings
from router.autoscaler.routers import Routers
from tests.support.cluster import NOT_SERVING, SERVING, Cluster, flags, free_port, probes, run_baton, wait_until
from tests.support.models import random_prompt
from tests.support.redis_server import RedisServer


def test_a_nodes_probes_follow_its_start_its_engine_and_its_drain(cluster):
    port = free_port()
    api = cluster.router()
    node = cluster.start("decode", "decode", faulty=True, cold=True, port=port)
    assert wait_until(lambda: probes(port)) == [SERVING, NOT_SERVING]
    wait_until(lambda: probes(port) == [SERVING, SERVING] and api.healthy())
    cluster.switch("decode", "block").touch()
    with api.open_raw(prompt="a", max_tokens=1):
        wait_until(lambda: probes(port) == [NOT_SERVING, NOT_SERVING])
    cluster.switch("decode", "block").unlink()
    wait_until(lambda: probes(port) == [SERVING, SERVING])
    node.signal(signal.SIGTERM)
    wait_until(lambda: probes(port) == [SERVING, NOT_SERVING])


def test_a_router_stays_ready_for_as_long_as_requests_wait_for_a_node(cluster):
    api = cluster.router(failover_timeout=4)
    node = cluster.start("decode", "decode")
    wait_until(api.healthy)
    node.kill()
    wait_until(lambda: not api.healthy())
    assert api.http.get("/readyz").status_code == 200
    wait_until(lambda: api.http.get("/readyz").status_code == 503, 10)


def test_the_images_wildcard_address_takes_ipv4_too(monkeypatch):
    bound = {}
    monkeypatch.setattr(socket, "create_server", lambda address, **options: bound.update(options, host=address[0]))
    for has_both, expected in ((True, ("::", True)), (False, ("0.0.0.0", False))):
        monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda has_both=has_both: has_both)
        listen("::", 0)
        assert (bound["host"], bound["dualstack_ipv6"]) == expected


def test_huge_prompts_do_not_hold_up_the_probes(real_model, tmp_path):
    with Cluster(tmp_path, real_model) as cluster, ThreadPoolExecutor(8) as pool:
        cluster.start("decode", "decode")
        api = cluster.router()
        wait_until(api.healthy)
        texts = [" ".join(map(str, range(first, first + 150_000))) for first in range(10**5, 10**5 + 8)]
        posts = [pool.submit(api.post, prompt=text) for text in texts]
        slowest = 0
        while not all(post.done() for post in posts):
            started = time.monotonic()
            assert api.http.get("/livez").status_code == 200
            slowest = max(slowest, time.monotonic() - started)
            time.sleep(0.02)
        assert [post.result().status_code for post in posts] == [400] * 8
        assert 0 < slowest < 1


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has affinity masks")
def test_a_node_that_is_allowed_one_core_keeps_to_it(cluster):
    core = max(os.sched_getaffinity(0))
    node = cluster.start("decode", "decode", prefix=["taskset", "--cpu-list", str(core)], threads=[])
    api = cluster.router()
    wait_until(api.healthy)
    api.complete(random_prompt(100), max_tokens=5)
    assert " 1 thread," in node.log
    assert {frozenset(os.sched_getaffinity(t.id)) for t in psutil.Process(node.pid).threads()} == {frozenset([core])}


def test_the_token_and_redis_password_change_with_no_restart(tiny_model, tmp_path):
    token = tmp_path / "token"
    token.write_text("old")
    password = tmp_path / "password"
    password.write_text("a/b@c+\n")
    with RedisServer("--requirepass", "a/b@c+") as redis:
        settings = {"directory": redis.url, "directory_password_file": password}
        with Cluster(tmp_path, tiny_model, **settings) as cluster:
            api = cluster.router(cluster_token_file=token)
            cluster.start("prefill", "old", cluster_token="old")
            api.wait_for_nodes("old")
            with Redis(port=redis.port, password="a/b@c+") as admin:
                admin.config_set("requirepass", "next")
                admin.client_kill_filter(_type="normal")
            cluster.processes["router"].wait_for_log("Cannot reach the directory .*password")
            token.write_text("new")
            password.write_text("next")
            cluster.start("decode", "new", cluster_token="new")
            api.wait_for_nodes("old", "new")
        password.write_text("wrong")
        assert (
            "Check --directory-password-file" in run_baton("router", tiny_model, "--port", 0, *flags(settings)).stderr
        )


def test_the_planner_reads_what_was_offered_whether_or_not_it_was_shed(api):
    routers = Routers(PlannerSettings(url=api.url.replace("127.0.0.1", "localhost")))
    (before,) = routers.read().counters.values()
    api.complete(random_prompt(100), n=2, max_tokens=7, ignore_eos=True)
    headers = {"x-baton-slo-ttft-ms": "0.001"}
    assert api.post(prompt=random_prompt(50), max_tokens=3, ignore_eos=True, headers=headers).status_code == 429
    reading = routers.read()
    assert [after.plus(before.times(-1)) for after in reading.counters.values()] == [pytest.approx((2, 0, 150, 3, 17))]
    assert [costs.capacity.max_num_seqs for nodes in reading.ready.values() for costs in nodes] == [16, 16]


def test_the_planner_says_what_it_lacks(tmp_path):
    result = run_baton("planner", env={"KUBECONFIG": str(tmp_path / "none")})
    assert result.returncode == 1
    assert "Set KUBECONFIG" in result.stderr
    assert "Traceback" not in result.stderr
    with pytest.raises(OSError, match="no router answers"):
        Routers(PlannerSettings(url=f"http://127.0.0.1:{free_port()}")).read()
