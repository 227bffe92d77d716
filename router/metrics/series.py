"""Helpers that make and merge Prometheus series."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

LONG_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
SHORT_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_PREFIXED_LABELS = ("cluster", "node")


class SeriesGroup:
    """Makes series that all have the same values for some labels. Their names get the prefix."""

    def __init__(self, labels: Mapping[str, str], prefix: str = "baton_") -> None:
        self._prefix = prefix
        self.registry = CollectorRegistry()
        self._labels = labels

    def counter(self, name: str, description: str) -> Counter:
        return self.counter_family(name, description)()

    def counters(self, name: str, description: str, label: str, values: Iterable[str]) -> dict[str, Counter]:
        family = self.counter_family(name, description, label)
        return {value: family(value) for value in values}

    def counter_family(self, name: str, description: str, *labels: str) -> Callable[..., Counter]:
        """Returns a function that takes the values of these further labels."""
        counter = Counter(self._prefix + name, description, [*self._labels, *labels], registry=self.registry)
        return lambda *values: counter.labels(*self._labels.values(), *values)

    def gauge(self, name: str, description: str, read: Callable[[], float]) -> None:
        gauge = Gauge(self._prefix + name, description, list(self._labels), registry=self.registry)
        gauge.labels(*self._labels.values()).set_function(read)

    def histogram(self, name: str, description: str, buckets: Sequence[float]) -> "QuickHistogram":
        histogram = QuickHistogram(self._prefix + name, description, buckets, self._labels)
        self.registry.register(histogram)
        return histogram


def merge_families(families: Iterable[Metric]) -> list[Metric]:
    """The text format wants all the series of one name together."""
    merged: dict[str, Metric] = {}
    for family in families:
        merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples += family.samples
    return list(merged.values())


class QuickHistogram(Collector):
    """A histogram for one thread. The library's takes locks, which cost a tenth of the router's time per token."""

    def __init__(self, name: str, description: str, buckets: Sequence[float], labels: Mapping[str, str]) -> None:
        self._name = name
        self._description = description
        self._labels = labels
        self._edges = [*map(float, buckets), math.inf]
        self._counts = [0] * len(self._edges)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._edges, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._description, labels=list(self._labels))
        buckets = zip(map(floatToGoString, self._edges), itertools.accumulate(self._counts), strict=True)
        family.add_metric(list(self._labels.values()), list(buckets), self._sum)
        yield family


class WithPrefixedLabels(Collector):
    """Repeats the `cluster` and `node` labels of some series as `baton_cluster` and `baton_node`.

    Scrapers often attach a `cluster` or `node` label of their own, and then rename or drop the one that was scraped.
    The dashboards and alerts therefore select by the prefixed labels.
    """

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            family.samples = [sample._replace(labels=_with_prefixed(sample.labels)) for sample in family.samples]
            yield family


def _with_prefixed(labels: dict[str, str]) -> dict[str, str]:
    return labels | {f"baton_{name}": labels[name] for name in _PREFIXED_LABELS if name in labels}
