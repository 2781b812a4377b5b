"""Power from the kernel's hwmon class: ACPI power meters and AMD GPUs."""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from joulemesh_agent.sources.amd_gpus import Gpu, GpuMeters, Probe, describe
from joulemesh_agent.sources.base import AbsentError, Sample, SourceError, limit_label
from joulemesh_agent.sources.sysfs import Attribute, SysfsConfig, SysfsSource, count, entries, peek
from joulemesh_proto.channels import POWER, UNSTATED, VIA_BMC, Channel

# ACPI says "unknown" with all ones. Some firmware has only 16 bits of watts to fill.
_UNKNOWN = 0xFFFF_FFFF
_MAX_W = 0xFFFF
_GRACE = re.compile(r"(Module|Grace|CPU|SysIO) Power Socket (\d+)", re.IGNORECASE)


class _Place(NamedTuple):
    name: str
    boundary: str
    holders: tuple[str, ...] = ()
    """The parts around it, the nearest first."""


class HwmonSource(SysfsSource):
    def __init__(self, config: SysfsConfig, node: str) -> None:
        super().__init__(config, node)
        self._meters: dict[Channel, Attribute] = {}
        self._gpus = GpuMeters(self.device, "hwmon.amdgpu", "hwmon")

    def _scan(self) -> None:
        root = f"{self.config.sys_root}/class/hwmon"
        meters: list[str] = []
        gpus: dict[str, str] = {}
        for entry in entries(root):
            chip = f"{root}/{entry}"
            name = peek(f"{chip}/name") or peek(f"{chip}/device/name")
            if name == "power_meter":
                # Older kernels keep the files on the ACPI device.
                levels = (chip, f"{chip}/device")
                meters += [at for at in levels if os.path.lexists(f"{at}/power1_average")][:1]
            elif name == "amdgpu":
                gpus[_pci_address(chip)] = chip
        self._meters = self._power_meters(meters)
        devices = {address: f"{chip}/device" for address, chip in gpus.items()}
        found = describe(self.config.sys_root, devices) if gpus else []
        probes = [self._probe(gpu, gpus[gpu.address]) for gpu in found]
        self._gpus.adopt(probes)
        if not self._meters and not any(probe.watts or probe.joules for probe in probes):
            raise AbsentError(f"{root} has no ACPI power meter, and no AMD GPU that reports power")

    def _sample(self) -> Sample:
        meters = {ch: self._attempt(partial(_acpi_w, file)) for ch, file in self._meters.items()}
        return {**meters, **self._gpus.sample(self._faults)}

    def _power_meters(self, folders: list[str]) -> dict[Channel, Attribute]:
        places: dict[str, _Place] = {}
        plain = []
        for folder in folders:
            about = self._oem_info(folder)
            if match := _GRACE.fullmatch(about):
                places[folder] = _grace(match[1].lower(), int(match[2]))
            # Other meters of a socket hold nobody knows what, and some not even watts.
            elif "socket" not in about.lower():
                plain.append(folder)
        parts = {place.name for place in places.values()}
        for number, folder in enumerate(plain):
            # Of several, each may be one supply or one domain.
            alone = len(plain) == 1
            places[folder] = _Place("acpi", "whole") if alone else _Place(f"acpi{number}", UNSTATED)
        return {
            Channel(
                device=self.device,
                name=place.name,
                quantity=POWER,
                kind="mean",
                boundary=place.boundary,
                part=place.name if place.name in parts else "",
                within=next((name for name in place.holders if name in parts), ""),
                window_s=_window_s(folder),
                labels=(
                    *limit_label(_limit_w(folder)),
                    *(() if place.name in parts else (VIA_BMC,)),
                ),
            ): self._keep(f"{folder}/power1_average")
            for folder, place in sorted(places.items(), key=lambda item: item[1])
        }

    def _oem_info(self, folder: str) -> str:
        """A failure to read it fails the scan, lest a part pass as the node."""
        path = f"{folder}/power1_oem_info"
        return self._keep(path).text() if os.path.lexists(path) else ""

    def _probe(self, gpu: Gpu, chip: str) -> Probe:
        def reader(name: str) -> Callable[[], float] | None:
            if not os.path.lexists(f"{chip}/{name}"):
                return None
            file = self._keep(f"{chip}/{name}")
            return lambda: file.number() / 1e6

        joules, limit_w = reader("energy1_input"), _limit_w(chip)
        cap_w = reader("power1_cap") if peek(f"{chip}/power1_cap").strip("0") else None
        # Some kernels show both files and serve only one.
        mean = f"{chip}/power1_average"
        if os.path.lexists(mean) and (peek(mean).strip("0") or not peek(f"{chip}/power1_input")):
            return Probe(gpu, "mean", reader("power1_average"), joules, limit_w, cap_w)
        return Probe(gpu, "instant", reader("power1_input"), joules, limit_w, cap_w)


def _pci_address(chip: str) -> str:
    device = f"{chip}/device"
    return os.path.basename(os.readlink(device) if os.path.islink(device) else chip)


def _grace(kind: str, socket: int) -> _Place:
    # Not NVML's `module<n>`, whose numbers skip the GPUs that a job cannot see.
    module, grace = f"superchip{socket}", f"grace{socket}"
    if kind == "module":
        return _Place(module, "module")
    if kind == "grace":
        return _Place(grace, "cpu", (module,))
    return _Place(f"{grace}.{kind}", "cpu", (grace, module))


def _window_s(folder: str) -> float:
    milliseconds = count(peek(f"{folder}/power1_average_interval")) or 0
    return milliseconds / 1000 if milliseconds < _UNKNOWN else 0.0


def _limit_w(folder: str) -> float | None:
    """Not `power1_cap` or `power1_max`, which users set."""
    stated = (count(peek(f"{folder}/power1_{name}")) for name in ("cap_max", "rated_max"))
    return max((uw / 1e6 for uw in stated if uw and uw / 1e6 < _MAX_W), default=None)


def _acpi_w(file: Attribute) -> float:
    watts = file.number() / 1e6
    if not 0 < watts < _MAX_W:
        raise SourceError(f"{file.path} reads {watts:.0f} W, the firmware's way to say unknown")
    return watts
