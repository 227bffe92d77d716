"""Adapters that an operator loads while the cluster runs."""

import shutil

import pytest

from baton import LLM, SamplingParams
from tests.support.cluster import wait_until
from tests.support.models import lora_modules, random_prompt, save_adapter, save_tiny_model
from tests.support.results import chosen
from tests.support.workload import join_stream

SEEDED = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
PROMPT = random_prompt(70, seed=0)


@pytest.fixture
def allowed(adapters, tmp_path):
    for name, folder in adapters.items():
        shutil.copytree(folder, tmp_path / "allowed" / name)
    return tmp_path / "allowed"


@pytest.fixture(scope="module")
def expected(tiny_model, adapters):
    """The outputs of an engine that had the adapters from its start."""
    llm = LLM(tiny_model, kv_cache_size="1MiB", lora_modules=lora_modules(adapters))
    params = SamplingParams(logprobs=0, **SEEDED)
    return {
        name: chosen(llm.generate([PROMPT], params, use_tqdm=False, lora_request=name)[0]) for name in [None, *adapters]
    }


def load(api, name, path, **body):
    return api.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **body)


def test_an_adapter_reaches_every_node_and_router_and_outlives_each(cluster, allowed, expected):
    cluster.node_settings = {"allowed_lora_sources": allowed, "max_loras": 1}
    cluster.start("prefill", "prefill")
    cluster.start("decode", "first", {"STEP_SECONDS": "0.03"}, faulty=True)
    one, two = cluster.router("one"), cluster.router("two")
    for api in (one, two):
        api.wait_for_nodes("prefill", "first")
    assert load(one, "tuned", allowed / "red").text == "Success: LoRA adapter 'tuned' added successfully."
    with two.counting() as rise:
        assert two.generate(PROMPT, model="tuned", placement="remote", **SEEDED) == expected["red"]
    assert rise["first"]["kv_bytes_received"] > 0
    assert two.generate(PROMPT, **SEEDED) == expected[None]

    assert "already loaded" in load(two, "tuned", allowed / "green").json()["error"]["message"]
    with one.stream(prompt=PROMPT, model="tuned", logprobs=0, return_token_ids=True, **SEEDED) as running:
        assert load(two, "tuned", allowed / "green", load_inplace=True).status_code == 200
        assert one.generate(PROMPT, model="tuned", **SEEDED) == expected["green"]
        assert join_stream(list(running.events)) == expected["red"]

    for name in ("first", "prefill", "one"):
        cluster.processes[name].kill()
    cluster.start("decode", "later", tensor_parallel_size=2)
    two.wait_for_nodes("later")
    assert two.generate(PROMPT, model="tuned", **SEEDED) == expected["green"]
    cluster.processes["two"].kill()
    three = cluster.router("three")
    wait_until(three.healthy)
    assert three.generate(PROMPT, model="tuned", **SEEDED) == expected["green"]
    assert three.post("/v1/unload_lora_adapter", lora_name="tuned").status_code == 200
    assert three.post(model="tuned", prompt="Hi").status_code == 404
    assert three.post("/v1/unload_lora_adapter", lora_name="tuned").status_code == 404


def test_an_adapter_is_refused_unless_an_operator_names_one_that_is_allowed_and_fits(
    cluster, allowed, adapters, tmp_path
):
    (tmp_path / "keys.yaml").write_text("team: {key: team}")
    api = cluster.router(api_key="operator", api_keys_file=tmp_path / "keys.yaml", served_model_name="base")
    api.http.headers["authorization"] = "Bearer operator"
    cluster.start("decode", "plain")
    api.wait_for_nodes("plain")
    assert "--allowed-lora-sources" in load(api, "red", allowed / "red").json()["error"]["message"]
    cluster.start("decode", "open", allowed_lora_sources=[allowed, "acme/*"], lora_modules=f"fixed={adapters['green']}")
    api.wait_for_nodes("open")
    assert load(api, "red", allowed / "red", headers={"authorization": "Bearer team"}).status_code == 403
    (allowed / "link").symlink_to(adapters["red"])
    save_adapter(save_tiny_model(tmp_path / "wider", hidden_size=96), allowed / "wider")
    outside = "within --allowed-lora-sources"
    for name, path, message in [
        ("a", adapters["red"], outside),
        ("a", allowed / "link", outside),
        ("a", allowed / "red/../..", outside),
        ("a", "other/adapter", outside),
        ("a", "acme/../other", outside),
        ("a", allowed / "missing", "is not a folder"),
        ("a", allowed / "blue", "its rank is 20, and --max-lora-rank is 16"),
        ("a", allowed / "wider", "has the shape"),
        ("base", allowed / "red", "is taken"),
        ("fixed", allowed / "red", "is taken"),
    ]:
        refusal = load(api, name, path)
        assert (refusal.status_code, message in refusal.text) == (400, True), (path, refusal.text)
    assert "comes from --lora-modules" in api.post("/v1/unload_lora_adapter", lora_name="fixed").text
    assert [card["id"] for card in api.http.get("/v1/models").json()["data"]] == ["base", "fixed"]
