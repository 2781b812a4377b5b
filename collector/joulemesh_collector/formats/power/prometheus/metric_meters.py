"""What the Prometheus series of one device meter: known exporters' by name, others' by unit."""

import re
from collections import defaultdict
from itertools import pairwise, product
from typing import Any

import numpy as np

from joulemesh_collector.formats.power.contents import Contents, channel
from joulemesh_collector.formats.power.prometheus.query_result import (
    Metric,
    differing_labels,
    joined,
)
from joulemesh_collector.formats.power.table import headings
from joulemesh_collector.model.grouping import grouped
from joulemesh_proto import exporters
from joulemesh_proto.channels import ENERGY, POWER, UNSTATED, VIA_BMC
from joulemesh_proto.exporters import BLANK, GPU_MILLIJOULES, GPU_WATTS, HIGHEST_GPU_W, HWMON, RAPL
from joulemesh_proto.nvidia import SUPERCHIP, CounterScope
from joulemesh_proto.power_sensors import UNKNOWN_W

_DCMI = "ipmi_dcmi_power_consumption_watts"
_DCGM = (GPU_WATTS, GPU_MILLIJOULES)

KNOWN = f'{{__name__=~"{"|".join((HWMON, _DCMI, RAPL.pattern, *_DCGM))}"}}'
"""The selector of every known metric of power or energy."""
ABOUT_HWMON = (
    f'{exporters.HWMON_CHIPS}{{chip_name=~"power_meter|amdgpu"}}',
    f'{exporters.UNAME}{{machine="aarch64"}}',
    exporters.HWMON_WINDOW,
)
"""Selectors of the series that tell what a hwmon chip is."""

_UNIT = re.compile(
    r"(?<![^_])(?:(?:(?:kilo|mega|milli|micro)_?)?(?:joules?|watts?(?:_?hours?)?)|k?wh?|[mu]w|[ku]j)"
    r"(?![^_])"
)
_NO_DRAW = re.compile(
    r"(^|_)(cap|capacity|limit|max|min|crit|rated|budget|threshold|state|status|factor|seconds"
    r"|percent|ratio|volts?|amperes?|amps?|info|highest|lowest)(_|$)"
)
_PCI = re.compile(r"[0-9a-f]{4}[:_][0-9a-f]{2}[:_][0-9a-f]{2}[._][0-7]$")
_NO_POWER = (
    "A superchip's energy counter may cover its GPU or its whole module, and on a GB200 two GPUs"
    f" would then count one module twice. Export {GPU_WATTS} too, which tells them apart."
)
_NESTED = (
    "node-exporter does not say what an ACPI power meter encloses, and this node's may be parts, as"
    " on Grace. Only the largest was read, so the node may have drawn more."
)
_CARD = (
    "A hwmon chip on a PCI card was read. It meters that card, not the node; cards are added up."
)


def exporter(metric: Metric) -> str | None:
    """Which program the series comes from, by its name. None unless it is of power or energy."""
    if metric.name.upper() in _DCGM:
        return "DCGM"
    if RAPL.fullmatch(metric.name) or _unit(metric.name):
        return metric.name.partition("_")[0]
    return None


def gpu_uuid(metric: Metric) -> str:
    """Empty unless it is a GPU's series that has one."""
    said = {key.lower(): value for key, value in metric.labels.items()}
    uuid = said.get("uuid") or said.get("gpu_uuid", "")
    of_gpu = uuid.lower().startswith("gpu-") or re.search("(?i)gpu|nvidia|nvml|dcgm", metric.name)
    return uuid if of_gpu else ""


def _unit(name: str) -> tuple[str, float, bool] | None:
    """The quantity, the factor to SI units, and whether the name states them."""
    name = name.lower().replace(":", "_")
    if _NO_DRAW.search(name):
        return None
    # Names are in lower case, and exporters mean milliwatts by mw.
    if unit := headings.unit(max(_UNIT.findall(name), key=len, default="").replace("mw", "mW")):
        quantity, factor = unit
        # A recording rule's rate of joules is in watts.
        if re.search(r"_i?rate\d*[smh]?(_|$)", name):
            return (POWER, factor, True) if quantity == ENERGY else None
        return None if quantity == POWER and name.endswith("_total") else (quantity, factor, True)
    plain = "power" in name and not re.search("energy|_total$", name)
    return (POWER, 1.0, False) if plain or not name else None


