"""The report in Markdown."""

from collections.abc import Iterable, Iterator

from joulemesh_collector.model.report import Report, RunReport
from joulemesh_collector.render import phrases, rules, scores, tables, units
from joulemesh_collector.render.markup import markdown_document, markdown_table, markdown_text
from joulemesh_collector.render.notices import notices
from joulemesh_collector.render.titles import title
from joulemesh_collector.render.units import label_text


def markdown(report: Report) -> str:
    blocks = [f"# Energy of {markdown_text(str(title(report)))}"]
    blocks += [f"> **{each.title}.** {markdown_text(each.text)}" for each in notices(report)]
    if len(report.runs) > 1:
        blocks += [_lines(phrases.answer(report)), markdown_table(*tables.runs(report))]
        for run, label in zip(report.runs, tables.labels(report.runs), strict=True):
            blocks += [f"## {markdown_text(label)}", *_run(run, phrases.headline(run))]
    else:
        blocks += _run(report.runs[0], phrases.answer(report))
    blocks.append(markdown_text(scores.difference(report) or ""))
    for name, rulings in rules.checklists(report).items():
        rows = [(c.id, rules.WORDS[c.verdict], c.rule, evidence) for c, evidence, _ in rulings]
        blocks += [
            f"## Rules of {markdown_text(name)}",
            "As joulemesh reads them; no official review.",
            markdown_table(("Id", "Verdict", "Rule", "Evidence"), rows),
        ]
    if findings := list(phrases.condensed(tables.findings(report))):
        said = [(each.severity, f"{text} ({each.code})") for each, text in findings]
        blocks += ["## Findings", _lines(said)]
    return markdown_document(report, blocks)


def _run(run: RunReport, lines: Iterable[phrases.Line]) -> Iterator[str]:
    about = (
        f"From {run.start} for {units.duration(run.duration_s)}, id {run.id}. {tables.flags(run)}"
    )
    yield markdown_text(about)
    yield markdown_text(label_text(run.labels))
    yield _lines(lines)
    if run.energy is not None:
        shown = tables.notable_devices(run.devices)
        yield markdown_table(*tables.devices(shown))
        if rest := len(run.devices) - len(shown):
            yield f"And {rest:,} more devices, measured at least as fully; `--csv` has them all."
    if len(run.phases) > 1:
        yield markdown_table(*tables.phases(run))
    if models := tables.models(run):
        yield markdown_table(*models)


def _lines(lines: Iterable[phrases.Line]) -> str:
    """A line with no label goes on from the one before."""
    items, last = [], ""
    for label, said in lines:
        last = label or last
        items.append(f"- **{last}:** {markdown_text(said)}")
    return "\n".join(items)
