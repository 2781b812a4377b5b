"""The report as one self-contained HTML page."""

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from itertools import accumulate, cycle, groupby
from typing import NamedTuple

from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import DeviceReport, Energy, Report, RunReport
from joulemesh_collector.model.rules import RuleCheck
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


class Tile(NamedTuple):
    label: str
    value: str
    note: str


class Ruling(NamedTuple):
    check: RuleCheck
    evidence: str
    of_runs: list[tuple[str, RuleCheck]]
    """Empty unless their evidence differs."""


def report_page(report: Report) -> str:
    script, findings = _script(), _least_measured_first(report)
    condensed, several = list(phrases.condensed(findings)), len(report.runs) > 1
    labels = tables.labels(report.runs)
    rulings = [
        Ruling(check, evidence, each if len({c.evidence for _, c in each}) > 1 else [])
        for (check, evidence), each in zip(
            rules.worst_checks(report), rules.by_rule(report), strict=True
        )
    ]
    lines = list(phrases.together(report) if several else phrases.alone(report))
    return page(
        "report.html",
        report=report,
        title=title(report),
        notices=list(notices(report.runs, [finding for _, finding in findings])),
        troubles=[each for each in condensed if each[0].severity != "info"],
        failed=[each for each in rulings if each.check.verdict == "fail"],
        mlperf=list(_mlperf(report, lines)),
        facts=[line for line in _rest(lines, several) if line[0] != "MLPerf"],
        figures=efficiency.headline(report.summary, report.runs),
        table=tables.runs(report),
        runs=[_run(run, labels[run.id], room_bytes) for run, room_bytes in _rooms(report.runs)],
        checklists=[(name, list(each)) for name, each in groupby(rulings, lambda r: r.check.rules)],
        verdicts=rules.WORDS,
        findings=condensed,
        phrases=phrases,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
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


def _run(run: RunReport, label: str, room_bytes: int | None) -> dict[str, object]:
    notable = tables.notable_devices(run.devices)
    named = {device.name for device in notable}
    others = [device for device in run.devices if device.name not in named]
    return {
        "run": run,
        "label": label,
        "notices": list(notices([run], run.findings)),
        "facts": _rest(phrases.headline(run)),
        "figures": efficiency.headline(run, [run]),
        "tiles": list(_tiles(run)),
        "charts": _charts(run, room_bytes),
        "shares": list(_shares(run, run.energy)) if run.energy else [],
        "clocks": _clocks(run.devices),
        "models": tables.models(run),
        "phases": tables.phases(run),
        "devices": tables.devices(notable),
        "other_devices": tables.devices(others if room_bytes else []),
        "left_out": 0 if room_bytes else len(others),
    }


def _tiles(run: RunReport) -> Iterator[Tile]:
    """What the energy cost the site. The intervals are among the facts."""
    if site := run.facility:
        of = "for the run's part" if run.energy and run.energy.is_split else ""
        amounts = [
            ("Cost", site.cost, site.currency or ""),
            ("CO2e", site.co2e_kg, "kg"),
            ("Water", site.water_l, "L"),
        ]
        for label, amount, unit in amounts:
            if amount is not None:
                yield Tile(label, f"{units.number(amount)} {unit}", of)


def _rest(lines: Iterable[phrases.Line], several: bool = False) -> list[phrases.Line]:
    """Those that the page does not draw."""
    return [line for line in lines if line[0] not in ({"Mean energy"} if several else _DRAWN)]


def _charts(run: RunReport, room_bytes: int | None) -> dict[str, object] | None:
    timeline = run.timeline
    if timeline is None or not (timeline.power_w or timeline.rates):
        return None
    axis, metered = time_chart.Axis(timeline), bool(run.energy and timeline.power_w)
    rates = time_chart.rates(run, timeline, axis)
    if not metered and not rates:
        return None
    lanes = axis.lanes() if len(run.phases) > 1 else []
    others = dict.fromkeys(name for lane in lanes for name, _ in lane if name != PERFORMANCE)
    resolution_s = run.dynamics.resolution_s if run.dynamics else 0.0
    heat = heat_map(timeline, axis, resolution_s, whole=room_bytes is not None)
    return {
        "tints": {PERFORMANCE: "c1"} | dict(zip(others, cycle(_TINTS))),
        "marks": axis.marks(),
        "lanes": lanes,
        "power": time_chart.power(run, timeline, axis) if metered else None,
        "rates": list(time_chart.rate_plots(rates, axis)),
        "heat": heat,
        "dips": timeline.dips,
        "zero_s": axis.zero_s,
        "data": chart_data(run, timeline, axis, rates, heat, room_bytes or _RUN_BYTES),
    }


def _shares(run: RunReport, energy: Energy) -> Iterator[tuple[str, list[Share]]]:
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
    return {
        "known": len(known),
        "unknown": sum(bool(each.coverage) for each in devices)
        - sum(bool(e.coverage) for e in known),
        "table": tables.Table(("Device", "Its clock's offset", "Placed within"), rows),
    }
