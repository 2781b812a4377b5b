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
        yield from logs_among(Path(folder), names)


def logs_among(folder: Path, names: list[str]) -> list[Path]:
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


def is_ranging(log: Path) -> bool:
    return folder_of(log).name.lower() == RANGING


def power_log(log: Path) -> Path | None:
    beside = (log.with_name(name) for name in ("spl.txt", "spl.txt.gz"))
    return next((path for path in beside if os.path.lexists(path)), None)


def ranging_log(log: Path) -> Path | None:
    folder = folder_of(log).parent / RANGING
    return next(detail_logs(folder), None) if os.path.isdir(folder) else None


def scenario(log: Path) -> str | None:
    """A result may be filed under another scenario than it was run in."""
    folder = _scenario_folder(log)
    return loadgen.SCENARIOS.get(folder.name.lower()) if folder != folder_of(log) else None


def benchmark(log: Path) -> str | None:
    return _scenario_folder(log).parent.name if scenario(log) else None


def hosts(log: Path) -> int | None:
    described = (
        training_layout.described_nodes(_scenario_folder(log).parent) if scenario(log) else None
    )
    return described[0] if described else None


def result_folder(log: Path) -> Path:
    """The same for repeated runs of one result, such as run_1 and run_2."""
    folder = folder_of(log)
    return folder.parent if _RUN.fullmatch(folder.name) else folder / log.name


def _scenario_folder(log: Path) -> Path:
    folder = folder_of(log)
    while _RUN.fullmatch(folder.name):
        folder = folder.parent
    return folder


def _holds_log(path: Path, size: int) -> bool:
    try:
        return os.path.isfile(path) and loadgen.recognizes(text.read_head(path, size))
    except InputError:
        # Reading it will say what is wrong.
        return text.plain_name(path) == "mlperf_log_detail.txt"
