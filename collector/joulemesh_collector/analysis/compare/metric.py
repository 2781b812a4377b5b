"""What runs are judged by, and each run cut down to the energy that goes into that."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from joulemesh_collector.model.comparison import TOTAL, Repeat
from joulemesh_collector.model.finding import Finding
from joulemesh_collector.model.report import (
    ChannelReport,
    DeviceReport,
    Energy,
    PartReport,
    RunReport,
    Side,
    Uncertainty,
)
from joulemesh_collector.model.run import PERFORMANCE
from joulemesh_proto.errors import InputError

WRITES, READS = "write_gb_per_s_per_w", "read_gb_per_s_per_w"
_OWN_GPUS, _STORAGE = "own_gpus_j", "by_role_j.storage"
_PREFIXES = {
    _OWN_GPUS: "own_gpus_",
    _STORAGE: "storage_",
    "provisioned_w.storage": "storage_",
    "by_part_j.gpu": "gpu_",
    "by_part_j.drive": "drive_",
}
_COST = re.compile(r"(?P<milli>milli)?joules_per_(?P<work>\w+)")
_RATE = re.compile(
    r"(?P<work>\w+?)_per_(?:joule|(?P<timed>s_per_)?(?P<stated>provisioned_)?(?P<mega>m)?w)"
    r"(?P<ssd>_per_ssd)?"
)
_SYMBOLS = {"gb": "GB", "iops": "IOPS", "gflops": "GFLOPS"}
_SIDES: dict[str | None, Side] = {"wall": "wall", "dc": "dc"}


@dataclass(frozen=True)
class Metric:
    key: str = TOTAL
    unit: str = "J"
    denominator: str = TOTAL
    per: str | None = None
    speed_unit: str | None = None
    """Only an efficiency has one."""
    higher_is_better: bool = False
    factor: float = 1.0
    """The metric is this times the work for each joule, or times the joules for each work."""

    def joules_each(self, value: float) -> float:
        return self.factor / value if self.higher_is_better else value / self.factor

    def value(self, run: RunReport) -> float | None:
        """Of a narrowed run. None unless it is above 0."""
        if not (run.energy and run.energy.total_j > 0 and run.duration_s > 0):
            return None
        if self.speed_unit:
            return run.efficiency.get(self.key) or None
        work = run.work.get(self.per) if self.per else 1.0
        return run.energy.total_j / work if work else None

    def lack(self, who: str, run: RunReport) -> Finding:
        """Why a run, as reported, has no value."""
        if not (run.energy and run.energy.total_j > 0):
            return Finding("no_energy", "error", f"{who} has no energy; its own report says why.")
        own = [_OWN_GPUS] * bool(run.energy.own_gpus_j)
        known = [TOTAL, *own, *(key for key, value in run.efficiency.items() if value)]
        if self.per and not self.speed_unit and not run.work.get(self.per):
            said = f"has no work in {self.per}. Its units: {', '.join(run.work) or 'none'}."
        elif self.key in known and self.denominator not in run.energy.part_uncertainty:
            said = (
                f"has no interval for {self.key}, as in reports that an earlier joulemesh saved."
                " Save it again with `report` or `analyze`."
            )
        elif self.key in own and self.per:
            said = f"has no count of {self.per} that is of its own GPUs alone; see its report."
        else:
            advice = "" if run.work else " `--work` or `--log` gives it work."
            said = f"has no {self.key}. It has: {', '.join(known)}.{advice}"
        return Finding("no_work", "error", f"{who} {said}")

    def narrowed(self, run: RunReport) -> RunReport:
        """As if the denominator were all that was metered, and only in the metric's own phases."""
        whole, detail = self._over_denominator(run), run.efficiency_detail.get(self.key)
        if not (whole.energy and detail and detail.phases):
            return whole
        phases = [
            self._over_denominator(replace(run, energy=phase.energy, duration_s=phase.duration_s))
            for phase in run.phases
            if phase.name in detail.phases
        ]
        return _in_phases(whole, whole.energy, phases)

    def _over_denominator(self, run: RunReport) -> RunReport:
        kind, _, name = self.denominator.partition(".")
        if kind == TOTAL:
            return run
        if kind == "provisioned_w":
            return _provisioned(run, name)
        energy = run.energy
        if not energy or not (uncertainty := energy.part_uncertainty.get(self.denominator)):
            return replace(run, energy=None)
        if kind == "by_role_j":
            joules = energy.by_role_j.get(name)
            devices = [replace(d, counted=bool(d.energy_j)) for d in run.devices if d.role == name]
        else:
            joules = energy.by_part_j.get(name) if name else energy.own_gpus_j
            devices = _of_parts(run, name, uncertainty)
        if not joules or not (read_j := sum(d.energy_j or 0.0 for d in devices)):
            return replace(run, energy=None)
        sides = {_SIDES.get(device.boundary, "unknown") for device in devices if device.counted}
        narrow = Energy(
            total_j=joules,
            side=sides.pop() if len(sides) == 1 else "mixed",
            includes=[f"{name or 'own GPUs'} alone"],
            estimated_j=joules / read_j * sum(d.estimated_j or 0.0 for d in devices),
            declared_j=joules / read_j * sum(d.declared_j or 0.0 for d in devices),
            uncertainty=uncertainty,
        )
        work = self._own_work(run) if kind == _OWN_GPUS else run.work
        mean_w = joules / run.duration_s if run.duration_s else None
        return replace(run, energy=narrow, devices=devices, work=work, mean_power_w=mean_w)

    def _own_work(self, run: RunReport) -> dict[str, float]:
        """A node's counters may hold the work of other GPUs, so nothing is divided by those."""
        own = next((p.own_gpus_work for p in run.phases if p.name == PERFORMANCE), {})
        return own if self.per else run.work | own


