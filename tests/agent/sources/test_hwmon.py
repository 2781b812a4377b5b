"""The hwmon source, on fixture trees."""

import pytest

from joulemesh.measuring import local_gpus
from joulemesh_agent.sources import amd_gpus
from joulemesh_agent.sources.base import AbsentError, SourceError
from peers.builders.recordings import gpu, power, trace
from peers.hardware.sysfs import MI250X, MI300A, channels, trees, values

tree = pytest.fixture(trees)
ALL_ONES_W = 4_294_967.295


@pytest.mark.parametrize("level", ["device", "."])
def test_the_acpi_meter_is_the_whole_node_at_either_level(tree, level):
    tree.acpi(211, "Intel(R) Node Manager", level=level, interval_ms=2000)
    tree.amdgpu(3, power1_average=90_000_000)
    assert channels(tree.source("hwmon"))["acpi"].window_s == 2
    energy = tree.report(["hwmon"]).energy
    assert (energy.total_j, energy.boundary) == (pytest.approx(21_100), "system")


def test_an_unknown_window_is_not_49_days(tree):
    tree.acpi(211, interval_ms=2**32 - 1)
    assert channels(tree.source("hwmon"))["acpi"].window_s == 0


@pytest.mark.parametrize("unknown_w", [ALL_ONES_W, 0, 65_535])
def test_unknown_power_is_a_gap(tree, unknown_w):
    """lm-sensors#460 and lm-sensors#130: all ones shown as 4.29 MW."""
    meter = tree.acpi(unknown_w)
    assert tree.report(["hwmon"]).energy is None

    def advance(t):
        tree.write(meter, power1_average=round(1e6 * (unknown_w if 40 < t < 60 else 200)))

    energy = tree.report(["hwmon"], advance).energy
    assert energy.total_j == pytest.approx(20_000)
    assert energy.estimated_j > 3000


def test_several_unnamed_meters_are_neither_added_nor_the_node(tree):
    tree.acpi(200)
    tree.acpi(200)
    energy = tree.report(["hwmon"]).energy
    assert (energy.total_j, energy.boundary) == (pytest.approx(20_000), "partial")


def test_other_chips_and_unknown_socket_meters_are_left_alone(tree):
    tree.chip(name="ina226", power1_input=5_000_000)
    tree.acpi(80, "Total CPU Energy In uJ socket 0")
    with pytest.raises(AbsentError):
        values(tree.source("hwmon"))


def grace(tree, socket, module_w=None):
    for kind, watts in {"Module": module_w, "Grace": 100, "CPU": 60, "SysIO": 10}.items():
        if watts:
            tree.acpi(watts, f"{kind} Power Socket {socket}")


def test_a_grace_superchip_counts_each_socket_once(tree):
    grace(tree, 0)
    grace(tree, 1)
    energy = tree.report(["hwmon"]).energy
    assert (energy.total_j, energy.boundary) == (pytest.approx(20_000), "partial")


@pytest.mark.parametrize("seen_w", [(), (700,), (500, 700)])
def test_modules_count_once_whichever_of_them_nvml_sees(tree, seen_w):
    """zeus#172: the module holds the GPU and the CPU."""
    grace(tree, 0, 500)
    grace(tree, 1, 700)
    nvml = []
    for n, watts in enumerate(seen_w):
        module = power(f"module{n}.power", "module", part=f"module{n}", meter="nvml")
        nvml += [trace(module, watts, source="nvml")]
        nvml += [trace(gpu(n, within=f"module{n}"), watts - 120, source="nvml")]
    assert tree.report(["hwmon"], beside=nvml).energy.total_j == pytest.approx(120_000)


def test_amd_gpus_go_by_pci_address_and_the_runtimes_order(tree):
    tree.amdgpu(0x11, power1_average=300_000_000)
    tree.amdgpu(0xC1, power1_average="", power1_input=500_000_000)
    for node, (simds, bus) in enumerate([(0, 0), (1216, 0xC1), (1216, 0x11)]):
        facts = f"simd_count {simds}\nlocation_id {bus << 8}\ndomain 0\n"
        facts += f"drm_render_minor {127 + node}\nunique_id {bus}"
        tree.write(f"class/kfd/kfd/topology/nodes/{node}", properties=facts)
    first = channels(tree.source("hwmon"))["hwmon.amdgpu0"]
    assert (first.part, first.kind) == ("0000:c1:00.0", "instant")
    for name in ("1", "pci0", "renderD129", "GPU-0000000000000011", "0000:11:00.0"):
        energy = tree.report(["hwmon"], gpus=(name,)).energy
        assert (energy.total_j, energy.own_gpus_j) == pytest.approx((80_000, 30_000))
    (tree.root / "dri").mkdir()
    (tree.root / "dri" / "renderD129").touch()
    assert local_gpus.of_amd(str(tree.root), str(tree.root)).names == ("0000:11:00.0",)


def test_a_topology_that_cannot_be_listed_names_no_gpus(tmp_path):
    nodes = tmp_path / "class/kfd/kfd/topology/nodes"
    nodes.parent.mkdir(parents=True)
    nodes.symlink_to(nodes)
    assert local_gpus.of_amd(str(tmp_path), str(tmp_path)).names == ()


def test_an_energy_counter_is_preferred(tree, monkeypatch):
    monkeypatch.setattr(amd_gpus, "monotonic", lambda: tree.now)
    chip = tree.amdgpu(3, power1_average=280_000_000)
    report = tree.report(["hwmon"], lambda t: tree.write(chip, energy1_input=(t + 99) * 3 * 10**8))
    assert report.energy.total_j == pytest.approx(30_000)


def test_a_second_die_is_no_fault_but_a_silent_card_is(tree):
    first, *_ = [
        tree.amdgpu(n, MI250X, power1_average=w * 10**6) for n, w in enumerate([0, 0, 90, 0])
    ]
    source = tree.source("hwmon")
    assert values(source) == {"hwmon.amdgpu2": 90}
    assert "hwmon.amdgpu0" in source.problem
    tree.write(first, power1_average=89_000_000)
    assert values(source) == {"hwmon.amdgpu0": 89, "hwmon.amdgpu2": 90}
    assert not source.problem


@pytest.mark.parametrize("apu", [{"in1_label": "vddnb"}, {"model": MI300A}])
def test_an_apu_holds_the_cpu_but_not_a_card(tree, apu):
    tree.amdgpu(3, power1_input=60_000_000, **apu)

    def advance(t):
        tree.zone("intel-rapl:0", "package-0", 1000 + 60 * t)

    assert channels(tree.source("hwmon"))["hwmon.amdgpu0"].boundary == "module"
    assert tree.report(["hwmon", "rapl"], advance).energy.total_j == pytest.approx(6000)
    tree.pci("0000:01:00.0", "0x10de")
    report = tree.report(["hwmon", "rapl"], advance, beside=[trace(gpu(0), 400, source="nvml")])
    assert report.energy.total_j == pytest.approx(46_000)


def test_losing_the_meter_is_a_fault(tree):
    meter = tree.acpi(200)
    source = tree.source("hwmon")
    values(source)
    source.close()
    (meter / "name").unlink()
    with pytest.raises(SourceError) as raised:
        values(source)
    assert not isinstance(raised.value, AbsentError)
