"""node-exporter: its power readings, and the bytes of drives, NFS exports and RDMA ports."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from joulemesh_agent.sources.disk_drives import find_drives
from joulemesh_agent.sources.nfs import unescape
from joulemesh_agent.sources.prometheus import nfs_repeats
from joulemesh_agent.sources.prometheus.node_power import NodePower
from joulemesh_agent.sources.prometheus.page import Page, Row
from joulemesh_agent.sources.prometheus.reader import Readings
from joulemesh_agent.sources.traffic import Labels, Stream, Streams, Traffic, unread

_DISKS = {"read": "node_disk_read_bytes_total", "write": "node_disk_written_bytes_total"}
_MAPS = "node_disk_device_mapper_info"
_CONTENTS = "node_disk_filesystem_info"
_PORTS = {
    "rx": "node_infiniband_port_data_received_bytes_total",
    "tx": "node_infiniband_port_data_transmitted_bytes_total",
}
# The page does not tell InfiniBand from RoCE, which the kernel lists in the same folder.
_FABRIC = (("fabric", "infiniband"),)
# The exporter may be on another host, so only a device's name can tell what it is.
_NO_SYSFS = Path(os.devnull)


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
        boundaries = "drive", "filesystem", "network"
        self._traffic = {each: Traffic(device, f"{source}/", each) for each in boundaries}
        self._repeats = nfs_repeats.Repeats()

    def read(self, page: Page) -> Readings:
        yield from super().read(page)
        drives = _drives(page)
        mounts = self._repeats.remove(page)
        self.problems += self._repeats.guesses
        for boundary, streams in (
            ("drive", _streams(page, _DISKS, lambda row: drives.get(row.labels.get("device", "")))),
            ("filesystem", _streams(mounts, nfs_repeats.COUNTS, _export)),
            ("network", _streams(page, _PORTS, _port, _FABRIC)),
        ):
            sample = self._traffic[boundary].update(streams)
            self.problems += filter(None, [unread(sample, "the page")])
            yield from sample.items()


def _streams(
    page: Page,
    metrics: Mapping[str, str],
    part_of: Callable[[Row], str | None],
    labels: Labels = (),
) -> Streams:
    """Of the rows that have a part. `metrics` are by direction."""
    streams: Streams = {}
    for direction, metric in metrics.items():
        for row in page.get(metric, ()):
            if part := part_of(row):
                known = streams[row.key].counts if row.key in streams else {}
                count = row.value if (row.value or 0) >= 0 else None
                streams[row.key] = Stream(part, {**known, direction: count}, labels)
    return streams


def _export(row: Row) -> str:
    """Under any other name than the nfs source's, an export that both read would count twice."""
    return unescape(row.labels.get("export", ""))


def _port(row: Row) -> str | None:
    device, port = row.labels.get("device"), row.labels.get("port")
    return device and port and f"{device}/{port}"


def _drives(page: Page) -> Mapping[str, str]:
    """By device, the drive that it counts for."""
    devices = {row.labels.get("device", "") for row in page.get(_DISKS["read"], ())}
    found = find_drives(devices, _NO_SYSFS)
    drives = {device: name for name, drive in found.items() for device in drive.rows}
    # The page does not say which paths belong to which dm-multipath map, so maps stand in for them.
    paths = {
        row.labels.get("device")
        for row in page.get(_CONTENTS, ())
        if row.labels.get("type") == "mpath_member"
    }
    maps = {
        device: row.labels.get("name", device)
        for row in page.get(_MAPS, ())
        if row.labels.get("uuid", "").startswith("mpath-")
        and (device := row.labels.get("device", "")) in devices
    }
    if not (paths and maps):
        return drives
    return {device: name for device, name in drives.items() if name not in paths} | maps
