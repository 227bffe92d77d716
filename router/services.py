"""What the routes share."""

from dataclasses import dataclass

from router.api.endpoint import ServedModel
from router.cluster import Cluster
from router.config import RouterSettings
from router.dispatcher import Dispatcher
from router.fair_queue import LoopPacer
from router.memory import MemoryBudget
from router.metrics import Metrics
from router.planning.abandonment import AbandonmentLimiter
from router.workers import Workers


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
