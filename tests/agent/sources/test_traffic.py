"""The NFS, Lustre, GPFS and network sources, on fixtures, captures and this kernel."""

import os
import shutil
import time
from pathlib import Path

import pytest

from joulemesh_agent import sources
from joulemesh_agent.sources.base import AbsentError, SourceError
from joulemesh_proto.layouts import check_layout, make_layout
from peers.hardware.traffic import (
    gpfs_files,
    interface_files,
    lustre_stats,
    mmpmon_line,
    nfs_files,
    port_files,
    write,
)
from peers.needs import shared_data
from peers.privileges import unprivileged

PROC, DEBUG = "proc/fs/lustre", "sys/kernel/debug/lustre"


@pytest.fixture
def put(tmp_path):
    return lambda *files: [write(tmp_path, each) for each in files]


@pytest.fixture
def make(tmp_path):
    def make(kind, **settings):
        paths = {"proc_root": "proc", "sys_root": "sys", "mmpmon": "bin/mmpmon"}
        keys = sources.source_class(kind).Config.__struct_fields__
        if kind == "gpfs":
            (tmp_path / "bin/mmpmon").chmod(0o755)
        table = {key: str(tmp_path / path) for key, path in paths.items() if key in keys}
        return sources.build({"type": kind, **table, **settings}, "n1")

    return make


def moved(source):
    """By part: bytes in and out."""
    sample = source.read(edge=False)
    check_layout(make_layout(0, source.identity, source.devices, sample))
    parts = {}
    for channel, value in sample.items():
        parts[channel.part] = (*parts.get(channel.part, ()), value)
    return parts


def labels(source, key):
    return {channel.part: channel.label(key) for channel in source.read(edge=False)}


def capture(name):
    return shared_data("sensors", "storage", name).read_text()


def test_the_nfs_capture_counts_its_export_once(make, put):
    put({"proc/self/mountstats": capture("mountstats-duplicates")})
    assert moved(make("nfs")) == {"192.168.1.1:/srv/test": (1_210_214_218, 0)}


def test_nfs_channels_are_counters_of_a_file_system(make, put):
    put(nfs_files(("f:/my\\040data", "/a\\040b", 50, 9, 100, 10)))
    read, written = make("nfs").read(edge=False)
    assert (read.name, read.part) == ("nfs/f:/my data.read", "f:/my data")
    assert (read.quantity, read.kind, read.resolution) == ("bytes", "counter", 1)
    assert (written.boundary, written.label("direction")) == ("filesystem", "write")


def test_mounts_of_one_superblock_count_once_though_names_and_counts_differ(make, put):
    put(nfs_files(("f:/data/sub", "/b", 50, 9, 100, 10), ("f:/data", "/a", 50, 10, 104, 10)))
    source = make("nfs")
    assert moved(source) == {"f:/data": (104, 10)}
    put(nfs_files(("f:/data/sub", "/b", 50, 11, 150, 10)))
    assert moved(source) == {"f:/data": (150, 10)}


def test_superblocks_add_up_even_with_equal_counts_on_one_mount_point(make, put):
    put(nfs_files(("f:/data", "/a", 50, 9, 100, 10), ("f:/data", "/a", 51, 9, 100, 10)))
    assert moved(make("nfs")) == {"f:/data": (200, 20)}


def test_nfs_mounts_come_and_go_without_a_jump(make, put, monkeypatch):
    source = make("nfs")
    steps = [
        ([("f:/d", "/a", 50, 900, 1000, 0)], 1000),
        ([("f:/d", "/a", 50, 901, 1100, 0), ("f:/d", "/b", 51, 0, 7, 0)], 1107),
        ([("f:/d", "/b", 51, 5, 9, 0)], 1109),
        ([("f:/d", "/b", 51, 0, 20, 0)], 1129),  # mounted anew, under the same number
        ([], 1129),
        ([("f:/d", "/a", 50, 990, 5000, 0)], 1129),  # an old superblock, with its history
        ([("f:/d", "/a", 50, 991, 5001, 0)], 1130),
    ]
    for mounts, read in steps:
        put(nfs_files(*mounts))
        assert moved(source) == {"f:/d": (read, 0)}
    put(nfs_files())
    later = time.monotonic() + 4000
    monkeypatch.setattr(time, "monotonic", lambda: later)
    with pytest.raises(AbsentError):
        moved(source)


