"""What the router keeps for one version of a model. A request gets its context once its `model` has been parsed."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from common_engine.frontend.grammar.checker import GrammarChecker
from common_engine.frontend.input_processor import InputProcessor
from router.api.served_models import Fetched, ServedModel
from router.cluster.cluster import Cluster
from router.config import PolicySettings, RouterSettings
from router.metrics.model_metrics import ModelMetrics
from router.models.models_file import ModelEntry
from router.streams.dispatcher import Dispatcher


@dataclass(kw_only=True, eq=False)
class ServedModelContext:
    settings: RouterSettings  # These are the router's settings, with this model's name and flags.
    input_processor: InputProcessor
    grammar_checker: GrammarChecker
    cluster: Cluster  # These are the nodes that run the model.
    dispatcher: Dispatcher
    metrics: ModelMetrics
    policy: PolicySettings
    traffic: Mapping[str, float] = field(default_factory=dict)  # This has the share of each version of its name.
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    num_requests: int = 0
    served_alone_at: float = -math.inf  # This is when it last took a request as its name's only version.

    @property
    def name(self) -> str:
        return self.settings.served_names[0]

    @property
    def version(self) -> str:
        return self.settings.model_version or ""

    @property
    def title(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name

    @property
    def system_fingerprint(self) -> str | None:
        """It is None until a node has loaded the weights."""
        return f"fp_{self.cluster.weights_digest[:12]}" if self.cluster.weights_digest else None

    @property
    def is_expected(self) -> bool:
        """Whether it has a decode node, or lost its last one so recently that requests wait for it."""
        return self.cluster.healthy or self.cluster.outage_seconds < self.settings.failover_timeout

    def configure(self, entry: ModelEntry) -> None:
        self.policy = entry.policy(self.settings)
        self.traffic = entry.traffic
        self.cluster.set_policy(self.policy)
        self.dispatcher.set_policy(self.policy)
        self.metrics.set_slo(self.policy)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.cluster.watch())
            tasks.create_task(self.dispatcher.run())

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the context running, even if its model is removed meanwhile."""
        self.num_requests += 1
        try:
            yield
        finally:
            self.num_requests -= 1

    def snapshot(self, tenant: str, fetched: Fetched) -> ServedModel:
        return ServedModel(
            id=self.id,
            names=self.settings.served_names,
            version=self.version,
            root=self.settings.model,
            system_fingerprint=self.system_fingerprint,
            has_traffic_shares=bool(self.traffic),
            input_processor=self.input_processor,
            adapters=dict(self.cluster.adapters),
            current_limits=self.cluster.limits() if self.cluster.healthy else None,
            tenant=tenant,
            queue_room=self.dispatcher.queue_room(tenant),
            fetched_media=fetched.media,
            conversation=fetched.conversation,
            default_seed=fetched.seed,
            stores_responses=self.settings.state_store is not None,
        )
