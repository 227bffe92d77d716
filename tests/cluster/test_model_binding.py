"""A router's model name stands for one set of weights, also while the model is changed."""

import contextlib
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from baton import LLM, SamplingParams
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.rpc import credentials
from tests.support.cluster import NOT_SERVING, SERVING, Cluster, free_port, probes, run_baton, wait_until
from tests.support.hub import COMMIT, serve_hub
from tests.support.models import lora_modules, save_tiny_model
from tests.support.redis_server import RedisServer
from tests.support.results import chosen, undisturbed
from tests.support.workload import join_stream

SEEDED = {"seed": 3, "max_tokens": 30, "ignore_eos": True}
PROMPT = list(range(100, 140))
QUICK_ROLLOUT = {"ROUTER_MEMORY_SECONDS": "3", "STEP_SECONDS": "0.01"}


@pytest.fixture(scope="module")
def other_model(tiny_model, tmp_path_factory):
    """A model that differs from the tiny model only in its weights."""
    folder = save_tiny_model(tmp_path_factory.mktemp("other"), seed=1)
    for name in ("config.json", "tokenizer.json"):
        assert (folder / name).read_bytes() == (tiny_model / name).read_bytes()
    return folder


@pytest.fixture(scope="module")
def outputs(llm, other_model):
    other = LLM(other_model, kv_cache_size="16MiB")
    both = {"old": undisturbed(llm, PROMPT, **SEEDED), "new": undisturbed(other, PROMPT, **SEEDED)}
    assert both["old"] != both["new"]
    return both


def states(api):
    return {name: node["state"] for name, node in api.nodes().items()}


def is_ready(api):
    return api.http.get("/readyz").is_success


def test_other_weights_never_serve_whatever_freezes_dies_or_restarts(tiny_model, other_model, outputs, tmp_path):
    with RedisServer() as redis, Cluster(tmp_path, tiny_model, directory=redis.url, cluster_token="token") as cluster:
        ours = cluster.start("decode", "ours", model=shutil.copytree(tiny_model, tmp_path / "copy"))
        cluster.start("decode", "stray", model=other_model)
        api = cluster.router(failover_timeout=1)
        wait_until(lambda: states(api) == {"ours": "ready", "stray": "excluded"})
        assert [api.generate(PROMPT, **SEEDED) for _ in range(3)] == [outputs["old"]] * 3
        assert f"its weights ({other_model}" in api.nodes()["stray"]["reason"]
        assert "stray is excluded, as its weights" in run_baton("status", "--url", api.url).stdout
        metrics = api.http.get("/metrics").text
        assert 'node="stray",reason="weights",role="decode"} 1.0' in metrics
        assert 'role="decode",state="excluded"} 1.0' in metrics
        assert 'role="decode",state="ready"} 1.0' in metrics

        # The first request is placed on the frozen node, and the second comes once the router has noticed.
        ours.signal(signal.SIGSTOP)
        assert [api.post(prompt=PROMPT).status_code for _ in range(2)] == [503, 503]

        ours.kill()
        cluster.processes["router"].kill()
        redis.kill()
        redis.start()
        api = cluster.router(failover_timeout=1)
        wait_until(lambda: states(api) == {"stray": "excluded"})
        assert api.post(prompt=PROMPT).status_code == 503
        assert not is_ready(api)

        # A call that is meant for a node that had this address before is refused.
        with grpc.insecure_channel(api.nodes()["stray"]["address"], [("grpc.enable_http_proxy", 0)]) as channel:
            call = pb_grpc.DecodeStub(channel).Generate(iter([pb.Command()]), metadata=credentials("token", "earlier"))
            with pytest.raises(grpc.RpcError, match="another node has taken its address"):
                list(call)


def test_later_processes_take_the_clusters_commit_after_the_branch_has_moved(
    tiny_model, other_model, outputs, tmp_path
):
    with serve_hub(tiny_model, tmp_path) as hub, Cluster(tmp_path, "open/tiny") as cluster:

        def own_cache(name):
            return hub.env | {"HF_HOME": str(tmp_path / name), "HF_HUB_CACHE": str(tmp_path / name)}

        api = cluster.router(env=own_cache("router"))
        assert "model.safetensors" not in hub.fetched
        moved = hub.push(other_model)
        cluster.start("decode", "later", own_cache("later"))
        cluster.start("decode", "named", own_cache("named"), revision=moved)
        wait_until(lambda: states(api) == {"later": "ready", "named": "excluded"})
        assert {name: node["commit"] for name, node in api.nodes().items()} == {"later": COMMIT, "named": moved}
        assert api.generate(PROMPT, **SEEDED) == outputs["old"]

        for name in ("router", "later"):
            cluster.processes[name].kill()
        api = cluster.router(env=own_cache("restarted"))
        wait_until(lambda: states(api) == {"named": "excluded"})
        assert f"Taking commit {COMMIT}" in cluster.processes["router"].log