def test_one_bad_nfs_mount_spares_the_others_and_goes_on_from_where_it_was(make, put):
    source = make("nfs")
    for read, expected in ((100, 100), ("x", None), (130, 130)):
        put(nfs_files(("f:/a", "/a", 50, 9, read, 1), ("f:/b", "/b", 51, 9, 5, 6)))
        assert moved(source) == {"f:/a": (expected, 1), "f:/b": (5, 6)}
        assert ("f:/a" in source.problem) == (expected is None)


def test_long_exports_keep_names_of_their_own(make, put):
    put(nfs_files(*((f"f:/{'x' * 400}{i}", f"/{i}", i, 9, i, 0) for i in (1, 2))))
    assert sorted(moved(make("nfs")).values()) == [(1, 0), (2, 0)]


@pytest.mark.parametrize("root", [PROC, DEBUG])
def test_the_lustre_capture_in_either_place(make, put, root):
    put({f"{root}/llite/lustrefs-ffff88105db50000/stats": capture("lustre-llite-stats")})
    assert moved(make("lustre")) == {"lustrefs": (4_194_304, 93_813_797_294_080)}
    assert labels(make("lustre"), "layer") == {"lustrefs": "application"}


def test_lustre_adds_its_targets_and_leaves_out_cache_hits_and_a_servers_devices(make, put):
    files = {
        f"{DEBUG}/llite/my-fs-ffff8801": lustre_stats(9000, 9000),
        f"{DEBUG}/osc/my-fs-OST0000-osc-ffff8801": lustre_stats(100, 10),
        f"{PROC}/osc/my-fs-OST0000-osc-ffff8801": lustre_stats(100, 10),
        f"{DEBUG}/osc/my-fs-OST000a-osc-ffff8801": lustre_stats(200),
        f"{DEBUG}/mdc/my-fs-MDT0000-mdc-ffff8801": lustre_stats(4, 5),
        f"{DEBUG}/osc/my-fs-OST0000-osc-MDT0000": lustre_stats(7777, 7777),
        f"{DEBUG}/llite/unused-ffff8802": lustre_stats(),
    }
    put({f"{folder}/stats": text for folder, text in files.items()})
    assert moved(make("lustre")) == {"my-fs": (304, 15), "unused": (0, 0)}
    assert labels(make("lustre"), "layer")["my-fs"] == "wire"


def test_cleared_lustre_counters_keep_rising(make, put):
    source = make("lustre")
    for counts, expected in (((500, 70), (500, 70)), ((0, 0), (500, 70)), ((20, 0), (520, 70))):
        put({f"{PROC}/llite/fs-ffff8801/stats": lustre_stats(*counts)})
        assert moved(source) == {"fs": expected}


def test_lustre_changes_layer_without_a_jump(make, put, tmp_path):
    llite, osc = f"{PROC}/llite/fs-ffff8801/stats", f"{DEBUG}/osc/fs-OST0000-osc-ffff8801/stats"
    put({llite: lustre_stats(900), osc: lustre_stats(500)})
    (tmp_path / osc).chmod(0)
    source = make("lustre")
    assert unprivileged(moved, source) == {"fs": (900, 0)}
    (tmp_path / osc).chmod(0o644)
    assert moved(source) == {"fs": (900, 0)}
    put({osc: lustre_stats(530)})
    assert moved(source) == {"fs": (930, 0)}


def test_lustre_behind_a_closed_debugfs_is_not_absent(make, put, tmp_path):
    put({f"{DEBUG}/llite/fs-ffff8801/stats": lustre_stats(1)})
    (tmp_path / "sys/kernel/debug").chmod(0)
    with pytest.raises(AbsentError):
        unprivileged(moved, make("lustre"))
    put({"sys/fs/lustre/llite/fs-ffff8801/uuid": ""})
    with pytest.raises(SourceError, match="as root"):
        unprivileged(moved, make("lustre"))
    (tmp_path / "sys/kernel/debug").chmod(0o755)


