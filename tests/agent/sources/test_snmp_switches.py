"""Which of a switch's sensors the SNMP source takes for its power."""

import pytest

from joulemesh_agent.sources.base import SourceError
from peers.hardware.samples import values
from peers.hardware.snmp import E, Snmpd, eaton_outlets, tree
from peers.servers.cluster import Cluster

PHYSICAL, STANDARD, CISCO = "1.3.6.1.2.1.47.1.1.1.1", "1.3.6.1.2.1.99.1.1.1", f"{E}.9.9.91.1.1.1.1"
LAST_CHANGE = "1.3.6.1.2.1.47.1.4.1.0"
CHASSIS, CONTAINER, SUPPLY, SENSOR, PORT = 3, 5, 6, 8, 10


def entity(index, name, kind=None, parent=0):
    columns = {f"2.{index}": name, f"4.{index}": parent, f"5.{index}": kind}
    return {oid: value for oid, value in tree(PHYSICAL, columns).items() if value is not None}


def sensor(index, name, value, parent=1, *, kind=6, scale=9, precision=0, status=1, mib=STANDARD):
    columns = dict(enumerate((kind, scale, precision, value, status), 1))
    return entity(index, name, SENSOR, parent) | {
        f"{mib}.{c}.{index}": v for c, v in columns.items()
    }


def switch(*parts):
    objects = entity(1, "Chassis", CHASSIS)
    for part in parts:
        objects |= part
    return objects


BAYS = entity(10, "Left", SUPPLY, 1) | entity(20, "Right", SUPPLY, 1)
OPTICS = entity(90, "Ethernet1", PORT, 1) | sensor(91, "Input Power", 6015, 90, scale=8)
SWITCHES = {
    "inputs outrank outputs, ratings and optics": (
        switch(
            BAYS,
            OPTICS,
            entity(15, "Sensor Container", CONTAINER, 10),
            sensor(11, "Input power sensor", 2105, 15, precision=1),
            sensor(12, "Output power sensor", 190, 15),
            sensor(13, "Max input power", 1100, 15),
            sensor(21, "Input power sensor", 200_000, 20, scale=8),
            sensor(22, "Output power sensor", 180, 20),
        ),
        ("wall", [210.5, 200]),
    ),
    "outputs where inputs are zeros": (
        switch(
            BAYS,
            *(
                sensor(bay + 1, "Pin", 0, bay) | sensor(bay + 2, "Pout", 90, bay)
                for bay in (10, 20)
            ),
        ),
        ("dc", [90, 90]),
    ),
    "Cisco's table, with a supply on standby": (
        switch(
            BAYS,
            sensor(11, "PS1 Input Power", 340, 10, precision=-2, mib=CISCO),
            sensor(21, "PS2 Input Power", 0, 20, mib=CISCO),
        ),
        ("wall", [340, 0]),
    ),
    "both tables, counted once": (
        switch(*(sensor(11, "PSU1 Input Power", 340, mib=mib) for mib in (STANDARD, CISCO))),
        ("wall", [340]),
    ),
    "by names alone, in a stack": (
        switch(
            sensor(11, "Switch 1 - Power Supply A Input", 100),
            sensor(12, "Switch 1 - Power Supply B Input", 110),
            sensor(13, "Switch 2 - Power Supply A Input", 120),
            sensor(14, "ASIC Input Power", 70),
        ),
        ("wall", [100, 110, 120]),
    ),
    "supplies that are listed beside their sensors": (
        switch(BAYS, sensor(31, "PSU1_PIN", 100), sensor(32, "PSU2_PIN", 110)),
        ("wall", [100, 110]),
    ),
    "two inputs of one supply, with and without their total": (
        switch(
            BAYS,
            *(sensor(bay + n, f"Input {n} Power", 50, bay) for bay in (10, 20) for n in (1, 2)),
            sensor(23, "Total Input Power", 101, 20),
        ),
        ("wall", [100, 101]),
    ),
    "no side named": (
        switch(sensor(11, "PSU1", 9050, precision=2), sensor(12, "Power for PSU 2", 80)),
        ("whole", [90.5, 80]),
    ),
    "a failed sensor": (
        switch(BAYS, sensor(11, "Input", 300, 10), sensor(21, "Input", 0, 20, status=3)),
        ("wall", [300, None]),
    ),
    "a supply without a sensor": (
        switch(BAYS, sensor(11, "Input", 300, 10)),
        ("wall", [300, None]),
    ),
    "overflow": (switch(sensor(11, "PSU1 Input", 10**9, scale=8)), None),
    "volts and amps": (
        switch(
            BAYS, OPTICS, sensor(11, "Input", 230, 10, kind=3), sensor(12, "Input", 2, 10, kind=5)
        ),
        None,
    ),
    "a rating, and watts of unknown meaning": (
        switch(BAYS, sensor(11, "Output capacity", 650, 10), sensor(21, "Heat loss", 20, 20)),
        None,
    ),
    "entities that contain each other": (
        switch(entity(5, "a", CONTAINER, 6), entity(6, "b", CONTAINER, 5), sensor(7, "In", 9, 5)),
        None,
    ),
}


@pytest.mark.parametrize(("objects", "expected"), SWITCHES.values(), ids=SWITCHES)
def test_switches(snmpd, objects, expected):
    _, source = snmpd(objects, device="leaf1", role="switch")
    assert not source.promised
    if expected is None:
        with pytest.raises(SourceError, match=r"map its PDU outlets.* or give declared_w"):
            values(source)
        return
    boundary, watts = expected
    sample = source.read(edge=False)
    assert [*sample.values()] == pytest.approx(watts)
    assert {(c.device, c.meter, c.boundary) for c in sample} == {("leaf1", "snmp", boundary)}
    assert len({c.feed for c in sample}) == len(watts)
    assert bool(source.problem) == (None in watts)


@pytest.mark.parametrize("announced", [True, False])
def test_a_supply_that_is_put_in_is_found(snmpd, wait, announced):
    first = switch(sensor(11, "PSU1 Input", 300))
    agent, source = snmpd(first | ({LAST_CHANGE: 5} if announced else {}), role="switch")
    assert values(source) == [300]
    both = switch(sensor(11, "PSU1 Input", 160), sensor(12, "PSU2 Input", 150))
    agent.serve(both | ({LAST_CHANGE: 900} if announced else {}))
    wait(0 if announced else 301)
    assert values(source) == [160, 150]


def test_a_switch_with_no_role_and_no_meter_is_no_silent_feed_beside_its_outlet(tmp_path):
    pdu = Snmpd(tmp_path / "pdu", eaton_outlets(90))
    leaf = Snmpd(tmp_path / "leaf", switch(sensor(11, "Ethernet1 Rx Power", 1)))
    with pdu, leaf, Cluster(tmp_path) as cluster:
        tables = [pdu.source_table(**{"outlets.leaf1": [1]}), leaf.source_table(device="leaf1")]
        agent = cluster.agent("head", [t | {"interval_s": 0.1} for t in tables], batch_s=0.2)
        agent.await_log("declared_w")
        cluster.await_readings("leaf1")
        cluster.call("runs", "start", "job", "--nodes", "leaf1")
        cluster.call("runs", "stop", "job")
        run = cluster.json("report", "job")["runs"][0]
    assert run["mean_power_w"] == pytest.approx(90)
    codes = {finding["code"] for finding in run["findings"]}
    assert codes & {"feed_missing", "source_error"} == {"source_error"}
