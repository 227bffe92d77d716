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
from tests.chaos.network import BRIDGE_ADDRESS, Network
from tests.support.cluster import Cluster, wait_until
from tests.support.models import BLOCK_BYTES, random_prompt, save_tiny_model
from tests.support.redis_server import RedisServer
from tests.support.workload import Call, request_kinds

# This one is frozen and cut off but never restarted, so a leak would show in it.
VETERAN = "decode-veteran"
NODES = [VETERAN, "decode-0", "decode-1", "prefill-0"]
CLIENTS = 6
FAULTS = ["kill", "kill", "freeze", "drain", "kill redis", "freeze redis", "freeze router"]


class Chaos(contextlib.ExitStack):
    def __init__(self, folder, model, seed, connector, network=None):
        super().__init__()
        self.counts = collections.Counter()
        self._round = []
        self._chance, self._network = random.Random(seed), network
        self._redis = self.enter_context(RedisServer(host=BRIDGE_ADDRESS if network else "127.0.0.1"))
        self._cluster = self.enter_context(Cluster(folder, model, directory=self._redis.url))
        tiers = {"store": self._redis.url, "store_size": "2MiB", "swap_space": "256KiB"}
        self._cluster.node_settings = {"connector": connector, "kv_cache_size": 120 * BLOCK_BYTES, **tiers}
        for name in NODES:
            self._start(name)
        self.routers = {name: self._cluster.router(name) for name in ("router-0", "router-1")}
        self.settle()

    def settle(self):
        def all_ready():
            self._revive()
            return all(api.ready_nodes() >= set(NODES) for api in self.routers.values())

        wait_until(all_ready, what="every node being ready")
        for api in self.routers.values():
            api.wait_until_idle(15)

    def footprint(self):
        figures = {}
        for name in (VETERAN, *self.routers):
            process = psutil.Process(self._cluster.processes[name].pid)
            figures |= {f"{name} MB": process.memory_info().rss // 10**6, f"{name} descriptors": process.num_fds()}
        for name, api in self.routers.items():
            figures[f"{name} series"] = sum(line[0] != "#" for line in api.http.get("/metrics").text.splitlines())
        return figures

    def serve(self, requests, seconds):
        """Returns the calls that were answered, each with its answer."""
        answered, enough, deadline = [], threading.Event(), time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self._client, self._chance.random(), answered, enough) for _ in range(CLIENTS)]
            try:
                while (len(answered) < requests or time.monotonic() < deadline) and not any(c.done() for c in clients):
                    self._strike()
                    print(f"{len(answered)} answered", end="\r", file=sys.stderr)
            finally:
                enough.set()
        for client in clients:
            client.result()
        self.settle()
        return answered

    def _client(self, seed, answered, enough):
        chance = random.Random(seed)
        while not enough.is_set():
            stem = random_prompt(200, chance.randrange(12))[: chance.randrange(200)]
            prompt = stem + random_prompt(chance.randint(1, 150), chance.random())
            fields = chance.choice(request_kinds())(seed=chance.randrange(99))
            call, api = (
                Call(fields, prompt, chance.choice(["auto", "local", "remote"])),
                chance.choice([*self.routers.values()]),
            )
            answer = call.send(api, streamed=chance.random() < 0.8, hang_up_after=chance.choice([None] * 8 + [0, 9]))
            self.counts["hang-ups"] += answer is None
            answered += [(call, answer)] if answer else []

    def _strike(self):
        fault = self._next_fault()
        name = self._chance.choice(NODES)
        seconds = self._chance.uniform(0.5, 8)
        if fault == "freeze router":
            name = self._chance.choice([*self.routers])
            # Long enough for the nodes' keep-alives to end the router's calls.
            seconds = self._chance.uniform(7, 10)
        name = NODES[1] if name == VETERAN and fault in ("kill", "drain") else name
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
        time.sleep(self._chance.uniform(0.5, 3))
        self._revive()

    def _next_fault(self):
        """Faults come in shuffled rounds, so that a short run has as many kinds as it can."""
        if not self._round:
            self._round = FAULTS + ["partition"] * 3 * bool(self._network)
            self._chance.shuffle(self._round)
        return self._round.pop()

    def _revive(self):
        """As a supervisor would. A node that starts while Redis is down exits, which may be seconds later."""
        for name in NODES:
            if self._cluster.processes[name].popen.poll() is not None:
                self.counts["left by itself"] += 1
                self._start(name)

    def _start(self, name):
        place = self._network.settings(name) if self._network else {}
        self._cluster.start(name.partition("-")[0], name, {"STEP_SECONDS": "0.002"}, faulty=True, **place)


def run(folder, model, *, requests, seconds, seed, connector="tcp", network=None):
    with Chaos(folder, model, seed, connector, network) as chaos:
        answered = chaos.serve(requests // 4, seconds / 4)
        warm = chaos.footprint()
        answered += chaos.serve(requests - len(answered), seconds * 3 / 4)
        end, veteran = chaos.footprint(), chaos.routers["router-0"].nodes()[VETERAN]
        metrics = "".join(api.http.get("/metrics").text for api in chaos.routers.values())
    failovers = sum(float(line.split()[1]) for line in metrics.splitlines() if line.startswith("baton_failovers_total"))
    print(f"{len(answered)} requests answered, {failovers:.0f} failovers, {dict(chaos.counts)}")
    print(*(f"{name}: {warm[name]} -> {end[name]}" for name in end), sep="\n")
    fetched = {name: count for name, count in veteran.items() if name.startswith("blocks_from_")}
    print(f"{VETERAN}: {fetched}")
    assert failovers > 0
    assert fetched["blocks_from_prefill"] > 0, "the connector moved nothing"
    assert {name: figure for name, figure in end.items() if figure > 1.1 * warm[name] + 12} == {}
    llm = LLM(model, kv_cache_size="128MiB")
    assert [call.fields for call, answer in answered if answer != call.expected(llm)] == []
    print("No request failed, no token changed, and no block is held.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1000, help="the least to be answered")
    parser.add_argument("--seconds", type=float, default=180, help="the least time")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--connector", choices=["tcp", "nixl", "store"], default="tcp")
    parser.add_argument("--namespaces", action="store_true", help="add partitions; needs root and iproute2")
    options = vars(parser.parse_args())
    namespaces = options.pop("namespaces")
    if namespaces and "CHAOS_ISOLATED" not in os.environ:
        os.execvpe("unshare", ["unshare", "--net", *sys.orig_argv], os.environ | {"CHAOS_ISOLATED": "1"})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up
    folder = Path(tempfile.mkdtemp(prefix="baton-chaos-"))
    print(f"Seed {options['seed']}. The logs are in {folder}.", flush=True)
    with Network(NODES) if namespaces else contextlib.nullcontext() as network:
        run(folder, save_tiny_model(folder / "model"), network=network, **options)


if __name__ == "__main__":
    main()
