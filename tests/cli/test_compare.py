"""`joulemesh compare` on stored runs, files and published results."""

import json
import shutil

import numpy as np
import pytest

from joulemesh.main import cli
from joulemesh_collector.model.marks import to_marks
from joulemesh_collector.store import open_store
from joulemesh_proto.errors import InputError
from peers.builders.recordings import AgentLife, power, recording
from peers.builders.training_logs import power_log, result_log, write_run
from peers.needs import shared_data
from peers.servers import browser
from peers.servers.cluster import Cluster, joulemesh, result

chromium, tab = browser.chromium, browser.tab

HOSTILE = "<img src><script>alert(1)</script>"
# Seconds, and each repeat's watts. The mean joules are 60,000, 58,400 and 66,000.
SWEEP = {"cap=700": (60, 1000), "cap=500": (80, 730), "cap=300": (120, 550)}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    store = open_store(folder)
    agent, start = AgentLife(store), 0
    for number, luck in enumerate((0.999, 1, 1.001)):
        for name, (seconds, watts) in SWEEP.items():
            # A ripple, or the meter would seem to refresh once a run.
            curve = watts * luck + np.sin(np.arange(seconds + 20) * np.pi / 2)
            agent.send({power(): curve}, start, start + seconds + 19)
            window = start + 10, start + seconds + 10
            labels = {"cap": name[4:], "round": str(number)}
            made = recording(window=window, id=f"{name[4:]}r{number}", name=name, labels=labels)
            store.add_marks(to_marks(made.run))
            start += seconds + 20
    store.close()
    return folder


def call(*arguments):
    """In this process, which saves its start."""
    return cli.main(list(map(str, arguments)), standalone_mode=False)


def test_a_sweep_on_one_machine_finds_less_than_its_meter_could(sweep, tmp_path):
    saved = tmp_path / "sweep.json"
    done = joulemesh("compare", *SWEEP, "--repeats", 3, "--data-dir", sweep, "--json", saved)
    got = json.loads(saved.read_text())
    assert [g["energy_j"]["mean"] for g in got["groups"]] == pytest.approx([60_000, 58_400, 66_000])
    assert [(g["label"], g["rank"]) for g in got["groups"]] == list(
        zip(SWEEP, (2, 1, 3), strict=True)
    )
    assert done.stdout.startswith("cap=500 uses the least energy.")
    assert "-2.7%" in done.stdout


def test_a_collector_compares_its_runs(sweep, tmp_path):
    cluster, saved = Cluster(tmp_path), tmp_path / "sweep.json"
    shutil.copytree(sweep, cluster.data_dir)
    groups = "cap=700", "low=*500", "one=300r1"
    with cluster:
        call("compare", *groups, "--repeats", 3, "--collector", cluster.address, "--json", saved)
    got = json.loads(saved.read_text())
    assert [g["energy_j"]["mean"] for g in got["groups"]] == pytest.approx([60_000, 58_400, 66_000])
    assert [len(group["runs"]) for group in got["groups"]] == [3, 3, 1]
    assert (got["pairs"][0]["same_meters"], got["pairs"][0]["energy"]["verdict"]) == (True, "less")


@pytest.mark.parametrize(
    ("arguments", "groups"),
    [
        (["cap=*"], dict.fromkeys(SWEEP, 3)),
        (["300r0", "cap=[57]*", "--by", "name"], {"cap=700": 3, "cap=500": 3, "cap=300": 1}),
        (["--by", "cap", "--repeats", "2"], dict.fromkeys(SWEEP, 2)),
        (["--by", "cap", "--where", "cap=300", "--where", "cap=700"], {"cap=300": 3, "cap=700": 3}),
        (["--by", "round,cap", "--where", "round=1"], {f"round=1 {name}": 1 for name in SWEEP}),
        (["300r0", "*[57]00"], {"300r0": 1, "cap=700": 3, "cap=500": 3}),
        (["300r0", "rest=cap=[57]*"], {"300r0": 1, "rest": 6}),
    ],
)
def test_runs_are_grouped_by_name_and_by_label(sweep, tmp_path, arguments, groups):
    call("compare", *arguments, "--data-dir", sweep, "--json", saved := tmp_path / "out.json")
    got = json.loads(saved.read_text())["groups"]
    assert [(group["label"], len(group["runs"])) for group in got] == list(groups.items())


def test_the_gate_gives_its_status_and_its_documents_may_be_written_again(sweep, tmp_path):
    outputs = "--markdown", tmp_path / "gate.md", "--csv", tmp_path / "gate.csv"
    both = "compare", "cap=700", "cap=300", "--repeats", 3, "--data-dir", sweep, *outputs
    assert [call(*both, "--fail-above", limit) for limit in ("20%", "10%", "5%")] == [0, 3, 1]
    assert "FAILED: cap=300 is clearly over 5% worse" in (tmp_path / "gate.md").read_text()


