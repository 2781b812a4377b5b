"""Bytes that this NFS client exchanged with each export, from /proc/self/mountstats."""

import re
import time
from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

from joulemesh_agent.sources.base import AbsentError, Sample, Source, SourceConfig, SourceError
from joulemesh_agent.sources.sysfs import PROC_ADVICE, contents, count
from joulemesh_agent.sources.traffic import UNREAD, Counts, Stream, Streams, Traffic, unread

_MOUNT = re.compile(r"^device (\S+) mounted on (\S+) with fstype nfs4?(?: .*)?$((?:\n\t.*)*)", re.M)
_AGE = re.compile(r"^\tage:\s+(\d+)", re.M)
_BYTES = re.compile(r"^\tbytes:(.*)", re.M)
_INFO = re.compile(r"^\d+ \d+ (\d+:\d+) \S+ (\S+) .* - nfs4? ", re.M)
# Of the eight counts, the first four are the applications' and include cache hits.
_COUNTS, _SERVER_READ, _SERVER_WRITTEN = 8, 4, 5
_LABELS = (("layer", "wire"),)


class NfsConfig(SourceConfig, kw_only=True, frozen=True):
    proc_root: str = "/proc"


class _Mount(NamedTuple):
    export: str
    point: str
    age_s: int
    counts: Counts


class _Known(NamedTuple):
    key: Hashable
    export: str
    age_s: int


class NfsSource(Source[NfsConfig]):
    """The kernel counts by superblock, and repeats the counts under each of its mounts."""

    Config = NfsConfig

    def __init__(self, config: NfsConfig, node: str) -> None:
        super().__init__(config, node)
        self._stats = Path(config.proc_root, "self/mountstats")
        self._traffic = Traffic(self.device, f"{self.name}/", "filesystem")
        self._known: dict[Hashable, _Known] = {}
        self._read_at = time.monotonic()

    def read(self, *, edge: bool) -> Sample:
        now = time.monotonic()
        known: dict[Hashable, _Known] = {}
        streams: Streams = {}
        for block, mount in self._superblocks(self._mounts()).items():
            before = self._known.get(block)
            # A new superblock may get the number of one that is gone.
            if before is None or (mount.age_s < before.age_s and mount.counts != UNREAD):
                before = _Known(object(), mount.export, 0)
            known[block] = before._replace(age_s=max(mount.age_s, before.age_s))
            # An old superblock, kept by another namespace, brings its history when it is mounted.
            fresh = mount.counts != UNREAD and mount.age_s <= now - self._read_at + 1
            streams[before.key] = Stream(before.export, mount.counts, _LABELS, fresh)
        self._known, self._read_at = known, now
        if not (sample := self._traffic.update(streams)):
            raise AbsentError("no NFS file system is mounted")
        self.problem = unread(sample, self._stats)
        return sample

    def _mounts(self) -> list[_Mount]:
        text = contents(self._stats, PROC_ADVICE)
        if text is None:
            raise AbsentError(f"there is no {self._stats}")
        if " mounted on " not in text:
            raise SourceError(f"{self._stats} lists no mounts; check proc_root")
        mounts = []
        for export, point, body in _MOUNT.findall(text):
            age, row = _AGE.search(body), _BYTES.search(body)
            words = row[1].split() if row else []
            counts = UNREAD
            if age and len(words) >= _COUNTS:
                counts = {
                    "read": count(words[_SERVER_READ]),
                    "write": count(words[_SERVER_WRITTEN]),
                }
            mounts.append(_Mount(unescape(export), point, int(age[1]) if age else 0, counts))
        return mounts

    def _superblocks(self, mounts: list[_Mount]) -> dict[Hashable, _Mount]:
        """One mount of each superblock: that of the export's outermost folder."""
        info = contents(self._stats.with_name("mountinfo"), PROC_ADVICE) if mounts else None
        numbers: dict[str, list[str]] = {}
        for number, point in _INFO.findall(info or ""):
            numbers.setdefault(point, []).append(number)
        groups: dict[Hashable, list[_Mount]] = {}
        for mount in mounts:
            server = mount.export.partition(":/")[0]
            if info is None:
                # Second best, since the counts can move between two listings of one superblock.
                groups.setdefault((server, mount.age_s, *mount.counts.values()), []).append(mount)
            elif numbers.get(mount.point):
                # Mounts on top of each other are in the same order in both files.
                groups.setdefault((server, numbers[mount.point].pop(0)), []).append(mount)
        outermost = {key: min(same, key=lambda m: len(m.export)) for key, same in groups.items()}
        if info is None:
            return {(mount.export, mount.point): mount for mount in outermost.values()}
        return outermost


def unescape(name: str) -> str:
    return name.replace("\\040", " ")