def _is_within(metric: Metric, highest: float) -> Any:
    return (metric.values > 0) & (metric.values < highest)


def _within(metric: Metric, highest: float) -> Metric:
    return metric.where(_is_within(metric, highest))


def _overlap(metrics: list[Metric]) -> bool:
    spans = sorted((m.stamps_ns[0], m.stamps_ns[-1]) for m in metrics if len(m.values))
    return any(later[0] <= earlier[1] for earlier, later in pairwise(spans))


def _agree(metrics: list[Metric]) -> bool:
    """Whether they could all be of one meter: their means are close wherever two overlap."""
    finite = [m for m in (m.where(np.isfinite(m.values)) for m in metrics) if len(m.values)]
    finite.sort(key=lambda metric: -len(metric.values))
    for fullest, metric in product(finite[:1], finite[1:]):
        there = np.interp(metric.stamps_ns, fullest.stamps_ns, fullest.values, np.nan, np.nan)
        both = np.isfinite(there)
        if both.sum() > 1 and not np.isclose(there[both].mean(), metric.values[both].mean(), 0.05):
            return False
    return True


def _or_their_sum(metrics: list[Metric]) -> str:
    """Different metrics, a total among them, or copies of one meter would give a wrong sum."""
    told = " ".join(
        value for metric in metrics for value in metric.labels.values() if value != metric.name
    )
    if len({m.name for m in metrics}) > 1 or re.search(r"(?i)total|\b(sum|all)\b", told):
        return ""
    if _agree(metrics):
        return ". They are nearly equal, and so may be copies of one meter"
    return (
        ". Only if none of them holds or repeats another, as with outlets, save their sum, such as"
        " `sum by (instance) (metric)`"
    )


def _told_apart(metrics: list[Metric]) -> str:
    keys = differing_labels(metrics)
    shown = [",".join(f'{k}="{m.labels.get(k, "")}"' for k in keys) for m in metrics[:3]]
    return "; ".join(shown) + ("; ..." if len(metrics) > 3 else "")


