import asyncio
import contextlib
import json
import math
import re
import signal
import time
from unittest.mock import Mock

import pytest
import yaml
from aiohttp import web

from baton.bench import presets, serve
from baton.bench.client import UNREACHABLE, connect
from baton.bench.config import ServeSettings
from baton.bench.limits import Roofline
from baton.cli.main import KNOWN_SETTINGS
from baton.cli.sources import load_settings
from baton.config import UpSettings
from baton.report import Report, publish
from baton.results import RequestResult, totals
from baton.simulation.load import Arrival, at_rate, synthetic_load
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.kernels.interface import Ceilings
from common_engine.loading.model_config import read_config
from common_engine.support.errors import StartupError
from router.slo import Slo
from tests.support.cluster import Process, baton_up, flags, run_baton, wait_until
from tests.support.models import VOCAB_SIZE


@pytest.fixture
def bench(tmp_path):
    """Runs a benchmark and returns its JSON, after checking that it also printed its title and drew a plot."""

    def run(name, **settings):
        files = {"output_json": tmp_path / "out.json", "plot": tmp_path / "out.png"}
        result = run_baton("bench", name, *flags(settings | files))
        assert result.returncode == 0, result.stderr
        report = json.loads(files["output_json"].read_text())
        assert report["version"] == 1
        assert report["title"][:40] in result.stdout
        assert files["plot"].read_bytes().startswith(b"\x89PNG")
        return report

    return run


