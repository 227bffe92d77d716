"""How routers and nodes that start separately find, accept and refuse each other."""

import signal
import time

import grpc
import pytest

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.rpc import credentials
from tests.support.cluster import wait_until
from tests.support.models import BLOCK_BYTES, random_prompt
from tests.support.results import generate, undisturbed

SEEDED = {"seed": 3, "max_tokens": 20, "ignore_eos": True}


def test_a_router_is_healthy_only_while_it_can_serve(cluster):
    api = cluster.router(failover_timeout=0)

    def statuses():
        return [api.http.get(path).status_code for path in ("/livez", "/health", "/readyz")]

    assert statuses() == [200, 503, 503]
    assert api.post(prompt="a").status_code == 503
    decode = cluster.start("decode", "decode", max_model_len=256)
    wait_until(lambda: statuses() == [200, 200, 200])
    for prompt, max_tokens in ((random_prompt(300), 1), (random_prompt(200), 100)):
        response = api.post(prompt=prompt, max_tokens=max_tokens, stream=True)
        assert response.status_code == 400
        assert response.headers["content-type"] == "application/json"
        assert "256" in response.json()["error"]["message"]
    decode.signal(signal.SIGTERM)
    assert decode.wait() == 0
    wait_until(lambda: statuses() == [200, 503, 503] and not api.nodes())


def test_nodes_accept_only_callers_with_the_cluster_token(cluster):
    cluster.start("decode", "decode", cluster_token="right")
    cluster.start("prefill", "prefill", cluster_token="right")
    api = cluster.router(cluster_token="right")
    stranger = cluster.router("stranger", cluster_token="wrong")
    api.wait_for_nodes("decode", "prefill")
    cluster.processes["stranger"].wait_for_log("check --cluster-token")
    assert not stranger.healthy()
    for name, method in (("decode", "/baton.v1.Decode/Generate"), ("prefill", "/baton.v1.Prefill/Prefill")):
        with grpc.insecure_channel(api.nodes()[name]["address"], [("grpc.enable_http_proxy", 0)]) as channel:
            assert pb_grpc.NodeStub(channel).Status(pb.StatusRequest(), metadata=credentials("right")).state == "ready"
            with pytest.raises(grpc.RpcError) as refusal:
                list(channel.stream_stream(method)(iter([b""]), timeout=10))
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_prefill_node_of_another_precision_is_not_used(cluster, llm):
    cluster.start("decode", "decode", kv_cache_size=40 * BLOCK_BYTES)
    cluster.start("prefill", "prefill", dtype="float32")
    api = cluster.router(placement="remote")
    prompt = random_prompt(200)
    api.wait_for_nodes("decode", "prefill")
    too_long = api.post(prompt=random_prompt(1000))
    assert too_long.status_code == 400
    assert "--kv-cache-size" in too_long.text
    assert api.generate(prompt, **SEEDED) == undisturbed(llm, prompt, **SEEDED)
    assert api.nodes()["decode"]["kv_bytes_received"] == 0
    cluster.processes["router"].wait_for_log(r"in dtype \(float32 against bfloat16\)")


def test_when_prefill_dies_during_a_transfer_decode_computes_the_rest(cluster, llm):
    cluster.start("decode", "decode")
    prefill = cluster.start("prefill", "prefill", max_num_batched_tokens=1)
    api = cluster.router(placement="remote")
    prompt = random_prompt(8000)
    api.wait_for_nodes("decode", "prefill")
    with api.stream(prompt=prompt, return_token_ids=True, **SEEDED) as response:
        wait_until(lambda: api.nodes()["decode"]["kv_bytes_received"] > 4 * BLOCK_BYTES)
        prefill.kill()
        tokens = [chunk["choices"][0]["token_ids"][0] for chunk in response.events if chunk != "[DONE]"]
    assert tokens == generate(llm, prompt, **SEEDED).outputs[0].token_ids
    decode = api.nodes()["decode"]
    assert decode["kv_fetch_failures"] == 1
    assert decode["blocks_held"] == 0
    assert 16 < decode["prompt_tokens_computed"] < 8000


def test_a_second_node_with_an_id_is_refused_and_a_restarted_one_is_not(cluster):
    api = cluster.router()
    first = cluster.start("decode", "first", node_id="same")
    api.wait_for_nodes("same")
    second = cluster.start("prefill", "second", node_id="same")
    assert second.wait(60) == 1
    assert "already has the --node-id same" in second.log
    assert api.post(prompt="a").status_code == 200

    first.kill()
    restarted = cluster.start("decode", "restarted", node_id="same")
    restarted.wait_for_log("is ready at")
    assert api.post(prompt="a").status_code == 200


def test_a_long_prompt_waits_for_the_only_node_that_could_take_it(cluster):
    api = cluster.router(failover_timeout=2)
    long = cluster.start("decode", "long", max_model_len=1024)
    cluster.start("decode", "short", max_model_len=512)
    api.wait_for_nodes("long", "short")
    long.signal(signal.SIGSTOP)
    wait_until(lambda: api.ready_nodes() == {"short"})

    started = time.monotonic()
    refused = api.post(prompt=random_prompt(700), max_tokens=1)
    assert refused.status_code == 503
    assert refused.json()["error"]["code"] == "failover_timeout"
    assert time.monotonic() - started >= 2
    assert api.post(prompt=random_prompt(1100), max_tokens=1).status_code == 400
    # A chat with no max_tokens is limited by the context length of the remaining node.
    assert api.chat("Hello", ignore_eos=True)["usage"]["total_tokens"] == 512

    with api.open_raw(prompt=random_prompt(700), max_tokens=1) as connection:
        time.sleep(0.3)
        long.signal(signal.SIGCONT)
        assert connection.recv(12) == b"HTTP/1.1 200"
