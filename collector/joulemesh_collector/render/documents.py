"""A report, comparison, sweep or usage, in each of the formats that people read or share."""

import io
import pkgutil
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias

if TYPE_CHECKING:
    from joulemesh_collector.model.comparison import Result
    from joulemesh_collector.model.report import Report
    from joulemesh_collector.model.usage import Usage

Shown: TypeAlias = "Report | Result | Usage"

FORMATS = ("html", "markdown", "csv")
_OF_COMPARISON = {
    "text": "comparison.text:print_comparison",
    "html": "comparison.page:comparison_page",
    "markdown": "comparison.documents:markdown",
    "csv": "comparison.documents:spreadsheet",
}
_WRITERS = {
    "report": {
        "text": "text:print_report",
        "html": "report_page:report_page",
        "markdown": "markdown:markdown",
        "csv": "spreadsheet:spreadsheet",
    },
    "usage": {
        "text": "usage:print_usage",
        "html": "usage_page:usage_page",
        "markdown": "usage:markdown",
        "csv": "usage:spreadsheet",
    },
    "comparison": _OF_COMPARISON,
    "sweep": _OF_COMPARISON,
}
"""By the result's schema. Named and not imported, since they need Rich, NumPy or Jinja."""


def document(result: Shown, form: str, **settings: object) -> str:
    """The one setting is a usage's `zone`."""
    if form == "text":
        print_text(result, file := io.StringIO(), **settings)
        return file.getvalue().rstrip("\n")
    return str(_writer(result, form)(result, **settings))


def print_text(result: Shown, file: TextIO, **settings: object) -> None:
    _writer(result, "text")(result, file, **settings)


def _writer(result: Shown, form: str) -> Any:
    kind = result.schema.removeprefix("joulemesh.").partition("/")[0]
    return pkgutil.resolve_name(f"{__package__}.{_WRITERS[kind][form]}")
