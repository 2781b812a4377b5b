"""How the SNMP source logs in, fails and recovers, alone and inside an agent."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyasn1.codec.ber import decoder, encoder
from pysnmp.proto.api import v2c

from joulemesh_agent.sources import build
from joulemesh_agent.sources.base import SourceError
from joulemesh_proto.errors import InputError
from peers.hardware.snmp import COMMUNITY, E, Relay, Snmpd, Snmpsim, eaton_outlets, tree
from peers.servers.cluster import Cluster, wait_for

AUTH, PRIVACY = "s3cret-auth", "s3cret-privacy"
OUTLETS = {"outlets": {"n01": [1]}}
# Our names of the protocols, and Net-SNMP's.
PROTOCOLS = {
    ("md5", "des"): ("MD5", "DES"),
    ("sha", "aes"): ("SHA", "AES"),
    ("sha", "aes256"): ("SHA", "AES-256"),
    ("sha", "aes256c"): ("SHA", "AES-256-C"),
    ("sha", "aes192c"): ("SHA", "AES-192-C"),
    ("sha224", "aes192"): ("SHA-224", "AES-192"),
    ("sha256", "aes"): ("SHA-256", "AES"),
    ("sha384", "aes"): ("SHA-384", "AES"),
    ("sha512", "aes256"): ("SHA-512", "AES-256"),
}
USERS = [
    *(
        f"createUser {'-'.join(ours)} {auth} {AUTH} {privacy} {PRIVACY}\nrouser {'-'.join(ours)} priv"
        for ours, (auth, privacy) in PROTOCOLS.items()
    ),
    f"createUser signed SHA {AUTH}\nrouser signed auth",
    "createUser open\nrouser open noauth",
]


@pytest.fixture
def pdu(tmp_path, monkeypatch):
    for name, secret in {"AUTH": AUTH, "PRIVACY": PRIVACY, "WRONG": "s3cret-wrong"}.items():
        monkeypatch.setenv(name, secret)
    with Snmpd(tmp_path, eaton_outlets(310, 95), *USERS) as agent:
        yield agent


def login(username="sha-aes", **keys):
    secrets = {"auth_password_env": "AUTH", "privacy_password_env": "PRIVACY"}
    return {k: v for k, v in ({"username": username} | secrets | keys | OUTLETS).items() if v}


def read(source):
    return [*source.read(edge=False).values()]


def read_once(table):
    with contextlib.closing(build(table, "head")) as source:
        return read(source)


def test_v3_protocols_and_levels_from_many_threads(pdu):
    logins = [login(f"{a}-{p}", auth_protocol=a, privacy_protocol=p) for a, p in PROTOCOLS]
    logins += [login("signed", privacy_password_env=None), {"username": "open"} | OUTLETS]
    tables = [pdu.source_table(**keys, timeout_s=30) for keys in logins]
    with ThreadPoolExecutor(len(tables)) as pool:
        assert [*pool.map(read_once, tables)] == [[310]] * len(tables)


def test_v3_context_and_triple_des(tmp_path, pdu):
    records = tmp_path / "records"
    records.mkdir()
    for context, watts in (("left", 11), ("right", 22)):
        (records / f"{context}.snmprec").write_text(f"{E}.534.6.6.7.6.5.1.3.0.1|2|{watts}\n")
    user = ["--v3-user=u", f"--v3-auth-key={AUTH}", "--v3-auth-proto=SHA"]
    user += [f"--v3-priv-key={PRIVACY}", "--v3-priv-proto=3DES"]
    with Snmpsim(tmp_path / "sim", records, *user) as agent:
        keys = login("u", context="right", privacy_protocol="3des")
        assert read_once(agent.source_table(**keys)) == [22]


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"community": "s3cret-wrong"} | OUTLETS, "a wrong community looks the same"),
        (login("nobody"), "check username"),
        (login(auth_password_env="WRONG"), "check the auth password"),
        (login(auth_protocol="md5"), "auth_protocol"),
        (login(privacy_password_env="WRONG"), "privacy password"),
        (login(privacy_password_env=None), "privacy passwords"),
        (login("signed"), "privacy passwords"),
        (login(context="other"), "context"),
    ],
)
def test_a_refused_login_names_the_fix_and_no_secret(pdu, keys, fix):
    with pytest.raises(SourceError, match=fix) as raised:
        read_once(pdu.source_table(**keys, timeout_s=3))
    assert "s3cret" not in str(raised.value)


def test_v3_goes_on_after_the_device_is_replaced(pdu):
    with contextlib.closing(build(pdu.source_table(**login(), timeout_s=1), "head")) as source:
        assert read(source) == [310]
        pdu.serve(eaton_outlets(200))
        with contextlib.suppress(SourceError):
            read(source)
        assert read(source) == [200]


def test_v3_needs_one_request_a_read_also_after_its_caches_expire(pdu):
    with Relay(pdu) as relay:
        source = build(relay.source_table(**login()), "head")
        read(source)
        relay.requests = 0
        assert [read(source) for _ in range(400)] == [[310]] * 400
        assert relay.requests < 405
        source.close()


@pytest.mark.parametrize("keys", [OUTLETS, login()], ids=["v2c", "v3"])
def test_lost_late_and_garbled_answers(pdu, keys):
    with Relay(pdu) as relay:
        source = build(relay.source_table(**keys, timeout_s=1), "head")
        assert read(source) == [310]
        held = []
        relay.spoil = lambda reply: held.append(reply) or [reply] * (len(held) > 1)
        assert read(source) == [310]
        relay.spoil = lambda reply: [held[0], reply[:-9], b"\x30\x84junk"]
        with pytest.raises(SourceError, match=r"not valid SNMP|no answer") as raised:
            read(source)
        assert COMMUNITY not in str(raised.value)
        relay.spoil = lambda reply: [b"junk", reply]
        assert read(source) == [310]
        source.close()


def too_big(reply):
    message, _ = decoder.decode(reply, asn1Spec=v2c.Message())
    pdu = v2c.apiMessage.get_pdu(message)
    v2c.apiPDU.set_error_status(pdu, "tooBig")
    v2c.apiPDU.set_varbinds(pdu, [])
    return encoder.encode(message)


def as_of_v1(reply):
    """An agent of version 1 has no exceptions in a value's place, only an error for all values."""
    message, _ = decoder.decode(reply, asn1Spec=v2c.Message())
    pdu = v2c.apiMessage.get_pdu(message)
    rows = v2c.apiPDU.get_varbinds(pdu)
    exceptions = v2c.NoSuchObject, v2c.NoSuchInstance, v2c.EndOfMibView
    kept = [row for row in rows if not isinstance(row[1], exceptions)]
    if kept and isinstance(rows[-1][1], v2c.EndOfMibView) and rows[-1][0] == kept[-1][0]:
        v2c.apiPDU.set_varbinds(pdu, kept)  # A walk, which goes on until it is at the end.
    elif kept != rows:
        v2c.apiPDU.set_error_status(pdu, "noSuchName")
        at = next(n for n, (_, value) in enumerate(rows, 1) if isinstance(value, exceptions))
        v2c.apiPDU.set_error_index(pdu, at)
    return [encoder.encode(message)]