def metric_of(key: str | None, per: str | None, runs: Iterable[RunReport] = ()) -> Metric:
    """The runs tell what an efficiency is over: `gpu_hours_per_joule` may be over the total."""
    key = key or TOTAL
    if key in (TOTAL, _OWN_GPUS):
        return Metric(key, denominator=key, per=per)
    if per:
        raise InputError(f"--per divides joules by work, which {key} does already; give one")
    over = next((r.efficiency_detail[key].denominator for r in runs if key in r.efficiency), TOTAL)
    name = key.removeprefix(_PREFIXES.get(over, ""))
    if cost := _COST.fullmatch(name):
        work, milli = cost["work"].replace("_", " "), bool(cost["milli"])
        many = "queries" if work == "query" else f"{work}s"
        return Metric(key, f"{'m' * milli}J/{work}", over, many, f"{many}/s", False, 1000**milli)
    if not (rate := _RATE.fullmatch(name)):
        raise InputError(
            f"--metric: {key!r} is not total_j, own_gpus_j or a key of a report's `efficiency`,"
            " such as tokens_per_joule or gb_per_s_per_w"
        )
    work = " ".join(_SYMBOLS.get(word, word) for word in rate["work"].split("_"))
    each, watt = " per SSD" * bool(rate["ssd"]), "MW" if rate["mega"] else "W"
    speed = f"{work}/s"
    if not (rate["timed"] or name.endswith("joule")):
        speed, work = work, work.replace("IOPS", "I/O").removesuffix("S")
    unit = f"{work}/J" if name.endswith("joule") else f"{speed}/{watt}"
    if rate["stated"] or rate["mega"]:
        unit = f"{speed} per {'provisioned ' * bool(rate['stated'])}{watt}"
    return Metric(
        key, unit + each, over, work + each, speed + each, True, 1e6 if rate["mega"] else 1
    )


