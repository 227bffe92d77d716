"""Routers that learn their models from the nodes."""

import json
import re
import shlex
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from prometheus_client.parser import text_string_to_metric_families

from baton import LLM, SamplingParams
from router.autoscaler.config import PlannerSettings
from router.autoscaler.routers import Routers
from tests.support.cluster import baton_up, run_baton, wait_until
from tests.support.encoders import add_pooling, save_encoder
from tests.support.models import random_prompt, save_tiny_model
from tests.support.results import chosen
from tests.support.workload import join_stream

SEEDED = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
STREAM = SEEDED | {"logprobs": 0, "return_token_ids": True}
SLOW = {"env": {"STEP_SECONDS": "0.03"}, "faulty": True}


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    """The tiny model with other weights."""
    return save_tiny_model(tmp_path_factory.mktemp("retrained"), seed=1)


def expected(model, prompt):
    params = SamplingParams(logprobs=0, **SEEDED)
    return chosen(LLM(model, kv_cache_size="1MiB").generate([prompt], params, use_tqdm=False)[0])


def discovering_router(cluster, name="router", **settings):
    return cluster.router(name, model=[], discover_models=True, **settings)


def model_names(api):
    return [card["id"] for card in api.http.get("/v1/models").json()["data"]]


def by_model(api, metric, **labels):
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == metric]
    return {each.labels["model_name"]: each.value for each in samples if labels.items() <= each.labels.items()}


def test_baton_up_serves_two_chat_models_and_an_embedding_model(tiny_model, tiny_sentencepiece_model, tmp_path):
    embedder = add_pooling(save_encoder(tmp_path / "embedder"), "mean")
    (tmp_path / "other.yaml").write_text(f"model: {tiny_sentencepiece_model}\nserved-model-name: other\nprefill: 0")
    (tmp_path / "models.yaml").write_text("chat: {slo-tpot-ms: 9000}")
    models = [f"chat={tiny_model}", tmp_path / "other.yaml", f"embed={embedder}"]
    with baton_up(tmp_path, models, models_file=tmp_path / "models.yaml") as (launcher, api):
        assert api.ready_nodes() == {"chat-prefill-0", "chat-decode-0", "other-decode-0", "embed-decode-0"}
        assert model_names(api) == ["chat", "embed", "other"]
        example = json.loads(shlex.split(re.search(r"^curl .*", launcher.log, re.MULTILINE)[0])[-1])
        assert api.events("/v1/chat/completions", **example)[0]["model"] == "chat"
        messages = [{"role": "user", "content": "Hello"}]
        for name, folder in (("chat", tiny_model), ("other", tiny_sentencepiece_model)):
            prompt = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False
            )
            # The padding makes the body so large that a child process prepares it.
            reply = api.chat(messages, model=name, return_token_ids=True, padding=" " * (1 << 20), **SEEDED)
            assert reply["prompt_token_ids"] == prompt
            assert reply["choices"][0]["token_ids"] == expected(folder, prompt)[0][0]
        vector = api.post("/v1/embeddings", model="embed", input="Hello").json()["data"][0]["embedding"]
        assert vector == pytest.approx(LLM(embedder).embed("Hello", use_tqdm=False)[0].outputs.embedding)
        assert api.post(model="embed", prompt="Hello").json()["error"]["code"] == "unsupported_task"
        assert by_model(api, "baton_requests_total", status="400") == {"embed": 1}
        assert by_model(api, "baton_slo_requests_total", outcome="met") == {"chat": 2, "other": 1, "embed": 1, "": 0}
        assert by_model(api, "baton_slo_seconds") == {"chat": 9}
        assert by_model(api, "baton_node_blocks_total").keys() == {"chat", "other", "embed"}
        assert "other-decode-0" in run_baton("status", "--url", api.url).stdout
        assert (
            run_baton("chat", "--url", api.url, "--model-name", "other", "--quick", "Hi", "--max-tokens", 2).returncode
            == 0
        )
        reading = Routers(PlannerSettings(url=api.url, model_name="other")).read()
        assert ([load.prompts for load in reading.counters.values()], reading.ready["prefill"]) == ([2], [])
        with pytest.raises(OSError, match="set --model-name"):
            Routers(PlannerSettings(url=api.url)).read()


