"""A preflight in a terminal."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TextIO

from rich.console import Group, RenderableType

from joulemesh_collector.model.preflight import Check, Preflight
from joulemesh_collector.render import terminal, units
from joulemesh_collector.render.rules import WORDS
from joulemesh_collector.render.tables import Table
from joulemesh_collector.render.terminal import text
from joulemesh_proto import nodeset

STYLES = {"pass": "green", "fail": "red", "unknown": "yellow"}
_MLPERF = {"pass": "would be met", "fail": "would not be met", "unknown": "can't tell"}


def print_preflight(result: Preflight, file: TextIO) -> None:
    simulated = "  SIMULATED" if result.simulated else ""
    title = f"Preflight for a run of {units.duration(result.duration_s)}: {WORDS[result.verdict]}"
    headers = "Device", "Role", "There", "Metered whole", "Aligned", "Fast enough"
    rows = [(d.name, d.role, *map(_cell, d.checks())) for d in result.devices]
    sections: list[RenderableType] = [
        text(title + simulated, f"bold {STYLES[result.verdict]}"),
        terminal.table(Table(headers, rows, left=len(headers)), spare="Role"),
    ]
    remedies = _remedies((d.name, check) for d in result.devices for check in d.checks())
    remedies += [("fail", finding.message) for finding in result.findings]
    if remedies:
        sections.append(_listed("To do", remedies))
    rates = _remedies((device.name, device.mlperf_rate) for device in result.devices)
    heading = f"MLPerf Training's 1 Hz and 60 readings: {_MLPERF[result.mlperf_rate]}"
    terminal.show(file, *sections, _listed(heading, rates))


def _cell(check: Check | None) -> str:
    if check is None:
        return units.UNKNOWN
    return f"{WORDS[check.verdict]} ({check.detail})" if check.detail else WORDS[check.verdict]


def _remedies(checks: Iterable[tuple[str, Check | None]]) -> list[tuple[str, str]]:
    """Each remedy once, with all the devices that need it."""
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, check in checks:
        if check is not None and check.remedy:
            names[check.verdict, check.remedy].append(name)
    return [(key[0], f"{nodeset.fold(each)}: {key[1]}") for key, each in names.items()]


def _listed(heading: str, lines: list[tuple[str, str]]) -> Group:
    rows = [(text(WORDS[verdict], STYLES[verdict]), text(line)) for verdict, line in lines]
    return Group(text(heading, "bold"), *([terminal.labelled(rows)] if rows else []))
