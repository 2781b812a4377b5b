"""Bytes read from and written to each drive, from /proc/diskstats."""

import math
import time
from pathlib import Path
from typing import Annotated

import msgspec

from joulemesh_agent.sources.base import AbsentError, Name, Sample, Source, SourceError
from joulemesh_agent.sources.disk_drives import Drive, find_drives
from joulemesh_agent.sources.sysfs import PROC_ADVICE, RESCAN_S, SysfsConfig, contents
from joulemesh_agent.sources.traffic import byte_counter
from joulemesh_proto.channels import Channel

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
        self._drives: dict[str, tuple[Drive, Channel, Channel]] = {}
        self._missing = ""
        self._sectors: dict[str, tuple[int, int]] = {}
        """By row: its counts when it was last read."""
        self._totals: dict[str, list[int]] = {}
        """By drive: sectors so far. These keep rising while paths come and go."""

    def read(self, *, edge: bool) -> Sample:
        rows = self._rows()
        listed = self._listed
        # A multipath map can claim a disk without any row coming or going.
        if rows.keys() != listed or time.monotonic() - self._scanned >= RESCAN_S:
            self._scan(rows)
        if not self._drives:
            if self._missing:
                raise SourceError(self._missing)
            raise AbsentError(f"{self._path} lists no drive")
        problems = [self._missing] if self._missing else []
        sample: dict[Channel, float | None] = {}
        for name, (drive, read, written) in self._drives.items():
            counts = {row: count for row in drive.rows if (count := _counts(rows[row]))}
            if len(counts) == len(drive.rows):
                sample[read], sample[written] = self._advance(name, counts, listed)
            else:
                sample[read] = sample[written] = None
                problems.append(f"{self._path} has no sector counts for {name}")
        self.problem = "; ".join(problems)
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
        self._drives = {
            name: (drive, self._channel(name, drive, "read"), self._channel(name, drive, "write"))
            for name, drive in drives.items()
            if not self._wanted or name in self._wanted
        }
        # What a row counted while other rows stood in for it must not be added later.
        for row in self._listed.difference(*(drive.rows for drive in drives.values())):
            self._sectors.pop(row, None)
        self._missing = ""
        if missing := [name for name in self._wanted if name not in drives]:
            self._missing = (
                f"disks: no drive named {', '.join(missing)}; "
                f"the drives here are: {', '.join(drives) or 'none'}"
            )

    def _advance(
        self, drive: str, counts: dict[str, tuple[int, int]], listed: set[str]
    ) -> tuple[int, int]:
        """Add what the drive's rows have counted since the last read, which saw `listed`."""
        first = drive not in self._totals
        total = self._totals.setdefault(drive, [0, 0])
        for row, now in counts.items():
            before = (0, 0) if first else self._sectors.get(row, now if row in listed else (0, 0))
            # A fall means a count that began again: a new device, or a 32-bit kernel's wrap.
            for i in (0, 1):
                total[i] += now[i] - before[i] if now[i] >= before[i] else now[i]
            self._sectors[row] = now
        return total[0] * _SECTOR_BYTES, total[1] * _SECTOR_BYTES

    def _channel(self, name: str, drive: Drive, direction: str) -> Channel:
        labels = (("rotational", drive.rotational),) if drive.rotational in ("0", "1") else ()
        return byte_counter(self.device, "", "drive", name, direction, labels)


def _counts(row: list[str]) -> tuple[int, int] | None:
    # A row has 14 columns or more. One that ends at the count may have lost digits.
    if len(row) > _WRITTEN + 1 and row[_READ].isdecimal() and row[_WRITTEN].isdecimal():
        return int(row[_READ]), int(row[_WRITTEN])
    return None
