"""With `--role auto`, nodes move between the pools under load, and no request fails or changes a token."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import baton_up, run_baton, wait_until
from tests.support.models import random_prompt
from tests.support.workload import Call

NODES = ("a", "b", "c")
# With these delays, the shares of the work depend on the load, and hardly on the machine's speed.
STEP_TIMES = {"STEP_SECONDS": "0.02", "TOKEN_SECONDS": "0.0002"}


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


def all_nodes_decode(apis):
    return all(node["role"] == "decode" and node["running"] for api in apis for node in api.nodes().values())


def num_streams_moved(apis):
    return sum(api.metric("baton_failovers_total", cause="role") for api in apis)


def test_roles_follow_the_load_at_two_routers_and_no_token_changes(cluster, llm):
    for name in NODES:
        cluster.start("decode", name, STEP_TIMES, faulty=True, role="auto", max_num_seqs=12)
    apis = [cluster.router(name) for name in ("first", "second")]
    for api in apis:
        api.wait_for_nodes(*NODES)
    finished = []
    with clients(apis * 3, long_answer, finished):
        # The first prompts come all at once, which may move a node to the prefill pool for some seconds.
        wait_until(lambda: all_nodes_decode(apis), what="every node decoding")
        num_moved_before = num_streams_moved(apis)
        with clients(apis, long_prompt, finished):
            wait_until(lambda: all("a" in prefill_pool(api) for api in apis), what="both routers moving a to prefill")
            wait_until(lambda: num_streams_moved(apis) > num_moved_before, what="a stream leaving the prefill node")
            wait_until(lambda: any(node["blocks_from_prefill"] for node in apis[0].nodes().values()), what="a hand-off")
        wait_until(lambda: all_nodes_decode(apis), 120, what="every node decoding again")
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
