"""Exports of runs made from formulas, judged by MLPerf's own package and by the csv module."""

import csv
import json
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
from msgspec import structs

from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.model.run import AttachedLog, Facts
from joulemesh_collector.model.streamed import Streamed
from joulemesh_collector.model.trace import DeviceClock
from joulemesh_collector.pipeline.export import file_per_run, tables, write_bundle
from joulemesh_collector.pipeline.export.folder import staged
from joulemesh_collector.pipeline.export.mlperf import TrainingExport
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_proto.errors import InputError
from peers import summarizer
from peers.builders.calibrations import cited
from peers.builders.recordings import (
    T0_NS,
    counter,
    every,
    gpu,
    phase,
    power,
    recording,
    system,
    trace,
)
from peers.builders.training_logs import line
from peers.needs import shared_data

AHEAD_S = 41
LOG_START_MS = T0_NS // 10**6 + 1000 * AHEAD_S


def log_text(start=0, stop=100, *more):
    events = [("run_start", start, None), ("run_stop", stop, None), *more]
    return "".join(
        line(key, at_s, value, start_ms=LOG_START_MS).rstrip("\n") + "\n"
        for key, at_s, value in events
    )


def logged(*traces, devices=(), name="train.log", text=None, **run):
    log = AttachedLog(name=name, text=text or log_text(), shift_ns=-AHEAD_S * 10**9)
    return recording(*traces, facts=Facts(log=log), system=system(*devices), **run)


def export(out, *recordings, exporter=None, overwrite=False, **options):
    with staged(out, overwrite=overwrite) as staging:
        return list((exporter or TrainingExport(**options))(map(Streamed.of, recordings), staging))


def events(out, file, key="power_reading"):
    lines = (out / "power/result_0" / file).read_text().splitlines()
    parsed = [json.loads(each.removeprefix(":::MLLOG ")) for each in lines]
    return [event for event in parsed if event["key"] == key]


def test_exported_logs_are_not_corrected_by_a_calibration(tmp_path):
    export(tmp_path, logged(trace(power(), 800), devices=[{"name": "n1"} | cited()]))
    assert summarizer.energy_j(tmp_path / "result_0.txt") == pytest.approx(80_000)
    disclosure = (tmp_path / "power/result_0.md").read_text()
    assert "as metered, before any conversion: 80,000.0 J" in disclosure
    assert "93,000.0 J" in disclosure


def test_the_official_arithmetic_gives_what_was_counted(tmp_path):
    with_gap = np.r_[every(1, -5, 30), every(1, 50, 105)]
    run = logged(
        trace(power("a", meter="bmc", feed="a"), lambda t: 400 + 2 * t),
        trace(power("b", meter="bmc", feed="b"), 300, with_gap),
        trace(gpu(0), 200),
        trace(counter(device="n2", boundary="dc"), lambda t: 900 * (t + 5)),
        trace(power(device="leaf"), lambda t: 200 + t),
        trace(power(device="array"), 5000),
        devices=[
            {"name": "n[1-2]", "conversion_eff": 0.9},
            {"name": "leaf", "role": "switch", "conversion_eff": 0.8, "share": 0.5},
            {"name": "spine", "role": "switch", "declared_w": 1000, "share": 0.25},
            {"name": "array", "role": "storage"},
        ],
    )
    (done,) = export(tmp_path, run)
    expected_j = 100 * (0.9 * (500 + 300) + 900 + 0.8 * 0.5 * 250 + 0.25 * 1000)
    assert summarizer.passes_power_checker(tmp_path)
    assert summarizer.energy_j(tmp_path / "result_0.txt") == pytest.approx(expected_j)
    assert (done.mlperf.energy_j, done.mlperf.left_out_j) == pytest.approx((expected_j, 500_000))
    assert (tmp_path / "result_0.txt").read_text() == log_text()

    readings = events(tmp_path, "node_0.txt")
    assert [each["time_ms"] - LOG_START_MS for each in readings] == [*range(1000, 100_001, 1000)]
    assert readings[0]["value"] == pytest.approx(701)
    assert [i for i, each in enumerate(readings) if each["metadata"]] == [*range(30, 50)]
    told = (tmp_path / "power/result_0.md").read_text()
    assert "not an official" in told
    assert "| n1 | node_0.txt | 1.00 s | 90% | 20.0 s |" in told
    assert "array is left out" in told
    assert build_report(load(FileRequest(tmp_path))).runs[0].mlperf["energy_j"] == pytest.approx(
        expected_j
    )


