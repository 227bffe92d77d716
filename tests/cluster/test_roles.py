"""With `--role auto`, nodes move between the pools under load, and no request fails or changes a token."""

import contextlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import baton_up, run_baton, wait_until
from tests.support.models import random_prompt
from tests.support.workload import Call

NODES = ("a", "b", "c")


def long_prompt():
    return Call({"seed": 1, "max_tokens": 2, "ignore_eos": True}, random_prompt(1500), "remote")


def long_answer():
    return Call({"seed": 1, "max_tokens": 400, "ignore_eos": True}, random_prompt(8), None)


@contextlib.contextmanager
def clients(apis, make_call, finished):
    """Keeps one request in flight at each router, and adds each with its output to `finished`."""
    stop = threading.Event()

    def send_until_stopped(api):
        while not stop.is_set():
            call = make_call()
            finished.append((call, call.send(api)))

    with ThreadPoolExecutor(len(apis)) as pool:
        running = [pool.submit(send_until_stopped, api) for api in apis]
        try:
            yield
        finally:
            stop.set()
    for client in running:
        client.result()


def prefill_pool(api):
    return {name for name, node in api.nodes().items() if node["role"] == "prefill"}


def num_streams_moved(apis):
    metrics = "".join(api.http.get("/metrics").text for api in apis)
    return sum(map(float, re.findall(r'baton_failovers_total{.*cause="role".*} (\S+)', metrics)))


def test_roles_follow_the_load_at_two_routers_and_no_token_changes(cluster, llm):
    for name in NODES:
        cluster.start("decode", name, {"STEP_SECONDS": "0.02"}, faulty=True, role="auto", max_num_seqs=64)
    apis = [cluster.router(name) for name in ("first", "second")]
    for api in apis:
        api.wait_for_nodes(*NODES)
    finished = []
    with clients(apis * 3, long_answer, finished):
        wait_until(lambda: all(node["running"] for node in apis[0].nodes().values()))
        assert not prefill_pool(apis[0])
        with clients(apis, long_prompt, finished):
            wait_until(lambda: all("a" in prefill_pool(api) for api in apis), what="both routers moving a to prefill")
            wait_until(lambda: num_streams_moved(apis), what="a stream leaving the new prefill node")
            wait_until(lambda: any(node["blocks_from_prefill"] for node in apis[0].nodes().values()), what="a hand-off")
        wait_until(lambda: not any(map(prefill_pool, apis)), what="every node moving back to decode")
        wait_until(lambda: apis[0].nodes()["a"]["running"], what="a decoding again")
    assert [output for _, output in finished] == [call.expected(llm) for call, _ in finished]
    assert "a moves to the prefill pool." in cluster.processes["first"].log
    apis[0].wait_until_idle()


def test_baton_up_starts_nodes_that_can_change_their_roles(tiny_model, tmp_path, llm):
    with baton_up(tmp_path, tiny_model, role="auto") as (_, api):
        assert [(node["role"], node["has_auto_role"]) for node in api.nodes().values()].count(("prefill", True)) == 1
        call = Call({"seed": 1, "max_tokens": 8}, random_prompt(200), "remote")
        assert call.send(api) == call.expected(llm)
        assert sum(node["blocks_from_prefill"] for node in api.nodes().values()) == 12
        assert "In the prefill pool for now: node-0." in run_baton("status", "--url", api.url).stdout
