"""Monitoring tools' logs."""

import csv
import io
import json
import os
import random
from zoneinfo import ZoneInfo

import pytest

from joulemesh_collector.formats.power_file import TableOptions
from joulemesh_collector.model.streamed import Streamed
from joulemesh_collector.pipeline.export.tables import write_csv
from joulemesh_proto.errors import InputError
from peers.builders.power_reports import START_S, codes, readings, recorded, reported
from peers.builders.tool_logs import (
    BMC_LOGS,
    CODECARBON,
    DCGMI,
    EXPORT,
    GPU_LOGS,
    RAPL_LOGS,
    ZEUS,
    at,
    polls,
    rows,
)
from peers.needs import shared_data
from peers.servers.cluster import joulemesh, result

UTC_ZONE = {"": ZoneInfo("UTC")}
EVERY_SECOND = TableOptions(interval_ns=10**9)


def read(tmp_path, content, **options):
    (path := tmp_path / "n01.log").write_text(content)
    return reported(path, zones=UTC_ZONE, **options)


def total_j(tmp_path, content, **options):
    return read(tmp_path, content, **options).energy.total_j


@pytest.mark.parametrize("name", GPU_LOGS)
def test_each_gpu_of_a_monitor_counts_once(tmp_path, name):
    run = read(tmp_path, GPU_LOGS[name])
    assert run.energy.total_j == pytest.approx(3150, rel=1e-3)
    assert (run.energy.includes, len(run.devices), run.duration_s) == (["gpu"], 1, 10)
    assert not codes(run) & {"log_garbled", "bad_readings"}


def test_a_header_that_comes_again_in_capitals_is_of_the_same_meter(tmp_path):
    head = "device,Average Graphics Package Power (W)\n"
    content = "".join(f"{each}card0,210\ncard1,190\n" for each in (head.upper(), head, head))
    assert total_j(tmp_path, content, table=EVERY_SECOND) == pytest.approx(800)


def test_a_year_of_two_digits_may_come_first(tmp_path):
    content = polls(lambda t, a, _: f"{at(t, '%y-%m-%d %T')}\nPS1 Power In | {a} Watts | ok\n")
    with pytest.raises(InputError, match=r"26-01-05, whose order is open.*--date-order ymd"):
        read(tmp_path, content)
    assert read(tmp_path, content, date_order="ymd").start.startswith("2026-01-05T10:00:00")
    assert read(tmp_path, content, date_order="dmy").start.startswith("2005-01-26T10:00:00")


def test_a_stated_limit_is_kept(tmp_path):
    (path := tmp_path / "n01.csv").write_text(GPU_LOGS["rocm-smi 6 with stamped rows"])
    assert {t.channel.label("limit_w") for t in recorded(path, zones=UTC_ZONE).traces} == {"750"}


def test_a_log_with_no_times_needs_its_interval(tmp_path):
    (path := tmp_path / "n01.log").write_text(rows(lambda t, gpu, w: f"GPU {gpu} {w} 40\n", DCGMI))
    assert "--interval 1s" in joulemesh("analyze", "--power", path, status=2).stderr
    options = ("--interval", "500ms", "--origin", "2026-01-05T10:00:00Z")
    [run] = result("analyze", "--power", path, *options)["runs"]
    assert run["energy"]["total_j"] == pytest.approx(3150 / 2)
    assert run["start"] == "2026-01-05T10:00:00.000Z"


def test_hosts_in_one_log_are_added_or_refused(tmp_path):
    named = polls(
        lambda t, a, b: f"{START_S + t},n01,0,{a}\n{START_S + t},n02,0,{b}\n",
        "timestamp,host,gpu,socket_power\n",
    )
    assert total_j(tmp_path, named) == pytest.approx(3150)
    head = "timestamp,gpu,socket_power\n"
    mixed = polls(lambda t, a, b: f"{START_S + t},0,{a}\n{START_S + t},0,{b}\n", head)
    joined = polls(lambda t, a, b: f"{START_S + t},0,{a}\n", head) * 2
    for unnamed in (mixed, joined):
        with pytest.raises(InputError, match="several hosts"):
            read(tmp_path, unnamed)


@pytest.mark.parametrize("name", RAPL_LOGS)
def test_packages_and_memory_count_and_what_lies_in_them_does_not(tmp_path, name):
    run = read(tmp_path, RAPL_LOGS[name])
    assert run.energy.by_part_j == pytest.approx({"cpu": 2000, "dram": 200})
    assert (run.energy.total_j, run.duration_s) == pytest.approx((2200, 10))


