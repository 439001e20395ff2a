"""A model's metrics, on Triton's port."""

from collections import Counter
from collections.abc import Iterable
from types import ModuleType
from typing import Any, Literal, NamedTuple

# Of every histogram, in seconds: from a GPU's step to a long wait on a CPU.
_BUCKETS = [0.002, 0.005, 0.01, 0.02, 0.04, 0.07, 0.1, 0.2, 0.4, 0.7, 1, 2, 4, 7, 10, 20, 40, 100, 300]
# A series lasts as long as Triton, so keys beyond the first so many share one name.
_MOST_KEYS, _OTHER_KEYS = 1000, "(other)"
_VERBS = {"GAUGE": "set", "COUNTER": "increment", "HISTOGRAM": "observe"}


class Metric(NamedTuple):
    name: str
    kind: Literal["COUNTER", "GAUGE", "HISTOGRAM"]
    description: str
    # Its one label, if any, and that label's values.
    label: str = ""
    values: tuple[str, ...] = ("",)
    # It also has the label `key`, whose values are not known in advance.
    by_key: bool = False


class TritonMetrics:
    """For one thread. Each update is a round trip to Triton."""

    def __init__(self, backend: ModuleType, metrics: Iterable[Metric], own_labels: dict[str, str]) -> None:
        self._own_labels = own_labels
        self._families: dict[str, Any] = {}
        self._series: dict[tuple[str, str, str], Any] = {}
        self._levels = Counter[tuple[str, str]]()
        self._keys: set[str] = set()
        for metric in metrics:
            kind = getattr(backend.MetricFamily, metric.kind)
            self._families[metric.name] = backend.MetricFamily(metric.name, metric.description, kind)
            for value in metric.values:
                self._find(metric, value, _OTHER_KEYS)

    def update(self, metric: Metric, amount: float, label: str = "", key: str = _OTHER_KEYS) -> None:
        """Set a gauge, add to a counter or observe."""
        if metric.by_key and len(self._keys) < _MOST_KEYS:
            self._keys.add(key)
        series = self._find(metric, label, key if key in self._keys else _OTHER_KEYS)
        getattr(series, _VERBS[metric.kind])(amount)

    def follow(self, metric: Metric, level: int, label: str = "") -> None:
        """Bring a gauge or a counter to this level, at no cost if it is there."""
        if change := level - self._levels[metric.name, label]:
            self._levels[metric.name, label] = level
            self.update(metric, level if metric.kind == "GAUGE" else change, label)

    def close(self) -> None:
        # Triton wants metrics deleted before their families.
        self._series.clear()
        self._families.clear()

    def _find(self, metric: Metric, value: str, key: str) -> Any:
        if (place := (metric.name, value, key)) not in self._series:
            labels = {metric.label: value} if metric.label else {}
            labels |= self._own_labels | ({"key": key} if metric.by_key else {})
            buckets = {"buckets": _BUCKETS} if metric.kind == "HISTOGRAM" else {}
            self._series[place] = self._families[metric.name].Metric(labels=labels, **buckets)
        return self._series[place]
