"""The agent's settings, and what it says about bad ones."""

import pytest

from joulemesh_agent.config import AgentConfig, load_config
from joulemesh_agent.daemon import spool_path
from joulemesh_proto.errors import InputError
from peers.servers.exporters import PageServer

SIMULATED = '[[source]]\ntype = "simulated"\n'


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('colector = "h"', "unknown key 'colector'; did you mean 'collector'?"),
        ('collector = ["h:1", "h:x"]', "collector: bad address 'h:x'"),
        ("collector = []", "collector: expected"),
        ("batch_s = nan", "batch_s: expected"),
        ('node = ""', "node: expected"),
        ("[[source]]", "[[source]] 1: the key 'type' is missing"),
        ('[[source]]\ntype = "nvlm"', "did you mean 'nvml'?"),
        (
            SIMULATED + "interval = 1",
            "(simulated): unknown key 'interval'; did you mean 'interval_s'",
        ),
        (SIMULATED + "interval_s = 0", "(simulated): interval_s: expected"),
        (SIMULATED + 'role = "pdu"', "role cannot be 'pdu'; it is one of cooling, "),
        (
            '[[source]]\ntype = "command"\ncommand = ["true"]\nroles = {a = "pdu"}',
            "roles[...] cannot be 'pdu'; it is one of cooling, ",
        ),
        (
            '[[source]]\ntype = "redfish"\ndevices = "n[1-2]"\nname = "bmc-{device}"\n'
            'url = "https://127.0.0.1"\nusername = "u"\npassword_file = "{device}.txt"',
            "its address must hold {device}",
        ),
        (SIMULATED * 2, "[[source]] 2: an earlier source is also simulated of"),
    ],
)
def test_a_mistake_is_one_line_that_names_file_and_key(tmp_path, text, said):
    (path := tmp_path / "agent.toml").write_text(text)
    with pytest.raises(InputError) as caught:
        load_config(path).build_sources(str(path))
    [line] = str(caught.value).splitlines()
    assert line.startswith(f"{path}: ")
    assert said in line


def test_simulated_devices_need_no_address():
    built = AgentConfig(source=[{"type": "simulated", "devices": "n[1-3]"}]).build_sources()
    assert [c.device for each in built for c in each.read(edge=False)] == ["n1", "n2", "n3"]


def test_each_device_reads_its_own_row_of_a_shared_page():
    metric = {"name": "watts", "unit": "W", "labels": {"host": "{device}"}}
    with PageServer('watts{host="n1"} 100\nwatts{host="n2"} 250\n') as server:
        table = server.source_table(devices="n[1-2]", metrics=[metric])
        built = AgentConfig(source=[table]).build_sources()
        read = {c.device: watts for each in built for c, watts in each.read(edge=False).items()}
    assert read == {"n1": 100, "n2": 250}


OWN_ROW = {"name": "watts", "unit": "W", "feed": "a", "labels": {"host": "{device}"}}
PAGE = {"type": "prometheus", "url": "http://127.0.0.1:1"}


@pytest.mark.parametrize(
    "table",
    [
        PAGE | {"token_env": "TOKEN_{device}"},
        PAGE | {"metrics": [{"name": "watts", "unit": "W", "device": "{device}"}]},
        PAGE | {"metrics": [OWN_ROW, {"name": "rack_watts", "unit": "W", "feed": "b"}]},
        PAGE | {"metrics": [OWN_ROW], "preset": "ipmi-exporter"},
        {"type": "command", "command": ["true"], "channels": {"a": {"device": "{device}"}}},
        {"type": "command", "command": ["true"], "boundary": "gpu", "part": "{device}-gpu"},
        {"type": "snmp", "host": "127.0.0.1", "username": "u", "auth_password_env": "{device}"},
    ],
)
def test_devices_that_would_share_a_reading_are_refused(table):
    with pytest.raises(InputError, match="its address must hold"):
        AgentConfig(source=[table | {"devices": "n[1-2]"}]).build_sources()


def test_a_node_name_stays_inside_the_default_spool_folder():
    assert spool_path(AgentConfig(node="../a")).name == "spool-..%2Fa"
