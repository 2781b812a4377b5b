"""Roles, ties, TLS and rotation, against a real collector."""

import queue
import subprocess
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from joulemesh_agent.config import AgentConfig
from joulemesh_agent.daemon import running_agent
from joulemesh_collector.service.auth import authority
from joulemesh_collector.service.auth.identities import Entry, encode_identities
from joulemesh_collector.service.grpc import gate
from joulemesh_proto import transport
from joulemesh_proto.clock import Clock
from joulemesh_proto.credentials import Credentials, Secrets
from joulemesh_proto.layouts import make_layout
from joulemesh_proto.v1 import ingest_pb2, ingest_pb2_grpc, marks_pb2, runs_pb2, runs_pb2_grpc
from peers.builders import wire
from peers.builders.certificates import make_certificate
from peers.builders.keys import Keys
from peers.needs import program
from peers.servers.delivery import Scripted, collector, opened, until

METHODS = [method.name for method in runs_pb2.DESCRIPTOR.services_by_name["RunService"].methods]
READS = {
    "GetNodeClock",
    "ListRuns",
    "GetReport",
    "GetUsage",
    "GetStoreInfo",
    "GetBundles",
    "Preflight",
    "Calibrate",
}
DENIED, UNKNOWN = "PERMISSION_DENIED", "UNAUTHENTICATED"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    keys = Keys(tmp_path_factory.mktemp("gate") / "keys")
    keys.run("add", "free", "--role", "agent", "--any-device")
    return keys


@pytest.fixture(scope="module")
def address(keys):
    with collector(keys.folder.parent / "data", credentials=str(keys.collector)) as address:
        yield address


def outcome(address, secrets, method="ListRuns"):
    """The status of a call with an empty request, and what the user is told."""
    with transport.connect(address, secrets) as channel:
        try:
            list(channel.unary_stream(f"/joulemesh.v1.RunService/{method}")(b"", timeout=30))
        except grpc.RpcError as error:
            return error.code().name, transport.explain(error, address, secrets)
    return "OK", ""


def stream(channel, *messages):
    """The replies of a stream, and the queue of its requests."""
    requests = queue.SimpleQueue()
    for message in messages:
        requests.put(ingest_pb2.StreamRequest(**{type(message).__name__.lower(): message}))
    stub = ingest_pb2_grpc.IngestServiceStub(channel)
    return stub.Stream(iter(requests.get, None), timeout=30), requests


def delivered(keys, address, name, *messages, **origin):
    """The acknowledged batches, or the status that ended the stream."""
    with keys.connect(address, name) as channel:
        hello = ingest_pb2.Hello(origin=wire.origin(**origin))
        replies, requests = stream(channel, hello, *messages)
        requests.put(None)
        try:
            return [reply.ack.sequence for reply in replies if reply.HasField("ack")]
        except grpc.RpcError as error:
            return error.code().name


@pytest.mark.parametrize("method", METHODS)
def test_each_role_reaches_only_its_methods(keys, address, method):
    viewer = keys.secrets("viewer")
    assert outcome(address, replace(viewer, token=None), method)[0] == UNKNOWN
    assert outcome(address, replace(viewer, token="x" * 46), method)[0] == UNKNOWN
    assert outcome(address, keys.secrets("free"), method)[0] == DENIED
    assert (outcome(address, viewer, method)[0] != DENIED) == (method in READS)
    assert outcome(address, keys.secrets("operator"), method)[0] not in (DENIED, UNKNOWN)


def test_a_method_that_is_not_listed_is_closed(keys, address, monkeypatch):
    monkeypatch.delitem(gate.METHODS, "/joulemesh.v1.RunService/ListRuns")
    assert outcome(address, keys.secrets("operator"))[0] == DENIED


def test_health_is_open_and_reflection_takes_any_identity(keys, address):
    with transport.connect(address, Secrets(ca=keys.secrets("n1").ca)) as stranger:
        reply = health_pb2_grpc.HealthStub(stranger).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING
        with pytest.raises(grpc.RpcError, match="needs a token"):
            ProtoReflectionDescriptorDatabase(stranger).get_services()
    with keys.connect(address, "n1") as channel:
        services = ProtoReflectionDescriptorDatabase(channel).get_services()
    assert "joulemesh.v1.RunService" in services


@pytest.mark.parametrize(
    ("name", "origin", "expected"),
    [
        ("n1", {}, [1]),
        ("free", {"agent": "whoever"}, [1]),
        ("operator", {"run_id": "r", "agent": "import"}, [1]),
        ("viewer", {}, DENIED),
        ("viewer", {"run_id": "r"}, DENIED),
        ("operator", {}, DENIED),
        ("operator", {"spool_id": "import-r"}, DENIED),
        ("n1", {"agent": "n2"}, DENIED),
        ("n1", {"run_id": "r"}, DENIED),
        ("free", {"run_id": "r"}, DENIED),
        ("n1", {"spool_id": "import-r"}, DENIED),
        ("n2", {"agent": "n2"}, DENIED),
    ],
)
def test_who_may_stream_readings_of_n1(keys, address, name, origin, expected):
    origin = {"spool_id": f"{name} {origin}"} | origin
    assert delivered(keys, address, name, wire.layout(), wire.batch(1), **origin) == expected


