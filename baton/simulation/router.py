"""A simulated router. It has the real placement policy, and learns about the nodes only by polling them."""

import dataclasses

from baton.simulation.clock import Clock
from baton.simulation.group import SimulatedGroup
from baton.simulation.node import FINGERPRINT, SimulatedNode
from baton.simulation.setup import Setup
from common_engine.node.status import window_groups
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import extend_keys, root_key, short_keys
from common_engine.protocol.membership import Role
from router.config import PlacementMode
from router.placement.estimates import PlacementRequest
from router.placement.node_view import NodeView, poll_interval
from router.placement.placer import LoadReservation, Placer
from router.placement.roles import RoleBalancer, nodes_to_drain

_NO_MAX_TOKENS = 1 << 30


class SimulatedNodeView(NodeView):
    def __init__(self, node: SimulatedNode, group: SimulatedGroup) -> None:
        super().__init__()
        costs = node.costs
        self.node = node
        self.step_time = costs.step_time
        self.capacity = costs.capacity
        self.pp_size = costs.pp_size
        self.cache.set_window_groups(window_groups(costs.kv_cache), costs.kv_cache.block_size)
        self._group = group

    def poll(self, now: float) -> None:
        update = pb.CacheUpdate()
        self.node.cache_log.write_update(update, self.cache.last_event)
        self.cache.apply(update, now)
        self.load.observe(self.node.scheduler.backlog(now), now, self._group.step_age)


class SimulatedRouter:
    def __init__(self, clock: Clock, pools: dict[Role, list[SimulatedGroup]], setup: Setup, seed: int) -> None:
        self.placer = Placer(seed=seed)
        self._clock = clock
        self._setup = setup
        self._mode: PlacementMode = setup.policy if setup.policy in ("auto", "local") else "remote"
        self._roles = RoleBalancer(setup.slo.tpot, self._mode)
        self._num_placed = 0
        self._prefill_nodes = [view for group in pools["prefill"] for view in _views_of(group)]
        self._decode_nodes = [view for group in pools["decode"] for view in _views_of(group)]
        self._nodes = self._prefill_nodes + self._decode_nodes
        if setup.role == "auto":
            for view in self._nodes:
                view.auto_role = "prefill" if view in self._prefill_nodes else "decode"
            self._prefill_nodes = self._nodes
            self._decode_nodes = self._nodes

    @property
    def nodes_to_drain(self) -> list[NodeView]:
        return nodes_to_drain(self._prefill_nodes)

    @property
    def poll_interval(self) -> float:
        return poll_interval(self._nodes)

    def poll(self) -> None:
        for view in self._nodes:
            view.poll(self._clock.now)
        self._roles.update(self._decode_nodes, self._prefill_nodes, self._clock.now)

    def make_request(self, prompt: list[int], waited: float, num_output_tokens: int = 0) -> PlacementRequest:
        """Like a real router, it is not told how long an output will be."""
        token_ids = prompt + [0] * num_output_tokens
        full_keys: list[bytes] = []
        extend_keys(full_keys, root_key(FINGERPRINT, ""), token_ids, self._decode_nodes[0].capacity.block_size)
        keys = short_keys(full_keys)
        return PlacementRequest(
            num_tokens=len(token_ids),
            keys=lambda _: keys,
            expected_output_tokens=self.placer.output_length.estimate(1, _NO_MAX_TOKENS, num_output_tokens),
            is_resumed=num_output_tokens > 0,
            ttft=self._setup.slo.ttft(len(prompt)),
            tpot=self._setup.slo.tpot,
            waited=waited,
            mode=self._mode,
        )

    def decode_pool_has_room(self, request: PlacementRequest, source: SimulatedNodeView) -> bool:
        decode_pool = [view for view in self._decode_nodes if view.auto_role == "decode"]
        return self.placer.has_room(request, decode_pool, source, self._clock.now)

    def place(self, request: PlacementRequest) -> LoadReservation[SimulatedNodeView]:
        """The two baseline policies are built on the real one, by fixing its mode or narrowing its choice of nodes."""
        decode_nodes = self._decode_nodes
        prefill_nodes = self._prefill_nodes
        if prefill_nodes and prefill_nodes[0].capacity.num_tokens < request.num_tokens:
            prefill_nodes = []
        if self._setup.policy == "round-robin":
            self._num_placed += 1
            decode_nodes = [decode_nodes[self._num_placed % len(decode_nodes)]]
            if prefill_nodes:
                prefill_nodes = [prefill_nodes[self._num_placed % len(prefill_nodes)]]
        elif self._setup.policy == "threshold":
            hits = (view.cache.num_hit_blocks(request.keys(view)) * view.capacity.block_size for view in self._nodes)
            if request.num_tokens - max(hits) <= self._setup.threshold_tokens:
                request = dataclasses.replace(request, mode="local")
        return self.placer.place(request, decode_nodes, prefill_nodes, cache_only_nodes=[], now=self._clock.now)


def _views_of(group: SimulatedGroup) -> list[SimulatedNodeView]:
    views = [SimulatedNodeView(rank, group) for rank in group.ranks]
    for view in views:
        view.dp_peers = [other for other in views if other is not view]
    return views
