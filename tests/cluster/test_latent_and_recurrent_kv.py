"""Latent vectors and recurrent states cross every connector, pass through the store, and survive a failover."""

import pytest

from baton import LLM
from tests.support.cluster import Cluster, wait_until
from tests.support.models import FAMILIES, random_prompt, save_tiny_model
from tests.support.results import undisturbed
from tests.support.workload import join_stream

SEEDED = {"seed": 3, "max_tokens": 30, "ignore_eos": True}
# The small heads make a recurrent state as large as the keys and values of 48 tokens, which is then the block size.
HYBRID = FAMILIES["Qwen3Next"] | {"head_dim": 16}
PROMPT_TOKENS = 5 * 48 + 7
# The hybrid has one attention group and two recurrent ones, of which only the last checkpoint moves.
HYBRID_BLOCKS = 5 + 2


def start_cluster(cluster, settings, *decode_names):
    cluster.node_settings = settings
    env = {"UCX_NET_DEVICES": "lo"}
    cluster.start("prefill", "prefill", env)
    nodes = {name: cluster.start("decode", name, env, faulty=True) for name in decode_names}
    api = cluster.router()
    api.wait_for_nodes("prefill", *nodes)
    return api, nodes


# Each case has the number of blocks that a hand-off moves: all of full attention's, but only the end of a window.
HAND_OFFS = {
    "hybrid-tcp": (HYBRID, "tcp", HYBRID_BLOCKS),
    "hybrid-nixl": (HYBRID, "nixl", HYBRID_BLOCKS),
    "hybrid-store": (HYBRID, "store", HYBRID_BLOCKS),
    "DeepseekV3-nixl": (FAMILIES["DeepseekV3"], "nixl", 15),
    "DeepseekV32-tcp": (FAMILIES["DeepseekV32"], "tcp", 15),
    "GlmMoeDsa-store": (FAMILIES["GlmMoeDsa"], "store", 15),
    "DeepseekV4-tcp": (FAMILIES["DeepseekV4"], "tcp", 15 + 3 * 2 + 2),
    "DeepseekV4-nixl": (FAMILIES["DeepseekV4"], "nixl", 15 + 3 * 2 + 2),
    "DeepseekV4-store": (FAMILIES["DeepseekV4"], "store", 15 + 3 * 2 + 2),
    "GptOss-tcp": (FAMILIES["GptOss"], "tcp", 15 + 2),
    "MiniMaxM2-tcp": (FAMILIES["MiniMaxM2"], "tcp", 15),
    "Llama4Text-nixl": (FAMILIES["Llama4Text"], "nixl", 15),
    "Gemma4Text-store": (FAMILIES["Gemma4Text"], "store", 15 + 2),
    "Qwen3_5MoeText-tcp": (FAMILIES["Qwen3_5MoeText"], "tcp", 15 + 2),
    "NemotronH-nixl": (FAMILIES["NemotronH"], "nixl", 15 + 2),
    "Jamba-store": (FAMILIES["Jamba"], "store", 5 + 2),
    "Mamba2-tcp": (FAMILIES["Mamba2"], "tcp", 15),
}


@pytest.mark.parametrize(("config", "connector", "num_blocks"), HAND_OFFS.values(), ids=list(HAND_OFFS))
def test_a_hand_off_and_a_failover_change_no_bit(tmp_path, config, connector, num_blocks):
    model = save_tiny_model(tmp_path / "model", **config)
    prompt = random_prompt(PROMPT_TOKENS)
    settings = {"connector": connector} | ({"store": (tmp_path / "store").as_uri()} if connector == "store" else {})
    hold = f"hold_at_{PROMPT_TOKENS + 10}"
    with Cluster(tmp_path, model) as cluster:
        api, nodes = start_cluster(cluster, settings, "one", "two")
        for name in nodes:
            cluster.switch(name, hold).touch()
        with api.stream(prompt=prompt, placement="remote", return_token_ids=True, logprobs=0, **SEEDED) as response:
            events = [next(response.events)]
            doomed = api.nodes()[response.headers["x-baton-decode-node"]]
            nodes.pop(doomed["id"]).kill()
            cluster.switch(*nodes, hold).unlink()
            events += response.events
    assert (doomed["blocks_from_prefill"], doomed["prompt_tokens_computed"]) == (num_blocks, 7)
    assert join_stream(events) == undisturbed(LLM(model, kv_cache_size="4MiB"), prompt, **SEEDED)


