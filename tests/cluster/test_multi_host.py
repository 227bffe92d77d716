"""Nodes that span two hosts, each of which is a network namespace."""

import contextlib
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton import LLM
from tests.support.cluster import Cluster, wait_until
from tests.support.models import FAMILIES, random_prompt, save_tiny_model
from tests.support.network import BRIDGE_ADDRESS, Network, own_network_namespace
from tests.support.results import undisturbed
from tests.support.workload import join_stream

SEEDED = {"seed": 3, "max_tokens": 6, "ignore_eos": True}
LONG = SEEDED | {"max_tokens": 600}
HOSTS = ("first", "second")


class TwoHosts(Cluster):
    """Its router and its plain nodes run beside the bridge that joins the two hosts."""

    def __init__(self, folder, model, network):
        super().__init__(folder, model)
        self.network = network

    def start_host(self, role, node_rank, **settings):
        name = HOSTS[node_rank]
        group = {"nnodes": 2, "node_rank": node_rank, "master_addr": self.network.settings(HOSTS[0])["host"]}
        return self.start(role, name, **self.network.settings(name) | group | settings)

    def start_group(self, role, **settings):
        return [self.start_host(role, node_rank, **settings) for node_rank in range(2)]

    def start_plain(self, role, name):
        return self.start(role, name, cold=True, host=BRIDGE_ADDRESS)


@pytest.fixture
def two_hosts(tmp_path):
    """A function that takes a model, and returns a cluster and its router's client."""
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(own_network_namespace())
        network = cleanup.enter_context(Network(HOSTS))

        def make(model):
            cluster = cleanup.enter_context(TwoHosts(tmp_path, model, network))
            return cluster, cluster.router(cold=True)

        yield make


def assert_hand_offs_are_exact(api, llm, prompts):
    with api.counting() as rise, ThreadPoolExecutor(len(prompts)) as threads:
        outputs = list(threads.map(lambda prompt: api.generate(prompt, placement="remote", **SEEDED), prompts))
    assert outputs == [undisturbed(llm, prompt, **SEEDED) for prompt in prompts]
    num_blocks = sum((len(prompt) - 1) // 16 for prompt in prompts)
    assert sum(node["blocks_from_prefill"] for node in rise.values()) == num_blocks
    assert not any(node["kv_fetch_failures"] for node in rise.values())


@pytest.mark.parametrize(("role", "other_role"), [("prefill", "decode"), ("decode", "prefill")])
def test_the_real_model_on_two_hosts_hands_off_with_a_plain_node(two_hosts, real_model, role, other_role):
    cluster, api = two_hosts(real_model)
    cluster.start_group(role, pipeline_parallel_size=2)
    cluster.start_plain(other_role, "plain")
    llm = LLM(real_model, kv_cache_size="16MiB")
    api.wait_for_nodes("first", "plain")
    assert_hand_offs_are_exact(api, llm, [random_prompt(100)])
    assert {name: node["nnodes"] for name, node in api.nodes().items()} == {"first": 2, "plain": 1}


@pytest.mark.parametrize(("role", "other_role"), [("prefill", "decode"), ("decode", "prefill")])
def test_deepseek_with_wide_expert_parallelism_hands_off_with_a_plain_node(two_hosts, tmp_path, role, other_role):
    model = save_tiny_model(tmp_path / "model", **FAMILIES["DeepseekV3"])
    cluster, api = two_hosts(model)
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}
    cluster.start_host(role, 0, **sizes)
    cluster.start_host(role, 1, host="0.0.0.0", **sizes)
    cluster.start_plain(other_role, "plain")
    llm = LLM(model, kv_cache_size="16MiB")
    api.wait_for_nodes("first", "first-dp1", "plain")

    def have_both_ranks_moved_kv():
        assert_hand_offs_are_exact(api, llm, [random_prompt(100) for _ in range(4)])
        return all(node["kv_bytes_sent"] + node["kv_bytes_received"] for node in api.nodes().values())

    wait_until(have_both_ranks_moved_kv)
    assert "differs" not in cluster.processes["router"].log


