"""A model's metrics, on Triton's port."""

from collections import Counter
from collections.abc import Iterable
from types import ModuleType
from typing import Any, Literal, NamedTuple

# Of every histogram, in seconds: from a GPU's step to a long wait on a CPU.
_BUCKETS = [0.002, 0.005, 0.01, 0.02, 0.04, 0.07, 0.1, 0.2, 0.4, 0.7, 1, 2, 4, 7, 10, 20, 40, 100, 300]
_VERBS = {"GAUGE": "set", "COUNTER": "increment", "HISTOGRAM": "observe"}


class Metric(NamedTuple):
    name: str
    kind: Literal["COUNTER", "GAUGE", "HISTOGRAM"]
    description: str
    # Its one label, if any, and that label's values.
    label: str = ""
    values: tuple[str, ...] = ("",)


class TritonMetrics:
    """For one thread. Each update is a round trip to Triton."""

    def __init__(self, backend: ModuleType, metrics: Iterable[Metric], own_labels: dict[str, str]) -> None:
        self._families: list[Any] = []
        self._series: dict[tuple[str, str], Any] = {}
        self._levels = Counter[tuple[str, str]]()
        for metric in metrics:
            kind = getattr(backend.MetricFamily, metric.kind)
            self._families.append(family := backend.MetricFamily(metric.name, metric.description, kind))
            buckets = {"buckets": _BUCKETS} if metric.kind == "HISTOGRAM" else {}
            for value in metric.values:
                labels = {metric.label: value} if metric.label else {}
                self._series[metric.name, value] = family.Metric(labels=labels | own_labels, **buckets)

    def update(self, metric: Metric, amount: float, label: str = "") -> None:
        """Set a gauge, add to a counter or observe."""
        getattr(self._series[metric.name, label], _VERBS[metric.kind])(amount)

    def follow(self, metric: Metric, level: int, label: str = "") -> None:
        """Bring a gauge or a counter to this level, at no cost if it is there."""
        if change := level - self._levels[metric.name, label]:
            self._levels[metric.name, label] = level
            self.update(metric, level if metric.kind == "GAUGE" else change, label)

    def close(self) -> None:
        # Triton wants metrics deleted before their families.
        self._series.clear()
        self._families.clear()
