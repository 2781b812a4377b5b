"""Collectors that share a store, with their agents and callers, in this process."""

import socket
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

import pytest

from joulemesh.backend.remote import RemoteBackend
from joulemesh_agent import uplink
from joulemesh_agent.config import AgentConfig
from joulemesh_agent.daemon import running_agent
from joulemesh_collector.pipeline.clocks.peer_exchanges import is_tie
from joulemesh_collector.service.grpc.runs import RunService
from joulemesh_collector.store.interface import StoreError
from joulemesh_proto import collectors
from joulemesh_proto.clock import Clock
from joulemesh_proto.credentials import Credentials
from joulemesh_proto.errors import InputError, JoulemeshError
from joulemesh_proto.v1 import runs_pb2
from peers.builders import wire
from peers.builders.keys import Keys
from peers.needs import free_port
from peers.servers.collectors import sharing
from peers.servers.delivery import Scripted, channel, collector, opened, until

JOB = runs_pb2.StartRunRequest(run={"name": "job", "devices": ["n1"]})


@pytest.fixture(autouse=True)
def _machines_and_short_pauses(monkeypatch):
    """A machine that cannot tell its boot gives each collector an epoch of its own."""
    monkeypatch.setattr(Clock, "boot_id", lambda _: "")
    monkeypatch.setattr(uplink, "_FIRST_PAUSE_S", 0.02)
    monkeypatch.setattr(uplink, "_LONGEST_PAUSE_S", 0.05)


@pytest.fixture
def addresses():
    """In the order in which the agent n1 tries them."""
    return collectors.in_order_for("n1", [f"127.0.0.1:{free_port()}" for _ in range(2)])


@pytest.fixture
def serve(tmp_path, addresses):
    def start(number, **settings):
        folder = sharing(tmp_path / "store", tmp_path / str(number))
        return collector(folder, addresses[number], upkeep_s=3600, **settings)

    return start


@contextmanager
def agent(folder, addresses, source=None, **settings):
    source = source or Scripted()
    settings = {"spool_dir": str(folder), "batch_s": 0.05} | settings
    with running_agent(AgentConfig(node="n1", collector=addresses, **settings), [source], Clock()):
        yield source


def visited(tmp_path):
    """The collectors, in the order of their starts, of each clock exchange of the agents."""
    with opened(tmp_path / "store") as store:
        ids = [epoch.id for epoch in store.epochs()]
        streams = store.agent_streams("n1")
        return [ids.index(e.epoch) for s in streams for e in store.exchanges(s.key, *wire.EVER)]


def tied(tmp_path):
    with opened(tmp_path / "store") as store:
        return sum(is_tie(s.origin.agent) and s.cursor > 0 for s in store.all_streams())


def test_agents_spread_evenly_and_so_do_those_of_a_lost_collector():
    four = [f"c{number}:7450" for number in range(4)]
    orders = [collectors.in_order_for(f"n{number:04}", four) for number in range(2048)]
    assert orders[0] == collectors.in_order_for("n0000", four[::-1])
    assert all(450 < count < 575 for count in Counter(each[0] for each in orders).values())
    moved = Counter(each[1] for each in orders if each[0] == four[0])
    assert len(moved) == 3
    assert all(135 < count < 205 for count in moved.values())


def test_an_agent_fails_over_and_returns_with_each_reading_once(
    tmp_path, addresses, serve, monkeypatch
):
    monkeypatch.setattr(uplink, "_RETURN_S", 0.1)
    with ExitStack() as first, ExitStack() as rest:
        first.enter_context(serve(0))
        rest.enter_context(serve(1))
        with agent(tmp_path / "spool", addresses[::-1]) as source:
            until(lambda: visited(tmp_path) == [0])
            first.close()
            until(lambda: visited(tmp_path)[-1] == 1)
            rest.enter_context(serve(0))
            until(lambda: visited(tmp_path)[-1] == 2)
    with opened(tmp_path / "store") as store:
        [stream] = store.agent_streams("n1")
        batches = list(store.batches(stream.key, *wire.EVER))
        values = [value for _, value in wire.series(batches, store.layouts(stream.key))["wall"]]
        assert (stream.final, store.losses(stream.key)) == (True, [])
    assert values == list(range(1, len(values) + 1))
    assert len(source.edges) - len(values) in (0, 1)


