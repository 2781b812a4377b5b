"""The helper's side of reports and traces."""

import itertools
import pickle
import time
from pathlib import Path
from typing import Any

from joulemesh.measuring import rescue
from joulemesh.options import common, file_options, selection
from joulemesh.options.declaring import group, read, text
from joulemesh.options.usage import Question
from joulemesh.options.window import window
from joulemesh_collector.model import mark_findings
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import Report, RunReport
from joulemesh_collector.model.streamed import Streamed
from joulemesh_collector.render.documents import document
from joulemesh_collector.render.runs import runs_json
from joulemesh_proto.errors import JoulemeshError

_WAIT_S = 15.0
_ASK_AGAIN_S = 0.5


def answer(request: dict[str, Any]) -> bytes:
    if request["do"] == "page":
        return document(Report.from_json(request["report"].encode()), "html").encode()
    if request["do"] == "usage":
        [question] = read(request["words"], question=group(Question))
        return bytes(question.ask().to_json())
    if request["do"] in ("list", "edit"):
        return _of_runs(request)
    return _of_files(request) if request["do"] == "analyze" else _of_store(request)


def _of_runs(request: dict[str, Any]) -> bytes:
    editing = request["do"] == "edit"
    options = selection.change if editing else selection.listing
    asked, place = read(request["words"], asked=options, place=common.stored_place)
    with place.open(existing=editing) as backend:
        return runs_json([backend.change(asked)] if editing else backend.runs(asked))


def _of_files(request: dict[str, Any]) -> bytes:
    from joulemesh_collector.analysis.report.build import build_report
    from joulemesh_collector.pipeline.offline.files import load

    files, rules = read(request["words"], files=file_options.files, rules=common.rules)
    recordings = load(files)
    if request.get("traces"):
        if (recording := next(itertools.islice(recordings, request["index"], None), None)) is None:
            raise JoulemeshError("the run is no longer in its files")
        return _table(Streamed.of(recording))
    return build_report(recordings, rules, timeline=True).to_json()


def _of_store(request: dict[str, Any]) -> bytes:
    if "block" in request and (saved := rescue.find(request["id"])):
        return _of_rescued(request, saved)
    words = [*request["place"], *request.get("window", ())]
    place, asked, chosen = read(
        words, place=common.stored_place, asked=window, chosen=selection.filters
    )
    chosen.runs[:] = [] if request["id"] is None else [text(str(request["id"]))]
    asked.wait_s = _WAIT_S
    with place.open(existing=True) as backend:
        selection.name_runs(backend, chosen, asked)
        del asked.runs[:-1]
        if request.get("traces"):
            recordings = backend.recordings(asked)
            return _table(next(recordings))
        asked.timeline = True
        report: Report = backend.report(asked)
        deadline = time.monotonic() + _WAIT_S
        if "block" in request:
            # The other nodes leave the block at about the same time.
            while _has(report, mark_findings.PENDING) and time.monotonic() < deadline:
                time.sleep(_ASK_AGAIN_S)
                report = backend.report(asked)
            _add_what_the_job_knows(report, request)
    return report.to_json()


def _of_rescued(request: dict[str, Any], bundle: Path) -> bytes:
    made = _of_files(request | {"words": ["--", str(bundle)], "index": 0})
    if request.get("traces"):
        return made
    _add_what_the_job_knows(report := Report.from_json(made), request)
    return report.to_json()


def _has(report: Report, code: str) -> bool:
    return any(finding.code == code for finding in report.runs[0].findings)


def _add_what_the_job_knows(report: Report, request: dict[str, Any]) -> None:
    run: RunReport = report.runs[0]
    lost = request["lost"]
    if request["joined"]:
        message = (
            f"This is the enclosing run {run.name!r} so far, of which the block is the phase"
            f" {request['block']!r}. `joulemesh run` prints the whole when its command ends."
        )
        run.findings.insert(0, Finding("run_joined", "warning", message))
    elif _has(report, "run_open"):
        lost = lost or "the helper process could not close the run"
    if lost and not _has(report, "marks_lost"):
        mark_findings.add_loss(run, lost)


def _table(streamed: Streamed) -> bytes:
    from joulemesh_collector.pipeline.export.tables import data_frame

    return pickle.dumps(data_frame(streamed), pickle.HIGHEST_PROTOCOL)