def test_the_gpfs_capture(make, put):
    put(gpfs_files(capture("gpfs-mmpmon.txt")))
    assert moved(make("gpfs")) == {
        "gpfs.domain:project": (0, 0),
        "gpfs.domain:scratch": (205_607_400_434, 74_839_282_351),
    }


def test_gpfs_tells_clusters_apart_and_outlasts_a_reset(make, put):
    put(gpfs_files(mmpmon_line("fs", 100, 1) + mmpmon_line("fs", 5, 6, "c2")))
    source = make("gpfs")
    assert moved(source) == {"c1:fs": (100, 1), "c2:fs": (5, 6)}
    put({"bin/output": mmpmon_line("fs", 30, 1) + mmpmon_line("fs", 5, 6, "c2")})
    assert moved(source)["c1:fs"] == (130, 1)


@pytest.mark.parametrize(
    ("output", "error", "message"),
    [
        ("_fs_io_s_ _n_ a _nn_ n1 _rc_ 1 _t_ 1 _tu_ 2 _cl_ - _fs_ -\n", AbsentError, "mounted"),
        (mmpmon_line("fs", 1, 2).replace("_rc_ 0", "_rc_ 668"), SourceError, "_rc_ 668"),
        (mmpmon_line("fs", 1, 2345).partition("45")[0], SourceError, "no statistics"),
    ],
)
def test_gpfs_answers_without_a_reading(make, put, output, error, message):
    put(gpfs_files(output))
    with pytest.raises(error, match=message):
        moved(make("gpfs"))


