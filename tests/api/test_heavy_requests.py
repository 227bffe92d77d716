"""Requests that are legal and costly. `benchmarks.router_limits` runs them at full size, and times them."""

import contextlib
import http.client
import json
import socket

import httpx
import pytest

from benchmarks import heavy_loads
from tests.support.cluster import has_loaded, router_processes, wait_until
from tests.support.models import random_prompt

SECOND_KEY = {"authorization": "Bearer second-secret"}
# An ignored field of this size sends a request to the worker process.
PADDING = {"padding": " " * (1 << 20)}


def metric(api, name):
    return sum(float(line.split()[-1]) for line in api.http.get("/metrics").text.splitlines() if line.startswith(name))


def connect(api):
    url = httpx.URL(api.url)
    return socket.create_connection((url.host, url.port), timeout=30)


def read_response(connection):
    with contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return response.status, json.loads(response.read())


def router_process(launched):
    [router] = router_processes(*launched)
    return router


@pytest.fixture(autouse=True)
def _every_byte_is_given_back(api):
    yield
    wait_until(lambda: metric(api, "baton_request_memory_ratio") == 0, 10)


@pytest.mark.parametrize(
    "request_",
    [
        {"prompt": ["Hello", "wörld"], "echo": True, "logprobs": 2, "n": 2},
        {"prompt": "Hello", "structured_outputs": {"choice": ["a", "b"]}},
        {"prompt": "Hello", "use_beam_search": True, "n": 2},
        {"prompt": [1, -1]},
        {"path": "/v1/chat/completions", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5},
        {"path": "/v1/responses", "input": "Hi", "max_output_tokens": 5, "top_logprobs": 1},
        {"path": "/tokenize", "prompt": "Hello"},
    ],
    ids=lambda request: "-".join(request),
)
def test_a_large_request_gets_the_response_that_a_small_one_does(api, request_):
    def content(response):
        reply = response.json()
        parts = [item["content"] for item in reply.get("output", ())]
        return response.status_code, parts, [reply.get(name) for name in ("choices", "tokens", "error")]

    assert content(api.post(seed=1, **request_, **PADDING)) == content(api.post(seed=1, **request_))


@pytest.mark.parametrize("stream", [False, True])
def test_a_huge_reply_is_made_only_as_it_is_read_and_stops_when_its_client_leaves(launched, api, stream):
    router = router_process(launched)
    before = router.memory_info().rss
    fields = {"echo": True, "logprobs": 20, "n": 128, "max_tokens": 1, "stream": stream}
    with api.open_raw(prompt=random_prompt(2000), **fields) as connection:
        received = 0
        while received < 3 << 20:
            received += len(connection.recv(1 << 20))
        assert router.memory_info().rss - before < 50 << 20


def test_what_a_reply_repeats_of_its_request_is_charged_at_its_size_in_memory(launched, api):
    router = router_process(launched)
    before = router.memory_info().rss
    # One such character makes Python keep four bytes for each of the others.
    body = {"input": "a", "max_output_tokens": 1, "stream": True, "metadata": {"a": "🙂" + "x" * 4_000_000}}
    with contextlib.ExitStack() as clients:
        statuses = set()
        for _ in range(8):
            statuses.add(clients.enter_context(api.open_raw("/v1/responses", receive_buffer=4096, **body)).recv(12))
        assert statuses == {b"HTTP/1.1 200", b"HTTP/1.1 429"}
        assert router.memory_info().rss - before < metric(api, "baton_request_memory_ratio") * (250 << 20)


def test_a_refused_body_is_freed_at_once(launched, api):
    router = router_process(launched)
    body = b"[" + b" " * (10 << 20)
    before = router.memory_info().rss
    assert {api.http.post("/v1/completions", content=body).status_code for _ in range(10)} == {400}
    assert router.memory_info().rss - before < 40 << 20


def test_a_long_reply_is_whole_and_equal_to_its_stream(api):
    body = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20, "n": 3, "seed": 1}
    body |= {"path": "/v1/chat/completions", "max_tokens": 200, "ignore_eos": True}
    response = api.post(**body)
    assert response.headers["transfer-encoding"] == "chunked"
    chunks = [choice for event in api.events(**body)[:-1] for choice in event["choices"] if choice["logprobs"]]
    for choice in response.json()["choices"]:
        own = [entry for chunk in chunks if chunk["index"] == choice["index"] for entry in chunk["logprobs"]["content"]]
        assert len(own) > 150
        assert choice["logprobs"]["content"] == own


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"prompt": "a", "n": 128, "logprobs": 20, "max_tokens": 8000, "ignore_eos": True}, 413, "--request-memory"),
        ({"prompt": [[5] * 8000] * 64, "prompt_logprobs": 20}, 413, "--request-memory"),
        ({"path": "/tokenize", "prompt": "7" * 4_000_000}, 400, "262144 tokens"),
        ({"path": "/tokenize", "prompt": "好" * 4_000_000}, 400, "262144 tokens"),
    ],
    ids=["output", "prompt logprobs", "digits", "Chinese"],
)
def test_what_cannot_fit_is_refused_by_its_limit(api, body, status, words):
    content = json.dumps(body, ensure_ascii=False).encode()
    response = api.http.post(body.get("path", "/v1/completions"), content=content)
    assert response.status_code == status, response.text
    assert words in response.text, response.text


