"""Bytes read from and written to each drive, from /proc/diskstats."""

import math
import time
from pathlib import Path
from typing import Annotated

import msgspec

from joulemesh_agent.sources.base import AbsentError, Name, Sample, Source, SourceError
from joulemesh_agent.sources.disk_drives import Drive, find_drives
from joulemesh_agent.sources.sysfs import PROC_ADVICE, RESCAN_S, SysfsConfig, contents
from joulemesh_agent.sources.traffic import UNREAD, Counts, Stream, Streams, Traffic, unread

# The kernel counts in these, whatever the drive's own sector size.
_SECTOR_BYTES = 512
_NAME, _READ, _WRITTEN = 2, 5, 9


class DiskConfig(SysfsConfig, kw_only=True, frozen=True):
    proc_root: str = "/proc"
    disks: Annotated[tuple[Name, ...], msgspec.Meta(min_length=1)] | None = None
    """The drives to read, such as `nvme0n1` or `/dev/sda`. Default: all."""


class DiskSource(Source[DiskConfig]):
    Config = DiskConfig

    def __init__(self, config: DiskConfig, node: str) -> None:
        super().__init__(config, node)
        self._path = Path(config.proc_root, "diskstats")
        self._wanted = [
            name.removeprefix("/dev/").removeprefix("mapper/") for name in config.disks or ()
        ]
        self._listed: set[str] = set()
        self._scanned = -math.inf
        self._drives: dict[str, Drive] = {}
        self._missing = ""
        self._traffic = Traffic(self.device, "", "drive")

    def read(self, *, edge: bool) -> Sample:
        rows = self._rows()
        listed = self._listed
        # A multipath map can claim a disk without any row coming or going.
        if rows.keys() != listed or time.monotonic() - self._scanned >= RESCAN_S:
            self._scan(rows)
        streams: Streams = {
            row: Stream(name, _counts(rows[row]), drive.labels, fresh=row not in listed)
            for name, drive in self._drives.items()
            for row in drive.rows
        }
        if not (sample := self._traffic.update(streams)):
            if self._missing:
                raise SourceError(self._missing)
            raise AbsentError(f"{self._path} lists no drive")
        self.problem = "; ".join(filter(None, [self._missing, unread(sample, self._path)]))
        return sample

    def _rows(self) -> dict[str, list[str]]:
        if (text := contents(self._path, PROC_ADVICE)) is None:
            raise AbsentError(f"there is no {self._path}")
        lines = (line.split(None, _WRITTEN + 1) for line in text.splitlines())
        rows = {line[_NAME]: line for line in lines if len(line) > _NAME and line[0].isdecimal()}
        if not rows and text.strip():
            raise SourceError(f"{self._path} holds no disk statistics; check proc_root")
        return rows

    def _scan(self, rows: dict[str, list[str]]) -> None:
        drives = find_drives(rows, Path(self.config.sys_root))
        self._listed, self._scanned = set(rows), time.monotonic()
        self._drives = {name: drives[name] for name in self._wanted or drives if name in drives}
        self._missing = ""
        if missing := [name for name in self._wanted if name not in drives]:
            self._missing = (
                f"disks: no drive named {', '.join(missing)}; "
                f"the drives here are: {', '.join(drives) or 'none'}"
            )


def _counts(row: list[str]) -> Counts:
    # A row has 14 columns or more. One that ends at the count may have lost digits.
    if len(row) > _WRITTEN + 1 and row[_READ].isdecimal() and row[_WRITTEN].isdecimal():
        return {
            "read": int(row[_READ]) * _SECTOR_BYTES,
            "write": int(row[_WRITTEN]) * _SECTOR_BYTES,
        }
    return UNREAD