class LoadBalancer(contextlib.AbstractContextManager):
    """Sends streams without a break to each router in `routers`, and checks that each has its own model's tokens."""

    def __init__(self, outputs, **fields):
        self.routers = {}
        self._fields = SEEDED | fields
        self._outputs = outputs
        self._num_streams = dict.fromkeys(outputs, 0)
        self._stop = threading.Event()
        self._in_flight = {name: threading.Lock() for name in outputs}
        self._pool = ThreadPoolExecutor(len(outputs))
        self._clients = [self._pool.submit(self._send, name) for name in outputs]

    def wait_for_streams(self, name, count=2):
        goal = self._num_streams[name] + count
        wait_until(lambda: self._num_streams[name] >= goal or any(client.done() for client in self._clients))
        for client in self._clients:
            if client.done():
                client.result()

    def remove(self, name):
        del self.routers[name]
        with self._in_flight[name]:
            pass

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        for client in self._clients:
            client.result()

    def _send(self, name):
        while not self._stop.wait(0.02):
            with self._in_flight[name]:
                api = self.routers.get(name)
                if api:
                    events = api.events(prompt=PROMPT, logprobs=0, return_token_ids=True, **self._fields)
                    assert join_stream(events) == self._outputs[name]
                    self._num_streams[name] += 1


def start_old_model(cluster, balancer, *names, **settings):
    for name in names:
        cluster.start("decode", name, QUICK_ROLLOUT, faulty=True, **settings)
    api = cluster.router("old-router", **settings)
    api.wait_for_nodes(*names)
    balancer.routers["old"] = api
    balancer.wait_for_streams("old")
    return api


def retire_old_router(cluster, balancer):
    balancer.remove("old")
    cluster.processes["old-router"].signal(signal.SIGTERM)
    assert cluster.processes["old-router"].wait() == 0


def test_a_change_of_model_fails_no_request_when_new_nodes_come_first(cluster, other_model, outputs):
    with LoadBalancer(outputs) as balancer:
        old_router = start_old_model(cluster, balancer, "old-0", "old-1")
        port = free_port()
        cluster.start("decode", "new", model=other_model, port=port)
        wait_until(lambda: states(old_router).get("new") == "excluded")
        # Were it ready, Kubernetes would now stop an old node, with no router there for the new one.
        assert probes(port) == [SERVING, NOT_SERVING]

        new_router = cluster.router("new-router", model=other_model)
        wait_until(lambda: probes(port) == [SERVING, SERVING])
        assert (new_router.healthy(), is_ready(new_router)) == (True, False), "one node must not get the load of two"

        for name in ("old-0", "old-1"):
            cluster.processes[name].signal(signal.SIGTERM)
        wait_until(lambda: is_ready(new_router))
        balancer.routers["new"] = new_router
        # This takes longer than a draining node lingers.
        balancer.wait_for_streams("old", 12)
        assert states(old_router) == {"old-0": "draining", "old-1": "draining", "new": "excluded"}

        retire_old_router(cluster, balancer)
        assert [cluster.processes[name].wait() for name in ("old-0", "old-1")] == [0, 0]
        balancer.wait_for_streams("new")


def test_a_change_of_model_fails_no_request_when_the_old_node_must_leave_first(cluster, other_model, outputs):
    """This is the order of a rollout in a pool that has no spare GPU."""
    with LoadBalancer(outputs) as balancer:
        start_old_model(cluster, balancer, "old")
        new_router = cluster.router("new-router", model=other_model)
        wait_until(lambda: states(new_router) == {"old": "excluded"})
        assert not is_ready(new_router)

        cluster.processes["old"].signal(signal.SIGTERM)
        wait_until(lambda: is_ready(new_router))
        balancer.routers["new"] = new_router
        balancer.wait_for_streams("old")
        retire_old_router(cluster, balancer)
        assert cluster.processes["old"].wait() == 0
        cluster.start("decode", "new", model=other_model)
        balancer.wait_for_streams("new")


def test_a_change_of_adapter_rolls_out_like_a_change_of_model(cluster, tiny_model, adapters):
    llm = LLM(tiny_model, kv_cache_size="1MiB", lora_modules=lora_modules(adapters))
    params = SamplingParams(logprobs=0, **SEEDED)
    old, new = llm.generate([PROMPT] * 2, params, use_tqdm=False, lora_request=["red", "green"])
    assert chosen(old) != chosen(new)
    with LoadBalancer({"old": chosen(old), "new": chosen(new)}, model="mine") as balancer:
        old_router = start_old_model(cluster, balancer, "old", lora_modules=[f"mine={adapters['red']}"])
        new_modules = [f"mine={adapters['green']}"]
        cluster.start("decode", "new", lora_modules=new_modules)
        new_router = cluster.router("new-router", lora_modules=new_modules)
        wait_until(lambda: is_ready(new_router))
        balancer.routers["new"] = new_router
        wait_until(lambda: states(old_router) == {"old": "ready", "new": "excluded"})
        assert states(new_router) == {"old": "excluded", "new": "ready"}
        assert "its adapter mine" in new_router.nodes()["old"]["reason"]

        cluster.processes["old"].signal(signal.SIGTERM)
        wait_until(lambda: states(old_router)["old"] == "draining")
        balancer.wait_for_streams("old")
        retire_old_router(cluster, balancer)
        balancer.wait_for_streams("new")
