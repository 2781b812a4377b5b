"""`result_summary.json` of MLPerf Endpoints, whose client also serves Inference from v6.1 on."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import tzinfo
from pathlib import Path

from joulemesh_collector.formats import json_documents, log_search, stamps
from joulemesh_collector.formats.benchmarks import serving
from joulemesh_collector.formats.benchmarks.logged import Saved
from joulemesh_collector.formats.json_documents import Document, count, inner, number
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.trace import Recording

NAME = "MLPerf Endpoints or Inference v6.1 (result_summary.json)"

_MARK = re.compile(r'(?=.*"n_samples_issued"\s*:)(?=.*"duration_ns"\s*:)', re.DOTALL)
_NO_RESULT = re.compile(r"accuracy|audit|TEST\d\d.*")
_STARTED = b'"session.start_performance_tracking"'
_STAMP = re.compile(rb'"timestamp_ns"\s*:\s*(\d{1,18})\b')


def recognizes(path: Path) -> bool:
    return any(_summaries(path))


def read(path: Path, zone: tzinfo | None) -> list[Recording]:
    tests = [_test(file, path, json_documents.last(file)) for file in _summaries(path)]
    return serving.recordings(tests, path, "MLPerf Endpoints")


def _summaries(path: Path) -> Iterator[Path]:
    for file in log_search.matching(path, _MARK.match):
        if not any(map(_NO_RESULT.fullmatch, log_search.run_name(file, path).split("/"))):
            yield file


def _test(file: Path, root: Path, result: Document) -> serving.LoadTest:
    length = json_documents.length_ns((number(result.get("duration_ns")) or 0) / 1e9, file)
    # So far, the client writes 0 here.
    start, known = stamps.parse(str(result.get("test_started_at"))) or (0, False)
    start = start if known else 0
    folder = Path(os.path.abspath(file)).parent
    folder = folder.parent if folder.name == "performance" else folder
    output_tokens = count(inner(result, "output_sequence_lengths"), "total", file)
    # A request that failed is also among those that completed.
    completed, failed, succeeded = (
        count(result, f"n_samples_{key}", file) for key in ("completed", "failed", "succeeded")
    )
    if succeeded is None and completed is not None:
        succeeded = max(completed - (failed or 0), 0)
    tps, load = number(result.get("tps")), inner(result, "run_config", "load_pattern")
    name = re.sub(r"(^|/)(performance/)?result_summary$", "", log_search.run_name(file, root))
    return serving.LoadTest(
        suite="endpoints",
        name=name or folder.name or file.stem,
        saved=Saved(file, _monotonic_start(folder / "events.jsonl")),
        windows=[(start, start + length)],
        input_tokens=count(inner(result, "input_sequence_lengths"), "total", file),
        output_tokens=output_tokens,
        completed=succeeded,
        failed=failed,
        cut_short=result.get("complete") is False,
        settings={key: load.get(key) for key in ("type", "target_qps", "target_concurrency")},
        anchored=known,
        figures={"tokens_per_s": tps, "queries_per_s": number(result.get("qps"))},
        findings=list(_legacy_rate(tps, (output_tokens or 0) / length * 1e9)),
    )


def _monotonic_start(events: Path) -> int | None:
    """An accuracy test may follow before the summary is written, so its time can be far off."""
    with suppress(OSError):
        if events.is_file():
            with events.open("rb") as lines:
                started = next((line for line in lines if _STARTED in line[:200]), b"")
            return int(match[1]) if (match := _STAMP.search(started)) else None
    return None


def _legacy_rate(theirs: float | None, ours: float) -> Iterator[Finding]:
    if theirs and ours and theirs > 1.005 * ours:
        message = (
            f"The run made {ours:,.0f} output tokens/s from its first request to its last token, and"
            f" efficiency is of that time. MLPerf's {theirs:,.0f} is {theirs / ours - 1:.1%} higher:"
            " it puts the same tokens over a shorter time, which ends with the last request issued."
        )
        yield Finding("log_work", "info", message)