def test_an_agent_cannot_take_anothers_spool_or_hide_a_device_in_a_channel(keys, address):
    assert delivered(keys, address, "n1", wire.layout(), wire.batch(1), spool_id="n1's") == [1]
    own = wire.layout(2, "n2"), wire.batch(2, 2)
    assert delivered(keys, address, "n2", *own, spool_id="n1's", agent="n2") == "INVALID_ARGUMENT"
    assert delivered(keys, address, "n2", *own, spool_id="n1's", agent="n1") == DENIED
    own[0].channels[0].device = "n1"
    assert delivered(keys, address, "n2", *own, spool_id="n2's", agent="n2") == DENIED
    with opened(keys.folder.parent / "data") as store:
        assert store.cursors(["n1's"]) == {"n1's": 1}


def test_a_poller_may_say_that_it_is_there_but_write_only_its_devices(keys, address):
    keys.run("add", "poller", "--role", "agent", "--devices", "n1")
    config = AgentConfig(
        node="poller",
        collector=address,
        credentials=str(keys.of("poller")),
        spool_dir=str(keys.folder.parent / "spool"),
    )
    with opened(keys.folder.parent / "data") as store, running_agent(config, [Scripted()], Clock()):
        until(lambda: any(stream.cursor for stream in store.agent_streams("poller")))
    other, switch = (make_layout(1, "agent", d, ()) for d in ({"n2": "node"}, {"poller": "switch"}))
    for layout in wire.layout(1, "poller"), other, switch:
        assert delivered(keys, address, "poller", layout, agent="poller", spool_id="p") == DENIED


def test_an_agent_marks_only_runs_on_its_own_devices(keys, address):
    def marking(spool_id, *marks):
        batch = wire.batch(1, marks=marks)
        return delivered(keys, address, "n1", wire.layout(), batch, spool_id=spool_id)

    def opening(run_id, *devices, **fields):
        run = marks_pb2.RunOpened(name="job", devices=devices, **fields)
        return marks_pb2.Mark(run_id=run_id, opened=run)

    def closing(run_id):
        return marks_pb2.Mark(run_id=run_id, at_ns=5, closed=marks_pb2.RunClosed())

    with keys.connect(address, "operator") as channel:
        request = runs_pb2.StartRunRequest(run=opening("", "n1", "n2").opened)
        shared = runs_pb2_grpc.RunServiceStub(channel).StartRun(request).run.id
        request = runs_pb2.StartRunRequest(run=opening("", "n2").opened)
        foreign = runs_pb2_grpc.RunServiceStub(channel).StartRun(request).run.id
    switch = '{"device": [{"name": "leaf1", "role": "switch"}]}'
    assert marking("a", closing("own"), opening("own", "n1")) == [1]
    assert marking("b", closing("own")) == [1]
    # The batches of refused marks are stored, without them.
    assert marking("c", opening("wide", "n1", "n2"), closing("wide")) == [1]
    assert marking("d", opening("wide", "n1", system_json=switch)) == [1]
    assert marking("e", closing(shared), opening("beside", "n1")) == [1]
    assert marking("f", opening(shared, "n1")) == [1]
    assert marking("g", closing("yet to come"), closing(foreign)) == [1]
    with opened(keys.folder.parent / "data") as store:
        assert {
            run: [mark.WhichOneof("event") for _, mark in store.marks(run)]
            for run in ("own", "beside", "wide", "yet to come", shared, foreign)
        } == {
            "own": ["closed", "opened", "closed"],
            "beside": ["opened"],
            "wide": [],
            "yet to come": [],
            shared: ["opened", "lost", "lost"],
            foreign: ["opened"],
        }


def test_a_refusal_ends_a_stream_that_stays_open_and_nothing_behind_it_is_stored(keys, address):
    hello = ingest_pb2.Hello(origin=wire.origin("stays open"))
    sent = wire.layout(), wire.batch(1), wire.layout(2, "n2"), wire.batch(2, 2), wire.batch(3)
    with keys.connect(address, "n1") as channel:
        replies, requests = stream(channel, hello, *sent)
        with pytest.raises(grpc.RpcError, match="may not write the device 'n2'") as caught:
            list(replies)
        requests.put(None)
    assert caught.value.code().name == DENIED
    # A stream of the same spool is acknowledged only behind whatever the first one left.
    assert delivered(keys, address, "n1", wire.batch(1), spool_id="stays open") == [1]
    with opened(keys.folder.parent / "data") as store:
        assert store.cursors(["stays open"]) == {"stays open": 1}


def test_a_refused_batch_is_taken_once_it_is_allowed(keys, address):
    keys.run("add", "n3", "--role", "agent")
    sent = wire.layout(1, "leaf1"), wire.batch(1)
    assert delivered(keys, address, "n3", *sent, spool_id="n3", agent="n3") == DENIED
    keys.run("allow", "n3", "--devices", "{name},leaf[1-2]")
    assert delivered(keys, address, "n3", *sent, spool_id="n3", agent="n3") == [1]
    with opened(keys.folder.parent / "data") as store:
        [kept] = store.device_streams(["leaf1"])
        assert (kept.cursor, store.losses(kept.key)) == (1, [])