class DeviceMeters(Contents):
    """The traces of one device, and what there is to say about them."""

    def __init__(self, device: str, metrics: list[Metric], source: str) -> None:
        super().__init__(source, device)
        self._device = device
        self._by_name = grouped(metrics, lambda metric: metric.name)
        self._others: list[Metric] = []
        if dcmi := self._by_name.pop(_DCMI, []):
            self._add_one("ipmi", dcmi, UNKNOWN_W, boundary="whole", labels=(VIA_BMC,))
        self._hwmon(self._by_name.pop(HWMON, []))
        self._rapl([m for m in metrics if RAPL.fullmatch(m.name)])
        # Some pipelines put names and labels in lower case.
        self._dcgm([m for m in metrics if m.name.upper() in _DCGM])
        for name, alike in self._by_name.items():
            if (unit := _unit(name)) and not RAPL.fullmatch(name) and name.upper() not in _DCGM:
                self._others += self._gpus(alike, *unit[:2]) if unit[2] else alike
        self._unknown()

    def _hwmon(self, metrics: list[Metric]) -> None:
        names = {
            m.labels.get("chip"): m.labels.get("chip_name")
            for m in self._by_name[exporters.HWMON_CHIPS]
        }
        acpi: dict[str, list[Metric]] = {}
        for chip, rows in grouped(metrics, lambda m: m.labels.get("chip", "")).items():
            if names.get(chip) == "amdgpu":
                self._add_one(chip, rows, HIGHEST_GPU_W, kind="mean", boundary="gpu", part=chip)
            elif names.get(chip) == "power_meter" or re.search("(?i)acpi000d|power_meter", chip):
                acpi[chip] = rows
            elif _PCI.search(chip) or "amdgpu" in chip:
                labels = (("caveat", _CARD),)
                self._add_one(chip, rows, HIGHEST_GPU_W, kind="mean", part=chip, labels=labels)
            else:
                self._others += [_within(row, UNKNOWN_W) for row in rows]
        if not acpi:
            return
        chip = max(acpi, key=lambda chip: _within(joined(acpi[chip]), UNKNOWN_W).values.sum())
        on_arm = any(m.labels.get("machine") == "aarch64" for m in self._by_name[exporters.UNAME])
        place: dict[str, Any] = {"boundary": "whole", "labels": (VIA_BMC,)}
        if on_arm or len({*acpi, *(each for each in names if names[each] == "power_meter")}) > 1:
            place = {"labels": (("caveat", _NESTED),)}
        for metric in self._by_name[exporters.HWMON_WINDOW]:
            if metric.labels.get("chip") == chip and 0 < metric.values[-1] <= 3600:
                place["window_s"] = float(metric.values[-1])
        self._add_one("acpi", acpi[chip], UNKNOWN_W, kind="mean", **place)

    def _rapl(self, metrics: list[Metric]) -> None:
        # The MMIO zones are another way to the same counters.
        metrics = [m for m in metrics if "mmio" not in m.labels.get("path", "")] or metrics
        zones = grouped(metrics, lambda m: exporters.rapl_zone(m.name, m.labels))
        dies: dict[str, list[Metric]] = defaultdict(list)
        for (kind, index), rows in zones.items():
            # A domain that the CPU lacks stays at 0.
            if not len((zone := _within(joined(rows), BLANK)).values):
                continue
            if kind == "psys":
                name, boundary = "psys", UNSTATED
            elif kind == "package":
                name, boundary = f"cpu{index}", "cpu"
            elif kind == "dram":
                name, boundary = f"dram{index}", "dram"
            elif die := exporters.RAPL_DIE.fullmatch(kind):
                # Some kernels list each die of an AMD package with the whole package's counter.
                if any(_mirrors(zone, other) for other in dies[kind]):
                    continue
                dies[kind].append(zone)
                name, boundary = f"cpu{die[1]}.die{index}", "cpu"
            else:
                continue
            place = {"boundary": boundary, "part": name, "meter": "rapl"}
            self._add_one(name, rows, BLANK, quantity=ENERGY, **place)

    def _dcgm(self, metrics: list[Metric]) -> None:
        names: set[str] = set()
        for (_, index), rows in grouped(
            metrics, lambda m: (gpu_uuid(m).lower(), "" if gpu_uuid(m) else m.labels.get("gpu", ""))
        ).items():
            uuid = gpu_uuid(rows[0])
            powers = [row for row in rows if row.name.upper() == GPU_WATTS]
            if not uuid and not index:
                self._others += powers
                continue
            if not uuid:
                self._check_one_meter(f"GPU {index}", powers)
            said = {
                "index": rows[0].labels.get("gpu"),
                "model": rows[0].labels.get("modelName") or rows[0].labels.get("modelname"),
            }
            name = f"gpu{said['index']}" if said["index"] else uuid
            names.add(name := uuid if name in names else name)
            labels = said | {"uuid": uuid, "caveat": exporters.DCGM_LAG}
            place: dict[str, Any] = {"boundary": "gpu", "part": uuid or name, "meter": "dcgm"}
            place["labels"] = tuple((key, value) for key, value in labels.items() if value)
            # Each MIG slice and each pod repeats the whole GPU, under the same stamps.
            if watts := [_within(row, HIGHEST_GPU_W) for row in powers]:
                self._add(f"{name}.power", joined(watts), **place)
            counts = [_counts(row) for row in rows if row.name.upper() == GPU_MILLIJOULES]
            if not counts:
                continue
            moved, model = _moved(joined(counts)), said["model"] or ""
            on_module = bool(SUPERCHIP.search(model))
            if on_module and not watts:
                place["boundary"] = "module"
                place["labels"] = tuple((dict(place["labels"]) | {"caveat": _NO_POWER}).items())
            if not (on_module and watts) or _is_the_gpus(moved, joined(watts)):
                self._add(name, moved, 1e-3, quantity=ENERGY, **place)

    def _gpus(self, metrics: list[Metric], quantity: str, factor: float) -> list[Metric]:
        """Adds the series of one name that have a GPU's UUID, and returns the rest."""
        by_uuid = grouped(metrics, lambda metric: gpu_uuid(metric).lower())
        rest = by_uuid.pop("", [])
        for rows in by_uuid.values():
            uuid, meter = gpu_uuid(rows[0]), rows[0].name
            self._check_one_meter(uuid, rows)
            place = {"boundary": "gpu", "part": uuid, "meter": meter, "labels": (("uuid", uuid),)}
            usable = _within(joined(rows), BLANK)
            self._add(f"{uuid}.{meter}", usable, factor, quantity=quantity, **place)
        return rest

    def _check_one_meter(self, what: str, rows: list[Metric]) -> None:
        if not _agree(rows):
            raise self.error(
                f"has {len(rows)} series of {what} on {self._device} that differ"
                f" ({_told_apart(rows)}); query one of them, or if they are of several machines,"
                " give each a `host` label"
            )

    def _unknown(self) -> None:
        if not (metrics := self._others):
            return
        if _overlap(metrics) or len({metric.name for metric in metrics}) > 1:
            seen = f"has {len(metrics)} series of {self._device} ({_told_apart(metrics)})"
            if not any(t.channel.encloses_device and len(t.values) for t in self.traces):
                raise self.error(
                    f"{seen}, and does not say whether they add up; query one of"
                    f" them{_or_their_sum(metrics)}"
                )
            self.note("series_left_out", "info", f"{seen} of unknown extent. They are left out.")
            return
        metric = joined(metrics)
        quantity, factor, stated = _unit(metric.name) or (POWER, 1.0, True)
        if not stated:
            what = metric.name or "a series with no name"
            message = f"gives no unit for {what}, which is read as watts. Check that it is."
            self.warn("unit_assumed", message)
        # An outlet that is switched off does read 0, and a counter may begin there.
        usable = metric.where((metric.values >= 0) & (metric.values < BLANK))
        self._add(metric.name or "power", usable, factor, quantity=quantity)

    def _add_one(self, name: str, rows: list[Metric], highest: float, **place: Any) -> None:
        """One meter, though its labels may have changed or two jobs may have scraped it."""
        usable = [_within(row, highest) for row in rows]
        if _overlap(usable):
            one_sensor = len({row.labels.get("sensor") for row in rows}) == 1
            if one_sensor and place.get("quantity") != ENERGY:
                self._check_one_meter(name, usable)
            message = (
                f"has {len(rows)} series of {name} on {self._device} ({_told_apart(rows)}). Only the"
                " fullest is read; if they are of several machines, give each a `host` label."
            )
            self.warn("series_left_out", message)
            usable = [max(usable, key=lambda metric: len(metric.values))]
        elif len(bad := np.concatenate([r.values[~_is_within(r, highest)] for r in rows])):
            message = (
                f"has {len(bad):,} samples of {name} on {self._device} that mean no reading, such as"
                f" {bad[0]:,.0f}. They are left out; check the sensor."
            )
            self.warn("bad_readings", message)
        self._add(name, joined(usable), **place)

    def _add(self, name: str, metric: Metric, factor: float = 1.0, **place: Any) -> None:
        self.add_trace(
            channel(self._device, name, **place), metric.stamps_ns, metric.values * factor
        )


