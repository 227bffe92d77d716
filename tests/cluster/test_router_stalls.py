"""Time in which a router is stalled counts against no node."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.cluster import wait_until
from tests.support.models import random_prompt
from tests.support.results import undisturbed
from tests.support.workload import join_stream


def test_streams_go_on_after_the_router_was_frozen_three_times(cluster, llm):
    """A request would fail if the router blamed the node once, or if its failover deadline ran during a freeze."""
    cluster.start("decode", "decode", {"STEP_SECONDS": "0.03"}, faulty=True)
    api = cluster.router(max_failovers=1, failover_timeout=2)
    api.wait_for_nodes("decode")
    router = cluster.processes["router"]
    # The node goes on for up to six seconds of each freeze, which is 200 tokens.
    body = {"seed": 1, "max_tokens": 700, "ignore_eos": True}
    prompts = [random_prompt(50) for _ in range(3)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        streams = [pool.submit(api.events, prompt=p, logprobs=0, return_token_ids=True, **body) for p in prompts]
        for _ in range(3):
            wait_until(lambda: api.nodes()["decode"]["running"] == len(prompts))
            router.signal(signal.SIGSTOP)
            time.sleep(8)
            router.signal(signal.SIGCONT)
    assert [join_stream(stream.result()) for stream in streams] == [undisturbed(llm, p, **body) for p in prompts]
    assert "ended while this router was stalled" in router.log
    assert "does not answer" not in router.log
    api.wait_until_idle()
