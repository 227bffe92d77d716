"""What a simulation is given, apart from its load."""

from dataclasses import dataclass

from baton.simulation.config import Policy
from baton.simulation.costs import SimulatedCosts
from common_engine.config import RoleMode
from router.slo import Slo


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The cluster to simulate. `prefill` and `decode` are the pools' sizes, and `costs` is keyed by those names."""

    costs: dict[str, SimulatedCosts]
    slo: Slo
    prefill: int
    decode: int
    policy: Policy = "auto"
    threshold_tokens: int = 0
    max_concurrency: int | None = None  # With this, each request arrives when another has ended.
    role: RoleMode = "fixed"  # With "auto", the pools' sizes are only those at the start.
    num_routers: int = 1

    @property
    def num_gpus(self) -> int:
        return self.prefill * self.costs["prefill"].num_gpus + self.decode * self.costs["decode"].num_gpus

    @property
    def context(self) -> int:
        return self.costs["decode"].context
