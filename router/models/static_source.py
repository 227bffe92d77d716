"""The model of a router that was given one. Every node of the cluster is expected to run it."""

import asyncio
from functools import partial

from common_engine.checkpoint.commit_agreement import pin_model
from common_engine.checkpoint.files import Checkpoint
from common_engine.protocol.membership import Directory
from router.cluster.adapter_binding import read_own_adapters
from router.cluster.model_binding import ModelBinding
from router.config import RouterSettings
from router.http.workers import Workers
from router.models.factory import ContextFactory, Frontend


class StaticModelSource:
    """Implements `ModelSource`."""

    def __init__(
        self,
        settings: RouterSettings,
        directory: Directory,
        factory: ContextFactory,
        workers: Workers,
        expected_nodes: int,
    ) -> None:
        checkpoint = Checkpoint.open(pin_model(settings, directory))
        self._context = factory.make(
            Frontend(settings, checkpoint),
            ModelBinding(settings, checkpoint),
            partial(asyncio.to_thread, directory.members),
            read_own_adapters(settings, directory),
            expected_nodes,
        )
        workers.set_input_processors([self._context.input_processor])
        factory.registry.add(self._context)
        factory.metrics.default = self._context.metrics

    async def run(self) -> None:
        await self._context.run()

    def check_healthy(self) -> None:
        self._context.cluster.limits()

    def check_ready(self) -> None:
        self._context.cluster.check_ready()
