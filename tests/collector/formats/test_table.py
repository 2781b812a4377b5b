"""CSV and xlsx tables: one small set of readings, saved in the ways that people save them."""

import csv
import gzip
import json
import sys
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import openpyxl
import pytest

from joulemesh_collector.analysis.report.build import build_report
from joulemesh_collector.formats import power_formats
from joulemesh_collector.formats.power_file import FileOptions, TableOptions
from joulemesh_collector.pipeline.offline.files import FileRequest, load
from joulemesh_proto.errors import InputError
from peers.needs import shared_data
from peers.servers.cluster import joulemesh

START_S = 1_768_471_200  # 2026-01-15 10:00:00 UTC
WATTS = [950.5, 1210.0, 1300.0, 1288.5, 990.0, 1500.0]
TIMES = [datetime.fromtimestamp(START_S + 5 * i, UTC).replace(tzinfo=None) for i in range(6)]
STAMPS = [(START_S + 5 * i) * 10**9 for i in range(6)]
# Straight lines between the readings, 5 s apart.
JOULES = 5 * (950.5 / 2 + 1210 + 1300 + 1288.5 + 990 + 1500 / 2)


def table(header, row):
    return "\n".join([header, *map(row, TIMES, WATTS)]) + "\n"


def column(heading, cells, step_s=5):
    rows = (f"{START_S + step_s * i};{cell}\n" for i, cell in enumerate(cells))
    return f"time;{heading}\n" + "".join(rows)


def unix(moment):
    return int(moment.replace(tzinfo=UTC).timestamp())


def serial(moment):
    return unix(moment) / 86400 + 25569


def german(number):
    return f"{number:,.1f}".translate(str.maketrans(",.", ".,"))


CLEAN = table("timestamp,power_w", "{},{}".format)
WIDE = table("Time,PSU1 (W),PSU2 (W)", lambda t, w: f"{t},{w},{2 * w}")


@pytest.fixture
def read(tmp_path):
    def read(content, device="m", zone=UTC, column=None, date_order=None, unit=None, **told):
        path = tmp_path / "m.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        options = FileOptions(device, zone, column, date_order, unit, TableOptions(**told))
        return power_formats.read(path, options)

    return read


@pytest.fixture
def joules(tmp_path):
    def joules(content, **request):
        (tmp_path / "m.csv").write_text(content)
        request = FileRequest(power=[("", tmp_path / "m.csv")], **{"zones": {"": UTC}, **request})
        return build_report(load(request)).runs[0].energy.total_j

    return joules


def scales(file):
    """Each trace as a multiple of WATTS."""
    for trace in file.traces:
        assert trace.stamps_ns.tolist() == STAMPS
        assert trace.values / trace.values[0] == pytest.approx(np.array(WATTS) / WATTS[0])
    return {
        (t.channel.device, t.channel.feed): round(t.values[0] / WATTS[0], 9) for t in file.traces
    }


def codes(file):
    return {finding.code for finding in file.findings if finding.severity != "info"}


