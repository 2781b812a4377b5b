"""Finds the files of MLPerf Inference results, in any round's folders or in none."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from joulemesh_collector.formats import text
from joulemesh_collector.formats.mlperf.inference import loadgen
from joulemesh_collector.formats.mlperf.training import training_layout
from joulemesh_proto.errors import InputError

RANGING = "ranging"

# Compliance tests repeat a performance run under other settings.
_NO_RESULTS = re.compile(r"\..*|power|TEST\d\d.*")
_RUN = re.compile(r"run_\d+|testing|performance", re.IGNORECASE)
_HEAD_BYTES = 1 << 13


def detail_logs(path: Path) -> Iterator[Path]:
    """Those at or below `path`. A summary stands for the detail log beside it."""
    if not os.path.isdir(path):
        summary = path.with_name(path.name.replace("summary", "detail")) if path.name else path
        yield from [each for each in (path, summary) if _holds_log(each, text.HEAD_BYTES)][:1]
        return
    for folder, children, names in os.walk(path):
        children[:] = sorted(
            (n for n in children if not _NO_RESULTS.fullmatch(n)), key=training_layout.natural
        )
        yield from _logs_among(Path(folder), names)


def _logs_among(folder: Path, names: list[str]) -> list[Path]:
    """Beside a log under LoadGen's own name, others are captured output that repeats it."""
    every = training_layout.distinct(folder / name for name in names if not name.startswith("."))
    files = [file for file in every if text.plain_name(file).lower().endswith((".txt", ".log"))]
    named = [file for file in files if "detail" in file.name.lower()]
    for candidates in (named, files):
        if logs := [file for file in candidates if _holds_log(file, _HEAD_BYTES)]:
            return logs
    return []


def folder_of(log: Path) -> Path:
    return Path(os.path.abspath(log)).parent


def power_log(log: Path) -> Path | None:
    beside = (log.with_name(name) for name in ("spl.txt", "spl.txt.gz"))
    return next((path for path in beside if os.path.lexists(path)), None)


def ranging_log(log: Path) -> Path | None:
    folder = folder_of(log).parent / RANGING
    return next(detail_logs(folder), None) if os.path.isdir(folder) else None


def scenario_folder(log: Path) -> Path | None:
    """The one in its benchmark's folder. It may name another scenario than the log was run in."""
    folder = own = folder_of(log)
    while _RUN.fullmatch(folder.name):
        folder = folder.parent
    return folder if folder != own and folder.name.lower() in loadgen.SCENARIOS else None


def hosts(log: Path) -> int | None:
    filed = scenario_folder(log)
    described = training_layout.described_nodes(filed.parent) if filed else None
    return described[0] if described else None


def result_folder(log: Path) -> Path:
    """The same for repeated runs of one result, such as run_1 and run_2."""
    folder = folder_of(log)
    return folder.parent if _RUN.fullmatch(folder.name) else folder / log.name


def _holds_log(path: Path, size: int) -> bool:
    try:
        return os.path.isfile(path) and loadgen.recognizes(text.read_head(path, size))
    except InputError:
        # Reading it will say what is wrong.
        return text.plain_name(path) == "mlperf_log_detail.txt"
