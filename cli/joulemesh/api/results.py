"""Reports as the Python API hands them out, from files or from a store."""

import html
import importlib.util
import os
import pickle
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from joulemesh.api import calling
from joulemesh_collector.model import report as model
from joulemesh_collector.render.documents import document
from joulemesh_proto.errors import JoulemeshError

if TYPE_CHECKING:
    import pandas

File = str | os.PathLike[str]


class RunReport(model.RunReport, kw_only=True, dict=True):
    """One run, field for field as in the JSON."""

    def traces(self) -> "pandas.DataFrame":
        """Every reading, a row each, with the columns of `joulemesh export --format csv`."""
        if importlib.util.find_spec("pandas") is None:
            raise JoulemeshError("traces need pandas; run `pip install 'joulemesh[pandas]'`")
        if "request" not in self.__dict__:
            raise JoulemeshError(
                "this copy of a report has no readings; get it from joulemesh.load"
            )
        return pickle.loads(calling.answer(self.__dict__["request"] | {"traces": True}))

    def __str__(self) -> str:
        return document(self._alone(), "text")

    def _repr_html_(self) -> str:
        return _frame(self._alone())

    def _alone(self) -> model.Report:
        summary = model.Summary(method="mean", runs=[self.id])
        return model.Report(runs=[self], summary=summary, **self.__dict__.get("of_set", {}))


class Report(model.Report, kw_only=True):
    """Runs and their summary, field for field as in the JSON."""

    runs: list[RunReport]  # type: ignore[assignment]

    def __str__(self) -> str:
        return document(self, "text")

    def _repr_html_(self) -> str:
        return _frame(self)


def analyze(
    path: File | None = None,
    *,
    power: File | Sequence[File] | Mapping[str, File] | None = None,
    start: str | datetime | None = None,
    end: str | datetime | None = None,
    system: File | None = None,
    work: Mapping[str, float] | None = None,
    labels: Mapping[str, object] | None = None,
    **options: object,
) -> Report:
    """The report of a benchmark's logs and power files. Keywords are `joulemesh analyze`'s options."""
    words = calling.words(power=power, start=start, end=end, system=system, work=work, **options)
    words += calling.words(label=labels)
    words += [] if path is None else ["--", os.fspath(path)]
    return fetch({"do": "analyze", "words": words})


def load(
    run: str | None = None,
    *,
    where: Mapping[str, object] | None = None,
    since: str | datetime | None = None,
    until: str | datetime | None = None,
    nodes: str | Sequence[str] | None = None,
    start: str | datetime | None = None,
    end: str | datetime | None = None,
    last: str | float | None = None,
    timezone: str | None = None,
    collector: str | None = None,
    credentials: File | None = None,
    data_dir: File | None = None,
    store: str | None = None,
) -> RunReport:
    """The report of the newest stored run that fits, or of a window, as `joulemesh report`."""
    place = calling.words(
        collector=collector, credentials=credentials, data_dir=data_dir, store=store
    )
    named = nodes if nodes is None or isinstance(nodes, str) else ",".join(nodes)
    window = calling.words(nodes=named, start=start, end=end, last=last, timezone=timezone)
    filters = calling.words(where=where, since=since, until=until)
    report = fetch({"do": "report", "place": place, "id": run, "window": window + filters}).runs[0]
    # Its traces do not depend on labels, which may be edited meanwhile.
    report.__dict__["request"]["window"] = window
    if report.id == "window":
        # Its traces are of the same time, however much later they are asked for.
        devices = ",".join(device.name for device in report.devices)
        window = calling.words(nodes=named or devices, start=report.start, end=report.end)
        report.__dict__["request"] |= {"id": None, "window": window}
    return report


def fetch(request: dict[str, Any]) -> Report:
    request = request | {"cwd": os.getcwd()}
    report = msgspec.json.decode(calling.answer(request), type=Report)
    for index, run in enumerate(report.runs):
        run.__dict__["request"] = request | {"id": run.id, "index": index}
    if len(report.runs) == 1:
        of_set = {"mlperf": report.mlperf, "findings": report.findings, "rules": report.rules}
        report.runs[0].__dict__["of_set"] = of_set
    return report


def _frame(report: model.Report) -> str:
    """In a frame, the page's styles and the notebook's leave each other alone."""
    page = calling.ask({"do": "page", "report": report.to_json().decode()}).decode()
    return (
        '<iframe title="joulemesh report" sandbox="allow-scripts"'
        ' style="width:100%;height:42rem;border:0;resize:vertical"'
        f' srcdoc="{html.escape(page)}"></iframe>'
    )