def natural_key(repeats: Sequence[Repeat]) -> str:
    """The work for each joule, if any run did some; else the energy."""
    runs = [each.run for each in repeats]
    keys = {key for run in runs for key in run.efficiency}
    moved = ["gb_per_s_per_w"] * any(run.moved_data() for run in runs)
    in_phases = any(d.phases for run in runs for d in run.efficiency_detail.values())
    in_runs = any(each.part and READS not in each.run.efficiency for each in repeats)
    if {WRITES, READS} <= keys and (in_phases or in_runs):
        return WRITES
    stated = [f"{unit}_per_joule" for run in runs for unit in run.work]
    # Counted bytes come second to any work that was stated, but a storage benchmark states its own.
    storage = any(run.tests_storage() for run in runs)
    wanted = [*moved * storage, "output_tokens_per_joule", "tokens_per_joule", *stated, *moved]
    key = next((key for key in wanted if key in keys), TOTAL)
    # A total of only some parts is no more of a system than the run's own GPUs, and has others' work.
    crowded = any(r.energy and r.energy.boundary == "partial" and shares_gpus(r) for r in runs)
    if crowded and key not in moved and all(r.energy.own_gpus_j for r in runs if r.energy):
        own = _OWN_GPUS if key == TOTAL else f"own_gpus_{key}"
        return own if own in {_OWN_GPUS, *keys} else key
    return key


def shares_gpus(run: RunReport) -> bool:
    gpus = [part for device in run.devices for part in device.parts if part.boundary == "gpu"]
    return len({part.own for part in gpus}) > 1


def _in_phases(run: RunReport, whole: Energy, phases: Sequence[RunReport]) -> RunReport:
    """Devices are taken to have the same shares there as in the whole run."""
    energies = [each.energy for each in phases if each.energy]
    if not (joules := sum(each.total_j for each in energies)):
        return replace(run, energy=None)
    terms = [term for each in energies if each.uncertainty for term in each.uncertainty.terms]
    energy = replace(
        whole,
        total_j=joules,
        estimated_j=sum(each.estimated_j for each in energies),
        declared_j=sum(each.declared_j for each in energies),
        uncertainty=Uncertainty(0.0, terms, None, None),
    )
    share, duration_s = joules / whole.total_j, sum(each.duration_s for each in phases)
    devices = [
        replace(
            device,
            energy_j=device.energy_j and share * device.energy_j,
            uncertainty=device.uncertainty and _scaled(device.uncertainty, share),
            channels=[replace(c, energy_j=share * (c.energy_j or 0)) for c in device.channels],
        )
        for device in run.devices
    ]
    return replace(
        run, energy=energy, devices=devices, duration_s=duration_s, mean_power_w=joules / duration_s
    )


def _scaled(uncertainty: Uncertainty, share: float) -> Uncertainty:
    terms = [replace(term, half_width_j=share * term.half_width_j) for term in uncertainty.terms]
    return replace(uncertainty, half_width_j=share * uncertainty.half_width_j, terms=terms)


def _provisioned(run: RunReport, name: str) -> RunReport:
    watts = next((p.provisioned_w.get(name) for p in run.phases if p.name == PERFORMANCE), None)
    if not watts:
        return replace(run, energy=None)
    joules = watts * run.duration_s
    stated = Energy(
        total_j=joules, declared_j=joules, includes=[f"provisioned power of the {name}"]
    )
    return replace(run, energy=stated, devices=[], mean_power_w=watts)


def _of_parts(run: RunReport, boundary: str, uncertainty: Uncertainty) -> list[DeviceReport]:
    """Each device as a meter of those parts, or with no boundary of the run's own GPUs."""

    def counts(part: PartReport) -> bool:
        return part.boundary == boundary if boundary else part.own

    total_j = sum(part.energy_j for d in run.devices for part in d.parts if counts(part))
    devices = []
    for device in run.devices:
        parts = list(filter(counts, device.parts))
        if not (joules := sum(part.energy_j for part in parts)):
            continue
        channels = [
            ChannelReport(
                name=p.name, boundary="", quantity="", source="", energy_j=p.energy_j, counted=True
            )
            for p in parts
        ]
        devices.append(
            DeviceReport(
                name=device.name,
                role=device.role,
                boundary="dc",
                energy_j=joules,
                estimated_j=sum(part.estimated_j or 0.0 for part in parts),
                uncertainty=_scaled(uncertainty, joules / total_j),
                counted=True,
                parts=parts,
                channels=channels,
            )
        )
    return devices
