"""A real router in this process, with two models, no nodes, and a dialect of the test's own."""

import asyncio
import contextlib
import socket

import httpx
import pytest
import transformers
import uvicorn

from router.api.interface import ConversionRoute, Dialect, KeyHeader
from router.api.vllm.routes import TokenizeBody, tokenize
from router.config import RouterSettings
from router.http import request_io
from router.http.app import create_app, find_dialects
from router.main import build_services, server_config

OTHER_DIALECT = Dialect(
    key_headers=[KeyHeader("x-api-key")],
    error_body=lambda error: {"type": "error", "text": str(error)},
    post_routes=[ConversionRoute("/other/count", TokenizeBody, tokenize)],
)


@pytest.fixture(scope="module")
def folders(tiny_model, tiny_sentencepiece_model):
    return {"first": tiny_model, "second": tiny_sentencepiece_model}


@pytest.fixture(scope="module")
def services(folders, tmp_path_factory):
    directory = tmp_path_factory.mktemp("directory").as_uri()
    all_services = [
        build_services(
            RouterSettings(model=str(folder), served_model_name=[name], api_key=["secret"], directory=directory)
        )
        for name, folder in folders.items()
    ]
    services, other = all_services
    services.models.add(*other.models)
    services.workers.set_input_processors([model.input_processor for model in services.models])
    with contextlib.closing(services), contextlib.closing(other):
        yield services


@pytest.fixture
async def client(services):
    server = uvicorn.Server(server_config(create_app(services, [*find_dialects(), OTHER_DIALECT]), services.clock))
    clock = asyncio.create_task(services.clock.run())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        headers = {"authorization": "Bearer secret"}
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
            yield client
        server.should_exit = True
        await serving
    clock.cancel()


@pytest.mark.parametrize("padding", ["", " " * (1 << 20)], ids=["in a thread", "in the child process"])
async def test_the_model_field_chooses_the_tokeniser(client, folders, padding):
    expected = {
        name: transformers.AutoTokenizer.from_pretrained(folder).encode("Hello") for name, folder in folders.items()
    }
    assert expected["first"] != expected["second"]
    for name in folders:
        response = await client.post("/tokenize", json={"model": name, "prompt": "Hello", "padding": padding})
        assert response.json()["tokens"] == expected[name]


async def test_every_model_is_listed_and_an_unknown_one_is_refused(client):
    listed = await client.get("/v1/models")
    assert [card["id"] for card in listed.json()["data"]] == ["first", "second"]
    for name in ("third", None):
        refused = await client.post("/tokenize", json={"model": name, "prompt": "Hello"})
        assert refused.status_code == (404 if name else 400)
        assert "'first', 'second'" in refused.json()["error"]["message"]


@pytest.mark.parametrize("model", ["second", "an adapter that no node has reported"])
async def test_a_model_without_nodes_is_unavailable(client, services, model):
    response = await client.post("/v1/completions", json={"model": model, "prompt": "Hello"})
    assert response.status_code == 503
    assert response.json()["error"]["code"] == "no_decode_node"
    assert services.memory.used == 0


async def test_a_dialect_has_its_own_key_header_and_error_shape(client):
    refused = await client.post("/other/count", json={"prompt": "Hello"})
    assert refused.status_code == 401
    assert refused.json() == {"type": "error", "text": "The API key is missing or wrong. Send it as `x-api-key: KEY`."}
    key = {"x-api-key": "secret"}
    served = await client.post("/other/count", json={"model": "first", "prompt": "Hello"}, headers=key)
    assert served.status_code == 200
    invalid = await client.post("/other/count", json={"prompt": 5}, headers=key)
    assert invalid.json() == {"type": "error", "text": "prompt: Input should be a valid string."}
    description = await client.get("/openapi.json")
    assert "/other/count" in description.json()["paths"]


async def test_with_no_state_store_the_routes_that_need_one_say_so(client):
    for path in ("/v1/files", "/v1/batches", "/v1/responses/resp_1"):
        response = await client.get(path)
        assert response.status_code == 400
        assert "--state-store" in response.json()["error"]["message"]


async def test_a_body_that_stops_gets_408_and_gives_its_memory_back(client, services, monkeypatch):
    monkeypatch.setattr(request_io, "STALLED_BODY_SECONDS", 0.2)
    reader, writer = await asyncio.open_connection(client.base_url.host, client.base_url.port)
    with contextlib.closing(writer):
        writer.write(b"POST /tokenize HTTP/1.1\r\nauthorization: Bearer secret\r\ncontent-length: 10\r\n\r\n12345")
        assert (await reader.readline()).startswith(b"HTTP/1.1 408")
    assert services.memory.used == 0
