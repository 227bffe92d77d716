"""How a cluster lists, places and loads LoRA adapters."""

import shutil

from baton import LLM, SamplingParams
from tests.support.cluster import run_baton, wait_until
from tests.support.models import lora_modules, random_prompt
from tests.support.results import chosen
from tests.support.workload import join_stream

PARAMS = {"seed": 1, "max_tokens": 40, "ignore_eos": True, "logprobs": 0}
STREAM = PARAMS | {"return_token_ids": True}
SEEDED = {name: value for name, value in PARAMS.items() if name != "logprobs"}


def expected(llm, prompt, adapter=None):
    return chosen(llm.generate([prompt], SamplingParams(**PARAMS), use_tqdm=False, lora_request=adapter)[0])


def start_slow(cluster, name, **settings):
    return cluster.start("decode", name, {"STEP_SECONDS": "0.03"}, faulty=True, **settings)


def test_adapters_are_listed_preferred_and_loaded_beside_running_streams(cluster, tiny_model, adapters):
    modules = lora_modules(adapters)
    start_slow(cluster, "first", lora_modules=modules, max_loras=1)
    start_slow(cluster, "second", lora_modules=modules[::-1], max_loras=1)
    api = cluster.router(served_model_name="base")
    llm = LLM(tiny_model, kv_cache_size="1MiB", lora_modules=modules)
    api.wait_for_nodes("first", "second")
    cards = [(card["id"], card["parent"]) for card in api.http.get("/v1/models").json()["data"]]
    assert cards == [("base", None), ("blue", "base"), ("green", "base"), ("red", "base")]
    assert api.post(model="pink", prompt="a").json()["error"]["code"] == "model_not_found"
    for name, holder in [("red", "first"), ("blue", "second")] * 3:
        response = api.post("/v1/responses", model=name, input=str(random_prompt(5)), max_output_tokens=1)
        assert response.json()["model"] == name
        assert response.headers["x-baton-decode-node"] == holder
    assert "first holds red." in run_baton("status", "--url", api.url).stdout
    cluster.processes["router"].wait_for_log("model=blue")

    cluster.processes["second"].kill()
    wait_until(lambda: api.ready_nodes() == {"first"})
    cluster.switch("first", "slow_disk").touch()
    prompt = random_prompt(20)
    with api.stream(prompt=prompt, model="green", **STREAM) as waiting:
        assert api.generate(prompt, **SEEDED) == expected(llm, prompt)
        assert [api.nodes()["first"][key] for key in ("waiting", "adapters", "adapter_loads")] == [1, ["green"], 1]
        cluster.switch("first", "slow_disk").unlink()
        assert join_stream(list(waiting.events)) == expected(llm, prompt, "green")


def test_a_stream_leaves_a_node_that_cannot_load_its_adapter_and_none_waits_forever(cluster, tiny_model, adapters):
    modules = lora_modules(adapters)
    cluster.node_settings = {"lora_modules": modules, "max_loras": 1}
    for name in ("one", "two"):
        cluster.start("decode", name, {"LOAD_SECONDS": "1"}, faulty=True)
    api = cluster.router(served_model_name="red")
    llm = LLM(tiny_model, kv_cache_size="1MiB", lora_modules=modules)
    api.wait_for_nodes("one", "two")
    assert "The adapter red gets no requests" in cluster.processes["router"].log
    disks = {name: cluster.switch(name, "slow_disk") for name in ("one", "two")}
    for disk in disks.values():
        disk.touch()
    prompt = random_prompt(20)
    with api.stream(prompt=prompt, model="green", **STREAM) as response:
        disks.pop(response.headers["x-baton-decode-node"])
        disks.popitem()[1].unlink()
        assert join_stream(list(response.events)) == expected(llm, prompt, "green")
    for name in ("one", "two"):
        cluster.switch(name, "slow_disk").touch()
    refusal = api.post(model="blue", prompt="a")
    assert refusal.status_code == 503
    assert "has not ended in 1 s" in refusal.text
    assert api.generate(prompt, **SEEDED) == expected(llm, prompt)


def test_new_weights_under_an_old_name_need_a_new_router_and_share_no_kv(cluster, tiny_model, adapters, tmp_path):
    folder = shutil.copytree(adapters["red"], tmp_path / "adapter")
    cluster.node_settings = {"lora_modules": [f"mine={folder}"], "store": (tmp_path / "store").as_uri()}
    old = start_slow(cluster, "old")
    llm = LLM(tiny_model, kv_cache_size="1MiB", lora_modules=lora_modules(adapters))
    api = cluster.router(failover_timeout=1)
    api.wait_for_nodes("old")
    prompt = random_prompt(100)
    assert api.generate(prompt, model="mine", **SEEDED) == expected(llm, prompt, "red")
    with api.stream(prompt=prompt, model="mine", **STREAM | {"max_tokens": 5000}) as response:
        next(response.events)
        shutil.copytree(adapters["green"], folder, dirs_exist_ok=True)
        cluster.start("decode", "new")
        api.wait_for_nodes("new")
        old.kill()
        assert [event["error"]["code"] for event in response.events if "error" in event] == ["failover_timeout"]
    assert api.post(model="mine", prompt=prompt).status_code == 503
    assert api.generate([1, 2], **SEEDED) == expected(llm, [1, 2])
    assert "If the change is meant, restart the router." in cluster.processes["router"].log
    api = cluster.router("restarted")
    api.wait_for_nodes("new")
    with api.counting() as rise:
        assert api.generate(prompt, model="mine", **SEEDED) == expected(llm, prompt, "green")
    assert rise["new"]["prompt_tokens_computed"] == 100
