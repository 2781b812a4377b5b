"""The report as one self-contained HTML page."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from itertools import accumulate, cycle, starmap
from typing import NamedTuple

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import DeviceReport, Report, RunReport
from joulemesh_collector.model.run import PERFORMANCE
from joulemesh_collector.render import efficiency, phrases, rules, scores, tables, time_chart, units
from joulemesh_collector.render.chart_data import chart_data
from joulemesh_collector.render.heat_map import heat_map
from joulemesh_collector.render.notices import notices
from joulemesh_collector.render.pages import page
from joulemesh_collector.render.titles import title

_PART_COLOURS = {"gpu": "c1", "cpu": "c2", "dram": "c4", "drive": "c3"}
_PART_COLOURS |= {"other": "other", "not broken down": "line"}
_SCRIPTS = "words", "figures", "drawing", "view", "pointing", "main"
_TINTS = ("other", "c4", "c3", "c2", "c5")
_DRAWN = {"Energy", "95% interval", "Basis", "By role", "By part", "Power"}
"""The lines that the page draws, and so does not list."""
_MOST_CLOCKS = 5
_ROOM_BYTES, _LEAST_ROOM_BYTES, _RUN_BYTES = 1_300_000, 300_000, 80_000
"""What the nodes' power may take in a page, and how much of that each further run's charts need."""
_MOST_DEVICES = 2500
"""Over all runs of a page. Further runs keep only the devices that stand out."""
_STANDING = {"no_interconnect", "boundary_unstated", "partial"}
"""Findings on how a site is metered, which all its runs have. What befell this run comes first."""


class Share(NamedTuple):
    label: str
    colour: str
    joules: float


def report_page(report: Report) -> str:
    script, drawn = _script(), {"Mean energy"} if len(report.runs) > 1 else _DRAWN
    lines = list(phrases.answer(report))
    return page(
        "report.html",
        report=report,
        title=title(report),
        mlperf=list(_mlperf(report, lines)),
        facts=[line for line in lines if line[0] not in {"MLPerf", *drawn}],
        runs=list(starmap(_run, _rooms(report.runs))),
        checklists=rules.checklists(report),
        verdicts=rules.WORDS,
        findings=list(phrases.condensed(_least_measured_first(report))),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        efficiency=efficiency,
        notices=notices,
        phrases=phrases,
        tables=tables,
    )


def _script() -> str:
    folder = resources.files(__package__) / "templates/report"
    parts = ((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    return '"use strict";\n{\n' + "\n".join(parts) + "}"


def _least_measured_first(report: Report) -> list[tuple[str, Finding]]:
    """Of findings that are alike only the first is shown, so it should be the worst."""
    coverage: dict[int, float] = {}
    for run in report.runs:
        measured = {device.name: device.coverage for device in run.devices}
        coverage |= {id(each): measured.get(each.device or "", 0.0) for each in run.findings}
    return sorted(
        tables.findings(report),
        key=lambda pair: (pair[1].code in _STANDING, coverage.get(id(pair[1]), 0.0)),
    )


def _rooms(runs: Sequence[RunReport]) -> Iterator[tuple[RunReport, int | None]]:
    """Each run with the bytes that its nodes' power may take, or None if it is to be abridged."""
    whole = max(1, sum(n <= _MOST_DEVICES for n in accumulate(len(run.devices) for run in runs)))
    room_bytes = max(_LEAST_ROOM_BYTES, _ROOM_BYTES - _RUN_BYTES * (len(runs) - 1)) // whole
    return ((run, room_bytes if at < whole else None) for at, run in enumerate(runs))


