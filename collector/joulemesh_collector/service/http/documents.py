"""Renders answers for people. Each runs in a worker, which alone imports what that takes."""

import msgspec

from joulemesh_collector.model import zones
from joulemesh_collector.model.report import Report
from joulemesh_collector.model.usage import Usage
from joulemesh_collector.service.http.shapes import CompareQuery, UsageQuery


def comparison(reports: dict[str, bytes], recorded: list[str], query: CompareQuery) -> bytes:
    """`reports` has each group's runs, by its label."""
    from joulemesh_collector.analysis.compare.metric import natural_key
    from joulemesh_collector.analysis.compare.verdicts import compare
    from joulemesh_collector.model.comparison import Terms
    from joulemesh_collector.pipeline.offline.repeats import of_report
    from joulemesh_collector.render.comparison.documents import markdown, spreadsheet
    from joulemesh_collector.render.comparison.page import comparison_page

    groups = {label: of_report(Report.from_json(each), recorded) for label, each in reports.items()}
    metric, form = query.metric, query.format
    if metric == "efficiency":
        metric = natural_key([each for repeats in groups.values() for each in repeats])
    result = compare(groups, Terms(metric=metric))
    writers = {"html": comparison_page, "markdown": markdown, "csv": spreadsheet}
    return writers[form](result).encode() if form in writers else result.to_json()


def usage(usage_json: bytes, query: UsageQuery) -> bytes:
    from joulemesh_collector.render.usage import markdown, spreadsheet
    from joulemesh_collector.render.usage_page import usage_page

    bill = msgspec.json.decode(usage_json, type=Usage)
    if query.format == "csv":
        return spreadsheet(bill).encode()
    write = usage_page if query.format == "html" else markdown
    return write(bill, zones.named(query.timezone, "timezone")).encode()


def report(report_json: bytes, form: str) -> bytes:
    from joulemesh_collector.render.documents import document

    return document(Report.from_json(report_json), form).encode()
