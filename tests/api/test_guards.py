"""API keys, the request log, and the limits on what one request may hold."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.cluster import has_loaded, run_baton, wait_until
from tests.support.models import random_prompt
from tests.support.templates import TOOLS

CHAT = {"path": "/v1/chat/completions", "messages": [{"role": "user", "content": "Hello"}]}
SECOND_KEY = {"authorization": "bearer second-secret"}


def test_a_key_is_needed_for_all_but_the_probes_and_metrics(api):
    paths = api.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods] + [("get", "/openapi.json")]
    for headers in ({}, {"authorization": "Bearer first-secre"}, {"authorization": "first-secret"}):
        with httpx.Client(base_url=api.url, headers=headers, trust_env=False) as client:
            open_paths = {path for method, path in routes if client.request(method, path).status_code != 401}
        assert open_paths == {"/health", "/livez", "/readyz", "/metrics"}
    assert "--api-key" in run_baton("status", "--url", api.url).stderr
    assert "decode-0" in run_baton("status", "--url", api.url, env={"BATON_API_KEY": "second-secret"}).stdout


@pytest.mark.parametrize("placement", ["local", "remote"])
def test_keys_share_no_cache(api, placement):
    prompt = random_prompt(100)
    usages = [api.complete(prompt, placement=placement, headers=key)["usage"] for key in (None, SECOND_KEY, None)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 96]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_with_a_key_that_leaves_frees_its_blocks(api, stream):
    with api.open_raw(prompt=random_prompt(100), stream=stream, max_tokens=30000, ignore_eos=True, n=4):
        wait_until(lambda: api.nodes()["decode-0"]["running"] == 4)
    api.wait_until_idle()


def test_each_request_leaves_one_json_line_with_no_prompt_or_key(launched, api):
    api.complete("private words", max_tokens=2, ignore_eos=True, headers={"x-request-id": "served"})
    api.post(prompt="a", structured_outputs={"regex": "private[words"}, headers={"x-request-id": "refused"})
    api.http.get("/nowhere?private=first-secret", headers={"x-request-id": "lost", "authorization": "Bearer private"})
    launched[0].wait_for_log('"id": "lost"')
    log = launched[0].log
    lines = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    ours = [line for line in lines if line.get("id") in ("served", "refused", "lost")]
    assert [(line["id"], line["status"]) for line in ours] == [("served", 200), ("refused", 400), ("lost", 401)]
    assert ours[0]["route"] == "/v1/completions"
    assert ours[0]["decode"] == "decode-0"
    assert ours[0]["completion_tokens"] == 2
    assert "private" not in log
    assert "secret" not in log


def deep(levels):
    return {"items": deep(levels - 1)} if levels else {}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"prompt": "a" * (17 << 20)}, 413, "16 MiB"),
        ({"prompt": "a" * (1 << 20)}, 400, "32768 tokens"),
        ({"prompt": "a", "n": 129}, 400, "128"),
        ({"prompt": ["a"] * 1025}, 400, "1024"),
        ({"prompt": "a", "stop": ["a"] * 65}, 400, "64"),
        ({"prompt": "a", "stop": "a" * 1025}, 400, "1024"),
        ({"prompt": "a", "structured_outputs": {"json": deep(120)}}, 400, "100 levels"),
        ({"prompt": "a", "structured_outputs": {"json": deep(400)}}, 400, "limit"),
        ({"prompt": "a", "structured_outputs": {"json": "[" * 200_000}}, 400, "100 levels"),
        ({"prompt": "a", "structured_outputs": {"regex": "a" * 300_000}}, 400, "262144"),
        (CHAT | {"messages": CHAT["messages"] * 10_001}, 400, "10000"),
        (CHAT | {"tools": TOOLS * 257}, 400, "512"),
        ({"path": "/tokenize", "prompt": "a" * (5 << 20)}, 400, "4194304"),
        ({"prompt": "a", "stop_token_ids": [5] * 1025}, 400, "1024"),
        ({"prompt": ["a"] * 1000, "logit_bias": dict.fromkeys(range(500), 1)}, 400, "262144 entries"),
        ({"prompt": "a", "ignored": [[]] * 600_000}, 400, "524288 brackets"),
        ({"prompt": "a", "response_format": {"type": "json_object", "schema": {"const": 7}}}, 200, '"text":"7"'),
        ({"prompt": "a", "suffix": "b"}, 400, "suffix is not supported"),
        ({"prompt": "a", "guided_json": {}}, 400, "Use structured_outputs"),
        ({"prompt": "a", "ignore_eos": True, "response_format": {"type": "json_object"}}, 400, "ignore_eos"),
        ({"prompt": "a", "user": "me", "best_of": 1, "new_in_next_years_client": {}}, 200, "choices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_and_unsupported_fields_are_named(api, body, status, words):
    response = api.post(**body)
    assert response.status_code == status, response.text
    assert words in response.text, response.text


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": ""}}},
        {"structured_outputs": {"json": ""}},
        {"structured_outputs": {"regex": "[a-"}},
    ],
)
def test_a_bad_grammar_gets_400_before_any_event_and_no_node_sees_it(api, fields):
    response = api.post(stream=True, **CHAT, **fields)
    assert response.status_code == 400
    assert response.headers["content-type"] == "application/json"
    assert response.json()["error"]["param"].startswith(next(iter(fields)))
    assert "x-baton-decode-node" not in response.headers


def is_grammar_checker(process):
    return has_loaded(process, "llguidance") and "limited_process" in " ".join(process.cmdline())


def test_while_a_grammar_check_hangs_other_requests_are_served(launched, api):
    known = {"structured_outputs": {"choice": ["known"]}}
    api.complete("a", **known)
    descendants = psutil.Process(launched[0].pid).children(recursive=True)
    (checker,) = (process for process in descendants if is_grammar_checker(process))
    checker.suspend()
    with ThreadPoolExecutor(1) as executor:
        try:
            new = executor.submit(api.complete, "a", structured_outputs={"choice": ["new"]})
            assert {api.complete("a", **known)["choices"][0]["text"] for _ in range(20)} == {"known"}
            assert not new.done()
        finally:
            checker.resume()
    assert new.result()["choices"][0]["text"] == "new"
