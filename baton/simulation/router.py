"""A simulated router. It has the real placement policy, and learns about the nodes only by polling them."""

from baton.simulation.clock import Clock
from baton.simulation.group import SimulatedGroup
from baton.simulation.node import FINGERPRINT, SimulatedNode
from baton.simulation.setup import Setup
from common_engine.node.status import window_groups
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import extend_keys, root_key, short_keys
from common_engine.protocol.membership import Role
from router.placement.node_view import NodeView
from router.placement.placer import LoadReservation, Placer
from router.placement.policy import PlacementRequest
from router.placement.roles import RoleBalancer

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
        self._slo = setup.slo
        self._roles = RoleBalancer(setup.slo.tpot, setup.policy if setup.policy in ("local", "remote") else "auto")
        self._num_placed = 0
        self._prefill_nodes = [view for group in pools["prefill"] for view in _views_of(group)]
        self._decode_nodes = [view for group in pools["decode"] for view in _views_of(group)]
        self._nodes = self._prefill_nodes + self._decode_nodes
        if setup.role == "auto":
            for view in self._nodes:
                view.auto_role = "prefill" if view in self._prefill_nodes else "decode"
            self._prefill_nodes = self._nodes
            self._decode_nodes = self._nodes

    def poll(self) -> None:
        for view in self._nodes:
            view.poll(self._clock.now)
        self._roles.update(self._decode_nodes, self._prefill_nodes, self._clock.now)

    def expected_output_tokens(self) -> float:
        """Like a real router, it is not told how long an output will be."""
        return self.placer.output_length.estimate(1, _NO_MAX_TOKENS)

    def place(self, prompt: list[int], waited: float) -> LoadReservation[SimulatedNodeView]:
        """The two baseline policies are built on the real one, by fixing its mode or narrowing its choice of nodes."""
        full_keys: list[bytes] = []
        block_size = self._decode_nodes[0].capacity.block_size
        extend_keys(full_keys, root_key(FINGERPRINT, ""), prompt, block_size)
        keys = short_keys(full_keys)
        decode_nodes = self._decode_nodes
        prefill_nodes = self._prefill_nodes
        if prefill_nodes and prefill_nodes[0].capacity.num_tokens < len(prompt):
            prefill_nodes = []
        self._num_placed += 1
        policy = self._setup.policy
        if policy == "round-robin":
            policy = "remote"
            decode_nodes = [decode_nodes[self._num_placed % len(decode_nodes)]]
            if prefill_nodes:
                prefill_nodes = [prefill_nodes[self._num_placed % len(prefill_nodes)]]
        elif policy == "threshold":
            num_cached_tokens = block_size * max(view.cache.num_hit_blocks(keys) for view in self._nodes)
            policy = "remote" if len(prompt) - num_cached_tokens > self._setup.threshold_tokens else "local"
        request = PlacementRequest(
            num_tokens=len(prompt),
            keys=lambda _: keys,
            expected_output_tokens=self.expected_output_tokens(),
            ttft=self._slo.ttft(len(prompt)),
            tpot=self._slo.tpot,
            waited=waited,
            mode=policy,
        )
        return self.placer.place(request, decode_nodes, prefill_nodes, cache_only_nodes=[], now=self._clock.now)


def _views_of(group: SimulatedGroup) -> list[SimulatedNodeView]:
    views = [SimulatedNodeView(rank, group) for rank in group.ranks]
    for view in views:
        view.dp_peers = [other for other in views if other is not view]
    return views
