"""Where a node finds KV blocks besides its own cache: swap space, a peer and a store."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton import LLM
from common_engine.protocol.block_keys import extend_keys, root_key
from tests.support.cluster import Cluster, wait_until
from tests.support.models import BLOCK_BYTES, edit_json, random_prompt
from tests.support.redis_server import RedisServer
from tests.support.results import undisturbed

SEEDED = {"seed": 3, "max_tokens": 20, "ignore_eos": True}
SMALL_CACHE = {"kv_cache_size": 40 * BLOCK_BYTES}
STORED_BYTES = BLOCK_BYTES + 56


def rise_for(api, llm, prompt, **body):
    """Sends a prompt and checks the output. Returns how much each counter rose, summed over the nodes."""
    with api.counting() as rise:
        assert api.generate(prompt, **SEEDED | body) == undisturbed(llm, prompt, **SEEDED)
    return {name: sum(node[name] for node in rise.values()) for name in next(iter(rise.values()))}


def computed(api, llm, prompt, **body):
    return rise_for(api, llm, prompt, **body)["prompt_tokens_computed"]


def num_stored_blocks(store):
    return len(list(store.glob("**/*.kv")))


def flush_cache(api):
    """Sends a prompt that evicts every other block from a small KV cache."""
    api.complete(random_prompt(630), max_tokens=1, placement="local")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def restart(cluster, store):
    """Starts a lone decode node on the store, in place of the last one."""
    api = cluster.router()

    def restart(env=None, **settings):
        if "decode" in cluster.processes:
            cluster.processes["decode"].close()
        node = cluster.start("decode", "decode", env, **{"store": store.as_uri()} | SMALL_CACHE | settings)
        wait_until(lambda: api.nodes().get("decode", {}).get("workers") == [node.pid])
        return api

    return restart


def test_evicted_and_preempted_blocks_come_back_from_swap(cluster, llm):
    cluster.start("decode", "decode", swap_space="1MiB", **SMALL_CACHE)
    api = cluster.router()
    prompt = random_prompt(200)
    api.wait_for_nodes("decode")
    assert computed(api, llm, prompt) == 200
    flush_cache(api)
    rise = rise_for(api, llm, prompt)
    assert rise["prompt_tokens_computed"] == 8
    assert rise["blocks_from_swap"] == 12
    assert rise["kv_bytes_received"] == 0

    prompts = [random_prompt(200) for _ in range(2)]
    long = SEEDED | {"max_tokens": 400}
    with api.counting() as rise:
        assert api.generate(prompts, **long) == [undisturbed(llm, prompt, **long)[0] for prompt in prompts]
    assert rise["decode"]["preemptions"] > 0
    assert rise["decode"]["prompt_tokens_computed"] == 400


def test_a_peers_cache_is_used_but_not_under_another_salt(cluster, llm):
    # Step times are fixed, because a node that measured itself as faster could outweigh one that has the prefix.
    for name in ("first", "second"):
        cluster.start("decode", name, {"STEP_SECONDS": "0.01", "FIXED_COSTS": "1"}, faulty=True, max_num_seqs=1)
    api = cluster.router()
    prompt = random_prompt(200)
    api.wait_for_nodes("first", "second")
    holder = api.post(prompt=prompt, cache_salt="A").headers["x-baton-decode-node"]
    api.wait_until_idle()
    # The node with the prefix is chosen if it is free, so a stream takes up its only sequence slot.
    with api.stream(prompt=prompt, cache_salt="A", max_tokens=30000, ignore_eos=True) as busy:
        assert busy.headers["x-baton-decode-node"] == holder
        next(busy.events)
        rises = [rise_for(api, llm, prompt, cache_salt=salt) for salt in "BA"]
    assert [(rise["prompt_tokens_computed"], rise["blocks_from_peer"]) for rise in rises] == [(200, 0), (8, 12)]
    api.wait_until_idle()


def test_the_store_outlives_a_cluster_and_keeps_models_and_salts_apart(cluster, restart, llm, tiny_model, tmp_path):
    prompt = random_prompt(200)
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert computed(restart({"PYTHONHASHSEED": "1"}), llm, prompt, cache_salt="A") == 200
    api = restart({"PYTHONHASHSEED": "2"}, model=copy)
    assert [computed(api, llm, prompt, cache_salt=salt) for salt in "BA"] == [200, 8]
    edit_json(copy / "config.json", rope_parameters={"rope_theta": 5e4})
    restart(model=copy)
    # The first router excludes a node with another config.
    api = cluster.router("edited", model=copy)
    api.wait_for_nodes("decode")
    assert computed(api, LLM(copy, kv_cache_size="1MiB"), prompt, cache_salt="A") == 200


def test_bad_and_missing_blocks_are_recomputed_and_replaced(restart, llm, store):
    api = restart()
    prompt = random_prompt(200)
    api.complete(prompt, max_tokens=1)
    wait_until(lambda: num_stored_blocks(store) == 12)
    keys = []
    extend_keys(keys, root_key(llm._engine.config.fingerprint, ""), prompt, 16)
    files = [store / f"baton/kv/{key.hex()[:2]}/{key.hex()}.kv" for key in keys]
    good = [path.read_bytes() for path in files]

    def truncate():
        files[2].write_bytes(good[2][:-5])

    def flip():
        files[5].write_bytes(good[5][:999] + bytes([good[5][999] ^ 1]) + good[5][1000:])

    def swap():
        files[8].write_bytes(good[9])
        files[9].write_bytes(good[8])

    cases = [
        ([truncate], 2, 1),
        ([flip], 5, 1),
        ([swap], 8, 1),
        ([truncate, flip, swap], 2, 1),
        ([files[4].unlink], 4, 0),
    ]
    for damages, usable, failures in cases:
        flush_cache(api)
        api.complete(random_prompt(40), max_tokens=1)
        # The node's writes have ended once the number of files stops changing.
        wait_until(lambda: len({num_stored_blocks(store) for _ in range(20)}) == 1)
        for damage in damages:
            damage()
        rise = rise_for(api, llm, prompt)
        assert rise["blocks_from_store"] == usable
        assert rise["kv_fetch_failures"] == failures
        wait_until(lambda: [path.exists() and path.read_bytes() for path in files] == good)


def test_a_full_store_stays_within_its_limit_across_a_restart(restart, llm, store):
    for _ in range(2):
        api = restart(store_size=30 * STORED_BYTES)
        for _ in range(4):
            api.complete(random_prompt(200), max_tokens=1)
        wait_until(lambda: num_stored_blocks(store) == 30)
    api = restart(store_size=13 * STORED_BYTES)
    assert num_stored_blocks(store) == 13

    # A prompt is evicted from its end, so what is left of it can still be used.
    oldest = random_prompt(200)
    for prompt in (oldest, random_prompt(50)):
        api.complete(prompt, max_tokens=1)
    assert rise_for(restart(store_size=13 * STORED_BYTES), llm, oldest)["blocks_from_store"] == 10


def test_a_small_kv_cache_serves_many_prompts_through_the_store(cluster, llm, store):
    cluster.node_settings = {"connector": "store", "store": store.as_uri(), **SMALL_CACHE}
    cluster.start("decode", "decode")
    cluster.start("prefill", "prefill")
    api = cluster.router(placement="remote")
    prompts = [random_prompt(200) for _ in range(8)]
    api.wait_for_nodes("decode", "prefill")
    for _ in range(2):
        with ThreadPoolExecutor(8) as pool:
            outputs = list(pool.map(lambda prompt: api.generate(prompt, **SEEDED), prompts))
        assert outputs == [undisturbed(llm, prompt, **SEEDED) for prompt in prompts]
    assert api.nodes()["prefill"]["prompt_tokens_computed"] == 8 * 192
    assert api.nodes()["decode"]["kv_fetch_failures"] == 0

    # These two prompts are partly in the store and cannot both fit in the KV cache, so the older must end first.
    long = [random_prompt(500) for _ in range(2)]
    api.complete([prompt[:305] for prompt in long], max_tokens=1)
    flush_cache(api)
    choices = [event["choices"][0] for event in api.events(prompt=long, **SEEDED)[:-1]]
    assert [choice["index"] for choice in choices] == [0] * 20 + [1] * 20


@pytest.mark.parametrize("kind", ["redis", "folder"])
def test_serving_goes_on_while_the_store_and_the_directory_are_down(tiny_model, tmp_path, store, llm, kind):
    with RedisServer() as redis, Cluster(tmp_path, tiny_model, directory=redis.url) as cluster:
        cluster.node_settings = {"connector": "store", "store": redis.url if kind == "redis" else store.as_uri()}
        cluster.start("decode", "decode")
        cluster.start("prefill", "prefill")
        api = cluster.router(placement="remote")
        api.wait_for_nodes("decode", "prefill")
        assert rise_for(api, llm, random_prompt(200))["blocks_from_prefill"] == 12
        redis.kill()
        if kind == "folder":
            (store / "baton/kv/draft").symlink_to("/dev/full")  # The next write finds no space.
        rise = rise_for(api, llm, random_prompt(200))
        assert rise["blocks_from_prefill"] == 0
        assert rise["kv_fetch_failures"] > 0
        redis.start()
        wait_until(lambda: rise_for(api, llm, random_prompt(200))["blocks_from_prefill"] == 12, 15)
        second = cluster.router("second")
        second.wait_for_nodes("decode", "prefill")
        assert computed(second, llm, random_prompt(200)) == 200
