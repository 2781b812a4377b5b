"""Which readings the SNMP source takes, on vendors' captures and on other shapes."""

import json

import pytest

from joulemesh_agent.sources import build
from joulemesh_agent.sources.base import SourceError
from joulemesh_proto.errors import InputError
from peers.hardware.samples import values
from peers.hardware.snmp import E, Relay, Snmpd, Snmpsim, eaton_outlets, tree
from peers.needs import shared_data

APC, RARITAN, SENTRY = f"{E}.318.1.1", f"{E}.13742.6", f"{E}.1718"
GEIST, EATON = f"{E}.21239.5.2.3", f"{E}.534.6.6.7"


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    with Snmpsim(tmp_path_factory.mktemp("snmpsim"), shared_data("sensors", "snmp")) as agent:
        yield agent


def counter(source):
    """The only counter's joules, resolution, step and wrap."""
    [(it, joules)] = [(c, v) for c, v in source.read(edge=False).items() if c.kind == "counter"]
    return joules, it.resolution, float(it.label("step_j")), it.wrap


def test_every_capture_gives_its_reading_or_none(captures, connect):
    listed = json.loads(shared_data("sensors", "expected.json").read_text())
    cases = {it["file"]: it["expected"] for it in listed if it["file"].startswith("snmp/")}
    files = sorted(shared_data("sensors", "snmp").glob("*.snmprec"))
    assert len(files) == len(cases) > 0
    for file in files:
        expected = cases[f"snmp/{file.name}"]
        source = connect(captures.source_table(file.stem, device="it", role="switch"))
        if expected["watts"] is None:
            with pytest.raises(SourceError, match="declared_w"):
                values(source)
            continue
        assert values(source) == [expected["watts"]], file
        assert not source.problem
        kwh = [joules / 3.6e6 for joules in values(source, "energy")]
        assert kwh == pytest.approx([expected["energy_kwh"]] if "energy_kwh" in expected else [])


@pytest.mark.parametrize(
    ("capture", "outlets", "watts"),
    [
        ("apc-8641", [1, 2], [163, 4]),
        ("raritan-px2", [3, 10, 11], [68, 35, 35]),
        ("raritan-px2", [1], [0]),
        ("eaton-epdu", [2, 5], [142, 0]),
    ],
)
def test_captured_outlets(captures, connect, capture, outlets, watts):
    assert values(connect(captures.source_table(capture, outlets={"n01": outlets}))) == watts


def test_a_pdu_is_never_taken_for_the_agents_own_node(captures, connect):
    with pytest.raises(SourceError, match=r"is a PDU; set outlets .* or device"):
        values(connect(captures.source_table("eaton-epdu")))
    with pytest.raises(SourceError, match="does not meter its outlets; set device"):
        values(connect(captures.source_table("vertiv-geist", outlets={"n01": [1]})))


def raritan(table, row, kind, value, digits=0, available=1, unit=None, step=1, state=4):
    measured, configured = {"inlet": ("5.2.3.1", "3.3.4.1"), "outlet": ("5.4.3.1", "3.5.4.1")}[
        table
    ]
    columns = tree(measured, {2: available, 3: state, 4: value})
    columns |= tree(configured, {6: unit or {5: 3, 8: 5}[kind], 7: digits, 9: step})
    return {f"{RARITAN}.{c}.{row}.{kind}": v for c, v in columns.items() if v is not None}


def test_apc_legacy_power_is_already_in_watts(snmpd):
    """centreon/centreon-plugins#3115 multiplied it by 10, which is right only for rPDU2's."""
    agent, source = snmpd(tree(APC, {"12.1.15.0": -1, "12.1.16.0": 1230}), device="rack")
    assert values(source) == [1230]
    agent.serve(tree(APC, {"12.1.16.0": 1230, "26.4.3.1.5.1": 121}))
    assert values(build(agent.source_table(device="rack"), "head")) == [1210]


def test_no_divisor_is_assumed(snmpd):
    """librenms/librenms#19384 showed 900 W as 9 W, by a divisor that the PDU did not have."""
    outlets = raritan("outlet", "1.1", 5, 900) | raritan("outlet", "1.2", 5, 90_000, digits=2)
    outlets |= raritan("outlet", "1.3", 5, 900, digits=None)
    agent, source = snmpd(outlets | {f"{E}.99999.1.0": 900}, outlets={"n01": [1, 2, 3]})
    assert values(source) == [900, 900, None]
    custom = agent.source_table(device="rack", meter="pdu", power_oid=f"{E}.99999.1.0")
    with pytest.raises(InputError, match="power_oid needs power_scale"):
        build(custom, "head")
    assert values(build(custom | {"power_scale": 1}, "head")) == [900]


