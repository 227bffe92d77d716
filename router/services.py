"""What the routes share."""

from dataclasses import dataclass

from router.api.endpoint import ServedModel
from router.cluster.cluster import Cluster
from router.config import RouterSettings
from router.fair_queue import LoopPacer
from router.http.memory import MemoryBudget
from router.http.workers import Workers
from router.metrics.router_metrics import Metrics
from router.placement.abandonment import AbandonmentLimiter
from router.streams.dispatcher import Dispatcher


@dataclass(frozen=True)
class Services:
    settings: RouterSettings
    model: ServedModel
    cluster: Cluster
    dispatcher: Dispatcher
    metrics: Metrics
    memory: MemoryBudget
    workers: Workers
    pacer: LoopPacer
    abandonment: AbandonmentLimiter
