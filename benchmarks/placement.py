"""How long the router takes to place, admit and book an 8,000-token prompt among 256 busy nodes, with hashing."""

import random
import statistics
import time

from baton.simulation.config import SimulateSettings
from baton.simulation.costs import costs_by_role
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import extend_keys, root_key, short_keys
from common_engine.scheduler.backlog import Backlog, QueuedPrefill
from router.placement.node_view import NodeView
from router.placement.placer import Placer
from router.placement.policy import PlacementRequest

chance = random.Random(0)
SYSTEM_PROMPT = chance.choices(range(100_000), k=1000)


def keys_of(prompt: list[int]) -> list[int]:
    keys: list[bytes] = []
    extend_keys(keys, root_key("model", ""), prompt, 16)
    return short_keys(keys)


def main() -> None:
    costs = costs_by_role(SimulateSettings(model="benchmarks/llama-8b", gpu="H100"))["decode"]
    nodes, prompts = [NodeView() for _ in range(256)], []
    for index, node in enumerate(nodes):
        # Every node has the system prompt, half of one of the prompts, and 20,000 other blocks.
        prompts.append(SYSTEM_PROMPT + chance.choices(range(100_000), k=7000))
        keys = keys_of(prompts[-1][:4000]) + [chance.getrandbits(64) for _ in range(20_000)]
        node.step_time, node.capacity = costs.step_time, costs.capacity
        node.cache.apply(pb.CacheUpdate(keys=keys, tiers=b"\1" * len(keys)), 0)
        sequences = 0 if index < 64 else chance.randrange(10, 40)
        queue = [QueuedPrefill(0, turn, 3, 0.2, 0) for turn in range(chance.randrange(4))]
        node.ledger.observe(Backlog(sequences, 8000 * sequences, 0.1, queue), 0)
    placer, seconds = Placer(), []
    for prompt in prompts:
        begun = time.perf_counter()
        keys = keys_of(prompt)
        demand = PlacementRequest(
            tokens=len(prompt), keys=lambda _, keys=keys: keys, answer_tokens=300, ttft=3, tpot=0.1
        )
        plan = placer.place(demand, nodes[64:], nodes[:64], [], 0).plan
        seconds.append(time.perf_counter() - begun)
        assert plan.computing.cached_tokens == 4000
    print(
        f"median {statistics.median(seconds) * 1e3:.2f} ms, p99 {statistics.quantiles(seconds, n=100)[-1] * 1e3:.2f} ms"
    )


if __name__ == "__main__":
    main()
