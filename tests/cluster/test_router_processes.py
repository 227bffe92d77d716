"""`--api-server-count` runs several router processes that behave as one server."""

import contextlib
import signal
import socket

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from router.autoscaler.config import PlannerSettings
from router.autoscaler.routers import Routers
from tests.support.cluster import Api, baton_up, router_processes, run_baton, wait_until

NEW_CONNECTION = {"connection": "close"}


def series(api, name):
    families = text_string_to_metric_families(api.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def by_process(api, name):
    return {sample.labels["api_server"]: sample.value for sample in series(api, name)}


@contextlib.contextmanager
def frozen(process):
    """A frozen router process accepts nothing, so new connections reach the other one."""
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


def is_refused(url):
    url = httpx.URL(url)
    try:
        socket.create_connection((url.host, url.port), timeout=5).close()
    except ConnectionError:
        return True
    return False


def test_two_processes_share_metrics_cover_for_each_other_and_drain(tiny_model, tmp_path):
    with baton_up(tmp_path, tiny_model, prefill=0, api_server_count=2) as (launcher, first_api):
        api = Api(first_api.url, NEW_CONNECTION)
        wait_until(lambda: len(by_process(api, "baton_offered_prompts_total")) == 2)
        for num_requests, other in enumerate(router_processes(launcher, api), start=1):
            with frozen(other):
                for _ in range(num_requests):
                    api.complete([5], max_tokens=1)
                assert list(by_process(api, "baton_offered_prompts_total").values()) == [num_requests]
        wait_until(lambda: sorted(by_process(api, "baton_offered_prompts_total").values()) == [1, 2])
        assert len(series(api, "baton_node_blocks_total")) == 1
        counters = Routers(PlannerSettings(url=api.url)).read().counters
        assert sorted(load.prompts for load in counters.values()) == [1, 2]

        doomed = router_processes(launcher, api)[0]
        doomed.kill()
        launcher.wait_for_log(r"Restarting router-\d")

        def both_serve():
            api.complete([5], max_tokens=1)
            return len(by_process(api, "baton_offered_prompts_total")) == 2

        wait_until(both_serve, interval=0.1)

        with contextlib.ExitStack() as stack:
            streams = []
            for other in router_processes(launcher, api):
                with frozen(other):
                    streams.append(stack.enter_context(api.stream(prompt=[5], max_tokens=1500, ignore_eos=True)))
            # The streams cannot end while their node is frozen, so the refusal comes during the drain.
            node = psutil.Process(api.nodes()["decode-0"]["pid"])
            with frozen(node):
                launcher.signal(signal.SIGTERM)
                wait_until(lambda: is_refused(api.url), 10)
            for response in streams:
                *chunks, done = response.events
                assert chunks[-1]["choices"][0]["finish_reason"] == "length"
                assert done == "[DONE]"
        assert launcher.wait() == 0


def test_baton_router_supervises_its_processes_with_no_node_and_reports_a_failed_start_once(cluster, tmp_path):
    api = cluster.router(api_server_count=2)
    launcher = cluster.processes["router"]
    wait_until(lambda: len(by_process(api, "baton_offered_prompts_total")) == 2)
    assert api.http.get("/health").status_code == 503

    taken = run_baton("router", "--api-server-count", 2, "--port", httpx.URL(api.url).port)
    assert taken.stderr.startswith("baton: error: Port")
    directory = (tmp_path / "other").as_uri()
    missing = run_baton("router", tmp_path / "missing", "--api-server-count", 2, "--port", 0, "--directory", directory)
    assert missing.returncode == 1
    assert len(missing.stderr.splitlines()) == 1

    router_processes(launcher, api)[0].kill()
    launcher.wait_for_log(r"Restarting router-\d")
    children = router_processes(launcher, api)
    launcher.signal(signal.SIGTERM)
    assert launcher.wait() == 0
    assert not any(child.is_running() for child in children)