def test_a_model_comes_and_goes_beside_a_stream_and_the_router_needs_none_of_its_files(
    cluster, tiny_model, tiny_sentencepiece_model, tmp_path
):
    api = discovering_router(cluster, failover_timeout=1)
    assert api.post(model="chat", prompt="Hi").status_code == 503
    cluster.start("decode", "first", served_model_name="chat", **SLOW)
    cluster.start("decode", "broken", served_model_name="broken", chat_template="{% if %}")
    api.wait_for_nodes("first")
    prompt = random_prompt(20)
    reference = expected(tiny_model, prompt)
    (tmp_path / "template.jinja").write_text("{% for message in messages %}<{{ message.content }}>{% endfor %}")
    with ThreadPoolExecutor(1) as pool:
        folder = shutil.copytree(tiny_sentencepiece_model, tmp_path / "copy")
        node = cluster.start(
            "decode", "second", model=folder, served_model_name="new", chat_template=tmp_path / "template.jinja"
        )
        found = pool.submit(api.wait_for_nodes, "second")
        while not found.done():
            assert join_stream(api.events(model="chat", prompt=prompt, **STREAM)) == reference
    shutil.rmtree(folder)
    (tmp_path / "template.jinja").unlink()
    rendered = api.post("/tokenize", model="new", messages=[{"role": "user", "content": "Hi"}]).json()["tokens"]
    assert rendered == api.post("/tokenize", model="new", prompt="<Hi>", add_special_tokens=False).json()["tokens"]
    cluster.processes["router"].wait_for_log("Cannot learn the model of broken: The chat template has an error")
    node.signal(signal.SIGTERM)
    wait_until(lambda: model_names(api) == ["chat"])
    assert api.post(model="new", prompt="Hi").status_code == 404
    assert api.http.get("/readyz").status_code == 200


def test_a_name_moves_to_other_weights_only_when_its_nodes_are_replaced(cluster, tiny_model, retrained):
    old = cluster.start("decode", "old", served_model_name="chat", **SLOW)
    api = discovering_router(cluster)
    api.wait_for_nodes("old")
    cluster.start("decode", "new", model=retrained, served_model_name="chat").wait_for_log("is ready")
    cluster.processes["router"].wait_for_log("new is ready")
    assert "give it a --model-version" in api.nodes()["new"]["reason"]
    prompt = random_prompt(20)
    before, after = expected(tiny_model, prompt), expected(retrained, prompt)
    late = discovering_router(cluster, "late")
    wait_until(late.healthy)
    for each in (api, late):
        assert each.generate(prompt, **SEEDED) == before
    outputs = []
    with api.stream(prompt=prompt, **STREAM) as running:
        old.signal(signal.SIGTERM)
        while old.popen.poll() is None:
            outputs.append(api.generate(prompt, **SEEDED))
        assert join_stream(list(running.events)) == before
    outputs.append(api.generate(prompt, **SEEDED))
    assert outputs == [before] * outputs.count(before) + [after] * outputs.count(after)
    assert outputs[-1] == late.generate(prompt, **SEEDED) == after


@pytest.fixture
def shares(tmp_path):
    path = tmp_path / "models.yaml"

    def set_shares(routers, **traffic):
        path.write_text(json.dumps({"chat": {"traffic": traffic}}))
        total = sum(traffic.values())
        for api in routers:
            wait_until(
                lambda api=api: all(
                    model["share"] == traffic.get(model["version"], 0) / total
                    for model in api.http.get("/cluster").json()["models"]
                )
            )

    set_shares([], stable=90, canary=10)
    return set_shares


def version_of(api, number, num_turns=1, **body):
    messages = [{"role": "user", "content": f"Question {number}"}]
    messages += [{"role": "assistant", "content": "Well"}, {"role": "user", "content": "More"}] * (num_turns - 1)
    response = api.post("/v1/chat/completions", messages=messages, max_tokens=1, **{"model": "chat"} | body)
    assert response.status_code == 200, response.text
    return response.headers["x-baton-model-version"]