def test_a_proxy_for_v1_that_lacks_an_object_gives_the_others(tmp_path):
    with Snmpd(tmp_path, eaton_outlets(310, 95)) as agent, Relay(agent) as relay:
        relay.spoil = as_of_v1
        assert read_once(relay.source_table(outlets={"n01": [1, 2]})) == [310, 95]


def test_requests_shrink_when_the_answer_is_too_big(tmp_path):
    watts = range(1, 41)
    with Snmpd(tmp_path, eaton_outlets(*watts)) as agent, Relay(agent) as relay:
        relay.spoil = lambda reply: [reply if len(reply) <= 484 else too_big(reply)]
        assert read_once(relay.source_table(outlets={"n01": [*watts]})) == [*watts]


def test_requests_shrink_when_large_ones_go_unanswered(tmp_path):
    watts = range(1, 41)
    with Snmpd(tmp_path, eaton_outlets(*watts), "[snmp] sendMessageMaxSize 600") as agent:
        source = build(agent.source_table(outlets={"n01": [*watts]}, timeout_s=0.5), "head")

        def attempt():
            with contextlib.suppress(SourceError):
                return read(source)

        assert wait_for(attempt, "smaller requests") == [*watts]
        source.close()


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({}, "either community_file or community_env"),
        ({"community": "s3cret"}, "does not belong in the settings"),
        ({"community_env": "UNSET_COMMUNITY"}, "is unset"),
        ({"community_env": "EMPTY"}, "is empty"),
        ({"community_env": "SHORT", "community_file": "f"}, "exclude each other"),
        ({"community_env": "SHORT", "username": "u"}, "either"),
        ({"community_env": "SHORT", "context": "c"}, "needs username"),
        ({"username": "u", "auth_password_env": "SHORT"}, "at least 8 characters"),
        ({"username": "u", "privacy_password_env": "SHORT"}, "privacy needs auth_password"),
        ({"host": "127.0.0.1:161"}, "a port goes in port"),
        ({"meter": "pdu"}, "needs outlets, or device"),
        ({"meter": "own"} | OUTLETS, "remove meter"),
        ({"power_oid": "1.3.6.1", "power_scale": 1, "device": "d"}, 'meter = "pdu"'),
        ({"power_oid": "watts.0", "power_scale": 1, "meter": "own"}, "not a numeric OID"),
        ({"power_oid": ["1.3.6", ".1.3.6"], "power_scale": 1, "meter": "own"}, "count twice"),
        ({"energy_oid": "1.3.6.1", "energy_scale": 1}, "needs power_oid"),
    ],
)
def test_bad_settings(monkeypatch, keys, said):
    monkeypatch.setenv("SHORT", "s3cret")
    monkeypatch.setenv("EMPTY", "")
    with pytest.raises(InputError, match=said) as raised:
        build({"type": "snmp", "host": "127.0.0.1"} | keys, "head")
    assert "s3cret" not in str(raised.value)


