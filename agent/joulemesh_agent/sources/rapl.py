"""Energy counters of CPU packages and their memory, from the kernel's powercap class."""

import re
from functools import partial
from typing import NamedTuple

from joulemesh_agent.sources import pci
from joulemesh_agent.sources.base import AbsentError, Sample, SourceError
from joulemesh_agent.sources.sysfs import (
    Attribute,
    DeniedError,
    SysfsConfig,
    SysfsSource,
    count,
    entries,
    peek,
)
from joulemesh_proto.channels import ENERGY, UNSTATED, Channel

_ZONE = re.compile(r"(intel-rapl(?:-mmio)?):[0-9a-f]+(:[0-9a-f]+)?")
_PACKAGE = re.compile(r"package-(\d+)(?:-die-(\d+))?")
_PSYS = "psys"
# A range is 2^32 of the counter's steps, and the finest of those is about a microjoule.
_LEAST_RANGE_UJ = 10**9
_MAX_UJ = 2**60
_PSYS_LEAST_SHARE = 0.9


class _Zone(NamedTuple):
    channel: Channel
    counter: Attribute
    package: bool


class RaplSource(SysfsSource):
    def __init__(self, config: SysfsConfig, node: str) -> None:
        super().__init__(config, node)
        self._root = f"{config.sys_root}/class/powercap"
        self._zones: list[_Zone] = []
        self._last: Sample = {}
        self._psys_lead_j = 0.0
        """By how much psys has outrun the least that its packages allow."""

    def _scan(self) -> None:
        found = [match for name in entries(self._root) if (match := _ZONE.fullmatch(name))]
        # The MMIO zones are another way to the same counters.
        found = [match for match in found if match[1] == "intel-rapl"] or found
        names = {match[0]: peek(f"{self._root}/{match[0]}/name") for match in found}
        tops = [match[0] for match in found if not match[2]]
        self._zones, platform = [], ""
        if psys := next((zone for zone in tops if names[zone].startswith(_PSYS)), None):
            # Whether psys holds a card is up to the board. Of unstated extent, it is added to
            # nothing: a report counts it or the sum of the parts, whichever is more.
            platform = _PSYS if pci.accelerators(self.config.sys_root) == {} else ""
            self._add(psys, _PSYS, "platform" if platform else UNSTATED)
        for top, part in self._packages({zone: names[zone] for zone in tops}).items():
            self._add(top, part, "cpu", platform, package=True)
            for zone, name in names.items():
                # The kernel files dram under its package, whose counter leaves it out.
                if zone.startswith(f"{top}:") and name == "dram":
                    self._add(zone, f"{part}.dram", "dram", platform)
                elif zone.startswith(f"{top}:") and name in ("core", "uncore"):
                    self._add(zone, f"{part}.{name}", "cpu", part)
        if not self._zones:
            raise AbsentError(f"there is no RAPL zone in {self._root}")

    def _packages(self, names: dict[str, str]) -> dict[str, str]:
        parts: dict[str, str] = {}
        first_die: dict[str, str] = {}
        for zone, name in names.items():
            if match := _PACKAGE.fullmatch(name):
                first = first_die.setdefault(match[1], zone)
                part = f"cpu{match[1]}" + (f".die{match[2]}" if match[2] else "")
                if part not in parts.values() and (first == zone or not self._mirrors(zone, first)):
                    parts[zone] = part
        return parts

    def _mirrors(self, zone: str, first: str) -> bool:
        """Some kernels list each die of an AMD package with the whole package's counter."""
        before, value, after = (
            count(peek(f"{self._root}/{each}/energy_uj")) for each in (first, zone, first)
        )
        if before is None or value is None or after is None:
            return False
        return before <= value <= after if before <= after else not after < value < before

    def _add(
        self, zone: str, part: str, boundary: str, within: str = "", *, package: bool = False
    ) -> None:
        range_uj = count(peek(f"{self._root}/{zone}/max_energy_range_uj")) or 0
        channel = Channel(
            device=self.device,
            name=part,
            quantity=ENERGY,
            kind="counter",
            boundary=boundary,
            part=part,
            within=within,
            meter="rapl",
            labels=(("refresh_s", "0.001"),),
            # Without a range, a report estimates the interval in which the counter fell.
            wrap=range_uj / 1e6 if _LEAST_RANGE_UJ <= range_uj < _MAX_UJ else 0.0,
        )
        self._zones.append(_Zone(channel, self._keep(f"{self._root}/{zone}/energy_uj"), package))

    def _sample(self) -> Sample:
        sample = {zone.channel: self._attempt(partial(self._joules, zone)) for zone in self._zones}
        psys, *others = self._zones
        if psys.channel.part != _PSYS:
            return sample
        last, self._last = self._last, sample
        packages = [_rise(zone.channel, last, sample) for zone in others if zone.package]
        if (rise := _rise(psys.channel, last, sample)) is not None:
            self._psys_lead_j += rise - _PSYS_LEAST_SHARE * sum(filter(None, packages))
        # Many boards leave psys unwired, and it then counts less than the packages in it.
        return sample if self._psys_lead_j >= 0 else sample | {psys.channel: None}

    def _joules(self, zone: _Zone) -> float | None:
        try:
            joules = zone.counter.number() / 1e6
        except DeniedError:
            raise SourceError(
                "permission denied: since Linux 5.10 only root may read RAPL; run the agent as"
                f" root, or `sudo chmod a+r {self._root}/intel-rapl*/energy_uj`"
            ) from None
        if 0 < joules <= (zone.channel.wrap or _MAX_UJ / 1e6):
            return joules
        # A domain that the CPU lacks stays at 0.
        if joules or zone.package:
            raise SourceError(f"{zone.counter.path} reads {joules:g} J, which is no reading")
        return None


def _rise(channel: Channel, before: Sample, after: Sample) -> float | None:
    then, now = before.get(channel), after[channel]
    return None if then is None or now is None or now < then else now - then
