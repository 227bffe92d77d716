"""A node's own /metrics. Like the router's, it needs no secret, and shows nothing of any request."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from common_engine.config import NodeSettings
from common_engine.node.metrics import MODEL_LABELS, collect_status_metrics, vllm_gauges
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.membership import Member
from common_engine.support.network import listen


@contextlib.asynccontextmanager
async def serve_metrics(
    settings: NodeSettings, member: Member, read_status: Callable[[], pb.NodeStatus]
) -> AsyncIterator[int]:
    """Yields the port."""
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StatusCollector(settings, member, read_status))

    async def respond(request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"content-type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.router.add_get("/metrics", respond)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    with listen(settings.host, settings.metrics_port, "--metrics-port") as listener:
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield listener.getsockname()[1]
        finally:
            await runner.cleanup()


class _StatusCollector(Collector):
    def __init__(self, settings: NodeSettings, member: Member, read_status: Callable[[], pb.NodeStatus]) -> None:
        self._model_labels = (settings.cluster_name, settings.served_names[0], settings.model_version or "")
        self._member = member
        self._read_status = read_status

    def collect(self) -> Iterator[Metric]:
        status = self._read_status()
        yield from collect_status_metrics({(*self._model_labels, self._member.role, self._member.id): status})
        labels = dict(zip(MODEL_LABELS, self._model_labels, strict=True)) | {"engine": self._member.id}
        yield from vllm_gauges(labels, [status], num_running=status.load.running, num_waiting=status.load.waiting)