SAME = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "upper case": CLEAN.upper(),
    "no last line end": CLEAN.strip(),
    "sep line": "sep=|\n" + CLEAN.replace(",", "|"),
    "titles": f"Meter 7\nStart time,{TIMES[0]}\nInterval,5\nTime zone,none\n,\n{CLEAN}",
    "empty rows": CLEAN.replace("\n", "\n\n,\n"),
    "footer": CLEAN + "Total,7239\nAverage,1206.5\nEnd of report\n",
    "header again": CLEAN.replace(f"{TIMES[3]}", f"timestamp,power_w\n{TIMES[3]}"),
    "reversed": "\n".join(["timestamp,power_w", *CLEAN.splitlines()[:0:-1]]),
    "absent cells": CLEAN + "2026-01-15 10:00:30,N/A\n2026-01-15 10:00:35,\n",
    "german": table("Zeit;Leistung [W]", lambda t, w: f"{t:%d.%m.%Y %H:%M:%S};{german(w)}"),
    "american": table("Time,Watts", lambda t, w: f'{t:%m/%d/%y %I:%M:%S %p},"{w:,}"'),
    "french": table("t;W", lambda t, w: f"{t};{german(w).replace('.', chr(0x202F))}"),
    "month name": table("Time,W", lambda t, w: f'"{t:%b %d, %Y %H:%M:%S}",{w}'),
    "offset": table("Time,W", lambda t, w: f"{t + timedelta(hours=1):%FT%T}+01:00,{w}"),
    "zone name": table("Time,W", lambda t, w: f"{t + timedelta(hours=1)} CET,{w}"),
    "compact": table("Time,W", lambda t, w: f"{t:%Y%m%d%H%M%S},{w}"),
    "zone in heading": table("Time (UTC+2),W", lambda t, w: f"{t + timedelta(hours=2)},{w}"),
    "two columns": table("Date,Time,U (V),P (W)", lambda t, w: f"{t:%d/%m/%Y,%T},230,{w}"),
    "serial": table("Time,W", lambda t, w: f"{serial(t):.5f},{w}"),
    "serial day": table("Date,Time,W", lambda t, w: f"{int(serial(t))},{t:%T},{w}"),
    "serial parts": table("Date,Time,W", lambda t, w: f"{int(serial(t))},{serial(t) % 1},{w}"),
    **{
        f"unix e{zeros}": table("ts,W", lambda t, w, zeros=zeros: f"{unix(t) * 10**zeros},{w}")
        for zeros in (0, 3, 6, 9)
    },
    **{
        heading: table(f"time,{heading}", lambda t, w: f"{t},{w / 1000}")
        for heading in ("Power (kW)", "power_kw", "powerKW", "Power (K W)", "kilowatts")
    },
    "milliwatts": table("time,Power [mW]", lambda t, w: f"{t},{w * 1000}"),
    "units row": table("time,load\n,kW", lambda t, w: f"{t},{w / 1000}"),
    "grafana": table('"Time","a"', lambda t, w: f"{t},{w / 1000} kW" if w > 999 else f"{t},{w} W"),
    "unit column": table("time,value,unit", lambda t, w: f"{t},{w / 1000},kW"),
    "wide unit": table("time,value,unit", lambda t, w: f"{t},{w / 1000},\uff4b\uff37"),
    "no header": table("", "{},{} W".format),
    "pandas": table(",time,watts", lambda t, w: f"{t.second // 5},{t},{w}"),
    "aligned": table("time                  watts", "{}   {}".format),
    "beside energy": table("time,Power (W),Energy (Wh)", lambda t, w: f"{t},{w},{t.second / 3}"),
    "stages": table("time,W,phase", lambda t, w: f"{t},{w},{'a' if t.second < 12 else 'b'}"),
}


@pytest.mark.parametrize("name", SAME)
def test_ordinary_variations_read_alike(read, name):
    file = read(SAME[name])
    assert scales(file) == {("m", ""): 1}
    assert codes(file) == set()


LONG = table("time,Host,W", lambda t, w: f"{t},n1,{w}\n{t},n2,{2 * w}")
METRICS = table(
    "time,device,metric,value,unit",
    lambda t, w: f"{t},n1,in,{w},W\n{t},n1,mains,230,V\n{t},n2,in,{w / 500},kW",
)
FEEDS = table("time,node,psu,W", lambda t, w: f"{t},n1,1,{w}\n{t},n1,2,{2 * w}")
TOTAL = table("time,a (W),b (W),rack (W)", lambda t, w: f"{t},{w},{2 * w},{3 * w}")


@pytest.mark.parametrize(
    ("content", "column", "expected"),
    [
        (LONG, None, {("n1", ""): 1, ("n2", ""): 2}),
        (LONG.replace("n1", "N1").replace("N1", "n1", 1), None, {("n1", ""): 1, ("n2", ""): 2}),
        (LONG, "n2", {("n2", ""): 2}),
        (METRICS, None, {("n1", ""): 1, ("n2", ""): 2}),
        (FEEDS, "1+2", {("n1", "1"): 1, ("n1", "2"): 2}),
        (WIDE, "psu2", {("m", ""): 2}),
        (WIDE, "all", {("PSU1", ""): 1, ("PSU2", ""): 2}),
        (WIDE, "a=PSU1 (W), b=PSU2", {("a", ""): 1, ("b", ""): 2}),
        (WIDE, "PSU1+PSU2", {("m", "PSU1 (W)"): 1, ("m", "PSU2 (W)"): 2}),
        (TOTAL, "a,b", {("a", ""): 1, ("b", ""): 2}),
    ],
)
def test_series_become_devices_or_feeds(read, content, column, expected):
    assert scales(read(content, column=column)) == expected


