"""Named keys, their limits and their stored state, on two routers that share one Redis."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton import SamplingParams
from tests.support.batches import as_jsonl, create_batch, openai_client, read_results, row, texts_by_id, wait_for_batch
from tests.support.cluster import Cluster, wait_until
from tests.support.redis_server import RedisServer

KEYS = """\
ops: {key: ops-secret, operator: true}
limited: {key: limited-secret, tokens-per-minute: 1000}
tuned: {key: tuned-secret, models: [red]}
team: {key: team-secret}
"""


def as_key(name):
    return {"authorization": f"Bearer {name}-secret"}


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    path.write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def cluster(tiny_model, adapters, redis, tmp_path_factory):
    settings = {"directory": redis.url, "cluster_token": "given", "lora_modules": f"red={adapters['red']}"}
    with Cluster(tmp_path_factory.mktemp("teams"), tiny_model, **settings) as cluster:
        for name in ("decode-0", "decode-1"):
            cluster.start("decode", name, max_num_seqs=16)
        yield cluster


@pytest.fixture(scope="module")
def start_router(cluster, redis, keys_file):
    def start(name):
        api = cluster.router(
            name, api_keys_file=keys_file, state_store=redis.url, served_model_name="tiny", log_level="debug"
        )
        api.http.headers.update(as_key("ops"))
        api.wait_for_nodes("decode-0")
        return api

    return start


@pytest.fixture(scope="module")
def routers(start_router):
    return {name: start_router(name) for name in ("router-0", "router-1")}


def use_up_tokens(routers):
    """Sends requests of 100 tokens to each router in turn. Returns how many were served, and the refusal."""
    for number in range(100):
        api = list(routers.values())[number % len(routers)]
        response = api.post(prompt=[5] * 90, max_tokens=10, ignore_eos=True, headers=as_key("limited"))
        if response.status_code != 200:
            return number, response
    raise AssertionError("nothing was refused")


def test_a_key_sees_only_its_models_and_only_an_operator_sees_the_cluster(routers):
    api = routers["router-0"]
    assert [card["id"] for card in api.http.get("/v1/models", headers=as_key("tuned")).json()["data"]] == ["red"]
    assert api.post(model="red", prompt="Hi", headers=as_key("tuned")).status_code == 200
    for path in ("/v1/completions", "/tokenize"):
        refusal = api.post(path, model="tiny", prompt="Hi", headers=as_key("tuned"))
        assert refusal.status_code == 404
        assert refusal.json()["error"]["message"].endswith("for this API key, which may use 'red'.")
        refusal = api.post(path, prompt="Hi", headers=as_key("tuned"))
        assert (refusal.status_code, refusal.json()["error"]["message"]) == (400, "Set model to one of these: 'red'.")
    assert api.http.get("/cluster", headers=as_key("team")).status_code == 403


def test_a_key_that_is_added_to_the_file_works_until_it_is_removed(routers, keys_file):
    for content, status in [(KEYS + "new: {key: new-secret}\n", 200), (KEYS, 401)]:
        keys_file.write_text(content)
        wait_until(
            lambda status=status: all(
                api.http.get("/v1/models", headers=as_key("new")).status_code == status for api in routers.values()
            )
        )


def test_a_limit_holds_across_routers_and_usage_is_counted_by_key(cluster, routers):
    num_served, refusal = use_up_tokens(routers)
    assert num_served == 10
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert refusal.headers["x-ratelimit-limit-tokens"] == "1000"
    assert refusal.headers["x-ratelimit-remaining-tokens"] == "0"
    assert int(refusal.headers["retry-after"]) > 1
    other = routers["router-0"].post(prompt="Hi", headers=as_key("team"))
    assert other.status_code == 200
    assert "x-ratelimit-limit-tokens" not in other.headers
    counted = {"prompt": 0, "completion": 0, "cached": 0}
    for api in routers.values():
        for family in text_string_to_metric_families(api.http.get("/metrics").text):
            for sample in family.samples:
                if sample.name == "baton_key_tokens_total" and sample.labels["key"] == "limited":
                    counted[sample.labels["kind"]] += sample.value
    assert (counted["prompt"], counted["completion"]) == (900, 100)
    log = cluster.processes["router-0"].log
    assert re.search(r"status=200 key=limited model=tiny fingerprint=\w+ prompt_tokens=90", log)
    assert "-secret" not in log


def test_a_conversation_and_a_running_batch_outlive_their_router_and_a_node(cluster, routers, start_router, llm):
    rows = [row(number, max_tokens=100) for number in range(600)]
    turn = {"model": "tiny", "temperature": 0, "max_output_tokens": 8}
    clients = {name: openai_client(api, "team-secret") for name, api in routers.items()}
    firsts = {name: client.responses.create(input="One", **turn) for name, client in clients.items()}
    created = create_batch(clients["router-0"], as_jsonl(rows))
    running = wait_for_batch(clients["router-0"], created.id, lambda batch: batch.request_counts.completed)
    (lost,) = (name for name in routers if f"runs a batch. batch={created.id}" in cluster.processes[name].log)
    (left,) = routers.keys() - {lost}
    cluster.processes[lost].kill()
    client = clients[left]
    saved = client.batches.retrieve(created.id).request_counts.completed
    assert 0 < running.request_counts.completed <= saved < len(rows)
    finished_row = f"route=/v1/completions status=200 key=team batch={created.id}"
    cluster.processes[left].wait_for_log(finished_row)
    cluster.processes["decode-1"].kill()

    batch = wait_for_batch(client, created.id)
    assert (batch.status, batch.error_file_id) == ("completed", None)
    results = read_results(client, batch.output_file_id)
    params = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    expected = llm.generate([each["body"]["prompt"] for each in rows], params, use_tqdm=False)
    assert len(results) == len(rows)
    assert texts_by_id(results) == {str(number): result.outputs[0].text for number, result in enumerate(expected)}
    assert cluster.processes[left].log.count(finished_row) <= len(rows) - saved

    seconds = [client.responses.create(input="Two", previous_response_id=first.id, **turn) for first in firsts.values()]
    assert seconds[0].output_text == seconds[1].output_text
    assert seconds[0].usage.input_tokens > firsts[lost].usage.input_tokens + 8
    for client in clients.values():
        client.close()
    routers[lost] = start_router(lost)


def test_a_live_request_suspends_the_rows_that_fill_a_node(routers):
    api = routers["router-0"]
    with openai_client(api, "team-secret") as client:
        created = create_batch(client, as_jsonl(row(number, max_tokens=450) for number in range(20_000)))
        # Rows fill three quarters of a node only once it has had no live traffic for a while.
        wait_until(lambda: api.nodes()["decode-0"]["running"] == 12)
        assert api.post(prompt="Hi", n=16, max_tokens=20, ignore_eos=True).status_code == 200
        client.batches.cancel(created.id)
        batch = wait_for_batch(client, created.id)
        assert {result["error"]["code"] for result in read_results(client, batch.error_file_id)} == {"batch_cancelled"}


def test_without_redis_serving_goes_on_under_local_limits_and_nothing_is_stored(routers, redis, keys_file):
    keys_file.write_text(KEYS.replace("limited:", "renamed:"))
    api = routers["router-0"]
    wait_until(
        lambda: api.http.get("/v1/models", headers=as_key("limited")).headers["x-ratelimit-reset-tokens"] == "0s"
    )
    redis.kill()
    assert use_up_tokens({"router-0": api})[0] == 10
    response = api.post("/v1/responses", input="Hi", max_output_tokens=4)
    assert (response.status_code, response.json()["store"]) == (200, False)
    refusal = api.http.get("/v1/files")
    assert (refusal.status_code, json.loads(refusal.text)["error"]["code"]) == (503, "state_store_unavailable")