def _mirrors(one: Metric, other: Metric) -> bool:
    _, here, there = np.intersect1d(one.stamps_ns, other.stamps_ns, return_indices=True)
    return bool(
        len(here) and np.median(abs(one.values[here] - other.values[there])) < exporters.MIRROR_J
    )


def _counts(metric: Metric) -> Metric:
    blank = (metric.values >= exporters.BLANK_32.start) & (metric.values < exporters.BLANK_32.stop)
    return _within(metric.where(~blank), BLANK)


def _moved(counter: Metric) -> Metric:
    """The exporter repeats a count until it collects again, so only a change places one in time."""
    changed = np.diff(counter.values, prepend=counter.values[:1]) != 0
    return counter if changed[1:].all() else counter.where(changed)


def _is_the_gpus(counter: Metric, power: Metric) -> bool:
    """Where a superchip's counter is not shown to be, its GPU's power counts alone."""
    if min(len(counter.values), len(power.values)) < 2:
        return False
    scope, stamps_s = CounterScope(), (counter.stamps_ns[:5000] - counter.stamps_ns[0]) / 1e9
    power_s = (power.stamps_ns - counter.stamps_ns[0]) / 1e9
    age_s = float(np.median(np.diff(power_s)))
    watts = np.interp(stamps_s, power_s, power.values, 0, 0)
    for at_s, millijoules, gpu_w in zip(stamps_s, counter.values, watts, strict=False):
        scope.add(at_s, millijoules / 1000, gpu_w, None, age_s)
    return scope.verdict == "gpu"
