"""The mirror from a store to the real InfluxDB and VictoriaMetrics."""

import asyncio
import itertools
import re
import signal
import time
import tomllib
from contextlib import closing
from email.utils import formatdate

import msgspec
import numpy as np
import pytest

from joulemesh_collector.model.system import System
from joulemesh_collector.pipeline.clocks.timebase import Line
from joulemesh_collector.pipeline.mirror.rounds import Mirror
from joulemesh_collector.pipeline.mirror.settings import MirrorConfig
from joulemesh_collector.pipeline.runs.run_registry import RunBook
from joulemesh_collector.pipeline.storage.compaction import compact
from joulemesh_collector.pipeline.storage.outlook import Limits
from joulemesh_collector.pipeline.storage.retention import prune
from joulemesh_collector.service.config import CollectorConfig
from joulemesh_collector.service.jobs import mirroring
from joulemesh_collector.service.jobs.background import in_background
from joulemesh_collector.store import open_store
from joulemesh_collector.store.location import servers_at
from joulemesh_proto import settings
from joulemesh_proto.errors import InputError, JoulemeshError
from joulemesh_proto.v1 import ingest_pb2, runs_pb2
from peers.builders import wire
from peers.builders.calibrations import cited
from peers.builders.certificates import make_certificate
from peers.builders.recordings import AgentLife, HandClock, counter, gpu, ns, power
from peers.hardware.numbered import Numbered
from peers.needs import REPOSITORY
from peers.servers.clickhouse import ClickHouse
from peers.servers.cluster import Cluster, wait_for, write_toml
from peers.servers.delivery import opened
from peers.servers.influxdb import Influx, Victoria, front
from peers.truth import fleet

RAMP = {power(): lambda t: 100 + 2 * t}
ODD = ["a b,c=d", "end\\", 'say "x', "two\nlines", "100%", "%5C", "ü\\ é"]
ODD_STORED = ["a b,c=d", "end%5C", "say %22x", "two%0Alines", "100%", "%255C", "ü%5C é"]
_numbers = itertools.count()


def ramp_j(start, end):
    return 100 * (end - start) + end**2 - start**2


@pytest.fixture(scope="module")
def influx(tmp_path_factory):
    with Influx(tmp_path_factory.mktemp("influx")) as server:
        yield server


class Rig:
    def __init__(self, store, folder, influx):
        self.store, self.folder, self.influx = store, folder, influx
        self.book = RunBook(store, Line(store, HandClock(-10_000)))
        self.database = f"db{next(_numbers)}"
        influx.query(f"CREATE DATABASE {self.database}")

    def config(self, **keys):
        defaults = {"url": self.influx.url, "database": self.database, "readings": "raw"}
        return MirrorConfig(**defaults | keys)

    def mirror(self, devices=(), **keys):
        config, system = self.config(**keys), msgspec.convert({"device": devices}, System)
        return closing(Mirror(self.store, config, system, config.cursor_file(self.folder)))

    def drain(self, now_s=10_000, **keys):
        """With a new mirror, as after a restart. Returns the warnings."""
        with self.mirror(**keys) as mirror:
            return drained(mirror, now_s)

    def rows(self, text):
        return self.influx.query(text, self.database)

    def values(self):
        return [row["value"] for row in self.rows("SELECT value FROM joulemesh_reading")]

    def joules(self):
        return self.rows("SELECT sum(power_w) * 10 AS j FROM joulemesh_power")[0]["j"]

    def run(self, devices=("n1",), name="job", end_s=100):
        run = {"name": name, "devices": devices}
        request = runs_pb2.AddRunRequest(
            run=run, start_ns=ns(0), end_ns=ns(end_s), work={"tokens": 4e4}
        )
        return self.book.add(request).id


def drained(mirror, now_s=10_000):
    warnings = []
    while True:
        outcome = mirror.advance(ns(now_s))
        assert outcome.failure is None
        warnings += outcome.warnings
        if not outcome.behind:
            return warnings


@pytest.fixture
def rig(tmp_path, influx):
    with closing(open_store(tmp_path)) as store:
        yield Rig(store, tmp_path, influx)


