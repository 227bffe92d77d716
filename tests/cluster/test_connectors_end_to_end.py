"""KV transfer between real nodes over each connector, and what happens when a transfer breaks."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.models import BLOCK_BYTES, random_prompt
from tests.support.redis_server import RedisServer
from tests.support.results import undisturbed

SEEDED = {"seed": 3, "max_tokens": 20, "ignore_eos": True}
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux")
DIRECT = ["tcp", pytest.param("nixl", marks=needs_linux)]


def moved_and_failed(api, llm, prompt=None, **body):
    """Sends a prompt and checks the output. Returns the decode node's numbers of blocks received and failed fetches."""
    prompt = prompt or random_prompt(200)
    with api.counting() as rise:
        assert api.generate(prompt, **SEEDED | body) == undisturbed(llm, prompt, **SEEDED)
    return rise["decode"]["kv_bytes_received"] / BLOCK_BYTES, rise["decode"]["kv_fetch_failures"]


@pytest.fixture(scope="module", params=[*DIRECT, "folder", "redis"])
def pair(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    name = request.param
    with Cluster(folder, tiny_model) as cluster:
        if name == "folder":
            cluster.node_settings = {"connector": "store", "store": folder.as_uri()}
        elif name == "redis":
            cluster.node_settings = {"connector": "store", "store": cluster.enter_context(RedisServer()).url}
        else:
            cluster.node_settings = {"connector": name}
        cluster.start("decode", "decode", faulty=True)
        cluster.start("prefill", "prefill", faulty=True)
        cluster.api = cluster.router(placement="remote")
        cluster.transport = name
        cluster.api.wait_for_nodes("decode", "prefill")
        yield cluster


def test_each_connector_moves_the_kv_and_gives_the_same_tokens(pair, llm):
    with pair.api.counting() as rise:
        assert moved_and_failed(pair.api, llm) == (12, 0)
    assert rise["decode"]["prompt_tokens_computed"] == 8
    assert rise["prefill"]["kv_bytes_sent"] == 12 * BLOCK_BYTES
    assert pair.api.nodes()["decode"]["transport"].startswith(
        {"nixl": "nixl over "}.get(pair.transport, pair.transport)
    )
    pair.api.wait_until_idle()


def test_blocks_that_were_read_under_a_lease_that_lapsed_are_not_used(pair, llm):
    pair.switch("prefill", "lapse").touch()
    with pair.api.counting() as rise:
        assert moved_and_failed(pair.api, llm) == (0, 1)
    assert rise["decode"]["prompt_tokens_computed"] == 200


def test_prefill_fetches_the_previous_completion_from_decode_when_a_chat_goes_on(pair, llm):
    first = random_prompt(100)
    ((output, _),) = pair.api.generate(first, **SEEDED | {"max_tokens": 100})
    second = first + output + random_prompt(100)
    with pair.api.counting() as rise:
        reply = pair.api.complete(second, return_token_ids=True, **SEEDED)
    assert reply["choices"][0]["token_ids"] == undisturbed(llm, second, **SEEDED)[0][0]
    assert rise["prefill"]["prompt_tokens_computed"] == 96
    assert rise["prefill"]["kv_bytes_received"] == 6 * BLOCK_BYTES
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 192


@pytest.mark.parametrize("connector", DIRECT)
def test_a_broken_transfer_caches_nothing_and_the_node_is_used_again_even_after_a_restart(cluster, llm, connector):
    cluster.node_settings = {"connector": connector}
    cluster.start("decode", "decode", faulty=True)
    prefill = cluster.start("prefill", "prefill")
    api = cluster.router(placement="remote")
    prompt = random_prompt(200)
    api.wait_for_nodes("decode", "prefill")
    assert moved_and_failed(api, llm) == (12, 0)
    cluster.switch("decode", "break").touch()
    assert [moved_and_failed(api, llm, prompt) for _ in range(2)] == [(0, 1), (0, 0)]
    assert moved_and_failed(api, llm) == (12, 0)

    port = api.nodes()["prefill"]["address"].rpartition(":")[2]
    prefill.kill()
    restarted = cluster.start("prefill", "prefill", port=port)
    wait_until(lambda: api.nodes().get("prefill", {}).get("workers") == [restarted.pid])
    assert moved_and_failed(api, llm) == (12, 0)


@needs_linux
def test_blocks_that_a_frozen_producer_may_still_write_are_quarantined(cluster, llm):
    over_tcp = {"UCX_TLS": "tcp"}
    cluster.node_settings = {"connector": "nixl"}
    decode = cluster.start("decode", "decode", over_tcp, faulty=True, kv_cache_size=60 * BLOCK_BYTES)
    prefill = cluster.start("prefill", "prefill", over_tcp)
    api = cluster.router(placement="remote")
    others = [random_prompt(200) for _ in range(3)]
    api.wait_for_nodes("decode", "prefill")
    assert moved_and_failed(api, llm) == (12, 0)
    assert api.nodes()["decode"]["transport"] == "nixl over tcp/lo"

    cluster.switch("decode", "freeze").write_text(str(prefill.pid))
    assert moved_and_failed(api, llm) == (0, 1)
    assert [api.nodes()["decode"][counter] for counter in ("blocks_quarantined", "blocks_held")] == [12, 0]
    assert [moved_and_failed(api, llm, prompt, placement="local") for prompt in others] == [(0, 0)] * 3
    prefill.signal(signal.SIGCONT)
    wait_until(lambda: api.nodes()["decode"]["blocks_quarantined"] == 0)
    assert [moved_and_failed(api, llm, prompt, placement="local") for prompt in others] == [(0, 0)] * 3

    # With too much of its KV cache in quarantine, the node exits. The stream goes on once the node is restarted.
    api.wait_for_nodes("prefill")
    cluster.switch("decode", "freeze").write_text(str(prefill.pid))
    long_prompt = random_prompt(500)
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(api.generate, long_prompt, **SEEDED)
        decode.wait_for_log("wait for transfers that do not end")
        assert decode.wait() == 0
        cluster.start("decode", "decode")
    assert output.result() == undisturbed(llm, long_prompt, **SEEDED)


def test_a_consumer_that_freezes_during_a_transfer_never_gets_reused_blocks(cluster, llm):
    decode = cluster.start("decode", "decode", faulty=True)
    cluster.start("prefill", "prefill", kv_cache_size=14 * BLOCK_BYTES)
    api = cluster.router(placement="remote")
    prompt = random_prompt(200)
    api.wait_for_nodes("decode", "prefill")
    cluster.switch("decode", "freeze").write_text(str(decode.pid))
    with ThreadPoolExecutor(1) as pool:
        output = pool.submit(api.generate, prompt, **SEEDED)
        wait_until(lambda: not cluster.switch("decode", "freeze").exists())
        cluster.start("decode", "other")
    assert output.result() == undisturbed(llm, prompt, **SEEDED)
    for churn in (random_prompt(200) for _ in range(3)):
        assert api.generate(churn, **SEEDED) == undisturbed(llm, churn, **SEEDED)
    decode.signal(signal.SIGCONT)
    cluster.processes["other"].kill()
    wait_until(lambda: set(api.nodes()) == {"decode", "prefill"})
    assert api.generate(prompt, **SEEDED) == undisturbed(llm, prompt, **SEEDED)
    api.wait_until_idle()


def test_a_call_may_be_silent_for_ten_keep_alive_periods(cluster, llm):
    cluster.start("decode", "decode")
    # Each step takes longer than a keep-alive period, and only the last fills a block.
    cluster.start("prefill", "prefill", {"STEP_SECONDS": "1.3"}, faulty=True, max_num_batched_tokens=1)
    api = cluster.router(placement="remote")
    api.wait_for_nodes("decode", "prefill")
    assert moved_and_failed(api, llm, random_prompt(17)) == (1, 0)
    assert "failovers=" not in cluster.processes["router"].wait_for_log("status=200.*")[0]


def test_nodes_with_different_page_layouts_use_none_of_each_others_blocks(cluster, llm):
    cluster.start("decode", "decode")
    cluster.start("prefill", "newer", {"LAYOUT_VERSION": "strips-99"}, faulty=True)
    api = cluster.router(placement="remote")
    api.wait_for_nodes("decode", "newer")
    assert moved_and_failed(api, llm) == (0, 0)
    cluster.processes["router"].wait_for_log(r"in layout \(strips-99 against strips-1\)")