@pytest.fixture(scope="module")
def api(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    with baton_up(folder, tiny_model, prefill=0, max_model_len=1024, api_key=["key"]) as (_, api):
        yield api


def test_latency_and_throughput_in_process(bench, tiny_model):
    engine = {"model": tiny_model, "kv_cache_size": "1MiB", "input_len": 40, "output_len": 9}
    rows = {row["latency"]: row for row in bench("latency", **engine, batch_size=2, num_iters=2)["latencies"]}
    assert rows["end_to_end"]["mean_ms"] == pytest.approx(rows["ttft"]["mean_ms"] + 8 * rows["tpot"]["mean_ms"])
    (rates,) = bench("throughput", **engine, num_prompts=5, quantization="int8")["throughput"]
    assert rates["output_tokens_per_s"] * rates["seconds"] == pytest.approx(45)
    assert rates["total_tokens_per_s"] * rates["seconds"] == pytest.approx(245)


def test_the_roofline_has_every_batch_up_to_the_nodes_limit(bench, tiny_model):
    report = bench("roofline", model=tiny_model, kv_cache_size="1MiB", max_num_seqs=3, threads=1)
    assert [row["batch"] for row in report["steps"]] == [1, 2, 3]
    assert all(0 < row["limit_ms"] < row["step_ms"] for row in report["steps"])


def test_the_limits_of_the_default_model(real_model):
    model = read_config(Checkpoint.open(ModelSettings(model=str(real_model))))
    floor = Roofline(model, Ceilings(50e9, 800e9, 800e9))
    weights = 134_479_872
    assert floor.compute_bound_batch_size == pytest.approx(16)
    assert floor.step(1, 1000) == pytest.approx((2 * weights + 1000 * 23_040) / 50e9)
    assert floor.step(64, 0) == pytest.approx(2 * weights * 64 / 800e9)
    assert floor.prompt(2048) == pytest.approx((2 * 106_168_320 * 2048 + 2 * 30 * 576 * 2048**2) / 800e9)


def test_a_trace_is_scaled_to_fit_and_keeps_its_shared_prefixes(bench, api, tmp_path):
    rows = [
        {"timestamp": 300 * n, "input_length": 4032, "output_length": 64, "hash_ids": [1, 2, 3, 4, 10 + n]}
        for n in range(4)
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    report = bench("serve", url=api.url + "/v1", api_key="key", trace=tmp_path / "trace", vocab_size=VOCAB_SIZE)
    (total,) = report["totals"]
    assert total["failed"] == 0
    assert round(total["output_tokens_per_s"] * total["seconds"]) == 4 * 16
    assert report["notes"] == ["The trace's lengths were multiplied by 0.25."]
    assert "api_key" not in report["settings"]
    assert api.metric("baton_cached_prompt_tokens_total") == 1536


def test_sharegpt_is_counted_by_the_server_and_what_cannot_fit_is_left_out(bench, api, tmp_path):
    turns = [("Why is the sky blue?", "Scattering."), ("#1 " * 2000, "No."), ("Hello", "Hello to you too.")]
    conversations = [
        {"conversations": [{"from": "human", "value": prompt}, {"from": "gpt", "value": completion}]}
        for prompt, completion in turns
    ]
    (tmp_path / "sharegpt.json").write_text(json.dumps(conversations))
    report = bench("serve", url=api.url, api_key="key", trace=tmp_path / "sharegpt.json", request_rate=50)
    (total,) = report["totals"]
    for kind, texts in zip(("prompt", "output"), zip(turns[0], turns[2], strict=True), strict=True):
        tokens = sum(api.post("/tokenize", prompt=text).json()["count"] for text in texts)
        assert total[f"{kind}_tokens_per_s"] * total["seconds"] == pytest.approx(tokens)
    assert report["notes"] == ["1 conversations exceed the server's context, and were left out."]


def test_a_urls_password_stays_out_of_the_results(tmp_path):
    settings = ServeSettings(url="https://me:hunter2@llm.example.com", output_json=str(tmp_path / "out.json"))
    publish(settings, lambda progress: Report("Title", [], []))
    assert json.loads((tmp_path / "out.json").read_text())["settings"]["url"] == "https://llm.example.com"


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("café\n".encode("cp1252"), "Line 1 of the input is not UTF-8 text. If it is Windows-1252"),
        ("hi\n".encode("utf-16"), "UTF-16"),
    ],
)
def test_chat_names_the_encoding_of_what_is_piped_to_it(api, typed, message):
    environment = {"VLLM_API_KEY": "key", "PYTHONIOENCODING": "utf-8:strict"}
    result = run_baton("chat", "--url", api.url, input=typed.decode("latin-1"), encoding="latin-1", env=environment)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_sweep_that_meets_no_limit_says_so(bench, api):
    load = {"num_prompts": 4, "input_len": 5, "output_len": 2, "request_rate": 50, "burstiness": 0.5}
    report = bench(
        "serve", url=api.url, api_key="key", vocab_size=VOCAB_SIZE, find="capacity", slo_ttft_ms=0.001, **load
    )
    assert [row["percent_in_slo"] for row in report["rates"]] == [0, 0]
    assert report["capacity"] == [{"capacity_per_s": None}]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Check --url and --api-key"),
        ({"api_key": "key"}, "Check --model and --vocab-size"),
        ({"api_key": "key", "vocab_size": 500, "preset": "long"}, "1024"),
        ({"preset": "fast"}, "one of single, batch"),
        ({"preset": "single", "input_len": 5}, "--input-len does not go with --preset"),
        ({"max_concurrency": 2, "seed": 0}, "--seed does not go with --max-concurrency"),
        ({"api_key": "key", "vocab_size": 500, "input_len": 5000}, "more than the server's 1024"),
        ({"output_json": "a.png", "plot": "./a.png"}, "--output-json and --plot name the same file"),
        ({"output_json": "/no/such/folder.json"}, "--output-json must be a file"),
    ],
)
def test_what_cannot_be_measured_is_named(api, settings, message):
    result = run_baton("bench", "serve", "--url", api.url, *flags(settings))
    assert result.returncode == 1, result.stderr
    assert message in result.stderr, result.stderr
    assert "Traceback" not in result.stderr, result.stderr


