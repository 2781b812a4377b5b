"""The disk source, on captures, on made-up trees and on this machine."""

import json
import os
import shutil
from pathlib import Path

import pytest

from joulemesh_agent import sources
from joulemesh_agent.sources.base import AbsentError, SourceError
from joulemesh_proto.errors import InputError
from peers.needs import shared_data


@pytest.fixture
def make(tmp_path):
    made = []

    def make(**settings):
        roots = {"proc_root": str(tmp_path), "sys_root": str(tmp_path / "sys")}
        made.append(sources.build({"type": "disk", **roots, **settings}, "n1"))
        return made[-1]

    yield make
    for source in made:
        source.close()


def diskstats(root, rows):
    """Write rows that have read the given sectors, and written twice as many."""
    lines = (f"   8  0 {name} 1 2 {n} 4 5 6 {2 * n} 8 0 10 11\n" for name, n in rows.items())
    (root / "diskstats").write_text("".join(lines))


def sysfs(root, files):
    for name, text in files.items():
        path = root / "sys/block" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def sectors_read(source):
    sample = source.read(edge=False)
    return {c.part: v and v / 512 for c, v in sample.items() if c.label("direction") == "read"}


@pytest.mark.parametrize("name", ["diskstats-mixed", "diskstats-nvme-multipath"])
def test_captures_give_their_expected_bytes(make, tmp_path, name):
    cases = json.loads(shared_data("sensors", "expected.json").read_text())
    [expected] = [case["expected"] for case in cases if case["file"] == f"storage/{name}"]
    shutil.copy(shared_data("sensors", "storage", name), tmp_path / "diskstats")
    sample = make().read(edge=False)
    for direction in ("read", "write"):
        drives = {c.part: v for c, v in sample.items() if c.label("direction") == direction}
        assert sum(drives.values()) == expected[f"{direction}_bytes"]
        assert list(drives) == sorted(expected.get("disks", ["nvme0n1"]))


def test_a_drive_has_two_counters_of_whole_bytes(make, tmp_path):
    diskstats(tmp_path, {"sda": 2**53 + 1, "sdb": 0})
    sysfs(tmp_path, {"sda/queue/rotational": 1, "sda/device/type": 0})
    sample = make().read(edge=False)
    assert {channel.name: value for channel, value in sample.items()} == {
        "sda.read": 2**62 + 512,
        "sda.write": 2**63 + 1024,
        "sdb.read": 0,
        "sdb.write": 0,
    }
    read, _, _, write = sample
    assert (read.device, read.quantity, read.kind) == ("n1", "bytes", "counter")
    assert (read.boundary, read.part, read.resolution) == ("drive", "sda", 1)
    assert read.labels == (("direction", "read"), ("rotational", "1"))
    assert write.labels == (("direction", "write"),)


def test_without_sysfs_names_tell_the_drives(make, tmp_path):
    drives = ["sda", "sdaa", "xvdb", "nvme10n2", "mmcblk0", "pmem0", "dasda", "cciss/c0d0"]
    parts = ["sda1", "sdaa12", "nvme10n2p1", "mmcblk0p1", "mmcblk0boot0", "cciss/c0d0p1"]
    others = ["dm-0", "md127", "md0p1", "loop0", "ram0", "zram0", "sr0", "fd0", "bcache0", "zd0"]
    diskstats(tmp_path, dict.fromkeys(drives + parts + others, 1))
    assert list(sectors_read(make())) == sorted(drives)


def test_sysfs_tells_what_names_do_not(make, tmp_path):
    diskstats(tmp_path, dict.fromkeys(["odd0", "odd0p1", "cache0", "virtual0", "hdc"], 1))
    files = {"odd0/device/model": "x", "cache0/device/model": "x", "cache0/slaves/odd0": ""}
    sysfs(tmp_path, files | {"virtual0/size": 8, "hdc/device/type": 5})
    assert list(sectors_read(make())) == ["odd0"]


@pytest.mark.parametrize("head", [0, 30])
def test_nvme_paths_count_once_whether_or_not_the_namespace_counts(make, tmp_path, head):
    rows = {"nvme0c0n1": 10, "nvme0n1": head, "nvme0n1p1": head, "nvme0c1n1": 20, "nvme1n1": 5}
    diskstats(tmp_path, rows)
    assert sectors_read(make()) == {"nvme0n1": 30, "nvme1n1": 5}


def test_nvme_paths_come_and_go_without_a_jump(make, tmp_path):
    source = make()
    for rows, total in [
        ({"nvme0n1": 30, "nvme0c0n1": 10, "nvme0c1n1": 20}, 30),
        ({"nvme0n1": 35, "nvme0c0n1": 15}, 35),
        ({"nvme0n1": 35}, 35),
        ({"nvme0n1": 42, "nvme0c1n1": 3, "nvme0c2n1": 4}, 42),
        ({"nvme0n1": 42}, 42),
    ]:
        diskstats(tmp_path, rows)
        assert sectors_read(source) == {"nvme0n1": total}