def test_pysnmp_is_loaded_only_to_read():
    code = "import sys, joulemesh_agent.sources.snmp.source; sys.exit('pysnmp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_agent_adds_the_feeds_of_two_pdus_and_misses_a_dead_one(tmp_path):
    apc = tree(f"{E}.318.1.1.26.9.4.3.1.7", {1: 280, 2: 0, 7: 90})
    left, right = Snmpd(tmp_path / "left", apc), Snmpd(tmp_path / "right", eaton_outlets(320, 400))
    with left, right, Cluster(tmp_path) as cluster:
        keys = {"outlets.n01": [1], "outlets.n02": [2], "interval_s": 0.1, "timeout_s": 1}
        switch = {"outlets.leaf1": [7], "roles.leaf1": "switch"}
        sources = [left.source_table(**keys, **switch), right.source_table(**keys)]
        agent = cluster.agent("head", sources, batch_s=0.2)
        cluster.await_readings("n01,n02,leaf1")

        def measure(name):
            cluster.call("runs", "start", name, "--nodes", "n01,n02,leaf1")
            cluster.call("runs", "stop", name)
            run = cluster.json("report", name)["runs"][0]
            metered = [device for device in run["devices"] if device["energy_j"] is not None]
            watts = {d["name"]: d["energy_j"] / run["duration_s"] for d in metered}
            return run, watts, [f for f in run["findings"] if f["code"] == "feed_missing"]

        run, watts, missed = measure("both")
        assert watts == pytest.approx({"n01": 600, "n02": 400, "leaf1": 90}, rel=0.01)
        assert {d["name"]: d["role"] for d in run["devices"]}["leaf1"] == "switch"
        assert (run["energy"]["side"], missed) == ("wall", [])

        right.freeze()
        agent.await_log("no answer")
        run, watts, missed = measure("one")
        assert "n01" in {finding["device"] for finding in missed}
        # All that is left of n02 is its idle feed, which must not pass for the node.
        assert "n02" not in watts
        assert all(right.address in finding["message"] for finding in missed)
        assert run["energy"]["measured_j"] / run["duration_s"] == pytest.approx(370, rel=0.05)
        assert "s3cret" not in agent.log.read_text() + str(run)
