"""The prometheus source on Debian's node-exporter and ipmi_exporter."""

import json

import pytest

from joulemesh_agent import sources
from joulemesh_agent.sources.base import SourceError
from joulemesh_collector.analysis.accounting.snapshot import whole_power_w
from peers.hardware.ipmi import PASSWORD, USERNAME, IpmiBmc, Sensor
from peers.needs import program, shared_data
from peers.servers.exporters import exporter


def read(url, **keys):
    source = sources.build({"type": "prometheus", "url": url, "timeout_s": 30, **keys}, "n1")
    try:
        return source.read(edge=True)
    finally:
        source.close()


def whole_w(sample):
    return whole_power_w({c: [(0, v)] if v is not None else [] for c, v in sample.items()})


class Host:
    """A tree of kernel files."""

    def __init__(self, root):
        self.root = root
        self.chips = 0
        for name in ("sys", "proc", "udev"):
            (root / name).mkdir()

    def write(self, folder, **files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self.root / folder / name).write_text(f"{text}\n")

    def chip(self, device, name, microwatts, **more):
        folder, chip = f"sys/devices/{device}", f"sys/class/hwmon/hwmon{self.chips}"
        self.chips += 1
        self.write(folder)
        self.write(chip, name=name)
        (self.root / chip / "device").symlink_to(self.root / folder)
        self.write(folder if name == "power_meter" else chip, power1_average=microwatts, **more)

    def acpi(self, number, microwatts, **more):
        self.chip(f"LNXSYBUS:00/ACPI000D:0{number}", "power_meter", microwatts, **more)

    def zone(self, folder, name, joules):
        counts = {"energy_uj": int(joules * 1e6), "max_energy_range_uj": 262143328850}
        self.write(f"sys/class/powercap/{folder}", name=name, **counts)

    def read(self, *collectors, flags=()):
        roots = {"sysfs": "sys", "procfs": "proc", "udev.data": "udev"}
        flags = [*flags, *(f"--path.{key}={self.root / name}" for key, name in roots.items())]
        flags += ["--collector.disable-defaults", *(f"--collector.{c}" for c in collectors)]
        with exporter("prometheus-node-exporter", *flags) as url:
            return read(url)


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def test_the_acpi_meter_is_the_node_and_a_gpu_is_not(host):
    host.chip("pci0000:00/0000:03:00.0", "amdgpu", 550_000_000)
    with pytest.raises(SourceError, match="nothing to read"):
        host.read("hwmon")
    host.acpi(0, 211_000_000, power1_average_interval=2000)
    sample = host.read("hwmon")
    assert whole_w(sample) == {"n1": 211}
    assert [(channel.kind, channel.window_s) for channel in sample] == [("mean", 2)]


@pytest.mark.parametrize("microwatts", [0, 0xFFFFFFFF * 1000])
def test_an_unknown_acpi_value_is_no_reading(host, microwatts):
    """lm-sensors/lm-sensors#460 and #130: 4.29 MW."""
    host.acpi(0, microwatts)
    with pytest.raises(SourceError, match="nothing to read"):
        host.read("hwmon")


def test_graces_meters_are_never_the_node(host):
    for number, (part, watts) in enumerate({"SysIO": 1, "Module": 400, "Grace": 90}.items()):
        host.acpi(number, watts * 10**6, power1_oem_info=f"{part} Power Socket 0")
    sample = host.read("hwmon")
    assert whole_w(sample) == {}
    [(channel, watts)] = sample.items()
    assert (watts, channel.boundary) == (400, "unstated")
    assert channel.label("caveat")


@pytest.mark.parametrize("flags", [[], ["--collector.rapl.enable-zone-label"]])
def test_rapl_zones_count_once_under_the_rapl_sources_names(host, flags):
    """ColinIanKing/powerstat#4: twice the power, from zones that overlap."""
    host.zone("intel-rapl:0", "package-0", 1000)
    host.zone("intel-rapl:0:0", "core", 600)
    host.zone("intel-rapl-mmio:0", "package-0", 1000)
    host.zone("intel-rapl:1", "package-1", 2000)
    host.zone("intel-rapl:1:0", "dram", 300)
    host.zone("intel-rapl:8", "package-2-die-0", 5000)
    host.zone("intel-rapl:9", "package-2-die-1", 5000)
    host.zone("intel-rapl:a", "package-3-die-0", 7000)
    host.zone("intel-rapl:b", "package-3-die-1", 9000)
    parts = {channel.part: joules for channel, joules in host.read("rapl", flags=flags).items()}
    dies = {"cpu2.die0": 5000, "cpu3.die0": 7000, "cpu3.die1": 9000}
    assert parts == {"cpu0": 1000, "cpu1": 2000, "cpu1.dram": 300, **dies}
    native = sources.build({"type": "rapl", "sys_root": str(host.root / "sys")}, "n1")
    assert parts.items() <= {c.part: joules for c, joules in native.read(edge=True).items()}.items()
    native.close()