def test_a_slow_meter_is_not_passed_off_as_a_fast_one(tmp_path):
    (done,) = export(tmp_path, logged(trace(power(), lambda t: 500 + 7 * (t // 5))))
    assert len(events(tmp_path, "node_0.txt")) == 20
    assert any("less than the one new reading a second" in note for note in done.mlperf.notes)


def test_nor_is_one_that_skips_readings(tmp_path):
    at = [second for second in range(-5, 106) if second % 4]
    export(tmp_path, logged(trace(power(), lambda t: 500 + t, at)))
    assert len(events(tmp_path, "node_0.txt")) == 76


def test_a_short_run_on_a_fast_meter_has_60_readings(tmp_path):
    fast = trace(power(), lambda t: 500 + t, every(0.05, -1, 9), interval_s=0.05)
    export(tmp_path, logged(fast, text=log_text(0, 7.25), window=(0, 7.25)))
    steps = np.diff([each["time_ms"] for each in events(tmp_path, "node_0.txt")])
    assert (len(steps), np.ptp(steps)) == (59, 1)
    assert summarizer.energy_j(tmp_path / "result_0.txt") == pytest.approx(7.25 * 503.625)


def test_a_drifting_log_clock_leaves_the_energy_as_it_was(tmp_path):
    spine = {"name": "spine", "role": "switch", "declared_w": 100}
    export(tmp_path, logged(trace(power(), 500), text=log_text(0, 100.25), devices=[spine]))
    assert summarizer.energy_j(tmp_path / "result_0.txt") == pytest.approx(60_000)


def test_a_rack_that_counts_is_one_log(tmp_path):
    traces = [trace(power(device=name), w) for name, w in {"r": 2300, "n1": 1e3, "n2": 1e3}.items()]
    (done,) = export(tmp_path, logged(*traces, devices=[{"name": "r", "contains": "n[1-2]"}]))
    assert [(d.file, d.holds) for d in done.mlperf.devices] == [("node_0.txt", ["n1", "n2"])]
    assert summarizer.energy_j(tmp_path / "result_0.txt") == pytest.approx(230_000)


NODE = trace(power(), 500)


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (logged(NODE, trace(gpu(0, device="n2"), 100)), "partial, since no meter encloses n2"),
        (logged(NODE, text=log_text(0, 100, ("number_of_nodes", 0, 2))), "1 of the 2 nodes"),
        (logged(NODE, text=log_text(0, 130)), "clock was set during it"),
        (logged(structs.replace(NODE, simulated=True)), "simulated"),
        (replace(logged(NODE), complete=False), "incomplete"),
        (
            logged(
                NODE, trace(power(device="n2"), 0, []), devices=[{"name": "n2", "declared_w": 9}]
            ),
            "n2 is declared",
        ),
    ],
)
def test_an_unfit_run_needs_force(tmp_path, run, words):
    with pytest.raises(InputError, match=f"{words}.*--force"):
        export(tmp_path / "new/out", logged(NODE, text=log_text(1, 99)), run)
    assert not list(tmp_path.iterdir())
    export(tmp_path, run, force=True)
    assert words in (tmp_path / "power/result_0.md").read_text()


def test_only_overwrite_replaces_and_leaves_no_old_log(tmp_path):
    (tmp_path / "result_0.txt").write_text(log_text())
    export(tmp_path, logged(NODE, trace(power(device="n2"), 300)))
    with pytest.raises(InputError, match=r"there already.*--overwrite"):
        export(tmp_path, logged(NODE), force=True)
    assert summarizer.energy_j(tmp_path / "result_0.txt") == pytest.approx(80_000)
    export(tmp_path, logged(NODE), overwrite=True)
    assert summarizer.energy_j(tmp_path / "result_0.txt") == pytest.approx(50_000)


def test_logs_get_names_that_the_summarizer_finds(tmp_path):
    names = ["result_3.txt", "result_3.txt", "../result_1.2.txt"]
    runs = [logged(NODE, name=name, text=log_text(i, 100)) for i, name in enumerate(names)]
    assert [each.mlperf.log for each in export(tmp_path, *runs)] == [
        f"result_{i}.txt" for i in (3, 0, 1)
    ]
    with pytest.raises(InputError, match="have one result log"):
        export(tmp_path / "twice", runs[0], runs[0])


def test_a_log_given_at_export_is_placed_by_its_nodes_clock(tmp_path):
    (file := tmp_path / "train.log").write_text(log_text(10, 70))
    run = recording(trace(power(), lambda t: 100 + t))
    run, out = replace(run, clocks={"n1": DeviceClock(AHEAD_S, 0.001)}), tmp_path / "out"
    for options, words in [
        ({}, "name it with --log"),
        ({"logs": [file]}, "give --log-node"),
        ({"logs": [file], "log_node": "n9"}, "name one of n1, collector"),
        ({"logs": [file], "log_node": "collector"}, "check that the log is this run's"),
        ({"logs": [file, file], "log_node": "n1"}, "once for each run"),
    ]:
        with pytest.raises(InputError, match=words):
            export(out, run, **options)
    export(out, run, logs=[file], log_node="n1")
    assert summarizer.energy_j(out / "result_0.txt") == pytest.approx(60 * 140)


def test_a_published_run_keeps_its_measured_switch(tmp_path):
    case = shared_data("mlperf", "training-v4.1-dell-8node-llama2-lora")
    (run,) = load(FileRequest(min(case.rglob("result_*.txt"))))
    (done,) = export(tmp_path, run)
    assert summarizer.energy_j(tmp_path / done.mlperf.log) == pytest.approx(
        build_report([run]).runs[0].energy.dc_j
    )
    assert done.mlperf.devices[-1].energy_j > 0


@pytest.fixture
def awkward():
    run = recording(
        trace(power(device="-n1"), -0.1 + 600, [2, 0.5, -1], source='@a,"b"\n=c'),
        trace(gpu(0, device="-n1"), 200, [0.5], simulated=True),
        name="=../../HYPERLINK(1)",
        phases=(phase("performance", (0, 3)), phase("eval", (1, 3))),
    )
    return replace(run, wall_shift_ns=10**9)


def test_csv_keeps_text_as_text_and_files_in_their_folder(tmp_path, awkward):
    export(tmp_path / "out", awkward, exporter=file_per_run(".csv", tables.write_csv))
    (file,) = tmp_path.rglob("*.csv")
    assert file == tmp_path / "out/HYPERLINK_1-r1.csv"
    rows = list(csv.DictReader(file.read_text().splitlines()))
    columns = ("time", "phase", "value", "unit", "boundary", "counted", "simulated")
    assert [",".join(row[key] for key in columns) for row in rows] == [
        "2026-01-05T10:00:00.000000000Z,,599.9,W,wall,true,false",
        "2026-01-05T10:00:01.500000000Z,performance,599.9,W,wall,true,false",
        "2026-01-05T10:00:03.000000000Z,performance+eval,599.9,W,wall,true,false",
        "2026-01-05T10:00:01.500000000Z,performance,200.0,W,gpu,false,true",
    ]
    texts = [rows[0][key] for key in ("device", "run", "source")]
    assert texts == ["'-n1", "'=../../HYPERLINK(1)", '\'@a,"b"\\n=c']


def test_parquet_has_typed_columns(tmp_path, awkward):
    parquet = pytest.importorskip("pyarrow.parquet")
    tables.write_parquet(Streamed.of(awkward), tmp_path / "t.parquet")
    rows = parquet.read_table(tmp_path / "t.parquet").to_pylist()
    assert len(rows) == 4
    assert rows[2]["time"] == datetime(2026, 1, 5, 10, 0, 3, tzinfo=UTC)
    cells = [rows[2][key] for key in ("phase", "value", "device", "counted")]
    assert cells == ["performance+eval", 599.9, "-n1", True]


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("name", ["result_0.txt", "power/result_0/node_7.txt", "power/result_0.md"])
def test_overwrite_replaces_only_what_an_export_wrote(tmp_path, name, earlier):
    if earlier:
        export(tmp_path, logged(NODE))
    theirs = tmp_path / name
    theirs.parent.mkdir(parents=True, exist_ok=True)
    theirs.write_text(log_text(2, 98))
    with pytest.raises(InputError, match="what no export wrote"):
        export(tmp_path, logged(NODE), overwrite=True)
    assert theirs.read_text() == log_text(2, 98)


def test_overwrite_replaces_the_export_of_another_run(tmp_path):
    for text in log_text(), log_text(1, 99):
        export(tmp_path, logged(NODE, text=text), overwrite=True)
        assert (tmp_path / "result_0.txt").read_text() == text


@pytest.mark.parametrize("write", [tables.write_csv, tables.write_parquet, write_bundle])
def test_overwrite_knows_each_format_from_a_users_file(tmp_path, write):
    options = {"exporter": file_per_run(".any", write), "overwrite": True}
    for _ in range(2):
        [run] = export(tmp_path, logged(NODE), **options)
    (tmp_path / run.files[0]).write_text("time,watts\n")
    with pytest.raises(InputError, match="what no export wrote"):
        export(tmp_path, logged(NODE), **options)
