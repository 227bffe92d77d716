import subprocess
import sys

from google.protobuf import descriptor_pb2

from common_engine.protocol import node_pb2, wire
from common_engine.protocol.events import Logprobs, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request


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


def test_a_token_survives_the_wire():
    logprobs = Logprobs(3, -0.5, 2, [(4, -0.25), (3, -0.5)])
    token, outputs = Token(7, 1, 3, logprobs, "stop", 16, [logprobs]), node_pb2.Outputs()
    wire.add_token(outputs, 7, token)
    decoded = wire.decode_token(outputs.tokens[0])
    decoded.prompt_logprobs = list(decoded.prompt_logprobs)
    assert decoded == token