def moved(sample, direction):
    return {c.part: n for c, n in sample.items() if c.label("direction") == direction}


@pytest.mark.parametrize(
    ("name", "total"),
    [("diskstats-mixed", 538612786688), ("diskstats-nvme-multipath", 2465364853760)],
)
def test_each_drives_bytes_count_once(host, name, total):
    """scottchiefbaker/dool#32: doubled. Atoptool/atop#157, axboe/fio#1890: zero with multipath."""
    (host.root / "proc/diskstats").symlink_to(shared_data("sensors/storage", name))
    assert sum(moved(host.read("diskstats"), "read").values()) == total


def test_stacked_and_multipath_devices(host):
    sectors = {"sda": 10, "sdb": 30, "dm-0": 40, "sdc": 5, "md0": 5, "dm-1": 5}
    sectors |= {"nvme0c0n1": 1, "nvme0c1n1": 2, "nvme0n1": 3}
    rows = [f"8 {i} {name} 1 0 {n} 0 0 0 0 0 0 0 0" for i, (name, n) in enumerate(sectors.items())]
    host.write("proc", diskstats="\n".join(rows))
    member, mapping = "E:ID_FS_TYPE=mpath_member", "E:DM_NAME=mpatha\nE:DM_UUID=mpath-3600a0"
    host.write("udev", **{"b8:0": member, "b8:1": member, "b8:2": mapping})
    expected = {"mpatha": 40 * 512, "sdc": 5 * 512, "nvme0n1": 3 * 512}
    assert moved(host.read("diskstats"), "read") == expected


@pytest.mark.parametrize("link_layer", ["InfiniBand", "Ethernet"])
def test_rdma_and_nfs_are_named_as_by_their_own_sources(host, link_layer):
    host.write("sys/class/infiniband/mlx5_0", board_id="b", fw_ver="1", hca_type="t")
    port = "sys/class/infiniband/mlx5_0/ports/1"
    host.write(port, state="4: ACTIVE", phys_state="5: LinkUp", rate="400 Gb/sec (4X NDR)")
    host.write(port, link_layer=link_layer)
    host.write(f"{port}/counters", port_rcv_data=100, port_xmit_data=25)
    host.write("proc/10", mountinfo="\n".join(f"{n} 1 0:1 / /m rw - nfs s rw" for n in range(20)))
    (host.root / "proc/self").symlink_to("10")
    (host.root / "proc/10/mountstats").symlink_to(
        shared_data("sensors/storage/mountstats-duplicates")
    )
    sample = host.read("infiniband", "mountstats")
    assert list(moved(sample, "rx").values()) == [400]
    assert list(moved(sample, "tx").values()) == [100]
    assert list(moved(sample, "read").values()) == [1210214218]
    (host.root / "proc/10/mountinfo").unlink()
    native = {}
    for kind, root in (("nfs", "proc"), ("network", "sys")):
        table = {"type": kind, f"{root}_root": str(host.root / root)}
        source = sources.build(table, "n1")
        native |= source.read(edge=True)
        source.close()

    def places(channels):
        return {(c.boundary, c.part, c.label("direction")) for c in channels}

    assert places(sample) == places(native)
    # The page is the same for both link layers, so it must pass as neither.
    assert {c.label("fabric") for c in sample if c.boundary == "network"} == {"infiniband"}
    assert not {channel.name for channel in sample} & {channel.name for channel in native}


SUPPLIES = [Sensor("PS1 Power In", 150), Sensor("PS2 Power In", 142), Sensor("CPU Power", 80)]


@pytest.mark.parametrize(("code", "watts", "boundary"), [(0, 400, "whole"), (0xC1, 292, "wall")])
def test_ipmi_exporter_on_a_simulated_bmc(tmp_path, code, watts, boundary):
    program("ipmi-dcmi", "freeipmi-tools")
    module = {"user": USERNAME, "pass": PASSWORD, "driver": "LAN_2_0", "privilege": "admin"}
    module["workaround_flags"] = ["opensesspriv"]
    module["collectors"] = ["dcmi", "ipmi"]
    module["custom_args"] = {"ipmi": [f"--sdr-cache-directory={tmp_path}"]}
    config = tmp_path / "ipmi.yml"
    config.write_text(json.dumps({"modules": {"default": module}}))
    with (
        IpmiBmc(400, code=code, sensors=SUPPLIES) as bmc,
        exporter("prometheus-ipmi-exporter", f"--config.file={config}") as url,
    ):
        sample = read(f"{url}/ipmi?target=127.0.0.1:{bmc.port}", preset="ipmi_exporter")
    assert whole_w(sample) == {"n1": watts}
    assert {channel.boundary for channel in sample} == {boundary}