def test_small_requests_pass_large_ones_whose_work_ends_when_their_clients_leave(launched, api):
    messages = [{"role": "user", "content": "Hello"}] * 10_000
    api.post("/tokenize", prompt="a", **PADDING)
    (worker,) = (p for p in router_process(launched).children() if has_loaded(p, "tokenizers"))
    worker.suspend()
    with contextlib.ExitStack() as clients:
        for _ in range(20):
            clients.enter_context(api.open_raw("/v1/chat/completions", messages=messages))
        assert api.chat("Hi", max_tokens=1)["usage"]["completion_tokens"] == 1
    wait_until(lambda: not worker.is_running(), 10)


def test_unfinished_bodies_have_a_budget_that_leaves_room_for_others(api):
    head = heavy_loads.Client(0, "first-secret").head("/v1/completions", 15_000_000)
    with contextlib.ExitStack() as clients:
        connections = [clients.enter_context(connect(api)) for _ in range(80)]
        for connection in connections:
            connection.sendall(head + b"{")
        status, reply = read_response(connections[-1])
        assert status == 429
        assert reply["error"]["code"] == "memory_full"
        assert 0.5 < metric(api, "baton_request_memory_ratio") < 0.9
        for key in (None, SECOND_KEY):
            assert api.complete("Hello", max_tokens=1, headers=key)["choices"]


def test_a_key_that_fills_the_queue_is_shed_before_its_body_is_read_and_another_is_served(api):
    endless = {"prompt": [5], "n": 128, "max_tokens": 30000, "ignore_eos": True, "priority": -1, "placement": "local"}
    with contextlib.ExitStack() as clients:
        for _ in range(32):
            # A stream's first line comes once the request has been admitted or refused.
            clients.enter_context(api.open_raw(stream=True, **endless)).recv(1)
        unread = clients.enter_context(connect(api))
        unread.sendall(heavy_loads.Client(0, "first-secret").head("/v1/completions", 1 << 20))
        assert read_response(unread)[1]["error"]["code"] == "queue_full"
        reply = api.complete("Hello", max_tokens=5, ignore_eos=True, headers=SECOND_KEY)
        assert reply["usage"]["completion_tokens"] == 5
    api.wait_until_idle(30)


def test_a_long_reply_over_http_1_0_has_a_length(api):
    body = json.dumps({"prompt": random_prompt(100), "max_tokens": 1, "echo": True, "logprobs": 20}).encode()
    head = heavy_loads.Client(0, "first-secret").head("/v1/completions", len(body))
    with connect(api) as connection, connection.makefile("rb") as response:
        connection.sendall(head.replace(b"HTTP/1.1", b"HTTP/1.0") + body)
        head, _, reply = response.read().partition(b"\r\n\r\n")
    assert b"content-length: %d" % len(reply) in head
    assert len(json.loads(reply)["choices"][0]["logprobs"]["tokens"]) == 101


def test_a_refusal_in_place_of_100_continue_closes_the_connection(api):
    head = heavy_loads.Client(0, "first-secret").head("/v1/completions", 20 << 20)
    with connect(api) as connection, connection.makefile("rb") as response:
        connection.sendall(head.replace(b"host:", b"expect: 100-continue\r\nhost:"))
        received = response.read()
    assert received[:12] == b"HTTP/1.1 413"
    assert b"connection: close" in received


def test_a_refusal_is_logged_with_its_path_code_and_field(launched, api):
    api.post(prompt="a", suffix="b", headers={"x-request-id": "unsupported"})
    api.http.get("/v2/no%0Asuch route?private", headers={"x-request-id": "unknown"})
    launched[0].wait_for_log('"id": "unknown"')
    ours = [json.loads(line) for line in launched[0].log.splitlines() if '"id": "un' in line]
    lines = {line["id"]: line for line in ours}
    assert lines["unsupported"]["error"] == "unsupported_parameter"
    assert lines["unsupported"]["param"] == "suffix"
    assert lines["unknown"]["status"] == 404
    assert lines["unknown"]["path"] == "/v2/no%0Asuch%20route"
