"""The metrics that have vLLM's names, as a live Prometheus reads them, and each node's own port."""

import contextlib
import json
import math
import subprocess

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import free_port, wait_until
from tests.support.models import lora_modules, random_prompt

LATENCIES = (
    *("e2e_request_latency_seconds", "inter_token_latency_seconds"),
    *("request_time_per_output_token_seconds", "time_to_first_token_seconds"),
)
SUMS = (
    *("request_queue_time_seconds", "request_prefill_time_seconds", "request_decode_time_seconds"),
    "request_max_num_generation_tokens",
)


def dashboard_queries():
    """These read each series that vLLM's Grafana dashboard does, in the way that it does."""
    model = '{model_name="tiny"}'
    for name in LATENCIES:
        yield f"histogram_quantile(0.99, sum by(le) (rate(vllm:{name}_bucket{model}[1m])))"
        yield f"rate(vllm:{name}_sum{model}[1m]) / rate(vllm:{name}_count{model}[1m])"
    for kind in ("prompt", "generation"):
        yield f"rate(vllm:{kind}_tokens_total{model}[1m])"
        yield f"sum by(le) (increase(vllm:request_{kind}_tokens_bucket{model}[1m]))"
    yield from (f"rate(vllm:{name}_sum{model}[1m])" for name in SUMS)
    yield from (
        f"vllm:{name}{model}" for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    )
    yield f"sum by(finished_reason) (increase(vllm:request_success_total{model}[1m]))"


@contextlib.contextmanager
def prometheus(folder, target_urls):
    """Yields a function that returns a query's values."""
    targets = [url.removeprefix("http://") for url in target_urls]
    job = {"job_name": "baton", "scrape_interval": "500ms", "static_configs": [{"targets": targets}]}
    (folder / "prometheus.yaml").write_text(json.dumps({"scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/series"]

    def query(text):
        with contextlib.suppress(httpx.HTTPError):
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": text}).raise_for_status()
            return [float(each["value"][1]) for each in reply.json()["data"]["result"]]
        return []

    with subprocess.Popen(["prometheus", *flags, f"--web.listen-address={address}"]) as process:
        try:
            wait_until(lambda: query("up") == [1] * len(targets), interval=0.2)
            yield query
        finally:
            process.kill()


def samples(url, name):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def test_vllms_queries_return_data_and_the_series_of_routers_add_up(cluster, adapters, tmp_path):
    settings = {"served_model_name": "tiny", "lora_modules": lora_modules(adapters)}
    metrics_port = free_port()
    node_settings = {"max_num_seqs": 2, "metrics_port": metrics_port, "faulty": True, "env": {"STEP_SECONDS": "0.03"}}
    cluster.start("decode", "decode", **settings, **node_settings)
    one, two = cluster.router("one", **settings), cluster.router("two", api_server_count=2, **settings)
    for api in (one, two):
        api.wait_for_nodes("decode")
    with prometheus(tmp_path, [one.url, two.url]) as query:
        wait_until(lambda: min(query("count_over_time(up[1m])")) >= 2, interval=0.2)
        for api in (one, two):
            api.complete(random_prompt(30), n=2, max_tokens=5, ignore_eos=True)
        wait_until(lambda: query('sum(vllm:request_success_total{finished_reason="length"})') == [4], interval=0.2)
        assert [text for text in dashboard_queries() if not any(map(math.isfinite, query(text)))] == []
        assert query("sum(vllm:request_generation_tokens_sum)") == query("sum(vllm:generation_tokens_total)") == [20]
        assert query("sum(vllm:prompt_tokens_total)") == [60]

        long = {"prompt": "Hello", "max_tokens": 3000, "ignore_eos": True}
        with one.stream(model="red", n=2, **long) as first:
            next(first.events)
            with two.stream(n=2, **long):
                wait_until(lambda: query("sum(vllm:num_requests_waiting)") == [2], interval=0.2)
                # Prometheus scrapes the two routers at different times.
                wait_until(lambda: query("sum(vllm:num_requests_running)") == [2], interval=0.2)
                wait_until(lambda: 0 < max(query("vllm:kv_cache_usage_perc")) < 1, interval=0.2)
                (lora_info,) = samples(one.url, "vllm:lora_requests_info")
                assert (lora_info.labels["running_lora_adapters"], lora_info.labels["max_lora"]) == ("red", "3")
                node_url = f"http://127.0.0.1:{metrics_port}"
                for name in ("vllm:num_requests_waiting", "baton_node_running"):
                    (sample,) = samples(node_url, name)
                    assert (sample.labels["model_name"], sample.value) == ("tiny", 2)
        wait_until(lambda: query('sum(vllm:request_success_total{finished_reason="abort"})')[0] >= 2, interval=0.2)
    assert one.nodes()["decode"]["metrics_port"] == metrics_port
    assert samples(one.url, "vllm:cache_config_info")[0].labels["block_size"] == "16"


def test_a_metrics_port_that_is_taken_is_named(cluster):
    api = cluster.router()
    cluster.start("decode", "node", metrics_port=httpx.URL(api.url).port).wait_for_log(
        "choose another with --metrics-port"
    )