@pytest.mark.parametrize("column", ["all", "PSU1+PSU2"])
def test_devices_and_feeds_add_up(joules, column):
    assert joules(WIDE, column=column) == pytest.approx(3 * JOULES)


def test_a_device_with_no_reading_is_kept_so_that_it_is_missed(read):
    file = read(table("time,a (W),b (W)", "{},{},".format), column="all")
    assert [(t.channel.device, len(t.values)) for t in file.traces] == [("a", 6), ("b", 0)]


SLASHED = table("time,W", lambda t, w: f"01/02/2026 {t:%T},{w}")
GROUPED = column("W", ["1,234", "1,250"])
REPEATED_HOUR = "time,W\n2026-10-25 02:30:00,5\n2026-10-25 02:30:05,6\n"


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (SLASHED, {}, "01/02/2026.*--date-order"),
        (SAME["american"], {"date_order": "dmy"}, "does not fit --date-order"),
        (GROUPED, {}, "'1,234'.*--decimal"),
        (column("W", ["1.234", "1.250"]), {}, "--decimal"),
        (column("W", ["1.5", "2,5"]), {}, "one way"),
        (table("time,W", lambda t, w: f"{t},{w:,}"), {}, "line 3.*3 cells"),
        (WIDE, {}, "PSU1.*PSU2.*--column"),
        (FEEDS, {}, "--column"),
        (WIDE, {"column": "PSU3"}, "choose from"),
        (WIDE, {"column": "PSU1+psu1"}, "twice"),
        (TOTAL, {"column": "all"}, "'rack.*total"),
        (LONG.replace("n2", "Total"), {}, "'Total'.*--column"),
        (LONG, {"device": "x"}, "holds 'n1', 'n2'"),
        (LONG.replace("n2", "", 1), {}, "line 3.*name the device"),
        *[
            (column(h, [5, 6]), {}, "--unit")
            for h in ("energy", "power_mw", "P (0.1 W)", "PowerkW")
        ],
        (column("a", ["1.2 kW", "950"]), {}, "some of.*--unit"),
        (column("a", ["1.2 K", "950"]), {"unit": "W"}, "unformatted"),
        (CLEAN, {"unit": "volts"}, "--unit"),
        (column("Wh", [5, 5, 5, 7, 7]), {}, "--energy"),
        (column("W", [-5, -6]), {}, "sign"),
        (column("Voltage", [230, 231]), {}, "no column of power"),
        (table("time,W", lambda t, w: f"{t:%F %H:%M},{w}"), {}, "cut to the minute"),
        (table("time,W", lambda t, w: f"{t:%F %H:%M},5"), {}, "cut to the minute"),
        (table("time,W", "{0},{1}\n{0},7".format), {}, "column called device"),
        (table("time,W", lambda t, w: f"1.76847E+12,{w}"), {}, "rounded"),
        (table("time,W", lambda t, w: f"1768470000000,{w}"), {}, "rounded"),
        (table("time,W", lambda t, w: f"{serial(t):.4f},{w}"), {}, "rounded"),
        (table("time,W", lambda t, w: f"{t:%M:%S}.0,{w}"), {}, "'00:00.0'.*no time"),
        (REPEATED_HOUR, {"zone": ZoneInfo("Europe/Berlin")}, "--timezone"),
        (CLEAN + CLEAN.replace("power_w", "power_kw"), {}, "line 8.*other columns"),
        ("timestamp,power_w\n", {}, "no rows"),
        (b"PK\x03\x04 cut off", {}, "damaged"),
    ],
)
def test_what_is_open_or_lost_is_refused(read, content, options, message):
    with pytest.raises(InputError, match=message):
        read(content, **options)


