"""Placement and admission on real processes, and how they show in logs, metrics and traces."""

import collections
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import Cluster, run_baton, wait_until
from tests.support.models import BLOCK_BYTES, random_prompt

SLOW = {"STEP_SECONDS": "0.02"}
# On a busy machine two nodes measure different step times, so these report fixed ones.
EQUAL = SLOW | {"FIXED_COSTS": "1"}
ENDLESS = {"max_tokens": 500, "ignore_eos": True}


class _Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        for resource in export.resource_spans:
            for scope in resource.scope_spans:
                self.server.spans += scope.spans
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def pair(tiny_model, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pair"), tiny_model) as cluster:
        cluster.node_settings = {"kv_cache_size": 1000 * BLOCK_BYTES}
        for name in "AB":
            cluster.start("decode", name, EQUAL, faulty=True)
        cluster.api = cluster.router()
        cluster.api.wait_for_nodes("A", "B")
        yield cluster


@pytest.fixture(scope="module")
def traced(tiny_model, tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Collector) as collector:
        collector.spans = []
        threading.Thread(target=collector.serve_forever, args=(0.02,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{collector.server_port}/v1/traces"
        with Cluster(tmp_path_factory.mktemp("watched"), tiny_model, otlp_traces_endpoint=endpoint) as cluster:
            for role in ("prefill", "decode"):
                cluster.start(role, role, SLOW, faulty=True, max_num_batched_tokens=64)
            cluster.api = cluster.router(log_format="json", slo_ttft_ms=7000, slo_tpot_ms=900)
            cluster.spans = collector.spans
            cluster.api.wait_for_nodes("prefill", "decode")
            yield cluster
        collector.shutdown()


def burst(api, prompts):
    """Runs the prompts at once, and returns how many went to each node."""
    with contextlib.ExitStack() as streams:
        responses = [streams.enter_context(api.stream(prompt=prompt, **ENDLESS)) for prompt in prompts]
        shares = collections.Counter(response.headers["x-baton-decode-node"] for response in responses)
        for response in responses:
            next(response.events)
    api.wait_until_idle()
    return sorted(shares.values())


def test_a_prefill_node_is_tried_however_slow_its_calibration_was(cluster):
    cluster.start("prefill", "prefill", {"FIXED_COSTS": "20"}, faulty=True)
    cluster.start("decode", "decode", EQUAL, faulty=True)
    api = cluster.router()
    api.wait_for_nodes("prefill", "decode")
    with api.stream(prompt=[5], n=8, **ENDLESS) as running, api.counting() as rise:
        next(running.events)
        api.complete(random_prompt(1500), max_tokens=1)
    assert rise["prefill"]["prompt_tokens_computed"] > 1400


def restart(pair, name):
    port = pair.api.nodes()[name]["address"].rpartition(":")[2]
    pair.processes[name].kill()
    node = pair.start("decode", name, EQUAL, faulty=True, port=port)
    wait_until(lambda: pair.api.nodes().get(name, {}).get("workers") == [node.pid])


def samples(api):
    """Returns each metric's value, keyed by its name and the values of its own labels."""
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    values = {}
    for family in families:
        for sample in family.samples:
            names = [name for name in sorted(sample.labels) if not name.startswith(("cluster", "baton_", "model_"))]
            values[sample.name, *(sample.labels[name] for name in names)] = sample.value
    return values


def test_a_burst_is_shared_evenly_even_after_abandoned_requests_and_a_restart(pair):
    assert burst(pair.api, [random_prompt(200) for _ in range(16)]) in ([8, 8], [7, 9])
    for connection in [pair.api.open_raw(prompt=random_prompt(100), stream=True, **ENDLESS) for _ in range(100)]:
        connection.close()
    restart(pair, "A")
    pair.api.wait_until_idle()
    assert burst(pair.api, [random_prompt(200) for _ in range(16)]) in ([8, 8], [7, 9])


def test_a_hot_prefix_spreads_and_a_restarted_node_is_not_expected_to_have_it(pair):
    prefix = random_prompt(500)
    first = pair.api.post(prompt=prefix).headers["x-baton-decode-node"]
    (other,) = {"A", "B"} - {first}
    with pair.api.counting() as rise:
        assert len(burst(pair.api, [prefix + random_prompt(20) for _ in range(16)])) == 2
    assert rise[other]["blocks_from_peer"] >= 31
    restart(pair, first)
    assert pair.api.post(prompt=prefix, max_tokens=1).headers["x-baton-decode-node"] == other


def test_a_request_that_would_miss_gets_429_before_any_work(traced):
    api = traced.api
    before = samples(traced.api)
    with api.counting() as rise:
        late = api.post(prompt=random_prompt(3000), stream=True, headers={"x-baton-slo-ttft-ms": "100"})
        slow = api.post(prompt="a", headers={"x-baton-slo-tpot-ms": "1"})
        partly_late = api.post(prompt=[[5], random_prompt(30000)], headers={"x-baton-slo-ttft-ms": "2000"})
        api.wait_until_idle()
    refusals = [(r.status_code, r.json()["error"]["code"]) for r in (late, slow, partly_late)]
    assert refusals == [(429, "ttft_slo"), (429, "tpot_slo"), (429, "ttft_slo")]
    assert int(late.headers["retry-after"]) >= 1
    assert [node["prompt_tokens_computed"] for node in rise.values()] == [0, 0]
    assert samples(api)["baton_slo_requests_total", "shed"] == before["baton_slo_requests_total", "shed"] + 3
    for bad in ("0", "-5", "soon", "nan", "inf"):
        assert api.post(prompt="a", headers={"x-baton-slo-ttft-ms": bad}).status_code == 400


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one(traced):
    # Its predicted time rests on a few timed steps, and their noise must not get it shed.
    loose_slo = {"x-baton-slo-ttft-ms": "600000"}
    with traced.api.stream(prompt=random_prompt(4000), placement="remote", max_tokens=1, headers=loose_slo) as long:
        wait_until(lambda: traced.api.nodes()["prefill"]["running"])
        traced.api.complete(random_prompt(40), placement="remote", max_tokens=1)
        assert traced.api.nodes()["prefill"]["running"] == 1
        assert list(long.events)[-1] == "[DONE]"


def test_a_request_shows_in_the_log_the_metrics_and_one_trace(traced):
    api = traced.api
    trace = "ab" * 16
    api.wait_until_idle()
    before = samples(api)
    headers = {"x-request-id": "seen", "traceparent": f"00-{trace}-{'cd' * 8}-01"}
    api.complete(random_prompt(200), placement="remote", max_tokens=5, ignore_eos=True, headers=headers)
    line = json.loads(traced.processes["router"].wait_for_log(r'\{.*"id": "seen".*')[0])
    assert line["plan"] == "remote"
    assert line["why"] == "asked_remote"
    assert line["prefill"] == "prefill"
    assert line["decode"] == "decode"
    assert sum(line[f"{part}_ms"] for part in ("queue", "prefill", "transfer", "decode")) == pytest.approx(
        line["ms"], abs=20
    )
    assert line["prefill_ms"] >= 4 * 20
    assert line["decode_ms"] >= 3 * 20
    assert line["predicted_ttft_ms"] >= 4 * 20

    api.nodes()
    rise = {key: value - before.get(key, 0) for key, value in samples(api).items()}
    expected = {
        ("baton_slo_requests_total", "met"): 1,
        ("baton_goodput_tokens_total",): 5,
        ("baton_placements_total", "remote"): 1,
        ("baton_time_to_first_token_seconds_bucket", "7.0"): 1,
        ("baton_time_per_output_token_seconds_bucket", "0.9"): 1,
        ("baton_inter_token_latency_seconds_count",): 4,
        ("baton_ttft_prediction_error_ratio_count",): 1,
        ("baton_node_cache_hit_blocks_total", "decode", "decode", "prefill"): 12,
        ("baton_node_step_seconds_count", "decode", "decode"): 5,
    }
    assert {key: rise[key] for key in expected} == expected

    def ours():
        spans = {span.name: span for span in traced.spans if span.trace_id.hex() == trace}
        return spans if len(spans) == 3 else None

    spans = wait_until(ours, 10)
    parents = [spans[name].parent_span_id for name in ("request", "decode", "prefill")]
    assert parents == [b"\xcd" * 8, spans["request"].span_id, spans["decode"].span_id]


def test_the_simulator_takes_its_costs_from_a_running_cluster(traced):
    result = run_baton(
        "simulate", "--costs", traced.api.url, "--num-prompts", 20, "--request-rate", 0.1, "--input-len", 64
    )
    assert 20 <= float(result.stdout.partition("Time per output token   p50 ")[2].partition(",")[0]) < 200, (
        result.stderr
    )
