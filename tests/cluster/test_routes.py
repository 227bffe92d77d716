"""The router's routes and the client commands, on a cluster that `baton up` started."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton import SamplingParams
from tests.support.cluster import Process, has_loaded, run_baton, wait_until
from tests.support.models import random_prompt
from tests.support.results import generate, undisturbed

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"seed": 3, "max_tokens": 40, "ignore_eos": True}


def test_a_completion_is_the_same_streamed_whole_or_offline(api, llm):
    whole = api.complete("Hello", **SEEDED)
    (*chunks, done) = api.events(prompt="Hello", **SEEDED)
    offline = generate(llm, "Hello", **SEEDED)
    streamed = "".join(chunk["choices"][0]["text"] for chunk in chunks)
    assert whole["choices"][0]["text"] == streamed == offline.outputs[0].text
    assert done == "[DONE]"
    assert whole["usage"]["total_tokens"] == len(offline.prompt_token_ids) + 40


def test_a_chat_is_the_same_streamed_whole_or_offline(api, llm):
    whole = api.chat(HELLO, **SEEDED)
    chunks = api.events(CHAT, messages=HELLO, **SEEDED)[:-1]
    offline = llm.chat(HELLO, SamplingParams(**SEEDED), use_tqdm=False)[0]
    streamed = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert whole["choices"][0]["message"]["content"] == streamed == offline.outputs[0].text
    assert whole["usage"]["prompt_tokens"] == len(offline.prompt_token_ids)


@pytest.mark.parametrize("body", [{"prompt": "Hello"}, {"path": CHAT, "messages": HELLO}], ids=["completion", "chat"])
def test_a_stream_of_choices_finishes_each_once_and_then_gives_usage(api, body):
    *chunks, last, done = api.events(n=3, stream_options={"include_usage": True}, **body, **SEEDED)
    assert sorted(c["index"] for chunk in chunks for c in chunk["choices"] if c["finish_reason"]) == [0, 1, 2]
    assert last["choices"] == []
    assert last["usage"]["completion_tokens"] == 120
    assert done == "[DONE]"
    assert last["usage"]["prompt_tokens"] == api.post(**body, **SEEDED).json()["usage"]["prompt_tokens"]


BAD = [
    *(({"prompt": prompt}, "prompt") for prompt in ("", [], [""], [49152], [-1], 5, None)),
    *(({"stop_token_ids": [token]}, "stop_token_ids") for token in (49152, -1)),
    *(({"logit_bias": {token: 1}}, "logit_bias") for token in (49152, -1, "word")),
    ({"temperature": "NaN"}, "temperature"),
    ({"seed": 2**64}, "seed"),
    ({"max_tokens": 10**6}, "max_tokens"),
    ({"cache_salt": ""}, "cache_salt"),
    ({"placement": "nearby"}, "x-baton-placement"),
    ({"path": CHAT, "messages": []}, "messages"),
    ({"path": CHAT, "messages": [{"role": "narrator", "content": "a"}]}, "messages[0].role"),
]


@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests_get_400_and_disturb_no_other(api, llm, stream):
    long = SEEDED | {"max_tokens": 1000}
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(api.generate, [5], **long)
        for fields, param in BAD:
            response = api.post(**{"prompt": "a", "stream": stream} | fields)
            error = response.json()["error"]
            assert (response.status_code, error["type"]) == (400, "invalid_request_error"), fields
            assert error["param"].startswith(param)
            assert param in error["message"] or error["code"] == "context_length_exceeded"
    assert other.result() == undisturbed(llm, [5], **long)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt":"a","temperature":NaN}']
)
def test_a_malformed_body_gets_400(api, body):
    assert api.http.post("/v1/completions", content=body).status_code == 400


def test_unknown_models_and_routes_get_404(api, tiny_model):
    (card,) = api.http.get("/v1/models").json()["data"]
    assert card["id"] == str(tiny_model)
    assert card["root"] == str(tiny_model)
    assert card["max_model_len"] == 32768
    assert api.post(prompt="a", model=card["id"]).status_code == 200
    missing = api.post(prompt="a", model="other")
    assert missing.status_code == 404
    assert missing.json()["error"]["code"] == "model_not_found"
    assert "/v2/chat" in api.http.get("/v2/chat").json()["error"]["message"]


def test_metrics_count_requests_and_tokens(api):
    def totals():
        samples = [
            s for family in text_string_to_metric_families(api.http.get("/metrics").text) for s in family.samples
        ]
        names = ("baton_requests_total", "baton_prompt_tokens_total", "baton_generation_tokens_total")
        return [sum(sample.value for sample in samples if sample.name == name) for name in names]

    before = totals()
    api.complete(random_prompt(7), **SEEDED)
    # A request is counted just after its response is sent.
    wait_until(lambda: totals()[0] > before[0])
    assert [now - then for now, then in zip(totals(), before, strict=True)] == [1, 7, 40]


def test_cluster_lists_the_real_processes(launched, api):
    children = {child.pid for child in psutil.Process(launched[0].pid).children(recursive=True)}
    nodes = api.nodes()
    assert [(node["role"], node["state"]) for node in nodes.values()] == [("decode", "ready"), ("prefill", "ready")]
    assert all(node["pid"] in children and node["workers"] == [node["pid"]] for node in nodes.values())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's libraries")
def test_only_the_nodes_and_their_fork_server_have_loaded_torch(launched, api):
    api.chat("Hello", max_tokens=2)
    launcher = psutil.Process(launched[0].pid)
    processes = [launcher, *launcher.children(recursive=True)]
    with_torch = {each.pid for each in processes if has_loaded(each, "libtorch")}
    nodes = [psutil.Process(node["pid"]) for node in api.nodes().values()]
    assert with_torch == {pid for node in nodes for pid in (node.pid, node.ppid())}
    assert launcher.pid not in with_torch


def test_status_shows_the_nodes_once_or_live(api, tmp_path):
    assert all(word in run_baton("status", "--url", api.url).stdout for word in ("decode-0", "prefill-0", "ready"))
    watch = Process(["status", "--watch", "--url", api.url], tmp_path / "log")
    try:
        watch.wait_for_log(r"(?s)decode-0.*decode-0")
        watch.signal(signal.SIGINT)
        assert watch.wait() == 0
    finally:
        watch.close()


def test_chat_keeps_the_conversation(api):
    settings = {"temperature": 0, "max_tokens": 6}
    first = api.chat("Hello", **settings)["choices"][0]["message"]["content"]
    history = [*HELLO, {"role": "assistant", "content": first}, {"role": "user", "content": "More"}]
    second = api.chat(history, **settings)["choices"][0]["message"]["content"]
    result = run_baton("chat", "--url", api.url, "--temperature", 0, "--max-tokens", 6, input="Hello\nMore\n")
    assert result.stdout == f"{first}\n{second}\n".replace("\r", "\n")