def ramp(first, last):
    return [100 + 2 * t for t in range(first, last + 1)]


def test_readings_arrive_once_and_aligned_across_restarts_and_compaction(rig):
    life = AgentLife(rig.store, wall_error_s=-3600)
    for first in range(0, 700, 50):
        life.send(RAMP, first, first + 49)
        if first in (50, 100, 250):
            rig.drain()
        compact(rig.store, 120)
    life.send(RAMP, 700, 700, final=True)
    assert rig.drain() == []
    rows = rig.rows("SELECT value FROM joulemesh_reading")
    assert [row["value"] for row in rows] == ramp(0, 700)
    assert max(abs(row["time"] - ns(t)) for t, row in enumerate(rows)) < 1000
    assert rig.joules() == pytest.approx(ramp_j(0, 700))


def test_readings_that_no_exchange_places_follow_their_wall_clock_once_it_is_set(rig):
    life = AgentLife(rig.store, pings=False, wall_error_s=-86_400)
    life.send(RAMP, 0, 299)
    for first, error_s in (300, 5), (600, 0):
        clock_set = {"clock_ns": life.stamp(first), "wall_ns": ns(first + error_s)}
        life.send(RAMP, first, first + 299, wall_pairs=[clock_set], final=not error_s)
    rig.drain()
    time_of = {row["value"]: row["time"] for row in rig.rows("SELECT value FROM joulemesh_reading")}
    assert [time_of[value] for value in ramp(610, 899)] == [ns(t) for t in range(610, 900)]


def test_means_keep_the_energy_and_a_gap_has_none(rig):
    def burst(t):
        return np.where(t % 10 == 3, 1100, 100)

    curves = {power(): burst, gpu(0, counts=True): lambda t: 1e6 + 50 * t}
    life = AgentLife(rig.store)
    life.send(curves, 0, 40)
    life.send(curves, 75, 100, final=True)
    rig.drain(readings="means")
    rows = rig.rows("SELECT * FROM joulemesh_mean WHERE channel = 'bmc'")
    assert [(row["time"], row["coverage"]) for row in rows] == [
        (ns(t), 0.5 if t == 70 else 1) for t in (0, 10, 20, 30, 70, 80, 90)
    ]
    assert [row["mean"] for row in rows if row["coverage"] == 1] == pytest.approx([200] * 6, 1e-3)
    rates = rig.rows("SELECT mean FROM joulemesh_mean WHERE channel = 'gpu0'")
    assert [row["mean"] for row in rates] == pytest.approx([50] * 7)
    assert rig.values() == []


def test_the_sum_counts_nothing_twice_as_outer_meters_deliver_late(rig):
    rack = [{"name": "rack1", "contains": "n[1-2]"}]
    for name in ("n1", "n2"):
        parts = {gpu(index, device=name): 300 for index in (0, 1)}
        parts |= {gpu(0, counts=True, device=name): lambda t: 1e6 + 300 * t}
        parts |= {power(boundary="dc", device=name): 900}
        AgentLife(rig.store, name).send(parts, 0, 100, final=True)
    rig.drain(devices=rack)
    assert rig.joules() == pytest.approx(2 * 900 * 100)
    feeds = {power(f"pdu.{feed}", meter="pdu", feed=feed): 500 for feed in "ab"}
    AgentLife(rig.store, "pdu").send(feeds, 0, 100, final=True, roles={"n1": "storage"})
    rig.drain(devices=rack)
    assert rig.joules() == pytest.approx((1000 + 900) * 100)
    AgentLife(rig.store, "busbar").send({power(device="rack1"): 2100}, 0, 100, final=True)
    AgentLife(rig.store, "n1", run_id="embedded").send(RAMP, 0, 100, final=True)
    rig.drain(devices=rack)
    assert rig.joules() == pytest.approx(2100 * 100)
    own = rig.rows("SELECT mean(own_w) FROM joulemesh_power GROUP BY device")
    assert {row["device"]: row["mean"] for row in own} == {"n1": 1000, "n2": 900, "rack1": 2100}


