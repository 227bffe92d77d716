import subprocess
import sys

import pytest
from google.protobuf import descriptor_pb2

from common_engine.protocol import node_pb2, wire
from common_engine.protocol.events import Logprobs, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Limits, Request, Task
from common_engine.support.errors import RequestError


def test_the_generated_code_matches_the_proto_file(tmp_path, pytestconfig):
    command = ["-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path}/set", "common_engine/protocol/node.proto"]
    subprocess.run([sys.executable, *command], cwd=pytestconfig.rootpath, check=True)
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    messages = list(compiled.message_type)
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            field.ClearField("json_name")
    assert compiled == descriptor_pb2.FileDescriptorProto.FromString(node_pb2.DESCRIPTOR.serialized_pb), "make proto"


def test_a_request_survives_the_wire():
    sampling = {"n": 2, "temperature": 0.1, "top_k": -1, "top_p": 0.3, "min_p": 0.7, "seed": -(2**63), "logprobs": 0}
    penalties = {"presence_penalty": -0.1, "frequency_penalty": 0.2, "repetition_penalty": 1.1, "logit_bias": {3: 0.1}}
    params = SamplingParams(**sampling, **penalties, min_tokens=1, max_tokens=2, stop_token_ids=[4])
    request = Request([1, 2], params, -5, "salt", "grammar", True, {0: [], 1: [7]})
    assert wire.decode_request(wire.encode_request(request)) == request


@pytest.mark.parametrize("task", Task)
def test_a_task_survives_the_wire_and_is_implied_for_the_previous_release(task):
    message = wire.encode_request(Request([1, 2], SamplingParams(seed=0), task=task))
    assert wire.decode_request(message).task is task
    if task in (Task.GENERATE, Task.PREFILL):
        message.ClearField("task")
        assert wire.decode_request(message).task is task


def test_a_node_says_which_tasks_it_runs_and_sends_any_other_elsewhere():
    limits = Limits(100, 100, 100, takes_priorities=True, tasks=frozenset({Task.PREFILL}))
    message = wire.encode_limits(limits)
    assert wire.decode_limits(message, "decode") == limits
    message.ClearField("tasks")
    assert wire.decode_limits(message, "decode").tasks == {Task.GENERATE}
    with pytest.raises(RequestError, match="does not run the task 'generate'") as refusal:
        limits.check(Request([1]))
    assert refusal.value.status == 503
    with pytest.raises(RequestError, match="does not know task number 99"):
        wire.decode_request(node_pb2.Request(prompt=[1], task=99))


def test_a_token_survives_the_wire():
    logprobs = Logprobs(3, -0.5, 2, [(4, -0.25), (3, -0.5)])
    token = Token(7, 1, 3, logprobs, "stop", 16, [logprobs])
    outputs = node_pb2.Outputs()
    wire.add_token(outputs, 7, token)
    decoded = wire.decode_token(outputs.tokens[0])
    decoded.prompt_logprobs = list(decoded.prompt_logprobs)
    assert decoded == token
