"""Builds a page of metrics in Prometheus's text format."""

from collections.abc import Iterable, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Rows = Iterable[tuple[Mapping[str, str], float | None]] | float | None
"""Labels and values, or one value with no labels. None is left out."""


class Page:
    def __init__(self) -> None:
        self._families: list[Metric] = []

    def gauge(self, name: str, meaning: str, rows: Rows) -> None:
        self._add(GaugeMetricFamily(f"joulemesh_{name}", meaning), name, rows)

    def counter(self, name: str, meaning: str, rows: Rows) -> None:
        self._add(CounterMetricFamily(f"joulemesh_{name}", meaning), name, rows)

    def collect(self) -> Iterable[Metric]:
        return self._families

    def encode(self) -> bytes:
        return generate_latest(self)

    def _add(self, family: Metric, name: str, rows: Rows) -> None:
        for labels, value in rows if isinstance(rows, Iterable) else [({}, rows)]:
            if value is not None:
                family.add_sample(f"joulemesh_{name}", dict(labels), value)
        if family.samples:
            self._families.append(family)