@pytest.mark.parametrize(
    ("between", "after", "total"),
    [
        pytest.param({"nvme0c0n1": 11}, {"nvme0c1n1": 9002}, 9014, id="skipped by the kernel"),
        pytest.param({"nvme0c0n1": 11}, {"nvme0c1n1": 2}, 9014, id="made anew"),
        pytest.param(
            {"nvme0c0n1": "?", "nvme0c1n1": 9000, "nvme0c2n1": 1},
            {"nvme0c1n1": 9000, "nvme0c2n1": 5},
            9017,
            id="new while another is garbled",
        ),
    ],
)
def test_a_path_adds_what_it_moved_and_not_its_history(make, tmp_path, between, after, total):
    source = make()
    for rows in ({"nvme0c0n1": 10, "nvme0c1n1": 9000}, between, {"nvme0c0n1": 12} | after):
        diskstats(tmp_path, rows)
        sectors = sectors_read(source)
    assert sectors == {"nvme0n1": total}


def test_scsi_paths_are_one_drive_under_the_name_of_their_map(make, tmp_path):
    diskstats(tmp_path, {"sda": 10, "sdb": 20, "sdc": 7, "dm-0": 30, "dm-1": 7})
    holders = {"sda/holders/dm-0": "", "sdb/holders/dm-0": "", "sdc/holders/dm-1": ""}
    maps = {"dm-0/dm/uuid": "mpath-3600a", "dm-0/dm/name": "mpatha", "dm-1/dm/uuid": "LVM-x"}
    sysfs(tmp_path, holders | maps)
    assert sectors_read(make()) == {"mpatha": 30, "sdc": 7}
    assert sectors_read(make(disks=["/dev/mapper/mpatha"])) == {"mpatha": 30}


def test_a_disk_that_a_map_lets_go_does_not_bring_the_maps_bytes_along(make, tmp_path, wait):
    source, mapping = make(), tmp_path / "sys/block/dm-0/dm"
    sysfs(tmp_path, {"sda/holders/dm-0": "", "dm-0/dm/name": "mpatha"})
    for uuid, sectors, expected in [
        ("", 10, {"sda": 10}),
        ("mpath-3600a", 10, {"mpatha": 10}),
        ("mpath-3600a", 500, {"mpatha": 500}),
        ("", 500, {"sda": 10}),
        ("", 507, {"sda": 17}),
    ]:
        (mapping / "uuid").write_text(uuid)
        diskstats(tmp_path, {"sda": sectors})
        wait(31)
        assert sectors_read(source) == expected


def test_drives_come_and_go(make, tmp_path):
    source = make()
    for rows, expected in [
        ({"sda": 10}, {"sda": 10}),
        ({"sda": 11, "sdb": 50}, {"sda": 11, "sdb": 50}),
        ({"sdb": 60}, {"sdb": 60}),
        ({"sda": 12}, {"sda": 12}),
        ({"sda": 12, "sdb": 2}, {"sda": 12, "sdb": 62}),
    ]:
        diskstats(tmp_path, rows)
        assert sectors_read(source) == expected


def test_a_long_file_is_read_to_its_end(make, tmp_path):
    diskstats(tmp_path, {f"loop{i}": 1 for i in range(4000)} | {"sda": 9})
    assert sectors_read(make()) == {"sda": 9}


def test_disks_picks_drives_and_names_those_that_are_missing(make, tmp_path):
    diskstats(tmp_path, {"sda": 1, "sda1": 1, "sdb": 2})
    source = make(disks=["/dev/sdb", "sdz"])
    assert sectors_read(source) == {"sdb": 2}
    assert "no drive named sdz" in source.problem
    with pytest.raises(SourceError, match="sda1; the drives here are: sda, sdb"):
        make(disks=["sda1"]).read(edge=False)
    with pytest.raises(InputError, match="disks"):
        make(disks=[])


def test_absence_garbage_and_recovery(make, tmp_path):
    source, path = make(), tmp_path / "diskstats"
    with pytest.raises(AbsentError, match="there is no"):
        source.read(edge=False)
    path.write_bytes(b"\xff\x00 not a table at all\n")
    with pytest.raises(SourceError, match="no disk statistics"):
        source.read(edge=False)
    diskstats(tmp_path, {"loop0": 1})
    with pytest.raises(AbsentError, match="no drive"):
        source.read(edge=False)
    diskstats(tmp_path, {"sda": 5, "sdb": 6})
    assert sectors_read(source) == {"sda": 5, "sdb": 6}
    path.write_text("8 0 sda 1 2 x 4 5 6 7 8 0 10 11\n8 16 sdb 1 2 6 4 5 6 1")
    assert sectors_read(source) == {"sda": None, "sdb": None}
    assert "sda" in source.problem
    diskstats(tmp_path, {"sda": 8, "sdb": 6})
    assert (sectors_read(source), source.problem) == ({"sda": 8, "sdb": 6}, "")


def test_an_unreadable_file_names_the_fix(make, tmp_path):
    (tmp_path / "diskstats").mkdir()
    with pytest.raises(SourceError, match=r"cannot read .*proc_root"):
        make().read(edge=False)


def test_a_real_write_is_counted(make, tmp_path):
    number = tmp_path.stat().st_dev
    block = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}")
    if not block.exists() or block.resolve().name.startswith(("loop", "zram", "ram", "rbd", "nbd")):
        pytest.skip("the temporary folder is on no local block device")
    source = make(proc_root="/proc", sys_root="/sys")

    def written():
        sample = source.read(edge=False)
        return sum(value for c, value in sample.items() if c.label("direction") == "write")

    before = written()
    with (tmp_path / "payload").open("wb") as file:
        file.write(os.urandom(4 << 20))
        file.flush()
        os.fsync(file.fileno())
    assert written() - before >= 4 << 20
