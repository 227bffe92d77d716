"""A stream outlives the nodes behind it: the client sees a pause, and no token is lost or repeated."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import wait_until
from tests.support.faulty import CRASH, OUT_OF_MEMORY
from tests.support.models import BLOCK_BYTES, random_prompt, save_tiny_model
from tests.support.results import generate, undisturbed
from tests.support.workload import Call, join_stream, request_kinds

SLOW = {"STEP_SECONDS": "0.01"}
LONG = {"seed": 1, "max_tokens": 150, "ignore_eos": True}


@pytest.fixture
def start(cluster):
    """A function that starts faulty decode nodes, and the router if there is none yet, and returns its client."""
    api = None

    def start(*names, env=SLOW, router=None, **settings):
        nonlocal api
        for name in names:
            cluster.start("decode", name, env, faulty=True, **settings)
        if api is None:
            api = cluster.router(**(router or {}))
        wait_until(lambda: all(api.nodes().get(n, {}).get("workers") == [cluster.processes[n].pid] for n in names))
        return api

    return start


def disturbed(api, prompt, disturb, **body):
    """Calls `disturb` with the decode node's name after 20 tokens. Returns the output and the usage."""
    options = {"logprobs": 0, "return_token_ids": True, "stream_options": {"include_usage": True}}
    with api.stream(prompt=prompt, **options, **body) as response:
        events = [next(response.events) for _ in range(20)]
        disturb(response.headers["x-baton-decode-node"])
        events += response.events
    return join_stream(events), events[-2]["usage"]


def test_killing_decode_changes_no_token_of_any_kind_of_request(cluster, start, llm):
    cluster.start("prefill", "prefill")
    api = start("doomed", env={"STEP_SECONDS": "0.15"})
    api.wait_for_nodes("prefill")
    calls = [Call(make(seed=1), random_prompt(100), "remote") for make in request_kinds()]
    unseeded = {
        "prompt": random_prompt(100),
        "max_tokens": 60,
        "ignore_eos": True,
        "logprobs": 0,
        "return_token_ids": True,
    }
    with ThreadPoolExecutor(len(calls) + 1) as pool:
        outputs = [pool.submit(call.send, api) for call in calls]
        unseeded_events = pool.submit(api.events, **unseeded)
        wait_until(lambda: all(call.tokens_seen >= 4 for call in calls))
        assert not any(output.done() for output in outputs)
        cluster.processes["doomed"].kill()
        start("spare", env={})
    assert [output.result() for output in outputs] == [call.expected(llm) for call in calls]
    # An unseeded request cannot be repeated, so its logprobs are checked by scoring its tokens as a prompt.
    ((tokens, logprobs),) = join_stream(unseeded_events.result())
    scores = generate(llm, unseeded["prompt"] + tokens, prompt_logprobs=0, max_tokens=1).prompt_logprobs[100:]
    assert len(tokens) == 60
    assert logprobs == [score[token].logprob for token, score in zip(tokens, scores, strict=True)]
    assert api.metric("baton_failovers_total", cause="loss") == len(calls) + 1
    api.wait_until_idle()


@pytest.mark.quick
def test_a_resumed_stream_fetches_the_prompt_from_the_node_that_caches_it(cluster, start, llm):
    cluster.start("prefill", "prefill")
    api = start("first", "second")
    prompt = random_prompt(1000)
    api.wait_for_nodes("prefill")
    output, usage = disturbed(api, prompt, lambda name: cluster.processes[name].kill(), placement="remote", **LONG)
    assert output == undisturbed(llm, prompt, **LONG)
    assert usage["completion_tokens"] == 150
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    survivor, prefill = sorted(api.nodes().values(), key=lambda node: node["role"])
    assert survivor["blocks_from_peer"] + survivor["blocks_from_prefill"] >= 62
    assert survivor["prompt_tokens_computed"] <= 8
    assert prefill["prompt_tokens_computed"] < 1100