def test_an_edge_reaches_the_agents_of_a_peer_under_tls(tmp_path, addresses, serve):
    keys = Keys(tmp_path / "keys")
    keys.run("add", "peer", "--role", "viewer")
    secured = {"credentials": str(keys.collector), "peers": tuple(addresses)}
    with pytest.raises(InputError, match="`peers` needs `peer_credentials`"), serve(0, **secured):
        pass
    secured["peer_credentials"] = str(keys.of("peer"))
    operator = Credentials(str(keys.of("operator")))
    steady = Scripted(lambda _: {channel(): 500})
    with (
        serve(0, **secured),
        serve(1, **secured),
        agent(tmp_path / "spool", addresses, steady, batch_s=600, credentials=str(keys.of("n1"))),
        closing(RemoteBackend(addresses[1], operator)) as backend,
    ):
        until(lambda: visited(tmp_path))
        backend.change(JOB)
        until(lambda: len(visited(tmp_path)) > 1 and tied(tmp_path) == 2)
        backend.change(runs_pb2.StopRunRequest(run="job"))
        [run] = backend.report(runs_pb2.GetReportRequest(wait_s=20)).runs
    assert (run.complete, set(visited(tmp_path))) == (True, {0})
    assert run.energy.total_j == pytest.approx(500 * run.duration_s)
    assert run.devices[0].clock_bound_s is not None


def test_a_peer_with_another_store_is_named_and_not_tied(tmp_path, addresses, serve, caplog):
    with collector(tmp_path / "other", addresses[1]), serve(0, peers=tuple(addresses)):
        until(lambda: f"{addresses[1]}: it has another store" in caplog.text)
    assert (tied(tmp_path), len(caplog.messages)) == (0, 1)


def test_a_second_agent_of_a_name_does_not_slip_in_elsewhere(tmp_path, addresses, serve, caplog):
    with serve(0), serve(1), agent(tmp_path / "spool", addresses):
        until(lambda: visited(tmp_path))
        with agent(tmp_path / "twin", addresses) as twin:
            until(lambda: "another agent called n1 is live" in caplog.text)
            reads = len(twin.edges)
            until(lambda: len(twin.edges) > reads + 30)
    assert set(visited(tmp_path)) == {0}


@pytest.mark.slow
def test_two_agents_of_a_name_on_two_collectors_count_once(tmp_path, addresses, serve):
    sources = [Scripted(lambda _: {channel(): 500}) for _ in addresses]
    with (
        serve(0, peers=tuple(addresses)),
        serve(1, peers=tuple(addresses)),
        agent(tmp_path / "spool", addresses[0], sources[0]),
        agent(tmp_path / "twin", addresses[1], sources[1]),
        closing(RemoteBackend(addresses[0])) as backend,
    ):
        until(lambda: set(visited(tmp_path)) == {0, 1} and tied(tmp_path))
        backend.change(JOB)
        reads = len(sources[0].edges)
        until(lambda: len(sources[0].edges) > reads + 30)
        backend.change(runs_pb2.StopRunRequest(run="job"))
        [run] = backend.report(runs_pb2.GetReportRequest(wait_s=20)).runs
    assert run.energy.total_j == pytest.approx(500 * run.duration_s)
    assert not run.complete
    assert ("duplicate_agent", "error") in [(each.code, each.severity) for each in run.findings]


def test_a_caller_passes_over_collectors_that_are_down_or_hang(addresses, serve):
    with socket.create_server(("127.0.0.1", 0)) as silent, serve(0):
        listed = f"127.0.0.1:{silent.getsockname()[1]}, {addresses[1]},{addresses[0]}"
        for _ in range(3):
            with closing(RemoteBackend(listed)) as backend:
                backend.change(JOB)
                runs = backend.runs(runs_pb2.ListRunsRequest())
    assert len(runs) == 3
    with (
        closing(RemoteBackend(",".join(addresses))) as backend,
        pytest.raises(JoulemeshError) as told,
    ):
        backend.runs(runs_pb2.ListRunsRequest())
    assert all(f"at {each}: connection refused" in str(told.value) for each in addresses)
    with pytest.raises(InputError, match="bad address ''"):
        RemoteBackend(f"{addresses[0]},")


def test_a_question_is_asked_again_but_a_mark_is_sent_once(addresses, serve, monkeypatch):
    def failing_once(name):
        real, failures = getattr(RunService, name), [StoreError("the reply got lost")]

        async def method(*arguments):
            result = await real(*arguments)
            if failures:
                raise failures.pop()
            return result

        monkeypatch.setattr(RunService, name, method)

    failing_once("StartRun")
    failing_once("with_totals")
    with serve(0), serve(1), closing(RemoteBackend(",".join(addresses))) as backend:
        with pytest.raises(JoulemeshError, match="got lost; it may have stored this first"):
            backend.change(JOB)
        assert [run.name for run in backend.runs(runs_pb2.ListRunsRequest(energy=True))] == ["job"]
