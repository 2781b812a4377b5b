"""Which reading the Redfish source takes, on vendors' trees and on other shapes."""

import json

import numpy as np
import pytest

from joulemesh_agent.sources.base import SourceError
from joulemesh_collector.analysis.report.build import report_run
from joulemesh_collector.model.trace import Trace
from peers.builders import recordings
from peers.hardware.redfish import ROOT, Reply, collection, link, node_documents
from peers.hardware.samples import read, whole
from peers.needs import shared_data


def chassis(name, kind="RackMount", *, watts=None, power=None, sensors=None, **links):
    at = f"Chassis/{name}"
    documents = {at: {"ChassisType": kind, "Links": links}}
    resources = {
        "EnvironmentMetrics": watts and {"PowerWatts": {"Reading": watts}},
        "Power": power,
        "Sensors": sensors and collection(*(f"{at}/Sensors/{i}" for i in range(len(sensors)))),
    }
    for key, resource in resources.items():
        if resource:
            documents[at][key] = link(f"{at}/{key}")
            documents[f"{at}/{key}"] = resource
    return documents | {f"{at}/Sensors/{i}": it for i, it in enumerate(sensors or ())}


def service(*boxes, systems=("1",)):
    """Each name in `systems` is a computer that lies in the chassis of the same name."""
    documents = {
        "": {"Chassis": link("Chassis"), "Systems": link("Systems")},
        "Chassis": collection(*(next(iter(box)) for box in boxes)),
        "Systems": collection(*(f"Systems/{name}" for name in systems)),
    }
    for name in systems:
        documents[f"Systems/{name}"] = {"Links": {"Chassis": [link(f"Chassis/{name}")]}}
    for box in boxes:
        documents |= box
    return documents


def sensor(name, reading, **more):
    return {"Name": name, "Reading": reading, "ReadingType": "Power", **more}


def control(*entries):
    return {"PowerControl": [{"Name": name, "PowerConsumedWatts": w} for name, w in entries]}


def supply(watts, state="Enabled", rated=750):
    return {"PowerInputWatts": watts, "PowerCapacityWatts": rated, "Status": {"State": state}}


def test_every_published_tree_gives_its_watts_with_few_requests(redfish):
    cases = json.loads(shared_data("sensors", "expected.json").read_text())
    cases = [case for case in cases if case["file"].startswith("redfish/")]
    assert len(cases) >= 10
    for case in cases:
        server, source = redfish(shared_data("sensors", case["file"]), device="d")
        assert whole(source) == case["expected"]["watts"], case["file"]
        server.requests.clear()
        whole(source)
        assert len(server.requests) <= 2, case["file"]


def test_parts_are_a_breakdown_even_under_a_boundary_override(redfish):
    _, source = redfish(shared_data("sensors", "redfish", "nvidia-nvlink-switch"), boundary="dc")
    sample = source.read(edge=False)
    assert [*sample.values()] == [193, 193]
    assert all(channel.part and not channel.encloses_device for channel in sample)
    assert "whole device" in source.problem


def test_a_gpu_baseboard_is_not_the_node(redfish):
    server, source = redfish(shared_data("sensors", "redfish", "nvidia-dgx-h100"))
    del server.documents["Chassis/DGX/Sensors/PWR_SYSTEM"]
    assert [(c.boundary, v) for c, v in source.read(edge=False).items()] == [("baseboard", 825.38)]


@pytest.mark.parametrize(
    ("tree", "without", "watts"),
    [
        ("dell-r750", ["System.Embedded.1/Power"], 600),
        ("dell-r750", ["System.Embedded.1/Power", "System.Embedded.1/Sensors"], 303 + 308),
        ("lenovo-sr670v2", ["1/Power", "1/EnvironmentMetrics"], 700),
        ("nvidia-gb200-tray", ["Chassis_0/EnvironmentMetrics"], 1079.325153),
        ("dmtf-rackmount1", ["1U/EnvironmentMetrics"], 344),
        ("dmtf-rackmount1", ["1U/EnvironmentMetrics", "1U/Power"], 374),
    ],
)
def test_lower_ranks_on_published_trees(redfish, tree, without, watts):
    server, source = redfish(shared_data("sensors", "redfish", tree))
    for path in without:
        del server.documents[f"Chassis/{path}"]
    assert whole(source) == watts


