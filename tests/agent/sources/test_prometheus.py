"""The prometheus source on pages served over a socket: captured ones, and ones written here."""

import json
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from joulemesh_agent import sources
from joulemesh_agent.sources.base import SourceError
from joulemesh_agent.sources.prometheus import dcgm, tally
from joulemesh_agent.sources.prometheus import page as page_module
from joulemesh_collector.analysis.accounting.snapshot import whole_power_w
from joulemesh_collector.analysis.report.build import report_run
from joulemesh_proto.errors import InputError
from peers.builders import recordings
from peers.needs import shared_data
from peers.servers.cluster import joulemesh, write_toml
from peers.servers.exporters import PageServer

WATTS = "DCGM_FI_DEV_POWER_USAGE"
MILLIJOULES = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"


class Scraper:
    def __init__(self, server):
        self.server = server
        self.source = None

    def using(self, **keys):
        self.source = sources.build(self.server.source_table(**keys), "n1")
        return self

    def sample(self, *lines):
        self.server.page = "".join(f"{line}\n" for line in lines)
        return (self.source or self.using().source).read(edge=False)

    def __call__(self, *lines):
        return {c.name.partition("/")[2]: value for c, value in self.sample(*lines).items()}


@pytest.fixture
def scrape():
    with PageServer() as server:
        yield Scraper(server)


def row(metric, value, **labels):
    return metric + "{" + ",".join(f'{k}="{v}"' for k, v in labels.items()) + f"}} {value}"


def gpu(metric, value, **more):
    return row(metric, value, **{"gpu": 0, "UUID": "GPU-0abc", "modelName": "NVIDIA H100"} | more)


def whole_w(sample):
    return whole_power_w({c: [(0, v)] if v is not None else [] for c, v in sample.items()})


def traces(samples, at):
    channels = dict.fromkeys(channel for sample in samples for channel in sample)
    for channel in channels:
        read = [(t, s[channel]) for t, s in zip(at, samples, strict=True) if s.get(channel)]
        times, values = np.array(read, float).reshape(-1, 2).T
        yield recordings.trace(channel, values, times, source="prometheus of n1")


def test_the_node_exporter_capture(scrape):
    """scottchiefbaker/dool#32: a disk and what lies on it count once. powerstat#4: nor does core."""
    sample = scrape.sample(shared_data("sensors/prometheus/node-exporter.prom").read_text())
    values = {(c.boundary, c.part, c.label("direction")): v for c, v in sample.items()}
    assert {c.name: v for c, v in sample.items() if c.meters_energy} == {
        "prometheus/cpu0": 240422.366267
    }
    assert values["drive", "nvme0n1", "read"] == 2377714176
    assert values["network", "mlx4_0/1", "rx"] == 18527668
    assert values["filesystem", "192.168.1.1:/srv/test", "read"] == 1210214218
    drives = {key: value for key, value in values.items() if key[0] == "drive"}
    assert sum(v for key, v in drives.items() if key[2] == "read") == 538612786688
    assert sum(v for key, v in drives.items() if key[2] == "write") == 389597140480


def test_mig_slices_are_one_gpu(scrape):
    """NVIDIA/dcgm-exporter#257, guilbaults/slurm-job-exporter#55: not 210.8 W."""
    sample = scrape.sample(shared_data("sensors/prometheus/dcgm-a30-mig.prom").read_text())
    [(channel, watts)] = sample.items()
    assert 52.636 <= watts <= 52.746
    assert channel.part == channel.label("uuid") == "GPU-265c9814-6156-355b-e589-ff2064894f16"
    assert channel.label("index") == "0"
    assert channel.label("mig")


def test_a_gpu_listed_for_each_pod_is_not_doubled(scrape):
    """NVIDIA/dcgm-exporter#464 saw 100 W for 50 W, with no known cause. This is one way to it."""
    assert scrape(gpu(WATTS, 50, pod="a"), gpu(WATTS, 50, pod="b")) == {"gpu0.power": 50}


def test_dcgm_repeats_are_no_readings_and_millijoules_become_joules(scrape):
    """powerapi-ng/pyJoules#32: mixed units."""
    first, second = (
        [gpu(WATTS, 70), gpu(MILLIJOULES, 5000)],
        [gpu(WATTS, 70), gpu(MILLIJOULES, 9500)],
    )
    assert scrape(*first) == {"gpu0.power": 70, "gpu0": None}
    assert scrape(*first) == {"gpu0.power": None, "gpu0": None}
    assert scrape(*second) == {"gpu0.power": 70, "gpu0": 9.5}
    assert not scrape.source.problem


