"""The outlets and totals of PDUs over Redfish."""

import pytest

from joulemesh_agent.sources import build
from joulemesh_agent.sources.base import SourceError
from peers.hardware.redfish import ROOT, collection, link
from peers.hardware.samples import read, whole
from peers.needs import free_port, shared_data


def pdus(**outlets_by_pdu):
    top = "PowerEquipment/RackPDUs"
    documents = {
        "": {"PowerEquipment": link("PowerEquipment")},
        "PowerEquipment": {"RackPDUs": link(top)},
        top: collection(*(f"{top}/{name}" for name in outlets_by_pdu)),
    }
    for name, outlets in outlets_by_pdu.items():
        at = f"{top}/{name}/Outlets"
        documents[f"{top}/{name}"] = {"Outlets": link(at)}
        documents[at] = collection(*(f"{at}/{outlet}" for outlet in outlets))
        documents |= {f"{at}/{o}": {"PowerWatts": {"Reading": w}} for o, w in outlets.items()}
    return documents


def test_the_published_pdu(redfish):
    tree = shared_data("sensors", "redfish", "dmtf-pdu")
    with pytest.raises(SourceError, match=r"is a PDU; set outlets .* or device"):
        read(redfish(tree)[1])
    _, source = redfish(tree, device="rack1", pdu="1")
    sample = source.read(edge=False)
    assert [*sample.values()] == [6438, 56438 * 3.6e6]
    assert source.promised == [*sample][:1]
    server, source = redfish(tree, outlets={"n01": ["A1", "A4"]})
    at = f"127.0.0.1:{server.port}"
    assert read(source) == {f"{at}/A1": 197.4, f"{at}/A1.energy": 36166 * 3.6e6, f"{at}/A4": None}


def test_a_new_search_keeps_the_channels(redfish, wait):
    server, source = redfish(pdus(a={"1": 300, "2": None}), outlets={"n01": [1, 2]})
    outlet = server.documents["PowerEquipment/RackPDUs/a/Outlets/1"]
    layouts = set()
    for kwh in (1.998, 1.999, 2, 2.01, 2.1, 3):
        outlet["EnergykWh"] = {"Reading": kwh}
        layouts.add((*source.read(edge=False),))
        wait(400)
    assert server.requests.count(("GET", f"{ROOT}/PowerEquipment")) > 1
    assert len(layouts) == 1


def test_outlets_on_two_pdus_are_feeds_of_one_meter(redfish):
    keys = {"outlets": {"n01": [1], "leaf1": [7]}, "roles": {"leaf1": "switch"}}
    _, left = redfish(pdus(a={"OUTLET1": 300, "OUTLET7": 90, "OUTLET17": 5}), name="a", **keys)
    _, right = redfish(pdus(a={"1": 320, "7": 95}), name="b", **keys)
    promised = [*left.promised, *right.promised]
    sample = {**left.read(edge=False), **right.read(edge=False)}
    assert [*sample] == promised
    assert [(c.device, v) for c, v in sample.items()] == [
        ("n01", 300),
        ("leaf1", 90),
        ("n01", 320),
        ("leaf1", 95),
    ]
    assert {(c.meter, c.boundary) for c in sample} == {("pdu", "wall")}
    assert len({c.feed for c in sample}) == 4
    assert left.devices == {"n01": "node", "leaf1": "switch"}


@pytest.mark.parametrize(
    ("other_w", "total_w", "kwh", "metering"),
    [(40, 0, 0, True), (0, 0, 5, True), (0, 6, 0, True), (0, 3000, 0, False), (0, 0, 0, False)],
    ids=["another outlet", "its counter", "an idle PDU", "a load that no outlet shows", "nothing"],
)
def test_an_outlet_at_zero_is_a_reading_only_on_a_pdu_that_meters(
    redfish, other_w, total_w, kwh, metering
):
    documents, at = pdus(a={"1": 0, "2": other_w}), "PowerEquipment/RackPDUs/a"
    documents[at]["Metrics"] = link(f"{at}/Metrics")
    documents[f"{at}/Metrics"] = {"PowerWatts": {"Reading": total_w}}
    documents[f"{at}/Outlets/1"]["EnergykWh"] = {"Reading": kwh}
    assert whole(redfish(documents, outlets={"n01": [1]})[1]) == (0 if metering else None)


def test_an_outlet_that_is_switched_off_reads_zero_until_all_do(redfish, wait):
    server, source = redfish(pdus(a={"1": 300, "2": 40}), outlets={"n01": [1]})
    first, second = (server.documents[f"PowerEquipment/RackPDUs/a/Outlets/{n}"] for n in (1, 2))
    assert whole(source) == 300
    first["PowerWatts"]["Reading"] = 0
    wait(10)
    assert [whole(source) for _ in range(5)][-2:] == [0, 0]
    second["PowerWatts"]["Reading"] = 0
    assert whole(source) is None


def test_a_pdu_that_never_answers_is_still_promised():
    address = f"127.0.0.1:{free_port()}"
    source = build({"type": "redfish", "url": f"http://{address}", "outlets": {"n": [2]}}, "x")
    with pytest.raises(SourceError, match="cannot reach"):
        read(source)
    assert [(c.device, c.feed) for c in source.promised] == [("n", f"{address}/2")]


def test_wrong_outlets_and_chained_pdus_are_named(redfish):
    documents = pdus(a={"1": 10}, b={"OUTLET1": 20, "A7": 30})
    with pytest.raises(SourceError, match="set pdu to one of: a, b"):
        read(redfish(documents, outlets={"n01": [1]})[1])
    with pytest.raises(SourceError, match="the same outlet"):
        read(redfish(documents, outlets={"n01": [1, "OUTLET1"]}, pdu="b")[1])
    _, source = redfish(documents, outlets={"n01": [1, 7]}, pdu="b")
    assert [*read(source).values()] == [20, None]
    assert "no outlet 7; it has: OUTLET1, A7" in source.problem