def in_rounds(rig, life, curves, first_s, last_s, seed, **keys):
    """Batches of 1 to 90 s, each followed by a round of a new mirror and at times by compaction."""
    random = np.random.default_rng(seed)
    while first_s <= last_s:
        until_s = min(last_s, first_s + int(random.integers(90)))
        life.send(curves, first_s, until_s, final=until_s == last_s)
        rig.drain(**{"readings": "means"} | keys)
        compact(rig.store, int(random.integers(50, 500)))
        first_s = until_s + 1


def coarse(watts, step_j=360_000):
    return lambda t: 1e9 + step_j * np.floor(watts * t / step_j)


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("total_j", "watts"),
    [
        (coarse(6000), 6000),
        (coarse(1200), 1200),
        pytest.param(coarse(400), 400, marks=pytest.mark.slow),
        (lambda t: 1e9 + 6000 * 15 * (t // 15), 6000),
    ],
    ids=["a move a minute", "in 5 minutes", "in 15 minutes", "refreshed every 15 s"],
)
def test_a_counters_steps_do_not_depend_on_the_rounds(rig, total_j, watts, seed):
    in_rounds(rig, AgentLife(rig.store), {counter(): total_j}, 0, 1800, seed)
    for field, measurement in ("power_w", "joulemesh_power"), ("mean", "joulemesh_mean"):
        rows = rig.rows(f"SELECT {field} FROM {measurement}")
        assert [row[field] for row in rows] == pytest.approx([watts] * 180)


@pytest.mark.parametrize("down_s", [25, 140, 500])
@pytest.mark.parametrize(
    "curves", [RAMP, {counter(): lambda t: 1e6 + ramp_j(0, t)}], ids=["power", "counter"]
)
def test_steps_add_up_to_the_report_across_an_agents_restart(rig, curves, down_s):
    in_rounds(rig, AgentLife(rig.store), curves, 0, 203, down_s)
    in_rounds(rig, AgentLife(rig.store), curves, 203 + down_s, 900, down_s)
    rig.run(end_s=900)
    rig.drain()
    (run,) = rig.rows("SELECT total_j FROM joulemesh_run")
    assert rig.joules() == pytest.approx(run["total_j"]) == ramp_j(0, 900)
    (measured,) = rig.rows("SELECT sum(coverage) FROM joulemesh_power")
    assert 10 * measured["sum"] == pytest.approx(900 - down_s)


@pytest.mark.parametrize(
    ("curves", "seconds"),
    [({power(): 500}, 200), ({counter(): lambda t: 1e6 + 500 * t}, 3100)],
    ids=["power", "counter"],
)
def test_only_a_counter_tells_what_a_long_absence_took(rig, curves, seconds):
    in_rounds(rig, AgentLife(rig.store), curves, 0, 100, 1)
    in_rounds(rig, AgentLife(rig.store), curves, 3000, 3100, 1)
    assert rig.joules() == pytest.approx(500 * seconds)


@pytest.mark.parametrize("late", [pytest.param("n1", marks=pytest.mark.slow), "rack1"])
def test_a_backlog_beside_a_racks_coarse_counter_counts_nothing_twice(rig, late):
    rack = [{"name": "rack1", "contains": "n1"}]
    meters = {"n1": {power(): 350}, "rack1": {counter(device="rack1"): coarse(400)}}
    for name in sorted(meters, key=lambda name: name == late):
        in_rounds(rig, AgentLife(rig.store, name), meters[name], 0, 1800, 3, devices=rack)
    assert rig.joules() == pytest.approx(400 * 1800)


def test_steps_in_which_only_the_gpus_were_read_are_mended_when_the_bmc_is_back(rig):
    def load(t):
        return 400 + 200 * np.sin(t / 20)

    node, poller = AgentLife(rig.store), AgentLife(rig.store, "poller")
    for first in range(0, 600, 30):
        last = first + 29 + (first == 570)
        node.send({gpu(0): load}, first, last, final=last == 600)
        if not 200 < first < 400:
            poller.send({power(): lambda t: 300 + load(t)}, first, last, final=last == 600)
        rig.drain(readings="none")
    rig.run(end_s=600)
    rig.drain(readings="none")
    (run,) = rig.rows("SELECT total_j FROM joulemesh_run")
    assert rig.joules() == pytest.approx(run["total_j"], 1e-3)
    assert rig.joules() == pytest.approx(700 * 600 + 4000 * (1 - np.cos(30)), 1e-3)


def test_steps_are_corrected_by_a_cited_calibration(rig):
    devices = [{"name": "n1"} | cited()]
    in_rounds(rig, AgentLife(rig.store), RAMP, 0, 400, 1, devices=devices)
    assert rig.joules() == pytest.approx(1.1 * ramp_j(0, 400) + 50 * 400)


@pytest.mark.parametrize("with_bmc", [True, False])
def test_a_training_nodes_steps_add_up_to_its_report(rig, with_bmc):
    random, channels = np.random.default_rng(1), fleet.sources("n1", with_bmc=with_bmc)
    packed = fleet.packed(fleet.tables(channels, -80, 250, random), channels)
    fleet.put(rig.store, "n1", channels, *packed, random)
    rig.run(end_s=200)
    for now_s in range(0, 270, 37):
        rig.drain(now_s, readings="means")
    during = f"time >= {ns(0)} AND time < {ns(200)}"
    (run,) = rig.rows("SELECT total_j FROM joulemesh_run")
    (steps,) = rig.rows(f"SELECT sum(power_w) FROM joulemesh_power WHERE {during}")
    assert 10 * steps["sum"] == pytest.approx(run["total_j"], 5e-4)
    means = rig.rows(f"SELECT mean FROM joulemesh_mean WHERE {during} AND channel = 'gpu7.power'")
    true_w = np.diff(fleet.gpu_j(np.arange(0, 201, 10))) / 10
    assert [row["mean"] for row in means] == pytest.approx(true_w, 0.01)


def test_a_frozen_meter_gives_no_points(rig):
    def load(t):
        return np.where(t < 150, 300, 700) + t % 7

    curves = {power(): lambda t: np.where(t < 100, load(t) + 200, 500), gpu(0): load}
    AgentLife(rig.store).send(curves, 0, 290, final=True)
    rig.drain(readings="none")
    rows = rig.rows("SELECT power_w, whole FROM joulemesh_power")
    assert rows
    assert [row for row in rows if row["whole"] and row["time"] > ns(100)] == []


def test_a_step_waits_for_meters_that_deliver_a_little_later(rig):
    rack, sent = [{"name": "rack1", "contains": "n1"}], []
    node, busbar = AgentLife(rig.store), AgentLife(rig.store, "busbar")
    with front(rig.influx, sent.append) as url, rig.mirror(rack, url=url) as mirror:
        for now_s in range(10, 110, 10):
            node.send({power(): 900}, now_s - 10, now_s - 1)
            busbar.send({power(device="rack1"): 1000}, now_s - 19, now_s - 10)
            drained(mirror, now_s)
    assert set(re.findall(rb"device=n1,role=node power_w=(\d+)", b"".join(sent))) == {b"0"}
    rows = rig.rows(f"SELECT power_w FROM joulemesh_power WHERE time >= {ns(0)} AND role = 'rack'")
    assert [row["power_w"] for row in rows] == [1000] * 8


def test_a_resend_after_a_crash_doubles_nothing_though_the_clock_fit_has_moved(rig):
    life = AgentLife(rig.store, pings=False, wall_error_s=0.25)
    life.send(RAMP, 0, 50)

    def unanswered(body):
        rig.influx.write(rig.database, [body.decode()])
        return 502, {}, b""

    with front(rig.influx, unanswered) as url, rig.mirror(url=url) as mirror:
        assert "HTTP 502" in mirror.advance(ns(100)).failure
    assert rig.values() == ramp(0, 49)
    at = life.stamp(51)
    exact = ingest_pb2.Exchange(sent_ns=at, received_ns=ns(51), answered_ns=ns(51), returned_ns=at)
    life.send(RAMP, 51, 100, exchanges=[exact], final=True)
    rig.drain()
    assert rig.values() == ramp(0, 100)


def test_a_killed_agents_last_readings_follow_when_it_starts_again(rig):
    AgentLife(rig.store).send(RAMP, 0, 50)
    rig.drain()
    assert rig.values() == ramp(0, 49)
    AgentLife(rig.store).send(RAMP, 52, 100, final=True)
    rig.drain()
    assert rig.values() == ramp(0, 50) + ramp(52, 100)
    assert rig.joules() == pytest.approx(ramp_j(0, 100))


def long_life(rig):
    life = AgentLife(rig.store)
    life.send(RAMP, 0, 99)
    rig.drain()
    for first in range(100, 3000, 100):
        life.send(RAMP, first, first + 99, final=first == 2900)


def test_retention_by_age_waits_for_the_mirror(rig):
    long_life(rig)

    def pruned():
        days = mirroring.days_to_keep(rig.store, ns(10**6), 1, rig.config(), rig.folder)
        return prune(rig.store, ns(10**6), Limits(days)).thinned

    assert pruned() == 0
    assert rig.drain() == []
    assert rig.values() == ramp(0, 2999)
    assert pruned() > 20


def test_readings_that_the_size_limit_took_are_told_of(rig):
    long_life(rig)
    prune(rig.store, ns(3000), Limits(gb=1e-9))
    assert "removed some readings before they were sent (n1)" in rig.drain()[0]
    assert rig.values()[-600:] == ramp(2400, 2999)


def test_a_result_is_written_incomplete_and_then_replaced(rig):
    life = AgentLife(rig.store)
    life.send(RAMP, -5, 50)
    run_id = rig.run(name='my "job", 1')
    rig.drain(now_s=110)
    assert rig.rows("SELECT * FROM joulemesh_run") == []
    rig.drain(now_s=200)
    assert [row["complete"] for row in rig.rows("SELECT * FROM joulemesh_run")] == [False]
    life.send(RAMP, 51, 105)
    rig.drain()
    (row,) = rig.rows("SELECT * FROM joulemesh_run")
    assert (row["id"], row["run"], row["time"]) == (run_id, "my %22job%22, 1", ns(100))
    assert (row["complete"], row["side"], row["work_tokens"]) == (True, "wall", 4e4)
    assert (row["total_j"], row["tokens_per_joule"]) == pytest.approx((20_000, 2))


@pytest.mark.slow
def test_a_store_in_clickhouse_is_mirrored_too(influx, tmp_path):
    with ClickHouse(tmp_path) as servers, closing(open_store(servers_at(servers.url()))) as store:
        rig = Rig(store, tmp_path, influx)
        with pytest.raises(InputError, match="needs `cursor_dir`"):
            mirroring.check(rig.config(), servers_at(servers.url()))
        AgentLife(store).send(RAMP, 0, 50)
        run_id = rig.run()
        rig.drain()
        AgentLife(store).send(RAMP, 51, 100, final=True)
        compact(store, 20)
        rig.drain()
        assert rig.values() == ramp(0, 100)
        assert rig.joules() == pytest.approx(20_000)
        # However many runs have come since, a late mark is seen.
        for number in range(33):
            rig.book.start(
                runs_pb2.StartRunRequest(run={"name": "b", "devices": [f"x{number}"]}), 0
            )
        rig.drain()
        work = runs_pb2.MarkRunRequest(run=run_id, work={"amounts": {"samples": 5}})
        rig.book.mark(work, ns(100))
        rig.drain()
        (row,) = rig.rows("SELECT total_j, work_samples FROM joulemesh_run")
        assert (row["total_j"], row["work_samples"]) == pytest.approx((20_000, 5))


def send_odd_names(rig):
    curves = {power(name, device=name): 100 + index for index, name in enumerate(ODD)}
    AgentLife(rig.store).send(curves, 0, 20, final=True)


def test_odd_names_stay_apart(rig):
    send_odd_names(rig)
    assert rig.drain() == []
    rows = rig.rows("SELECT mean(value) FROM joulemesh_reading GROUP BY device, channel")
    assert {(row["device"], row["channel"]): row["mean"] for row in rows} == {
        (name, name): 100 + index for index, name in enumerate(ODD_STORED)
    }


def test_the_v2_api_on_victoria_metrics(rig, tmp_path_factory):
    send_odd_names(rig)
    AgentLife(rig.store, "other").send(RAMP | {counter(): lambda t: ramp_j(-5, t)}, -5, 105)
    rig.run()
    with Victoria(tmp_path_factory.mktemp("victoria")) as server:
        keys = {"url": server.url, "database": None, "bucket": "b", "org": "o"}
        assert rig.drain(**keys) == []
        rig.config(**keys).cursor_file(rig.folder).unlink()
        rig.drain(**keys)
        total = wait_for(lambda: server.export("joulemesh_run_total_j"), "the run")
        found = {s["metric"]["device"]: s for s in server.export("joulemesh_power_power_w")}
    assert total[0]["values"] == pytest.approx([20_000])
    assert found.pop("n1")["values"][1:] == pytest.approx([110 + 20 * i for i in range(10)], 1e-3)
    assert {name: series["values"] for name, series in found.items()} == {
        name: [100 + index] * 2 for index, name in enumerate(ODD_STORED)
    }


def test_a_point_that_the_real_server_rejects_holds_nothing_up(rig):
    rig.influx.write(rig.database, [f'joulemesh_power power_w="text" {ns(0)}'])
    AgentLife(rig.store).send(RAMP, 0, 100, final=True)
    (warning,) = rig.drain()
    assert "field type conflict" in warning
    assert rig.values() == ramp(0, 100)


@pytest.mark.parametrize(
    ("rule", "lost"),
    [
        (lambda body: (400, {}, b'{"message": "no"}') if b"value=140 " in body else None, [140]),
        (lambda body: (413, {}, b"") if len(body) > 3000 else None, []),
    ],
    ids=["one bad point", "too large"],
)
def test_a_refused_request_is_split(rig, rule, lost):
    AgentLife(rig.store).send(RAMP, 0, 100, final=True)
    with front(rig.influx, rule) as url:
        assert len(rig.drain(url=url)) == len(lost)
    assert rig.values() == [value for value in ramp(0, 100) if value not in lost]


def test_a_server_that_takes_nothing_loses_nothing(rig):
    AgentLife(rig.store).send(RAMP, 0, 100, final=True)
    answer = None
    with front(rig.influx, lambda _: answer) as url, rig.mirror(url=url) as mirror:
        for status, headers, wait_s in [
            (429, {"Retry-After": "7"}, 7),
            (503, {"Retry-After": formatdate(time.time() + 2000, usegmt=True)}, 2000),
            (429, {"Retry-After": "soon"}, None),
            (307, {"Location": f"{rig.influx.url}/write?db={rig.database}"}, None),
            (401, {}, None),
            (400, {}, None),
        ]:
            answer = status, headers, b"<html>"
            outcome = mirror.advance(ns(1000))
            assert f"HTTP {status}" in outcome.failure
            assert (outcome.wait_s, outcome.warnings) == (
                wait_s and pytest.approx(wait_s, 0.05),
                [],
            )
        assert rig.values() == []
        answer = None
        assert drained(mirror) == []
    assert rig.values() == ramp(0, 100)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"bucket": "b"}, "either `database`"),
        ({"org": "o"}, "`org` goes with"),
        ({"url": "http://me:secret@127.0.0.1:1"}, "takes no user"),
        ({"url": "127.0.0.1:8086"}, "needs a scheme"),
        ({"url": "http://influx.invalid", "token_env": "PATH"}, "unencrypted"),
        ({"token_file": "/no/such"}, "cannot read the InfluxDB token"),
        ({"ca_file": "/no/such"}, "ca_file"),
    ],
)
def test_bad_settings_are_refused_at_the_start(tmp_path, keys, words):
    table = {"influxdb": {"url": "http://127.0.0.1:1", "database": "d"} | keys}
    with pytest.raises(InputError, match=words) as caught:
        mirroring.check(settings.convert(table, CollectorConfig, "f").influxdb, tmp_path)
    assert "secret" not in str(caught.value)