def test_a_raritan_sensor_that_is_present_but_unavailable_has_no_reading(snmpd):
    outlets = raritan("outlet", "1.1", 5, 900) | raritan("outlet", "1.2", 5, 0, state=-1)
    _, source = snmpd(outlets, outlets={"n01": [1, 2]})
    assert values(source) == [900, None]
    assert "not available" in source.problem


TOTALS = {
    "APC chain, of which legacy has only the first": (
        tree(APC, {"12.1.16.0": 1000, "26.4.3.1.5.1": 100, "26.4.3.1.5.2": 55}),
        1550,
    ),
    "APC chain with a unit that gives -1": (
        tree(APC, {"12.1.16.0": 1000, "26.4.3.1.5.1": 100, "26.4.3.1.5.2": -1}),
        "is -1",
    ),
    "APC legacy by a configured voltage": (
        tree(APC, {"12.1.15.0": 208, "12.1.16.0": 624}),
        "configured 208 V",
    ),
    "Raritan, two inlets and a linked unit": (
        raritan("inlet", "1.1", 5, 10_005, digits=1)
        | raritan("inlet", "1.2", 5, 0)
        | raritan("inlet", "2.1", 5, 500)
        | raritan("outlet", "1.1", 5, 990),
        1500.5,
    ),
    "Raritan, a stale value": (raritan("inlet", "1.1", 5, 700, available=2), "not available"),
    "Raritan, in VA": (raritan("inlet", "1.1", 5, 700, unit=4), "unit"),
    "Sentry3 without a system total": (
        tree(f"{SENTRY}.3.2.2.1.12", {"1.1": 400, "1.2": -1, "2.1": 300}),
        700,
    ),
    # A CS-24V4-P32MA says c000, and gives 147 W for 1.11 A: its setting of 230 V over the root of 3.
    "Sentry3 that senses only current": (
        tree(f"{SENTRY}.3", {"1.6.0": 147, "2.2.1.4.1.1": b"\xc0\0", "2.2.1.12.1.1": 147}),
        "configured voltage and power factor",
    ),
    "Sentry3 that senses power, but for its neutral": (
        tree(f"{SENTRY}.3", {"1.6.0": 255, "2.2.1.4.1.1": b"\xc6\0", "2.2.1.4.1.4": b"\xc0\0"}),
        255,
    ),
    "Sentry3 whose linked unit senses only current": (
        tree(f"{SENTRY}.3", {"1.6.0": 402, "2.2.1.4.1.1": b"\xc6\0", "2.2.1.4.2.1": b"\xc0\0"}),
        "measures only current",
    ),
    "Sentry4 with an idle cord": (tree(f"{SENTRY}.4.1.3.3.1.3", {"1.1": 800, "2.1": 0}), 800),
    "Geist chain": (tree(GEIST, {"1.1.5.1": 1, "1.1.5.2": 1, "1.1.9.1": 60, "1.1.9.2": 7}), 67),
    "Geist chain with a lost unit": (
        tree(GEIST, {"1.1.5.1": 1, "1.1.5.2": 0, "1.1.9.1": 60, "1.1.9.2": 0}),
        "not available",
    ),
    "Eaton chain, beside its phases": (
        tree(EATON, {"3.4.1.4.0.1.1": 900, "3.5.1.4.0.1": 900, "3.5.1.4.1.1": 450}),
        1350,
    ),
    "all zeros": (tree(EATON, {"3.5.1.4.0.1": 0, "3.5.1.5.0.1": 0}), "unmetered"),
    "all ones": (tree(GEIST, {"1.1.9.1": 65_535}), "is 65535"),
    "no known table": ({f"{E}.99999.1.0": 5}, "set power_oid"),
}


@pytest.mark.parametrize(("objects", "expected"), TOTALS.values(), ids=TOTALS)
def test_totals(snmpd, objects, expected):
    _, source = snmpd(objects, device="rack", meter="pdu")
    if isinstance(expected, str):
        with pytest.raises(SourceError, match=expected):
            values(source)
    else:
        assert values(source) == [expected]
        assert [c.feed for c in source.read(edge=False)] == [c.feed for c in source.promised]


