"""Finds the files of MLPerf Training results: result logs, power logs and the JSON beside them."""

import fnmatch
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from joulemesh_collector.formats import text
from joulemesh_collector.formats.json_documents import as_float
from joulemesh_collector.formats.mlperf.training import power_log, result_log
from joulemesh_proto.channels import Role
from joulemesh_proto.errors import InputError

# A launcher may print megabytes before the first event.
_SEARCH_BYTES = 32 << 20
_PATTERNS: dict[Role, str] = {"node": "node_*.txt", "switch": "sw_*.txt"}


@dataclass(frozen=True)
class LogFile:
    path: Path
    role: Role
    conventional: bool
    """Whether MLPerf's summarizer would take a file of this name."""


@dataclass(frozen=True)
class PowerFolder:
    files: dict[str, LogFile] = field(default_factory=dict)
    """By device, nodes first."""
    skipped: list[Path] = field(default_factory=list)
    """Power logs under other names, beside conventional ones: they may be copies or totals."""

    def devices(self, role: Role) -> list[str]:
        return [device for device, file in self.files.items() if file.role == role]


def natural(name: str) -> list[tuple[str, int]]:
    """A sort key under which result_2 precedes result_10."""
    parts = re.findall(r"([^0-9]*)([0-9]*)", name)
    return [(letters, int(digits or -1)) for letters, digits in parts]


def is_result_log(path: Path) -> bool:
    head = text.read_head(path)
    if result_log.recognizes(head):
        return True
    if power_log.recognizes(head) or ("\0" in head and not _named(path, "result_*.txt")):
        return False
    return result_log.recognizes(text.read_head(path, _SEARCH_BYTES))


def result_sets(root: Path) -> Iterator[list[Path]]:
    """The result logs of each folder at or below `root` that has any."""
    for folder, children, _ in os.walk(root, onerror=_unlistable):
        logs = result_logs(Path(folder))
        children[:] = sorted(
            (name for name in children if not (name.startswith(".") or (logs and name == "power"))),
            key=natural,
        )
        if logs:
            yield logs


def result_logs(folder: Path) -> list[Path]:
    """The logs that are scored together.

    Beside logs named as MLPerf wants, others are raw copies or a checker's output. A file of such
    a name belongs to the set whatever it holds, since its run may have died early.
    """
    files = _files(folder)
    named = [path for path in files if _named(path, "result_*.txt")]
    if any(map(_holds_result, named)):
        return named
    return [path for path in files if _holds_result(path)]


def set_of(log: Path) -> list[Path]:
    """The logs that `log` is scored with, itself included."""
    try:
        logs = result_logs(log.parent) if log.is_file() else []
    except InputError:
        return [log]
    logs = [log if text.plain_name(other) == text.plain_name(log) else other for other in logs]
    return logs if log in logs else [log]


def power_folder(log: Path) -> PowerFolder:
    # MLPerf's checker drops the last suffix, and its summarizer all from the first dot.
    folders = [log.parent / "power" / name for name in (text.stem(log), log.name.split(".")[0])]
    files = next((_files(folder) for folder in folders if os.path.isdir(folder)), [])
    found = PowerFolder()
    for role, pattern in _PATTERNS.items():
        own = [path for path in files if path.name.lower().startswith("sw") == (role == "switch")]
        named = [path for path in own if _named(path, pattern)]
        others = [path for path in own if path not in named and _holds_power(path)]
        found.skipped.extend(others if named else [])
        for path in named or others:
            # Commas and brackets would be read as a node set.
            device = re.sub(r"[^\w.-]", "_", text.stem(path))
            if device in found.files:
                raise InputError(
                    f"{found.files[device].path} and {path.name} are both logs of {device}; "
                    "move one away"
                )
            found.files[device] = LogFile(path, role, bool(named))
    return found


def scaling_factor(folder: Path) -> float:
    path = folder / "scaling.json"
    if not os.path.lexists(path):
        return 1.0
    factor = as_float(_json_object(path).get("scaling_factor"))
    if not 0 < factor < 1e6:
        raise InputError(f'{path} has no positive scaling_factor; write {{"scaling_factor": 1.0}}')
    return factor


def described_nodes(folder: Path) -> tuple[int, str] | None:
    """The node count in `systems/<system>.json`, with that file's name."""
    # HPC puts strong/ or weak/ above the benchmark. A weak-scaling run uses part of the system.
    system = Path(os.path.abspath(folder)).parent
    if system.name == "strong":
        system = system.parent
    path = system.parent.parent / "systems" / f"{system.name}.json"
    if not os.path.isfile(path):
        return None
    count = as_float(_json_object(path).get("number_of_nodes"))
    return (int(count), f"systems/{path.name}") if 1 <= count < 1e18 else None


def _json_object(path: Path) -> dict[str, object]:
    try:
        table = json.loads(text.read_text(path), strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not JSON ({error.msg}); mend it, or copy it again"
        ) from None
    return table if isinstance(table, dict) else {}


def _files(folder: Path) -> list[Path]:
    try:
        paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        _unlistable(error)
    # A broken link stays in, so that a log which it stands for is reported as missing.
    return distinct(path for path in paths if os.path.isfile(path) or not os.path.exists(path))


def distinct(paths: Iterable[Path]) -> list[Path]:
    """In natural order. A file that is there both plain and compressed appears once."""
    by_name = {text.plain_name(path): path for path in sorted(paths, reverse=True)}
    return [by_name[name] for name in sorted(sorted(by_name), key=natural)]


def _named(path: Path, pattern: str) -> bool:
    return fnmatch.fnmatchcase(text.plain_name(path), pattern)


def _holds_result(path: Path) -> bool:
    try:
        return is_result_log(path)
    except InputError:
        # Reading it will say what is wrong, if its name makes it a result log.
        return _named(path, "result_[0-9]*.txt")


def _holds_power(path: Path) -> bool:
    try:
        return power_log.recognizes(text.read_head(path))
    except InputError:
        return False


def _unlistable(error: OSError) -> NoReturn:
    raise InputError(
        f"{error.filename} cannot be listed ({error.strerror}); check its permissions"
    ) from None
