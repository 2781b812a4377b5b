"""The Cray source, on fixture trees."""

import pytest

from joulemesh_agent.sources import freshness, sysfs
from joulemesh_agent.sources.base import SourceError
from peers.hardware.sysfs import channels, trees, values

tree = pytest.fixture(trees)
ROOT = "cray/pm_counters"
WATTS = {"": 900, "cpu_": 200, "cpu0_": 200, "memory_": 80, "accel0_": 500, "accel1_": 0}


def node(tree, t, *, since=-1000, **state):
    files = {"freshness": 5000 + 10 * t, "startup": 1, "generation": 3, "power_cap": "0 W"}
    for part, watts in WATTS.items():
        files[f"{part}power"] = f"{watts} W 1571230862955436 us"
        files[f"{part}energy"] = f"{watts * (t - since)} J 1571230862955436 us"
    tree.write(ROOT, **files | state)


def test_the_node_is_dc_and_holds_its_parts(tree):
    energy = tree.report(["cray"], lambda t: node(tree, t)).energy
    assert (energy.total_j, energy.side, energy.boundary) == (pytest.approx(90_000), "dc", "system")
    assert energy.by_part_j == pytest.approx({"cpu": 20_000, "dram": 8000, "gpu": 50_000})
    assert "cray.accel1" not in channels(tree.source("cray"))


def test_older_files_have_no_stamp(tree):
    tree.write(ROOT, energy="27725 J", power="44 W")
    assert values(tree.source("cray")) == {"cray": 27725, "cray.power": 44}


@pytest.mark.parametrize("since", [49, -(10**6)])
def test_a_restart_is_no_energy_wherever_the_counters_resume(tree, since):
    def advance(t):
        node(tree, t, **{"since": since, "startup": 2} if t >= 50 else {})

    assert tree.report(["cray"], advance).energy.total_j == pytest.approx(90_000)


def test_a_changed_cap_is_told_and_the_readings_go_on(tree):
    node(tree, 0)
    source = tree.source("cray")
    values(source)
    node(tree, 1, generation=4)
    assert values(source)["cray"] == 900_900
    assert "power cap" in source.problem


def test_stale_files_are_no_reading(tree, monkeypatch):
    monkeypatch.setattr(freshness, "monotonic", lambda: tree.now)
    node(tree, 0)
    source = tree.source("cray")
    values(source)
    tree.now = 3
    for _ in range(2):
        with pytest.raises(SourceError, match="freshness stands still"):
            values(source)
    node(tree, 3)
    assert values(source)["cray"] == 902_700


def test_a_refresh_in_the_middle_of_a_read_is_read_again(tree, monkeypatch):
    node(tree, 0)
    text = sysfs.Attribute.text

    def refreshing(attribute):
        if attribute.path.endswith("cpu_energy"):
            node(tree, 1)
        return text(attribute)

    monkeypatch.setattr(sysfs.Attribute, "text", refreshing)
    sample = values(tree.source("cray"))
    assert (sample["cray"], sample["cray.cpu"]) == (900_900, 200_200)