def test_options_settle_it(read):
    def first(content, **options):
        trace = read(content, **options).traces[0]
        return datetime.fromtimestamp(trace.stamps_ns[0] / 1e9, UTC).month, trace.values[0]

    assert [first(SLASHED, date_order=order)[0] for order in ("dmy", "mdy")] == [2, 1]
    assert [first(GROUPED, decimal=mark)[1] for mark in ".,"] == [1234, 1.234]
    assert first(column("power", [5, 6]), unit="kW")[1] == 5000
    assert first(column("power_mw", [5000, 6000]), unit="mW")[1] == 5
    assert first(CLEAN, unit="kW")[1] == 950.5


@pytest.mark.parametrize(("other", "expected"), [("950", 1234), ("2", 1.234), ("0,95", 1.234)])
def test_other_numbers_settle_the_mark(read, other, expected):
    assert read(column("W", ["1,234", other])).traces[0].values[0] == expected


@pytest.mark.parametrize(
    ("extra", "code"),
    [
        ("2026-01-15 10:00:30,ERR\n", "bad_readings"),
        ("2026-01-15 10:00:30,0\n", "bad_readings"),
        ("2026-01-15 10:00:25,7\n", "stamps_repeat"),
        ("15 10:00:30,7\n", "log_garbled"),
        ("2026-01-15 10:00:30,12", "log_cut"),
    ],
)
def test_doubtful_rows_are_findings(read, extra, code):
    assert codes(read(CLEAN + extra)) == {code}


def test_steady_loads_that_add_up_are_counted_with_a_warning(read):
    file = read(column("a (W);b (W);c (W)", ["100;200;300"] * 3), column="all")
    assert (len(file.traces), codes(file)) == (3, {"total_counted"})


def test_a_running_total_gives_its_rise(joules):
    assert joules(column("kWh", [70.5, 70.52, 70.55, 70.57, 70.6], 60)) == pytest.approx(360_000)


@pytest.mark.parametrize(("energy", "expected_wh"), [(None, 12 + 9), ("starting", 10 + 12)])
def test_amounts_belong_to_their_intervals(joules, energy, expected_wh):
    content, told = column("Wh", [10, 12, 9, 11, 8], 60), TableOptions(energy=energy)
    window = {"start_ns": START_S * 10**9, "end_ns": (START_S + 120) * 10**9}
    assert joules(content, table=told) == pytest.approx(50 * 3600)
    assert joules(content, table=told, **window) == pytest.approx(expected_wh * 3600)


def test_a_missing_amount_is_not_zero(joules):
    content = column("Wh per minute", [10, 10, "", "", 10, 10], 60)
    window = {"start_ns": START_S * 10**9, "end_ns": (START_S + 300) * 10**9}
    assert joules(content, **window) == pytest.approx(50 * 3600)


def test_elapsed_time_is_read_whole_or_from_its_origin(joules):
    content = table("Elapsed (ms),W", lambda t, w: f"{t.second * 1000},{w}")
    window = {"start_ns": STAMPS[1], "end_ns": STAMPS[2]}
    assert joules(content) == pytest.approx(JOULES)
    with pytest.raises(InputError, match="--origin"):
        joules(content, **window)
    placed = joules(content, table=TableOptions(origin_ns=STAMPS[0]), **window)
    assert placed == pytest.approx(5 * (1210 + 1300) / 2)


def test_times_of_day_run_past_midnight(joules):
    assert joules("time,W\n23:59:50,10\n23:59:55,10\n00:00:00,10\n") == pytest.approx(100)


def test_a_device_in_a_table_may_have_its_own_zone(tmp_path):
    (tmp_path / "m.csv").write_text(LONG)
    zones = {"": UTC, "n2": ZoneInfo("Europe/Berlin")}
    (recording,) = load(FileRequest(power=[("", tmp_path / "m.csv")], zones=zones))
    assert [t.stamps_ns[0] for t in recording.traces] == [STAMPS[0], STAMPS[0] - 3600 * 10**9]


