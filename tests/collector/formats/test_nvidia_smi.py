"""nvidia-smi's CSV: captures with known readings, and small logs of our own."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from joulemesh_collector.formats import power_formats
from joulemesh_collector.formats.power import nvidia_smi
from joulemesh_collector.formats.power_file import FileOptions
from joulemesh_proto.errors import InputError
from peers.needs import shared_data


def expected(name):
    cases = json.loads(shared_data("sensors", "expected.json").read_text())
    return next(c["expected"] for c in cases if c["file"].rstrip("/") == f"nvidia-smi/{name}")


def capture(name, column=None, zone=UTC):
    path = shared_data("sensors", "nvidia-smi", name)
    return power_formats.read(path, FileOptions("n1", zone, column))


def log(header, rows):
    """Each row is its seconds, then its cells."""
    lines = [f"timestamp, {header}"]
    for at_s, *cells in rows:
        stamp = (
            f"{datetime(2026, 1, 5, tzinfo=UTC) + timedelta(seconds=at_s):%Y/%m/%d %H:%M:%S.%f}"[
                :-3
            ]
        )
        lines.append(", ".join([stamp, *map(str, cells)]))
    return "\n".join(lines) + "\n"


def parse(content, column=None):
    assert nvidia_smi.recognizes(content)
    return nvidia_smi.parse(Path("n1.csv"), content, FileOptions("n1", UTC, column))


def values(file):
    return {trace.channel.name: trace.values.tolist() for trace in file.traces}


def codes(file):
    return {finding.code for finding in file.findings}


@pytest.mark.parametrize(
    ("case", "draw"),
    [("rtx3090-step", "mean"), ("a100-step", "instant"), ("a100-square-wave", "instant")],
)
def test_every_column_of_the_traces(case, draw):
    known = expected(case)
    zone = datetime.strptime(known["utc_offset"], "%z").tzinfo
    kinds = {"power.draw": draw, "power.draw.average": "mean", "power.draw.instant": "instant"}
    for column, joules in known["energy_j"].items():
        file = capture(f"{case}/gpudata.csv", column, zone)
        [trace] = file.traces
        assert (len(trace.values), trace.channel.kind) == (known["rows"], kinds[column])
        assert trace.channel.window_s == (kinds[column] == "mean")
        at = trace.stamps_ns / 1e9
        held_j = trace.values[:-1] @ np.diff(np.clip(at, *known["window_unix_s"]))
        assert held_j == pytest.approx(joules, abs=0.1)
        changes = np.diff(at[1:][np.diff(trace.values) != 0])
        assert 1000 * np.median(changes) == pytest.approx(known["update_ms"][column], abs=1)
        assert not file.findings


@pytest.mark.parametrize(
    ("case", "kind"),
    [("rtx3090-step", "mean"), ("a100-step", "instant"), ("a100-square-wave", "instant")],
)
def test_a_lone_power_draw_is_never_taken_for_a_kind_in_silence(case, kind):
    content = shared_data("sensors", "nvidia-smi", case, "gpudata.csv").read_text()
    file = parse(content.replace("power.draw.", "other."))
    assert codes(file) == {"power_kind_assumed"}
    if case.endswith("step"):
        assert (file.traces[0].channel.kind, file.findings[0].severity) == (kind, "info")


def test_units_and_errors():
    known, [trace] = expected("units-and-errors.csv"), capture("units-and-errors.csv").traces
    assert (len(trace.values), trace.values[0]) == (known["rows"], known["first_w"])


@pytest.mark.parametrize("name", ["h100-80gb-hbm3.csv", "h200-mig.csv"])
def test_a_query_of_all_fields(name):
    for column, watts in expected(name).items():
        assert values(capture(name, column))["gpu0.power"] == watts
    file = capture(name)
    assert list(values(file)) == ["gpu0.power", "gpu0.power.average", "gpu0.throttle"]
    [(part, meter, boundary)] = {
        (t.channel.part, t.channel.meter, t.channel.boundary) for t in file.traces
    }
    assert (part[:4], meter, boundary) == ("GPU-", "nvml", "gpu")
    labels = dict(file.traces[0].channel.labels)
    assert (labels["index"], labels["uuid"], labels["refresh_s"]) == ("0", part, "0.1")


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (
            "instant",
            "NVIDIA A100-SXM4-80GB,Tesla T4,Tesla V100S-PCIE-32GB,NVIDIA GeForce RTX 2080 Ti",
        ),
        (
            "mean",
            "NVIDIA H200,NVIDIA A10G,NVIDIA RTX A1000,NVIDIA RTX 2000 Ada Generation,NVIDIA L40S",
        ),
    ],
)
def test_the_name_tells_what_power_draw_is(kind, names):
    for name in names.split(","):
        file = parse(log("name, power.draw [W]", [(0, name, 50), (1, name, 60)]))
        assert (name, file.traces[0].channel.kind, codes(file)) == (name, kind, set())


@pytest.mark.parametrize("field", ["index", "uuid", "pci.bus_id", "gpu_uuid", "gpu_id", "rank"])
def test_gpus_are_told_apart_under_repeated_headers(field):
    header = f"{field}, power.draw.instant [W]"
    polls = [log(header, [(s, 0, "100.50 W"), (s, 1, "[N/A]" if s else "7.00 W")]) for s in (0, 1)]
    file = parse("".join(polls))
    assert values(file) == {"gpu0.power": [100.5, 100.5], "gpu1.power": [7]}
    assert codes(file) == {"bad_readings"}


def unnamed(step_s, poll_s, polls=20):
    return [
        (poll_s * p + step_s * g, 100 * (g + 1) + p // 9) for p in range(polls) for g in range(4)
    ]


@pytest.mark.parametrize("step_s", [0, 0.003, 0.12])
def test_unnamed_gpus_are_split_by_position(step_s):
    file = parse(log("power.draw.instant", unnamed(step_s, 1.5)))
    assert [watts[0] for watts in values(file).values()] == [100, 200, 300, 400]
    assert codes(file) == {"gpus_by_position"}


@pytest.mark.parametrize(
    "rows", [unnamed(0.003, 1)[:9] + unnamed(0.003, 1)[10:], unnamed(0.003, 0.012)]
)
def test_unnamed_gpus_with_no_clear_polls_are_refused(rows):
    with pytest.raises(InputError, match="several GPUs"):
        parse(log("power.draw.instant", rows))


def test_names_that_differ_matter_only_where_nothing_else_names_the_gpu():
    content = log("index, name, power.draw.instant", [(0, 0, "A100", 50), (1, 0, "H100", 60)])
    assert values(parse(content)) == {"gpu0.power": [50, 60]}
    with pytest.raises(InputError, match="several GPUs"):
        parse(content.replace("index", "pstate"))


def test_two_hosts_are_devices_if_a_column_names_them():
    rows = [(s, f"n{h}", 0, 100 * h) for s in range(3) for h in (1, 2)]
    traces = parse(log("host, index, power.draw.instant", rows)).traces
    assert [(t.channel.device, t.values[0]) for t in traces] == [("n1", 100), ("n2", 200)]


def test_a_poll_that_stalls_keeps_unnamed_gpus_apart():
    rows = unnamed(0.003, 1)
    rows[22:24] = [(at_s + 0.5, watts) for at_s, watts in rows[22:24]]
    found = values(parse(log("power.draw.instant", rows))).values()
    assert [{watts // 100 for watts in each} for each in found] == [{1}, {2}, {3}, {4}]


def test_two_hosts_joined_are_refused():
    one = log("index, power.draw.instant", [(s, 0, 100) for s in range(30)])
    mixed = [(s + h / 50, 0, 100 + 200 * h + s) for s in range(30) for h in (0, 1)]
    for content in (one + one.replace("100", "300"), log("index, power.draw.instant", mixed)):
        with pytest.raises(InputError, match="hostname column"):
            parse(content)


def test_a_cut_anywhere_in_the_last_line_gives_no_wrong_reading():
    whole = log("index, power.draw.instant [W]", [(s, 0, "312.25") for s in range(3)])
    for lost in range(2, len(whole.splitlines()[-1]) + 1):
        file = parse(whole[:-lost])
        assert (values(file), codes(file)) == ({"gpu0.power": [312.25] * 2}, {"log_cut"})
    assert values(parse(whole[:-1])) == {"gpu0.power": [312.25] * 3}
    assert codes(parse(whole[:-5] + whole)) == {"log_garbled"}


def test_a_spreadsheets_copy():
    content = 'Run 7\n\n"Timestamp";"Power.Draw.Instant [W]"\n2026-01-05 0:00:00,5;"46,19"\n;\n'
    assert values(parse(content)) == {"gpu0.power": [46.19]}


def test_a_column_that_a_script_scaled_keeps_its_unit(tmp_path):
    (path := tmp_path / "n1.csv").write_text(log("power.draw [mW]", [(0, 50_000), (1, 60_000)]))
    assert power_formats.read(path, FileOptions("n1", UTC)).traces[0].values.tolist() == [50, 60]


def test_a_restart_may_query_other_fields():
    first = log("index, power.draw.instant", [(s, 0, 100) for s in (0, 1)])
    second = log("power.draw.average, index", [(s, 200, 0) for s in (2, 3)])
    traces = parse(first + second + first.replace("00:00:0", "00:00:1")).traces
    assert [(t.stamps_ns // 10**9 % 60).tolist() for t in traces] == [[0, 1, 10, 11], [2, 3]]


def test_throttle_reasons_as_a_mask_or_one_by_one():
    masks = [(0, 9, "0x01"), (1, 9, "0x04"), (2, 9, "[N/A]"), (3, 9, "0x44")]
    file = parse(log("power.draw, clocks_throttle_reasons.active", masks))
    assert values(file)["gpu0.throttle"] == [0, 1, 3]
    header = "power.draw, clocks_event_reasons.sw_power_cap, clocks_event_reasons.hw_slowdown"
    file = parse(log(header, [(0, 9, "Active", "Not Active"), (1, 9, "Not Active", "Active")]))
    assert values(file)["gpu0.throttle"] == [1, 2]


def test_a_module_counts_only_where_it_is_one_gpus():
    header = "index, name, power.draw.instant, module.power.draw.instant"
    content = log(header, [(0, i, "NVIDIA GH200 480GB", 300, 420) for i in (0, 1)])
    places = [(t.channel.boundary, t.channel.part, t.channel.within) for t in parse(content).traces]
    assert places[2:] == [("gpu", "gpu1", "module1"), ("module", "module1", "")]
    shared = parse(content.replace("GH200", "GB200"))
    assert (list(values(shared)), codes(shared)) == (
        ["gpu0.power", "gpu1.power"],
        {"module_unclear"},
    )


@pytest.mark.parametrize(
    ("content", "column", "said"),
    [
        ("power.draw [W]\n50.00 W\n", None, "no timestamp column"),
        (log("power.draw", []), None, "no rows"),
        (log("power.draw", [(0, "[N/A]")]), None, "no reading in watts"),
        (log("power.draw", [(0, 5)]), "power.limit", "choose one of power.draw"),
        ("timestamp,power.draw\n10:00,5\n", None, "line 2"),
        ("timestamp,power.draw\n01/02/2026 10:00,5\n", None, "--date-order"),
    ],
)
def test_a_refusal_names_its_cause(content, column, said):
    with pytest.raises(InputError, match=said):
        parse(content, column)


def test_a_progress_bar_among_the_rows_is_left_out():
    rows = log("index, power.draw.instant", [(t, 0, 100) for t in range(5)]).split("\n")
    read = parse("\n".join([*rows[:3], 'loading "model" 10%\rloading "model" 20%', *rows[3:]]))
    assert read.traces[0].values.tolist() == [100] * 5
    assert [finding.code for finding in read.findings] == ["log_garbled"]
