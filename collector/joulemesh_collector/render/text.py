"""The report in a terminal."""

from collections.abc import Iterable, Iterator
from typing import TextIO

from rich.console import Group, RenderableType

from joulemesh_collector.model.report import Report
from joulemesh_collector.render import phrases, rules, tables, terminal, units
from joulemesh_collector.render.terminal import text
from joulemesh_collector.render.units import label_text

_VERDICT_STYLES = {"fail": "bold red", "unknown": "yellow", "pass": "green"}


def print_report(report: Report, file: TextIO) -> None:
    figures = _runs(report) if len(report.runs) > 1 else _run(report)
    findings = terminal.finding_rows(phrases.condensed(tables.findings(report)))
    terminal.show(file, *figures, *_rules(report), terminal.labelled(findings))


def _lines(lines: Iterable[phrases.Line]) -> RenderableType:
    return terminal.labelled(
        (text(label, "dim"), text(said, "" if number else "bold"))
        for number, (label, said) in enumerate(lines)
    )


def _run(report: Report) -> Iterator[RenderableType]:
    run = report.runs[0]
    title = text(run.name, "bold")
    title.append_text(text(f"  {run.start}  {units.duration(run.duration_s)}  id {run.id}", "dim"))
    if flags := tables.flags(run):
        title.append(f"  {flags}", "bold yellow")
    yield title
    if run.labels:
        yield text(label_text(run.labels), "dim")
    yield _lines(phrases.answer(report))
    if run.energy is not None and len(run.devices) > 1:
        shown = tables.notable_devices(run.devices)
        yield terminal.table(tables.devices(shown), spare="Mean power")
        if rest := len(run.devices) - len(shown):
            yield text(
                f"  and {rest:,} more, measured at least as fully; --json has them all", "dim"
            )
    if len(run.phases) > 1:
        yield terminal.table(tables.phases(run))
    if models := tables.models(run):
        yield terminal.table(models)


def _runs(report: Report) -> Iterator[RenderableType]:
    yield terminal.table(tables.runs(report), spare="Mean power")
    if lines := list(phrases.answer(report)):
        yield _lines(lines)


def _rules(report: Report) -> Iterator[RenderableType]:
    for name, rulings in rules.checklists(report).items():
        rows = (
            (
                text(f"{check.id} {rules.WORDS[check.verdict]}", _VERDICT_STYLES[check.verdict]),
                text(f"{check.rule}: {evidence}"),
            )
            for check, evidence, _ in rulings
        )
        title = text(f"  Rules of {name}, as joulemesh reads them; no official review", "dim")
        yield Group(title, terminal.labelled(rows))
