"""What all requests share, whichever model they are for."""

import random
from dataclasses import dataclass

from common_engine.protocol.membership import Directory
from router.circuit_breaker import CircuitBreaker
from router.clock import RunningClock
from router.config import RouterSettings
from router.console.recent_requests import RecentRequests
from router.fair_queue import LoopPacer
from router.http.memory import MemoryBudget
from router.http.workers import Workers
from router.keys.api_keys import ApiKeys
from router.keys.rate_limits import RateLimiter
from router.metrics.router_metrics import Metrics
from router.models.registry import ModelRegistry, ModelSource
from router.models.versions import VersionChooser
from router.placement.admission import AbandonmentLimiter
from router.siblings import Siblings
from router.state.state import KeyState, State, no_state_store


@dataclass(frozen=True, kw_only=True)
class Services:
    settings: RouterSettings
    models: ModelRegistry
    model_source: ModelSource
    versions: VersionChooser
    keys: ApiKeys
    rate_limiter: RateLimiter
    directory: Directory
    directory_breaker: CircuitBreaker
    state: State | None  # It is None if there is no --state-store.
    clock: RunningClock
    metrics: Metrics
    recent_requests: RecentRequests
    memory: MemoryBudget
    workers: Workers
    seeds: random.Random  # It gives the seeds of the requests that have none.
    pacer: LoopPacer
    abandonment: AbandonmentLimiter
    siblings: Siblings | None  # These are the other processes behind the port, if there are any.

    def state_of(self, tenant: str) -> KeyState:
        if self.state is None:
            raise no_state_store()
        return self.state.of(tenant)

    def close(self) -> None:
        self.workers.close()
        self.directory_breaker.close()
        if self.state:
            self.state.close()
