"""node-exporter: its power readings, and the bytes of drives, NFS exports and InfiniBand ports."""

import os
from collections import defaultdict
from collections.abc import Hashable, Mapping
from pathlib import Path

from joulemesh_agent.sources.disk_drives import find_drives
from joulemesh_agent.sources.nfs import unescape
from joulemesh_agent.sources.prometheus import nfs_repeats
from joulemesh_agent.sources.prometheus.node_power import NodePower
from joulemesh_agent.sources.prometheus.page import Page
from joulemesh_agent.sources.prometheus.reader import Readings
from joulemesh_agent.sources.prometheus.tally import Tally
from joulemesh_agent.sources.traffic import byte_counter, part_name
from joulemesh_proto.channels import Channel

_DISKS = {"read": "node_disk_read_bytes_total", "write": "node_disk_written_bytes_total"}
_MAPS = "node_disk_device_mapper_info"
_CONTENTS = "node_disk_filesystem_info"
_PORTS = {
    "rx": "node_infiniband_port_data_received_bytes_total",
    "tx": "node_infiniband_port_data_transmitted_bytes_total",
}
_FABRIC = (("fabric", "infiniband"),)
# The exporter may be on another host, so only a device's name can tell what it is.
_NO_SYSFS = Path(os.devnull)

Counts = dict[str, dict[Hashable, float | None]]
"""By part, the counters that add up to it."""


class NodeExporter(NodePower):
    prefix = "node_"
    names = (
        *NodePower.names,
        *_DISKS.values(),
        _MAPS,
        _CONTENTS,
        *_PORTS.values(),
        *nfs_repeats.NAMES,
    )
    advice = "enable its hwmon, rapl, diskstats, infiniband or mountstats collector"

    def __init__(self, source: str, device: str) -> None:
        super().__init__(source, device)
        self._tallies: dict[Channel, Tally] = {}
        self._repeats = nfs_repeats.Repeats()

    def read(self, page: Page) -> Readings:
        yield from super().read(page)
        drives = _drives(page)
        for direction, metric in _DISKS.items():
            rows = {row.labels.get("device"): row.value for row in page.get(metric, ())}
            counts: Counts = {
                drive: {path: rows.get(path) for path in paths} for drive, paths in drives.items()
            }
            yield from self._totals("drive", direction, counts)
        mounts = self._repeats.remove(page)
        self.problems += self._repeats.guesses
        for direction, metric in nfs_repeats.COUNTS.items():
            # Under any other name than the nfs source's, an export that both read would count twice.
            exports = _group(mounts, metric, "export")
            counts = {part_name(unescape(export)): rows for export, rows in exports.items()}
            yield from self._totals("filesystem", direction, counts)
        for direction, metric in _PORTS.items():
            yield from self._totals("network", direction, _group(page, metric, "device", "port"))

    def _totals(self, boundary: str, direction: str, parts: Counts) -> Readings:
        for old, tally in self._tallies.items():
            # While an export is left out as a repeat, its bytes count under another.
            same_kind = old.boundary == boundary and old.label("direction") == direction
            if same_kind and boundary == "filesystem" and old.part not in parts:
                tally.add({})
        for part, counts in parts.items():
            labels = _FABRIC if boundary == "network" else ()
            channel = byte_counter(
                self.device, f"{self.source}/", boundary, part, direction, labels
            )
            known = {key: n for key, n in counts.items() if n is not None and n >= 0}
            if len(known) < len(counts):
                self.problems.append(f"no byte count for {part}")
                yield channel, None
                continue
            if channel not in self._tallies:
                self._tallies[channel] = Tally(lazy=False, total=sum(known.values()))
            yield channel, self._tallies[channel].add(known)


def _group(page: Page, metric: str, *naming: str) -> Counts:
    counts: Counts = defaultdict(dict)
    for row in page.get(metric, ()):
        if all(label in row.labels for label in naming):
            counts["/".join(row.labels[label] for label in naming)][row.key] = row.value
    return counts


def _drives(page: Page) -> Mapping[str, list[str]]:
    """The devices that add up to each drive."""
    devices = list(_group(page, _DISKS["read"], "device"))
    drives = {name: drive.rows for name, drive in find_drives(devices, _NO_SYSFS).items()}
    # The page does not say which paths belong to which dm-multipath map, so maps stand in for them.
    paths = {
        row.labels.get("device")
        for row in page.get(_CONTENTS, ())
        if row.labels.get("type") == "mpath_member"
    }
    maps = {
        row.labels.get("name", device): [device]
        for row in page.get(_MAPS, ())
        if row.labels.get("uuid", "").startswith("mpath-")
        and (device := row.labels.get("device", "")) in devices
    }
    if not (paths and maps):
        return drives
    return {name: rows for name, rows in drives.items() if name not in paths} | maps
