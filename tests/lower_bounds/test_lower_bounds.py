"""Runs Baton with the oldest dependencies that it declares. `make test-lower-bounds` installs them."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import tomllib

import pytest
from packaging.version import Version

from tests.lower_bounds.requirements import ROOT, lower_bounds
from tests.support.cluster import Api, Process, flags, free_port
from tests.support.redis_server import RedisServer

PYTHON = ROOT / "build/lower-bounds/bin/python"
PACKAGES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["scikit-build"]["wheel"]["packages"]
QUESTION = "I am planning a trip to Europe next spring, and want to start in France. What is the capital of France?"


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Variables that put a copy of the source on the path. It reuses the built kernels, as building takes minutes."""
    folder = tmp_path_factory.mktemp("source")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package)
    shutil.copy(
        importlib.util.find_spec("common_engine.kernels.cpu._native").origin, folder / "common_engine/kernels/cpu"
    )
    (folder / "baton.dist-info").mkdir()
    (folder / "baton.dist-info/METADATA").write_text(f"Name: baton\nVersion: {importlib.metadata.version('baton')}\n")
    return {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1", "PYTHONDONTWRITEBYTECODE": ""}


@pytest.fixture(scope="module")
def python(environment):
    def run(*arguments):
        command = [PYTHON, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="module")
def api(environment, real_model, tmp_path_factory):
    with RedisServer() as redis:
        settings = {"port": 0, "kv_cache_size": "64MiB", "placement": "remote", "directory": redis.url}
        settings["otlp_traces_endpoint"] = f"http://127.0.0.1:{free_port()}/v1/traces"
        log_path = tmp_path_factory.mktemp("up") / "up.log"
        process = Process(["up", real_model, *flags(settings)], log_path, environment, [PYTHON, "-m", "baton"])
        with contextlib.closing(process):
            api = Api(process.wait_for_log(r"serving \S+ at (\S+)", 200)[1])
            with api.http:
                yield api


def test_the_declared_bounds_are_what_is_installed(python):
    bounds = lower_bounds()
    program = "import importlib.metadata, sys; print(*map(importlib.metadata.version, sys.argv[1:]))"
    installed = [Version(Version(version).public) for version in python("-c", program, *bounds).split()]
    assert dict(zip(bounds, installed, strict=True)) == {name: Version(bound) for name, bound in bounds.items()}


def test_a_chat_is_handed_from_prefill_to_decode(api):
    with api.counting() as rise:
        reply = api.chat(QUESTION, temperature=0, max_tokens=20)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    blocks = (reply["usage"]["prompt_tokens"] - 1) // 16
    assert blocks >= 3
    assert rise["decode-0"]["kv_bytes_received"] == blocks * 16 * 23_040
    assert rise["decode-0"]["kv_fetch_failures"] == 0
    assert re.search(r'baton_placements_total{.*plan="remote"} [1-9]', api.http.get("/metrics").text)


def test_a_tool_call_follows_its_schema(api):
    parameters = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    parameters["additionalProperties"] = False
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters, "strict": True}}
    choice = {"type": "function", "function": {"name": "weather"}}
    reply = api.chat("Is it raining in Oslo?", tools=[tool], tool_choice=choice, temperature=0, max_tokens=60)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}


def test_the_other_routes_work(api):
    assert api.post("/v1/responses", input="Hello", max_output_tokens=16).json()["output"]
    assert "/v1/chat/completions" in api.http.get("/openapi.json").json()["paths"]
    assert api.post(prompt="Hello", temperature="warm").json()["error"]["param"] == "temperature"


def test_the_client_commands_work(api, python, tmp_path):
    def baton(*arguments):
        return python("-m", "baton", *arguments, "--url", api.url)

    assert "Paris" in baton("chat", "--quick", QUESTION, "--temperature", 0, "--max-tokens", 20)
    assert "decode-0" in baton("status")
    assert "--max-model-len" in python("-m", "baton", "up", "--help")
    trace = tmp_path / "trace.csv"
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n1 Nov 2023 10:00:00,20,2\n1 Nov 2023 10:00:00.1,20,2\n")
    plot = tmp_path / "plot.png"
    assert re.search(r"failed +0", baton("bench", "serve", "--trace", trace, "--plot", plot))
    assert plot.read_bytes().startswith(b"\x89PNG")