@pytest.mark.parametrize("blank", [0, 9223372036854775794, 140737488355330, 2147483634, "NaN"])
def test_dcgm_blanks_are_no_readings(scrape, blank):
    """mlco2/codecarbon#1316: an unsupported counter is not a GPU at 0 J."""
    scrape(gpu(WATTS, 70), gpu(MILLIJOULES, 5000))
    assert scrape(gpu(WATTS, blank), gpu(MILLIJOULES, blank)) == {"gpu0.power": None, "gpu0": None}
    assert "GPU-0abc" in scrape.source.problem


def test_a_superchips_counter_is_not_the_gpus(scrape):
    """ml-energy/zeus#172: on GH200 the counter covers the module."""
    model = {"modelName": "NVIDIA GH200 480GB"}
    assert scrape(gpu(WATTS, 90, **model), gpu(MILLIJOULES, 7, **model)) == {"gpu0.power": 90}


@pytest.mark.parametrize(("counter_w", "used"), [(90, True), (130, False)])
def test_a_superchips_counter_is_used_once_it_follows_the_power(
    scrape, monkeypatch, counter_w, used
):
    model = {"modelName": "NVIDIA GB200"}
    for t in range(25):
        monkeypatch.setattr(dcgm, "time", SimpleNamespace(monotonic=lambda t=t: t))
        read = scrape(
            gpu(WATTS, 90, **model), gpu(MILLIJOULES, 1000 * counter_w * (t + 1), **model)
        )
    assert ("gpu0" in read) == used


def test_a_gpu_that_leaves_the_page_is_missed(scrape):
    scrape(gpu(WATTS, 70), gpu(WATTS, 80, gpu=1, UUID="GPU-1abc"))
    assert scrape(gpu(WATTS, 71)) == {"gpu0.power": 71, "gpu1.power": None}
    assert "GPU-1abc" in scrape.source.problem


def slow_exporter(scrape):
    """A GPU at 300 W whose exporter collects every 30 s, at 1, 31, 61 and 91 s."""
    at = recordings.every(1, -5, 105)
    collected = 1 + (at - 1) // 30 * 30
    pages = [[gpu(WATTS, 300), gpu(MILLIJOULES, 300_000 * (1000 + t))] for t in collected]
    return list(traces([scrape.sample(*page) for page in pages], at))


@pytest.mark.parametrize("window", [(0, 100), (-4, 6), (25, 35)])
def test_a_30_s_refresh_does_not_skew_a_run(scrape, window):
    report = report_run(recordings.recording(*slow_exporter(scrape), window=window))
    assert report.energy.total_j == pytest.approx(300 * (window[1] - window[0]))
    assert ("sensor_caveat", "n1") in recordings.findings(report)


def test_a_gpu_read_both_ways_counts_once_and_by_nvml(scrape):
    channel = recordings.gpu(0, counts=True, labels=[("uuid", "GPU-0abc")])
    native = recordings.trace(channel, lambda t: 1e6 + 310 * t, source="nvml of n1")
    report = report_run(recordings.recording(*slow_exporter(scrape), native))
    assert report.energy.total_j == pytest.approx(31_000)


def test_a_rapl_wrap_loses_nothing(scrape):
    """mlco2/codecarbon#322 and #1309, joular/powerjoular#45: the page never gives the range."""
    at = recordings.every(1, -5, 105)
    joules = (250_000 + 350 * at) % 262143.32885
    pages = [row("node_rapl_package_joules_total", j, index=0, path="intel-rapl:0") for j in joules]
    report = report_run(recordings.recording(*traces([scrape.sample(p) for p in pages], at)))
    assert report.energy.total_j == pytest.approx(35_000)
    assert report.energy.estimated_j > 0


@pytest.mark.parametrize("watts", [0, 65535])
def test_dcmi_sentinels_are_no_readings(scrape, watts):
    """openbmc/phosphor-host-ipmid#167: 0 W."""
    assert scrape("ipmi_dcmi_power_consumption_watts 360") == {"ipmi": 360}
    sensor = row("ipmi_power_watts", 350, id=1, name="System Level")
    assert scrape(f"ipmi_dcmi_power_consumption_watts {watts}", sensor) == {"ipmi": None}


