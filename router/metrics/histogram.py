"""A histogram for one thread. The library's takes locks, and a tenth of the router's time for a token."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class QuickHistogram(Collector):
    def __init__(self, name: str, help: str, edges: Sequence[float], cluster_name: str) -> None:
        self._name, self._help, self._cluster_name = name, help, cluster_name
        self._edges = [*map(float, edges), float("inf")]
        self._counts, self._sum = [0] * len(self._edges), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._edges, value)] += 1
        self._sum += value

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._help, labels=["cluster"])
        buckets = zip(map(floatToGoString, self._edges), itertools.accumulate(self._counts), strict=True)
        family.add_metric([self._cluster_name], list(buckets), self._sum)
        yield family
