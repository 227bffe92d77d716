"""Data-parallel ranks that share their experts, on one host."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from baton import LLM
from tests.support.cluster import Cluster, baton_up, wait_until
from tests.support.experts import save_skewed_deepseek
from tests.support.faulty_workers import FAILS_IN_A_WORKER
from tests.support.models import random_prompt
from tests.support.results import undisturbed
from tests.support.workload import join_stream

SEEDED = {"seed": 3, "max_tokens": 12, "ignore_eos": True}
TWO_RANKS = {"data_parallel_size": 2, "enable_expert_parallel": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_skewed_deepseek(tmp_path_factory.mktemp("skewed"))


@pytest.fixture(scope="module")
def single(model):
    return LLM(model, kv_cache_size="16MiB")


def assert_a_crowd_is_exact(api, single, num_prompts=8):
    prompts = [random_prompt(5 + 7 * index) for index in range(num_prompts)]
    with ThreadPoolExecutor(num_prompts) as threads:
        outputs = list(threads.map(lambda prompt: api.generate(prompt, **SEEDED), prompts))
    assert outputs == [undisturbed(single, prompt, **SEEDED) for prompt in prompts]


def node_for(api, prompt):
    return api.post(prompt=prompt, max_tokens=1).headers["x-baton-decode-node"]


def test_four_ranks_share_requests_by_prefix_and_load_balance_their_experts_and_sleep(model, single, tmp_path):
    settings = TWO_RANKS | {"data_parallel_size": 4, "enable_eplb": True, "eplb_step_interval": 30}
    with baton_up(tmp_path, model, prefill=0, **settings) as (launcher, api):
        nodes = api.nodes()
        assert list(nodes) == ["decode-0", "decode-0-dp1", "decode-0-dp2", "decode-0-dp3"]
        assert [node["data_parallel_rank"] for node in nodes.values()] == [0, 1, 2, 3]
        assert len({node["data_parallel_group"] for node in nodes.values()}) == 1

        def imbalance_after_more_work():
            assert_a_crowd_is_exact(api, single, num_prompts=16)
            return api.nodes()["decode-0"]["expert_imbalance"]

        wait_until(lambda: (imbalance_after_more_work() or 2) < 1.2)
        assert all(node["prompt_tokens_computed"] and node["experts_moved"] for node in api.nodes().values())
        assert api.http.get("/metrics").text.count("baton_node_expert_imbalance{") == 4

        for prefix in (random_prompt(400), random_prompt(400)):
            assert len({node_for(api, prefix + random_prompt(3)) for _ in range(4)}) == 1

        api.wait_until_idle()
        workers = [psutil.Process(pid) for node in nodes.values() for pid in node["workers"]]
        before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        time.sleep(1)
        # Workers that went on stepping would take all the CPU time that they could get.
        assert sum(sum(worker.cpu_times()[:2]) for worker in workers) - before < 0.3
        descendants = psutil.Process(launcher.pid).children(recursive=True)
    assert psutil.wait_procs(descendants, timeout=5)[1] == []
    assert "error" not in launcher.log


def test_ranks_with_pipeline_stages_and_quantised_experts_are_exact_and_drain_together(model, tmp_path):
    with Cluster(tmp_path, model) as cluster:
        settings = TWO_RANKS | {"pipeline_parallel_size": 2, "enable_eplb": True, "eplb_step_interval": 5}
        node = cluster.start("decode", "decode", max_num_batched_tokens=16, quantization="int8", **settings)
        api = cluster.router()
        single = LLM(model, kv_cache_size="16MiB", quantization="int8")
        api.wait_for_nodes("decode", "decode-dp1")
        assert_a_crowd_is_exact(api, single)
        long = SEEDED | {"max_tokens": 150}
        with api.stream(prompt=[5], logprobs=0, return_token_ids=True, **long) as response:
            events = [next(response.events)]
            node.signal(signal.SIGTERM)
            events += response.events
        assert join_stream(events) == undisturbed(single, [5], **long)
        assert node.wait() == 0
        assert "error" not in node.log
        assert node.log.count("Draining.") == 2


def test_an_error_in_one_worker_fails_only_its_request(model, single, tmp_path):
    with Cluster(tmp_path, model) as cluster:
        causes = (
            "no room for the test's prompt",
            "no room for so many rows",
            "a worker of another data-parallel rank failed",
        )
        cluster.expected_exceptions = {
            f"{kind}: {cause}" for kind in ("MemoryError", "RuntimeError") for cause in causes
        }
        settings = TWO_RANKS | {"enable_eplb": True, "eplb_step_interval": 5}
        cluster.start("decode", "decode", {"FAULTY_RANK": "1"}, faulty=True, **settings)
        api = cluster.router()
        api.wait_for_nodes("decode", "decode-dp1")
        long = SEEDED | {"max_tokens": 600}
        prompts = [random_prompt(20) for _ in range(4)]
        with ThreadPoolExecutor(8) as threads:
            innocent = [threads.submit(api.generate, prompt, **long) for prompt in prompts]
            wait_until(lambda: all(node["running"] for node in api.nodes().values()))

            def fails():
                response = api.post(prompt=[FAILS_IN_A_WORKER, *random_prompt(3)], max_tokens=50, ignore_eos=True)
                return response.status_code == 500 and response.text

            assert "no room for the test's prompt" in wait_until(fails)
            # Each long prompt overloads the second rank's experts, and at least one comes from the first rank.
            cluster.switch("decode", "crowded").touch()
            long_prompts = [random_prompt(300) for _ in range(4)]
            failures = list(threads.map(lambda prompt: api.post(prompt=prompt, max_tokens=1), long_prompts))
            assert [response.status_code for response in failures] == [500] * 4
            assert any(causes[2] in response.text for response in failures)
            cluster.switch("decode", "crowded").unlink()
        assert [each.result() for each in innocent] == [undisturbed(single, prompt, **long) for prompt in prompts]
        assert "failovers=" not in cluster.processes["router"].log
        assert_a_crowd_is_exact(api, single)


def test_the_loss_of_one_rank_ends_them_all_and_counts_as_one_failover(model, single, tmp_path):
    with Cluster(tmp_path, model) as cluster:
        node = cluster.start("decode", "decode", **TWO_RANKS)
        api = cluster.router(max_failovers=2)
        api.wait_for_nodes("decode", "decode-dp1")
        descendants = psutil.Process(node.pid).children(recursive=True)
        long = SEEDED | {"max_tokens": 600}
        with api.stream(prompt=[5], logprobs=0, return_token_ids=True, **long) as response:
            events = [next(response.events)]
            pid = api.nodes()["decode-dp1"]["pid"]
            os.kill(pid, signal.SIGKILL)
            cluster.start("decode", "spare")
            events += response.events
        assert join_stream(events) == undisturbed(single, [5], **long)
        assert node.wait(10) == 1
        assert f"baton: error: Data-parallel rank 1 (pid {pid}) was ended by SIGKILL." in node.log
        assert psutil.wait_procs(descendants, timeout=5)[1] == []


@pytest.mark.parametrize("frozen", ["Data-parallel rank 1", "Worker 1"])
def test_a_process_that_freezes_in_an_idle_group_is_named_and_ends_them_all(model, tmp_path, frozen):
    with Cluster(tmp_path, model) as cluster:
        node = cluster.start("decode", "decode", **TWO_RANKS)
        api = cluster.router()
        api.wait_for_nodes("decode", "decode-dp1")
        rank = api.nodes()["decode-dp1"]
        pid = rank["workers"][0] if frozen == "Worker 1" else rank["pid"]
        os.kill(pid, signal.SIGSTOP)
        assert node.wait(20) == 1
        assert node.log.splitlines()[-1] == f"baton: error: {frozen} (pid {pid}) has not answered for 5 s."
