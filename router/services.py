"""What the routes share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TypeVar

from common_engine.text.grammar import Grammar
from router.api.endpoint import ServedModel
from router.cluster import Cluster
from router.config import RouterSettings
from router.dispatcher import Dispatcher
from router.metrics import Metrics

T = TypeVar("T")


@dataclass(frozen=True)
class Services:
    settings: RouterSettings
    model: ServedModel
    cluster: Cluster
    dispatcher: Dispatcher
    metrics: Metrics
    workers: Executor
    grammar_workers: Executor  # apart, so that slow grammars hold up only other new grammars

    async def off_loop(self, work: Callable[[], T]) -> T:
        """For parsing, tokenising and the like, which would stall every stream."""
        return await asyncio.get_running_loop().run_in_executor(self.workers, work)

    async def check_grammar(self, grammar: Grammar) -> str:
        """Returns its definition."""
        checker, loop = self.model.frontend.grammar_checker, asyncio.get_running_loop()
        return checker.known_definition(grammar) or await loop.run_in_executor(
            self.grammar_workers, checker.check, grammar
        )
