"""Picks the rows of /proc/diskstats in which every byte appears exactly once."""

import re
from collections.abc import Collection
from glob import glob
from pathlib import Path
from typing import NamedTuple

from joulemesh_agent.sources.sysfs import peek
from joulemesh_agent.sources.traffic import Labels

_NVME_PATH = re.compile(r"(nvme\d+)c\d+(n\d+)")
_DRIVE = re.compile(
    r"(sd|hd|vd|xvd|dasd|ubd|rssd|fio)[a-z]+|nvme\d+n\d+|mmcblk\d+|pmem\d+(\.\d+)?s?"
    r"|(cciss|ida|rd)/c\d+d\d+"
)
# Some of these have a `device` in sysfs, as drives do.
_NO_DRIVE = re.compile(
    r"(dm-|md|loop|ram|zram|sr|fd|nbd|rbd|drbd|ublkb|mtdblock|ubiblock)\d.*|mmcblk\d+(boot\d|rpmb)"
)
_SCSI_OPTICAL = "5"


class Drive(NamedTuple):
    rows: list[str]
    """The rows whose counts add up to its own: itself, or the paths that lead to it."""
    labels: Labels


def find_drives(rows: Collection[str], sys_root: Path) -> dict[str, Drive]:
    """The drives behind the named rows."""
    # An NVMe namespace reads zero on older kernels, and repeats the sum of its paths on newer.
    heads = {row: "".join(path.groups()) for row in rows if (path := _NVME_PATH.fullmatch(row))}
    drives: dict[str, Drive] = {}
    for row in rows:
        if row in heads.values() or _NO_DRIVE.fullmatch(row):
            continue
        folder = sys_root / "block" / heads.get(row, row).replace("/", "!")
        if row in heads:
            name = heads[row]
        elif _is_drive(row, folder):
            name = _multipath_name(folder) or row
        else:
            continue
        rotational = peek(folder / "queue/rotational")
        labels = (("rotational", rotational),) if rotational in ("0", "1") else ()
        drives.setdefault(name, Drive([], labels)).rows.append(row)
    return drives


def _is_drive(row: str, folder: Path) -> bool:
    # Partitions have no folder of their own there, and no drive's name.
    entries = glob("*", root_dir=folder)
    if not entries:
        return _DRIVE.fullmatch(row) is not None
    return (
        ("device" in entries or _DRIVE.fullmatch(row) is not None)
        and not glob("slaves/*", root_dir=folder)
        and peek(folder / "device/type") != _SCSI_OPTICAL
    )


def _multipath_name(folder: Path) -> str:
    """The name of the dm-multipath map that this disk is a path of, if any."""
    for holder in glob("*", root_dir=folder / "holders"):
        mapping = folder.parent / holder / "dm"
        if peek(mapping / "uuid").startswith("mpath-"):
            return peek(mapping / "name") or holder
    return ""