def test_gpfs_uses_sudo_only_when_told(make, put, tmp_path, monkeypatch):
    sudo = f'#!/bin/sh\necho "$*" > {tmp_path}/asked; shift; exec "$@"\n'
    put(gpfs_files(mmpmon_line("fs", 1, 2)), {"bin/sudo": sudo})
    (tmp_path / "bin/sudo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    assert moved(make("gpfs")) == {"c1:fs": (1, 2)}
    assert not (tmp_path / "asked").exists()
    assert moved(make("gpfs", sudo=True)) == {"c1:fs": (1, 2)}
    assert (tmp_path / "asked").read_text() == f"-n {tmp_path}/bin/mmpmon -s -p\n"
    put({"bin/sudo": "#!/bin/sh\necho 'sudo: a password is required' >&2; exit 1\n"})
    with pytest.raises(SourceError, match=r"status 1.*NOPASSWD: /.*/mmpmon -s -p"):
        moved(make("gpfs", sudo=True))


def test_the_infiniband_capture(make):
    source = make("network", sys_root=str(shared_data("sensors", "sysfs", "infiniband", "sys")))
    parts = moved(source)
    assert parts["mlx4_0/1"] == (18_527_668, 14_933_760)
    assert "i40iw0/1" not in parts
    assert source.problem == ""


def test_a_full_32_bit_counter_is_no_reading_unless_there_is_a_wider_one(make, put):
    full = 2**32 - 1
    put(port_files("a", full, 5), port_files("b", full, full), port_files("c", 2**40, 1))
    put(port_files("b", 2**33, full, extended=True))
    source = make("network")
    assert moved(source) == {"a/1": (None, 20), "b/1": (2**35, 4 * full), "c/1": (2**42, 4)}
    assert "perfquery -R" in source.problem


def test_traffic_counts_only_where_it_enters_the_node(make, put, tmp_path):
    put(port_files("mlx5_0", 10, 20), port_files("mlx5_1", 1, 2, link_layer="Ethernet"))
    put(interface_files("eth0", 100, 200), interface_files("eth1", 3, 4, phys_port_name="p0"))
    put(
        *(
            interface_files(name, 9, 9, physical=False)
            for name in ("bond0", "eth0.7", "br0", "veth1")
        )
    )
    put(interface_files("ib0", 9, 9, type=32), interface_files("lan1", 9, 9, ifindex=8))
    put(interface_files("rep0", 9, 9, phys_port_name="pf0vf3"), interface_files("vf0", 9, 9))
    put({"sys/class/net/bonding_masters": "bond0\n"})
    (tmp_path / "sys/class/net/eth0/master").symlink_to("../bond0")
    (tmp_path / "sys/class/net/vf0/master").symlink_to("../eth1")
    source = make("network")
    expected = {"eth0": (100, 200), "eth1": (3, 4), "mlx5_0/1": (40, 80), "mlx5_1/1": (4, 8)}
    assert moved(source) == expected
    assert labels(source, "fabric") == dict.fromkeys(expected, "ethernet") | {
        "mlx5_0/1": "infiniband"
    }
    assert {c.label("direction") for c in source.read(edge=False)} == {"rx", "tx"}


@pytest.mark.parametrize(
    ("driver", "more", "overlaps"),
    [
        ("mlx5_core", {"rep/phys_port_name": "pf0vf0", "rep/phys_switch_id": "ab"}, True),
        ("mlx5_core", {"up/compat/devlink/mode": "switchdev"}, True),
        ("mlx5_core", {"up/compat/devlink/mode": "legacy"}, False),
        ("mlx5_core", {"rep/phys_port_name": "pf1vf0", "rep/phys_switch_id": "ab"}, False),
        ("mlx5_core", {"rep/phys_port_name": "pf0vf0", "rep/phys_switch_id": "cd"}, False),
        ("bnxt_en", {"rep/phys_port_name": "pf0vf0", "rep/phys_switch_id": "ab"}, False),
    ],
)
def test_an_uplink_that_counts_the_wire_is_not_added_to_its_functions(
    make, put, tmp_path, driver, more, overlaps
):
    functions = {"net/up": "pf", "net/vf": "vf", "net/sf": "pf/mlx5_core.sf.2", "net/far": "other"}
    functions |= {"infiniband/roce0": "pf", "infiniband/roce1": "vf"}
    for port, function in functions.items():
        for folder in (f"sys/class/{port}", f"sys/devices/{function}"):
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / f"sys/class/{port}/device").symlink_to(tmp_path / "sys/devices" / function)
    (tmp_path / "sys/devices/vf/physfn").symlink_to("../pf")
    (tmp_path / "sys/devices/pf/driver").symlink_to(f"../../bus/pci/drivers/{driver}")
    put(interface_files("up", 1000, 0, phys_port_name="p0", phys_switch_id="ab"))
    put(*(interface_files(name, 10, 0) for name in ("vf", "sf", "far")))
    put(*(port_files(name, 100, 0, link_layer="Ethernet") for name in ("roce0", "roce1")))
    put({f"sys/class/net/{name}": text for name, text in more.items()})
    inside = set() if overlaps else {"vf", "sf", "roce0/1", "roce1/1"}
    assert moved(make("network")).keys() == {"up", "far"} | inside


def test_an_interface_that_goes_is_missed_once(make, put, tmp_path):
    put(interface_files("eth0", 1, 2), interface_files("eth1", 3, 4))
    source = make("network")
    moved(source)
    shutil.rmtree(tmp_path / "sys/class/net/eth1")
    assert moved(source) == {"eth0": (1, 2), "eth1": (None, None)}
    assert (moved(source), source.problem) == ({"eth0": (1, 2)}, "")


def test_this_kernels_interfaces_agree_with_procfs():
    def procfs():
        rows = (line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:])
        return {name.strip(): int(counts.split()[0]) for name, counts in rows}

    before = procfs()
    try:
        parts = moved(sources.build({"type": "network"}, "n1"))
    except AbsentError:
        pytest.skip("needs a physical interface")
    after = procfs()
    assert "lo" not in parts
    for name in parts.keys() & before.keys():
        assert before[name] <= parts[name][0] <= after[name]