def test_the_servers_certificate_is_checked(rig):
    AgentLife(rig.store).send(RAMP, 0, 20, final=True)
    certificate = make_certificate(rig.folder / "tls")
    with front(rig.influx, lambda _: None, certificate) as url:
        with rig.mirror(url=url) as mirror:
            assert "certificate verify failed" in mirror.advance(ns(1000)).failure
        rig.drain(url=url, ca_file=str(certificate.ca_file))
    assert rig.values() == ramp(0, 20)


@pytest.mark.slow
def test_the_service_stays_away_as_long_as_it_is_asked_to(rig, caplog):
    AgentLife(rig.store).send(RAMP, -(10**8), 20 - 10**8, final=True)
    asked_s = []

    def busy_once(_):
        asked_s.append(time.monotonic())
        return (429, {"Retry-After": "1.5"}, b"") if len(asked_s) == 1 else None

    async def serve(url):
        config = rig.config(url=url, interval_s=0.05)
        async with in_background(mirroring.keep_mirroring(config, System(), rig.folder)):
            await asyncio.to_thread(wait_for, rig.values, "points", 60)

    with front(rig.influx, busy_once) as url:
        asyncio.run(serve(url))
    assert asked_s[1] - asked_s[0] >= 1.5
    assert "HTTP 429" in caplog.text


