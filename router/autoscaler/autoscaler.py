"""`baton planner`: reads the load, sizes the pools and scales their Deployments."""

import logging
import time
from typing import NoReturn

from common_engine.protocol.membership import Role
from router.autoscaler.config import ROLES, PlannerSettings
from router.autoscaler.deployments import Deployments
from router.autoscaler.load import LoadHistory
from router.autoscaler.routers import Reading, Routers
from router.autoscaler.sizing import Need, size_pools
from router.autoscaler.stabilizer import Stabilizer
from router.placement.node_view import NodeCosts
from router.slo import Slo

log = logging.getLogger("baton.planner")

_READINGS_PER_WINDOW = 6


def run(settings: PlannerSettings) -> NoReturn:
    routers, deployments = Routers(settings), Deployments(settings.namespace)
    scaler = Autoscaler(settings, deployments)
    log.info(f"Sizing {' and '.join(map(settings.deployment, ROLES))}{', as a dry run' * settings.dry_run}.")
    causes: set[str] = set()
    while True:
        try:
            scaler.act(routers.read(), time.monotonic())
            causes.clear()
        except OSError as error:
            if str(error) not in causes:
                log.warning(f"The pools stay as they are for now ({str(error).rstrip('.')}).")
            causes.add(str(error))
            scaler.forget()
        time.sleep(settings.window / _READINGS_PER_WINDOW)


class Autoscaler:
    def __init__(self, settings: PlannerSettings, deployments: Deployments) -> None:
        self._settings = settings
        self._deployments = deployments
        self._history = LoadHistory(settings.window)
        self._dampers = {role: Stabilizer(settings.scale_down_delay, settings.startup_time) for role in ROLES}
        self._costs: dict[Role, NodeCosts] = {}  # the last known, for a pool that is empty
        self._pretended: dict[Role, int] = {}  # the sizes that a dry run would have set

    def act(self, reading: Reading, now: float) -> None:
        # With no decode node, requests wait uncounted, and would look like no load.
        if not reading.ready["decode"]:
            self.forget()
        self._history.add(reading.counters, now)
        self._costs |= {role: _typical(nodes) for role, nodes in reading.ready.items() if nodes}
        needs = self._needs()
        for role in ROLES:
            self._resize(role, needs.get(role), len(reading.ready[role]), now)

    def forget(self) -> None:
        self._history = LoadHistory(self._settings.window)
        for damper in self._dampers.values():
            damper.forget()

    def _needs(self) -> dict[Role, Need]:
        load = self._history.forecast(max(damper.startup_seconds for damper in self._dampers.values()))
        if load is None:
            return {}
        costs = {role: self._costs.get(role, self._costs["decode"]) for role in ROLES}
        return size_pools(
            load, costs, Slo.of(self._settings, {}), {role: self._settings.bounds(role) for role in ROLES}
        )

    def _resize(self, role: Role, need: Need | None, ready: int, now: float) -> None:
        deployment, bounds = self._deployments.read(self._settings.deployment(role)), self._settings.bounds(role)
        replicas, damper = self._pretended.get(role, deployment.replicas), self._dampers[role]
        size, why = (damper.size(need.nodes, replicas, ready, now), need.reason) if need else (replicas, "")
        if size not in bounds:
            size, why = min(max(size, bounds[0]), bounds[-1]), f"its bounds are {bounds[0]} to {bounds[-1]}"
        elif need and size > need.nodes:
            why += f", but {size} were needed lately"
        if size == replicas:
            return
        if self._settings.dry_run:
            self._pretended[role], reason, verb = size, "WouldScale", "Would scale"
        else:
            self._deployments.scale(deployment, size)
            reason, verb = "ScaledUp" if size > replicas else "ScaledDown", "Scaled"
            if size > replicas:
                damper.note_growth(size, now)
        log.info(message := f"{verb} {deployment.name} from {replicas} to {size}: {why}.")
        self._deployments.record(deployment, reason, message)


def _typical(nodes: list[NodeCosts]) -> NodeCosts:
    """The node of median speed. Two fits' terms cannot be averaged, as their knees differ."""
    return sorted(nodes, key=lambda node: node.step_time.seconds(32, 8, 0, 4096))[len(nodes) // 2]
