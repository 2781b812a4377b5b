"""The ACPI power meter and RAPL, as node-exporter shows them."""

from collections.abc import Iterator
from typing import NamedTuple

from joulemesh_agent.sources.prometheus.page import Page, Row
from joulemesh_agent.sources.prometheus.reader import Preset, Readings
from joulemesh_proto import exporters
from joulemesh_proto.channels import ENERGY, POWER, UNSTATED, VIA_BMC, Channel
from joulemesh_proto.exporters import HWMON, HWMON_CHIPS, HWMON_WINDOW, RAPL_DIE, UNAME
from joulemesh_proto.power_sensors import UNKNOWN_W

_ACPI_ID = "acpi000d"
NESTED = (
    "node-exporter does not say what an ACPI power meter encloses, and this node's may be parts, "
    "as on Grace. Only the largest was read, so the node drew more. The hwmon source tells them apart."
)


class _Zone(NamedTuple):
    folder: str
    kind: str
    number: str
    joules: float | None


class NodePower(Preset):
    names: tuple[str, ...] = (HWMON, HWMON_WINDOW, HWMON_CHIPS, UNAME, r"node_rapl_\w*joules_total")

    def __init__(self, source: str, device: str) -> None:
        super().__init__(source, device)
        self._meter: tuple[Row, Channel] | None = None
        self._acpi_chips: set[str] = set()
        self._zones: dict[str, Channel] = {}
        """By folder. A zone that is gone keeps its channel, so that it is missed."""
        self._parts: dict[str, str] = {}

    def read(self, page: Page) -> Readings:
        yield from self._acpi(page)
        joules = self._rapl(page)
        for zone, channel in self._zones.items():
            if joules.get(zone) is None:
                self.problems.append(f"no reading for the RAPL zone {zone}")
            yield channel, joules.get(zone)

    def _acpi(self, page: Page) -> Readings:
        # amdgpu and other chips use the same metric for their own part.
        for row in *page.get(HWMON_CHIPS, ()), *page.get(HWMON, ()):
            chip = row.labels.get("chip", "")
            if row.labels.get("chip_name") == "power_meter" or _ACPI_ID in chip.lower():
                self._acpi_chips.add(chip)
        rows = [row for row in page.get(HWMON, ()) if row.labels.get("chip") in self._acpi_chips]
        live = {row.key: row for row in rows if row.value and 0 < row.value < UNKNOWN_W}
        on_arm = any(row.labels.get("machine") == "aarch64" for row in page.get(UNAME, ()))
        whole = len(self._acpi_chips) == 1 and not on_arm
        if live and (self._meter is None or (self._meter[1].encloses_device and not whole)):
            largest = max(live.values(), key=lambda row: row.value or 0.0)
            self._meter = largest, self._acpi_channel(page, largest, whole=whole)
        if self._meter is not None:
            first, channel = self._meter
            if first.key not in live:
                self.problems.append(f"the ACPI power meter {first.labels['chip']} has no reading")
            yield channel, live[first.key].value if first.key in live else None

    def _acpi_channel(self, page: Page, meter: Row, *, whole: bool) -> Channel:
        window_s = {row.key: row.value for row in page.get(HWMON_WINDOW, ())}.get(meter.key)
        return self.channel(
            "acpi" if whole else "acpi.largest",
            quantity=POWER,
            kind="mean",
            window_s=window_s if window_s and 0 < window_s <= 3600 else 0.0,
            boundary="whole" if whole else UNSTATED,
            labels=(VIA_BMC,) if whole else (("caveat", NESTED),),
        )

    def _rapl(self, page: Page) -> dict[str, float | None]:
        zones = sorted(_zones(page), key=lambda zone: (zone.kind == "dram", zone.folder))
        # The MMIO zones are another way to the same counters.
        zones = [zone for zone in zones if "mmio" not in zone.folder] or zones
        for zone in zones:
            # A domain that the CPU lacks stays at 0.
            if zone.folder not in self._parts and zone.joules:
                part = self._parts[zone.folder] = self._part(zone, zones)
                if part:
                    # The page does not give the wrap, so a report estimates across each fall.
                    self._zones[zone.folder] = self.channel(
                        part,
                        quantity=ENERGY,
                        kind="counter",
                        boundary={"psys": UNSTATED, "dram": "dram"}.get(zone.kind, "cpu"),
                        part="" if zone.kind == "psys" else part,
                    )
        return {zone.folder: zone.joules for zone in zones}

    def _part(self, zone: _Zone, zones: list[_Zone]) -> str:
        """As the rapl source names it. Empty for a zone that is not to be counted."""
        if zone.kind == "psys":
            part = "psys"
        elif zone.kind == "dram":
            package = self._parts.get(zone.folder.rpartition(":")[0], f"cpu{zone.number}")
            part = package and f"{package}.dram"
        elif die := RAPL_DIE.fullmatch(zone.kind):
            # Some kernels list each die of an AMD package with the whole package's counter.
            mirrored = any(
                other.kind == zone.kind
                and self._parts.get(other.folder)
                and abs((other.joules or 0) - (zone.joules or 0)) < exporters.MIRROR_J
                for other in zones
            )
            part = "" if mirrored else f"cpu{die[1]}.die{zone.number}"
        else:
            part = f"cpu{zone.number}"
        return "" if part in self._parts.values() else part


def _zones(page: Page) -> Iterator[_Zone]:
    """Without core and uncore, which lie inside their package."""
    for metric in filter(exporters.RAPL.fullmatch, page):
        for row in page[metric]:
            kind, index = exporters.rapl_zone(metric, row.labels)
            # Early versions give no path.
            folder = row.labels.get("path", f"{kind}{index}").rpartition("/")[2]
            if kind in ("package", "dram", "psys") or RAPL_DIE.fullmatch(kind):
                yield _Zone(folder, kind, index, row.value if (row.value or 0) > 0 else None)