def test_a_damaged_cursor_is_not_taken_for_a_new_start(rig):
    rig.config().cursor_file(rig.folder).write_text('{"sent": ')
    with pytest.raises(JoulemeshError, match="cannot read the InfluxDB mirror's cursor"):
        mirroring.check(rig.config(), rig.folder)


def test_the_manual_lists_every_key():
    page = (REPOSITORY / "docs" / "influxdb.md").read_text()
    assert [key for key in MirrorConfig.__struct_fields__ if f"`{key}`" not in page] == []
    sample = tomllib.loads(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    assert settings.convert(sample, CollectorConfig, "the sample").influxdb.database == "power"


@pytest.mark.slow
def test_a_real_collector_through_an_outage_and_a_kill(tmp_path):
    server = Influx(tmp_path, "auth-enabled = true")
    (tmp_path / "token").write_text("me:pass word\n")
    table = {"url": server.url, "database": "d", "readings": "raw", "interval_s": 0.1, "step_s": 1}
    table |= {"token_file": str(tmp_path / "token"), "delay_s": 0.5}
    # No compaction, since the check of what is stored reads only batches.
    config = write_toml(tmp_path / "c.toml", upkeep_s=3600, influxdb=table)

    def mirrored():
        rows = server.query("SELECT value FROM joulemesh_reading WHERE channel = 'm/n'", "d")
        return [row["value"] for row in rows]

    with Cluster(tmp_path) as cluster:
        meter = Numbered(tmp_path, "m", cluster.data_dir)
        cluster.collector.stop()
        with server:
            server.query("CREATE USER me WITH PASSWORD 'pass word' WITH ALL PRIVILEGES")
            server.login = b"me:pass word"
            server.query("CREATE DATABASE d")
            cluster.start_collector("--config", config)
            agent = cluster.agent("n1", [meter.table()], batch_s=0.2)
            wait_for(mirrored, "the first points")
            cluster.call("runs", "start", "job", "--nodes", "n1")
        cluster.collector.await_log("The points wait in the store")
        assert meter.catch_up() == []
        cluster.collector.stop(signal.SIGKILL)
        cluster.start_collector("--config", config)
        cluster.call("runs", "stop", "job")
        report = cluster.json("report", "job")["runs"][0]
        agent.stop()
        with server:
            (run,) = wait_for(
                lambda: server.query("SELECT * FROM joulemesh_run", "d"), "the run", 60
            )
            with opened(cluster.data_dir) as store:
                (stream,) = store.all_streams()
                batches = list(store.batches(stream.key, *wire.EVER))
                pairs = wire.series(batches, store.layouts(stream.key))["m/n"]
            expected = [value for _, value in pairs if value]
            wait_for(lambda: len(mirrored()) >= len(expected), "the last points")
            assert mirrored() == pytest.approx(expected)
        assert run["total_j"] == pytest.approx(report["energy"]["total_j"], 1e-3)
        assert cluster.collector.stop() == 0
        assert "pass word" not in cluster.collector.log.read_text()
