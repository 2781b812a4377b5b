"""Tables and documents in Markdown and CSV, in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

import msgspec

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.render.units import printable
from joulemesh_proto import __version__

Record = dict[str, str | float | None]
"""A row of a CSV file, by column."""

_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
# Beyond CommonMark's own, forges make links of bare addresses, and formulas of $...$.
_MARKS = re.compile(
    r"[\\`*\[\]<>|&~$@]|(?<![^\W_])_|(?<!\S)#|:(?=//)|(?<=www)\.|^[-+](?=[ -]|$)", re.IGNORECASE
)
_NUMBERED = re.compile(r"^(\d+)([.)])(?= |$)")
_ESCAPED_CODE = re.compile(r"(?<=[ (])\\`((?:\\[^`|]|[^\\`|\n])+)\\`(?!\\`)")
_STRING = rb'"(?:[^"\\]|\\.)*"'
_MESSAGES = re.compile(
    rb'"(?:message|remedy|rule|evidence)":%b|"failures":\[(?:%b,?)*\]' % (_STRING, _STRING)
)
"""The fields of a result's JSON that joulemesh words itself."""


def markdown_document(result: object, blocks: Iterable[str]) -> str:
    signed = [*filter(None, blocks), f"Written by joulemesh {__version__}."]
    return with_code("\n\n".join(signed) + "\n", result)


def with_code(document: str, *results: object) -> str:
    """Messages put commands and keys between backticks, which this makes code again.

    They also quote names. So where a user's own text has a backtick, all stay as they are.
    """
    if b"`" in _MESSAGES.sub(b"", msgspec.json.encode(results)):
        return document
    return _ESCAPED_CODE.sub(lambda code: "`" + re.sub(r"\\(.)", r"\1", code[1]) + "`", document)


def markdown_text(words: str) -> str:
    """Names and messages must not turn into links, HTML, lists or further cells."""
    return _NUMBERED.sub(r"\1\\\2", _MARKS.sub(r"\\\g<0>", printable(words).strip()))


def markdown_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], left: int | None = None
) -> str:
    """Columns after the first `left` are aligned to the right."""
    rule = ["---" if left is None or at < left else "---:" for at in range(len(header))]
    first, *rest = (
        [each if each == "-" else markdown_text(each) for each in row] for row in (header, *rows)
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (first, rule, *rest))


def markdown_list(items: Iterable[str]) -> str:
    return "\n".join(f"- {markdown_text(item)}" for item in items)


def csv_table(rows: Sequence[Record], first: Iterable[str] = ()) -> str:
    """The columns are the `first`, and then any others that a row has."""
    columns = dict.fromkeys([*first, *(column for row in rows for column in row)])
    lines = [map(cell, columns), *(map(cell, map(row.get, columns)) for row in rows)]
    return "".join(",".join(line) + "\n" for line in lines)


def codes(findings: Iterable[Finding]) -> Record:
    seen = dict.fromkeys((each.severity, each.code) for each in findings)
    return {
        f"{wanted}s": " ".join(code for severity, code in seen if severity == wanted)
        for wanted in ("error", "warning")
    }


def cell(value: str | float | None) -> str:
    """One field of a CSV file."""
    if not isinstance(value, str):
        return "" if value is None else repr(value).lower()
    text = printable(value)
    # A spreadsheet would run it as a formula, quoted or not.
    if text.lstrip().startswith(_FORMULA_SIGNS):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if text else ""