def workbook(tmp_path, **sheets):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the meter"])
    for name, scale in sheets.items():
        sheet = book.create_sheet(name)
        for row in [["Rack 7"], [], [None, "Time", "Power (kW)"]]:
            sheet.append(row)
        for moment, watts in zip(TIMES, WATTS, strict=True):
            sheet.append([None, moment, scale * watts / 1000])
        sheet.append([None, "Total", "=SUM(C4:C9)"])
    book.save(tmp_path / "book.xlsx")
    return (tmp_path / "book.xlsx").read_bytes()


def test_a_workbook_reads_like_text(read, tmp_path):
    assert scales(read(workbook(tmp_path, a=1))) == {("m", ""): 1}
    assert scales(read(workbook(tmp_path, a=1, b=2), sheet="B")) == {("m", ""): 2}
    with pytest.raises(InputError, match="--sheet"):
        read(workbook(tmp_path, a=1, b=2))


def test_a_workbook_without_openpyxl_gives_the_install_command(read, tmp_path, monkeypatch):
    content = workbook(tmp_path, a=1)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r"pip install 'joulemesh\[xlsx\]'"):
        read(content)


def test_a_real_meter_log():
    path = shared_data("sensors", "nvidia-smi", "a100-step", "external_meter_10ms.csv")
    seconds, watts = np.array(list(csv.reader(path.read_text().splitlines()))[1:], float).T
    (trace,) = power_formats.read(path, FileOptions("n1")).traces
    assert trace.values.tolist() == watts.tolist()
    assert np.abs(trace.stamps_ns / 1e9 - seconds).max() < 1e-6


def test_the_options_reach_the_reader(tmp_path):
    path = tmp_path / "m.csv"
    path.write_text("t;a;b\n01/02/2026 10:00:00;1,500;1,000\n01/02/2026 10:00:10;1,500;1,000\n")
    options = "--date-order dmy --decimal comma --unit kW --column a+b --timezone UTC --json -"
    run = json.loads(joulemesh("analyze", "--power", path, *options.split()).stdout)["runs"][0]
    assert run["start"] == "2026-02-01T10:00:00.000Z"
    assert run["energy"]["total_j"] == pytest.approx(25_000)
    assert run["energy"]["boundary"] == "partial"


@pytest.mark.parametrize(("heading", "chosen"), [("power", None), ("n01", "n01"), ("n01", "all")])
def test_power_with_no_unit_is_watts_with_a_warning(read, heading, chosen):
    log = read(column(heading, WATTS), column=chosen)
    assert log.traces[0].values.tolist() == WATTS
    assert [(f.code, f.severity) for f in log.findings] == [("unit_assumed", "warning")]


@pytest.mark.parametrize(
    ("heading", "cells", "chosen"),
    [("n01 (W);n02", ["5;1", "6;1"], "all"), ("energy", [5, 6], "energy"), ("n01", [5, 6], None)],
)
def test_other_columns_with_no_unit_are_not_taken_for_watts(read, heading, cells, chosen):
    with pytest.raises(InputError, match="--unit"):
        read(column(heading, cells), column=chosen)


@pytest.mark.parametrize(
    ("levels", "seconds"),
    [
        ([100, 200, 300], 100),
        ([100, 200, 300, 400, 500], 60),
        ([300, 900, 1500, 300], 30),
        ([123, 347, 815], 40),
        ([123, 347, 815, 790, 1204, 131], 150),
    ],
)
def test_a_staircase_has_its_exact_energy_and_the_meters_interval(tmp_path, levels, seconds):
    path = tmp_path / "m.csv"
    path.write_text(column("power_w", np.repeat(levels, seconds), step_s=1))
    (run,) = build_report(load(FileRequest(power=[("", path)], boundaries={"": "wall"}))).runs
    joules = sum(levels) * seconds - (levels[0] + levels[-1]) / 2
    assert run.energy.total_j == pytest.approx(joules, rel=1e-9)
    assert 1.05 <= run.energy.high_j / joules < 1.06
    assert run.findings == []