@contextlib.asynccontextmanager
async def scripted_server(stream_chunks):
    """Yields a load generator for a server that streams whatever `stream_chunks(body)` yields."""

    async def models(request):
        return web.json_response({"data": [{"id": "other"}]})

    async def complete(request):
        body = await request.json()
        response = web.StreamResponse()
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            async for event in stream_chunks(body):
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
        return response

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        async with connect(ServeSettings(url=f"127.0.0.1:{runner.addresses[0][1]}", timeout=20)) as client:
            yield client
    finally:
        await runner.cleanup()


def chunk(finish_reason=None):
    return {"choices": [{"text": "a", "finish_reason": finish_reason}]}


async def test_broken_streams_are_misses_and_a_late_sender_hides_no_wait():
    async def stream_chunks(body):
        yield chunk()
        if body["max_tokens"] == 2:
            time.sleep(0.5)  # noqa: ASYNC251
            yield chunk("length")
        if body["max_tokens"] == 3:
            yield {"error": {"message": "the node died"}}

    async with scripted_server(stream_chunks) as client:
        results = await client.run_open_loop(
            [Arrival(0, 5, 2), Arrival(0.2, 5, 2), Arrival(0.2, 5, 3), Arrival(0.2, 5, 4)]
        )
    assert [result.failure[-13:] for result in results] == ["", "", "the node died", "finish reason"]
    assert results[1].ttft > 0.3
    assert totals(results, Slo(base_ttft=20))["percent_in_slo"] == 50


async def test_a_closed_loop_keeps_its_clients_busy_and_no_more():
    num_running = 0
    max_running = 0

    async def stream_chunks(body):
        nonlocal num_running, max_running
        num_running += 1
        max_running = max(max_running, num_running)
        await asyncio.sleep(0.1)
        num_running -= 1
        yield chunk("length")

    async with scripted_server(stream_chunks) as client:
        results = await client.run_closed_loop([Arrival(0, 5, 1)] * 7, concurrency=3)
    assert max_running == 3
    assert [result.failure for result in results] == [""] * 7


async def test_real_prompts_are_sent_as_they_are_and_no_run_finds_them_cached():
    bodies = []

    async def stream_chunks(body):
        bodies.append(body)
        yield chunk("length")

    async with scripted_server(stream_chunks) as client:
        for _ in range(2):
            await client.run_open_loop([Arrival(0, 5, 1, text="Où est la gare ?")])
    assert [body["prompt"] for body in bodies] == ["Où est la gare ?"] * 2
    assert bodies[0]["cache_salt"] != bodies[1]["cache_salt"]


async def test_an_empty_first_chunk_counts_only_if_it_is_a_token():
    async def stream_chunks(body):
        yield {"choices": [{"text": ""}]}
        await asyncio.sleep(0.05)
        yield chunk("length")
        yield {"choices": [], "usage": {"completion_tokens": body["max_tokens"]}}

    async with scripted_server(stream_chunks) as client:
        results = await client.run_closed_loop([Arrival(0, 5, 1), Arrival(0, 5, 2)], concurrency=1)
    assert [len(result.chunk_times) for result in results] == [1, 2]
    assert results[0].ttft > 0.04


@pytest.mark.parametrize(("service_seconds", "is_found"), [(0.05, True), (math.inf, False)])
async def test_a_sweep_finds_the_rate_that_is_kept_up_or_that_the_server_has_gone(service_seconds, is_found):
    async def one_at_a_time(load):
        results = [RequestResult(5, arrival.seconds, num_output_tokens=1) for arrival in load]
        free_at = 0
        for result in results:
            free_at = max(free_at, result.scheduled_time) + service_seconds
            result.end_time = free_at
            result.chunk_times = [free_at]
            result.failure = "" if is_found else UNREACHABLE
        return results

    client = Mock(run_open_loop=one_at_a_time, max_model_len=None, num_short_completions=0)
    bench = serve._ServeBenchmark(ServeSettings(slo_ttft_ms=2000), client, Mock())
    searching = bench.find_capacity(at_rate(synthetic_load(100, 5, 1, seed=0), 10))
    if is_found:
        assert (await searching).tables[1].rows[0]["capacity_per_s"] == pytest.approx(20, rel=0.2)
    else:
        with pytest.raises(StartupError, match="has gone"):
            await searching


