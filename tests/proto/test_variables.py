"""Settings from environment variables."""

import re

import msgspec
import pytest

from joulemesh_agent import config as agent
from joulemesh_agent.sources import SOURCES, source_class
from joulemesh_collector.pipeline.mirror.settings import MirrorConfig
from joulemesh_collector.service import config as collector
from joulemesh_proto.errors import InputError
from peers.needs import REPOSITORY
from peers.servers.cluster import write_toml


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(module, file=None, **variables):
        prefix = "JOULEMESH_AGENT_" if module is agent else "JOULEMESH_COLLECTOR_"
        with monkeypatch.context() as patch:
            for key, text in variables.items():
                patch.setenv(prefix + key, text)
            return module.load_config(file and write_toml(tmp_path / "settings.toml", **file))

    return load


def test_variables_go_before_the_file_key_by_key(load):
    file = {"node": "n1", "batch_s": 2, "spool_max_mb": 9}
    config = load(agent, file, NODE="007", BATCH_S="0.5", SPOOL_MAX_MB="")
    assert (config.node, config.batch_s, config.spool_max_mb) == ("007", 0.5, 9)

    file = {"insecure": True, "influxdb": {"url": "http://a", "database": "d", "step_s": 5}}
    config = load(collector, file, INSECURE="false", INFLUXDB__URL="http://b", CHUNK_TICKS="60")
    assert (config.insecure, config.chunk_ticks) == (False, 60)
    assert config.influxdb == MirrorConfig(url="http://b", database="d", step_s=5)


def test_a_whole_table_replaces_the_files_and_its_keys_follow(load):
    file = {"influxdb": {"url": "http://a", "database": "d"}}
    config = load(collector, file, INFLUXDB__BUCKET="1", INFLUXDB='{url = "http://b"}')
    assert config.influxdb == MirrorConfig(url="http://b", bucket="1")


@pytest.mark.parametrize("text", ["true", "null", "1e3", "a,b", "[x]", '{"a": 1}', " ü "])
def test_text_stays_text(load, text):
    assert load(agent, SPOOL_DIR=text).spool_dir == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:1", ["a:1"]),
        ("a:1, b:2", ["a:1", "b:2"]),
        ("[::1]:1", ["[::1]:1"]),
        ("[fd00::1]:1,[::1]:2", ["[fd00::1]:1", "[::1]:2"]),
        ('["a:1", "b:2"]', ["a:1", "b:2"]),
        ("['a:1']\n", ["a:1"]),
    ],
)
def test_lists(load, text, expected):
    assert load(agent, COLLECTOR=text).collectors == expected
    assert list(load(collector, PEERS=text).peers) == expected


def test_sources_whole_or_by_number(load):
    file = {"source": [{"type": "nvml"}, {"type": "redfish", "url": "https://a"}]}
    for text in ('[{"type": "disk", "interval_s": 2}]', '[{type = "disk", interval_s = 2}]'):
        assert load(agent, file, SOURCE=text).source == [{"type": "disk", "interval_s": 2}]
    config = load(
        agent,
        file,
        SOURCE__2__USERNAME="1234",
        SOURCE__3__HOST="{device}-pdu",
        SOURCE__3__DEVICES="n[1-2]",
        SOURCE__3__OUTLETS="{n1 = [1, 2]}",
        SOURCE__3__PORT="1161",
        SOURCE__3__TYPE="snmp",
    )
    assert config.source == [
        {"type": "nvml"},
        {"type": "redfish", "url": "https://a", "username": "1234"},
        {
            "type": "snmp",
            "host": "{device}-pdu",
            "devices": "n[1-2]",
            "outlets": {"n1": [1, 2]},
            "port": 1161,
        },
    ]


def test_the_tenth_source_follows_the_ninth(load):
    variables = {f"SOURCE__{n}__TYPE": "simulated" for n in range(1, 12)}
    variables |= {f"SOURCE__{n}__WATTS": str(n) for n in range(1, 12)}
    assert [table["watts"] for table in load(agent, **variables).source] == [*range(1, 12)]


def scalar_defaults(structure):
    return {
        field.name: field.default
        for field in msgspec.structs.fields(structure)
        if isinstance(field.default, str | int | float) and field.default != ""
    }


