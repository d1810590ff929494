"""One service's Prometheus metrics. Two services may share a process, so each has its own."""

import os
from collections.abc import Sequence
from typing import Generic, Literal, TypeVar

import prometheus_client as prometheus
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.multiprocess import MultiProcessCollector

M = TypeVar("M", bound=MetricWrapperBase)

CONTENT_TYPE = prometheus.CONTENT_TYPE_PLAIN_0_0_4
# The library's own variable. Where it is set, each process counts into a file in that folder.
SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_PREFIX = "agent_reach_"
_BUCKETS_SEC = (0.002, 0.01, 0.05, 0.25, 1, 2.5, 10, 30, 120, 600)
_MAX_NAMES = 200

prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]


class Series(dict[tuple[str, ...], M], Generic[M]):
    """A metric by its labels, at the cost of a look-up. Only the first label may come from users.

    Past a bound on its values, new ones are counted as `other`.
    """

    def __init__(self, metric: M) -> None:
        self._metric = metric
        self._names: set[str] = set()

    def start_at_zero(self, *series: tuple[str, ...]) -> None:
        """Prometheus sees no rise in a series that first appears at 1, so raises no alert."""
        for labels in series:
            _ = self[labels]

    def __missing__(self, labels: tuple[str, ...]) -> M:
        if labels[0] not in self._names and len(self._names) >= _MAX_NAMES:
            return self._metric.labels("other", *labels[1:])
        self._names.add(labels[0])
        return self.setdefault(labels, self._metric.labels(*labels))


class Metrics:
    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self.problems = Series(self.counter("problems", "Requests refused", ["code", "status"]))
        self.problems.start_at_zero(("internal_error", "500"))

    def counter(self, name: str, what: str, labels: Sequence[str] = ()) -> prometheus.Counter:
        return prometheus.Counter(_PREFIX + name, what, labels, registry=self._registry)

    def histogram(self, name: str, what: str, labels: Sequence[str] = ()) -> prometheus.Histogram:
        return self.standard_histogram(_PREFIX + name, what, labels, _BUCKETS_SEC)

    def standard_histogram(
        self, name: str, what: str, labels: Sequence[str], buckets: Sequence[float]
    ) -> prometheus.Histogram:
        """Under a name that a convention gives it."""
        return prometheus.Histogram(name, what, labels, registry=self._registry, buckets=buckets)

    def gauge(
        self,
        name: str,
        what: str,
        labels: Sequence[str] = (),
        *,
        over_workers: Literal["livesum", "livemax", "livemin", "livemostrecent"] = "livesum",
    ) -> prometheus.Gauge:
        return prometheus.Gauge(
            _PREFIX + name, what, labels, registry=self._registry, multiprocess_mode=over_workers
        )

    def exposition(self) -> bytes:
        if SHARED_FOLDER_VARIABLE not in os.environ:
            return prometheus.generate_latest(self._registry)
        together = prometheus.CollectorRegistry()
        MultiProcessCollector(together)  # type: ignore[no-untyped-call]
        return prometheus.generate_latest(together)