def test_a_canary_gets_its_share_and_conversations_stay_when_the_shares_change(cluster, retrained, shares, tmp_path):
    cluster.start("decode", "stable", served_model_name="chat", model_version="stable")
    cluster.start("decode", "canary", model=retrained, served_model_name="chat", model_version="canary")
    settings = {"models_file": tmp_path / "models.yaml", "state_store": (tmp_path / "state").as_uri()}
    routers = [discovering_router(cluster, name, **settings) for name in ("one", "two")]
    for api in routers:
        api.wait_for_nodes("stable", "canary")
    with ThreadPoolExecutor(16) as pool:
        first_turns = list(pool.map(lambda number: version_of(routers[0], number), range(2000)))
        assert 160 <= first_turns.count("canary") <= 240
        stored = routers[0].post("/v1/responses", model="chat@stable", input="Hi", max_output_tokens=1).json()
        shares(routers, stable=0, canary=100)
        assert (
            list(pool.map(lambda number: version_of(routers[1], number, num_turns=2), range(300))) == first_turns[:300]
        )
    api = routers[1]
    assert {version_of(api, number) for number in range(3000, 3020)} == {"canary"}
    continued = api.post("/v1/responses", previous_response_id=stored["id"], input="More", max_output_tokens=1)
    assert (continued.json()["model"], continued.headers["x-baton-model-version"]) == ("chat", "stable")
    for version in ("stable", "canary"):
        fingerprint = api.chat("Hi", model=f"chat@{version}", max_tokens=1)["system_fingerprint"]
        assert fingerprint == f"fp_{api.nodes()[version]['weights_digest'][:12]}"
        assert by_model(api, "baton_model_info", model_version=version, system_fingerprint=fingerprint) == {"chat": 1}
        cluster.processes["two"].wait_for_log(f"model=chat version={version} fingerprint={fingerprint}")
    # A version that is no longer listed loses its conversations too.
    shares(routers, stable=1)
    assert version_of(api, first_turns.index("canary"), num_turns=2) == "stable"


def test_a_stream_waits_for_its_own_version_while_new_conversations_go_to_the_other(
    cluster, retrained, shares, tmp_path
):
    canary = {"model": retrained, "served_model_name": "chat", "model_version": "canary"}
    cluster.start("decode", "stable", served_model_name="chat", model_version="stable")
    cluster.start("decode", "canary", **canary, **SLOW)
    shares([], stable=1, canary=10**6)
    api = discovering_router(cluster, models_file=tmp_path / "models.yaml")
    api.wait_for_nodes("stable", "canary")
    prompt = random_prompt(20)
    with api.stream(prompt=prompt, **STREAM) as response:
        first = next(response.events)
        cluster.processes["canary"].kill()
        wait_until(lambda: api.ready_nodes() == {"stable"})
        assert version_of(api, 1) == "stable"
        cluster.start("decode", "canary-again", **canary)
        assert join_stream([first, *response.events]) == expected(retrained, prompt)
    cluster.processes["router"].wait_for_log("version=canary .*failovers=1")


def test_conversations_that_began_before_a_second_version_stay_on_the_first(cluster, retrained, tmp_path, shares):
    (tmp_path / "models.yaml").write_text("{}")
    cluster.start("decode", "stable", served_model_name="chat", model_version="stable")
    api = discovering_router(cluster, models_file=tmp_path / "models.yaml")
    api.wait_for_nodes("stable")
    assert version_of(api, 1) == "stable"
    cluster.start("decode", "canary", model=retrained, served_model_name="chat", model_version="canary")
    api.wait_for_nodes("canary")
    assert {version_of(api, number) for number in range(10, 30)} == {"stable"}
    shares([api], stable=0, canary=1)
    assert (version_of(api, 1, num_turns=2), version_of(api, 2)) == ("stable", "canary")
    for mistake in ("chat: {traffic: {stable: 9, canery: 1}}", "caht: {traffic: {stable: 1}}"):
        (tmp_path / "models.yaml").write_text(mistake)
        cluster.processes["router"].wait_for_log(
            "canery, which no node runs" if "canery" in mistake else "no traffic, a"
        )
        assert version_of(api, 3 + len(mistake)) == "canary"