def test_turbostat_with_an_interval_counts_its_first_row_too(tmp_path):
    content = "Busy%\tPkgWatt\n" + "99.0\t200.00\n" * 10
    assert total_j(tmp_path, content, table=EVERY_SECOND) == pytest.approx(2000)


def test_perf_is_placed_by_the_start_that_it_states(tmp_path):
    assert read(tmp_path, RAPL_LOGS["perf"]).start == "2026-01-05T10:00:00.000Z"
    with pytest.raises(InputError, match="several runs"):
        read(tmp_path, RAPL_LOGS["perf -x"] * 2)


@pytest.mark.parametrize("name", BMC_LOGS)
def test_the_sensors_of_the_whole_machine_are_found(tmp_path, name):
    run = read(tmp_path, BMC_LOGS[name])
    assert run.energy.total_j == pytest.approx(3150)
    assert {device.boundary for device in run.devices} <= {"wall", "whole"}


@pytest.mark.parametrize("name", ["sdr-psu-inputs", "sdr-type-current", "sensor-r710"])
def test_real_listings_give_their_known_watts(tmp_path, name):
    cases = json.loads(shared_data("sensors", "expected.json").read_text())
    known = next(each["expected"] for each in cases if each["file"] == f"ipmi/{name}.txt")
    listing = shared_data("sensors", "ipmi", f"{name}.txt").read_text()
    content = "".join(f"{START_S + t}\n{listing}\n" for t in (0, 5, 10))
    assert total_j(tmp_path, content) == pytest.approx(10 * known["watts"])


def test_sensors_of_parts_are_not_taken_for_the_machine(tmp_path):
    content = polls(lambda t, a, b: f"{START_S + t}\nCPU Power | {a} Watts | ok\n")
    with pytest.raises(InputError, match="only CPU Power"):
        read(tmp_path, content)
    assert read(tmp_path, content, column="cpu power").devices[0].boundary == "unstated"


