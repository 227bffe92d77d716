"""Whatever keeps Baton from starting must end in one line that says what to do."""

import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.support.cluster import run_baton
from tests.support.hub import serve_hub
from tests.support.models import edit_json


def error_of(*arguments, **options):
    result = run_baton(*arguments, **options)
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    (line,) = (line for line in result.stderr.splitlines() if line.startswith("baton: error: "))
    assert result.stderr.endswith(line + "\n")
    return line.removeprefix("baton: error: ")


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["no/such"], "Check the name"),
        (["gated/tiny"], "set HF_TOKEN"),
        (["open/tiny", "--revision", "v9"], "has no revision v9"),
        (["not a name"], "Check the name"),
        (["./missing"], "is not a folder"),
    ],
)
def test_a_model_that_cannot_be_downloaded(tiny_model, tmp_path, arguments, advice):
    with serve_hub(tiny_model, tmp_path) as hub:
        assert advice in error_of("up", *arguments, "--port", 0, env=hub.env)


def test_an_adapter_comes_from_the_hub_at_its_revision(adapters, tmp_path):
    def find_adapters(revision, environment):
        program = (
            "from common_engine.config import EngineSettings; from common_engine.loading.lora import find_adapters;"
            f"find_adapters(EngineSettings(lora_modules=['a=open/tiny@{revision}']))"
        )
        return subprocess.run([sys.executable, "-c", program], env=os.environ | environment, capture_output=True)

    with serve_hub(adapters["red"], tmp_path) as hub:
        found = find_adapters("v1", hub.env)
        missing = find_adapters("v9", hub.env)
    assert found.returncode == 0, found.stderr
    assert hub.fetched == {"adapter_config.json", "adapter_model.safetensors"}
    assert b"open/tiny has no revision v9" in missing.stderr


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"architectures": ["Lfm2ForCausalLM"], "model_type": "lfm2", "full_attn_idxs": [1]}, "needs state-space"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq', which is not supported"),
        ({"vocab_size": 10**12}, "Too little memory"),
        ({"num_hidden_layers": 1}, "more than the 1 layers"),
        ({"intermediate_size": 100}, "Check that the two belong together"),
    ],
)
def test_a_model_that_cannot_be_served(model_copy, change, advice):
    edit_json(model_copy / "config.json", **change)
    assert advice in error_of("up", model_copy, "--port", 0, "--prefill", 0)


def test_truncated_weights(model_copy):
    weights = model_copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "fetch it again" in error_of("decode", model_copy)


@pytest.mark.parametrize("command", ["up", "router", "prefill", "decode"])
def test_a_port_in_use(tiny_model, command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert error_of(command, tiny_model, "--port", port).startswith(f"Port {port} is in use.")


def test_too_large_a_kv_cache(tiny_model):
    assert error_of("up", tiny_model, "--port", 0, "--kv-cache-size", "99TiB").startswith("Too little memory")


@pytest.mark.parametrize("command", ["status", "chat"])
def test_no_router_to_talk_to(command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Run `baton up`" in error_of(command, "--url", f"127.0.0.1:{closed.getsockname()[1]}")
