"""Nodes that run their model in tensor-parallel or pipeline-parallel worker processes."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.cluster import Cluster, baton_up, wait_until
from tests.support.models import BLOCK_BYTES, random_prompt
from tests.support.results import undisturbed
from tests.support.workload import join_stream

SEEDED = {"seed": 3, "max_tokens": 6, "ignore_eos": True}
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux")


def hand_off(api, prompt, **body):
    """Returns the output, and the decode node's numbers of fetched blocks, failed fetches and computed tokens."""
    with api.counting() as rise:
        [output] = api.generate(prompt, placement="remote", **body)
    api.wait_until_idle()
    return output, [
        rise["decode"][key] for key in ("blocks_from_prefill", "kv_fetch_failures", "prompt_tokens_computed")
    ]


@pytest.mark.parametrize(("prefill", "decode"), [(3, 1), (1, 3)])
def test_the_real_models_kv_moves_between_nodes_of_different_tp_sizes(real_model, tmp_path, prefill, decode):
    with Cluster(tmp_path, real_model) as cluster:
        cluster.start("prefill", "prefill", tensor_parallel_size=prefill)
        cluster.start("decode", "decode", tensor_parallel_size=decode)
        api = cluster.router()
        api.wait_for_nodes("prefill", "decode")
        assert [len(api.nodes()[name]["workers"]) for name in ("prefill", "decode")] == [prefill, decode]
        prompt = api.post("/tokenize", prompt="One, two, three, four, five, six, seven. " * 8).json()["tokens"][:100]
        greedy = SEEDED | {"temperature": 0, "max_tokens": 10}
        (tokens, logprobs), counts = hand_off(api, prompt, **greedy)
        [(own_tokens, own_logprobs)] = api.generate(prompt, placement="local", cache_salt="anew", **greedy)
    assert counts == [6, 0, 4]
    assert tokens == own_tokens
    assert logprobs == own_logprobs
    assert "differs" not in cluster.processes["router"].log


@pytest.mark.parametrize("connector", ["tcp", pytest.param("nixl", marks=needs_linux), "store"])
def test_each_worker_gets_its_heads_and_layers_from_those_that_hold_them(cluster, llm, tmp_path, connector):
    store = {"store": tmp_path.as_uri()} if connector == "store" else {}
    cluster.node_settings = {"connector": connector, **store}
    cluster.start("prefill", "prefill", pipeline_parallel_size=2, max_num_batched_tokens=64)
    cluster.start("decode", "decode", tensor_parallel_size=4, kv_cache_size=2 * 20 * BLOCK_BYTES, swap_space="1MiB")
    api = cluster.router()
    api.wait_for_nodes("prefill", "decode")
    first = random_prompt(200)
    second = random_prompt(300)
    for prompt, counts in ((first, [12, 0, 8]), (second, [18, 0, 12]), (first, [0, 0, 8])):
        (tokens, logprobs), seen = hand_off(api, prompt, **SEEDED)
        [(expected_tokens, expected_logprobs)] = undisturbed(llm, prompt, **SEEDED)
        assert seen == counts
        assert tokens == expected_tokens
        assert logprobs == expected_logprobs
    assert api.nodes()["decode"]["blocks_from_swap"] > 9
    assert api.nodes()["decode"]["transport"].startswith({"nixl": "nixl over", "store": "folder"}.get(connector, "tcp"))


@pytest.mark.parametrize(
    ("fault", "message"), [(signal.SIGKILL, "was ended by SIGKILL"), (signal.SIGSTOP, "has not answered for 5 s")]
)
def test_a_node_whose_worker_dies_or_hangs_exits_and_its_streams_move(cluster, llm, fault, message):
    doomed = cluster.start("decode", "doomed", pipeline_parallel_size=2)
    api = cluster.router()
    api.wait_for_nodes("doomed")
    workers = api.nodes()["doomed"]["workers"]
    prompt = random_prompt(50)
    long = SEEDED | {"max_tokens": 2000}
    with api.stream(prompt=prompt, logprobs=0, return_token_ids=True, **long) as response:
        events = [next(response.events)]
        os.kill(workers[0], fault)
        cluster.start("decode", "spare")
        events += response.events
    assert join_stream(events) == undisturbed(llm, prompt, **long)
    assert doomed.wait(10) == 1
    assert f"baton: error: Worker 0 (pid {workers[0]}) {message}." in doomed.log
    assert not any(map(psutil.pid_exists, workers))


def test_a_node_drains_when_all_its_processes_are_told_to(cluster, llm):
    node = cluster.start("decode", "decode", {"GLOO_SOCKET_IFNAME": "absent0"}, pipeline_parallel_size=2)
    api = cluster.router()
    api.wait_for_nodes("decode")
    workers = api.nodes()["decode"]["workers"]
    long = SEEDED | {"max_tokens": 500}
    with api.stream(prompt=[5], logprobs=0, return_token_ids=True, **long) as response:
        events = [next(response.events)]
        for pid in (node.pid, *workers):
            os.kill(pid, signal.SIGTERM)
        events += response.events
    assert join_stream(events) == undisturbed(llm, [5], **long)
    assert node.wait() == 0


def test_up_restarts_a_node_whose_idle_worker_has_died_and_listens_only_on_loopback(tiny_model, tmp_path, llm):
    with baton_up(tmp_path, tiny_model, prefill=0, pipeline_parallel_size=2) as (launcher, api):
        descendants = psutil.Process(launcher.pid).children(recursive=True)
        hosts = {
            each.laddr.ip for process in descendants for each in process.net_connections() if each.status == "LISTEN"
        }
        assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}
        old = api.nodes()["decode-0"]["workers"]
        os.kill(old[1], signal.SIGKILL)
        wait_until(lambda: api.nodes().get("decode-0", {}).get("workers") not in (None, [], old))
        assert api.generate([5, 6], **SEEDED) == undisturbed(llm, [5, 6], **SEEDED)
        descendants = psutil.Process(launcher.pid).children(recursive=True)
    assert psutil.wait_procs(descendants, timeout=5)[1] == []


def test_a_frozen_worker_does_not_outlive_a_node_that_is_killed(cluster):
    node = cluster.start("decode", "decode", pipeline_parallel_size=2)
    node.wait_for_log("is ready")
    workers = psutil.Process(node.pid).children()
    workers[0].suspend()
    wait_until(lambda: workers[0].status() == psutil.STATUS_STOPPED)
    node.kill()
    try:
        wait_until(lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers), 5)
    finally:
        for worker in filter(psutil.Process.is_running, workers):
            worker.kill()


def test_workers_need_no_room_in_dev_shm(real_model, tmp_path):
    script = 'mount -t tmpfs -o size=4k none /dev/shm && exec "$@"'
    with_tiny_shm = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"]
    if not shutil.which("unshare") or subprocess.run([*with_tiny_shm, "true"], capture_output=True).returncode:
        pytest.skip("this needs a mount namespace")
    with Cluster(tmp_path, real_model) as cluster:
        cluster.start("decode", "decode", prefix=with_tiny_shm, tensor_parallel_size=3, max_model_len=32)
        api = cluster.router()
        api.wait_for_nodes("decode")
        assert "Paris" in api.complete("The capital of France is", temperature=0, max_tokens=2)["choices"][0]["text"]
