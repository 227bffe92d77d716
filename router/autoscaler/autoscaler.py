"""The autoscaler, which `baton planner` runs: reads the offered load, sizes the pools and scales their Deployments."""

import collections
import logging
import time
from typing import NamedTuple, NoReturn

from common_engine.protocol.membership import Role
from router.autoscaler.config import ROLES, PlannerSettings
from router.autoscaler.deployments import Deployment, Deployments
from router.autoscaler.load import LoadHistory
from router.autoscaler.routers import Reading, Routers
from router.autoscaler.sizing import Recommendation, size_pools, size_total
from router.placement.node_costs import NodeCosts
from router.slo import Slo

log = logging.getLogger("baton.planner")

_READINGS_PER_WINDOW = 6
# A pod that takes longer to start has waited for a machine, which says nothing about the next pod.
_MAX_STARTUP_SECONDS = 1800.0


def run(settings: PlannerSettings) -> NoReturn:
    routers = Routers(settings)
    autoscaler = Autoscaler(settings, Deployments(settings.namespace))
    names = " and ".join(map(settings.deployment, ROLES))
    log.info(f"Sizing {names}, as a dry run." if settings.dry_run else f"Sizing {names}.")
    logged_errors: set[str] = set()
    while True:
        try:
            autoscaler.reconcile(routers.read(), time.monotonic())
            logged_errors.clear()
        except OSError as error:
            if str(error) not in logged_errors:
                log.warning(f"The pools stay as they are for now ({str(error).rstrip('.')}).")
            logged_errors.add(str(error))
            autoscaler.reset()
        time.sleep(settings.window / _READINGS_PER_WINDOW)


class Autoscaler:
    def __init__(self, settings: PlannerSettings, deployments: Deployments) -> None:
        self._settings = settings
        self._deployments = deployments
        self._history = LoadHistory(settings.window)
        self._stabilizers = {role: Stabilizer(settings.scale_down_delay, settings.startup_time) for role in ROLES}
        self._costs: dict[Role, NodeCosts] = {}  # A pool that is empty keeps its last known costs.
        self._dry_run_replicas: dict[Role, int] = {}

    def reconcile(self, reading: Reading, now: float) -> None:
        """Takes in one reading of the routers, and scales each pool that has the wrong size."""
        # With no decode node, requests wait without being counted, which would look like no load.
        if not reading.ready["decode"]:
            self.reset()
        self._history.add(reading.counters, now)
        self._costs |= {role: _median_node(nodes) for role, nodes in reading.ready.items() if nodes}
        recommendations = self._recommend(has_auto_roles=reading.has_auto_roles)
        for role in ROLES:
            self._resize(role, recommendations.get(role), num_ready=len(reading.ready[role]), now=now)

    def reset(self) -> None:
        """Discards the history, after a time in which the load could not be measured."""
        self._history = LoadHistory(self._settings.window)
        for stabilizer in self._stabilizers.values():
            stabilizer.reset()

    def _recommend(self, *, has_auto_roles: bool) -> dict[Role, Recommendation]:
        startup_seconds = max(stabilizer.startup_seconds for stabilizer in self._stabilizers.values())
        load = self._history.forecast(startup_seconds)
        if load is None:
            return {}
        costs = {role: self._costs.get(role, self._costs["decode"]) for role in ROLES}
        bounds = {role: self._settings.bounds(role) for role in ROLES}
        size = size_total if has_auto_roles else size_pools
        return size(load, costs, Slo.of(self._settings, {}), bounds)

    def _resize(self, role: Role, recommendation: Recommendation | None, *, num_ready: int, now: float) -> None:
        deployment = self._deployments.read(self._settings.deployment(role))
        current = self._dry_run_replicas.get(role, deployment.replicas)
        desired = current
        reason = ""
        if recommendation:
            desired = self._stabilizers[role].stabilize(recommendation.num_nodes, current, num_ready, now)
            reason = recommendation.reason
            if desired > recommendation.num_nodes:
                reason += f", but {desired} were needed lately"
        bounds = self._settings.bounds(role)
        if desired not in bounds:
            desired = min(max(desired, bounds[0]), bounds[-1])
            reason = f"its bounds are {bounds[0]} to {bounds[-1]}"
        if desired == current:
            return
        change = f"{deployment.name} from {current} to {desired}: {reason}."
        if self._settings.dry_run:
            self._dry_run_replicas[role] = desired
            self._report(deployment, "WouldScale", f"Would scale {change}")
            return
        self._deployments.scale(deployment, desired)
        if desired > current:
            self._stabilizers[role].note_scale_up(desired, now)
        self._report(deployment, "ScaledUp" if desired > current else "ScaledDown", f"Scaled {change}")

    def _report(self, deployment: Deployment, event_reason: str, message: str) -> None:
        log.info(message)
        self._deployments.record(deployment, event_reason, message)


def _median_node(nodes: list[NodeCosts]) -> NodeCosts:
    """Returns the node of median speed. Step-time models cannot be averaged term by term, as their knees differ."""
    by_speed = sorted(nodes, key=lambda node: node.step_time.seconds(32, 8, 0, 4096))
    return by_speed[len(nodes) // 2]


class _PoolSize(NamedTuple):
    time: float
    num_nodes: int


class Stabilizer:
    """Keeps a pool's size from flapping, as an HPA's stabilisation window does. It reads no clock.

    The pool grows at once, and shrinks only to the highest recent recommendation. The stabilizer also times how long
    new nodes take to become ready.
    """

    def __init__(self, delay: float, startup_seconds: float) -> None:
        self.startup_seconds = startup_seconds
        self._delay = delay
        self._recommendations: collections.deque[_PoolSize] = collections.deque()
        self._pending_scale_up: _PoolSize | None = None

    def stabilize(self, recommended: int, replicas: int, num_ready: int, now: float) -> int:
        """Returns the size that the pool should have now."""
        self._time_startup(replicas, num_ready, now)
        if not self._recommendations:
            # With no history, the current size is assumed to have been needed until now.
            self._recommendations.append(_PoolSize(now, replicas))
        self._recommendations.append(_PoolSize(now, recommended))
        # A node that would take long to get back is kept for longer.
        window = max(self._delay, 2 * self.startup_seconds)
        while now - self._recommendations[0].time > window:
            self._recommendations.popleft()
        highest = max(size.num_nodes for size in self._recommendations)
        return max(recommended, min(replicas, highest))

    def reset(self) -> None:
        """Discards the history, after a time in which there were no recommendations."""
        self._recommendations.clear()
        self._pending_scale_up = None  # A pod may have become ready unobserved, so its start-up cannot be timed.

    def note_scale_up(self, num_nodes: int, now: float) -> None:
        if self._pending_scale_up is None:
            self._pending_scale_up = _PoolSize(now, num_nodes)

    def _time_startup(self, replicas: int, num_ready: int, now: float) -> None:
        target = self._pending_scale_up
        if target is None:
            return
        elapsed = now - target.time
        if elapsed > _MAX_STARTUP_SECONDS or replicas < target.num_nodes:
            self._pending_scale_up = None
        elif num_ready >= target.num_nodes:
            self._pending_scale_up = None
            self.startup_seconds = elapsed
        else:
            self.startup_seconds = max(self.startup_seconds, elapsed)
