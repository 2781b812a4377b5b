"""Groups of runs side by side, and a sweep's points, field for field as the JSON has them."""

from dataclasses import dataclass
from typing import Final, Literal

import msgspec

from joulemesh_collector.model.finding import FAILED, Finding
from joulemesh_collector.model.report import RunReport, Side

SCHEMA: Final = "joulemesh.comparison/1"
SWEEP_SCHEMA: Final = "joulemesh.sweep/1"
TOTAL: Final = "total_j"
NOTABLY_ESTIMATED: Final = 0.05
SWEEP_LABEL: Final = "sweep"
SPOILING: Final = (FAILED, "log_unused")
"""The findings that make a sweep's try a failure."""
_UNFAIR = "different_", "not_repeats", "simulated_against_real"

Verdict = Literal["less", "more", "unclear", "unrepeated"]
Meters = Literal["auto", "same", "different"]
Outcome = Literal["pass", "fail", "unclear"]
Params = dict[str, str]


@dataclass(frozen=True)
class Repeat:
    run: RunReport
    benchmark: str | None = None
    to_target: bool = False
    """The job ends at a quality target, so the work that it takes is part of the result."""
    recorded: bool = False
    """This store's own agents read it, so a device's name stands for one machine."""
    part: str = ""
    """Which it is, if its command gave several runs that are no repeats."""


@dataclass(frozen=True)
class Terms:
    """What the user asks for, and vouches for."""

    per: str | None = None
    meters: Meters = "auto"
    spread: float | None = None
    """The relative standard deviation between repeats, for groups of one run."""
    anyway: bool = False
    metric: str | None = None
    """`total_j`, `own_gpus_j`, or a key of the runs' `efficiency`."""
    fail_above: float | None = None


class Estimate(msgspec.Struct):
    """A mean over repeats, with its 95% interval."""

    mean: float
    low: float | None
    high: float | None
    spread: float | None
    """The relative standard deviation between the repeats."""


class Point(msgspec.Struct):
    id: str
    name: str
    time_s: float | None = None
    energy_j: float | None = None
    value: float | None = None


class Figures(msgspec.Struct, kw_only=True):
    """Of some repeats. Energies and powers are those of the metric's denominator."""

    label: str
    simulated: bool = False
    complete: bool = True
    boundary: Literal["system", "partial"] | None = None
    side: Side | None = None
    includes: list[str] = []
    work: dict[str, float] = {}
    mean_power_w: float | None = None
    estimated_share: float | None = None
    declared_share: float | None = None
    value: Estimate | None = None
    """The metric."""
    speed: Estimate | None = None
    """Work for each second, where the metric is an efficiency."""
    energy_j: Estimate | None = None
    time_s: Estimate | None = None
    power_limits_w: dict[str, float] = {}
    """Of each GPU, as DEVICE/GPU, that had one limit in all the runs."""


class Group(Figures, kw_only=True):
    runs: list[Point]
    rank: int | None = None
    """One more than the number of groups that clearly use less energy."""


class Change(msgspec.Struct):
    """Relative to the base: -0.1 is a tenth less."""

    change: float
    low: float
    high: float
    verdict: Verdict
    terms: dict[str, float]
    """Half-widths of the ratio's logarithm, the largest first."""


class Pair(msgspec.Struct, kw_only=True):
    base: str
    other: str
    same_meters: bool
    obstacles: list[str]
    """The codes of the findings that stand against comparing these two."""
    value: Change | None = None
    speed: Change | None = None
    energy: Change | None = None
    time: Change | None = None
    gate: Outcome | None = None
    """Against the base, where there is a limit."""
    repeats_needed: int | None = None
    """Of each group, to settle an open gate, or else an unclear verdict. None if no number would."""


class Result(msgspec.Struct, kw_only=True):
    schema: str
    metric: str
    unit: str
    higher_is_better: bool
    denominator: str
    per: str | None
    """The unit of work that every energy and time is divided by."""
    speed_unit: str | None
    simulated: bool
    findings: list[Finding]

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    def has_errors(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)


class SideBySide(Result, kw_only=True):
    schema: str = SCHEMA
    groups: list[Group]
    pairs: list[Pair]
    fail_above: float | None = None
    gate: Outcome | None = None


class SweepPoint(Figures, kw_only=True):
    params: Params
    runs: list[str]
    """The ids of the runs that count."""
    failures: list[str] = []
    """Why each other try does not."""
    part: str | None = None
    """Which of a command's unlike runs it is of. It is held only against points of that part."""
    against_best: Change | None = None
    """Of the metric, for a point that is tied with the best mean."""
    frontier: bool = False
    """No other point's means are both faster and more efficient."""


class Sweep(Result, kw_only=True):
    schema: str = SWEEP_SCHEMA
    id: str | None = None
    """The label `sweep` of its stored runs."""
    complete: bool = True
    best: list[Params]
    """Every point that no other clearly beats, the best mean first."""
    max_slowdown: float
    best_within: list[Params]
    """The same, of the points that take at most that much longer than the fastest."""
    points: list[SweepPoint]

    def is_ranked(self) -> bool:
        """If points cannot fairly be compared, `best` has all that nothing beats, but no winner."""
        codes = [f.code for f in self.findings if f.severity == "error"]
        anyway = any(f.code == "compared_anyway" for f in self.findings)
        return bool(self.best) and (anyway or not any(each.startswith(_UNFAIR) for each in codes))


def point_label(params: Params) -> str:
    return " ".join(f"{name}={value}" for name, value in params.items()) or "the command"