def test_a_supply_that_begins_to_read_is_added(scrape):
    def supplies(*watts):
        names = ["PS1 Power In", "PS2 Power In", "CPU Power"]
        return [row("ipmi_power_watts", w, name=n) for n, w in zip(names, watts, strict=True)]

    sample = scrape.sample(*supplies(200, "NaN", 90))
    assert whole_w(sample) == {"n1": 200}
    assert all(channel.label("caveat") for channel in sample)
    assert whole_w(scrape.sample(*supplies(110, 100, 90))) == {"n1": 210}


def test_nfs_mounts_with_counters_of_their_own_add_up(scrape):
    def mounts(*counts):
        metric = "node_mountstats_nfs_total_read_bytes_total"
        return [row(metric, n, export="s:/x", mountaddr=i) for i, n in enumerate(counts)]

    assert scrape(*mounts(100, 100, 7)) == {"s:/x.read": 107}
    assert scrape(*mounts(150, 150, 10)) == {"s:/x.read": 160}
    assert scrape(*mounts(160, 160)) == {"s:/x.read": 170}


def test_two_folders_of_one_nfs_superblock_count_once(scrape):
    def mounts(outer, inner, elsewhere):
        counts = {"s:/home": outer, "s:/home/ann": inner, "t:/home": elsewhere}
        metric = "node_mountstats_nfs_total_read_bytes_total"
        return [row(metric, n, export=export) for export, n in counts.items()]

    assert scrape(*mounts(100, 100, 100)) == {"s:/home.read": 100, "t:/home.read": 100}
    assert scrape(*mounts(900, 964, 100)) == {"s:/home.read": 900, "t:/home.read": 100}


def tokens(prompt, generation, prefix="vllm:", **labels):
    return "\n".join(
        [
            row(f"{prefix}prompt_tokens_total", prompt, **labels),
            row(f"{prefix}generation_tokens_total", generation, **labels),
        ]
    )


def test_tokens_over_label_sets_that_come_and_go(scrape):
    def totals(*lines):
        return tuple(scrape(*lines).values())

    assert totals(tokens(9000, 1000, engine=0)) == (0, 0)
    assert totals(tokens(9100, 1010, engine=0), tokens(50, 5, engine=1)) == (150, 15)
    assert totals(tokens(60, 6, engine=1)) == (160, 16)
    assert totals(tokens(9100, 1012, engine=0), tokens(60, 6, engine=1)) == (160, 18)
    # A restart, after which one counter has already passed its old value.
    assert totals(tokens(40, 30, engine=1)) == (200, 48)


def test_a_label_set_counts_once_however_it_is_written(scrape):
    scrape(tokens(0, 0, a=1, b=2))
    again = [tokens(8, 1, b=2, a=1), tokens(8, 1, a=1, b=2, c=""), tokens(8, 1, "vllm_", a=1, b=2)]
    others = ["vllm:prompt_tokens_total_by_source 8", "vllm:request_prompt_tokens_sum 8"]
    counted = scrape(tokens(8, 1, a=1, b=2), *again, *others)
    assert counted == {"vllm.input_tokens": 8, "vllm.output_tokens": 1}


def test_a_restart_is_seen_by_its_time_of_creation(scrape):
    def page(count, created):
        return tokens(count, count), f"vllm:generation_tokens_created {created}"

    scrape(*page(10, 1.7e9))
    assert scrape(*page(25, 1.8e9))["vllm.output_tokens"] == 25


def test_the_first_request_of_sglang_counts(scrape):
    assert scrape("sglang:num_running_reqs 0") == {
        "sglang.input_tokens": 0,
        "sglang.output_tokens": 0,
    }
    assert scrape(tokens(80, 9, "sglang:"))["sglang.output_tokens"] == 9


def test_a_prompt_that_is_prefilled_apart_is_input_only_where_it_is_decoded(scrape):
    def page(requests):
        return [
            tokens(100 * requests, output * requests, "sglang:", engine_type=stage)
            for stage, output in (("prefill", 1), ("decode", 20))
        ]

    scrape(*page(1))
    assert scrape(*page(4)) == {
        "sglang.input_tokens": 300,
        "sglang.output_tokens": 60,
        "sglang.prefill_tokens": 300,
    }


