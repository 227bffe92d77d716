"""Times the hashing, placement, admission and reservation of an 8,000-token prompt among 256 busy nodes."""

import random
import statistics
import time

from baton.simulation.config import SimulateSettings
from baton.simulation.costs import costs_by_role
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import extend_keys, root_key, short_keys
from common_engine.scheduler.backlog import Backlog, QueuedPrefill
from router.placement.estimates import PlacementRequest
from router.placement.node_costs import NodeCosts
from router.placement.node_view import NodeView
from router.placement.placer import Placer

NUM_NODES = 256
NUM_PREFILL_NODES = 64
NUM_CACHED_TOKENS = 4000

rng = random.Random(0)
SYSTEM_PROMPT = rng.choices(range(100_000), k=1000)


def keys_of(prompt: list[int]) -> list[int]:
    keys: list[bytes] = []
    extend_keys(keys, root_key("model", ""), prompt, 16)
    return short_keys(keys)


def busy_node(costs: NodeCosts, prompt: list[int], *, is_decode: bool) -> NodeView:
    """Returns a node that has cached the first half of this prompt, and 20,000 other blocks."""
    node = NodeView()
    node.step_time = costs.step_time
    node.capacity = costs.capacity
    keys = keys_of(prompt[:NUM_CACHED_TOKENS]) + [rng.getrandbits(64) for _ in range(20_000)]
    node.cache.apply(pb.CacheUpdate(keys=keys, tiers=b"\1" * len(keys)), now=0)
    num_sequences = rng.randrange(10, 40) if is_decode else 0
    queue = [
        QueuedPrefill(priority=0, sort_time=position, deadline=3, seconds=0.2, reservation_id=0)
        for position in range(rng.randrange(4))
    ]
    node.load.observe(Backlog(num_sequences, 8000 * num_sequences, 0.1, queue), now=0)
    return node


def main() -> None:
    costs = costs_by_role(SimulateSettings(model="benchmarks/llama-8b", gpu="H100"))["decode"]
    prompts = []
    nodes = []
    for index in range(NUM_NODES):
        prompts.append(SYSTEM_PROMPT + rng.choices(range(100_000), k=7000))
        nodes.append(busy_node(costs, prompts[-1], is_decode=index >= NUM_PREFILL_NODES))
    prefill_nodes = nodes[:NUM_PREFILL_NODES]
    decode_nodes = nodes[NUM_PREFILL_NODES:]
    placer = Placer()
    milliseconds = []
    for prompt in prompts:
        start = time.perf_counter()
        keys = keys_of(prompt)
        request = PlacementRequest(
            num_tokens=len(prompt), keys=lambda _, keys=keys: keys, expected_output_tokens=300, ttft=3, tpot=0.1
        )
        reservation = placer.place(request, decode_nodes, prefill_nodes, cache_only_nodes=[], now=0)
        milliseconds.append((time.perf_counter() - start) * 1e3)
        assert reservation.placement.prefill_estimate.num_cached_tokens == NUM_CACHED_TOKENS
    p99 = statistics.quantiles(milliseconds, n=100)[-1]
    print(f"median {statistics.median(milliseconds):.2f} ms, p99 {p99:.2f} ms")


if __name__ == "__main__":
    main()