def test_two_power_files_of_one_device_may_be_of_one_meter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, header, watts in (("old", "Power (W)", 1000), ("new", "watts", 980)):
        rows = (f"2026-01-05T10:{s // 60:02}:{s % 60:02}Z,{watts + s % 2}" for s in range(600))
        (tmp_path / f"{name}.csv").write_text("\n".join([f"time,{header}", *rows]))
        call("analyze", "--power", f"n1={name}.csv", "--boundary", "wall", "--json", f"{name}.json")
    found = {}
    for meters in ("auto", "same"):
        call("compare", "[no]*.json", "--spread", "0.1%", "--meters", meters, "--json", "got.json")
        got = json.loads((tmp_path / "got.json").read_text())
        advised = any("--meters same" in finding["message"] for finding in got["findings"])
        found[meters] = got["pairs"][0]["energy"]["verdict"], advised
    assert found == {"auto": ("unclear", True), "same": ("more", False)}


def test_single_training_logs_are_held_to_their_benchmark_and_not_to_their_work(tmp_path):
    logs = [
        write_run(
            tmp_path / str(samples),
            "result_0",
            result_log(benchmark=benchmark, samples_count=samples),
            {"node_0": power_log(samples)},
        )
        for benchmark, samples in (("ssd", 1000), ("ssd", 1200), ("gnn", 1001))
    ]
    call("compare", *logs, "--json", saved := tmp_path / "out.json")
    same, other, _ = json.loads(saved.read_text())["pairs"]
    assert (same["obstacles"], other["obstacles"]) == ([], ["different_work"])


def test_files_and_imports_are_not_taken_for_the_same_meters(sweep, tmp_path):
    saved, bundles, out = tmp_path / "a.json", tmp_path / "bundles", tmp_path / "out.json"
    store = "--data-dir", shutil.copytree(sweep, tmp_path / "store")
    call("report", "700r0", "700r1", "--json", saved, *store)
    call("export", "500r0", "500r1", "--format", "bundle", "--out", bundles, *store)
    call("import", bundles, "--name", "copy", *store)
    for groups in ((saved, bundles), ("700r0,700r1", "copy/*")):
        call("compare", *groups, "--json", out, *store)
        (pair,) = json.loads(out.read_text())["pairs"]
        assert pair["energy"]["change"] == pytest.approx(58_400 / 60_000 - 1)
        assert (pair["same_meters"], pair["energy"]["verdict"]) == (False, "unclear")
    with pytest.raises(InputError, match="is in both"):
        call("compare", "500r0", bundles, *store)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["700r0"], "two or more"),
        (["700r0", "nothing"], "'nothing' is no file, and no run"),
        (["700r0", "500r0", "--spread", "2"], "such as 1.5%"),
        (["--by", "colour"], "no run has the label colour"),
        (["700r0", "500r0", "--metric", "tokens_per_joule", "--per", "tokens"], "give one"),
        (["700r0", "cut.json"], "cut.json is no whole report"),
    ],
)
def test_mistakes_are_named(sweep, tmp_path, monkeypatch, arguments, said):
    (tmp_path / "cut.json").write_text('{"schema": "joulemesh.report/1", "runs": [{')
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=said):
        call("compare", *arguments, "--data-dir", sweep)


@pytest.mark.slow
def test_the_page_plots_the_sweep_and_shows_names_as_text(sweep, tmp_path, tab):
    path, groups = tmp_path / "sweep.html", ("cap=700", "best=cap=5*", f"{HOSTILE}=cap=300")
    joulemesh("compare", *groups, "--repeats", "all", "--data-dir", sweep, "--html", path)
    for width in (browser.NARROW, browser.WIDE):
        page = tab.open(path, width)
        assert not tab.overflows()
        a, b, c = (each.bounding_box() for each in page.locator("#plane .mean").all())
        assert (b["x"] - a["x"]) / (c["x"] - a["x"]) == pytest.approx(20 / 60, abs=0.01)
        assert (b["y"] - a["y"]) / (c["y"] - a["y"]) == pytest.approx(-1600 / 6000, abs=0.01)
    assert HOSTILE in page.inner_text("#groups")
    assert page.locator("img").count() == 0
    tab.assert_clean()


@pytest.mark.slow
def test_published_results():
    eight, one = (f"training-v4.0-smc-{nodes}node-llama2-lora-ac" for nodes in (8, 1))
    cases = eight, one, "training-v4.1-dell-8node-llama2-lora"
    got = result("compare", *(shared_data("mlperf", case) for case in cases), "--strict", status=1)
    assert [group["label"] for group in got["groups"]] == list(cases)
    fewer, other_side, _ = got["pairs"]
    # The published scores, which drop two runs and clip the logs differently.
    assert fewer["energy"]["low"] < 12_127_904 / 20_644_275 - 1 < fewer["energy"]["high"] < 0
    assert (other_side["energy"], other_side["obstacles"]) == (None, ["different_sides"])
