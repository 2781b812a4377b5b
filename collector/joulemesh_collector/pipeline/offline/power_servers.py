"""Fetches the power of a run's windows from a Prometheus or InfluxDB server."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from joulemesh_collector.formats.power import description, prometheus
from joulemesh_collector.formats.power.contents import Contents
from joulemesh_collector.formats.power.prometheus import metric_meters, query_result
from joulemesh_collector.formats.power.prometheus.query_result import Metric
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import Window, iso_time
from joulemesh_collector.model.windows import merged
from joulemesh_collector.pipeline.offline import influx_series, power_files
from joulemesh_collector.remote.influxdb_query import Database, Query, is_query, points
from joulemesh_collector.remote.prometheus import Server, samples
from joulemesh_proto import exporters, nodeset
from joulemesh_proto.errors import InputError

MARGIN_S = 300
"""Around each window, so that its edges lie between samples even if scrapes are slow."""
_PAGE_S = 3600
_NS = 10**9
Page = TypeVar("Page")


def read(
    server: Server | Database,
    queries: Sequence[str],
    windows: Sequence[Window],
    named: str,
    unit: str | None = None,
) -> PowerFile:
    """`named` is the device that the user gave, or "". Each server takes the queries of its kind."""
    spans = merged((start // _NS - MARGIN_S, -(-end // _NS) + MARGIN_S) for start, end in windows)
    own = [each for each in queries if is_query(each) == isinstance(server, Database)]
    if isinstance(server, Database):
        log = _of_influxdb(server, own, spans, named, unit)
        selected = all(Query.parse(each).narrowed for each in own)
    else:
        log, selected = _of_prometheus(server, own, spans, named), bool(own)
    log = power_files.of_device(log, named, server.url)
    if not selected and len(log.devices) != 1:
        message = (
            f"{server.url} meters {nodeset.fold(spec.name for spec in log.devices)}, and all were"
            " counted. If the run used only some, select those with --query."
        )
        log = replace(log, findings=[*log.findings, Finding("all_devices", "warning", message)])
    return replace(log, description=description.line(server.url, log, FileOptions(named)))


def _of_influxdb(
    database: Database, texts: list[str], spans: list[tuple[int, int]], named: str, unit: str | None
) -> PowerFile:
    log = Contents(database.url)
    for text, query in [(text, Query.parse(text)) for text in texts]:
        pages = _pages(partial(points, database, query), spans)
        pieces = (influx_series.metric_of(each) for page, _, _ in pages for each in page)
        if not (metrics := query_result.merged(pieces)):
            raise _none(database.url, "points", text, spans)
        influx_series.add(log, query, metrics, named or "influxdb", unit)
    return log.power_file()


def _of_prometheus(
    server: Server, selectors: Sequence[str], spans: list[tuple[int, int]], named: str
) -> PowerFile:
    log = Contents(server.url)

    def fetch(selectors: Sequence[str]) -> list[Metric]:
        return query_result.merged(
            each.where((each.stamps_ns > after_s * _NS) & (each.stamps_ns <= until_s * _NS))
            for selector in selectors
            for page, after_s, until_s in _pages(partial(samples, server, selector), spans)
            for each in query_result.from_json(page, log)
        )

    if not (metrics := fetch(selectors or [metric_meters.KNOWN])):
        asked = " or ".join(selectors) or "any known power metric"
        raise _none(server.url, "samples", asked, spans)
    if any(metric.name == exporters.HWMON for metric in metrics):
        metrics += fetch(metric_meters.ABOUT_HWMON)
    return prometheus.power_file(log, metrics, named or "prometheus")


def _pages(
    ask: Callable[[int, int], Page | None], spans: list[tuple[int, int]]
) -> Iterator[tuple[Page, int, int]]:
    """Each answer with its first and last second. Where there is none, half as much is asked."""
    for start_s, end_s in spans:
        at_s, length_s = start_s, _PAGE_S
        while at_s < end_s:
            until_s = min(at_s + length_s, end_s)
            if (page := ask(at_s, until_s)) is None:
                length_s = (until_s - at_s) // 2
            else:
                yield page, at_s, until_s
                at_s = until_s


def _none(url: str, what: str, query: str, spans: list[tuple[int, int]]) -> InputError:
    return InputError(
        f"{url} has no {what} of {query} from {iso_time(spans[0][0] * _NS)} to"
        f" {iso_time(spans[-1][1] * _NS)}; check --query, the times and how long the server keeps {what}"
    )
