"""A prefill node and a decode node, called as a router would call them."""

import importlib.util

import grpc
import pytest

from baton import LLM, SamplingParams
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.request import Request
from common_engine.protocol.rpc import credentials
from common_engine.protocol.wire import decode_token, encode_request
from tests.support.cluster import Cluster, wait_until
from tests.support.device import ON_GPU, TRITON
from tests.support.models import random_prompt
from tests.support.results import undisturbed

ENGINE = TRITON | {"deterministic": True, "max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 48}
PARAMS = {"seed": 3, "max_tokens": 3, "ignore_eos": True}
needs_nixl = pytest.mark.skipif(
    not any(map(importlib.util.find_spec, ("nixl_cu13", "nixl_cu12"))), reason="this needs NIXL"
)


def answer(channel, prompt, prefill_address):
    request = encode_request(Request(prompt, SamplingParams(logprobs=0, **PARAMS)))
    command = pb.Command(id=1, submit=pb.Submit(request=request, prefill_address=prefill_address))
    tokens = []

    def commands():
        yield command
        wait_until(lambda: len(tokens) == PARAMS["max_tokens"])

    for outputs in pb_grpc.DecodeStub(channel).Generate(commands(), metadata=credentials("token"), timeout=120):
        assert not outputs.failures
        tokens += map(decode_token, outputs.tokens)
    return [([each.token for each in tokens], [each.logprobs.logprob for each in tokens])]


@pytest.mark.parametrize("connector", ["tcp", "store", pytest.param("nixl", marks=needs_nixl)])
def test_kv_moves_and_changes_no_bit(tiny_model, tmp_path, connector):
    if not ON_GPU and connector != "store":
        pytest.skip("the interpreter is slow, and other tests have these connectors on its pool")
    transfer = {"connector": connector} | ({"store": tmp_path.as_uri()} if connector == "store" else {})
    with Cluster(tmp_path, tiny_model, cluster_token="token", **ENGINE | transfer) as cluster:
        nodes = [cluster.start(role, role) for role in ("prefill", "decode")]
        prefill, decode = (node.wait_for_log(r"is ready at (\S+)\.", 200)[1] for node in nodes)
        with grpc.insecure_channel(decode, [("grpc.enable_http_proxy", 0)]) as channel:
            got = answer(channel, prompt := random_prompt(37), prefill)
            load = pb_grpc.NodeStub(channel).Status(pb.StatusRequest(), metadata=credentials("token"), timeout=10).load
    assert not any("A step" in node.log for node in nodes)
    assert (load.blocks_from_prefill, load.kv_fetch_failures, load.prompt_tokens_computed) == (2, 0, 5)
    assert got == undisturbed(LLM(tiny_model, **ENGINE), prompt, **PARAMS)
