"""Copies the labels that identify a series to names that no metrics collector uses.

Collectors often attach a `cluster` or `node` label of their own, and then rename or drop the one that was scraped.
The dashboards and alerts therefore select by `baton_cluster` and `baton_node`.
"""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

_COPIED_LABELS = ("cluster", "node")


class WithPrefixedLabels(Collector):
    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [sample._replace(labels=_with_copies(sample.labels)) for sample in family.samples]
            yield family


def _with_copies(labels: dict[str, str]) -> dict[str, str]:
    return labels | {f"baton_{name}": labels[name] for name in _COPIED_LABELS if name in labels}
