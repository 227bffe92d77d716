"""Nodes, requests and a router for tests of placement, which need no process."""

import collections
import dataclasses
import itertools

from common_engine.protocol import node_pb2 as pb
from common_engine.scheduler.step_time import StepTime
from router.placement.admission import Overloaded
from router.placement.estimates import PlacementRequest
from router.placement.node_costs import Capacity
from router.placement.node_view import NodeView
from router.placement.placer import Placer

MODEL = StepTime(base=0.01, per_token=0.001, per_context=1e-6)
_unique_keys = itertools.count(10**6, 10**6)


def node(model=MODEL, cached=(), block_seconds=1e-4, **capacity):
    view = NodeView()
    sizes = {"blocks": 10**5, "max_num_seqs": 128, "max_num_batched_tokens": 512} | capacity
    view.step_time = model
    view.capacity = Capacity(peer_block_seconds=block_seconds, store_block_seconds=1e-3, **sizes)
    view.cache.apply(pb.CacheUpdate(keys=cached, tiers=b"\1" * len(cached)), 0)
    return view


def make_request(num_tokens, prefix=(), **fields):
    """Returns a request whose block keys begin with `prefix`, and are unique after it."""
    keys = [*prefix, *itertools.islice(itertools.count(next(_unique_keys)), num_tokens // 16 - len(prefix))]
    fields.setdefault("expected_output_tokens", 100)
    return PlacementRequest(num_tokens=num_tokens, keys=lambda _: keys, **fields)


class Router:
    def __init__(self, decode_nodes, prefill_nodes=(), store=None, seed=0):
        self.decode_nodes = list(decode_nodes)
        self.prefill_nodes = list(prefill_nodes)
        self.placer = Placer(store, seed)

    def choose(self, request, now=0):
        """Runs the policy alone, so nothing is shed or reserved."""
        return self.placer.policy.choose(request, self.decode_nodes, self.prefill_nodes, [], now)

    def place(self, request, tenant="", now=0):
        return self.placer.place(
            dataclasses.replace(request, tenant=tenant), self.decode_nodes, self.prefill_nodes, [], now
        )

    def start_decoding(self, count, now=0, **fields):
        for _ in range(count):
            self.place(make_request(16, mode="local", **fields), now=now).add_tokens(1)

    def shares(self, requests):
        placed = collections.Counter(self.place(request).placement.decode for request in requests)
        return [placed[view] for view in self.decode_nodes]

    def fill(self, tenant="", **fields):
        """Places requests until one is shed. Returns how many were admitted, and the error."""
        for placed in range(5000):
            try:
                self.place(make_request(16, **fields), tenant).add_tokens(1)
            except Overloaded as refusal:
                return placed, refusal
        raise AssertionError("nothing was refused")