def test_entries_a_window_and_a_state_come_back_from_swap(tmp_path):
    model = save_tiny_model(tmp_path / "model", **FAMILIES["DeepseekV4"])
    llm = LLM(model, kv_cache_size="512KiB")
    prompt = random_prompt(PROMPT_TOKENS)
    with Cluster(tmp_path, model) as cluster:
        cluster.start("decode", "decode", kv_cache_size="512KiB", swap_space="4MiB")
        api = cluster.router()
        api.wait_for_nodes("decode")
        api.generate(prompt, **SEEDED)
        # These evict every other block. One is too few, as a sequence's own state takes some of the pool.
        for _ in range(2):
            api.complete(random_prompt(llm._engine.limits.context - 1), max_tokens=1)
        with api.counting() as rise:
            output = api.generate(prompt, **SEEDED)
        # The router is told that the window and the indexer's choice stop growing, and the two kinds of entry do not.
        assert 0.8 < api.nodes()["decode"]["step_time"]["window_share"] < 1
    assert rise["decode"]["blocks_from_swap"] == 15 + 3 * 2 + 2
    assert rise["decode"]["prompt_tokens_computed"] == 7
    assert output == undisturbed(llm, prompt, **SEEDED)


def test_a_state_from_parallel_workers_serves_a_single_process(tmp_path):
    model = save_tiny_model(tmp_path / "model", dtype="float32", **HYBRID)
    prompt = random_prompt(PROMPT_TOKENS)
    with Cluster(tmp_path, model) as cluster:
        cluster.start("prefill", "prefill", tensor_parallel_size=2)
        cluster.start("decode", "decode")
        api = cluster.router()
        api.wait_for_nodes("prefill", "decode")
        with api.counting() as rise:
            [(tokens, logprobs)] = api.generate(prompt, placement="remote", **SEEDED)
    # In float32 a block has 32 tokens.
    assert rise["decode"]["prompt_tokens_computed"] == PROMPT_TOKENS % 32
    [(expected_tokens, expected_logprobs)] = undisturbed(LLM(model, kv_cache_size="4MiB"), prompt, **SEEDED)
    assert (tokens, logprobs) == (expected_tokens, pytest.approx(expected_logprobs, abs=1e-4))


def test_the_store_gives_another_node_the_state_for_the_next_turn(tmp_path):
    model = save_tiny_model(tmp_path / "model", **HYBRID)
    store = tmp_path / "store"
    prompt = random_prompt(PROMPT_TOKENS)
    with Cluster(tmp_path, model) as cluster:
        api = cluster.router()
        first = cluster.start("decode", "first", store=store.as_uri())
        api.wait_for_nodes("first")
        api.generate(prompt, **SEEDED)
        wait_until(lambda: len(list(store.rglob("*.kv"))) >= HYBRID_BLOCKS + 2)
        first.close()
        cluster.start("decode", "second", store=store.as_uri())
        wait_until(lambda: api.ready_nodes() == {"second"})
        prompt += random_prompt(100)
        with api.counting() as rise:
            output = api.generate(prompt, **SEEDED)
    assert (rise["second"]["blocks_from_store"], rise["second"]["prompt_tokens_computed"]) == (HYBRID_BLOCKS, 107)
    assert output == undisturbed(LLM(model, kv_cache_size="4MiB"), prompt, **SEEDED)
