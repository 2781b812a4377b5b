"""Renders answers for people. Each runs in a worker, which alone imports what that takes."""

import msgspec

from joulemesh_collector.model import zones
from joulemesh_collector.model.report import Report
from joulemesh_collector.model.usage import Usage
from joulemesh_collector.render.documents import FORMATS, document
from joulemesh_collector.service.http.shapes import CompareQuery, UsageQuery


def comparison(reports: dict[str, bytes], recorded: list[str], query: CompareQuery) -> bytes:
    """`reports` has each group's runs, by its label."""
    from joulemesh_collector.analysis.compare.metric import natural_key
    from joulemesh_collector.analysis.compare.verdicts import compare
    from joulemesh_collector.model.comparison import Terms
    from joulemesh_collector.pipeline.offline.repeats import of_report

    groups = {label: of_report(Report.from_json(each), recorded) for label, each in reports.items()}
    metric, form = query.metric, query.format
    if metric == "efficiency":
        metric = natural_key([each for repeats in groups.values() for each in repeats])
    result = compare(groups, Terms(metric=metric))
    return document(result, form).encode() if form in FORMATS else result.to_json()


def usage(usage_json: bytes, query: UsageQuery) -> bytes:
    bill = msgspec.json.decode(usage_json, type=Usage)
    return document(bill, query.format, zone=zones.named(query.timezone, "timezone")).encode()


def report(report_json: bytes, form: str) -> bytes:
    return document(Report.from_json(report_json), form).encode()