@pytest.mark.parametrize(
    ("change", "code"), [(["revoke"], UNKNOWN), (["allow", "--devices", "x"], "UNAVAILABLE")]
)
def test_a_change_of_rights_ends_an_open_stream(keys, address, change, code):
    name = change[0]
    keys.run("add", name, "--role", "agent")
    with keys.connect(address, name) as channel:
        replies, requests = stream(channel, ingest_pb2.Hello(origin=wire.origin(name, name)))
        assert next(replies).HasField("welcome")
        keys.run(change[0], name, *change[1:])
        with pytest.raises(grpc.RpcError) as caught:
            next(replies)
        requests.put(None)
    assert caught.value.code().name == code


def test_mutual_tls_and_what_each_mistake_is_called(tmp_path, keys, address):
    mutual = Keys(tmp_path / "keys", "--mutual-tls")
    good = replace(mutual.secrets("viewer"), token=None)
    ca = (mutual.folder / "authority" / "ca-1.pem").read_bytes()

    def showing(pair):
        return replace(good, certificate=pair, key=pair)

    with collector(tmp_path / "data", credentials=str(mutual.collector)) as strict:
        assert outcome(strict, good)[0] == "OK"
        assert outcome(strict, good, "StartRun")[0] == DENIED
        for secrets, said in [
            (Secrets(), "it speaks TLS; give --credentials"),
            (keys.secrets("viewer"), "its certificate is not from the CA given here"),
            (replace(mutual.secrets("viewer"), certificate=None, key=None), "wants a client cert"),
            (showing(keys.secrets("viewer").certificate), "did not accept the client certificate"),
            (showing(authority.issue(ca, "viewer", -0.5)), "the client certificate expired on"),
            (showing(authority.issue(ca, "viewer", 1)), "certificate is unknown or revoked"),
        ]:
            assert said in outcome(strict, secrets)[1]
        for days, host, said in [(-0.5, "127.0.0.1", "has expired"), (1, "x", "not for the name")]:
            (mutual.collector / "server.pem").write_bytes(authority.issue(ca, "c", days, [host]))
            assert said in outcome(strict, good)[1]


def test_tokens_work_without_tls_on_loopback(tmp_path, keys):
    viewer = keys.secrets("viewer")
    with collector(tmp_path, identities_file=str(keys.collector / "identities.json")) as plain:
        assert outcome(plain, Secrets(token=viewer.token))[0] == "OK"
        assert outcome(plain, Secrets()) == (UNKNOWN, "it needs a token, and none was given")
        assert "does not speak TLS" in outcome(plain, viewer)[1]


def test_certificates_from_another_ca_are_known_by_common_name(tmp_path):
    made = make_certificate(tmp_path / "ca")
    entry = Entry(name="site", role="viewer", common_name="test-server")
    (tmp_path / "identities.json").write_bytes(encode_identities([entry]))
    pair = {"cert_file": str(made.cert_file), "key_file": str(made.key_file)}
    settings = {
        "client_ca_file": str(made.ca_file),
        "identities_file": f"{tmp_path}/identities.json",
    }
    secrets = Credentials(ca_file=str(made.ca_file), **pair).read()
    with collector(tmp_path / "data", **pair, **settings) as address:
        assert outcome(address, secrets)[0] == "OK"
        assert outcome(address, secrets, "StartRun")[0] == DENIED


def test_openssl_accepts_each_certificate_for_its_own_purpose_only(keys):
    def verifies(purpose, pair, *options):
        command = [program("openssl", "openssl"), "verify", "-x509_strict", "-purpose", purpose]
        command += ["-CAfile", keys.collector / "ca.pem", *options, pair]
        return subprocess.run(command, capture_output=True).returncode == 0

    server, client = keys.collector / "server.pem", keys.of("n1") / "client.pem"
    assert verifies("sslserver", server, "-verify_hostname", "head.example")
    assert verifies("sslclient", client)
    assert not verifies("sslserver", client)
    assert not verifies("sslclient", server)


def test_old_and_new_both_work_until_the_old_are_retired(tmp_path):
    keys = Keys(tmp_path / "keys", "--mutual-tls")
    with collector(tmp_path / "data", credentials=str(keys.collector)) as address:

        def works(secrets):
            ways = secrets, replace(secrets, token=None)
            return [outcome(address, each)[0] == "OK" for each in ways]

        first = keys.secrets("viewer")
        keys.run("rotate ca")
        assert "old CA is still in use" in keys.run("retire")
        second = keys.secrets("viewer")
        assert works(first) == works(second) == [True, True]
        keys.run("rotate certificates")
        keys.run("rotate tokens")
        third = keys.secrets("viewer")
        assert works(second) == works(third) == [True, True]
        keys.run("retire")
        assert works(keys.secrets("viewer")) == [True, True]
        assert works(second) == [False, False]
        assert outcome(address, replace(third, token=first.token))[0] == UNKNOWN
