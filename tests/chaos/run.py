"""Mixed requests through two routers, while nodes and Redis are killed, anything is frozen, and clients hang up."""

import argparse
import collections
import contextlib
import os
import random
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from baton import LLM
from tests.support.cluster import Cluster, wait_until
from tests.support.models import BLOCK_BYTES, random_prompt, save_tiny_model
from tests.support.network import BRIDGE_ADDRESS, Network
from tests.support.redis_server import RedisServer
from tests.support.workload import Call, request_kinds

# This node is frozen and cut off but never restarted, so a leak would show in its memory.
VETERAN = "decode-veteran"
NODES = [VETERAN, "decode-0", "decode-1", "prefill-0"]
CLIENTS = 6
FAULTS = ["kill", "kill", "freeze", "drain", "kill redis", "freeze redis", "freeze router"]


class Chaos(contextlib.ExitStack):
    def __init__(self, folder, model, seed, connector, network=None):
        super().__init__()
        self.counts = collections.Counter()
        self._round = []
        self._random = random.Random(seed)
        self._network = network
        self._redis = self.enter_context(RedisServer(host=BRIDGE_ADDRESS if network else "127.0.0.1"))
        self._cluster = self.enter_context(Cluster(folder, model, directory=self._redis.url))
        tiers = {"store": self._redis.url, "store_size": "2MiB", "swap_space": "256KiB"}
        self._cluster.node_settings = {"connector": connector, "kv_cache_size": 120 * BLOCK_BYTES, **tiers}
        for name in NODES:
            self._start(name)
        self.routers = {name: self._cluster.router(name, cold=True) for name in ("router-0", "router-1")}
        self.settle()

    def settle(self):
        def all_ready():
            self._revive()
            return all(api.ready_nodes() >= set(NODES) for api in self.routers.values())

        wait_until(all_ready, what="every node being ready")
        for api in self.routers.values():
            api.wait_until_idle(15)

    def footprint(self):
        usage = {}
        for name in (VETERAN, *self.routers):
            process = psutil.Process(self._cluster.processes[name].pid)
            usage |= {f"{name} MB": process.memory_info().rss // 10**6, f"{name} descriptors": process.num_fds()}
        for name, api in self.routers.items():
            usage[f"{name} series"] = sum(line[0] != "#" for line in api.http.get("/metrics").text.splitlines())
        return usage

    def serve(self, requests, seconds):
        """Sends requests while it injects faults. Returns the calls that completed, each with its output."""
        completed = []
        enough = threading.Event()
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self._client, self._random.random(), completed, enough) for _ in range(CLIENTS)]
            try:
                while (len(completed) < requests or time.monotonic() < deadline) and not any(c.done() for c in clients):
                    self._inject_fault()
                    print(f"{len(completed)} completed", end="\r", file=sys.stderr)
            finally:
                enough.set()
        for client in clients:
            client.result()
        self.settle()
        return completed

    def _client(self, seed, completed, enough):
        rng = random.Random(seed)
        while not enough.is_set():
            prefix = random_prompt(200, rng.randrange(12))[: rng.randrange(200)]
            prompt = prefix + random_prompt(rng.randint(1, 150), rng.random())
            fields = rng.choice(request_kinds())(seed=rng.randrange(99))
            call = Call(fields, prompt, rng.choice(["auto", "local", "remote"]))
            api = rng.choice([*self.routers.values()])
            output = call.send(api, streamed=rng.random() < 0.8, hang_up_after=rng.choice([None] * 8 + [0, 9]))
            if output is None:
                self.counts["hang-ups"] += 1
            elif output:
                completed.append((call, output))

    def _inject_fault(self):
        fault = self._next_fault()
        name = self._random.choice(NODES)
        seconds = self._random.uniform(0.5, 8)
        if fault == "freeze router":
            name = self._random.choice([*self.routers])
            # This is long enough for the nodes' keep-alives to end the router's calls.
            seconds = self._random.uniform(7, 10)
        if name == VETERAN and fault in ("kill", "drain"):
            name = NODES[1]
        self.counts[fault] += 1
        process = self._redis.popen if "redis" in fault else self._cluster.processes[name].popen
        if "freeze" in fault:
            process.send_signal(signal.SIGSTOP)
            time.sleep(seconds)
            process.send_signal(signal.SIGCONT)
        elif fault == "partition":
            self._network.connect(name, False)
            time.sleep(seconds)
            self._network.connect(name, True)
        elif fault == "kill redis":
            self._redis.kill()
            time.sleep(seconds / 3)
            self._redis.start()
        else:
            process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
            process.wait(90)
            self._start(name)
        time.sleep(self._random.uniform(0.5, 3))
        self._revive()

    def _next_fault(self):
        """Faults come in shuffled rounds, so that a short run has as many kinds as it can."""
        if not self._round:
            self._round = list(FAULTS)
            if self._network:
                self._round += ["partition"] * 3
            self._random.shuffle(self._round)
        return self._round.pop()

    def _revive(self):
        """Restarts nodes that have exited, as one does some seconds after starting while Redis is down."""
        for name in NODES:
            if self._cluster.processes[name].popen.poll() is not None:
                self.counts["left by itself"] += 1
                self._start(name)

    def _start(self, name):
        place = self._network.settings(name) if self._network else {}
        role = name.partition("-")[0]
        self._cluster.start(role, name, {"STEP_SECONDS": "0.002"}, faulty=True, cold=name == VETERAN, **place)