def test_two_unnamed_hosts_under_one_date_are_refused(tmp_path):
    content = polls(
        lambda t, a, b: f"{START_S + t}\nSys Power | {a} Watts | ok\nSys Power | {b} Watts | ok\n"
    )
    with pytest.raises(InputError, match="several hosts"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("", "{} Sys Power | {} Watts | ok"),
        ("", "{} Current Power : {} Watts"),
        ("timestamp,gpu,socket_power", "{},0,{}"),
        ("1767607200 #Entity POWER", "{} GPU 0 {}"),
        ("", "Time,{},Watts,{}.0,Volts,230.0"),
    ],
    ids=["sdr", "dcmi", "amd-smi", "dcgmi", "ptdaemon"],
)
def test_unnamed_hosts_in_one_log_are_not_averaged(tmp_path, head, row):
    def logged(polled):
        return "\n".join([head, *(row.format(f"{START_S + t:.1f}", w) for t, w in polled), ""])

    one = [(5 * poll, 300 + poll * 7 % 20) for poll in range(30)]
    other = [(t + 0.3, watts + 50) for t, watts in one]
    by_second = [(int(t) // 5, watts) for t, watts in sorted(one + other)]
    for mixed in (one + other, sorted(one + other), by_second):
        with pytest.raises(InputError, match="several hosts"):
            read(tmp_path, logged(mixed))
    as_one = read(tmp_path, logged(sorted(one + other)), table=TableOptions(series="one"))
    assert as_one.end == "2026-01-05T10:02:25.300Z"
    twice_a_second = [(poll // 2, 300 + poll * poll % 23) for poll in range(60)]
    run = read(tmp_path, logged(twice_a_second))
    assert (run.end, "stamps_repeat" in codes(run)) == ("2026-01-05T10:00:29.000Z", True)


def by_the_second(polled):
    return "".join(f"{START_S + int(t)} Current Power : {watts:.0f} Watts\n" for t, watts in polled)


@pytest.mark.parametrize("step_s", [0.5, 0.34])
@pytest.mark.parametrize("period_s", [0.47, 0.95, 1.06, 2])
def test_a_periodic_load_that_is_polled_within_the_second_is_one_meters(tmp_path, step_s, period_s):
    times = [0.1 + poll * step_s for poll in range(200)]
    content = by_the_second((t, 700 if t % period_s < period_s / 2 else 400) for t in times)
    assert total_j(tmp_path, content) == pytest.approx(550 * int(times[-1]), rel=0.05)


def test_a_few_values_that_alternate_by_chance_are_one_meters(tmp_path):
    content = by_the_second((n / 2, w) for n, w in enumerate([500, 506, 501, 505, 499, 506]))
    assert total_j(tmp_path, content) == pytest.approx(2 * 503, rel=1e-3)


@pytest.mark.parametrize("lost", [0, 0.03])
def test_unnamed_hosts_are_refused_though_their_loads_cross_and_rows_are_lost(tmp_path, lost):
    chance = random.Random(0)
    loads = [
        (t, w + chance.gauss(0, 5)) for t in range(300) for w in (500, 300 + t // 40 % 2 * 400)
    ]
    with pytest.raises(InputError, match="several hosts"):
        read(tmp_path, by_the_second(each for each in loads if chance.random() >= lost))


def test_a_log_that_was_stamped_by_ts_may_go_on_without(tmp_path):
    lines = ["timestamp,gpu,socket_power\n", *(f"{START_S + t},0,300\n" for t in range(11))]
    stamped = [f"{START_S + max(n - 1, 0)} {line}" for n, line in enumerate(lines[:6])]
    assert total_j(tmp_path, "".join([*stamped, lines[0], *lines[6:]])) == pytest.approx(3000)


def test_polls_that_a_pipe_held_back_are_one_meters(tmp_path):
    held = (f"{START_S + t // 8 * 8}.{t % 8:05} GPU 0 {300 + t * t % 23}\n" for t in range(240))
    assert read(tmp_path, f"{START_S} #Entity POWER\n{''.join(held)}").duration_s > 230


@pytest.mark.parametrize("kept", range(1, 17))
def test_a_logger_that_was_killed_within_a_row_may_start_again(tmp_path, kept):
    lines = ["timestamp,gpu,socket_power\n", *(f"{START_S + t},0,300\n" for t in range(11))]
    content = "".join([*lines[:6], lines[6][:kept], lines[0], *lines[7:]])
    assert total_j(tmp_path, content) == pytest.approx(3000)


def test_zeus_counts_its_outermost_windows_and_not_the_pauses(tmp_path):
    run = read(tmp_path, ZEUS)
    assert (run.energy.total_j, run.duration_s) == pytest.approx((7001, 30))
    assert total_j(tmp_path, ZEUS, window_s=(901, 911)) == pytest.approx(2000.125)
    with pytest.raises(InputError, match=r"no energy for 890\.0 s"):
        read(tmp_path, ZEUS, window_s=(1, 920))


def test_codecarbon_counts_a_flushed_run_once_and_may_be_modelled(tmp_path):
    run = read(tmp_path, CODECARBON)
    assert (run.energy.total_j, run.duration_s) == pytest.approx((0.37 * 3.6e6, 4200.4))
    assert "energy_modelled" in codes(run)
    gpu_j = run.energy.by_part_j["gpu"]
    assert run.energy.measured_j == pytest.approx(gpu_j)
    assert run.energy.estimated_j == pytest.approx(0.37 * 3.6e6 - gpu_j)
    with pytest.raises(InputError, match="overlaps another"):
        read(tmp_path, CODECARBON.replace("T15:00", "T10:50"))


def test_an_export_reads_back_as_its_run(tmp_path):
    (gpus := tmp_path / "gpus.log").write_text(GPU_LOGS["amd-smi metric"])
    (bmc := tmp_path / "bmc.log").write_text(BMC_LOGS["sdr"])
    files = [("=n01", gpus), ("=n01", bmc), ("n02", rapl := tmp_path / "rapl.log")]
    rapl.write_text(RAPL_LOGS["perf"])
    write_csv(Streamed.of(recorded(*files, window_s=(2, 8), zones=UTC_ZONE)), tmp_path / "run.csv")
    run = reported(tmp_path / "run.csv")
    joules = {device.name: device.energy_j for device in run.devices}
    assert joules == pytest.approx({"=n01": 315 * 6, "n02": 220 * 6})


def test_an_export_without_the_later_columns_reads_too(tmp_path):
    assert total_j(tmp_path, EXPORT) == pytest.approx(1050)


def resaved(content, delimiter=",", change=list, **form):
    written = io.StringIO()
    writer = csv.writer(written, delimiter=delimiter, **form)
    writer.writerows(change(row) for row in csv.reader(io.StringIO(content), skipinitialspace=True))
    return written.getvalue()


SAVED = {
    "semicolons and decimal commas": lambda content: resaved(
        content, ";", lambda row: [c if ":" in c else c.replace(".", ",") for c in row]
    ),
    "tabs": lambda content: resaved(content, "\t"),
    "quoted": lambda content: resaved(content, quoting=csv.QUOTE_ALL),
    "reversed": lambda content: resaved(content, change=lambda row: row[::-1]),
    "capitals": str.upper,
    "titled": lambda content: f"sep=,\nPower, January\n\n{content},,,\n\n",
    "unended": str.rstrip,
}


@pytest.mark.parametrize("save", SAVED)
@pytest.mark.parametrize(
    ("content", "joules"),
    [
        (ZEUS, 7001),
        (CODECARBON, 1.332e6),
        (GPU_LOGS["xpu-smi"], 3150),
        (GPU_LOGS["dmon as CSV"], 3150),
    ],
    ids=["zeus", "codecarbon", "xpu-smi", "dmon"],
)
def test_a_table_that_was_saved_again_gives_the_same(tmp_path, content, joules, save):
    assert total_j(tmp_path, SAVED[save](content)) == pytest.approx(joules)


@pytest.mark.parametrize("day", ["", "Jan 05 "])
def test_times_of_day_are_enough_for_a_log_alone(tmp_path, day):
    content = polls(lambda t, a, b: f"{day}{at(t, '%T')} Sys Power | {a} Watts | ok\n")
    assert total_j(tmp_path, content) == pytest.approx(1050)


def test_a_column_of_utilization_is_not_taken_for_gpus(tmp_path):
    content = polls(
        lambda t, a, b: f"{START_S + t},{[0, 97][t > 4]},{a}\n", "timestamp,gpu,power_usage\n"
    )
    with pytest.raises(InputError, match="never logged at the same time"):
        read(tmp_path, content)


def test_a_row_whose_gpu_is_garbled_is_noted(tmp_path):
    content = GPU_LOGS["rocm-smi 6 with stamped rows"].replace("card1", "c?rd", 1)
    assert "log_garbled" in codes(read(tmp_path, content))


@pytest.mark.parametrize("seed", range(30))
def test_stretches_of_any_length_and_power_give_their_sum(tmp_path, seed):
    chance, start_s, joules = random.Random(seed), START_S, []
    content = "start_time,window_name,elapsed_time,gpu0_energy\n"
    for _ in range(chance.choice([1, 2, 3, 40])):
        length_s = round(10 ** chance.uniform(-3, 4), 6)
        joules.append(length_s * 10 ** chance.uniform(0, 2.8))
        content += f"{start_s:.6f},job,{length_s:.6f},{joules[-1]!r}\n"
        start_s += length_s + chance.choice([0, 0.001, 5, 300_000])
    assert total_j(tmp_path, content) == pytest.approx(sum(joules), rel=1e-4)


def test_a_run_with_other_columns_is_not_passed_over(tmp_path):
    with pytest.raises(InputError, match="line 4: this run does not fit"):
        read(tmp_path, CODECARBON.replace("demo,r2", "demo,r2,experiment"))


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("", "{host}: {time} Instantaneous power reading: 200 Watts\n"),
        ("", "{host}: {time} Sys Power | 200 Watts | ok\n"),
        ("timestamp,host,gpu,socket_power\n", "{time},{host},0,200\n"),
        ("timestamp,host,index,power.draw\n", "{time},{host},0,200\n"),
        ("time,host,watts\n", "{time},{host},200\n"),
    ],
    ids=["dcmi", "sdr", "amd-smi", "nvidia-smi", "table"],
)
@pytest.mark.parametrize("stem", ["all", "n01"])
def test_hosts_in_a_pipe_may_each_have_their_own_zone(tmp_path, head, row, stem):
    content = head + "".join(
        row.format(host=host, time=f"2026-01-05 {hour}:00:0{second}")
        for second in range(3)
        for host, hour in (("n01", 19), ("n02", 10))
    )
    source, sink = os.pipe()
    with open(source), open(sink, "w") as writer:
        writer.write(content)
        writer.close()
        (pipe := tmp_path / stem).symlink_to(f"/dev/fd/{source}")
        recording = recorded(pipe, zones=UTC_ZONE | {"n01": ZoneInfo("Asia/Tokyo")})
    assert [readings(trace) for trace in recording.traces] == [[(0, 200), (1, 200), (2, 200)]] * 2
    assert recording.run.facts.files[0].endswith("times in Asia/Tokyo for n01, in UTC for n02")
