"""In a model that mixes window and full layers, the window layers keep, move and store only their window."""

import pytest

from baton import LLM, SamplingParams
from common_engine.protocol.request import Request
from tests.support.cluster import Cluster, wait_until
from tests.support.models import random_prompt, save_tiny_model
from tests.support.results import undisturbed

SEEDED = {"seed": 3, "max_tokens": 6, "ignore_eos": True}
# The two full layers form one group, and the three window layers form two, of which one is padded.
LAYER_TYPES = ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]
PROMPT_BLOCKS = 20
PROMPT_TOKENS = 16 * PROMPT_BLOCKS + 5
WINDOW_BLOCKS = 2
TRANSFERRED_BLOCKS = PROMPT_BLOCKS + 2 * WINDOW_BLOCKS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    windows = {"use_sliding_window": True, "sliding_window": 16 * WINDOW_BLOCKS, "layer_types": LAYER_TYPES}
    return save_tiny_model(tmp_path_factory.mktemp("mixed"), family="Qwen2", num_hidden_layers=5, **windows)


@pytest.fixture(scope="module")
def mixed_llm(model):
    return LLM(model, kv_cache_size="4MiB")


def counters_for(api, llm, prompt, **body):
    """Checks the tokens and logprobs, and returns how much each node's counters rose."""
    with api.counting() as rise:
        assert api.generate(prompt, **SEEDED | body) == undisturbed(llm, prompt, **SEEDED)
    return rise


@pytest.mark.parametrize("node_settings", [{}, {"connector": "nixl"}, {"tensor_parallel_size": 2}], ids=str)
def test_a_transfer_carries_only_the_window(model, tmp_path, node_settings):
    with Cluster(tmp_path, model) as cluster:
        cluster.node_settings = node_settings
        cluster.start("prefill", "prefill", env={"UCX_NET_DEVICES": "lo"})
        cluster.start("decode", "decode", env={"UCX_NET_DEVICES": "lo"})
        api = cluster.router()
        api.wait_for_nodes("prefill", "decode")
        prompt = random_prompt(PROMPT_TOKENS)
        with api.counting() as rise:
            transferred = api.generate(prompt, placement="remote", **SEEDED)
        assert (rise["decode"]["blocks_from_prefill"], rise["decode"]["prompt_tokens_computed"]) == (
            TRANSFERRED_BLOCKS,
            5,
        )
        assert transferred == api.generate(prompt, placement="local", cache_salt="anew", **SEEDED)

        # The decode node has the start of the next prompt's window already, so it reads only the new block.
        prompt += random_prompt(16)
        with api.counting() as rise:
            transferred = api.generate(prompt, placement="remote", **SEEDED)
        assert (rise["decode"]["blocks_from_prefill"], rise["decode"]["kv_fetch_failures"]) == (3, 0)
        assert transferred == api.generate(prompt, placement="local", cache_salt="again", **SEEDED)

        # Half of this prompt is cached in the full-attention group, so only the other half and the window are read.
        prompt = prompt[: 16 * PROMPT_BLOCKS // 2] + random_prompt(16 * PROMPT_BLOCKS // 2 + 5)
        with api.counting() as rise:
            transferred = api.generate(prompt, placement="remote", **SEEDED)
        assert rise["decode"]["blocks_from_prefill"] == PROMPT_BLOCKS // 2 + 2 * WINDOW_BLOCKS
        assert transferred == api.generate(prompt, placement="local", cache_salt="once more", **SEEDED)


def test_a_running_sequence_keeps_only_the_window(model):
    llm = LLM(model, kv_cache_size="4MiB")
    engine = llm._engine
    engine.add_request(0, Request(random_prompt(PROMPT_TOKENS), SamplingParams(**SEEDED)))
    engine.step(lambda events: None)
    assert engine.stats().num_held_blocks == (PROMPT_BLOCKS + 1) + 2 * (WINDOW_BLOCKS + 1)


def test_the_store_gets_only_the_window_and_serves_the_next_turn(model, mixed_llm, tmp_path):
    store = tmp_path / "store"
    prompt = random_prompt(PROMPT_TOKENS)
    with Cluster(tmp_path, model) as cluster:
        api = cluster.router()
        first = cluster.start("decode", "first", store=store.as_uri())
        api.wait_for_nodes("first")
        counters_for(api, mixed_llm, prompt)
        # One block before the window is stored too, for a prompt that ends exactly at a block's end.
        num_stored = PROMPT_BLOCKS + 2 * (WINDOW_BLOCKS + 1)
        wait_until(lambda: len(list(store.rglob("*.kv"))) >= num_stored)
        first.close()
        assert len(list(store.rglob("*.kv"))) == num_stored

        cluster.start("decode", "second", store=store.as_uri())
        wait_until(lambda: api.ready_nodes() == {"second"})
        rise = counters_for(api, mixed_llm, prompt + random_prompt(100))["second"]
        assert (rise["blocks_from_store"], rise["prompt_tokens_computed"]) == (TRANSFERRED_BLOCKS, 105)

        # A prefix that ends in the middle of the stored prompt has no window there, so it is computed.
        cluster.processes["second"].close()
        cluster.start("decode", "third", store=store.as_uri())
        wait_until(lambda: api.ready_nodes() == {"third"})
        rise = counters_for(api, mixed_llm, prompt[:160] + random_prompt(20))["third"]
        assert (rise["prompt_tokens_computed"], rise["kv_fetch_failures"]) == (180, 0)

        # The store then has 15 full-attention blocks of the last prompt, but its latest window ends after 11.
        counters_for(api, mixed_llm, prompt[: 16 * 11 + 5], cache_salt="short")
        counters_for(api, mixed_llm, prompt, cache_salt="short")
        cluster.processes["third"].close()
        cluster.start("decode", "fourth", store=store.as_uri())
        wait_until(lambda: api.ready_nodes() == {"fourth"})
        rise = counters_for(api, mixed_llm, prompt[: 16 * 15 + 5], cache_salt="short")["fourth"]
        assert rise["prompt_tokens_computed"] == 16 * 4 + 5