def test_an_interrupted_run_reports_the_requests_that_had_finished(api, tmp_path):
    settings = {"url": api.url, "api_key": "key", "vocab_size": 500, "request_rate": 5, "num_prompts": 500}

    def num_served():
        match = re.search(r'baton_requests_total{.*status="200"} (\S+)', api.http.get("/metrics").text)
        return float(match[1]) if match else 0

    before = num_served()
    process = Process(["bench", "serve", *flags(settings | {"output_json": tmp_path / "out"})], tmp_path / "log")
    with contextlib.closing(process):
        wait_until(lambda: num_served() > before + 5)
        process.signal(signal.SIGINT)
        assert process.wait() == 130, process.log
    report = json.loads((tmp_path / "out").read_text())
    assert 0 < report["totals"][0]["requests"] < 500
    assert "interrupted" in report["notes"][0]


async def test_the_presets_send_their_shapes_and_need_whole_completions(monkeypatch):
    seen = []
    shortfall = 0

    async def stream_chunks(body):
        seen.append((len(body["prompt"]), body["max_tokens"]))
        for _ in range(body["max_tokens"] - 1 - shortfall):
            await asyncio.sleep(0.01 if body["max_tokens"] > 1000 else 0)
            yield chunk()
        yield chunk("length")
        yield {"choices": [], "usage": {"completion_tokens": body["max_tokens"] - shortfall}}

    monkeypatch.setattr(presets, "_CALM_SECONDS", 0.6)
    async with scripted_server(stream_chunks) as client:
        assert "gap_p99_ms" in await presets.best_of(client, "single", 2)
        assert (await presets.best_of(client, "mixed", 1))["calm_gap_p50_ms"] > 5
        assert seen == [(128, 128)] * 8 + [(32, 3000)] * 8 + [(2048, 1)] * 4
        shortfall = 1
        with pytest.raises(StartupError, match="fewer tokens"):
            await presets.best_of(client, "single", 1)


async def test_a_preset_is_refused_if_its_tokens_cannot_be_counted():
    async def stream_chunks(body):
        yield chunk("length")

    async with scripted_server(stream_chunks) as client:
        with pytest.raises(StartupError, match="sends no usage"):
            await presets.best_of(client, "single", 1)


@pytest.mark.exhaustive
def test_tuning_finds_better_settings_and_writes_them_for_up_and_for_helm(bench, pytestconfig, tmp_path):
    costs = {"model": pytestconfig.rootpath / "benchmarks/llama-8b", "gpu": "H100", "block_size": 128}
    load = {"num_prompts": 300, "input_len": 16, "output_len": 600, "request_rate": 1000, "slo_ttft_ms": 500}
    files = {"output_config": tmp_path / "baton.yaml", "output_values": tmp_path / "values.yaml"}
    first, best = bench("tune", nodes=1, max_num_seqs=256, **costs, **load, **files)["results"]
    assert first["percent_in_slo"] < 90
    assert best["percent_in_slo"] == 100
    assert best["max_num_seqs"] == 512
    up = load_settings(UpSettings, {}, {}, str(files["output_config"]), KNOWN_SETTINGS)
    assert up.max_num_seqs == 512
    assert up.prefill == 0
    assert up.decode == 1
    assert up.slo_ttft_ms == 500
    values = yaml.safe_load(files["output_values"].read_text())
    assert values["flags"]["max-num-seqs"] == 512
    assert values["prefill"] == {"replicas": 0}
    assert values["slo"] == {"ttftMs": 500}
