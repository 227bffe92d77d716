"""Makes the context of a model from its files."""

from dataclasses import dataclass

from common_engine.checkpoint.files import Checkpoint
from common_engine.frontend.grammar.checker import GrammarChecker
from common_engine.frontend.input_processor import InputProcessor
from common_engine.protocol.membership import ClusterToken
from router.clock import RunningClock
from router.cluster.adapter_binding import Digests
from router.cluster.cluster import Cluster, ListMembers
from router.cluster.model_binding import Binding
from router.config import RouterSettings
from router.http.memory import MemoryShares
from router.metrics.router_metrics import Metrics
from router.models.context import ServedModelContext
from router.models.registry import ModelRegistry
from router.streams.dispatcher import Dispatcher


class Frontend:
    """The part of a context that is slow to make. It may be made in a thread."""

    def __init__(self, settings: RouterSettings, checkpoint: Checkpoint) -> None:
        self.settings = settings
        self.input_processor = InputProcessor(checkpoint, settings)
        memory_bytes = MemoryShares.of(settings.request_memory_bytes).grammars
        self.grammar_checker = GrammarChecker(self.input_processor.tokenizer, memory_bytes=memory_bytes)


@dataclass(frozen=True)
class ContextFactory:
    token: ClusterToken
    clock: RunningClock
    metrics: Metrics
    registry: ModelRegistry

    def make(
        self,
        frontend: Frontend,
        binding: Binding,
        list_members: ListMembers,
        own_adapters: Digests,
        expected_nodes: int = 0,
    ) -> ServedModelContext:
        settings = frontend.settings
        name = settings.served_names[0]
        policy = self.registry.entry(name).policy(settings)
        cluster = Cluster(
            settings,
            binding,
            list_members=list_members,
            own_adapters=own_adapters,
            token=self.token,
            clock=self.clock,
            expected_nodes=expected_nodes,
        )
        metrics = self.metrics.of_model(name, settings.model_version or "", policy)
        return ServedModelContext(
            settings=settings,
            input_processor=frontend.input_processor,
            grammar_checker=frontend.grammar_checker,
            cluster=cluster,
            dispatcher=Dispatcher(cluster, settings, metrics),
            metrics=metrics,
            policy=policy,
        )