@pytest.mark.parametrize("before", ["", "<html>starting</html>", tokens("NaN", 1)])
def test_a_bad_first_page_does_not_make_old_tokens_new(scrape, before):
    scrape.using(preset="vllm")
    try:
        assert set(scrape(before).values()) == {None}
    except SourceError:
        assert "vllm" not in before
    assert scrape(tokens(9000, 1000))["vllm.output_tokens"] == 0


def test_a_forgotten_label_set_is_not_counted_again(scrape, monkeypatch):
    monkeypatch.setattr(tally, "_REMEMBERED", 2)
    scrape(tokens(0, 0, user=0))
    for user in (0, 1, 2, 0):
        counted = scrape(tokens(100, 10, user=user))
    assert counted["vllm.output_tokens"] == 30


def test_a_page_that_is_cut_short_is_refused(scrape):
    scrape(tokens(9000, 1000))
    scrape.server.framed, scrape.server.page = False, tokens(9000, 1000)[:-1]
    with pytest.raises(SourceError, match="cut short"):
        scrape.source.read(edge=False)


def test_tokens_become_the_work_of_a_run(tmp_path):
    registry = CollectorRegistry()
    prompt, generation = (
        Counter(f"vllm:{stem}_tokens", "Tokens.", ["engine"], registry=registry)
        for stem in ("prompt", "generation")
    )
    prompt.labels(0).inc(1e6)
    generation.labels(0).inc(1e5)

    def generate():
        for engine in (0, 1):
            prompt.labels(engine).inc(4000)
            generation.labels(engine).inc(500)
        return ""

    # The pauses keep the request clear of the scrapes at the run's edges.
    job = "import sys, time, http.client as h; time.sleep(0.3)\n"
    job += "c = h.HTTPConnection('127.0.0.1', int(sys.argv[1])); c.request('GET', '/generate')\n"
    job += "c.getresponse(); time.sleep(0.5)"
    meter = ["sh", "-c", "while :; do echo 500; sleep 0.05; done"]
    with PageServer(lambda: generate_latest(registry)) as server, PageServer(generate) as api:
        tables = [
            server.source_table(interval_s=0.1),
            {"type": "command", "command": meter, "boundary": "wall", "interval_s": 0.1},
        ]
        config = write_toml(tmp_path / "agent.toml", node="n1", source=tables)
        out = tmp_path / "report.json"
        options = ["--config", config, "--data-dir", tmp_path / "data", "--json", out]
        joulemesh("run", *options, "--", sys.executable, "-c", job, api.port)
    [run] = json.loads(out.read_text())["runs"]
    joules = 500 * run["duration_s"]
    assert run["work"] == pytest.approx(
        {"tokens": 9000, "input_tokens": 8000, "output_tokens": 1000}
    )
    assert run["energy"]["total_j"] == pytest.approx(joules, rel=1e-3)
    assert run["energy"]["estimated_j"] == 0
    assert run["efficiency"]["tokens_per_joule"] == pytest.approx(9000 / joules, rel=1e-3)
    assert run["efficiency"]["output_tokens_per_joule"] == pytest.approx(1000 / joules, rel=1e-3)


def test_outlets_by_label_add_up_for_each_device(scrape):
    metric = {"name": "outlet_kw", "unit": "kW", "boundary": "wall", "labels": {"kind": "active"}}
    metric |= {"device_label": "host", "feed_label": "outlet"}
    scrape.using(metrics=[metric], roles={"leaf1": "switch"})
    rows = [
        row("outlet_kw", 0.25, host="n7", outlet=1, kind="active"),
        row("outlet_kw", 0.5, host="n7", outlet=2, kind="active"),
        row("outlet_kw", 0.9, host="n7", outlet=2, kind="apparent"),
        row("outlet_kw", 0.125, host="leaf1", outlet='a \\"}\\" b', kind="active")
        + f" {time.time_ns() // 10**6}",
    ]
    assert whole_w(scrape.sample(*rows)) == {"n7": 750, "leaf1": 125}
    assert scrape.source.devices == {"n7": "node", "leaf1": "switch"}
    assert whole_w(scrape.sample(*rows[1:])) == {"leaf1": 125}
    assert "outlet_kw{kind=active}/1 of n7" in scrape.source.problem


def test_rows_of_a_meter_are_not_added_unasked(scrape):
    scrape.using(metrics=[{"name": "watts", "unit": "W"}])
    assert scrape(row("watts", 9, psu="1"), row("watts", 20, psu="all")) == {"watts": None}
    assert "differ in psu" in scrape.source.problem