def _mlperf(report: Report, lines: Iterable[phrases.Line]) -> Iterator[str]:
    """MLPerf's own figures, and why they are not the headline's."""
    yield from (said for label, said in lines if label == "MLPerf")
    if difference := scores.difference(report):
        yield difference
    storage = (report.mlperf or {}).get("suite") == "storage"
    reasons = [
        f"In {run.name}: " * (len(report.runs) > 1) + finding.message
        for run in report.runs
        for finding in run.findings
        if run.id in report.summary.runs
        and finding.code == ("log_work" if storage else "mlperf_difference")
    ]
    # Writes and reads may be two runs. Repeats have much the same reasons.
    yield from reasons[: 2 if storage else 1]


def _run(run: RunReport, room_bytes: int | None) -> dict[str, object]:
    notable = tables.notable_devices(run.devices)
    named = {device.name for device in notable}
    return {
        "run": run,
        "facts": [line for line in phrases.headline(run) if line[0] not in _DRAWN],
        "charts": _charts(run, room_bytes),
        "shares": _shares(run),
        "clocks": _clocks(run.devices),
        "notable": notable,
        "others": [device for device in run.devices if device.name not in named],
        "abridged": room_bytes is None,
    }


def _charts(run: RunReport, room_bytes: int | None) -> dict[str, object] | None:
    timeline = run.timeline
    if timeline is None or not (timeline.power_w or timeline.rates):
        return None
    axis = time_chart.Axis(timeline)
    power = time_chart.power(run, timeline, axis) if run.energy and timeline.power_w else None
    rates = time_chart.rates(run, timeline, axis)
    if not (plots := [power.plot, *rates] if power else rates):
        return None
    lanes = axis.lanes() if len(run.phases) > 1 else []
    others = dict.fromkeys(name for lane in lanes for name, _ in lane if name != PERFORMANCE)
    resolution_s = run.dynamics.resolution_s if run.dynamics else 0.0
    heat = heat_map(timeline, axis, resolution_s, whole=room_bytes is not None)
    return {
        "tints": {PERFORMANCE: "c1"} | dict(zip(others, cycle(_TINTS))),
        "marks": axis.marks(),
        "lanes": lanes,
        "power": power,
        "rates": rates,
        "heat": heat,
        "dips": timeline.dips,
        "zero_s": axis.zero_s,
        "data": chart_data(run, axis, plots, timeline.dips, heat, room_bytes or _RUN_BYTES),
    }


def _shares(run: RunReport) -> Iterator[tuple[str, list[Share]]]:
    if (energy := run.energy) is None:
        return
    parts = phrases.part_shares(run)
    if parts and (rest_j := energy.total_j - sum(parts.values())) > 0:
        parts["not broken down"] = rest_j
    groups = {
        "By role": [
            Share(time_chart.role_label(run, role), time_chart.COLOURS.get(role, "c6"), joules)
            for role, joules in energy.by_role_j.items()
        ],
        "By part": [
            Share(phrases.PLURALS.get(part, part), _PART_COLOURS.get(part, "c5"), joules)
            for part, joules in parts.items()
        ],
        "By basis": [
            Share("measured", "c3", energy.measured_j),
            Share("estimated", "c6", energy.estimated_j),
            Share("declared", "other", energy.declared_j),
        ],
    }
    for heading, shares in groups.items():
        if shown := [share for share in shares if share.joules > 1e-9 * energy.total_j]:
            yield heading, shown


def _clocks(devices: Sequence[DeviceReport]) -> dict[str, object]:
    known = [each for each in devices if None not in (each.clock_offset_s, each.clock_bound_s)]
    known.sort(key=lambda each: (each.clock_bound_s, abs(each.clock_offset_s or 0)), reverse=True)
    rows = [
        (each.name, f"{each.clock_offset_s:+,.4f} s", units.si(each.clock_bound_s, "s", 2))
        for each in known[:_MOST_CLOCKS]
    ]
    unknown = [each for each in devices if None in (each.clock_offset_s, each.clock_bound_s)]
    return {
        "known": len(known),
        "unknown": sum(bool(each.coverage) for each in unknown),
        "table": tables.Table(("Device", "Its clock's offset", "Placed within"), rows),
    }