def run(folder, model, *, requests, seconds, seed, connector="tcp", network=None):
    with Chaos(folder, model, seed, connector, network) as chaos:
        completed = chaos.serve(requests // 4, seconds / 4)
        warm = chaos.footprint()
        completed += chaos.serve(requests - len(completed), seconds * 3 / 4)
        end = chaos.footprint()
        veteran = chaos.routers["router-0"].nodes()[VETERAN]
        metrics = "".join(api.http.get("/metrics").text for api in chaos.routers.values())
    failovers = sum(float(line.split()[1]) for line in metrics.splitlines() if line.startswith("baton_failovers_total"))
    print(f"{len(completed)} requests completed, {failovers:.0f} failovers, {dict(chaos.counts)}")
    print(*(f"{name}: {warm[name]} -> {end[name]}" for name in end), sep="\n")
    fetched = {name: count for name, count in veteran.items() if name.startswith("blocks_from_")}
    print(f"{VETERAN}: {fetched}")
    assert failovers > 0
    assert fetched["blocks_from_prefill"] > 0, "the connector moved nothing"
    assert {name: value for name, value in end.items() if value > 1.1 * warm[name] + 12} == {}
    llm = LLM(model, kv_cache_size="128MiB")
    assert [call.fields for call, output in completed if output != call.expected(llm)] == []
    print("No request failed, no token changed, and no block is held.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="the minimum number of requests to complete")
    parser.add_argument("--seconds", type=float, default=180, help="the minimum duration")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--connector", choices=["tcp", "nixl", "store"], default="tcp")
    parser.add_argument("--namespaces", action="store_true", help="add partitions; needs root and iproute2")
    options = vars(parser.parse_args())
    namespaces = options.pop("namespaces")
    if namespaces and "CHAOS_ISOLATED" not in os.environ:
        os.execvpe("unshare", ["unshare", "--net", *sys.orig_argv], os.environ | {"CHAOS_ISOLATED": "1"})
    # SIGTERM then raises KeyboardInterrupt, so the processes and namespaces are cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="baton-chaos-"))
    print(f"Seed {options['seed']}. The logs are in {folder}.", flush=True)
    with Network(NODES) if namespaces else contextlib.nullcontext() as network:
        run(folder, save_tiny_model(folder / "model"), network=network, **options)


if __name__ == "__main__":
    main()
