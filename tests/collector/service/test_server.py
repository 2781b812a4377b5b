"""The collector's listener, its run service and its report processes."""

import asyncio
import json
import multiprocessing
import os
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from joulemesh_agent.config import AgentConfig
from joulemesh_agent.daemon import running_agent
from joulemesh_collector.service.jobs.workers import Workers
from joulemesh_proto import transport
from joulemesh_proto.clock import Clock
from joulemesh_proto.errors import InputError, JoulemeshError
from joulemesh_proto.v1 import marks_pb2, runs_pb2, runs_pb2_grpc
from peers import stuck_report
from peers.servers.delivery import Scripted, channel, collector, opened, until

RUN = marks_pb2.RunOpened(name="job", devices=["n1"])


@pytest.fixture
def address(tmp_path):
    with collector(tmp_path) as address:
        yield address


@pytest.fixture
def connection(address):
    with transport.connect(address) as connection:
        yield connection


def test_health_and_reflection(connection):
    services = ["joulemesh.v1.IngestService", "joulemesh.v1.RunService"]
    for service in "", *services:
        request = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(connection).Check(request)
        assert reply.status == reply.SERVING
    reflected = ProtoReflectionDescriptorDatabase(connection)
    assert set(services) < set(reflected.get_services())
    [described] = reflected.FindFileContainingSymbol(services[0]).service
    assert [method.name for method in described.method] == ["Stream"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_second_collector_cannot_have_the_port(address, tmp_path, host):
    taken = address.replace("127.0.0.1", host)
    said = f"^cannot listen on {taken}: Address already in use$"
    with pytest.raises(JoulemeshError, match=said), collector(tmp_path / "other", taken):
        pass


def test_a_name_is_taken_if_any_of_its_addresses_is(address, tmp_path, monkeypatch):
    port = transport.split_address(address)[1]
    found = [(socket.AF_INET, 0, 0, "", ("127.0.0.1", each)) for each in (0, port)]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    with pytest.raises(JoulemeshError, match="already in use"), collector(tmp_path / "b", address):
        pass


def test_a_second_collector_cannot_have_the_folder(address, tmp_path):
    with pytest.raises(JoulemeshError, match="another collector is using"), collector(tmp_path):
        pass


def test_listening_beyond_loopback_needs_insecure(tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "is_loopback", lambda _: False)
    with pytest.raises(InputError, match="add --insecure"), collector(tmp_path / "new"):
        pass
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("method", "fields", "code", "said"),
    [
        ("StopRun", {"run": "nope"}, "NOT_FOUND", "'nope'"),
        ("StopRun", {"run": "x" * 100_000}, "NOT_FOUND", "no run has"),
        ("GetReport", {}, "NOT_FOUND", "no runs yet"),
        ("GetReport", {"wait_s": float("nan")}, "INVALID_ARGUMENT", "time to wait"),
        ("StartRun", {"run": {"name": "a"}}, "INVALID_ARGUMENT", "no devices"),
        ("AddRun", {"run": RUN, "end_ns": 2**63 - 1}, "INVALID_ARGUMENT", "must end after"),
    ],
)
def test_a_bad_call_gets_a_status_that_says_why(connection, method, fields, code, said):
    request = getattr(runs_pb2, f"{method}Request")(**fields)
    with pytest.raises(grpc.RpcError) as caught:
        getattr(runs_pb2_grpc.RunServiceStub(connection), method)(request)
    assert caught.value.code().name == code
    assert said in caught.value.details()


def test_a_report_waits_for_its_agent_and_outlives_its_process(address, connection, tmp_path):
    runs, others = runs_pb2_grpc.RunServiceStub(connection), set(multiprocessing.active_children())
    config = AgentConfig(node="n1", collector=address, spool_dir=str(tmp_path / "s"), batch_s=600)
    source = Scripted(lambda _: {channel(): 500})
    with running_agent(config, [source], Clock()), opened(tmp_path) as store:
        until(store.devices)
        runs.StartRun(runs_pb2.StartRunRequest(run=RUN))
        goal = len(source.edges) + 20
        until(lambda: len(source.edges) > goal)
        info = runs.StopRun(runs_pb2.StopRunRequest(run="job")).run
        request = runs_pb2.GetReportRequest(wait_s=20)
        [run] = json.loads(runs.GetReport(request).report_json)["runs"]
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        [again] = json.loads(runs.GetReport(request).report_json)["runs"]
    assert run["complete"]
    joules = 500 * (info.end_ns - info.start_ns) / 1e9
    assert run["energy"]["total_j"] == again["energy"]["total_j"] == pytest.approx(joules, rel=1e-4)


def test_a_long_report_does_not_hold_up_the_stop(tmp_path):
    async def abandon():
        workers = Workers(tmp_path)
        job = asyncio.create_task(workers.call(stuck_report.run, tmp_path))
        await asyncio.to_thread(until, lambda: list(tmp_path.glob("*.pid")))
        job.cancel()
        workers.close()

    asyncio.run(abandon())
    [started] = tmp_path.glob("*.pid")
    with pytest.raises(ProcessLookupError):
        os.kill(int(started.stem), 0)