def test_an_unmetered_servers_zero_is_no_reading(scrape):
    """mrlhansen/idrac_exporter#116."""
    scrape.using(metrics=[{"name": "consumed_watts", "unit": "W", "boundary": "whole"}])
    assert scrape("consumed_watts 0") == {"consumed_watts": None}


def test_declared_work_is_summed(scrape):
    scrape.using(metrics=[{"name": "done", "quantity": "work", "unit": "samples", "scale": 32}])
    scrape(row("done", 5, rank=0))
    [(channel, value)] = scrape.sample(row("done", 6, rank=0), row("done", 2, rank=1)).items()
    assert (channel.label("unit"), value) == ("samples", 96)


@pytest.mark.parametrize("label", ["Hostname", "hostname"])
def test_a_preset_refuses_a_page_of_several_hosts(scrape, label):
    with pytest.raises(SourceError, match=r"mixes hosts \(a, b\)"):
        scrape(gpu(WATTS, 70, **{label: "a"}), gpu(WATTS, 70, UUID="GPU-1", **{label: "b"}))


def test_only_wanted_series_are_parsed_and_only_once(scrape, monkeypatch):
    parsed, parse = [], page_module._parse
    monkeypatch.setattr(page_module, "_parse", lambda text: parsed.append(text) or parse(text))
    noise = [row("vllm:latency_bucket", 1, le=n) for n in range(5000)] + ["not {a line"]
    scrape(*noise, tokens(1, 1))
    assert scrape(*noise, tokens(2, 4))["vllm.output_tokens"] == 3
    assert len(parsed) == 2


def test_logins_and_paths(scrape, tmp_path):
    secret = tmp_path / "secret"
    secret.write_text("open sesame\n")
    # RFC 7617's example.
    scrape.server.authorization = "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="
    assert scrape.using(username="Aladdin", password_file=str(secret))(tokens(1, 1))
    secret.write_text("old\n")
    scrape.using(token_file=str(secret), url=f"{scrape.server.url}/ipmi?target=bmc1")
    secret.write_text("new\n")
    scrape.server.authorization = "Bearer new"
    with pytest.raises(SourceError, match="401"):
        scrape(tokens(1, 1))
    assert scrape(tokens(1, 1))
    assert scrape.server.paths == ["/metrics", "/ipmi?target=bmc1", "/ipmi?target=bmc1"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"preset": "dcgm-exproter"}, "did you mean 'dcgm-exporter'"),
        ({"username": "u"}, "goes with password_file"),
        ({"metrics": [{"name": "w"}]}, "set unit"),
        ({"metrics": [{"name": "w", "unit": "MW"}]}, "none of W, mW"),
        ({"metrics": [{"name": "w", "unit": "J", "quantity": "power"}]}, "none of W, mW"),
        ({"metrics": [{"name": "w", "unit": "W", "boundary": "gpu"}]}, "needs a part"),
        ({"metrics": [{"name": "w", "unit": "W", "boundary": "wal"}]}, "did you mean 'wall'"),
        ({"metrics": [{"name": "a", "unit": "W"}, {"name": "b", "unit": "W"}]}, "give each a feed"),
        ({"metrics": [{"name": "a", "unit": "B"}] * 2}, "count twice"),
        ({"metrics": [{"name": "w{a=1}", "unit": "W"}]}, "name"),
    ],
)
def test_bad_settings(keys, message):
    with pytest.raises(InputError, match=message):
        sources.build({"type": "prometheus", "url": "http://127.0.0.1:1", **keys}, "n1")


@pytest.mark.parametrize("escaping", ["allow-utf-8", "underscores"])
def test_prometheus_3_names_are_found_however_the_exporter_writes_them(scrape, escaping):
    registry = CollectorRegistry()
    for name, watts in (("pdu.outlet.power", 210), ("pdu.outlet.power.limit", 900)):
        gauge = Gauge(name, "", ["host.name", "power.kind"], registry=registry)
        gauge.labels("n2", "active").set(watts)
        gauge.labels("n2", "apparent").set(watts + 20)
    metric = {"name": "pdu.outlet.power", "unit": "W", "device_label": "host.name"}
    scrape.using(metrics=[metric | {"labels": {"power.kind": "active"}}])
    sample = scrape.sample(generate_latest(registry, escaping).decode())
    assert {channel.device: watts for channel, watts in sample.items()} == {"n2": 210}
