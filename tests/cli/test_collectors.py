"""Three real collectors with clocks of their own on a ClickHouse cluster, of which parts die."""

import signal
import time
from contextlib import ExitStack, closing

import pytest

from joulemesh.backend.local import LocalBackend
from joulemesh_agent.config import AgentConfig
from joulemesh_agent.daemon import running_agent
from joulemesh_agent.sources.simulated import SimulatedConfig
from joulemesh_collector.store.location import servers_at
from joulemesh_proto.clock import Clock
from joulemesh_proto.v1 import runs_pb2
from peers.hardware.numbered import Numbered
from peers.servers.clickhouse import ClickHouse
from peers.servers.cluster import wait_for, window
from peers.servers.collectors import Collectors
from peers.servers.delivery import collector, opened

pytestmark = pytest.mark.slow

WAVE = {"type": "simulated", "swing": 0.8, "period_s": 37.0, "interval_s": 0.05}
AGENT_OFFSETS_S = (2.5, -40.0, 0.0)


def patiently(condition, what):
    """Each look costs the servers a dozen queries."""
    wait_for(lambda: time.sleep(0.5) or condition(), what, 90)


def delivers_each_once(numbers):
    goal = numbers.produced() + 1
    patiently(lambda: max(numbers.stored(), default=0) >= goal, f"the number {goal}")
    return numbers.missing(goal) == []


def timed(call, request):
    before_s = time.time()
    call(request)
    return before_s, time.time()


def read_into_sqlite(stack, folder, curves):
    """Gives a function from a window to each device's joules, by one collector on a data folder."""
    address = stack.enter_context(collector(folder, upkeep_s=3600))
    tables = [curve | {"device": name} for name, curve in curves.items()]
    config = AgentConfig(collector=address, spool_dir=str(folder / "spool"), source=tables)
    stack.enter_context(running_agent(config, config.build_sources(), Clock()))

    def joules(start_s, end_s):
        edges = {"start_ns": round(start_s * 1e9), "end_ns": round(end_s * 1e9)}
        with closing(LocalBackend(folder)) as backend:
            backend.change(runs_pb2.AddRunRequest(run={"name": "job", "devices": curves}, **edges))
            [run] = backend.report(runs_pb2.GetReportRequest(wait_s=30)).runs
        assert run.complete
        return {device.name: device.energy_j for device in run.devices}

    return joules


def test_a_run_outlives_a_collector_and_a_replica_but_not_a_shard(tmp_path):
    with ExitStack() as stack:
        house = stack.enter_context(ClickHouse(tmp_path, replicas=[3, 1]))
        url = house.url()
        store = stack.enter_context(opened(servers_at(url)))
        site = stack.enter_context(Collectors(tmp_path, {"store": url, "chunk_ticks": 100}))
        names = [
            site.name_at(1, 2, fits=lambda name: store.home(name) == 0),
            site.name_at(0),
            site.name_at(2, fits=lambda name: store.home(name) == 1),
        ]
        curves = {name: WAVE | {"watts": 1000.0 * n} for n, name in enumerate(names, 1)}
        in_sqlite = read_into_sqlite(stack, tmp_path / "sqlite", curves)
        numbers = Numbered(tmp_path, "numbers", servers_at(url), "counter")
        agents = []
        for name, offset_s in zip(names, AGENT_OFFSETS_S, strict=True):
            # The wave follows the agent's wall clock, so its phase makes up for the offset.
            table = curves[name] | {"phase": -offset_s / WAVE["period_s"] % 1}
            more = [numbers.table() | {"device": "counter"}] * (name == names[0])
            settings = {"collector": site.addresses, "batch_s": 2, "clock_offset_s": offset_s}
            agents.append(site.agent(name, [table, *more], **settings))
        patiently(lambda: {*names, "counter"} <= store.devices().keys(), "the agents")

        # The run is opened by the collector that dies, whose wall clock is an hour ahead.
        with site.backend(1) as backend:
            job = runs_pb2.StartRunRequest(run={"name": "job", "devices": names})
            opening = timed(backend.change, job)
        assert delivers_each_once(numbers)
        site.running[1].stop(signal.SIGKILL)
        house.shards[0][0].kill()
        agents[0].await_log(f"the collector at {site.addresses[1]}")
        assert delivers_each_once(numbers)
        with site.backend(0, 1) as backend:
            ending = timed(backend.change, runs_pb2.StopRunRequest(run="job"))

        asked = ("report", "job", "--collector", f"{site.addresses[1]},{site.addresses[2]}")
        [run] = site.json(*asked, "--wait", "40s")["runs"]
        assert run["complete"], run["findings"]
        assert not [each for each in run["findings"] if "clock" in each["code"]]
        start_s, end_s = (site.true_s(1, edge) for edge in window(run))
        bound_s = max(device["clock_bound_s"] for device in run["devices"])
        assert bound_s < 0.5
        assert opening[0] - 0.001 <= start_s <= opening[1]
        assert ending[0] - 0.001 - bound_s <= end_s <= ending[1] + bound_s

        reference_j = in_sqlite(start_s, end_s)
        assert [device["name"] for device in run["devices"]] == names
        for device in run["devices"]:
            name, curve = device["name"], SimulatedConfig(**curves[device["name"]])
            true_j = curve.energy_j(start_s, end_s)
            # The run's line is 200 ppm fast, and its edges are written in milliseconds.
            within_j = 3e-4 * true_j + 1.8 * curve.watts * (0.002 + bound_s)
            assert device["energy_j"] == pytest.approx(true_j, abs=within_j)
            assert device["energy_j"] == pytest.approx(reference_j[name], abs=within_j)

        patiently(lambda: store.usage().chunks, "the collectors to compact")
        assert delivers_each_once(numbers)

        house.shards[1][0].kill()
        failed = site.call(*asked, "--wait", "0s", status=1)
        assert (failed.stdout, "cannot read shard 2" in failed.stderr) == ("", True)
        agents[2].await_log("cannot deliver to the collector")
        agents[2].await_log("shard 2")