IN_ENCLOSURE = {"ContainedBy": link("Chassis/E")}
TWO_SUPPLIES = [supply(600), supply(610)]
SHAPES = {
    "a sled, not its enclosure": (
        [chassis("E", "Enclosure", watts=1900), chassis("1", "Sled", watts=450, **IN_ENCLOSURE)],
        450,
    ),
    "a sled with only shared meters": (
        [
            chassis("E", "Enclosure", watts=1900, ComputerSystems=[link("Systems/1")]),
            chassis(
                "1",
                "Sled",
                power={"PowerSupplies": [supply(600)]},
                sensors=[sensor("Chassis Power", 1900)],
            ),
        ],
        None,
    ),
    "a sled that repeats its enclosure's reading": (
        [chassis("E", "Enclosure", watts=1900), chassis("1", watts=1880, **IN_ENCLOSURE)],
        None,
    ),
    "a sled whose total is all that the shared supplies take in": (
        [chassis("1", "Sled", power=control(("Chassis", 1190)) | {"PowerSupplies": TWO_SUPPLIES})],
        None,
    ),
    "a sled with a meter of its own after its enclosure's": (
        [
            chassis(
                "1",
                "Sled",
                watts=1200,
                power={"PowerSupplies": TWO_SUPPLIES},
                sensors=[sensor("Node Power", 290)],
            )
        ],
        290,
    ),
    "a sled that runs alone": (
        [chassis("1", "Sled", watts=1020, power={"PowerSupplies": TWO_SUPPLIES})],
        1020,
    ),
    "a reading that applies to the enclosure": (
        [
            chassis("E", "Enclosure"),
            chassis(
                "1",
                power={
                    "PowerControl": [
                        {"PowerConsumedWatts": 900, "RelatedItem": [link("Chassis/E")]}
                    ]
                },
                **IN_ENCLOSURE,
            ),
        ],
        None,
    ),
    "a rack server that calls itself a rack": ([chassis("1", "Rack", watts=324)], 324),
    "a server, not its rack": (
        [chassis("E", "Rack", watts=9000), chassis("1", watts=450, **IN_ENCLOSURE)],
        450,
    ),
    "an unmetered server beside a metered shelf": (
        [chassis("1"), chassis("Shelf", "Enclosure", watts=300)],
        None,
    ),
    "boards that are all typed RackMount": (
        [chassis("GPU_Board", watts=2000), chassis("Box", watts=3100)],
        3100,
    ),
    "a total after its parts": (
        [chassis("1", power=control(("CPU Power", 90), ("Node Power", 400)))],
        400,
    ),
    "an object in place of the list": (
        [chassis("1", power={"PowerControl": {"PowerConsumedWatts": "324"}})],
        324,
    ),
    "only parts": ([chassis("1", power=control(("CPU Power", 90), ("Mem Power", 9)))], None),
    "an entry for each node": (
        [chassis("1", power=control(("Node 1 Power", 300), ("Node 2 Power", 310)))],
        None,
    ),
    "a rated input": ([chassis("1", power={"PowerSupplies": [supply(900), supply(900)]})], None),
    "sensors that only look like totals": (
        [
            chassis(
                "1",
                sensors=[
                    sensor("Total GPU Power", 2000),
                    sensor("System Power Limit", 5000),
                    sensor("Peak System Power", 900),
                    sensor("Total Power", 800, PhysicalContext="GPUSubsystem"),
                    sensor("Power Consumption", 70, PhysicalContext="CoolingSubsystem"),
                    sensor("System Power", 650, ReadingBasis="Headroom"),
                    sensor("System Level", 40, ReadingUnits="%"),
                    sensor("Total HSC Power 0", 300),
                    sensor("Total HSC Power 1", 310),
                    sensor("Platform Power", 500, Status={"State": "Disabled"}),
                ],
            )
        ],
        None,
    ),
    "kilowatts": ([chassis("1", sensors=[sensor("total_power", 1.5, ReadingUnits="kW")])], 1500),
    "a number as text": ([chassis("1", watts="412.5")], 412.5),
    "wrong types everywhere": (
        [chassis("1", 7, power={"PowerControl": [3, None], "PowerSupplies": [1]}, Contains="x")],
        None,
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes(redfish, shape):
    boxes, watts = SHAPES[shape]
    assert whole(redfish(service(*boxes))[1]) == watts


@pytest.mark.parametrize("told_by", ["link", "source", "parent"])
def test_a_sled_never_passes_its_enclosures_meter_off_as_its_own(redfish, told_by):
    documents = service(chassis("E", "Enclosure"), chassis("1", watts=1200, **IN_ENCLOSURE))
    if told_by == "link":
        documents["Chassis/E/Power"] = control(("System", 1200))
        documents["Chassis/1"] = {"Links": IN_ENCLOSURE, "Power": link("Chassis/E/Power")}
    elif told_by == "source":
        metrics = documents["Chassis/1/EnvironmentMetrics"]
        metrics["PowerWatts"]["DataSourceUri"] = f"{ROOT}/Chassis/E/Sensors/Total"
    else:
        documents = service(chassis("1", watts=1200, power={"PowerSupplies": TWO_SUPPLIES}))
        documents["Chassis/1"]["PoweredByParent"] = True
    with pytest.raises(SourceError, match="of its whole enclosure; read that once"):
        read(redfish(documents)[1])


@pytest.mark.parametrize(
    ("watts", "serials", "shared"),
    [
        (1150, ["P2K04CH21", "P2K04CH21"], True),
        (None, ["P2K04CH21", "P2K04CH21"], True),
        (290, ["P2K04CH21", "P2K04CH21"], False),
        (1150, ["P2K04CH21", "P2K04CH37"], False),
        (1150, ["0123456789", "0123456789"], False),
    ],
    ids=["total", "supplies", "own meters", "two servers", "placeholders"],
)
def test_sleds_that_call_themselves_servers_are_known_by_their_supplies(
    redfish, watts, serials, shared
):
    traces = []
    for name, serial in zip(("n1", "n2"), serials, strict=True):
        fitted = [it | {"SerialNumber": f"{serial}{n}"} for n, it in enumerate(TWO_SUPPLIES)]
        box = chassis("1", watts=watts, power={"PowerSupplies": fitted})
        sample = redfish(service(box), device=name)[1].read(edge=False)
        stamps_ns = recordings.T0_NS + np.arange(11) * 10**9
        traces += [Trace(c, stamps_ns, np.full(11, value)) for c, value in sample.items()]
    report = report_run(recordings.recording(*traces, window=(0, 10)))
    assert ("meter_shared" in {finding.code for finding in report.findings}) == shared


def test_a_switch_has_no_computer(redfish):
    _, source = redfish(service(chassis("S", watts=640), systems=()), device="leaf1", role="switch")
    assert whole(source) == 640
    assert source.devices == {"leaf1": "switch"}


def test_a_multi_node_enclosure_is_ambiguous_until_a_chassis_is_named(redfish):
    documents = service(
        chassis("E", "Enclosure", watts=1000),
        chassis("A", "Sled", watts=410, **IN_ENCLOSURE),
        chassis("B", "Sled", watts=520, **IN_ENCLOSURE),
        systems=("A", "B"),
    )
    with pytest.raises(SourceError, match=r"2 computers.*ambiguous; set chassis.*E, A, B"):
        read(redfish(documents)[1])
    assert whole(redfish(documents, chassis="B")[1]) == 520
    with pytest.raises(SourceError, match="no chassis 'C'"):
        read(redfish(documents, chassis="C")[1])


def test_two_chassis_are_never_summed(redfish):
    _, source = redfish(service(chassis("A", watts=1), chassis("B", watts=2), systems=()))
    with pytest.raises(SourceError, match="ambiguous"):
        read(source)


def test_an_unreadable_chassis_is_not_replaced_by_its_neighbour(redfish):
    server, source = redfish(service(chassis("1"), chassis("Shelf", "Enclosure", watts=300)))
    server.documents["Chassis/1"] = Reply(500)
    with pytest.raises(SourceError, match="HTTP 500"):
        read(source)


@pytest.mark.parametrize("link", [f"{ROOT}/Chassis", f"https://bmc.invalid{ROOT}/Chassis", ""])
def test_collections_are_read_to_their_last_page(redfish, link):
    documents = node_documents(lambda: 300)
    documents["Chassis"] = {"Members": [], "Members@odata.nextLink": f"{link}?$skip=1"}
    documents["Chassis?$skip=1"] = collection("Chassis/1")
    assert whole(redfish(documents)[1]) == 300


def test_a_collections_first_page_does_not_pass_for_all_of_it(redfish):
    documents = node_documents(lambda: 300)
    documents["Chassis"]["Members@odata.nextLink"] = f"{ROOT}/Chassis?$skip=1"
    with pytest.raises(SourceError, match="page, is missing"):
        read(redfish(documents)[1])


def test_supplies_are_feeds_of_one_meter_and_may_come_and_go(redfish):
    supplies = [supply(200), supply(None, "Absent"), supply(None)]
    _, source = redfish(service(chassis("1", power={"PowerSupplies": supplies})))
    assert read(source) == {"redfish.psu0": 200, "redfish.psu2": None}
    assert "PowerSupplies/2" in source.problem
    supplies[2] = supply(210)
    assert whole(source) == 410
    supplies[1] = supply(100)
    sample = source.read(edge=False)
    assert [*sample.values()] == [200, 100, 210]
    assert {(c.boundary, c.meter) for c in sample} == {("wall", "redfish")}
    assert len({c.feed for c in sample}) == 3


@pytest.mark.parametrize("nothing", [0, None, -1, 65535, 4294967.295, "N/A", "nan", True, {}])
def test_no_reading_is_not_zero_and_recovery_is_immediate(redfish, nothing):
    now = [300]
    _, source = redfish(node_documents(lambda: now[0]))
    first = source.read(edge=False)
    now[0] = nothing
    assert [whole(source) for _ in range(5)] == [None] * 5
    now[0] = 300
    assert source.read(edge=False) == first


def test_an_unmetered_service_is_searched_again_but_not_at_every_read(redfish, wait):
    now = [0]
    server, source = redfish(node_documents(lambda: now[0]))
    with pytest.raises(SourceError, match="answers, but gives no reading"):
        read(source)
    server.requests.clear()
    now[0] = 250
    assert whole(source) is None
    assert server.requests == []
    wait(10)
    assert whole(source) == 250


def test_a_resource_that_goes_away_is_replaced(redfish):
    server, source = redfish(service(chassis("1", watts=300, power=control(("System", 305)))))
    assert whole(source) == 300
    del server.documents["Chassis/1/EnvironmentMetrics"]
    with pytest.raises(SourceError, match="404"):
        read(source)
    assert whole(source) == 305


def test_a_busy_spell_does_not_change_what_is_found(redfish):
    server, source = redfish(service(chassis("1", watts=300, power=control(("System", 305)))))
    answers = [Reply(503, headers=(("Retry-After", "0"),))]
    server.documents["Chassis/1/EnvironmentMetrics"] = lambda: (
        answers.pop() if answers else {"PowerWatts": {"Reading": 300}}
    )
    with pytest.raises(SourceError, match="busy"):
        read(source)
    assert whole(source) == 300
    assert server.requests.count(("GET", f"{ROOT}/Chassis")) == 1


@pytest.mark.parametrize(
    ("key", "reading", "joules", "step"),
    [
        ("EnergyJoules", 1234.5, 1234.5, 0.1),
        ("EnergykWh", 1200, 4.32e9, 3.6e6),
        ("EnergykWh", 0.1 + 0.2, 1.08e6, 3.6e5),
        ("EnergykWh", 2.125, 7.65e6, 3600),
    ],
)
def test_a_counter_is_in_joules_and_tells_its_step(redfish, key, reading, joules, step):
    documents = service(chassis("1", watts=300))
    documents["Chassis/1/EnvironmentMetrics"][key] = {"Reading": reading}
    (power, _), (energy, value) = redfish(documents, name="bmc")[1].read(edge=False).items()
    assert (power.name, power.meter, power.boundary) == ("bmc", "bmc", "whole")
    assert (energy.name, energy.meter, energy.feed) == ("bmc.energy", "bmc", power.feed)
    assert (energy.quantity, energy.kind) == ("energy", "counter")
    assert value == pytest.approx(joules)
    assert float(energy.label("step_j")) == step


def test_a_sensor_in_watt_hours(redfish):
    server, source = redfish(shared_data("sensors", "redfish", "dmtf-rackmount1"))
    counter = {"Name": "Total Energy", "Reading": 12, "ReadingType": "EnergyWh"}
    server.documents["Chassis/1U/Sensors/TotalEnergy"] = counter
    _, (energy, value) = source.read(edge=False).items()
    assert (value, energy.resolution) == (43_200, 3600)


@pytest.mark.parametrize(
    "keys",
    [
        {"uri": f"{ROOT}/Own", "pointer": "/Oem/a~1b/1"},
        {"uri": f"{ROOT}/Own#/Oem/a~1b/1"},
        {"uri": f"{ROOT}/Own", "pointer": "/Excerpt"},
        {"uri": f"{ROOT}/Own"},
    ],
)
def test_uri_and_pointer_replace_the_search(redfish, keys):
    document = {"Oem": {"a/b": [1, 77]}, "Excerpt": {"Reading": 77}, "Reading": 77}
    server, source = redfish({"Own": document}, boundary="dc", **keys)
    assert [(c.boundary, v) for c, v in source.read(edge=False).items()] == [("dc", 77)]
    assert {path for _, path in server.requests} == {f"{ROOT}/Own"}


def test_a_uri_of_something_else_is_refused(redfish):
    documents = {"Own": {"Reading": 40, "ReadingUnits": "Cel"}}
    with pytest.raises(SourceError, match="not in watts"):
        read(redfish(documents, uri=f"{ROOT}/Own")[1])
    with pytest.raises(SourceError, match="no reading at /Watts"):
        read(redfish(documents, uri=f"{ROOT}/Own", pointer="/Watts")[1])


def test_a_supply_on_standby_reads_zero_while_another_draws(redfish):
    supplies = [supply(400), supply(0, "StandbySpare")]
    _, source = redfish(service(chassis("1", power={"PowerSupplies": supplies})))
    assert read(source) == {"redfish.psu0": 400, "redfish.psu1": 0}
    assert not source.problem
    supplies[0] = supply(0)
    assert whole(source) is None
