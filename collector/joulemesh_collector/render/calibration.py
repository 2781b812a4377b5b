"""The comparison of a meter with a reference in a terminal."""

from typing import TextIO

from rich.console import Group

from joulemesh_collector.model.calibration import Comparison, Fit, LoadComparison
from joulemesh_collector.render import terminal, units
from joulemesh_collector.render.preflight import STYLES
from joulemesh_collector.render.rules import WORDS
from joulemesh_collector.render.tables import Table
from joulemesh_collector.render.terminal import text


def print_comparison(result: Comparison, file: TextIO) -> None:
    meter = (result.meter or "The meter") + (f" of {result.device}" if result.device else "")
    simulated = "  SIMULATED" if result.simulated else ""
    title = (
        f"{meter} against {result.reference}, by MLPerf's rule: {WORDS[result.verdict]}{simulated}"
    )
    headers = "Load", f"Within {result.tolerance:.0%}", "Minutes", "Meter", "Reference", "Deviation"
    lines = [f"{load.name}: {load.problem}." for load in result.loads if load.problem]
    lines += result.notes
    if result.accuracy is not None:
        lines.append(
            f"Accuracy as read: ±{units.percent(result.accuracy)}, from the worst load's deviation and"
            f" the reference's ±{units.percent(result.reference_accuracy)}."
        )
    if result.fit:
        lines.append(_fit(result.fit))
    if (result.fit or result.accuracy is not None) and not result.simulated:
        use = "To correct reports by it" if result.fit and result.fit.side else "To cite it"
        lines.append(f'{use}, save it with --json and set calibration = "FILE" on a [[device]].')
    terminal.show(
        file,
        text(title, f"bold {STYLES[result.verdict]}"),
        terminal.table(Table(headers, list(map(_row, result.loads)), left=2)),
        Group(*map(text, lines)),
    )


def _fit(fit: Fit) -> str:
    offset = f" {'-' if fit.offset_w < 0 else '+'} {abs(fit.offset_w):,.1f} W" * bool(fit.offset_w)
    return (
        f"Fit over {units.duration(fit.duration_s)}: reference = {fit.gain:.4f} x meter{offset},"
        f" within ±{units.percent(fit.accuracy)} for readings from {units.si(fit.low_w, 'W')} to"
        f" {units.si(fit.high_w, 'W')}."
        + ("" if fit.offset_w else " The loads are too alike to tell an offset.")
    )


def _row(load: LoadComparison) -> tuple[str, ...]:
    return (
        load.name,
        WORDS[load.verdict],
        str(sum(not window.problem for window in load.windows)),
        units.si(load.meter_w, "W"),
        units.si(load.reference_w, "W"),
        units.UNKNOWN if load.deviation is None else f"{load.deviation:+.2%}",
    )