def test_every_default_reads_back_from_its_variable(load):
    def spelled(keys, prefix=""):
        return {prefix + key.upper(): str(value) for key, value in keys.items()}

    for module, structure in ((agent, agent.AgentConfig), (collector, collector.CollectorConfig)):
        assert load(module, **spelled(scalar_defaults(structure))) == structure()
    for kind in SOURCES:
        keys = scalar_defaults(source_class(kind).Config) | {"type": kind}
        assert load(agent, **spelled(keys, "SOURCE__1__")).source == [keys]


@pytest.mark.parametrize("service", ["", "HTTP_", "HEADLESS_", "A__B_"])
def test_what_kubernetes_sets_for_a_service_is_no_setting(load, service):
    links = {
        "SERVICE_HOST": "10.96.0.7",
        "SERVICE_PORT": "7450",
        "SERVICE_PORT_HTTP_API": "7451",
        "PORT": "tcp://10.96.0.7:7450",
        "PORT_7450_TCP": "tcp://10.96.0.7:7450",
        "PORT_7450_TCP_PROTO": "tcp",
        "PORT_7450_TCP_PORT": "7450",
        "PORT_7450_TCP_ADDR": "10.96.0.7",
    }
    links = {service + key: text for key, text in links.items()}
    assert load(collector, **links) == collector.CollectorConfig()
    assert load(agent, **links) == agent.AgentConfig()


@pytest.mark.parametrize(
    ("module", "key", "text", "words"),
    [
        (agent, "SPOOLDIR", "x", "_SPOOLDIR: unknown key 'spooldir'; did you mean 'spool_dir'"),
        (agent, "BATCH_S", "5s", "_BATCH_S: expected `float`"),
        (agent, "BATCH_S", "nan", "_BATCH_S: expected `float` >= 0.05"),
        (agent, "NODE", "\udcff", "_NODE is not UTF-8"),
        (agent, "NODE__A", "x", "_NODE__A: 'node' has no keys"),
        (agent, "COLLECTOR", "a:b", "JOULEMESH_AGENT_*: collector: "),
        (agent, "SOURCE", "nvml", "_SOURCE: expected JSON or inline TOML"),
        (agent, "SOURCE", "[" * 10_000, "_SOURCE: expected JSON or inline TOML"),
        (agent, "SOURCE", '{type = "nvml"}', "JOULEMESH_AGENT_*: source: expected `array`"),
        (agent, "SOURCE__0__TYPE", "nvml", "a number from 1 to 1"),
        (agent, "SOURCE__2__TYPE", "nvml", "a number from 1 to 1"),
        (agent, "SOURCE__1__URL", "x", "__1__URL: the key 'type' is missing"),
        (collector, "PORT", "7450", "_PORT: unknown key 'port'"),
        (collector, "INSECURE", "maybe", "_INSECURE: expected `bool`"),
        (collector, "PEERS", '["a:1"', "_PEERS: expected JSON or inline TOML"),
        (collector, "INFLUXDB_URL", "x", "put two underscores after INFLUXDB"),
        (collector, "INFLUXDB__TOKEN", "hunter2", "use token_file or token_env"),
        (collector, "INFLUXDB__DATABASE", "d", "missing required field `url`"),
    ],
    ids=lambda value: ascii(value)[:20] if isinstance(value, str) else "",
)
def test_a_mistake_names_its_variable(load, module, key, text, words):
    with pytest.raises(InputError, match=re.escape(words)) as caught:
        load(module, **{key: text})
    assert "hunter2" not in str(caught.value)


def test_the_manuals_examples_load(load):
    text = (REPOSITORY / "docs" / "configuration.md").read_text()
    found = re.findall(r"`JOULEMESH_(AGENT|COLLECTOR)_(\w+)='?(.+?)'?`", text)
    given = {side: {k: v for s, k, v in found if s == side} for side in ("AGENT", "COLLECTOR")}
    assert load(agent, **given["AGENT"]).source[1] == {"type": "ipmi", "interval_s": 2}
    assert load(collector, **given["COLLECTOR"]).influxdb.database == "power"