def test_a_group_that_loses_a_host_or_a_link_exits_and_forms_again_and_no_token_changes(two_hosts, tiny_model, llm):
    cluster, api = two_hosts(tiny_model)
    faults = [
        (lambda hosts: hosts[1].kill(), "Host 1 at 10.99.0.3 has hung up."),
        (lambda hosts: hosts[0].kill(), "Host 0 at 10.99.0.2:29501 has hung up."),
        (lambda hosts: cluster.network.connect("second", False), "has not answered for 5 s."),
    ]
    spare = cluster.start_plain("decode", "spare")
    prompts = [random_prompt(50) for _ in range(3)]
    expected = [undisturbed(llm, prompt, **LONG) for prompt in prompts]
    api.wait_for_nodes("spare")
    for fault, message in faults:
        spare.signal(signal.SIGSTOP)
        hosts = cluster.start_group("decode", tensor_parallel_size=2)
        wait_until(lambda: api.ready_nodes() == {"first"}, 120)
        with contextlib.ExitStack() as stack:
            body = {"logprobs": 0, "return_token_ids": True, **LONG}
            responses = [stack.enter_context(api.stream(prompt=prompt, **body)) for prompt in prompts]
            events = [[next(response.events)] for response in responses]
            assert api.nodes()["first"]["running"] == len(prompts)
            spare.signal(signal.SIGCONT)
            fault(hosts)
            deadline = time.monotonic() + 15
            assert {host.wait(deadline - time.monotonic()) for host in hosts} <= {1, -signal.SIGKILL}
            joined = [
                join_stream([*first, *response.events]) for first, response in zip(events, responses, strict=True)
            ]
        assert joined == expected
        assert all(message in host.log for host in hosts if host.wait() == 1)


def test_a_host_can_be_replaced_until_all_have_joined_and_then_all_notice_a_frozen_one(two_hosts, tmp_path):
    cluster, api = two_hosts(save_tiny_model(tmp_path / "model", num_hidden_layers=3))
    group = {"nnodes": 3, "pipeline_parallel_size": 3, "master_addr": "10.99.0.2"}
    on_second_host = cluster.network.settings("second") | group
    leader = cluster.start("decode", "first", **cluster.network.settings("first") | group)
    early = cluster.start("decode", "early", node_rank=1, **on_second_host)
    early.wait_for_log("Joined as host 1 of 3.")
    early.kill()
    leader.wait_for_log("Waiting for it to join again.")
    followers = [cluster.start("decode", f"host-{rank}", node_rank=rank, **on_second_host) for rank in (1, 2)]
    api.wait_for_nodes("first")
    leader.signal(signal.SIGSTOP)
    assert [follower.wait(20) for follower in followers] == [1, 1]
    assert all("has not answered for 5 s." in follower.log for follower in followers)
    leader.kill()


def test_a_group_admits_only_its_like_and_drains_when_any_host_is_told_to(two_hosts, tiny_model, llm, tmp_path):
    cluster, api = two_hosts(tiny_model)
    sizes = {"tensor_parallel_size": 2, "swap_space": "1MiB"}
    leader = cluster.start_host("decode", 0, advertise_host="10.99.0.2", **sizes)
    leader.wait_for_log("Waiting at 10.99.0.2:29501 for the hosts with --node-rank 1.")
    with socket.create_connection(("10.99.0.2", 29501)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n" * 20)
        leader.wait_for_log("Refused 10.99.0.1, which does not hold the cluster token.")
    for change, message in [
        ({"cluster_token": "another"}, "holds another cluster token."),
        ({"advertise_host": "10.99.0.2"}, "--advertise-host is 10.99.0.2 on both, and each needs its own"),
        ({"block_size": 32}, "refuses this one, as --block-size is 16 on host 0, and 32 on the host"),
        ({"model": save_tiny_model(tmp_path / "other", seed=1)}, "refuses this one, as the weights' digest is"),
    ]:
        misfit = cluster.start_host("decode", 1, **sizes | change)
        assert misfit.wait(60) == 1
        assert message in misfit.log
    follower = cluster.start_host("decode", 1, **sizes)
    api.wait_for_nodes("first")
    params = SEEDED | {"max_tokens": 200}
    with api.stream(prompt=[5], logprobs=0, return_token_ids=True, **params) as response:
        events = [next(response.events)]
        follower.signal(signal.SIGTERM)
        events += response.events
    assert join_stream(events) == undisturbed(llm, [5], **params)
    assert (leader.wait(), follower.wait()) == (0, 0)
