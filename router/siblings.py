"""Makes the router processes that share one port look like one server.

They route independently, as replicas do. But a client cannot choose which of them it reaches, so each must be able to
answer /metrics, the console and the probes for all of them. They ask each other over Unix sockets.
"""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

import orjson
from prometheus_client.core import Metric

from common_engine.support.errors import RequestError
from router.cluster.cluster import unavailable
from router.config import PROCESS_LABEL, ProcessSlot
from router.console.recent_requests import RecentRequests
from router.metrics.router_metrics import Metrics
from router.models.registry import ModelSource

# A process that is slower than this is left out, so that it cannot hold up a scrape or a probe.
_TIMEOUT_SECONDS = 0.5
_POLL_SECONDS = 0.05
_CAN_SERVE = b"can_serve"
_METRICS = b"metrics"
_RECENT_REQUESTS = b"recent_requests"


class Siblings:
    def __init__(
        self,
        slot: ProcessSlot,
        num_processes: int,
        models: ModelSource,
        metrics: Metrics,
        recent_requests: RecentRequests,
    ) -> None:
        self._recent_requests = recent_requests
        self._number = slot.number
        self._models = models
        self._metrics = metrics
        self._other_sockets = [Path(slot.socket_folder, str(number)) for number in range(num_processes)]
        self._own_socket = self._other_sockets.pop(slot.number)
        self._have_all_started = slot.is_restart

    async def listen(self) -> None:
        """Answers the other processes for as long as the event loop runs."""
        self._server = await asyncio.start_unix_server(self._answer, self._own_socket)

    async def catch_up(self) -> None:
        """Waits while others can serve and this process cannot. It would refuse the requests that it took from them."""
        while not self._can_serve() and any(await self._ask(_CAN_SERVE)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def check_started(self) -> None:
        """Raises until every running process has found the nodes, since the next request may reach any of them."""
        if not self._have_all_started and not all(await self._ask(_CAN_SERVE)):
            raise unavailable()
        self._have_all_started = True

    async def collect_metrics(self) -> list[Metric]:
        """Returns every process's own series.

        They are labelled rather than added up, because Prometheus would misread a sum that fell when one restarted.
        """
        families: dict[str, Metric] = {}
        for report in [self._own_metrics(), *await self._ask(_METRICS)]:
            for name, description, kind, samples in report:
                family = families.setdefault(name, Metric(name, description, kind))
                for sample in samples:
                    family.add_sample(*sample)
        return list(families.values())

    async def collect_recent_requests(self) -> list[Any]:
        """Returns the other processes' `RecentRequests.report`."""
        return await self._ask(_RECENT_REQUESTS)

    def _can_serve(self) -> bool:
        for check in (self._models.check_ready, self._models.check_healthy):
            with contextlib.suppress(RequestError):
                check()
                return True
        return False

    def _own_metrics(self) -> list[Any]:
        label = {PROCESS_LABEL: str(self._number)}
        report = []
        for family in self._metrics.collect():
            samples = [(sample.name, sample.labels | label, sample.value) for sample in family.samples]
            report.append((family.name, family.documentation, family.type, samples))
        return report

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            question = await reader.read()
            answers = {_METRICS: self._own_metrics, _RECENT_REQUESTS: self._recent_requests.report}
            if not writer.is_closing():
                writer.write(orjson.dumps(answers.get(question, self._can_serve)()))

    async def _ask(self, question: bytes) -> list[Any]:
        """Returns the answers of the processes that are running."""
        answers = await asyncio.gather(*(_ask_process(path, question) for path in self._other_sockets))
        return [answer for answer in answers if answer is not None]


async def _ask_process(path: Path, question: bytes) -> Any:
    with contextlib.suppress(OSError, orjson.JSONDecodeError):
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_unix_connection(path)
            with contextlib.closing(writer):
                writer.write(question)
                writer.write_eof()
                return orjson.loads(await reader.read())
    return None
