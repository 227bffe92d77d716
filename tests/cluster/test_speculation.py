"""Speculative decoding changes no token, also across a hand-off and a failover."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import wait_until
from tests.support.drafters import KINDS
from tests.support.models import random_prompt
from tests.support.workload import Call, request_kinds


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_request_keeps_its_tokens_through_remote_prefill_and_a_failover(cluster, llm, drafters, kind):
    cluster.node_settings = drafters[kind]
    cluster.start("prefill", "prefill")
    doomed = cluster.start(
        "decode", "doomed", {"ALWAYS_DRAFT": "", "STEP_SECONDS": "0.1"}, faulty=True, num_speculative_tokens=1
    )
    api = cluster.router()
    api.wait_for_nodes("prefill", "doomed")
    calls = [Call(make(seed=1), random_prompt(100), "remote") for make in request_kinds()]
    with ThreadPoolExecutor(len(calls)) as pool:
        outputs = [pool.submit(call.send, api) for call in calls]
        wait_until(lambda: all(call.tokens_seen >= 4 for call in calls))
        assert not any(output.done() for output in outputs)
        doomed.kill()
        cluster.start("decode", "spare", {"ALWAYS_DRAFT": ""}, faulty=True)
    assert [output.result() for output in outputs] == [call.expected(llm) for call in calls]
    api.wait_until_idle()
    spare = api.nodes()["spare"]
    metrics = api.http.get("/metrics").text
    assert 0 < spare["draft_tokens_accepted"] < spare["draft_tokens"]
    assert 0 < spare["step_time"]["accepted_per_decode"] < spare["step_time"]["drafts_per_decode"]
    assert spare["kv_bytes_received"] > 0
    assert float(re.search(r'baton_node_draft_tokens_accepted_total{.*"spare".*} (\S+)', metrics)[1]) > 0
    assert "drafts by" not in cluster.processes["prefill"].log