def test_sentry3_feeds_give_no_counter_since_its_unit_depends_on_the_firmware(snmpd):
    _, source = snmpd(tree(f"{SENTRY}.3.2.2.1", {"12.1.1": 400, "16.1.1": 9000}), device="rack")
    assert (values(source), values(source, "energy")) == ([400], [])


def test_a_total_takes_in_a_new_unit_but_does_not_pass_over_a_lost_one(snmpd, wait):
    one, two = (
        tree(f"{SENTRY}.4.1.3.3.1", {f"3.{unit}.1": watts, f"10.{unit}.1": 5000})
        for unit, watts in ((1, 800), (2, 300))
    )
    agent, source = snmpd(one, device="rack")
    before = source.read(edge=False)
    agent.serve(one | two)
    wait(61)
    assert values(source) == [1100]
    # The new unit's past energy must not pass for a rise of the old counter.
    assert {c.name for c in source.read(edge=False)} & {c.name for c in before} == {
        f"{agent.address}/total"
    }
    agent.serve(one)
    for _ in range(3):
        wait(400)
        with pytest.raises(SourceError, match=r"3\.2\.1 is missing"):
            values(source)


def apc_chain(*outlets):
    return {
        f"{APC}.26.9.4.3.1.{column}.{index}": value
        for index, outlet in enumerate(outlets, 1)
        for column, value in zip((2, 4, 7), outlet, strict=True)
    }


CHAINS = {
    "APC": (apc_chain((1, 1, 11), (1, 2, 12), (2, 1, 21), (2, 2, 22)), [2, "2.1"]),
    "Raritan": (
        raritan("outlet", "1.2", 5, 12)
        | raritan("outlet", "2.1", 5, 21)
        | raritan("outlet", "2.2", 5, 22),
        [2, "2.1"],
    ),
    "Sentry3": (
        tree(f"{SENTRY}.3.2.3.1.14", {"1.1.2": 12, "2.1.1": 21, "2.1.2": 22}),
        [2, "2.1.1"],
    ),
    "Sentry4": (
        tree(f"{SENTRY}.4.1.8.3.1.7", {"1.1.2": 12, "2.1.1": 21, "2.1.2": 22}),
        ["AA2", "BA1"],
    ),
    "Geist": (tree(f"{GEIST}.6.1.12", {1: 11, 2: 12, 25: 21}), [2, 25]),
    "Eaton": (tree(f"{EATON}.6.5.1.3", {"0.2": 12, "1.1": 21, "1.2": 22}), [2, "1.1"]),
}


@pytest.mark.parametrize(("objects", "outlets"), CHAINS.values(), ids=CHAINS)
def test_outlets_of_chained_units(snmpd, objects, outlets):
    _, source = snmpd(objects, outlets={"n01": outlets})
    assert values(source) == [12, 21]
    assert [*source.read(edge=False)] == source.promised


def test_an_outlet_is_followed_when_the_chain_is_renumbered(snmpd):
    agent, source = snmpd(apc_chain((1, 1, 11), (2, 1, 21), (3, 1, 31)), outlets={"n": [1, "2.1"]})
    assert values(source) == [11, 21]
    agent.serve(apc_chain((1, 1, 11), (3, 1, 31)))
    assert values(source) == [11, None]


def test_wrong_outlets_are_named(snmpd):
    banks = tree(f"{SENTRY}.3.2.3.1.14", {"1.1.1": 10, "1.1.2": 20, "1.2.1": 30, "1.2.2": -1})
    agent, source = snmpd(banks, outlets={"n01": [1, "AB1", "AB2", 9]})
    assert values(source) == [None, 30, None, None]
    assert "no outlet 1, 9; it has: 1.1.1 to 1.1.2, 1.2.1 to 1.2.2" in source.problem
    assert "is -1" in source.problem
    with pytest.raises(SourceError, match="the same outlet"):
        values(build(agent.source_table(outlets={"a": ["AA1"], "b": ["1.1.1"]}), "head"))


