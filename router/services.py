"""What all requests share, whichever model they are for."""

from dataclasses import dataclass

from router.clock import RunningClock
from router.config import RouterSettings
from router.fair_queue import LoopPacer
from router.http.memory import MemoryBudget
from router.http.workers import Workers
from router.metrics.router_metrics import Metrics
from router.model_context import ModelRegistry
from router.placement.admission import AbandonmentLimiter
from router.siblings import Siblings


@dataclass(frozen=True, kw_only=True)
class Services:
    settings: RouterSettings
    models: ModelRegistry
    clock: RunningClock
    metrics: Metrics
    memory: MemoryBudget
    workers: Workers
    pacer: LoopPacer
    abandonment: AbandonmentLimiter
    siblings: Siblings | None  # These are the other processes behind the port, if there are any.