def test_a_stream_leaves_a_node_that_freezes_is_stuck_or_drains(cluster, start, llm):
    api = start("first", "second")
    left = []
    penalised = LONG | {"presence_penalty": 0.5, "frequency_penalty": 0.5, "min_tokens": 140, "ignore_eos": False}

    def check(disturb):
        prompt = random_prompt(200)

        def note_and_disturb(name):
            left.append(name)
            disturb(name)

        output, usage = disturbed(api, prompt, note_and_disturb, **penalised)
        assert output == undisturbed(llm, prompt, **penalised)
        assert usage["completion_tokens"] == len(output[0][0])
        assert left[-1] not in {api.post(prompt="a", max_tokens=1).headers["x-baton-decode-node"] for _ in range(3)}

    check(lambda name: cluster.processes[name].signal(signal.SIGSTOP))
    cluster.processes[left[-1]].signal(signal.SIGCONT)
    api.wait_for_nodes("first", "second")
    api.wait_until_idle()

    check(lambda name: cluster.switch(name, "block").touch())
    cluster.switch(left[-1], "block").unlink()
    api.wait_for_nodes("first", "second")
    api.wait_until_idle()

    with api.counting() as rise:
        check(lambda name: cluster.processes[name].signal(signal.SIGTERM))
    (successor,) = {"first", "second"} - {left[-1]}
    assert rise[successor]["blocks_from_peer"] >= 13
    assert rise[successor]["kv_fetch_failures"] == 0
    assert cluster.processes[left[-1]].wait() == 0


def test_failover_works_with_both_kv_caches_nearly_full(cluster, start, llm):
    api = start("first", "second", env=SLOW | {"FIXED_COSTS": "1"}, kv_cache_size=100 * BLOCK_BYTES)
    prompts = [random_prompt(320) for _ in range(12)]
    with ThreadPoolExecutor(12) as pool:
        outputs = [pool.submit(api.generate, prompt, **LONG | {"max_tokens": 70}) for prompt in prompts]
        wait_until(lambda: all(node["blocks_held"] >= 80 for node in api.nodes().values()))
        cluster.processes["first"].kill()
    assert [output.result() for output in outputs] == [
        undisturbed(llm, p, **LONG | {"max_tokens": 70}) for p in prompts
    ]
    api.wait_until_idle()


def test_with_no_node_left_a_client_gets_comments_and_then_an_error(cluster, start):
    api = start("only", router={"failover_timeout": 2})
    with ThreadPoolExecutor(2) as pool:
        streamed = pool.submit(api.post, prompt="a", stream=True, **LONG)
        whole = pool.submit(api.post, prompt="a", **LONG)
        wait_until(lambda: api.nodes()["only"]["running"] == 2)
        cluster.processes["only"].kill()
    *events, error, done = streamed.result().text.strip().split("\n\n")
    assert events[-1] == ": waiting"
    assert done == "data: [DONE]"
    assert json.loads(error.removeprefix("data: "))["error"] == whole.result().json()["error"]
    assert whole.result().status_code == 503
    assert whole.result().json()["error"]["code"] == "failover_timeout"
    assert api.post(prompt="a").status_code == 503


def test_an_error_fails_one_request_and_a_crash_a_bounded_number_of_nodes(cluster, start, llm):
    cluster.expected_exceptions = {"MemoryError"}
    api = start("first", "second", "third", router={"max_failovers": 2})
    prompt = random_prompt(20)
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(api.generate, prompt, **LONG) for _ in range(3)]
        wait_until(lambda: sum(node["running"] for node in api.nodes().values()) == 3)
        failure = api.post(prompt=[OUT_OF_MEMORY])
    assert failure.status_code == 500
    assert "MemoryError" in failure.text
    assert [other.result() for other in others] == [undisturbed(llm, prompt, **LONG)] * 3
    assert api.post(prompt=[CRASH]).json()["error"]["code"] == "too_many_failovers"
    assert len(api.nodes()) == 1
    assert api.post(prompt="a").status_code == 200


def test_no_stream_crosses_to_another_model(cluster, start, llm, tmp_path):
    start("old", router={"failover_timeout": 1})
    api = start("new", model=save_tiny_model(tmp_path / "new", seed=1))
    prompt = random_prompt(20)
    long = LONG | {"max_tokens": 400}
    output, _ = disturbed(api, prompt, lambda name: cluster.processes[name].signal(signal.SIGTERM), **long)
    assert output == undisturbed(llm, prompt, **long)
    assert cluster.processes["old"].wait() == 0
    assert api.post(prompt=prompt).status_code == 503


def test_a_new_request_waits_for_the_last_node_to_come_back(cluster, start):
    api = start("only")
    cluster.processes["only"].kill()
    wait_until(lambda: not api.healthy())
    cluster.start("decode", "only")
    assert api.post(prompt="a").status_code == 200
