"""Fetches the power of a run's windows from a Prometheus or InfluxDB server."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from joulemesh_collector.formats.power import prometheus
from joulemesh_collector.formats.power.contents import Contents
from joulemesh_collector.formats.power.prometheus import metric_meters, query_result
from joulemesh_collector.formats.power.prometheus.query_result import Metric, Result
from joulemesh_collector.formats.power_file import FileOptions, PowerFile
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.run import Window, iso_time
from joulemesh_collector.model.windows import merged
from joulemesh_collector.pipeline.offline import influx_series, power_files
from joulemesh_collector.remote.influxdb_query import Database, Query, is_query
from joulemesh_collector.remote.prometheus import Server, pages
from joulemesh_proto import exporters, nodeset
from joulemesh_proto.errors import InputError

MARGIN_S = 300
"""Around each window, so that its edges lie between samples even if scrapes are slow."""
_NS = 10**9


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
    return power_files.described(log, server.url, FileOptions(named))


def _of_influxdb(
    database: Database, texts: list[str], spans: list[tuple[int, int]], named: str, unit: str | None
) -> PowerFile:
    answers = []
    for text, query in [(text, Query.parse(text)) for text in texts]:
        if not (metrics := influx_series.fetch(database, query, spans)):
            raise _none(database.url, "points", text, spans)
        answers.append((query, metrics))
    return influx_series.power_file(answers, database.url, named or "influxdb", unit)


def _of_prometheus(
    server: Server, selectors: Sequence[str], spans: list[tuple[int, int]], named: str
) -> PowerFile:
    result = _fetch(server, selectors or [metric_meters.KNOWN], spans)
    if not result.metrics:
        raise _none(
            server.url, "samples", " or ".join(selectors) or "any known power metric", spans
        )
    if any(metric.name == exporters.HWMON for metric in result.metrics):
        about = _fetch(server, metric_meters.ABOUT_HWMON, spans)
        result = Result(result.metrics + about.metrics, result.warnings + about.warnings)
    return prometheus.power_file(Contents(server.url), result, named or "prometheus")


def _none(url: str, what: str, query: str, spans: list[tuple[int, int]]) -> InputError:
    return InputError(
        f"{url} has no {what} of {query} from {iso_time(spans[0][0] * _NS)} to"
        f" {iso_time(spans[-1][1] * _NS)}; check --query, the times and how long the server keeps {what}"
    )


def _fetch(server: Server, selectors: Sequence[str], spans: list[tuple[int, int]]) -> Result:
    metrics: list[Metric] = []
    warnings: list[str] = []
    for selector, span in product(selectors, spans):
        for answer, after_s, until_s in pages(server, selector, *span):
            result = query_result.from_json(answer, server.url)
            warnings += result.warnings
            for each in result.metrics:
                metrics.append(
                    each.where((each.stamps_ns > after_s * _NS) & (each.stamps_ns <= until_s * _NS))
                )
    return Result(query_result.merged(metrics), warnings)