COUNTERS = {
    "APC": (tree(f"{APC}.26.9.4.3.1", {"7.1": 9, "11.1": 7}), (2_520_000, 360_000, 360_000, 0)),
    "Raritan": (
        raritan("outlet", "1.1", 5, 9) | raritan("outlet", "1.1", 8, 70, digits=1, step=10),
        (25_200, 360, 3600, 2**32 * 360),
    ),
    "Sentry3": (tree(f"{SENTRY}.3.2.3.1", {"14.1.1.1": 9, "18.1.1.1": 7}), (25_200, 3600, 3600, 0)),
    "Sentry4": (
        tree(f"{SENTRY}.4.1.8.3.1", {"7.1.1.1": 9, "14.1.1.1": 7}),
        (25_200, 3600, 3600, 0),
    ),
    "Geist": (tree(f"{GEIST}.6.1", {"12.1": 9, "15.1": 7}), (25_200, 3600, 3600, 9_999_000 * 3600)),
    "Eaton": (tree(f"{EATON}.6.5.1", {"3.0.1": 9, "4.0.1": 7}), (25_200, 3600, 3600, 0)),
}


@pytest.mark.parametrize(("objects", "expected"), COUNTERS.values(), ids=COUNTERS)
def test_counters_state_their_steps_and_wraps(snmpd, objects, expected):
    assert counter(snmpd(objects, outlets={"n01": [1]})[1]) == expected


@pytest.mark.parametrize(
    ("objects", "metering"),
    [
        (eaton_outlets(0, 0, 40), True),
        (eaton_outlets(0, 0) | {f"{EATON}.6.5.1.4.0.1": 5000}, True),
        (eaton_outlets(0, 0) | {f"{EATON}.3.5.1.4.0.1": 6}, True),
        (eaton_outlets(0, 0) | {f"{EATON}.3.5.1.4.0.1": 3000}, False),
        (eaton_outlets(0, 0) | {f"{EATON}.3.5.1.4.0.1": 0, f"{EATON}.6.5.1.4.0.1": 0}, False),
    ],
    ids=["another outlet", "its counter", "an idle PDU", "a load that no outlet shows", "nothing"],
)
def test_an_outlet_at_zero_is_a_reading_only_on_a_pdu_that_meters(snmpd, objects, metering):
    _, source = snmpd(objects, outlets={"n01": [1]})
    if metering:
        assert values(source) == [0]
        assert not source.problem
    else:
        with pytest.raises(SourceError, match="unmetered"):
            values(source)


def test_zeros_stop_counting_when_the_whole_pdu_turns_to_zeros(snmpd):
    agent, source = snmpd(eaton_outlets(300, 40), outlets={"n01": [1]})
    assert values(source) == [300]
    agent.serve(eaton_outlets(0, 40))
    assert values(source) == [0]
    agent.serve(eaton_outlets(0, 0))
    with pytest.raises(SourceError, match="unmetered"):
        values(source)


def test_a_read_of_24_outlets_and_their_counters_is_one_request(tmp_path, stack, connect):
    counters = tree(f"{EATON}.6.5.1.4.0", dict.fromkeys(range(1, 25), 9))
    agent = stack.enter_context(Snmpd(tmp_path, eaton_outlets(*range(1, 26)) | counters))
    relay = stack.enter_context(Relay(agent))
    source = connect(relay.source_table(outlets={"n01": [*range(1, 25)]}))
    values(source)
    relay.requests = 0
    assert values(source) == [*range(1, 25)]
    assert relay.requests == 1


def test_given_oids_per_outlet(snmpd):
    objects = tree(f"{E}.99999", {"1.3.5": "0.25", "1.4.5": 0, "2.3": 12, "2.4": 0})
    _, source = snmpd(
        objects,
        outlets={"n01": [3], "n02": [4]},
        power_oid=f"{E}.99999.1.{{outlet}}.5",
        power_scale=1000,
        energy_oid=f".{E}.99999.2",
        energy_scale=36_000,
        energy_wrap=1000,
    )
    sample = source.read(edge=False)
    assert [*sample.values()] == [250, 432_000, 0, None]
    assert {c.wrap for c in sample if c.kind == "counter"} == {36e6}


@pytest.mark.parametrize(("meter", "named"), [("pdu", ("pdu", "wall")), ("own", ("snmp", "whole"))])
def test_given_oids_add_up_to_a_total(snmpd, meter, named):
    objects = tree(f"{E}.99999.1", {1: 1005, 2: 2000})
    agent, source = snmpd(objects, device="it", meter=meter, power_oid=[*objects], power_scale=0.1)
    [(channel, watts)] = source.read(edge=False).items()
    assert (channel.meter, channel.boundary, watts) == (*named, pytest.approx(300.5))
    agent.serve({f"{E}.99999.1.1": 1005})
    with pytest.raises(SourceError, match="is missing"):
        values(source)
