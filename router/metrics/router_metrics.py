"""Gathers the router's Prometheus metrics: those of its process, of each model, and of each model's nodes."""

import asyncio
import time
from collections.abc import Iterable
from typing import NoReturn

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import Metric

from router.config import RouterSettings, SloSettings
from router.http.memory import MemoryBudget
from router.metrics.model_metrics import ModelMetrics
from router.metrics.node_metrics import collect_node_metrics, count_nodes
from router.metrics.series import SHORT_BUCKETS, SeriesGroup, WithPrefixedLabels, merge_families
from router.metrics.vllm_metrics import collect_vllm_gauges, with_vllm_names
from router.models.registry import ModelRegistry

_LAG_PROBE_SECONDS = 0.5


class Metrics:
    def __init__(self, settings: RouterSettings, memory: MemoryBudget, models: ModelRegistry) -> None:
        self._registry = models
        self._cluster_name = settings.cluster_name
        self._models: dict[tuple[str, str], ModelMetrics] = {}
        # This counts the requests whose model is not known. A router that has its own model replaces it.
        self.default = ModelMetrics(self._labels("", ""), SloSettings())
        self._series = SeriesGroup({"cluster": settings.cluster_name})
        ProcessCollector(registry=self._series.registry)
        self._lag = self._series.histogram(
            "event_loop_lag_seconds", "How late the event loop runs a timer.", SHORT_BUCKETS
        )
        self._series.gauge(
            "request_memory_ratio",
            "The share of the memory budget that requests hold.",
            lambda: memory.used / memory.total,
        )

    def of_model(self, name: str, version: str, slo: SloSettings) -> ModelMetrics:
        if (name, version) not in self._models:
            self._models[name, version] = ModelMetrics(self._labels(name, version), slo)
        return self._models[name, version]

    def forget_model(self, name: str, version: str) -> None:
        self._models.pop((name, version), None)

    async def watch_lag(self) -> NoReturn:
        while True:
            due = time.monotonic() + _LAG_PROBE_SECONDS
            await asyncio.sleep(_LAG_PROBE_SECONDS)
            self._lag.observe(max(time.monotonic() - due, 0))

    def collect(self) -> list[Metric]:
        """Returns this process's own series, without the nodes'."""
        models = dict.fromkeys([*self._models.values(), self.default])
        families = [*self._series.registry.collect(), *(each for model in models for each in model.collect())]
        families += [family for context in self._registry for family in collect_vllm_gauges(context)]
        return list(with_vllm_names(merge_families(families)))

    def render(self, router_families: Iterable[Metric]) -> bytes:
        """Returns the body of /metrics, which adds the series of the models' nodes to these."""
        node_families = [family for model in self._registry for family in collect_node_metrics(model)]
        # Without these zeros, no alert could tell that a model has lost all its nodes.
        node_families += [count_nodes(self._labels(name, ""), nodes=[]) for name in self._registry.missing_names]
        return generate_latest(WithPrefixedLabels([*router_families, *merge_families(node_families)]))

    def _labels(self, name: str, version: str) -> dict[str, str]:
        return {"cluster": self._cluster_name, "model_name": name, "model_version": version}
