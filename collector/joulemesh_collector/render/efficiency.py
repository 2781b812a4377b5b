"""Efficiency figures in words."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from joulemesh_collector.model.report import EfficiencyDetail, PhaseReport, RunReport, Summary
from joulemesh_collector.render import units

_OVER = {
    "total_j": "the total",
    "own_gpus_j": "the run's own GPUs",
    "by_part_j.gpu": "the GPUs alone",
    "by_role_j.storage": "the storage alone",
    "by_part_j.drive": "the drives alone",
    "provisioned_w.system": "the provisioned power",
    "provisioned_w.storage": "the storage's provisioned power",
}
_RATES = ("gb_per_s", "iops_per")
_KEY = re.compile(
    rf"(own_gpus_|gpu_|storage_|drive_)?(?:(write|read)_(?={'|'.join(_RATES)}))?(.*)", re.DOTALL
)
_DIRECTIONS = {"": "", "write": " writing", "read": " reading"}
_MOST_IN_HEADLINE = 4
# Each of these is already said beside, or in place of, another.
_REPEATS = re.compile(r"(milli)?joules_per_\w+|flops_per_joule")


class Figure(NamedTuple):
    number: str
    unit: str
    plus_minus: str
    aside: str
    over: str

    def line(self) -> str:
        aside = f" ({self.aside})" if self.aside else ""
        return f"{self.number} {self.unit}{self.plus_minus}{aside}, over {self.over}"


class _Key(NamedTuple):
    whole: str
    part: str
    direction: str
    name: str


def headline(of: RunReport | Summary, runs: Sequence[RunReport]) -> list[Figure]:
    """The few figures that a run, or the summary of `runs`, leads with: the first of each unit.

    A test of storage has GB/s/W first, then the figure for each SSD, writes and reads apart. A
    summary may have these though it has no energy, where writes and reads were separate runs.
    """
    first: dict[str, Figure] = {}
    for figure in worded(of, runs):
        minute = "e-" in figure.number and "GB/s" not in figure.unit
        if not figure.unit.endswith("MW") and not (first and minute):
            first.setdefault(figure.unit, figure)
    return list(first.values())[:_MOST_IN_HEADLINE]


def brief(of: RunReport | PhaseReport | Summary, runs: Sequence[RunReport]) -> str:
    """The foremost figure for a table's cell, or the two of writes and reads."""
    two = list(worded(of, runs))[:2]
    if [each.unit for each in two] == ["GB/s/W writing", "GB/s/W reading"]:
        return f"{two[0].number} {two[0].unit}, {two[1].number} reading"
    return f"{two[0].number} {two[0].unit}" if two else units.UNKNOWN


def worded(of: RunReport | PhaseReport | Summary, runs: Sequence[RunReport]) -> Iterator[Figure]:
    """All that say something of their own, the most important first."""
    keys = [_Key(whole, *_KEY.findall(whole)[0]) for whole in of.efficiency]
    keys = [key for key in keys if not _REPEATS.fullmatch(key.name)]
    if not any(run.moved_data() for run in runs):
        keys = [key for key in keys if "gb_per_s" not in key.name]
    if any(run.tests_storage() for run in runs):
        keys = _for_storage(keys, of.efficiency_detail)
    shown = set()
    for key in keys:
        value, detail = of.efficiency[key.whole], of.efficiency_detail[key.whole]
        number, (unit, aside) = units.number(value), _words(key.name, value)
        unit += _DIRECTIONS[key.direction]
        # Where the GPUs are all that was metered, their figure is the total's again.
        if key.part == "gpu_" and (number, unit) in shown:
            continue
        shown.add((number, unit))
        low, high = detail.low, detail.high
        spread = _spread(low, value, high) if value and low and high else ""
        over = _OVER.get(detail.denominator, detail.denominator)
        over += " (partial)" * (detail.boundary == "partial")
        yield Figure(number, unit, spread, aside, over + " in that time" * bool(detail.phases))


def _for_storage(keys: Sequence[_Key], details: Mapping[str, EfficiencyDetail]) -> list[_Key]:
    """A figure of writes and reads together is shown only if they happened together."""
    directions = {key.direction for key in keys if key.direction}
    if len(directions) == 1 or any(details[key.whole].phases for key in keys):
        keys = [key for key in keys if key.direction or not key.name.startswith(_RATES)]
    overs = list(dict.fromkeys(details[key.whole].denominator for key in keys))

    def rank(key: _Key) -> tuple[int, ...]:
        return (
            not key.name.startswith("gb_per_s"),
            not key.name.startswith("iops"),
            overs.index(details[key.whole].denominator),
            key.name.endswith("_per_ssd"),
            list(_DIRECTIONS).index(key.direction),
        )

    return sorted(keys, key=rank)


def _spread(low: float, value: float, high: float) -> str:
    """Work over an energy with an even interval is a little lopsided, but is said as that is."""
    if math.isclose(value / low - 1, 1 - value / high, rel_tol=0.01):
        return f" ± {units.percent((high - low) / (high + low))}"
    return units.plus_minus(low, value, high)


def _words(name: str, value: float) -> tuple[str, str]:
    if name.startswith("gb_per_s"):
        per_ssd = " per SSD" if name.endswith("_per_ssd") else ""
        return f"GB/s/W{per_ssd}", f"{units.number(1000 * value)} GB/s per kW"
    if name in ("iops_per_w", "iops_per_provisioned_w"):
        return "IOPS/W", ""
    if name == "gflops_per_w":
        return "GFLOPS/W", ""
    unit = name.partition("_per_")[0].replace("_", " ")
    if name.endswith("_mw"):
        return f"{unit}/s per MW", ""
    unit = name.removesuffix("_per_joule").replace("_", " ")
    return f"{unit}/J", f"{units.si(1 / value, 'J')} each" if value else ""
